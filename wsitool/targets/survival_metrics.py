"""Survival metrics, vectorized over resamples of a cohort.

`weights` [samples, n] has one weight vector per resample of the n patients. Survival libraries
evaluate one resample per call, which would take minutes. The Kaplan-Meier curves need no
resampling, so they are computed with SciPy.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsitool.targets import interval_specs
from wsitool.targets.base import Floats
from wsitool.targets.interval_specs import IntervalSpec, build_bounded_spec, normalize_mask
from wsitool.targets.roc import RocCurve
from wsitool.targets.weighted_sums import DominanceSums, average_finite, sum_by_group

MAX_NEWTON_STEPS, NEWTON_TOLERANCE = 12, 1e-4
MIN_ASYMPTOTIC_EVENTS = 20  # with fewer, the log-rank test's usual variance is too small


class SurvivalMetrics:
    """The metrics of the predicted `risks` [n] against `y_true` [n, 2] (time, event)."""

    def __init__(self, y_true: Floats, risks: Floats) -> None:
        self.times, self.events, self.risks = y_true[:, 0], y_true[:, 1] > 0, risks
        self._distinct_times, self._time_indices = np.unique(self.times, return_inverse=True)
        self._risk_ranks = np.unique(risks, return_inverse=True)[1]
        # Sort by descending time. At tied times, censoring counts as later than an event.
        self._order = np.lexsort((self.events, -self.times))
        self._exit_ranks = ranks = 2 * self._time_indices + ~self.events
        # For each event, the number of patients who outlived it.
        self._later_counts = len(risks) - np.sort(ranks).searchsorted(ranks[self.events], "right")

    def compute_concordance(self, weights: Floats) -> Floats:
        """Compute Harrell's c-index [samples]: the concordant fraction of comparable pairs."""
        return self._compute_concordances(weights, [weights])[0]

    @np.errstate(divide="ignore", invalid="ignore")
    def _compute_concordances(self, weights: Floats, event_weights: list[Floats]) -> list[Floats]:
        """Compute one c-index [samples] for each array in `event_weights`.

        In each comparable pair, that array weights the patient with the earlier event, and
        `weights` weights the other patient.
        """
        sorted_weights = weights[:, self._order]
        concordant = self._lower_risk_sums.compute(sorted_weights)
        comparable = np.cumulative_sum(sorted_weights, axis=1, include_initial=True)[
            :, self._later_counts
        ]
        pair_weights = (values[:, self.events] for values in event_weights)
        return [np.vecdot(w, concordant) / np.vecdot(w, comparable) for w in pair_weights]

    @cached_property
    def _lower_risk_sums(self) -> DominanceSums:
        """For each event, sums the weights of the lower-risk patients who outlived it."""
        ranks = self._risk_ranks
        return DominanceSums(ranks[self._order], self._later_counts, ranks[self.events])

    def compute_losses(self) -> Floats:
        """Compute, per patient, the fraction of other patients who form a discordant pair."""
        ranks, is_event = self._risk_ranks, self.events
        losses = np.zeros(len(ranks))
        concordant = self._lower_risk_sums.compute(np.ones((1, len(ranks))))[0]
        losses[is_event] = self._later_counts - concordant
        event_ranks = ranks[self._order][is_event[self._order]][::-1]  # earliest first
        earlier_sums = DominanceSums(event_ranks, self._count_earlier_events(is_event), ranks)
        losses += earlier_sums.compute(np.ones((1, len(event_ranks))))[0]
        return losses / max(1, len(ranks) - 1)

    def _count_earlier_events(self, is_counted: NDArray[np.bool_]) -> NDArray[np.int64]:
        return np.sort(self._exit_ranks[is_counted]).searchsorted(self._exit_ranks)

    def build_concordance_spec(self, horizon: float = np.inf) -> IntervalSpec:
        """Specify the interval of a c-index that counts only the events before `horizon`.

        The coefficients give the variance of the c-index for randomly ordered risks.
        """
        is_counted = self.events & (self.times < horizon)
        earlier_counts = self._count_earlier_events(is_counted)
        later_counts = np.zeros(len(self.times))
        later_counts[is_counted] = self._later_counts[is_counted[self.events]]
        variances = np.square(later_counts - earlier_counts) + later_counts
        return build_bounded_spec(np.sqrt(variances / 3) / max(1, later_counts.sum()))

    def build_interval_specs(
        self, times: Sequence[float], is_high: NDArray[np.bool_]
    ) -> dict[str, IntervalSpec]:
        """Specify the confidence interval of each metric of `compute_metrics`, for `times`."""
        aucs = {
            time: interval_specs.compute_auc_coefficients(*self._split_cases_and_controls(time))
            for time in times
        }
        brier = IntervalSpec("log", None, (0, 1))
        group_events = (normalize_mask(self.events & mask) for mask in (is_high, ~is_high))
        return {
            "c_index": self.build_concordance_spec(),
            "uno_c_index": self.build_concordance_spec(max(times)),
            "time_auc": build_bounded_spec(np.mean(list(aucs.values()), axis=0)),
            "brier": brier,
            **{f"time_auc_{time:g}": build_bounded_spec(aucs[time]) for time in times},
            **{f"brier_{time:g}": brier for time in times},
            "hazard_ratio": IntervalSpec("log", np.add(*group_events)),
        }

    def _split_cases_and_controls(self, time: float) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return masks [n] of cases (event at or before `time`) and controls (followed longer)."""
        return self.events & (self.times <= time), self.times > time

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_metrics(
        self, weights: Floats, survival_by_time: Mapping[float, Floats], is_high: NDArray[np.bool_]
    ) -> dict[str, Floats]:
        """Compute each metric [samples], with inverse probability of censoring weights (IPCW).

        `survival_by_time` has the predicted survival probabilities [n]; its last time truncates
        Uno's c-index. `is_high` [n] marks the high-risk group.
        """
        deaths, exits = self._sum_by_time(weights * self.events), self._sum_by_time(weights)
        # Kaplan-Meier estimate of remaining uncensored. At tied times, events precede censoring.
        censoring_hazards = (exits - deaths) / (_reverse_cumsum(exits) - deaths)
        p_uncensored = np.nan_to_num(1 - censoring_hazards, nan=1).cumprod(1)
        ipcw_by_time = np.where(p_uncensored > 0, 1 / p_uncensored, 0)
        ipcw, aucs, briers = ipcw_by_time[:, self._time_indices], {}, {}
        for time, survival in survival_by_time.items():
            is_case, is_control = self._split_cases_and_controls(time)
            cases, controls = weights * ipcw * is_case, weights * is_control
            aucs[f"time_auc_{time:g}"] = RocCurve(is_case, self.risks).compute_auc(cases + controls)
            index = np.searchsorted(self._distinct_times, time, "right")
            control_ipcw = ipcw_by_time[:, index - 1] if index else 1
            errors = cases @ survival**2 + control_ipcw * (controls @ (1 - survival) ** 2)
            briers[f"brier_{time:g}"] = np.where(controls.any(1), errors / weights.sum(1), np.nan)
        uno_weights = weights * ipcw**2 * (self.times < max(survival_by_time))
        harrell, uno = self._compute_concordances(weights, [weights, uno_weights])
        return {
            "c_index": harrell,
            "uno_c_index": uno,
            "time_auc": average_finite(np.column_stack(list(aucs.values()))),
            "brier": average_finite(np.column_stack(list(briers.values()))),
            **aucs,
            **briers,
            "hazard_ratio": self.compute_hazard_ratio(weights, is_high),
        }

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_hazard_ratio(self, weights: Floats, is_high: NDArray[np.bool_]) -> Floats:
        """Fit the Cox hazard ratio [samples] of `is_high`; NaN unless both groups have events."""
        event_indices = np.unique(self._time_indices[self.events])
        high_at_risk = _reverse_cumsum(self._sum_by_time(weights * is_high))[:, event_indices]
        low_at_risk = _reverse_cumsum(self._sum_by_time(weights * ~is_high))[:, event_indices]
        low_at_risk += high_at_risk + low_at_risk == 0  # an empty risk set must not give 0 / 0
        deaths = self._sum_by_time(weights * self.events)[:, event_indices]
        high_deaths, slope = weights @ (self.events & is_high), np.zeros(len(weights))
        for _ in range(MAX_NEWTON_STEPS):
            high_hazards = high_at_risk * np.exp(slope)[:, None]
            fractions = high_hazards / (high_hazards + low_at_risk)
            expected = deaths * fractions
            step = (high_deaths - expected.sum(1)) / np.vecdot(expected, 1 - fractions)
            slope += step.clip(-1, 1)
            if not (np.abs(step) > NEWTON_TOLERANCE).any():
                break
        return np.where(np.abs(step) <= NEWTON_TOLERANCE, np.exp(slope), np.nan)

    def _sum_by_time(self, weights: Floats) -> Floats:
        """Sum `weights` at each distinct time, giving [samples, distinct times]."""
        return sum_by_group(weights, self._time_indices, len(self._distinct_times))


def fit_kaplan_meier(y_true: Floats) -> Any:
    """Return SciPy's survival function (`stats.ecdf(...).sf`) for times and events [n, 2]."""
    from scipy import stats

    return stats.ecdf(stats.CensoredData.right_censored(y_true[:, 0], y_true[:, 1] == 0)).sf


def build_life_table(y_true: Floats, times: Sequence[float]) -> dict[str, Any]:
    """Tabulate one group's number at risk and Kaplan-Meier survival at each of `times`."""
    survival = fit_kaplan_meier(y_true).evaluate(times).tolist() if len(y_true) else None
    return {
        "patients": len(y_true),
        "events": int(y_true[:, 1].sum()),
        "times": times,
        "at_risk": [int((y_true[:, 0] >= time).sum()) for time in times],
        "survival": survival or [None] * len(times),
    }


def compute_logrank_p(first: Floats, second: Floats) -> float | None:
    """Return the log-rank p-value of two groups, each given as times and events [n, 2].

    Return None if a group is empty or the variance is 0. The standard test has a type I error rate
    of 6.6% with 12 patients, so below MIN_ASYMPTOTIC_EVENTS events the variance is raised to at
    least the permutation variance of the log-rank scores.
    """
    if not (len(first) and len(second)):
        return None
    times, events = np.vstack([first, second]).T
    time_indices, n = np.unique(times, return_inverse=True)[1], len(times)
    is_first = np.arange(n) < len(first)
    deaths, at_risk = np.bincount(time_indices, events), _reverse_cumsum(np.bincount(time_indices))
    fractions = _reverse_cumsum(np.bincount(time_indices, is_first)) / at_risk
    tie_corrections = (at_risk - deaths) / np.maximum(at_risk - 1, 1)
    variance = (deaths * fractions * (1 - fractions)) @ tie_corrections
    if not variance > 0:
        return None
    scores = events - (deaths / at_risk).cumsum()[time_indices]
    if events.sum() < MIN_ASYMPTOTIC_EVENTS:
        variance = max(variance, len(first) * len(second) / n / (n - 1) * (scores @ scores))
    return math.erfc(abs(scores[is_first].sum()) / math.sqrt(2 * variance))


def _reverse_cumsum(counts: NDArray[Any]) -> Floats:
    return np.flip(np.flip(counts, -1).cumsum(-1), -1)
