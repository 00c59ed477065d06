"""Decision thresholds: fitting them on held-out patients, and applying them to probabilities."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.prediction import THRESHOLD_PREFIX
from wsitool.targets.base import Floats, Scores
from wsitool.targets.quantiles import find_conformal_quantile

SENSITIVITY_CONFIDENCE = 0.75  # the probability that the true sensitivity meets the requested one
PRIOR_PATIENTS = 2  # weight of the prior in `fit_balanced_threshold`, in patients per class
MIN_PROBABILITY = 1e-4  # clips the probabilities for a balanced threshold, to bound the log odds


def apply_thresholds(probabilities: Floats, classes: Sequence[str], thresholds: Scores) -> Floats:
    """Rescale `probabilities` [..., classes] so that their argmax is the predicted class.

    Each probability is divided by its class's threshold, `thresholds[THRESHOLD_PREFIX + class]`.
    A class that is not in `thresholds` uses 1 minus the sum of the other thresholds.
    """
    if not thresholds:
        return probabilities
    remainder = 1 - sum(thresholds.values())
    odds = probabilities / [thresholds.get(THRESHOLD_PREFIX + name, remainder) for name in classes]
    return np.asarray(odds / odds.sum(-1, keepdims=True))


def fit_balanced_threshold(
    probabilities: Floats, is_positive: NDArray[np.bool_], weights: Floats, prevalence: float
) -> float:
    """Return the positive-class probability at which sensitivity equals specificity.

    The threshold is the midpoint of the two classes' mean log odds, which has far lower variance
    than the optimum of the ROC curve. With few patients it is shrunk toward `prevalence`, the
    threshold at which a calibrated model has about equal sensitivity and specificity.
    """
    from scipy.special import expit, logit

    log_odds = logit(probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))
    class_weights = np.stack([is_positive, ~is_positive]) * weights
    threshold = logit(prevalence)
    if patient_count := class_weights.sum(1).min():
        midpoint = (class_weights @ log_odds / class_weights.sum(1)).mean()
        threshold = (patient_count * midpoint + PRIOR_PATIENTS * threshold) / (
            patient_count + PRIOR_PATIENTS
        )
    return round(float(expit(threshold)), 6)


def fit_sensitivity_threshold(
    probabilities: Floats, patients: Sequence[str], sensitivity: float
) -> float:
    """Return the highest threshold that reaches `sensitivity` with SENSITIVITY_CONFIDENCE.

    `probabilities` and `patients` are those of the held-out positive rows.
    """
    from scipy.special import bdtr

    _, inverse, counts = np.unique(patients, return_inverse=True, return_counts=True)
    patient_count = len(counts)
    # The k-th lowest probability is too high if fewer than k patients are below the true quantile.
    rank = (
        bdtr(np.arange(patient_count), patient_count, 1 - sensitivity) <= 1 - SENSITIVITY_CONFIDENCE
    ).sum()
    quantile = find_conformal_quantile(
        -probabilities, 1 / counts[inverse], 1 - rank / (patient_count + 1)
    )
    if quantile is None:
        raise ValueError(
            f"{patient_count} positive patients are too few for sensitivity={sensitivity}"
        )
    return float(np.clip(-quantile * (1 - 1e-6), 1e-12, 1 - 1e-12))  # ties count as positive


def count_required_positives(sensitivity: float) -> int:
    """Return the minimum number of positive patients that `fit_sensitivity_threshold` needs."""
    return math.floor(math.log(1 - SENSITIVITY_CONFIDENCE) / math.log(sensitivity)) + 1
