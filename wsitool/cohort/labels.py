"""Reading of a label table into one record per slide, with its patient, split and values."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, product
from pathlib import Path
from typing import NamedTuple

from wsitool.artifacts.names import SlideIdIndex, decode_file_name, normalize_key
from wsitool.cohort.filters import RowFilter, RowValues, evaluate_filters, parse_filters
from wsitool.cohort.input_slides import NO_INPUTS, InputSlides
from wsitool.cohort.label_rows import LabelRow, get_slide_headers, read_rows
from wsitool.cohort.missing_values import check_code_columns, clear_codes, describe_undeclared_codes
from wsitool.cohort.patient_assignment import assign_patients
from wsitool.cohort.patient_patterns import check_shared_stems
from wsitool.cohort.patients import PATIENT_COLUMNS, Identifier
from wsitool.cohort.table import TextTable
from wsitool.errors import InputError, UsageError, format_truncated_list
from wsitool.options.groups import LabelTable, to_list
from wsitool.options.spec import InMemoryTable
from wsitool.slides.identity import REGION_SEPARATOR, SLIDE_SUFFIXES
from wsitool.targets.base import Target

log = logging.getLogger(__name__)

SPLIT_BY_SPELLING = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
REASON_FILTERED, REASON_NO_LABEL = "not chosen by --where", "no value to predict"
MAX_LISTED_ERRORS = 20

FlagByColumn = Mapping[str, str]  # the option that named each column


class SlideRecord(NamedTuple):
    slide: str
    patient: str
    split: str | None  # train, val or test
    values: RowValues
    y_true: tuple[float, ...] = ()  # the labels that the targets parsed from `values`
    stratum: str = ""  # for stratified splits
    is_patient_known: bool = True  # False if the slide defaults to being its own patient
    identifiers: tuple[Identifier, ...] = ()  # the slide's value in each patient id column
    # In a cohort with regions: one of the patients that shared slides connect to this patient.
    linked_patient: str | None = None

    @property
    def sampling_unit(self) -> str:
        """The id of the rows that stay together in a split and in a resample."""
        return self.linked_patient or self.patient


class ParsedLabels(NamedTuple):
    rows: list[SlideRecord]  # sorted by slide id
    exclusion_reasons: dict[str, str]  # by slide id, for the table's other slides
    missing_values: list[str]  # the codes of `--missing-value`, each as COLUMN=CODE
    absent_rows: list[SlideRecord]  # labeled slides that are not available; not in `rows`


def open_table(options: LabelTable, columns: Iterable[str] = ()) -> TextTable:
    """Open the label table.

    In a workbook, the default worksheet is the one that contains the most of `columns` and of the
    columns named in `options`.
    """
    if not isinstance(options.path, InMemoryTable) and Path(options.path).is_dir():
        return _read_class_directories(Path(options.path))
    column_options = [value for name, value in vars(options).items() if name.endswith("_column")]
    names = [text.rpartition("=")[2] for option in column_options for text in to_list(option)]
    filters = parse_filters([*to_list(options.where), *to_list(options.test_where)], "--where")
    names += [*columns, *(row_filter.column for row_filter in filters)]
    patient_headers = [*to_list(options.patient_column), *PATIENT_COLUMNS]
    id_headers = patient_headers if options.slide_table else get_slide_headers(options)
    table = TextTable.read(options.path, id_headers, names, options.sheet)
    check_code_columns(options.missing_value, table.header)
    return table


def _read_class_directories(directory: Path) -> TextTable:
    """Build a table that labels each slide with the name of its subdirectory of `directory`."""
    suffixes = (*SLIDE_SUFFIXES, ".h5", ".pt", ".npy")
    files = (path for path in directory.glob("[!.]*/**/[!.]*") if path.suffix.lower() in suffixes)
    paths = [path.relative_to(directory) for path in sorted(files)]
    rows = [[decode_file_name(str(path)), decode_file_name(path.parts[0])] for path in paths]
    return TextTable(directory, [["slide_id", "label"], *rows], ["label"])


def apply_model_options(options: LabelTable, table: TextTable, target: Target) -> LabelTable:
    """Return `options` with the missing-value codes and patient column stored in `target`.

    The patient column applies only if `table` has it and `options` sets no patient option.
    """
    column = target.patient_column
    is_default = not (options.patient_column or options.patient_pattern)
    if column and is_default and table.find_column([column]) is not None:
        options = replace(options, patient_column=column)
    return replace(options, missing_value=[*target.missing_values, *to_list(options.missing_value)])


def read_labels(
    options: LabelTable,
    table: TextTable,
    outcomes: FlagByColumn,
    other_columns: FlagByColumn,
    display_columns: FlagByColumn | None = None,
    *,
    default_pattern: str | None = None,
    needs_patients: bool = True,
    available: Collection[str] | None = None,
    inputs: InputSlides = NO_INPUTS,
) -> ParsedLabels:
    """Read the slides that have a value in any of `outcomes`; all slides if `outcomes` is empty.

    The duplicate rows of a slide must agree in `outcomes` and `other_columns`; they may differ in
    `display_columns`. If the table has no patient ids, `default_pattern` (the `--patient-pattern`
    stored in a model) extracts them from the slide ids. If patients remain unidentified and
    `needs_patients` is true, slide ids that appear to share a patient id raise InputError.
    Slides that are not in `available` are returned as `absent_rows`, and need no patient or split.
    A slide that has regions in `inputs` gives a record for each region that has no row.
    """
    if (pattern := options.patient_pattern) and options.patient_column:
        raise UsageError("give --patient-column or --patient-pattern, not both")
    where = parse_filters(options.where, "--where")
    test_where = parse_filters(options.test_where, "--test-where")
    filter_flags = {row_filter.column: row_filter.flag for row_filter in (*where, *test_where)}
    display_columns, columns = display_columns or {}, {**other_columns, **outcomes}
    flags = {**display_columns, **filter_flags, **columns}
    all_rows = read_rows(options, table, flags, outcomes, inputs)
    input_ids = inputs.find_shortened_ids({row.slide for row in all_rows if row.slide})
    rows, reasons = _apply_filters(all_rows, where, test_where, vars(options))
    values = [row.values for row in rows]
    missing_value_codes = clear_codes(values, {**display_columns, **columns}, options.missing_value)

    slides = dict.fromkeys(row.slide for row in rows if row.slide)
    patients, unidentified_slides = assign_patients(all_rows, slides, pattern, default_pattern)
    present_ids = available and [*available, *inputs.region_ids_by_slide, *input_ids]
    absent_slides = _find_absent_slides(slides, present_ids)
    merged_rows, row_by_error = _merge_rows(rows, outcomes, {*columns, "split"}, inputs)
    # An id column identifies the patients explicitly, even if it repeats the slide ids.
    unverified_slides = set() if any(row.ids for row in all_rows) else unidentified_slides
    records = []
    for slide, row in sorted(merged_rows.items()):
        split = SPLIT_BY_SPELLING.get(normalize_key(text := row.values.get("split") or ""))
        if outcomes and "split" in row.values and split is None and slide not in absent_slides:
            problem = f"the split {text!r}" if text else "no split"
            row_by_error[f"has {problem}; write train, val or test"] = row.number
        if patients[slide] is None and slide not in absent_slides:
            problem = "no match of --patient-pattern" if pattern else "no patient"
            row_by_error[f"has {problem}, so {slide} cannot be split safely"] = row.number
        record = SlideRecord(slide, patients[slide] or slide, split, row.values)
        is_verified = slide not in unverified_slides
        records.append(record._replace(is_patient_known=is_verified, identifiers=tuple(row.ids)))
    _raise_row_errors(table, row_by_error)
    if not records:
        raise InputError(f"{table.path} gives no slide a label")
    if needs_patients:
        check_shared_stems(
            {
                _strip_region_name(record.slide, inputs): record.values.values()
                for record in records
                if record.slide in unidentified_slides
            }
        )

    reasons |= dict.fromkeys(slides, REASON_NO_LABEL)
    reasons = {slide: reason for slide, reason in reasons.items() if slide not in merged_rows}
    if unlabeled_slides := slides.keys() - merged_rows.keys():
        message = "%s: %d slides have no value to predict, and are left out: %s"
        log.warning(
            message, table.path, len(unlabeled_slides), format_truncated_list(unlabeled_slides)
        )
    if absent_slides >= merged_rows.keys():  # the caller reports that all of them are missing
        absent_slides = set()
    absent_records = [record for record in records if record.slide in absent_slides]
    records = [record for record in records if record.slide not in absent_slides]
    labels = ParsedLabels(records, reasons, missing_value_codes, absent_records)
    labels = _replace_slides(labels, {name: [input_id] for name, input_id in input_ids.items()})
    if not inputs.regions:
        return labels
    labeled_ids = [record.slide for record in labels.rows + labels.absent_rows]
    table_ids = [*labeled_ids, *labels.exclusion_reasons]
    inputs.check_positions(table_ids)
    if outcomes:
        inputs.check_complete(
            labeled_ids, labels.exclusion_reasons, allow_missing=available is not None
        )
    labels = _replace_slides(labels, inputs.expand_slides(table_ids))
    units = inputs.link_patients({row.slide: row.patient for row in labels.rows})
    return labels._replace(
        rows=[row._replace(linked_patient=units[row.slide]) for row in labels.rows]
    )


def _strip_region_name(slide: str, inputs: InputSlides) -> str:
    """Return `slide` without what may be a region's name; its slide need not be among `inputs`."""
    is_region = inputs.regions and slide not in inputs.region_ids_by_slide
    return slide.rsplit(REGION_SEPARATOR, 1)[0] if is_region else slide


def _replace_slides(labels: ParsedLabels, new_ids: Mapping[str, list[str]]) -> ParsedLabels:
    """Repeat the record or exclusion reason of each slide in `new_ids` for each of its new ids."""
    rows = [
        row._replace(slide=slide, values=dict(row.values))
        for row in labels.rows
        for slide in new_ids.get(row.slide, [row.slide])
    ]
    reasons = {
        slide: reason
        for table_id, reason in labels.exclusion_reasons.items()
        for slide in new_ids.get(table_id, [table_id])
    }
    return labels._replace(rows=sorted(rows, key=lambda row: row.slide), exclusion_reasons=reasons)


def _apply_filters(
    rows: Sequence[LabelRow],
    where: Sequence[RowFilter],
    test_where: Sequence[RowFilter],
    options: Mapping[str, object],
) -> tuple[list[LabelRow], dict[str, str]]:
    """Return the rows that pass `where`, and a mapping from slide id to its first failed filter.

    If `test_where` is not empty, each row's `split` value is set in place to test or train.
    """
    values, reasons = [row.values for row in rows], dict[str, str]()
    for row_filter in where:
        reason = f"{REASON_FILTERED} {row_filter.redact_ids(options)}"
        for row, is_match in zip(rows, evaluate_filters(values, [row_filter]), strict=True):
            if row.slide and not is_match:
                reasons.setdefault(row.slide, reason)
    selected_rows = list(compress(rows, evaluate_filters(values, where)))
    if test_where:
        for row, is_test in zip(rows, evaluate_filters(values, test_where), strict=True):
            row.values["split"] = "test" if is_test else "train"
    return selected_rows, reasons


def _merge_rows(
    rows: Sequence[LabelRow],
    outcomes: Collection[str],
    columns: Collection[str],
    inputs: InputSlides,
) -> tuple[dict[str, LabelRow], dict[str, int]]:
    """Return one merged row per labeled slide, and a mapping from error message to row number.

    For each of `columns`, a slide's rows must agree in their non-missing values, and the merged
    row takes that value.
    """
    merged: dict[str, LabelRow] = {}
    row_by_error: dict[str, int] = {}

    def is_labeled(row: LabelRow) -> bool:
        return not outcomes or any(row.values[column] for column in outcomes)

    for row in rows:
        if not row.slide:
            if outcomes and is_labeled(row):
                row_by_error[f"row {row.number} has a label but no slide"] = row.number
            continue
        first_row = merged.setdefault(row.slide, row)
        values = {column: value for column, value in row.values.items() if column in columns}
        expected = dict(first_row.ids) | first_row.values
        for column, value in (dict(row.ids) | values).items():
            if value and normalize_key(expected.get(column) or value) != normalize_key(value):
                error = f"lists {row.slide} again with another {column}"
                if region_ids := inputs.region_ids_by_slide.get(row.slide):
                    error += f"; for one of its regions, write an id such as {region_ids[0]}"
                row_by_error.setdefault(error, row.number)
        first_row.values.update(
            {column: first_row.values[column] or values[column] for column in values}
        )
    return {slide: row for slide, row in merged.items() if is_labeled(row)}, row_by_error


def _raise_row_errors(table: TextTable, row_by_error: Mapping[str, int]) -> None:
    lines = [
        text if text.startswith("row") else f"row {number} {text}"
        for text, number in row_by_error.items()
    ]
    if len(lines) > MAX_LISTED_ERRORS:
        lines[MAX_LISTED_ERRORS:] = [f"and {len(lines) - MAX_LISTED_ERRORS} more"]
    if lines:
        raise InputError("\n  ".join([f"{table.path} needs correcting:", *lines]))


def match_slides(rows: Sequence[SlideRecord], ids: Collection[str]) -> list[SlideRecord]:
    """Replace each row's slide id by its matches in `ids`, if any, and sort the rows by that id."""
    index, records = SlideIdIndex(ids), dict[str, SlideRecord]()
    for row in rows:
        for slide in index.find_matches(row.slide) or [row.slide]:
            # A patient id that defaulted to the slide id is renamed with the slide.
            patient = slide if row.patient == row.slide else row.patient
            record = row._replace(slide=slide, patient=patient)
            if records.setdefault(slide, record)[:4] != record[:4]:
                raise InputError(
                    f"the label table lists {slide} twice, with different values or patients"
                )
    return [records[slide] for slide in sorted(records)]


def _find_absent_slides(slides: Collection[str], available: Collection[str] | None) -> set[str]:
    """Return the `slides` that are not in `available`, or an empty set if all are absent."""
    index = SlideIdIndex(available or ())
    absent_slides = {slide for slide in slides if not index.find_matches(slide)}
    return absent_slides if len(absent_slides) < len(slides) else set()


def check_undeclared_codes(
    rows: Sequence[SlideRecord], columns: Collection[str], options: LabelTable
) -> None:
    """Raise InputError if one of `columns` has an undeclared missing-value code, such as 999."""
    patient_rows = ((row.patient, row.values) for row in rows)
    if message := describe_undeclared_codes(patient_rows, columns, options.missing_value):
        raise InputError(message)


def get_required_values(rows: Sequence[SlideRecord], column: str) -> dict[str, str]:
    """Return each slide's value in `column`, such as its fold, with one spelling per value."""
    if slides := [row.slide for row in rows if not row.values[column]]:
        raise InputError(
            f"the table gives no {column} for {format_truncated_list(slides)}; "
            f"fill it in, or choose the rows that have one with --where {column}=A,B"
        )
    texts = {row.slide: row.values[column] or "" for row in rows}
    longest_first = sorted(texts.values(), key=lambda text: (-len(text), text))
    spellings = {normalize_key(text): text for text in longest_first}
    return {slide: spellings[normalize_key(text)] for slide, text in texts.items()}


def check_covariates_match(rows: Iterable[SlideRecord], covariates: Sequence[str]) -> None:
    """Raise InputError if a patient's slides differ in a covariate, which prevents pooling them."""
    first_rows: dict[str, SlideRecord] = {}
    for row, name in product(rows, covariates):
        first_row = first_rows.setdefault(row.patient, row)
        if normalize_key(first_row.values[name] or "") != normalize_key(row.values[name] or ""):
            raise InputError(
                f"{first_row.slide} and {row.slide} are of one patient, but differ in {name}; "
                "give them the same value"
            )
