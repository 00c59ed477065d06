"""The ROC curve and its area, vectorized over resamples of a cohort."""

import numpy as np
from numpy.typing import NDArray

from wsitool.targets.base import Floats
from wsitool.targets.weighted_sums import sum_by_group


class RocCurve:
    """The ROC curve of `scores` [rows] for separating cases (positive rows) from controls.

    `weights` [samples, rows] has one weight vector per resample.
    """

    def __init__(self, is_case: NDArray[np.bool_], scores: Floats) -> None:
        thresholds, ranks = np.unique(-scores, return_inverse=True)
        self._threshold_count = len(thresholds)
        self._groups = ranks + len(thresholds) * is_case

    def compute_counts(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return the total weight of the controls and of the cases at each distinct score.

        Both arrays are [samples, distinct scores], in descending order of score.
        """
        counts = sum_by_group(weights, self._groups, 2 * self._threshold_count)
        return counts[:, : self._threshold_count], counts[:, self._threshold_count :]

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_auc(self, weights: Floats) -> Floats:
        """Compute the AUC [samples]. Ties count half. It is NaN without cases or controls."""
        controls, cases = self.compute_counts(weights)
        concordant_pairs = np.vecdot(controls, cases.cumsum(1)) - np.vecdot(controls, cases) / 2
        return np.asarray(concordant_pairs / (controls.sum(1) * cases.sum(1)))
