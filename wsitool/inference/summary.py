"""Summarize a `predict` run: rebuild the directory's predictions table, and report flags."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from wsitool.artifacts import prediction_table
from wsitool.artifacts.failures import Failure
from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.ownership import delete_output
from wsitool.artifacts.prediction import FLAG_DESCRIPTIONS, SYNTHETIC_FLAG
from wsitool.artifacts.prediction_table import PATIENT_KEY, POOLED_SLIDES_KEY, build_table_metadata
from wsitool.errors import format_truncated_list
from wsitool.inference.slide_predictor import SlidePredictor

log = logging.getLogger(__name__)


def warn_about_flags(headers: Sequence[Header]) -> None:
    """Log each flag with the ids of the slides that have it.

    SYNTHETIC_FLAG is omitted, because its warning is logged when the model is opened.
    """
    flags = {header.slide.id: header.prediction.flags for header in headers if header.prediction}
    for flag in sorted(FLAG_DESCRIPTIONS.keys() - {SYNTHETIC_FLAG}):
        if slide_ids := [slide_id for slide_id in flags if flag in flags[slide_id]]:
            log.warning("%s: %s", format_truncated_list(slide_ids), FLAG_DESCRIPTIONS[flag])


@dataclass(frozen=True)
class PredictionTableWriter:
    """Rebuilds the predictions table from the headers of all attention tables in `directory`.

    The predictions table therefore includes the slides of earlier runs.
    """

    directory: Path
    predictor: SlidePredictor
    run_slide_ids: frozenset[str]  # the slides that this run predicted

    def __call__(self, headers: list[Header], failures: list[Failure]) -> None:
        directory, model = self.directory, self.predictor.model
        model_ids = {header.slide.id: header.settings["model"] for header in headers}
        if omitted_ids := [key for key, model_id in model_ids.items() if model_id != model.info.id]:
            self._warn_omitted(
                "leaves out the slides that another model predicted: %s", omitted_ids
            )
        headers = [header for header in headers if header.settings["model"] == model.info.id]
        if model.info.per == "patient":
            headers = self._drop_superseded(headers)
        metadata = build_table_metadata(directory, headers, model.info, model.directory)
        prediction_table.write_predictions(directory, headers, metadata)

    def _drop_superseded(self, headers: list[Header]) -> list[Header]:
        """Return the headers of each patient's current bag.

        Also delete the attention table of a slide that is not an input of this run, if this run has
        predicted other slides of its bag without it.
        """
        current, superseded = _select_current_bags(headers, self.directory, self.run_slide_ids)
        if superseded:
            self._warn_omitted(
                "has each patient's latest prediction, and leaves out the slides that were "
                "predicted in separate runs: %s; give all of a patient's slides to one run",
                [header.slide.id for header in superseded],
            )
        input_ids = {files.id for bag in self.predictor.patient_slides.values() for files in bag}
        for header in superseded:
            # An input slide's table is kept, because another shard may still be predicting it.
            is_input = header.slide.id in input_ids
            if not (is_input or self.run_slide_ids.isdisjoint(_get_pooled_slides(header))):
                delete_output(Kind.ATTENTION.get_path(self.directory, header.slide.id))
        return current

    def _warn_omitted(self, message: str, slide_ids: list[str]) -> None:
        path = self.directory / prediction_table.PREDICTIONS_FILE
        log.warning("%s %s", path, message % format_truncated_list(slide_ids))


def _select_current_bags(
    headers: Sequence[Header], directory: Path, run_slide_ids: Collection[str]
) -> tuple[list[Header], list[Header]]:
    """Split the `headers` in `directory` into the current ones and the superseded ones.

    A bag is superseded if one of its slides has since been predicted in another bag, or if its
    patient has a later bag. A bag that contains one of `run_slide_ids` counts as the latest.
    """

    def get_recency_key(bag: Sequence[Header]) -> tuple[bool, int]:
        slide_ids = [header.slide.id for header in bag]
        paths = (Kind.ATTENTION.get_path(directory, slide_id) for slide_id in slide_ids)
        mtime = max((path.stat().st_mtime_ns for path in paths if path.exists()), default=0)
        return any(slide_id in run_slide_ids for slide_id in slide_ids), mtime

    current, superseded = list[Header](), list[Header]()
    newer_patients, newer_slide_ids = set[str](), set[str]()
    for bag in sorted(prediction_table.group_into_bags(headers), key=get_recency_key, reverse=True):
        patient = normalize_key(bag[0].settings[PATIENT_KEY])
        if patient in newer_patients or not newer_slide_ids.isdisjoint(_get_pooled_slides(bag[0])):
            superseded += bag
        else:
            current += bag
            newer_patients.add(patient)
        newer_slide_ids.update(header.slide.id for header in bag)
    return current, superseded


def _get_pooled_slides(header: Header) -> list[str]:
    """Return the ids of the slides in this header's bag. Format 2 did not record them."""
    return list(header.provenance.get(POOLED_SLIDES_KEY, []))
