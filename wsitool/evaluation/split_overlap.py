"""Overlap of patients or sites between a run's held-out slides and its training slides."""

from collections.abc import Callable
from typing import NamedTuple

from wsitool.artifacts.training_set import SPLITS_FILE, TRAINING_SPLITS
from wsitool.cohort.labels import SlideRecord, match_slides
from wsitool.cohort.splits import OUT_OF_FOLD
from wsitool.evaluation.prediction_sets import PredictionSet
from wsitool.evaluation.scored_sets import ScoredSet


class SplitOverlap(NamedTuple):
    """The overlap between the scored slides of one split and their networks' training slides.

    A key is the value by which slides are compared, such as a site name or a patient id.
    """

    scored_keys: set[str]
    shared_keys: set[str]  # the scored keys that also occur in their network's training data
    shared_slide_ids: set[str]  # the scored slides whose key is in `shared_keys`
    is_complete: bool  # whether every training, validation and scored slide has a key


def find_split_overlap(
    scored_set: ScoredSet, get_key: Callable[[SlideRecord], str | None]
) -> SplitOverlap | None:
    """Compare `get_key` of the scored slides with that of each network's training slides.

    Return None unless the predictions are the held-out ones of a run whose splits are recorded.
    """
    source = scored_set.source
    if not source.is_held_out or (splits := source.read_run_table(SPLITS_FILE)) is None:
        return None
    records = match_slides(scored_set.labeled_records, set(splits["slide_id"]))
    keys = {record.slide: get_key(record) for record in records}
    scored_keys, shared_keys, shared_slide_ids = set[str](), set[str](), set[str]()
    is_complete = True
    for fold in splits.partition_by("fold"):
        training_slides = fold.filter(fold["split"].is_in(TRAINING_SPLITS))["slide_id"]
        held_out_slides = fold.filter(fold["split"].is_in((OUT_OF_FOLD, "test")))["slide_id"]
        training_keys = set(map(keys.get, training_slides))
        is_complete &= all(training_keys)
        for slide_id in scored_set.scored_slide_ids.intersection(held_out_slides):
            if not (key := keys.get(slide_id)):
                is_complete = False
                continue
            scored_keys.add(key)
            if key in training_keys:
                shared_keys.add(key)
                shared_slide_ids.add(slide_id)
    overlap = SplitOverlap(scored_keys, shared_keys, shared_slide_ids, is_complete)
    return overlap if scored_keys else None


def find_patient_overlap(scored_set: ScoredSet) -> SplitOverlap | None:
    """Find the patients that a run's splits share, by the patient ids given to `evaluate`."""
    return find_split_overlap(scored_set, lambda row: row.patient if row.is_patient_known else None)


def was_split_by_patient(source: PredictionSet) -> bool:
    """Return whether the run's metadata shows that it was given patient ids."""
    if (has_patient_ids := source.run_config.get("patients_known")) is not None:
        return bool(has_patient_ids)
    # Model formats 1 and 2 lack `patients_known`. Without patient ids, `patient_id` is `slide_id`.
    splits = source.read_run_table(SPLITS_FILE)
    return splits is not None and bool((splits["patient_id"] != splits["slide_id"]).any())
