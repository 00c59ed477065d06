"""The classification target (`--label-column`): loss, calibration, predictions and metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.prediction import PROBABILITY_PREFIX, THRESHOLD_PREFIX, TargetPrediction
from wsitool.errors import InputError, check_option, format_truncated_list
from wsitool.options.groups import LabelTable
from wsitool.targets import base, class_decision, ordinal
from wsitool.targets.base import CalibrationData, Floats, MetricFunction, Scores, WeightedOutputs
from wsitool.targets.class_calibration import compute_cross_entropy, fit_scaling, softmax
from wsitool.targets.class_column import ClassColumn
from wsitool.targets.class_decision import apply_thresholds
from wsitool.targets.class_metrics import ClassificationMetrics, build_auc_interval_spec
from wsitool.targets.interval_specs import IntervalSpec

if TYPE_CHECKING:
    from torch import Tensor

MIN_CONFIDENCE = 0.7  # a prediction with lower confidence is flagged as uncertain


@dataclass(frozen=True)
class ClassTarget(ClassColumn):
    """A classification target, with probabilities = softmax(outputs / temperature + offsets)."""

    class_fractions: list[float] = field(default_factory=list)  # class frequencies in training
    is_weighted: bool = True  # whether the loss upweights rare classes
    temperature: float = 1.0
    threshold: float | None = None  # binary only: the lowest probability that predicts positive
    offsets: list[float] = field(default_factory=list)
    is_ordinal: bool = False  # whether to predict the median class; absent in model formats 1 and 2
    has_ordinal_loss: bool = False

    kind = "classes"
    primary_metric, chance_level = "auc", 0.5
    printed_metrics = ("accuracy", "recall", "f1", "auc", "kappa", "calibration_error")
    json_keys: ClassVar = {
        "minority_class_index": "rarer",
        "class_fractions": "shares",
        "is_weighted": "weighted",
        "is_ordinal": "ordinal",
        "has_ordinal_loss": "ordinal_loss",
    }

    @property
    def output_count(self) -> int:
        return len(self.classes)

    @property
    def is_binary(self) -> bool:
        return len(self.classes) == 2

    @property
    def defining_settings(self) -> dict[str, object]:
        settings = {"classes": self.classes, "benign": self.benign, "ranks": self.ranks}
        sensitivity_setting = self.sensitivity and f"{self.sensitivity} for {self._positive_class}"
        return {**settings, "sensitivity": sensitivity_setting}

    @property
    def _positive_class(self) -> str:
        return self.classes[self.positive_class_index]

    def configure_from_table(self, columns: Sequence[base.ColumnValues], table: LabelTable) -> Self:
        target = super().configure_from_table(columns, table)
        return target.with_ordinal_settings(use_median=True, use_ordinal_loss=True)

    def to_screen_target(self) -> Self:
        return replace(super().to_screen_target(), is_ordinal=False, has_ordinal_loss=False)

    def with_order(self, order: Sequence[str]) -> Self:
        """Apply `--ordered`. For a trained target, `order` changes metrics but not predictions."""
        if not self.classes:
            return replace(self, ordered=list(order))
        rank_by_key = {normalize_key(name): rank for rank, name in enumerate(order)}
        unlisted_classes = [name for name in self.classes if normalize_key(name) not in rank_by_key]
        check_option(
            not unlisted_classes,
            f"--ordered must list every class of {self.name}, and lacks "
            f"{format_truncated_list(unlisted_classes)}",
        )
        ranks = [rank_by_key[normalize_key(name)] for name in self.classes]
        check_option(
            not self.is_ordinal or ranks == sorted(ranks),
            f"the model was trained with the order {','.join(self.classes)}; remove --ordered",
        )
        return self._sort_by_ranks(ranks, list(order))

    def with_order_of(self, other: ClassTarget) -> Self:
        """Copy the ranks of `other`, if it has the same classes and no conflicting order."""
        if not other.ranks or set(other.classes) != set(self.classes):
            return self
        if self.ranks and self.classes != other.classes:
            return self
        ranks = [other.ranks[other.classes.index(name)] for name in self.classes]
        return self._sort_by_ranks(ranks, other.ordered or self.ordered)

    def _sort_by_ranks(self, ranks: list[int], ordered: list[str]) -> Self:
        """Return a copy with the per-class fields sorted by `ranks`.

        The copy's class order no longer matches the network's outputs, so use the copy only with
        prediction tables, whose columns are accessed by name.
        """
        indices = np.argsort(ranks).tolist()
        class_fields = {
            name: getattr(self, name) for name in ("classes", "class_fractions", "offsets")
        }
        changes: dict[str, Any] = {
            name: values and [values[index] for index in indices]
            for name, values in class_fields.items()
        }
        minority_index = indices.index(self.minority_class_index)
        return self._replace_fields(
            **changes, ranks=sorted(ranks), ordered=ordered, minority_class_index=minority_index
        )

    def with_positive_class(self, positive: str | None, sensitivity: float | None = None) -> Self:
        """Apply `--positive` and `--sensitivity`, if this target is binary."""
        if not self.is_binary:
            return self
        key = positive and normalize_key(positive)
        name = next((name for name in self.classes if normalize_key(name) == key), self.positive)
        return self._replace_fields(positive=name, sensitivity=sensitivity or self.sensitivity)

    def with_positive_class_of(self, other: ClassTarget) -> Self:
        """Return this target with the positive class of `other`, which has the same classes."""
        if not self.is_binary:
            return self
        names = "positive", "benign", "minority_class_index", "ordered"
        return self._replace_fields(**{name: getattr(other, name) for name in names})

    def with_report_settings(self, requested: Self) -> Self:
        return self._replace_fields(positive=requested.positive)

    def _replace_fields(self, **changes: Any) -> Self:
        """Apply `changes`. If the positive class changes, `threshold` becomes 1 - `threshold`."""
        target = replace(self, **changes)
        if self.threshold is None or target._positive_class == self._positive_class:
            return target
        return replace(target, threshold=1 - self.threshold)

    def is_positive_class(self, name: str) -> bool:
        return normalize_key(name) == normalize_key(self.positive or "")

    def assign_strata(self, y_true: Floats) -> list[str]:
        return [self.classes[int(index)] for index in y_true[:, 0]]

    def fit_label_statistics(self, y_true: Floats) -> Self:
        counts = np.bincount(y_true[:, 0].astype(int), minlength=self.output_count)
        if not counts.all():
            raise InputError(
                f"class {self.classes[counts.argmin()]!r} of {self.name} has no patient left to "
                "train on; add patients, change the splits, or use --merge or --where"
            )
        return replace(self, class_fractions=(counts / counts.sum()).round(6).tolist())

    def without_class_weights(self) -> Self:
        return replace(self, is_weighted=False)

    def with_ordinal_settings(self, *, use_median: bool, use_ordinal_loss: bool) -> Self:
        if not self.ranks or self.is_binary:
            return self
        return replace(self, is_ordinal=use_median, has_ordinal_loss=use_ordinal_loss)

    @property
    def class_weights(self) -> Floats:
        """The loss weights [classes], each at least 1.

        A rare class is upweighted until its total weight is half that of the majority class.
        """
        if not self.is_weighted:
            return np.ones(self.output_count)
        fractions = np.array(self.class_fractions, np.float64)
        return np.asarray(np.maximum(1, fractions.max(initial=0) / 2 / fractions))

    def compute_loss(
        self, outputs: Tensor, y_true: Tensor, is_labeled: Tensor, **options: Any
    ) -> Tensor:
        """Compute the class-weighted cross-entropy (Eq. 14 of the MEGT paper) or ordinal loss."""
        import torch
        from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

        smoothing = options.get("smoothing", 0.0)
        class_indices = torch.arange(self.output_count, device=y_true.device)
        one_hot = (y_true == class_indices).to(outputs.dtype)
        soft_labels = one_hot * (1 - smoothing) + smoothing / self.output_count
        if self.has_ordinal_loss:
            losses = ordinal.compute_cumulative_loss(outputs, soft_labels)
        elif options.get("one_vs_rest"):
            losses = binary_cross_entropy_with_logits(outputs, soft_labels, reduction="none")
            losses = losses.mean(1)
        else:
            losses = cross_entropy(outputs, soft_labels, reduction="none")
        weights = torch.from_numpy(self.class_weights).to(outputs, non_blocking=outputs.is_cuda)
        # Divide by the slide count: dividing by the weight sum would cancel them at batch size 1.
        return (one_hot @ weights * losses * is_labeled).sum() / is_labeled.sum().clamp_min(1)

    def compute_accuracy(self, outputs: Floats, y_true: Floats) -> float:
        return float(np.mean(self._decide_classes(softmax(outputs), {}) == y_true[:, 0]))

    def compute_log_loss(self, data: WeightedOutputs) -> tuple[float, Floats]:
        return compute_cross_entropy(data)

    @classmethod
    def calibrate_members(
        cls, members: Sequence[Self], data: Sequence[CalibrationData]
    ) -> list[Self]:
        held_out = WeightedOutputs.concatenate(part.held_out for part in data)
        in_sample = WeightedOutputs.concatenate(part.in_sample for part in data)
        temperature, offsets = fit_scaling(held_out, in_sample)
        scaling: dict[str, Any] = {"temperature": temperature, "offsets": offsets.tolist()}
        if members[0].is_binary:
            patients = [patient for part in data for patient in part.patients]
            scaling["threshold"] = replace(members[0], **scaling)._fit_threshold(held_out, patients)
        return [replace(member, **scaling) for member in members]

    def _fit_threshold(self, held_out: WeightedOutputs, patients: Sequence[str]) -> float:
        index = self.positive_class_index
        probabilities = self._compute_probabilities(held_out.values)[:, index]
        is_positive = held_out.y_true[:, 0] == index
        if self.sensitivity:
            return class_decision.fit_sensitivity_threshold(
                probabilities[is_positive], list(compress(patients, is_positive)), self.sensitivity
            )
        return class_decision.fit_balanced_threshold(
            probabilities, is_positive, held_out.weights, self.class_fractions[index]
        )

    @classmethod
    def from_ensemble(cls, members: Sequence[Self]) -> Self:
        thresholds = [member.threshold for member in members if member.threshold is not None]
        return replace(members[0], threshold=fmean(thresholds) if thresholds else None)

    def compute_scores(self, outputs: Floats) -> dict[str, Floats]:
        return dict(zip(self._score_names, self._compute_probabilities(outputs).T, strict=True))

    def _compute_probabilities(self, outputs: Floats) -> Floats:
        return softmax(outputs / self.temperature + (self.offsets or 0))

    @property
    def thresholds(self) -> dict[str, float]:
        """The decision thresholds, by column name. See `apply_thresholds`.

        A binary target has one threshold, for the positive class. With more classes, the thresholds
        are inversely proportional to `class_weights`. This restores the preference for rare classes
        that the weighted loss creates and that calibration (`offsets`) removes.
        """
        if self.threshold is not None:
            return {THRESHOLD_PREFIX + self._positive_class: self.threshold}
        if not self.offsets or (weights := self.class_weights).max() == 1:
            return {}
        names = [THRESHOLD_PREFIX + name for name in self.classes]
        return dict(zip(names, (1 / weights / (1 / weights).sum()).round(6).tolist(), strict=True))

    def _decide_classes(self, probabilities: Floats, thresholds: Scores) -> NDArray[np.int64]:
        """Return the predicted class indices [...] for `probabilities` [..., classes]."""
        rescaled = apply_thresholds(probabilities, self.classes, thresholds)
        return ordinal.find_median_class(rescaled) if self.is_ordinal else rescaled.argmax(-1)

    def build_prediction(self, scores: Scores) -> TargetPrediction:
        """Build the prediction. Per-fold thresholds in `scores` override `self.thresholds`."""
        thresholds = {name: scores.get(name, value) for name, value in self.thresholds.items()}
        probabilities = np.array([scores[name] for name in self._score_names])
        label = self.classes[int(self._decide_classes(probabilities, thresholds))]
        values = {"prediction": label, **scores, **thresholds}
        return TargetPrediction(self.name, label, values, self.benign, self.is_ordinal)

    def is_uncertain(self, result: TargetPrediction, members: Sequence[TargetPrediction]) -> bool:
        probabilities = np.array(list(result.probabilities.values()))
        confidences = apply_thresholds(probabilities, self.classes, self.thresholds)
        has_disagreement = any(member.label != result.label for member in members)
        return float(confidences.max()) < MIN_CONFIDENCE or has_disagreement

    def compute_effect_weights(self, outputs: Floats) -> Floats:
        """Contrast the positive class (if binary) or the most probable class with the others.

        For an ordinal target, the weights increase with the class index, so a tile with a positive
        contribution raises the predicted grade.
        """
        if self.is_ordinal:
            slopes = np.arange(self.output_count) - (self.output_count - 1) / 2
            return np.asarray(slopes / slopes.clip(0).sum())
        index = self.positive_class_index if self.is_binary else outputs.argmax()
        return np.where(np.arange(self.output_count) == index, 1, -1 / (self.output_count - 1))

    @property
    def _score_names(self) -> list[str]:
        return [PROBABILITY_PREFIX + name for name in self.classes]

    def _get_probabilities(self, rows: pl.DataFrame) -> Floats:
        return np.stack([rows[name].to_numpy() for name in self._score_names], axis=1)

    def build_label_columns(self, y_true: Floats) -> dict[str, list[Any]]:
        return {"label": [None if np.isnan(y) else self.classes[int(y)] for y in y_true[:, 0]]}

    def build_metrics(self, rows: pl.DataFrame, y_true: Floats) -> ClassificationMetrics:
        """Pair the prediction table `rows` with its labels `y_true` [rows, 1]."""
        labels, scores = y_true[:, 0].astype(np.int64), self._get_probabilities(rows)
        if self.thresholds and "prediction" in rows.columns:  # each fold has its own thresholds
            y_pred = np.array([self.classes.index(name) for name in rows["prediction"]])
        else:
            y_pred = self._decide_classes(scores, self.thresholds)
        return ClassificationMetrics(
            labels, scores, y_pred, self.classes, self.positive, self.ranks
        )

    def build_metric_function(self, rows: pl.DataFrame, y_true: Floats) -> MetricFunction:
        metrics = self.build_metrics(rows, y_true)
        return lambda weights: metrics.compute_metrics(weights, self._binary_positive_index)

    def build_interval_specs(self, rows: pl.DataFrame, y_true: Floats) -> dict[str, IntervalSpec]:
        return self.build_metrics(rows, y_true).build_interval_specs(self._binary_positive_index)

    @property
    def _binary_positive_index(self) -> int | None:
        return self.positive_class_index if self.is_binary else None

    def build_primary_metric_function(self, outputs: Floats, y_true: Floats) -> base.SingleMetric:
        labels = y_true[:, 0].astype(np.int64)
        metrics = ClassificationMetrics(labels, softmax(outputs), labels, self.classes)
        return metrics.compute_macro_auc

    def build_primary_interval_spec(self, y_true: Floats) -> IntervalSpec:
        return build_auc_interval_spec(y_true[:, 0].astype(np.int64))

    def recover_outputs(self, rows: pl.DataFrame) -> Floats:
        return np.asarray(np.log(self._get_probabilities(rows) + 1e-300))

    def compute_losses(self, rows: pl.DataFrame, y_true: Floats) -> Floats:
        metrics = self.build_metrics(rows, y_true)
        if self.is_ordinal:
            return ordinal.compute_prediction_losses(metrics.probabilities, metrics.y_true)
        return metrics.compute_losses()

    def count_positives(self, y_true: Floats) -> int | None:
        return int((y_true == self.positive_class_index).sum()) if self.is_binary else None

    def is_comparable_to(self, other: base.Target) -> bool:
        return isinstance(other, ClassTarget) and other.classes == self.classes

    def build_report_details(self, rows: pl.DataFrame, y_true: Floats) -> dict[str, Any]:
        """Include the confusion matrix [true class, predicted class] and the positive class."""
        weights = np.ones((1, len(y_true)))
        confusion = self.build_metrics(rows, y_true).compute_confusion_matrix(weights)[0]
        return {
            "averaging": "macro average" if self.positive is None else f"class {self.positive}",
            "kappa_weights": "quadratic" if self.ranks else "unweighted",
            "classes": self.classes,
            "sought": self._positive_class if self.is_binary else None,  # key in metrics.json
            "confusion": confusion.astype(int).tolist(),
        }
