"""The regression target (`--value-column`)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import polars as pl

from wsitool.artifacts.prediction import TargetPrediction
from wsitool.errors import InputError
from wsitool.options.groups import LabelTable
from wsitool.targets import base, value_metrics
from wsitool.targets.base import CalibrationData, Floats, MetricFunction, Scores, WeightedOutputs
from wsitool.targets.interval_specs import IntervalSpec
from wsitool.targets.numbers import parse_numbers
from wsitool.targets.quantiles import find_conformal_quantile
from wsitool.utils.formatting import format_interval

if TYPE_CHECKING:
    from torch import Tensor

COVERAGE = 0.9  # the nominal probability of the interval from `value_low` to `value_high`
MAX_STRATA, MIN_STRATUM_SIZE = 4, 10
HUBER_DELTA = 2.0  # in standard deviations; the loss is linear in larger errors


@dataclass(frozen=True)
class ValueTarget(base.Target):
    """A regression target, with value = mean + std · output."""

    mean: float = 0.0
    std: float = 1.0
    interval_half_width: float = 0.0  # the prediction interval is value ± this width

    kind = "value"
    flags = ("--value-column",)
    primary_metric, chance_level = "r", 0.0
    printed_metrics = ("r", "spearman", "r2", "mae", "coverage")
    json_keys: ClassVar = {"std": "spread", "interval_half_width": "reach"}

    def parse_labels(self, columns: Sequence[base.ColumnValues], table: LabelTable) -> Floats:
        return parse_numbers(columns[0], self.name)[:, None]

    def assign_strata(self, y_true: Floats) -> list[str]:
        stratum_count = max(1, min(MAX_STRATA, len(y_true) // MIN_STRATUM_SIZE))
        edges = np.quantile(y_true, np.arange(1, stratum_count) / stratum_count)
        return [f"part {index + 1}" for index in np.searchsorted(edges, y_true[:, 0])]

    def fit_label_statistics(self, y_true: Floats) -> Self:
        if not len(y_true) or not np.ptp(y_true):
            raise InputError(f"{self.name} does not vary among the training patients")
        return replace(self, mean=float(y_true.mean()), std=float(y_true.std()))

    def compute_loss(self, outputs: Tensor, y_true: Tensor, is_labeled: Tensor, **_: Any) -> Tensor:
        from torch.nn import functional

        z_scores = ((y_true - self.mean) / self.std).to(outputs.dtype)
        losses = functional.huber_loss(outputs, z_scores, reduction="none", delta=HUBER_DELTA)[:, 0]
        return (losses * is_labeled).sum() / is_labeled.sum().clamp_min(1)

    def compute_log_loss(self, data: WeightedOutputs) -> tuple[float, Floats]:
        errors = data.values - (data.y_true - self.mean) / self.std
        clipped = errors.clip(-HUBER_DELTA, HUBER_DELTA)
        gradient = data.weights[:, None] * clipped
        return float((gradient * (errors - clipped / 2)).sum()), gradient

    @classmethod
    def calibrate_members(
        cls, members: Sequence[Self], data: Sequence[CalibrationData]
    ) -> list[Self]:
        """Set `interval_half_width` to the conformal quantile of the held-out absolute errors."""
        predictions = WeightedOutputs.concatenate(
            part.held_out._replace(values=member.mean + member.std * part.held_out.values)
            for member, part in zip(members, data, strict=True)
        )
        errors = np.abs(predictions.y_true - predictions.values)[:, 0]
        half_width = find_conformal_quantile(errors, predictions.weights, COVERAGE)
        if half_width is None:  # too few patients: use the largest error, or 1.645 std (90%)
            half_width = float(errors.max(initial=1.645 * members[0].std))
        return [replace(member, interval_half_width=half_width) for member in members]

    def compute_scores(self, outputs: Floats) -> dict[str, Floats]:
        value, half_width = self.mean + self.std * outputs[:, 0], self.interval_half_width
        return {"value": value, "value_low": value - half_width, "value_high": value + half_width}

    def build_prediction(self, scores: Scores) -> TargetPrediction:
        interval = scores["value"], scores["value_low"], scores["value_high"]
        label = format_interval(*interval, lambda x: "nan" if x is None else f"{x:.3g}")
        return TargetPrediction(self.name, label, dict(scores))

    def build_label_columns(self, y_true: Floats) -> dict[str, list[Any]]:
        return {"true_value": pl.Series(y_true[:, 0], nan_to_null=True).to_list()}

    def recover_outputs(self, rows: pl.DataFrame) -> Floats:
        return rows["value"].to_numpy()[:, None]

    def build_interval_specs(self, rows: pl.DataFrame, y_true: Floats) -> dict[str, IntervalSpec]:
        return value_metrics.build_interval_specs(len(y_true))

    def build_primary_interval_spec(self, y_true: Floats) -> IntervalSpec:
        return value_metrics.build_correlation_spec(len(y_true))

    def compute_losses(self, rows: pl.DataFrame, y_true: Floats) -> Floats:
        return np.asarray(np.abs(rows["value"].to_numpy() - y_true[:, 0]))

    def build_primary_metric_function(self, outputs: Floats, y_true: Floats) -> base.SingleMetric:
        return partial(value_metrics.compute_correlation, outputs[:, 0], y_true[:, 0])

    def build_metric_function(self, rows: pl.DataFrame, y_true: Floats) -> MetricFunction:
        predictions = rows["value", "value_low", "value_high"].to_numpy()
        return partial(value_metrics.compute_metrics, predictions, y_true[:, 0])
