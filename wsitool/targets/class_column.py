"""Parsing of the label column of a classification target."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError, check_option, format_truncated_list
from wsitool.options.groups import ClassScheme, LabelTable
from wsitool.targets import class_names, class_order
from wsitool.targets.base import ColumnValues, Floats, Target

log = logging.getLogger(__name__)

MAX_NUMERIC_CLASSES = 10  # a numeric column with more distinct values may be continuous


@dataclass(frozen=True)
class ClassColumn(Target):
    """The part of a classification target that the label table and its options define."""

    classes: list[str] = field(default_factory=list)
    benign: str | None = None
    ranks: list[int] | None = None  # each class's rank, if the classes are ordinal
    # The `train` options that map labels to classes: --classes, --benign and --merge.
    scheme: ClassScheme | None = None
    benign_label: str | None = None
    merge: dict[str, str] = field(default_factory=dict)
    # The next three fields apply only to binary targets.
    positive: str | None = None  # --positive: the class whose recall and F1 are reported
    sensitivity: float | None = None  # --sensitivity: the recall that the threshold must reach
    minority_class_index: int = 1
    # --ordered: the classes, lowest first, including any that no slide has.
    ordered: list[str] = field(default_factory=list)

    flags = ("--label-column",)

    @property
    def positive_class_index(self) -> int:
        """The index of a binary target's positive class.

        It is determined by `positive` if set, or else by `benign`, `ordered`, the class names or
        the class frequencies, in that order of precedence.
        """
        if self.positive:
            return self.classes.index(self.positive)
        if self.benign:
            return 1 - self.classes.index(self.benign)
        if self.ordered:
            return 1
        return class_names.infer_positive_index(self.classes, self.minority_class_index)

    def configure_from_table(self, columns: Sequence[ColumnValues], table: LabelTable) -> Self:
        target = self._with_table_options(table)
        normalized_labels = target._normalize_labels(columns[0])
        labels = list(filter(None, normalized_labels))
        if self.ordered:
            target = replace(target, scheme="names")
            class_order.check_labels_listed(self.name, labels, self.ordered)
            pairs = zip(columns[0], normalized_labels, strict=True)
            if codes := {text for text, label in pairs if text and not label}:
                message = "%s: %s means that it could not be assessed, and is a missing value"
                log.warning(message, self.name, format_truncated_list(codes))
        else:
            _check_categorical(self.name, columns[0])
        mapping = target._find_classes(labels, target.benign_label)
        check_option(
            bool(mapping.benign) or not (self.ordered and target.benign_label),
            f"--benign {target.benign_label} must be a label of {self.name}, and the first class "
            "of --ordered",
        )
        counts = Counter(mapping.class_by_label[label] for label in labels)
        classes = [name for name in mapping.order if name in counts]
        if len(classes) < 2:
            raise InputError(f"training needs two classes or more; {self.name} has {len(classes)}")
        for name in classes if mapping.is_ordinal else ():
            members = [label for label, class_ in mapping.class_by_label.items() if class_ == name]
            if members != [name]:
                log.info("class %s has the labels %s", name, format_truncated_list(members))
        ranks = [mapping.order.index(name) for name in classes] if mapping.is_ordinal else None
        target = replace(target, classes=classes, benign=mapping.benign, ranks=ranks)
        return replace(target, minority_class_index=int(counts[classes[1]] <= counts[classes[0]]))

    def parse_labels(self, columns: Sequence[ColumnValues], table: LabelTable) -> Floats:
        target = self._with_table_options(table)
        index_by_key = {normalize_key(name): index for index, name in enumerate(self.classes)}
        for old, new in target.merge.items() - self.merge.items():
            if old in index_by_key and old != normalize_key(new):
                raise InputError(
                    f"--merge would rename the label {self.classes[index_by_key[old]]}, which is a "
                    "class that the model predicts; to join classes, train with --merge"
                )
        labels = target._normalize_labels(columns[0])
        keys = {label: normalize_key(label) for label in labels if label}
        indices = {label: index_by_key.get(key) for label, key in keys.items()}
        if None in indices.values():  # not class names, but perhaps grades that map to them
            benign = target.benign_label
            has_benign = normalize_key(benign or "") in keys.values()
            mapping = target._find_classes(keys, benign if has_benign else None)
            is_screen = self.classes == class_names.SCREEN_CLASSES
            for label, name in mapping.class_by_label.items():
                if is_screen and (mapping.benign or mapping.is_ordinal):
                    indices[label] = int(name != mapping.benign)
                elif indices[label] is None:
                    indices[label] = index_by_key.get(normalize_key(name))
        if unmatched := [label for label, index in indices.items() if index is None]:
            names = format_truncated_list(self.classes, 30)
            raise InputError(
                f"the model has no class {unmatched[0]!r}, only {names}; "
                "check --label-column, --classes, --merge and --where"
            )
        return np.array([[indices[label] if label else np.nan] for label in labels], np.float64)

    def with_classes(self, classes: list[str]) -> Self:
        """Return a copy for a prediction table that records only its class names."""
        benign = class_names.find_benign_class(classes)
        is_isup = any(name in class_names.ISUP[1:] for name in classes)
        return replace(self, classes=classes, benign=benign, scheme="isup" if is_isup else None)

    def to_screen_target(self) -> Self:
        """Return the binary benign/cancer target. The benign class has index 0 in both targets."""
        classes = class_names.SCREEN_CLASSES
        return replace(self, classes=classes, benign="benign", ranks=None, positive=None)

    def _find_classes(
        self, labels: Collection[str], benign: str | None
    ) -> class_names.ClassMapping:
        if self.ordered and self.scheme in (None, "names"):
            return class_order.map_by_order(labels, self.ordered, benign)
        return class_names.find_classes(labels, self.scheme, benign)

    def _with_table_options(self, table: LabelTable) -> Self:
        merge = self.merge | class_names.parse_merge_options(table.merge)
        benign = table.benign or self.benign_label
        return replace(self, scheme=table.classes or self.scheme, benign_label=benign, merge=merge)

    def _normalize_labels(self, labels: ColumnValues) -> list[str | None]:
        """Apply `merge`, read 1.0 as 1, and give each label its most frequent spelling.

        If the classes are `ordered`, a "cannot be assessed" code such as GX becomes None.
        """
        names = {
            label: re.sub(r"^(-?\d+)[.,]0+$", r"\1", self.merge.get(normalize_key(label), label))
            for label in set(filter(None, labels))
        }
        counts = Counter(names[label] for label in labels if label)
        names_by_frequency = sorted(sorted(counts, reverse=True), key=counts.__getitem__)
        spellings = {normalize_key(name): name for name in names_by_frequency}
        result = [spellings[normalize_key(names[label])] if label else None for label in labels]
        return class_order.remove_unassessed(result, self.ordered) if self.ordered else result


def _check_categorical(column: str, labels: ColumnValues) -> None:
    """Raise UsageError if `labels` look like a continuous variable."""
    counts = Counter(normalize_key(label) for label in labels if label)
    if len(counts) <= MAX_NUMERIC_CLASSES and max(counts.values(), default=2) > 1:
        return
    if all(re.fullmatch(r"-?\d*[.,]?\d+(e-?\d+)?", key) for key in counts):
        check_option(
            all(key.isdigit() for key in counts) and min(counts.values()) >= 3,
            f"{column} holds {len(counts)} different numbers, which do not look like classes; to "
            f"predict a number, give --value-column {column}",
        )
