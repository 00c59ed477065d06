"""Reading of the labels that a model's predictions are scored against."""

import logging
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from wsitool.artifacts.prediction_table import PredictionTableMetadata
from wsitool.cohort import labels as cohort_labels
from wsitool.cohort.input_slides import NO_INPUTS, InputSlides
from wsitool.cohort.labels import REASON_NO_LABEL, FlagByColumn, SlideRecord
from wsitool.cohort.missing_values import describe_undeclared_codes
from wsitool.cohort.patient_patterns import NO_PATTERN
from wsitool.cohort.table import TextTable, is_same_header
from wsitool.errors import InputError, UsageError
from wsitool.options.groups import LabelTable, to_list
from wsitool.targets import registry
from wsitool.targets.base import Floats, Target
from wsitool.targets.events import check_event_values
from wsitool.targets.registry import CENSORED_FLAG, TARGET_KINDS, Targets
from wsitool.targets.survival import SurvivalTarget

log = logging.getLogger(__name__)

GENERIC_HEADER = "label"  # the default header, which does not identify the outcome
EVENT_FLAG = SurvivalTarget.flags[1]

# Maps a column of the model to its header in the label table and the option that names it.
ColumnSources = dict[str, tuple[str, str]]


@dataclass(frozen=True)
class LabelReader:
    """Reads a label table for the `targets` of the prediction set `name`."""

    name: str
    targets: Targets
    metadata: PredictionTableMetadata | None

    @property
    def _has_column_names(self) -> bool:
        """Whether the targets' names are the training table's headers; false in file format 1."""
        return self.metadata is not None and self.metadata.format_version > 1

    def read_records(
        self,
        labels: LabelTable,
        required_columns: FlagByColumn,
        described_columns: FlagByColumn,
        available_ids: Collection[str] | None,
        inputs: InputSlides = NO_INPUTS,
    ) -> tuple[list[SlideRecord], dict[str, str]]:
        """Return the labeled records, and the exclusion reason for each other slide.

        For slides outside `available_ids`, `y_true` is NaN if their labels cannot be parsed.
        """
        if self.metadata:
            labels = replace(labels, where=[*self.metadata.where, *to_list(labels.where)])
        table = cohort_labels.open_table(labels, self.targets.columns)
        labels = cohort_labels.apply_model_options(labels, table, self.targets.items[0])
        sources = self._find_sources(labels, table)
        outcome_flags = {
            header: f"{flag} {shlex.quote(f'{column}=COLUMN')}" if self._has_column_names else flag
            for column, (header, flag) in sources.items()
        }
        pattern = self.targets.items[0].patient_pattern
        if pattern == NO_PATTERN and not (self.metadata and self.metadata.model_directory == ".."):
            pattern = None  # one slide per patient was declared only for the training cohort
        columns = outcome_flags, required_columns, described_columns
        cohort = cohort_labels.read_labels(
            labels, table, *columns, default_pattern=pattern, available=available_ids, inputs=inputs
        )
        records, absent_records = cohort.rows, cohort.absent_rows
        event_values = {
            header: [record.values[header] for record in records + absent_records]
            for header, flag in sources.values()
            if flag == EVENT_FLAG
        }
        check_event_values(event_values, labels)
        cohort_labels.check_undeclared_codes(records, outcome_flags, labels)
        optional_columns = [name for name in described_columns if name not in required_columns]
        patient_rows = ((record.patient, record.values) for record in records)
        if note := describe_undeclared_codes(patient_rows, optional_columns, labels.missing_value):
            log.warning("in the table of characteristics, %s", note)

        y_true = self._parse_labels(records, sources, labels)
        self.targets.check_patient_consistency([record.patient for record in records], y_true)
        reasons, labeled_records = cohort.exclusion_reasons, []
        for record, values, is_labeled in zip(
            records, y_true.tolist(), registry.has_any_label(y_true), strict=True
        ):
            if is_labeled:
                labeled_records.append(record._replace(y_true=tuple(values)))
            else:
                reasons[record.slide] = REASON_NO_LABEL
        # Slides outside `available_ids` are not scored, so they may have an unknown class.
        absent_y_true = np.full((len(absent_records), y_true.shape[1]), np.nan)
        if absent_records:
            with suppress(InputError):
                absent_y_true = self._parse_labels(absent_records, sources, labels)
        for record, values in zip(absent_records, absent_y_true.tolist(), strict=True):
            labeled_records.append(record._replace(y_true=tuple(values)))
        return labeled_records, reasons

    def _parse_labels(
        self, records: Sequence[SlideRecord], sources: ColumnSources, labels: LabelTable
    ) -> Floats:
        """Parse the labels of `records` into an array [records, label columns].

        All columns of a target are NaN if it is not in `sources`, or if the record lacks a value.
        """

        def parse_target(target: Target) -> Floats:
            if target.name not in sources:
                return np.full((len(records), len(target.columns)), np.nan)
            headers = [sources[column][0] for column in target.columns]
            texts = [[record.values[header] for record in records] for header in headers]
            if isinstance(target, SurvivalTarget):
                is_censoring = sources[target.event][1] == CENSORED_FLAG
                values = target.parse_external_labels(headers, texts, labels, is_censoring)
            else:
                values = replace(target, name=headers[0]).parse_labels(texts, labels)
            return np.where(registry.has_all_labels(values)[:, None], values, np.nan)

        return np.hstack([parse_target(target) for target in self.targets])

    def _find_sources(self, labels: LabelTable, table: TextTable) -> ColumnSources:
        """Map each column of the targets that are to be scored to its column in `table`.

        By default, both columns have the same header. A column option of `labels` can select which
        targets are scored, or map a model column to a table column with the value MODEL=TABLE.
        """
        targets = self.targets
        defaults = {column: (column, flag) for column, flag in targets.columns.items()}
        for target in targets:
            if isinstance(target, SurvivalTarget) and target.is_censoring:
                defaults[target.event] = target.event, CENSORED_FLAG
        absent_columns = [column for column in defaults if table.find_column([column]) is None]
        if overrides := self._parse_column_options(defaults, absent_columns, labels, table):
            # Targets may share an event column, so only the first column identifies a target.
            selection = [target for target in targets if target.name in overrides]
            other_columns = set(overrides).difference(*(target.columns for target in selection))
            selection += [target for target in targets if other_columns & set(target.columns)]
        elif (
            len(defaults) == 1
            and absent_columns
            and table.find_column([GENERIC_HEADER]) is not None
        ):
            return {column: (GENERIC_HEADER, flag) for column, flag in defaults.values()}
        else:
            selection = [
                target for target in targets if not set(absent_columns) & set(target.columns)
            ]
        sources = defaults | overrides
        return {name: sources[name] for target in selection or targets for name in target.columns}

    def _parse_column_options(
        self,
        defaults: ColumnSources,
        absent_columns: Sequence[str],
        labels: LabelTable,
        table: TextTable,
    ) -> ColumnSources:
        """Match the column options of `labels` to the model's columns in `defaults`.

        `absent_columns` are the model's columns that `table` lacks.
        """
        sources, corrections, unknown_options = {}, [], []
        for flag in (flag for kind in TARGET_KINDS.values() for flag in registry.get_flags(kind)):
            flags = (EVENT_FLAG, CENSORED_FLAG) if flag in (EVENT_FLAG, CENSORED_FLAG) else (flag,)
            candidates = [column for column, (_, option) in defaults.items() if option in flags]
            texts = registry.get_option_columns(labels, flag)
            for text in texts:
                if any(other.endswith(f"={text}") for other in texts):
                    continue
                is_header = table.find_column([text]) is not None
                column, _, header = (text, "", "") if is_header else text.partition("=")
                header = header or column
                matches = [name for name in candidates if is_same_header(name, column)]
                if not matches and len(candidates) == 1:
                    is_generic = candidates == absent_columns and GENERIC_HEADER in (
                        *candidates,
                        column,
                    )
                    # An event column and a censoring column necessarily have different headers.
                    is_opposite_polarity = defaults[candidates[0]][1] != flag
                    if is_generic or is_opposite_polarity or not self._has_column_names:
                        matches = candidates
                if matches:
                    sources[matches[0]] = header, flag
                    continue
                unknown_options.append(f"{flag} {shlex.quote(text)}")
                if unused_columns := [name for name in candidates if name not in sources]:
                    suggestion = min(unused_columns, key=lambda name: name not in absent_columns)
                    sources[suggestion] = header, flag
                    corrections.append(f"{flag} {shlex.quote(f'{suggestion}={header}')}")
        if unknown_options:
            hint = "; or if the table has the same outcome under another header, give "
            raise UsageError(
                f"{self.name} predicts {', '.join(defaults)}, which does not match "
                f"{' '.join(unknown_options)}. Remove that option"
                f"{hint + ' '.join(corrections) if corrections else ''}"
            )
        return sources
