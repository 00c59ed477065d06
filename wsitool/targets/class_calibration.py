"""Temperature scaling with class offsets, which calibrates a network's class probabilities."""

import math

import numpy as np

from wsitool.targets.base import Floats, WeightedOutputs
from wsitool.targets.priors import compute_t_penalty

# The log temperature has a prior, because noisy per-fold temperatures lower the pooled AUC.
PRIOR_CENTER, PRIOR_SCALE = math.log(1.2), 0.3
LOG_TEMPERATURE_BOUNDS = (-2.5, 3.5)
MAX_IN_SAMPLE_WEIGHT = 10  # cap on the total weight (in patients) of the overfitted training rows
OFFSET_PRIOR_STD = 10.0  # keeps the offset of a class without patients finite
MAX_NEWTON_STEPS, NEWTON_TOLERANCE = 100, 1e-3


def softmax(logits: Floats) -> Floats:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))


def compute_cross_entropy(data: WeightedOutputs, smoothing: float = 0) -> tuple[float, Floats]:
    """Return the weighted cross-entropy of the logits [n, classes], and its gradient."""
    probabilities, class_count = softmax(data.values), data.values.shape[1]
    expected = (data.y_true == np.arange(class_count)) * (1 - smoothing) + smoothing / class_count
    loss = -data.weights @ (expected * np.log(probabilities + 1e-300)).sum(1)
    return float(loss), data.weights[:, None] * (probabilities - expected)


def fit_scaling(held_out: WeightedOutputs, in_sample: WeightedOutputs) -> tuple[float, Floats]:
    """Return the temperature and offsets [classes] of softmax(logits / temperature + offsets).

    The offsets make each class's expected count equal its observed count, which removes the shift
    from class weights and label smoothing. The temperature is fitted to `held_out` alone. As in
    Platt's method, the labels are smoothed to a probability of (n + 1) / (n + 2) for n patients.
    """
    from scipy.optimize import minimize_scalar

    cohort = _build_weighted_cohort(held_out, in_sample)
    held_out = held_out._replace(weights=cohort.weights[: len(held_out.weights)])
    class_count = cohort.values.shape[1]
    smoothing = class_count / (class_count - 1) / (held_out.weights.sum() + 2)

    def compute_objective(log_temperature: float) -> float:
        temperature = math.exp(log_temperature)
        logits = held_out.values / temperature + _fit_offsets(cohort, temperature)
        penalty = compute_t_penalty(log_temperature, PRIOR_CENTER, PRIOR_SCALE)
        return compute_cross_entropy(held_out._replace(values=logits), smoothing)[0] + penalty

    result = minimize_scalar(
        compute_objective, bounds=LOG_TEMPERATURE_BOUNDS, options={"xatol": 0.01}
    )
    temperature = round(math.exp(result.x), 4)
    return temperature, _fit_offsets(cohort, temperature).round(6)


def _build_weighted_cohort(
    held_out: WeightedOutputs, in_sample: WeightedOutputs
) -> WeightedOutputs:
    """Concatenate `held_out` and `in_sample`, with new row weights.

    The total weight of `in_sample` is capped at MAX_IN_SAMPLE_WEIGHT. Each class is then rescaled
    to its prevalence in the whole cohort, because the prevalence among a few validation patients
    would add noise to each fold's offsets.
    """
    # Use uniform weights within each of the two sets, since an expected count weights rows equally.
    held_out_weights, in_sample_weights = (
        np.full(len(part.weights), part.weights.sum() / max(len(part.weights), 1))
        for part in (held_out, in_sample)
    )
    in_sample_scale = MAX_IN_SAMPLE_WEIGHT / max(in_sample_weights.sum(), MAX_IN_SAMPLE_WEIGHT)
    weights = np.append(held_out_weights, in_sample_scale * in_sample_weights)
    cohort = WeightedOutputs.concatenate([held_out, in_sample])
    labels = cohort.y_true[:, 0].astype(int)
    counts = np.bincount(labels, np.append(held_out_weights, in_sample_weights))
    class_totals = weights.sum() * counts / counts.sum()
    return cohort._replace(
        weights=weights * class_totals[labels] / np.bincount(labels, weights)[labels]
    )


def _fit_offsets(data: WeightedOutputs, temperature: float) -> Floats:
    """Fit the offsets [classes] by Newton's method, halving the step limit after an overshoot."""
    logits, class_count = data.values / temperature, data.values.shape[1]
    observed = np.bincount(data.y_true[:, 0].astype(int), data.weights, class_count)
    precision, offsets = OFFSET_PRIOR_STD**-2, np.zeros(class_count)
    max_step, previous_step = 2.0, np.zeros(class_count)
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = softmax(logits + offsets)
        expected = data.weights @ probabilities
        hessian = np.diag(expected + precision) - (probabilities.T * data.weights) @ probabilities
        step = np.linalg.solve(hessian, observed - expected - precision * offsets)
        if (step_size := np.abs(step).max()) < NEWTON_TOLERANCE:
            return np.asarray(offsets + step)
        if step @ previous_step < 0:
            max_step /= 2
        previous_step = step * min(1, max_step / step_size)
        offsets = offsets + previous_step
    return offsets
