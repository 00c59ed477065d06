"""Assignment of slides to patients, by id columns, `--patient-pattern` or TCGA barcodes."""

import logging
from collections.abc import Collection, Sequence

from wsitool.artifacts.names import parse_slide_ids
from wsitool.cohort.label_rows import LabelRow
from wsitool.cohort.patient_patterns import NO_PATTERN, extract_patients
from wsitool.cohort.patients import Identifier, group_slides, parse_tcga_barcode
from wsitool.errors import format_truncated_list

log = logging.getLogger(__name__)


def assign_patients(
    rows: Sequence[LabelRow], slides: Collection[str], pattern: str | None, fallback: str | None
) -> tuple[dict[str, str | None], set[str]]:
    """Return the patient id of each slide in `rows`, and the set of unidentified slides.

    An unidentified slide has no patient information, so it counts as a patient of its own.
    A slide's patient id is None if `pattern` does not match the slide or, without a pattern, if
    the table has patient ids but none for that slide. `fallback` is used as the pattern if neither
    `pattern` nor the table identifies patients, provided that it matches all `slides`.
    """
    ids: dict[str, list[Identifier]] = {}  # each slide's (column, patient id) pairs
    for row in rows:
        if row.slide:
            ids.setdefault(row.slide, []).extend(row.ids)
    columns = dict.fromkeys(column for slide in ids for column, _ in ids[slide])
    parsed_ids = parse_slide_ids({value for slide in ids for _, value in ids[slide]})
    # A column that only repeats the slide ids does not identify patients.
    has_patients = any(parsed_ids[value] != slide for slide in ids for _, value in ids[slide])
    if fallback and not (pattern or has_patients):
        is_usable = fallback == NO_PATTERN or len(extract_patients(fallback, slides)) == len(slides)
        pattern = fallback if is_usable else None
    if pattern == NO_PATTERN:
        if len(set(group_slides(ids).values())) < len(ids):
            names = format_truncated_list(columns)
            log.warning("--patient-pattern none overrides the patient ids in %s", names)
        return {slide: slide for slide in ids}, set()
    pattern_ids = extract_patients(pattern, ids) if pattern else {}
    for slide, identifiers in ids.items():
        identifiers[:0] = [("pattern", pattern_ids[slide])] if slide in pattern_ids else []
        identifiers += parse_tcga_barcode(slide)
    patients = group_slides(ids)
    if pattern:
        log.info("slides are grouped into patients by --patient-pattern %s", pattern)
        return {slide: patients[slide] if slide in pattern_ids else None for slide in ids}, set()
    if columns:
        log.info("slides are grouped into patients by the column %s", " and ".join(columns))
    elif all(ids.values()):
        log.info("slides are grouped into patients by their TCGA barcodes")
    else:
        log.info(
            "no patient column, so each slide counts as its own patient; if patients have "
            "several slides, give --patient-column or --patient-pattern"
        )
    unidentified_slides = {
        slide for slide in ids if not (has_patients or parse_tcga_barcode(slide))
    }
    return {
        slide: patients[slide] if ids[slide] or not columns else None for slide in ids
    }, unidentified_slides
