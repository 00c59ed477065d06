"""Read the covariates and patient ids that a model needs for new slides (`--clinical`)."""

from wsitool.artifacts.model import ModelInfo
from wsitool.cohort import patients
from wsitool.cohort.input_slides import InputSlides
from wsitool.cohort.labels import (
    SlideRecord,
    apply_model_options,
    check_undeclared_codes,
    match_slides,
    open_table,
    read_labels,
)
from wsitool.cohort.patient_patterns import NO_PATTERN, extract_patients
from wsitool.errors import UsageError
from wsitool.inference.covariates import CovariateModel
from wsitool.options.groups import LabelTable
from wsitool.targets.registry import Targets


def read_clinical_rows(
    info: ModelInfo, options: LabelTable | None, inputs: InputSlides
) -> dict[str, SlideRecord]:
    """Return each slide's covariates and patient, by slide id.

    If `options` is None, patient ids are parsed from the slide ids, with the model's patient
    pattern or as TCGA barcodes.
    """
    covariate_names, target = (
        CovariateModel.get_names(info),
        Targets.from_json(info.targets).items[0],
    )
    # A training cohort with one slide per patient does not imply the same for new slides.
    pattern = None if target.patient_pattern == NO_PATTERN else target.patient_pattern
    if options is not None:
        is_per_patient = info.per == "patient"
        if not (covariate_names or is_per_patient):
            raise UsageError("this model has no covariates; remove --clinical")
        table, columns = (
            open_table(options, covariate_names),
            dict.fromkeys(covariate_names, "that header"),
        )
        options = apply_model_options(options, table, target)
        rows = read_labels(
            options,
            table,
            {},
            columns,
            default_pattern=pattern,
            needs_patients=is_per_patient,
            inputs=inputs,
        ).rows
        check_undeclared_codes(rows, covariate_names, options)
        return {row.slide: row for row in match_slides(rows, inputs.ids)}
    if covariates := " and ".join(covariate_names):
        raise UsageError(f"this model also reads {covariates}; give a table with --clinical")
    # A slide's regions share its patient, except for the cores of a microarray.
    slide_ids = {
        key: key if inputs.is_microarray_core(key) else inputs.get_whole_slide_id(key)
        for key in inputs.ids
    }
    identifiers_by_slide = {
        slide: patients.parse_tcga_barcode(slide) for slide in slide_ids.values()
    }
    if pattern and len(matches := extract_patients(pattern, identifiers_by_slide)) == len(
        identifiers_by_slide
    ):
        identifiers_by_slide = {slide: [("pattern", patient)] for slide, patient in matches.items()}
    if len(identifiers_by_slide) != 1 and not all(identifiers_by_slide.values()):
        hint = "give --clinical, a table of slide_id and patient_id"
        raise UsageError(f"this model reads a patient's slides together; {hint}")
    patient_ids = patients.group_slides(identifiers_by_slide)
    return {key: SlideRecord(key, patient_ids[slide], None, {}) for key, slide in slide_ids.items()}
