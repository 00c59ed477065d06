"""The captions of a prediction in images and pages."""

from wsitool.artifacts.header import Header
from wsitool.artifacts.prediction import TargetPrediction
from wsitool.artifacts.prediction_table import BAG_DIGEST_KEY
from wsitool.targets.survival import SURVIVAL_PREFIX
from wsitool.targets.time_units import find_header_unit, format_time

PATIENT_NOTE = "The prediction is the patient's, from all of their slides together."


def is_patient_prediction(header: Header) -> bool:
    """Return whether the model pooled the patient's slides into one bag."""
    return BAG_DIGEST_KEY in header.settings


def get_heading(header: Header) -> str:
    """Return the words that precede the predicted label."""
    return "Patient's prediction" if is_patient_prediction(header) else "Prediction"


def list_survival_probabilities(result: TargetPrediction) -> list[tuple[str, float]]:
    """Return a caption and the probability of no event for each time of a survival target."""
    unit = find_header_unit(result.target)
    probabilities = {
        float(name.removeprefix(SURVIVAL_PREFIX)): value
        for name, value in result.values.items()
        if name.startswith(SURVIVAL_PREFIX)
    }
    return [
        (f"Survival at {format_time(time, unit, result.target)}", probability)
        for time, probability in probabilities.items()
    ]
