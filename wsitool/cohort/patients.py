"""Patient id columns, and the grouping of slides that are connected by any shared id."""

import logging
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from wsitool.artifacts.names import normalize_key
from wsitool.cohort.patient_patterns import MAX_TYPICAL_SLIDES
from wsitool.cohort.table import TextTable
from wsitool.errors import InputError

log = logging.getLogger(__name__)

# Person id columns precede case id columns, so that a patient is named by the person id.
PATIENT_COLUMNS = (
    *("patient_id", "patient", "subject_id", "subject", "participant_id", "participant"),
    *("person_id", "donor_id", "mrn", "bcr_patient_barcode", "case_submitter_id"),
    *("cases.submitter_id", "case_id", "case"),
)
TCGA_PATIENT = re.compile(r"TCGA-\w\w-\w{4}(?=-|$)", re.IGNORECASE)
CASE_COLUMNS = "case_id", "case"
STATUS_VALUE = re.compile(r"[01]|y(es)?|no?|true|false|cases?|controls?|ctrl|patients?|healthy")
MAX_CATEGORY_COUNT = 5
MAX_PATIENTS_PER_ID = 3  # a column with more patients per value, on average, is not an id

Identifier = tuple[str, str]  # (column, value)


def find_patient_columns(
    table: TextTable, header: str | None, excluded: Collection[int | None] = ()
) -> list[int]:
    """Return the index of the column `header` if it exists, or else those of PATIENT_COLUMNS.

    The search for PATIENT_COLUMNS skips the indices in `excluded`, such as the slide id column.
    """
    if header and (index := table.find_column([header])) is not None:
        return [index]
    indices: list[int] = []
    for name in PATIENT_COLUMNS:
        if (index := table.find_column([name])) is None or index in excluded:
            continue
        if _is_category(table, name, index, indices[0] if indices else None):
            log.info("the column %s holds categories, not patient ids", table.header[index])
        else:
            indices.append(index)
    return indices


def _is_category(table: TextTable, name: str, index: int, patient_index: int | None) -> bool:
    """Test whether the column `name` holds values such as case and control instead of ids."""
    pairs = [
        (normalize_key(value), normalize_key(patient or ""))
        for _, (value, patient) in table.iter_rows(index, patient_index)
        if value
    ]
    keys = {key for key, _ in pairs}
    if name.isalpha() and len(pairs) > len(keys) and all(map(STATUS_VALUE.fullmatch, keys)):
        return True
    if patient_index is None:
        is_numbered = len(keys) > 2 and any(re.search(r"\d", key) for key in keys)
        has_few_values = len(keys) <= MAX_CATEGORY_COUNT and len(pairs) > MAX_TYPICAL_SLIDES
        return name == "case" and has_few_values and not is_numbered
    if len(set(pairs)) <= MAX_PATIENTS_PER_ID * len(keys):
        return False
    if name in CASE_COLUMNS:  # a case belongs to one patient
        return True
    patient_header, other_header = (
        shlex.quote(table.header[column]) for column in (patient_index, index)
    )
    raise InputError(
        f"{table.path}: {patient_header} and {other_header} disagree on the patients, since "
        f"{other_header} has only {len(keys)} values; give --patient-column {patient_header} or "
        f"--patient-column {other_header}"
    )


def build_identifiers(
    table: TextTable, indices: Sequence[int], values: Sequence[str | None]
) -> list[Identifier]:
    """Pair the headers of the columns at `indices` with `values`, omitting empty values."""
    pairs = zip((table.header[index] for index in indices), values, strict=True)
    return [(column, value) for column, value in pairs if value and normalize_key(value) != "none"]


def parse_tcga_barcode(slide: str) -> list[Identifier]:
    """Return the patient barcode in the id `slide`, as a list of at most one identifier."""
    return [("barcode", match[0])] if (match := TCGA_PATIENT.match(slide)) else []


def group_slides(ids: Mapping[str, Sequence[Identifier]]) -> dict[str, str]:
    """Return the patient id of each slide, given the slide's identifiers in `ids`.

    Slides that share an identifier, directly or transitively, belong to one patient. A slide
    without identifiers uses its slide id as the patient id.
    """
    from scipy.cluster.hierarchy import DisjointSet

    keys = {pair: (pair[0], normalize_key(pair[1])) for pairs in ids.values() for pair in pairs}
    components = DisjointSet(keys.values())
    for pairs in ids.values():
        for first, second in pairwise(pairs):
            components.merge(keys[first], keys[second])
    roots = {pair: components[key] for pair, key in keys.items()}
    # Each component's patient id is its value in the first id column, as spelled in the table.
    longest_first = sorted(ids.values(), key=len, reverse=True)
    columns = list(dict.fromkeys(column for pairs in longest_first for column, _ in pairs))
    first_ids = {pairs[0] for pairs in ids.values() if pairs}
    names: dict[Identifier, str] = {}
    for pair in sorted(first_ids, key=lambda pair: (columns.index(pair[0]), len(pair[1]), pair[1])):
        names.setdefault(roots[pair], pair[1])
    return {slide: names[roots[pairs[0]]] if pairs else slide for slide, pairs in ids.items()}
