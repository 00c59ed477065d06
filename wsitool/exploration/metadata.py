"""The patients and the `--by` columns of a cohort, from an optional label table."""

import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from wsitool.cohort.column_types import MAX_CATEGORY_CODES, infer_column_values
from wsitool.cohort.input_slides import InputSlides
from wsitool.cohort.labels import check_undeclared_codes, match_slides, open_table, read_labels
from wsitool.cohort.patients import group_slides, parse_tcga_barcode
from wsitool.cohort.table import is_same_header
from wsitool.errors import SetupError, check_option, format_truncated_list
from wsitool.options.groups import LabelTable

log = logging.getLogger(__name__)

DEFAULT_COLUMNS = "label", "site", "institution", "hospital", "scanner"


class MetadataColumns(NamedTuple):
    patient_ids: list[str]
    values: dict[str, list[Any]]  # by column name: floats or strings, and None where missing
    sampling_units: list[str]  # equal for the slides of a patient and for the regions of a slide


class SlideMetadata:
    """The rows of `labels` for `inputs`. `selected_ids` are the slides that pass `--where`."""

    def __init__(self, labels: LabelTable | None, by: Sequence[str], inputs: InputSlides) -> None:
        self._inputs, ids = inputs, inputs.ids
        check_option(bool(labels) or not by, "--by names a column of --labels; give --labels too")
        self.selected_ids, self._columns, self._rows = set(ids), list(dict.fromkeys(by)), {}
        if labels is None:
            return
        table = open_table(labels, by)
        self._columns = self._columns or list(filter(_is_default_column, table.header))
        if not self._columns:
            log.warning("the table has no default column to color the map by; name one with --by")
        rows = read_labels(
            labels, table, {}, dict.fromkeys(self._columns, "--by"), inputs=inputs
        ).rows
        values = {name: {row.values[name] for row in rows} for name in self._columns}
        numeric_columns = [name for name in values if len(values[name]) > MAX_CATEGORY_CODES]
        check_undeclared_codes(rows, numeric_columns, labels)
        self._rows = {row.slide: row for row in match_slides(rows, ids)}
        if self.selected_ids.isdisjoint(self._rows):
            table_ids, input_ids = (format_truncated_list(names, 3) for names in (self._rows, ids))
            raise SetupError(
                f"{table.path} has none of the slides: it lists {table_ids}, and the inputs are "
                f"{input_ids}"
            )
        _warn_about_slides(self._rows.keys() - ids, "of the table are not in the inputs")
        if labels.where:
            self.selected_ids &= self._rows.keys()
        _warn_about_slides(self.selected_ids - self._rows.keys(), "are not in the table")

    def get_columns(self, ids: Sequence[str]) -> MetadataColumns:
        """Return the patient ids and column values of the slides `ids`.

        For a slide that is not in the label table, the patient id is inferred from the slide id.
        """
        patient_ids = group_slides({slide_id: parse_tcga_barcode(slide_id) for slide_id in ids})
        patient_ids |= {slide_id: row.patient for slide_id, row in self._rows.items()}
        rows, values = list(map(self._rows.get, ids)), {}
        for name in self._columns:
            values[name] = infer_column_values([row and row.values[name] for row in rows])
        units = self._inputs.link_patients({slide_id: patient_ids[slide_id] for slide_id in ids})
        return MetadataColumns(
            [patient_ids[slide_id] for slide_id in ids], values, list(units.values())
        )


def _is_default_column(header: str) -> bool:
    return any(is_same_header(header, name) for name in DEFAULT_COLUMNS)


def _warn_about_slides(slide_ids: Collection[str], problem: str) -> None:
    if slide_ids:
        log.warning("%d slides %s: %s", len(slide_ids), problem, format_truncated_list(slide_ids))
