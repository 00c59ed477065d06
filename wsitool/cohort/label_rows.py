"""Reading of a label table's raw rows, before the rows of each slide are merged."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from wsitool.artifacts.names import normalize_key, parse_slide_ids
from wsitool.cohort.filters import parse_filters
from wsitool.cohort.input_slides import InputSlides
from wsitool.cohort.patients import Identifier, build_identifiers, find_patient_columns
from wsitool.cohort.table import SLIDE_COLUMNS, TextTable
from wsitool.errors import InputError, format_truncated_list
from wsitool.options.groups import LabelTable

log = logging.getLogger(__name__)

GDC_DIAGNOSIS, GDC_IS_PRIMARY = "diagnoses.", "diagnoses.diagnosis_is_primary_disease"
COLUMN_HINT = "name the right one with {}"


class LabelRow(NamedTuple):
    number: int  # 1-based, as a spreadsheet shows it
    slide: str | None
    ids: list[Identifier]  # the row's value in each patient id column
    values: dict[str, str | None]


def get_slide_headers(options: LabelTable) -> Sequence[str]:
    return [options.slide_column] if options.slide_column else SLIDE_COLUMNS


def read_rows(
    options: LabelTable,
    table: TextTable,
    flags: Mapping[str, str],
    outcomes: Collection[str],
    inputs: InputSlides,
) -> list[LabelRow]:
    """Read the columns in `flags` and any `split` column, and join `--slide-table`.

    `flags` maps each column to the option that named it, for error messages. The slide ids are
    spelled as in `inputs`.
    """
    rows = list(_iter_rows(options, table, flags, outcomes))
    if options.slide_table:
        slide_table = TextTable.read(options.slide_table, get_slide_headers(options))
        rows = _join_slide_table(rows, slide_table, options)
    slide_ids = parse_slide_ids(row.slide for row in rows if row.slide)
    slide_ids = {
        name: inputs.normalize_region_id(inputs.find_lengthened_id(name, slide_id))
        for name, slide_id in slide_ids.items()
    }
    return [row._replace(slide=row.slide and slide_ids[row.slide]) for row in rows]


def _iter_rows(
    options: LabelTable, table: TextTable, flags: Mapping[str, str], outcomes: Collection[str]
) -> Iterator[LabelRow]:
    slide_index, patient_column = None, options.patient_column
    if not options.slide_table:
        hint = "--slide-column, or add --slide-table if the table has one row per patient"
        slide_index = table.require_column(get_slide_headers(options), COLUMN_HINT.format(hint))
    outcome_indices = [table.find_column([name]) for name in outcomes]
    id_indices = find_patient_columns(table, patient_column, [slide_index, *outcome_indices])
    if (not id_indices) if options.slide_table else patient_column:
        _require_patient_column(table, patient_column)
    indices = {
        name: table.require_column([name], COLUMN_HINT.format(flags[name])) for name in flags
    }
    if (split_index := table.find_column(["split"])) is not None:
        indices["split"] = split_index
    filters = parse_filters(options.where, "--where")
    is_primary_only = all(row_filter.column != GDC_IS_PRIMARY for row_filter in filters)
    columns = slide_index, table.find_column([GDC_IS_PRIMARY]), *id_indices, *indices.values()
    for number, (slide, is_primary, *texts) in table.iter_rows(*columns):
        values = dict(zip(indices, texts[len(id_indices) :], strict=True))
        if is_primary_only and normalize_key(is_primary or "") == "false":
            # GDC exports also list non-primary diagnoses. They do not describe the slide.
            values |= {name: None for name in values if name.startswith(GDC_DIAGNOSIS)}
        ids = build_identifiers(table, id_indices, texts[: len(id_indices)])
        yield LabelRow(number, slide, ids, values)


def _require_patient_column(table: TextTable, name: str | None = None) -> int:
    return table.require_column([name or "patient_id"], COLUMN_HINT.format("--patient-column"))


def _join_slide_table(
    rows: list[LabelRow], table: TextTable, options: LabelTable
) -> list[LabelRow]:
    """Repeat each patient's row for each of their slides in `table`, the `--slide-table`.

    The patient id columns of the two tables may have different headers, so the join uses the pair
    of columns that matches the most `rows`.
    """
    hint = COLUMN_HINT.format("--slide-column")
    slide_index = table.require_column(get_slide_headers(options), hint)
    id_indices = find_patient_columns(table, options.patient_column)
    if not id_indices:
        id_indices = [1 - slide_index if len(table.header) == 2 else _require_patient_column(table)]
    slides_by_id: dict[Identifier, dict[str, list[Identifier]]] = {}
    for _, (slide, *values) in table.iter_rows(slide_index, *id_indices):
        ids = build_identifiers(table, id_indices, values)
        for column, value in ids if slide else ():
            slides_by_id.setdefault((column, normalize_key(value)), {})[slide or ""] = ids

    left_columns = dict.fromkeys(column for row in rows for column, _ in row.ids)
    joins = (
        [slides_by_id.get((right, normalize_key(dict(row.ids).get(left, ""))), {}) for row in rows]
        for left, right in product(left_columns, (table.header[index] for index in id_indices))
    )
    best_join = max(joins, key=lambda join: sum(map(bool, join)), default=[])
    if not any(best_join):
        raise InputError(f"{table.path} has none of the patients of {options.path}")
    pairs = list(zip(rows, best_join, strict=True))
    if unmatched_patients := {row.ids[0][1] for row, slides in pairs if row.ids and not slides}:
        names = format_truncated_list(unmatched_patients)
        log.warning("%s has no slide of these patients: %s", table.path, names)
    return [
        row._replace(slide=slide, ids=row.ids + ids, values=dict(row.values))
        for row, slides in pairs
        for slide, ids in slides.items()
    ]
