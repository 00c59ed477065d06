"""Caveats: conditions that limit a result's validity.

They are shown in the terminal, the report and the model card, and returned by the Python API.
"""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from wsitool.artifacts.files import wrap_read_errors
from wsitool.artifacts.model import METRICS_FILE, RUN_DIRECTORY, ModelInfo
from wsitool.artifacts.prediction import FLAG_DESCRIPTIONS, SYNTHETIC_FLAG, SYNTHETIC_WARNING
from wsitool.artifacts.training_set import INHERITED_FILE
from wsitool.evaluation.scored_sets import ScoredSet
from wsitool.evaluation.split_overlap import find_patient_overlap, was_split_by_patient

log = logging.getLogger(__name__)

UNKNOWN_PARENT_TRAINING_SET, UNKNOWN_PATIENTS = "unknown-inherited-training-set", "unknown-patients"
# The model card is published, so no message may name a slide, a patient or a path.
MESSAGES = {
    SYNTHETIC_FLAG: SYNTHETIC_WARNING,
    "scored-on-validation": (
        "The results are on the validation set, which also selected the epoch, so they are "
        "optimistic."
    ),
    "training-patients-scored": (
        "The model was trained or validated on the patients of {count:,} of the {total:,} scored "
        "slides, so the results are optimistic."
    ),
    "unknown-training-set": "The model's training set is unknown, and may include these patients.",
    "unknown-training-patients": (
        "The model's training patients are unknown, so their other slides may be scored here. Set "
        "WSITOOL_MODEL to the model, with its run/ directory."
    ),
    UNKNOWN_PARENT_TRAINING_SET: (
        "The model was built on another model whose training set is unknown, and may include these "
        "patients."
    ),
    UNKNOWN_PATIENTS: (
        "No patient ids were given, so each slide counts as a patient. If a patient has several "
        "slides, they may be in both the training and the scored set, and the results are "
        "optimistic."
    ),
    "unclustered-intervals": (
        "The label table has no patient ids, so each slide counts as a patient. If a patient has "
        "several slides, the intervals are too narrow."
    ),
    "flagged-predictions": "{count:,} of {total:,} predictions have the flag {flag}: {explanation}",
}


@dataclass(frozen=True)
class Caveat:
    """One limitation of a result."""

    code: str  # a key of `MESSAGES`
    message: str
    count: int | None = None  # the number of affected slides or predictions
    flag: str | None = None  # the prediction flag that `count` refers to
    predictions: str | None = None  # the name of the prediction set, in `evaluate`


def make_caveat(
    code: str, count: int | None = None, total: int | None = None, flag: str | None = None
) -> Caveat:
    """Build the caveat with this `code`, for `count` of `total` slides or predictions."""
    # Drop the "NAME: " prefix of the flag's description, since the message already names the flag.
    explanation = FLAG_DESCRIPTIONS.get(flag or "", "").rpartition(": ")[2]
    explanation = explanation[:1].lower() + explanation[1:]
    message = MESSAGES[code].format(count=count, total=total, flag=flag, explanation=explanation)
    return Caveat(code, message, count, flag)


def find_prediction_caveats(model: ModelInfo | None, table: pl.DataFrame) -> Iterator[Caveat]:
    """Find the caveats that follow from the model and from `table`, the scored predictions."""
    flag_lists = table.get_column("flags", default=pl.Series()).cast(pl.String).drop_nulls()
    flag_counts = Counter(flag for flag_list in flag_lists for flag in flag_list.split(";"))
    if flag_counts[SYNTHETIC_FLAG] or (model and model.synthetic):
        yield make_caveat(SYNTHETIC_FLAG)
    if model and set(table.get_column("split", default=pl.Series())) == {"val"}:
        yield make_caveat("scored-on-validation")
    for flag in FLAG_DESCRIPTIONS:
        if flag_counts[flag] and flag != SYNTHETIC_FLAG:
            yield make_caveat("flagged-predictions", flag_counts[flag], len(table), flag)


def has_unknown_inherited_set(model_directory: Path, model: ModelInfo) -> bool:
    """Return whether the model was built on another model whose training set is unknown.

    The training set is unknown if that other model had no `run/` directory.
    """
    path = model_directory / RUN_DIRECTORY / METRICS_FILE
    if not path.exists():
        return False
    with wrap_read_errors(path):
        stored_caveats = json.loads(path.read_bytes()).get("caveats")
    if stored_caveats is None:  # model formats 1 and 2 do not store caveats
        return bool(model.init) and not path.with_name(INHERITED_FILE).exists()
    return any(caveat["code"] == UNKNOWN_PARENT_TRAINING_SET for caveat in stored_caveats)


def find_evaluation_caveats(sets: Sequence[ScoredSet]) -> list[Caveat]:
    """Find the caveats of each prediction set, over all its scored splits."""
    sources = {scored_set.source.name: scored_set.source for scored_set in sets}
    return [
        replace(caveat, predictions=name)
        for name in sources
        for caveat in _find_set_caveats([split for split in sets if split.source.name == name])
    ]


def _find_set_caveats(splits: Sequence[ScoredSet]) -> Iterator[Caveat]:
    source = splits[0].source
    scored_slides = set[str]().union(*(split.scored_slide_ids for split in splits))
    if source.overlap is None:
        yield make_caveat("unknown-training-set")
    elif not source.overlap.has_current_key:  # training slides can be matched, but not patient ids
        yield make_caveat("unknown-training-patients")
    directory, model = source.model_directory, source.model
    if directory and model and has_unknown_inherited_set(directory, model):
        yield make_caveat(UNKNOWN_PARENT_TRAINING_SET)
    # A run without patient ids may have split a patient across folds, which counts as leakage.
    overlaps = filter(None, map(find_patient_overlap, splits))
    cross_fold_slides = (overlap.shared_slide_ids for overlap in overlaps)
    trained_slides = splits[0].trained_slide_ids.union(*cross_fold_slides)
    if count := len(trained_slides & scored_slides):
        yield make_caveat("training-patients-scored", count, len(scored_slides))
    if not all(record.is_patient_known for record in splits[0].labeled_records):
        is_disjoint = source.is_held_out and was_split_by_patient(source)
        yield make_caveat("unclustered-intervals" if is_disjoint else UNKNOWN_PATIENTS)
    is_scored = [not scored_slides.isdisjoint(bag) for bag in source.bag_slide_ids]
    yield from find_prediction_caveats(source.model, source.table.filter(is_scored))


def log_caveats(caveats: Iterable[Caveat], subject: object = None) -> None:
    """Log each caveat as a warning, prefixed with its prediction set or else with `subject`."""
    for caveat in caveats:
        log.warning("%s: %s", caveat.predictions or subject, caveat.message)
