"""The registry of target kinds, and `Targets`, the collection of one model's targets."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.prediction import TargetPrediction, format_column_name
from wsitool.artifacts.records import Json
from wsitool.errors import InputError, SetupError, UsageError, check_option, format_truncated_list
from wsitool.options.groups import LabelTable, StringOrSequence, to_list
from wsitool.targets.base import Floats, Scores, Target
from wsitool.targets.class_names import parse_merge_options
from wsitool.targets.class_order import parse_orders
from wsitool.targets.classes import ClassTarget
from wsitool.targets.events import check_event_values
from wsitool.targets.survival import SurvivalTarget
from wsitool.targets.value import ValueTarget

if TYPE_CHECKING:
    from torch import Tensor

Rows = Sequence[Mapping[str, str | None]]  # each table row's values, by column

TARGET_KINDS: dict[str, type[Target]] = {
    kind.kind: kind for kind in (ClassTarget, ValueTarget, SurvivalTarget)
}
CENSORED_FLAG = "--censored-column"  # an alternative to --event-column


def get_flags(kind: type[Target]) -> tuple[str, ...]:
    """Return every option that names a column of a target of `kind`."""
    return (*kind.flags, CENSORED_FLAG) if issubclass(kind, SurvivalTarget) else kind.flags


def get_option_columns(table: LabelTable, flag: str) -> list[str]:
    """Return the columns that the option `flag` names."""
    return to_list(getattr(table, flag.removeprefix("--").replace("-", "_"), ()))


def get_target_columns(table: LabelTable, kind: type[Target]) -> list[tuple[str, ...]]:
    """Return the columns of each target of `kind` that the options in `table` name."""
    headers = [get_option_columns(table, flag) for flag in kind.flags]
    if CENSORED_FLAG in get_flags(kind) and table.censored_column:
        check_option(
            not table.event_column,
            "--event-column and --censored-column cannot be mixed, since their pairing with "
            "--time-column would be ambiguous; name every column with --event-column, and give "
            "--event-value COLUMN=0 for one in which 1 means censored",
        )
        headers[1] = to_list(table.censored_column)
    check_option(len(set(map(len, headers))) == 1, f"give {' and '.join(kind.flags)} in pairs")
    return list(zip(*headers, strict=True))


@dataclass(frozen=True)
class Targets:
    """A model's targets. Outputs and labels are concatenated along the last axis, in this order."""

    items: tuple[Target, ...]

    @classmethod
    def from_options(cls, table: LabelTable) -> Targets:
        targets = [
            kind.from_columns(*columns)
            for kind in TARGET_KINDS.values()
            for columns in get_target_columns(table, kind)
        ]
        for name, count in Counter(target.name for target in targets).items():
            check_option(count == 1, f"the same column is named as two targets; name {name} once")
        return cls(tuple(targets) or (ClassTarget("label"),)).with_orders(table.ordered)

    @classmethod
    def from_json(cls, records: Sequence[Json]) -> Self:
        if kinds := [record["kind"] for record in records if record["kind"] not in TARGET_KINDS]:
            raise SetupError(f"this wsitool cannot predict a {kinds[0]}; upgrade it")
        return cls(tuple(TARGET_KINDS[record["kind"]].from_json(record) for record in records))

    def to_json(self) -> list[Json]:
        return [target.to_json() for target in self]

    def __iter__(self) -> Iterator[Target]:
        return iter(self.items)

    def map(self, function: Callable[[Target], Target]) -> Targets:
        return Targets(tuple(map(function, self)))

    @property
    def columns(self) -> dict[str, str]:
        """A mapping from each label column to the option that names it, such as --label-column."""
        return dict(pair for item in self for pair in zip(item.columns, item.flags, strict=True))

    @property
    def output_count(self) -> int:
        return sum(target.output_count for target in self)

    def iter_slices(self) -> Iterator[tuple[Target, slice, slice]]:
        """Yield each target with its slice of the outputs and its slice of the label columns."""
        outputs = columns = slice(0, 0)
        for target in self:
            outputs = slice(outputs.stop, outputs.stop + target.output_count)
            columns = slice(columns.stop, columns.stop + len(target.columns))
            yield target, outputs, columns

    def check_options(self, rows: Rows, table: LabelTable) -> None:
        """Raise UsageError for an option of `table` that applies to no target or to no row."""
        events = [target.event for target in self if isinstance(target, SurvivalTarget)]
        check_option(bool(events) or not table.time_unit, "--time-unit needs --time-column")
        check_event_values({name: [row[name] for row in rows] for name in events}, table)
        class_targets = [target for target in self if isinstance(target, ClassTarget)]
        check_option(
            not table.ordered
            or table.classes in (None, "names")
            or not all(target.ordered for target in class_targets),
            f"--classes {table.classes} already orders its classes; remove it or --ordered",
        )
        labels = {label for row in rows for item in class_targets if (label := row[item.name])}
        if unused_keys := parse_merge_options(table.merge).keys() - set(map(normalize_key, labels)):
            raise UsageError(
                f"--merge: no slide has the label {format_truncated_list(unused_keys)}, "
                f"only {format_truncated_list(labels, 30)}"
            )

    def configure_from_table(self, rows: Rows, table: LabelTable) -> Targets:
        return self.map(lambda item: item.configure_from_table(_get_columns(item, rows), table))

    def with_orders(self, options: StringOrSequence) -> Targets:
        """Apply the values of `--ordered`. Raise UsageError if one applies to no target."""
        class_targets = {target.name: target for target in self if isinstance(target, ClassTarget)}
        orders = parse_orders(options, class_targets)
        updated = {name: class_targets[name].with_order(order) for name, order in orders.items()}
        return self.map(lambda target: updated.get(target.name, target))

    def with_positive_class(
        self, positive: str | None, sensitivity: float | None = None
    ) -> Targets:
        """Apply `--positive` and `--sensitivity`. Raise UsageError if one applies to no target."""
        if sensitivity is not None and not 0 < sensitivity < 1:
            raise UsageError(f"--sensitivity takes a fraction, such as 0.95; got {sensitivity:g}")
        updated = {
            target.name: target.with_positive_class(positive, sensitivity)
            for target in self
            if isinstance(target, ClassTarget)
        }
        names = format_truncated_list({name for item in updated.values() for name in item.classes})
        check_option(
            not positive or any(target.is_positive_class(positive) for target in updated.values()),
            f"--positive must name one of exactly two classes; the classes are {names or 'none'}",
        )
        if sensitivity and not any(target.sensitivity for target in updated.values()):
            raise UsageError("--sensitivity is for a label with exactly two classes")
        return self.map(lambda target: updated.get(target.name, target))

    def parse_labels(self, rows: Rows, table: LabelTable) -> Floats:
        """Return the labels [rows, columns].

        If one of a target's columns is missing in a row, all of that target's columns are NaN.
        """
        parts = (target.parse_labels(_get_columns(target, rows), table) for target in self)
        return np.hstack([np.where(has_all_labels(part)[:, None], part, np.nan) for part in parts])

    def _iter_labeled(
        self, y_true: Floats
    ) -> Iterator[tuple[Target, slice, NDArray[np.bool_], Floats]]:
        """Yield (target, output slice, mask of labeled rows, labels of those rows) per target."""
        for target, output_slice, columns in self.iter_slices():
            is_labeled = has_all_labels(y_true[:, columns])
            yield target, output_slice, is_labeled, y_true[is_labeled, columns]

    def check_patient_consistency(self, patients: Sequence[str], y_true: Floats) -> None:
        """Raise InputError if one patient's slides differ in a patient-level target."""
        for target, _, is_labeled, labels in self._iter_labeled(y_true):
            first_labels: dict[str, list[float]] = {}
            for patient, label in zip(compress(patients, is_labeled), labels.tolist(), strict=True):
                if target.is_patient_level and first_labels.setdefault(patient, label) != label:
                    raise InputError(
                        f"the slides of patient {patient} differ in "
                        f"{' or '.join(target.columns)}; give them all the same"
                    )

    def assign_strata(self, y_true: Floats) -> list[str]:
        """Return each slide's rarest stratum over all targets, so rare strata reach every split."""
        strata_by_slide: list[list[str]] = [[] for _ in y_true]
        for target, _, is_labeled, labels in self._iter_labeled(y_true):
            names = target.assign_strata(labels)
            for strata, name in zip(compress(strata_by_slide, is_labeled), names, strict=True):
                strata.append(self.get_column_name(target, name))
        counts = Counter(name for strata in strata_by_slide for name in strata)
        return [min(strata, key=counts.__getitem__) for strata in strata_by_slide]

    def fit_label_statistics(self, y_true: Floats) -> Targets:
        parts = self._iter_labeled(y_true)
        return Targets(tuple(target.fit_label_statistics(labels) for target, _, _, labels in parts))

    def compute_loss(
        self, outputs: Tensor, y_true: Tensor, smoothing: float = 0.0, one_vs_rest: bool = False
    ) -> Tensor:
        """Average the targets' losses. NaN in `y_true` [batch, columns] marks a missing label."""
        total = outputs.new_zeros(())
        options = {"smoothing": smoothing, "one_vs_rest": one_vs_rest}
        for target, output_slice, columns in self.iter_slices():
            is_labeled = 1 - y_true[:, columns.start].isnan().to(outputs.dtype)
            labels, values = y_true[:, columns].nan_to_num(), outputs[:, output_slice]
            total = total + target.compute_loss(values, labels, is_labeled, **options)
        return total / len(self.items)

    def reduce_class_losses(self, class_losses: Tensor, y_true: Tensor) -> Tensor:
        """Select losses from `class_losses` [batch, outputs, 2] by label, and reduce to a scalar.

        The last axis has the loss if the class is not the true class (0), and if it is (1). The
        selected losses are summed over classes, and averaged over labeled slides and targets.
        """
        import torch

        total = class_losses.new_zeros(())
        for target, output_slice, columns in self.iter_slices():
            if isinstance(target, ClassTarget):
                labels = y_true[:, columns]
                negative_losses, positive_losses = class_losses[:, output_slice].unbind(-1)
                is_true_class = labels == torch.arange(target.output_count, device=labels.device)
                is_labeled = ~labels.isnan()
                losses = torch.where(is_true_class, positive_losses, negative_losses) * is_labeled
                total = total + losses.sum() / is_labeled.sum().clamp_min(1)
        return total / len(self.items)

    @property
    def accuracy_name(self) -> str:
        """The display name of the score that `compute_accuracy` returns."""
        first = self.items[0]
        name = "accuracy" if isinstance(first, ClassTarget) else first.primary_metric
        return "mean score" if len(self.items) > 1 else name.replace("_", "-")

    def compute_accuracy(self, outputs: Tensor, y_true: Tensor) -> Tensor:
        """Average the validation scores of the targets that have labeled slides."""
        values, all_labels = outputs.double().cpu().numpy(), y_true.double().cpu().numpy()
        scores = [
            target.compute_accuracy(values[is_labeled, output_slice], labels)
            for target, output_slice, is_labeled, labels in self._iter_labeled(all_labels)
            if len(labels)
        ]
        return outputs.new_tensor(np.nan_to_num(scores).mean())

    @classmethod
    def from_ensemble(cls, members: Sequence[Targets]) -> Self:
        return cls(tuple(group[0].from_ensemble(group) for group in zip(*members, strict=True)))

    def compute_slide_scores(self, outputs: Floats) -> list[Scores]:
        return [
            target.compute_slide_scores(outputs[part]) for target, part, _ in self.iter_slices()
        ]

    def build_predictions(self, scores: Sequence[Scores]) -> list[TargetPrediction]:
        return [target.build_prediction(part) for target, part in zip(self, scores, strict=True)]

    def compute_effect_weights(self, outputs: Floats) -> Floats:
        """Return each target's `compute_effect_weights`, zero-padded to [targets, output_count]."""
        weights = np.zeros((len(self.items), self.output_count))
        for index, (target, output_slice, _) in enumerate(self.iter_slices()):
            weights[index, output_slice] = target.compute_effect_weights(outputs[output_slice])
        return weights

    def get_column_name(self, target: Target, name: str) -> str:
        return format_column_name(target.name, name, len(self.items) > 1)

    def select_target_columns(self, target: Target, rows: pl.DataFrame) -> pl.DataFrame:
        """Select the columns of `target` from a prediction table, and remove their prefix."""
        prefix = self.get_column_name(target, "")
        shared_names = ("slide_id", "patient_id", "flags", "model", "split", "fold")
        names = (
            name for name in rows.columns if name.startswith(prefix) and name not in shared_names
        )
        return pl.DataFrame({name.removeprefix(prefix): rows[name] for name in names})

    def build_label_columns(self, y_true: Floats) -> dict[str, list[Any]]:
        return {
            self.get_column_name(target, name): values
            for target, _, columns in self.iter_slices()
            for name, values in target.build_label_columns(y_true[:, columns]).items()
        }


def has_all_labels(y_true: Floats) -> NDArray[np.bool_]:
    return np.asarray(np.isfinite(y_true).all(1))


def has_any_label(y_true: Floats) -> NDArray[np.bool_]:
    return np.asarray(np.isfinite(y_true).any(1))


def _get_columns(target: Target, rows: Rows) -> list[list[str | None]]:
    return [[row[column] for row in rows] for column in target.columns]
