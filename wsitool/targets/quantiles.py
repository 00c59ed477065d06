"""Split-conformal quantiles, for rows that are clustered by patient."""

import numpy as np

from wsitool.targets.base import Floats

TOLERANCE = 1e-9  # absorbs rounding error in the cumulative weights


def find_conformal_quantile(scores: Floats, weights: Floats, level: float) -> float | None:
    """Return the lowest of `scores` that bounds a new patient's score with probability `level`.

    The `weights` of each patient's rows sum to 1. The new patient is counted as an infinite score
    with weight 1, so the result is None if n / (n + 1) < `level`, where n is the patient count.
    """
    order = np.argsort(scores)
    index = np.searchsorted(weights[order].cumsum(), level * (weights.sum() + 1) - TOLERANCE)
    return float(scores[order[index]]) if index < len(scores) else None
