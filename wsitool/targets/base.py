"""`Target`, the base class of all target kinds: an immutable record that is stored in a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.artifacts.prediction import TargetPrediction
from wsitool.artifacts.records import Json, from_json, to_json
from wsitool.options.groups import LabelTable
from wsitool.targets.interval_specs import IntervalSpec

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.float64]
ColumnValues = Sequence[str | None]  # one table column: a value per slide, None if it is missing
Scores = Mapping[str, float]  # the numeric columns of one prediction, which an ensemble averages
# Both map row weights [samples, rows] to metric values [samples]. A sample is one resampling.
MetricFunction = Callable[[Floats], dict[str, Floats]]
SingleMetric = Callable[[Floats], Floats]


class WeightedOutputs(NamedTuple):
    """Network outputs [n, output_count] and labels [n, columns], with row weights [n]."""

    values: Floats
    y_true: Floats
    weights: Floats

    @classmethod
    def concatenate(cls, parts: Iterable[WeightedOutputs]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class CalibrationData(NamedTuple):
    """One network's outputs for one target.

    The weights in `held_out` and `in_sample` are normalized per patient: they sum to 1 over the
    patient's rows in all the networks that are calibrated together.
    """

    train: Floats  # the outputs for the network's training rows
    held_out: WeightedOutputs  # the validation rows, or the out-of-fold rows
    in_sample: WeightedOutputs  # the training rows whose patients no network holds out
    patients: Sequence[str]  # the patient id of each row of `held_out`


@dataclass(frozen=True)
class Target(ABC):
    """One predicted variable.

    Labels (`y_true`) are floats [slides, len(columns)], and network `outputs` are [slides,
    output_count]. Only `parse_labels` and `build_label_columns` handle missing labels (NaN).
    """

    name: str  # the header of the target's first column
    # Table options of `train` that `evaluate` and `predict --clinical` apply by default.
    missing_values: list[str] = field(default_factory=list, kw_only=True)  # each is COLUMN=CODE
    patient_column: str | None = field(default=None, kw_only=True)
    patient_pattern: str | None = field(default=None, kw_only=True)

    kind: ClassVar[str]
    flags: ClassVar[tuple[str, ...]]  # the options that name the target's columns
    primary_metric: ClassVar[str]
    chance_level: ClassVar[float]  # the value of `primary_metric` for random predictions
    printed_metrics: ClassVar[tuple[str, ...]]  # the metrics that `train` prints
    is_patient_level: ClassVar[bool] = False  # whether only patients are scored, and never slides
    min_batch_size: ClassVar[int] = 1  # the number of slides that the loss needs in one batch
    json_keys: ClassVar[Mapping[str, str]] = {}  # field name -> model.json key, where they differ

    @classmethod
    def from_json(cls, record: Json) -> Self:
        names = {key: name for name, key in cls.json_keys.items()}
        return from_json({names.get(key, key): value for key, value in record.items()}, cls)

    def to_json(self) -> Json:
        record = {self.json_keys.get(name, name): value for name, value in to_json(self).items()}
        return {"kind": self.kind, **record}

    # Parsing the label table. `columns` has the values of each of `self.columns`.

    @classmethod
    def from_columns(cls, *headers: str) -> Self:
        return cls(headers[0])

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,)

    def configure_from_table(self, columns: Sequence[ColumnValues], table: LabelTable) -> Self:
        """Return a copy with the settings inferred from the label table, such as the classes."""
        return self

    @abstractmethod
    def parse_labels(self, columns: Sequence[ColumnValues], table: LabelTable) -> Floats:
        """Return the labels [slides, columns], with NaN for a missing value."""

    @property
    def defining_settings(self) -> dict[str, object]:
        """The settings that must equal those of an existing model for it to be up to date."""
        return {}

    def with_report_settings(self, requested: Self) -> Self:
        """Return a copy with the settings of `requested` that affect only the report."""
        return self

    @abstractmethod
    def assign_strata(self, y_true: Floats) -> list[str]:
        """Return each slide's stratum, for stratified splits."""

    # Training.

    @property
    def output_count(self) -> int:
        """The number of network outputs for this target."""
        return 1

    def fit_label_statistics(self, y_true: Floats) -> Self:
        """Return a copy with the statistics of `y_true`. Raise InputError for too few labels."""
        return self

    def without_class_weights(self) -> Self:
        """Return a copy whose loss weights every slide equally."""
        return self

    def with_ordinal_settings(self, *, use_median: bool, use_ordinal_loss: bool) -> Self:
        """Return a copy with that decision rule and loss, if it has 3 or more ordered classes."""
        return self

    @abstractmethod
    def compute_loss(
        self, outputs: Tensor, y_true: Tensor, is_labeled: Tensor, **options: Any
    ) -> Tensor:
        """Compute the mean loss of the batch.

        An unlabeled slide has `is_labeled` 0 and `y_true` 0, and must not contribute to the loss.
        """

    def compute_accuracy(self, outputs: Floats, y_true: Floats) -> float:
        """Compute the validation score (higher is better) that may select the best epoch."""
        compute_metric = self.build_primary_metric_function(outputs, y_true)
        return float(compute_metric(np.ones((1, len(y_true))))[0])

    def compute_log_loss(self, data: WeightedOutputs) -> tuple[float, Floats]:
        """Return the weighted negative log-likelihood and its gradient w.r.t. `data.values`.

        The default implementation applies autograd to `compute_loss`, and gives every row the mean
        of `data.weights`. The built-in targets override it in NumPy, which is 100 times faster.
        """
        import torch

        with torch.enable_grad():
            outputs = torch.tensor(data.values, requires_grad=True)
            y_true, is_labeled = torch.tensor(data.y_true), torch.ones(len(outputs))
            total = self.compute_loss(outputs, y_true, is_labeled) * data.weights.sum()
            return total.item(), torch.autograd.grad(total, outputs)[0].numpy()

    @classmethod
    def calibrate_members(
        cls, members: Sequence[Self], data: Sequence[CalibrationData]
    ) -> list[Self]:
        """Return each network's target, calibrated on the pooled `data` of all the networks."""
        return list(members)

    @classmethod
    def from_ensemble(cls, members: Sequence[Self]) -> Self:
        """Return the target of an ensemble, which predicts from its members' mean scores."""
        return members[0]

    # Predicting.

    def compute_scores(self, outputs: Floats) -> dict[str, Floats]:
        """Return each score column [slides]. Override this or `compute_slide_scores`."""
        raise NotImplementedError

    def compute_slide_scores(self, outputs: Floats) -> Scores:
        """Return the scores for one slide's `outputs` [output_count]."""
        return {name: column.item() for name, column in self.compute_scores(outputs[None]).items()}

    @abstractmethod
    def build_prediction(self, scores: Scores) -> TargetPrediction:
        """Build a prediction from `scores`, adding the decision and a label for display."""

    def is_uncertain(self, result: TargetPrediction, members: Sequence[TargetPrediction]) -> bool:
        return False

    def compute_effect_weights(self, outputs: Floats) -> Floats:
        """Return the weights [output_count] that combine `outputs` into one scalar.

        An effect map shows each tile's signed contribution to that scalar.
        """
        return np.ones(1)

    # Evaluating. `rows` is a prediction table with this target's columns, without their prefix.

    @abstractmethod
    def build_label_columns(self, y_true: Floats) -> dict[str, list[Any]]:
        """Convert the labels to the columns that output tables show, by column name."""

    @abstractmethod
    def build_metric_function(self, rows: pl.DataFrame, y_true: Floats) -> MetricFunction: ...

    @abstractmethod
    def recover_outputs(self, rows: pl.DataFrame) -> Floats:
        """Return outputs [rows, output_count] that rank the slides as the predictions do."""

    @abstractmethod
    def build_primary_metric_function(self, outputs: Floats, y_true: Floats) -> SingleMetric:
        """Build a function that computes only `primary_metric`. `outputs` may be uncalibrated."""

    def build_interval_specs(self, rows: pl.DataFrame, y_true: Floats) -> dict[str, IntervalSpec]:
        """Specify each metric's confidence interval. The default is a t interval."""
        return {}

    def build_primary_interval_spec(self, y_true: Floats) -> IntervalSpec:
        return IntervalSpec()

    def compute_losses(self, rows: pl.DataFrame, y_true: Floats) -> Floats:
        """Compute the loss [rows] of each prediction; NaN if the target defines none."""
        return np.full(len(y_true), np.nan)

    def count_positives(self, y_true: Floats) -> int | None:
        """Count the rows that limit the metrics' precision, such as positives or events."""
        return None

    def is_comparable_to(self, other: Target) -> bool:
        return type(other) is type(self)

    def build_report_details(self, rows: pl.DataFrame, y_true: Floats) -> dict[str, Any]:
        """Return the report's entries other than the metrics of `build_metric_function`."""
        return {}
