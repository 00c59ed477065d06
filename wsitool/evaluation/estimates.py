"""Confidence intervals and p-values, from the jackknife over a cohort's patients.

The percentile bootstrap is not used, because its intervals have zero width for perfect predictions
and are too narrow in small cohorts.
tests/benchmarks/validity.py measures the coverage and the false-positive rates of this module.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, stdtrit

from wsitool.evaluation.resampling import MAX_BATCH_ELEMENTS
from wsitool.targets.base import Floats, MetricFunction
from wsitool.targets.interval_specs import IntervalSpec
from wsitool.utils.formatting import format_limits

MAX_REPLICATES = 400  # a larger cohort is divided into this many random groups of patients
PRIOR_DF = 10  # the weight of an `IntervalSpec`'s theoretical variance, in degrees of freedom
Z_95 = float(ndtri(0.975))
Z_GRID = np.sort(np.append(np.linspace(0, 8, 33), Z_95))  # normal quantiles, to find p-values
MIN_VARIANCE = 1e-24  # a smaller variance is rounding error

Transform = Callable[[Any], Any]
# Maps an `IntervalSpec.kind` to (transform, inverse) for Student's t limits. Both are increasing.
LINKS: dict[str, tuple[Transform, Transform]] = {
    "fisher": (np.arctanh, np.tanh),
    "log": (np.log, np.exp),
    "log_complement": (lambda x: -np.log1p(-x), lambda x: -np.expm1(-x)),
}
IDENTITY_LINK: tuple[Transform, Transform] = np.asarray, np.asarray


class Interval(NamedTuple):
    """A value with its 95% confidence limits, which are NaN if they cannot be estimated."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if np.isnan(self.value):
            return "not defined"
        return f"{self.value:.3f} ({format_limits(self.low, self.high) or 'no interval'})"


class Difference(NamedTuple):
    interval: Interval
    p_value: float  # two-sided; below 0.05 if and only if the interval excludes 0


@dataclass(frozen=True)
class Estimate:
    """A metric's value, with the jackknife statistics that determine its sampling variance."""

    value: float
    spec: IntervalSpec
    deviations: Floats  # [replicates], after the `LINKS` transform; squares sum to the variance
    # The theoretical variance if a patient's slides are independent, and if they are identical.
    prior: tuple[float, float] | None
    variance_factor: float

    @cached_property
    def interval(self) -> Interval:
        low, high = self.compute_limits(np.array([Z_95]))
        return Interval(self.value, float(low[0]), float(high[0]))

    @cached_property
    def _variance_and_df(self) -> tuple[float, float]:
        """The variance and its degrees of freedom.

        For Wilson limits the variance is divided by p(1 - p), giving 1 / effective sample size.
        """
        kind, (minimum, maximum) = self.spec.kind, self.spec.bounds
        variance, df = float(self.deviations @ self.deviations), _estimate_df(self.deviations)
        if not math.isfinite(self.value) or (math.isnan(variance) and kind != "proportion"):
            return math.nan, math.nan
        if kind in ("proportion", "bounded") and df:
            variance /= max((self.value - minimum) * (maximum - self.value), MIN_VARIANCE)
        if self.prior is None:
            return variance if df else math.nan, df
        independent_variance, clustered_variance = self.prior
        variance = (
            (df * variance + PRIOR_DF * clustered_variance) / (df + PRIOR_DF)
            if df
            else clustered_variance
        )
        if kind == "proportion":
            return min(max(variance, independent_variance), clustered_variance), math.inf
        return variance, df + PRIOR_DF

    def compute_limits(self, z: Floats) -> tuple[Floats, Floats]:
        """Compute the lower and upper limits for each standard normal quantile in `z`."""
        variance, df = self._variance_and_df
        margin = -stdtrit(df, ndtr(-z)) * math.sqrt(variance * self.variance_factor)
        minimum, maximum = self.spec.bounds
        if self.spec.kind in ("proportion", "bounded"):
            fraction = min(max((self.value - minimum) / (maximum - minimum), 0), 1)
            center = fraction + margin**2 / 2
            radius = margin * np.sqrt(fraction * (1 - fraction) + margin**2 / 4)
            low, high = (
                minimum + (maximum - minimum) * (center + sign * radius) / (1 + margin**2)
                for sign in (-1, 1)
            )
        else:
            transform, inverse = LINKS.get(self.spec.kind, IDENTITY_LINK)
            with np.errstate(all="ignore"):
                low, high = (inverse(transform(self.value) + sign * margin) for sign in (-1, 1))
        low = np.clip(low - self.spec.max_bias, minimum, self.value)
        return low, np.clip(high, self.value, maximum)


@dataclass(frozen=True)
class Jackknife:
    """A jackknife whose replicates each omit one group of patients.

    Two estimates can be subtracted only if they come from jackknives with the same groups.
    """

    patient_indices: NDArray[np.intp]  # [rows]
    group_indices: NDArray[np.intp]  # [rows]
    group_count: int
    variance_factor: float

    @classmethod
    def from_patient_ids(
        cls, patient_ids: Sequence[str], seed: int, variance_factor: float = 1
    ) -> Self:
        unique_ids, indices = np.unique(patient_ids, return_inverse=True)
        group_count = min(len(unique_ids), MAX_REPLICATES)
        groups = np.random.default_rng(seed).permutation(len(unique_ids)) % MAX_REPLICATES
        return cls(indices, groups[indices], group_count, variance_factor)

    def select_rows(self, mask: NDArray[np.bool_]) -> Self:
        patients, groups = self.patient_indices[mask], self.group_indices[mask]
        return replace(self, patient_indices=patients, group_indices=groups)

    def estimate_metrics(
        self, metric_function: MetricFunction, specs: Mapping[str, IntervalSpec]
    ) -> dict[str, Estimate]:
        """Estimate each metric of `metric_function`, from the whole cohort and each replicate."""
        groups = np.unique(self.group_indices)
        omitted_groups = np.append(-1, groups)[:, None]  # -1 omits no group: the whole cohort
        batch_size = max(1, MAX_BATCH_ELEMENTS // len(self.group_indices))
        with np.errstate(all="ignore"):  # a replicate may have no rows left
            batches = [
                metric_function(
                    (self.group_indices != omitted_groups[start : start + batch_size]).astype(float)
                )
                for start in range(0, len(omitted_groups), batch_size)
            ]
        estimates = {}
        for name in batches[0]:
            values = np.concatenate([batch[name] for batch in batches])
            estimates[name] = self._build_estimate(values, groups, specs.get(name, IntervalSpec()))
        return estimates

    def estimate_metric(self, function: Callable[[Floats], Floats], spec: IntervalSpec) -> Estimate:
        """Estimate one metric. `function` maps weights [replicates, rows] to [replicates]."""
        return self.estimate_metrics(lambda weights: {"": function(weights)}, {"": spec})[""]

    def estimate_mean(
        self, values: NDArray[Any], mask: NDArray[np.bool_], spec: IntervalSpec
    ) -> Estimate:
        """Estimate the mean of `values` over the rows in `mask`."""
        masked = np.where(mask, values, 0.0)
        return self.estimate_metric(lambda weights: weights @ masked / (weights @ mask), spec)

    def _build_estimate(
        self, values: Floats, groups: NDArray[np.intp], spec: IntervalSpec
    ) -> Estimate:
        """Summarize `values`: the whole cohort's metric, then one replicate per omitted group."""
        deviations, prior = np.zeros(self.group_count), None
        with np.errstate(all="ignore"):
            replicates = LINKS.get(spec.kind, IDENTITY_LINK)[0](values[1:])
            deviations[groups] = (replicates - replicates.mean()) * math.sqrt(1 - 1 / len(groups))
        if len(groups) == 1 or not np.isfinite(deviations).all():
            deviations[:] = np.nan  # the metric is undefined if a single group is omitted
        if (coefficients := spec.coefficients) is not None:
            patient_sums = np.bincount(self.patient_indices, coefficients)
            prior = float(coefficients @ coefficients), float(patient_sums @ patient_sums)
        return Estimate(float(values[0]), spec, deviations, prior, self.variance_factor)


def _estimate_df(deviations: Floats) -> float:
    """Estimate Satterthwaite's degrees of freedom, which are low if a few `deviations` dominate."""
    squares = np.square(deviations)
    if not squares.sum() > MIN_VARIANCE:
        return 0
    squares = squares[squares > 0] / squares.sum()
    excess = max(float(squares @ squares) - 1 / len(squares), MIN_VARIANCE)
    return max(1, min(2 / excess, len(squares) - 1))


def compute_variance_factor(fold_count: int) -> float:
    """Compute Nadeau and Bengio's correction, (1/k + 1/(k - 1)) / (1/k), for k folds.

    Each fold is training data for the others, so their errors are correlated: under the null
    hypothesis, the pooled metric has about twice the variance of independent predictions.
    """
    return 1 + fold_count / (fold_count - 1)


def correct_p_value(p_value: float, variance_factor: float) -> float:
    """Recompute a two-sided `p_value` for a statistic with `variance_factor` times the variance."""
    return float(2 * ndtr(ndtri(p_value / 2) / math.sqrt(variance_factor)))


def subtract_estimates(
    first: Estimate, second: Estimate, has_same_outputs: bool = False
) -> Difference:
    """Combine the two estimates' limits by Newcombe's method, with their jackknife correlation.

    `has_same_outputs` means that both estimates score identical model outputs. The difference then
    has zero variance, unless the metric also depends on a threshold that differs. Equal estimates
    alone do not imply that: two different models can both have an AUC of 1.
    """
    value = first.value - second.value
    if has_same_outputs and np.allclose(
        [value, *first.deviations], [0, *second.deviations], rtol=0, atol=1e-12, equal_nan=True
    ):
        return Difference(Interval(0.0, 0.0, 0.0), 1.0)
    correlation = _compute_correlation(first, second)
    (first_low, first_high), (second_low, second_high) = (
        estimate.compute_limits(Z_GRID) for estimate in (first, second)
    )

    def combine_margins(a: Floats, b: Floats) -> Floats:
        with np.errstate(all="ignore"):
            squares = a**2 + b**2 - 2 * correlation * a * b
        return np.maximum.accumulate(np.sqrt(squares.clip(0)))

    lower_margins = combine_margins(first.value - first_low, second_high - second.value)
    upper_margins = combine_margins(first_high - first.value, second.value - second_low)
    low, high = value - lower_margins[Z_GRID == Z_95][0], value + upper_margins[Z_GRID == Z_95][0]
    if not np.isfinite([low, high]).all():
        return Difference(Interval(value, math.nan, math.nan), math.nan)
    margins = lower_margins if value > 0 else upper_margins
    is_finite = np.isfinite(margins)
    z = np.interp(abs(value), margins[is_finite], Z_GRID[is_finite]) if value else 0
    return Difference(Interval(value, float(low), float(high)), float(2 * ndtr(-z)))


def _compute_correlation(first: Estimate, second: Estimate) -> float:
    norms = float(np.linalg.norm(first.deviations) * np.linalg.norm(second.deviations))
    covariance, coefficients = float(first.deviations @ second.deviations), first.spec.coefficients
    if first.spec.kind == "proportion" and coefficients is not None and covariance > 0:
        # Newcombe's continuity correction keeps the interval wide if the two agree on every row.
        covariance = max(0, covariance - float(coefficients.max()) ** 2 / 2)
    return covariance / norms if norms > MIN_VARIANCE else 0


def average_estimates(estimates: Sequence[Estimate], sizes: Sequence[int]) -> Estimate:
    """Average one metric over disjoint subgroups, weighted by their `sizes`."""
    weights, first = np.divide(sizes, sum(sizes)), estimates[0]
    transform, inverse = LINKS.get(first.spec.kind, IDENTITY_LINK)
    with np.errstate(all="ignore"):
        value = inverse(weights @ transform(np.array([estimate.value for estimate in estimates])))
    max_bias = weights @ [estimate.spec.max_bias for estimate in estimates]
    priors = np.array([estimate.prior or (0, 0) for estimate in estimates])
    return Estimate(
        float(value),
        first.spec._replace(coefficients=None, max_bias=float(max_bias)),
        weights @ np.array([estimate.deviations for estimate in estimates]),
        first.prior and tuple(weights**2 @ priors),
        first.variance_factor,
    )


def adjust_p_values(p_values: Sequence[float]) -> Floats:
    """Apply Holm's method. A NaN marks a test that was not run, and is not counted."""
    values = np.array(p_values, float)
    order = values.argsort()[: np.isfinite(values).sum()]
    values[order] = np.maximum.accumulate(values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return values


def describe_interval_method(is_cross_validated: bool, has_comparisons: bool) -> str:
    """Return the sentences on confidence intervals and p-values for the Methods section."""
    text = (
        "95% confidence intervals were computed from the jackknife over patients (in "
        f"{MAX_REPLICATES} random groups if there were more patients), with Wilson score limits "
        "for proportions and concordance metrics, and t limits on a transformed scale for the "
        "others. They are not adjusted for multiple comparisons."
    )
    if is_cross_validated:
        text += (
            " Out-of-fold predictions are not independent, so their variances in all intervals and "
            "tests were multiplied by 1 + k/(k − 1) for k folds (Nadeau and Bengio's correction)."
        )
    if has_comparisons:
        text += (
            " Differences had Newcombe's intervals, with the jackknife correlation of the two "
            "estimates, and two-sided p-values from inverting those intervals. Adjusted p-values "
            "used Holm's method over the comparisons of one metric."
        )
    return text
