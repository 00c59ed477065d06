"""Removing from a header the data that identifies a patient or reveals a covariate value."""

from copy import replace

from wsitool.artifacts.header import Header
from wsitool.artifacts.prediction_table import COVARIATES_KEY, PATIENT_KEY, POOLED_SLIDES_KEY
from wsitool.artifacts.records import compute_digest, to_json


def strip_patient_data(header: Header) -> Header:
    """Return an attention table's `header` without patient data, for a heatmap or viewer page.

    The submodels' predictions (`parts`) are removed too, because the covariate values could be
    recovered from the covariates-only prediction and the model's weights.
    """
    settings, provenance = dict(header.settings), dict(header.provenance)
    settings.pop(PATIENT_KEY, None)
    provenance.pop(POOLED_SLIDES_KEY, None)
    prediction = header.prediction and replace(header.prediction, parts={})
    if COVARIATES_KEY in settings:  # a heatmap becomes stale if a covariate changes the prediction
        del settings[COVARIATES_KEY]
        settings["prediction"] = compute_digest(to_json(prediction))
    return replace(header, settings=settings, prediction=prediction, provenance=provenance)
