"""Regression metrics. `weights` [samples, rows] has one weight vector per resample of a cohort."""

import numpy as np

from wsitool.targets.base import Floats
from wsitool.targets.interval_specs import IntervalSpec, build_proportion_spec
from wsitool.targets.weighted_sums import sum_by_group


@np.errstate(divide="ignore", invalid="ignore")
def compute_metrics(predictions: Floats, y_true: Floats, weights: Floats) -> dict[str, Floats]:
    """Compute each metric [samples] for `predictions` [rows, 3]: value, lower and upper limit."""
    y_pred, low, high = predictions.T
    fractions = weights / weights.sum(1, keepdims=True)
    variance = (fractions * np.square(y_true - (fractions @ y_true)[:, None])).sum(1)
    predicted_ranks, true_ranks = _compute_ranks(y_pred, weights), _compute_ranks(y_true, weights)
    r_squared = 1 - fractions @ np.square(y_pred - y_true) / variance
    return {
        "r": compute_correlation(y_pred, y_true, weights),
        "spearman": compute_correlation(predicted_ranks, true_ranks, weights),
        "r2": np.where(np.ptp(y_true), r_squared, np.nan),
        "mae": fractions @ np.abs(y_pred - y_true),
        "coverage": fractions @ ((low <= y_true) & (y_true <= high)),
    }


def build_interval_specs(row_count: int) -> dict[str, IntervalSpec]:
    """Specify the confidence interval of each metric of `compute_metrics`."""
    return {
        "r": build_correlation_spec(row_count),
        "spearman": build_correlation_spec(row_count),
        "r2": IntervalSpec("log_complement"),
        "mae": IntervalSpec("log"),
        "coverage": build_proportion_spec(np.ones(row_count, bool)),
    }


def build_correlation_spec(row_count: int) -> IntervalSpec:
    """Specify a correlation's interval. Its Fisher transform has variance 1 / (row_count - 3)."""
    return IntervalSpec("fisher", np.full(row_count, (row_count * max(row_count - 3, 0.1)) ** -0.5))


@np.errstate(divide="ignore", invalid="ignore")
def compute_correlation(first: Floats, second: Floats, weights: Floats) -> Floats:
    """Compute Pearson's r [samples] under each row of `weights`; NaN if an input is constant."""
    fractions = weights / weights.sum(1, keepdims=True)
    x, y = (values - np.vecdot(fractions, values)[:, None] for values in (first, second))
    weighted_x = fractions * x
    variances = [np.vecdot(weighted_x, x), np.vecdot(fractions * y, y)]
    # A variance below `floors` is only rounding error, so the input counts as constant.
    floors = [1e-24 * np.square(values).max() for values in (first, second)]
    is_defined = (variances[0] > floors[0]) & (variances[1] > floors[1])
    return np.where(is_defined, np.vecdot(weighted_x, y) / np.sqrt(np.prod(variances, 0)), np.nan)


def _compute_ranks(values: Floats, weights: Floats) -> Floats:
    """Compute the midrank [samples, rows] of each value, with `weights` as frequencies."""
    indices = np.unique(values, return_inverse=True)[1]
    counts = sum_by_group(weights, indices, int(indices.max()) + 1)
    return np.asarray((counts.cumsum(1) - counts / 2)[:, indices])
