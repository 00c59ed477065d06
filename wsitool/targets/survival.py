"""The survival target (`--time-column` with `--event-column`): a Cox model of censored times."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.artifacts.prediction import THRESHOLD_PREFIX, TargetPrediction
from wsitool.errors import InputError
from wsitool.targets import base
from wsitool.targets.base import CalibrationData, Floats, MetricFunction, Scores, WeightedOutputs
from wsitool.targets.cox import MAX_LOG_HAZARD, compute_cox_loss, estimate_baseline_hazard
from wsitool.targets.interval_specs import IntervalSpec
from wsitool.targets.survival_columns import SurvivalColumns
from wsitool.targets.survival_metrics import SurvivalMetrics, build_life_table, compute_logrank_p

if TYPE_CHECKING:
    from torch import Tensor

SURVIVAL_PREFIX = "survival_"  # prefixes the prediction column of each time, as in survival_12
SLOPE_PRIOR_MEAN, SLOPE_PRIOR_STD = 0.5, 0.25  # the log hazard ratio per unit of risk
MAX_SLOPE = 5.0


@dataclass(frozen=True)
class SurvivalTarget(SurvivalColumns):
    """risk = (output − mean) / std, and S(time) = exp(−hazard(time) · exp(slope · risk))

    In every fold the risk is a z-score among the training patients, so folds can be pooled.
    """

    mean: float = 0.0
    std: float = 1.0
    median: float = 0.0  # the cohort's median risk, which is the threshold of the high-risk group
    slope: float = 1.0
    hazards: list[float] = field(default_factory=list)  # cumulative baseline hazard at `times`

    kind = "survival"
    primary_metric, chance_level = "c_index", 0.5
    printed_metrics = ("c_index", "uno_c_index", "time_auc", "brier", "hazard_ratio", "logrank_p")
    is_patient_level = True
    min_batch_size = 2
    json_keys: ClassVar = {"std": "spread"}

    def assign_strata(self, y_true: Floats) -> list[str]:
        return ["event" if is_event else "censored" for is_event in y_true[:, 1]]

    def fit_label_statistics(self, y_true: Floats) -> Self:
        if y_true[:, 1].sum() < 2:
            raise InputError(f"{self.event} has fewer than two events among the training patients")
        return self

    def compute_loss(self, outputs: Tensor, y_true: Tensor, is_labeled: Tensor, **_: Any) -> Tensor:
        """Compute Cox's loss, with Breslow's method for ties and risk sets within the batch."""
        import torch

        times, order = y_true[:, 0].sort(descending=True)
        risks, is_labeled, events = outputs[order, 0], is_labeled[order], y_true[order, 1]
        log_risk_sums = (risks - 1e4 * (1 - is_labeled)).logcumsumexp(0)
        last_tie_indices = torch.searchsorted(-times, -times, right=True) - 1
        return (
            (log_risk_sums[last_tie_indices] - risks) * events
        ).sum() / is_labeled.sum().clamp_min(1)

    def compute_log_loss(self, data: WeightedOutputs) -> tuple[float, Floats]:
        return compute_cox_loss(data)

    @classmethod
    def calibrate_members(
        cls, members: Sequence[Self], data: Sequence[CalibrationData]
    ) -> list[Self]:
        """Standardize each network on its training rows, and fit one slope on the held-out rows."""
        from scipy.optimize import minimize_scalar

        targets = [
            replace(member, mean=float(part.train.mean()), std=float(part.train.std()) or 1.0)
            for member, part in zip(members, data, strict=True)
        ]

        def pool_risks(parts: Iterable[WeightedOutputs]) -> WeightedOutputs:
            return WeightedOutputs.concatenate(
                part._replace(values=(part.values - member.mean) / member.std)
                for member, part in zip(targets, parts, strict=True)
            )

        def compute_objective(slope: float) -> float:
            loss, _ = compute_cox_loss(held_out._replace(values=slope * held_out.values))
            return loss + ((slope - SLOPE_PRIOR_MEAN) / SLOPE_PRIOR_STD) ** 2 / 2

        held_out = pool_risks(part.held_out for part in data)
        in_sample = pool_risks(part.in_sample for part in data)
        cohort = WeightedOutputs.concatenate([held_out, in_sample])
        slope = round(float(minimize_scalar(compute_objective, bounds=(0, MAX_SLOPE)).x), 4)
        log_hazards = cohort._replace(values=slope * cohort.values)
        hazards = estimate_baseline_hazard(log_hazards, members[0].times).round(6).tolist()
        risks = cohort.values[:, 0]
        median = float(np.quantile(risks, 0.5, weights=cohort.weights, method="inverted_cdf"))
        return [replace(member, median=median, slope=slope, hazards=hazards) for member in targets]

    @classmethod
    def from_ensemble(cls, members: Sequence[Self]) -> Self:
        return replace(members[0], median=fmean(member.median for member in members))

    def compute_scores(self, outputs: Floats) -> dict[str, Floats]:
        risk = (outputs[:, 0] - self.mean) / self.std
        hazard_ratios = np.exp(np.minimum(self.slope * risk, MAX_LOG_HAZARD))
        survival = np.exp(-np.outer(self.hazards, hazard_ratios))
        return {"risk": risk, **dict(zip(self._survival_columns, survival, strict=True))}

    def build_prediction(self, scores: Scores) -> TargetPrediction:
        """Build the prediction. A per-fold threshold in `scores` overrides `self.median`."""
        risk, threshold = scores["risk"], scores.get(THRESHOLD_PREFIX + "risk", self.median)
        group = "high" if risk > threshold else "low"
        values = {"risk": risk, "risk_group": group, **scores, THRESHOLD_PREFIX + "risk": threshold}
        return TargetPrediction(self.name, f"{group} risk", values)

    @property
    def _survival_columns(self) -> list[str]:
        return [f"{SURVIVAL_PREFIX}{time:g}" for time in self.times]

    def build_label_columns(self, y_true: Floats) -> dict[str, list[Any]]:
        times, events = (pl.Series(column, nan_to_null=True) for column in y_true.T)
        return {"time": times.to_list(), "event": events.cast(pl.Boolean).to_list()}

    def recover_outputs(self, rows: pl.DataFrame) -> Floats:
        return rows["risk"].to_numpy()[:, None]

    def build_primary_metric_function(self, outputs: Floats, y_true: Floats) -> base.SingleMetric:
        return SurvivalMetrics(y_true, outputs[:, 0]).compute_concordance

    def build_metric_function(self, rows: pl.DataFrame, y_true: Floats) -> MetricFunction:
        metrics, is_high = SurvivalMetrics(y_true, rows["risk"].to_numpy()), _is_high_risk(rows)
        columns = zip(self.times, self._survival_columns, strict=True)
        survival_by_time = {time: rows[name].to_numpy() for time, name in columns}
        return lambda weights: metrics.compute_metrics(weights, survival_by_time, is_high)

    def build_interval_specs(self, rows: pl.DataFrame, y_true: Floats) -> dict[str, IntervalSpec]:
        metrics = SurvivalMetrics(y_true, rows["risk"].to_numpy())
        return metrics.build_interval_specs(self.times, _is_high_risk(rows))

    def build_primary_interval_spec(self, y_true: Floats) -> IntervalSpec:
        return SurvivalMetrics(y_true, np.zeros(len(y_true))).build_concordance_spec()

    def compute_losses(self, rows: pl.DataFrame, y_true: Floats) -> Floats:
        return SurvivalMetrics(y_true, rows["risk"].to_numpy()).compute_losses()

    def count_positives(self, y_true: Floats) -> int | None:
        return int(y_true[:, 1].sum())

    def build_report_details(self, rows: pl.DataFrame, y_true: Floats) -> dict[str, Any]:
        is_high = _is_high_risk(rows)
        groups = {"low": y_true[~is_high], "high": y_true[is_high]}
        return {
            "events": int(y_true[:, 1].sum()),
            "logrank_p": compute_logrank_p(*groups.values()),
            "groups": {name: build_life_table(group, self.times) for name, group in groups.items()},
        }


def _is_high_risk(rows: pl.DataFrame) -> NDArray[np.bool_]:
    return (rows["risk_group"] == "high").to_numpy()
