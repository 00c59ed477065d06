"""The files of a model directory, and the check that training may replace them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from wsitool.artifacts import training_set
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import (
    HISTORY_FILE,
    METRICS_FILE,
    MODEL_INFO_FILE,
    RUN_DIRECTORY,
    ModelInfo,
    read_weights,
)
from wsitool.artifacts.ownership import check_outputs, protect_inputs
from wsitool.artifacts.prediction_table import PART_DESCRIPTIONS, PREDICTIONS_FILE, get_part_path
from wsitool.cohort.splits import Cohort
from wsitool.errors import InputError
from wsitool.inference.model import Model
from wsitool.utils.files import check_output_directory

log = logging.getLogger(__name__)

# The files in `run/`, except attention tables. `publish_model` deletes any that it does not write.
RUN_FILES = (
    *(HISTORY_FILE, METRICS_FILE, PREDICTIONS_FILE),
    *(training_set.SPLITS_FILE, training_set.LEFT_OUT_FILE),
    *(training_set.IDENTIFIERS_FILE, training_set.INHERITED_FILE),
    *(get_part_path(Path(), part).name for part in PART_DESCRIPTIONS),
)


def find_damaged_weights(model_directory: Path, info: ModelInfo) -> Path | None:
    """Return the first weights file of `info` that is missing or does not match its hash."""
    for name, network in info.networks.items():
        try:
            read_weights(model_directory / name, network)
        except InputError:
            return model_directory / name
    return None


def has_intact_weights(model_directory: Path, info: ModelInfo) -> bool:
    """Return whether the model's weights match their hashes, and warn if they do not."""
    if path := find_damaged_weights(model_directory, info):
        log.warning("%s is missing or damaged, so the model is trained again", path)
    return path is None


def check_model_outputs(
    model_directory: Path,
    members: Sequence[tuple[ModelInfo, Cohort]],
    existing: ModelInfo | None,
    input_models: Iterable[Model],
) -> None:
    """Raise `OutputConflictError` unless the files of the planned `members` may be written.

    `existing` is the model in `model_directory`; it is retrained only if its weights are damaged.
    """
    run_directory, infos = model_directory / RUN_DIRECTORY, [info for info, _ in members]
    check_output_directory(run_directory)
    paths = [run_directory / name for name in RUN_FILES]
    if existing and not find_damaged_weights(model_directory, existing):
        paths.remove(run_directory / HISTORY_FILE)
    else:
        ensemble = replace(infos[0], members=infos) if len(infos) > 1 else infos[0]
        paths += (model_directory / name for name in (MODEL_INFO_FILE, *ensemble.networks))
        held_out_ids = {
            row.slide for _, cohort in members for row in cohort if row.split != "train"
        }
        paths += (
            Kind.ATTENTION.get_path(run_directory, slide_id) for slide_id in sorted(held_out_ids)
        )
    with protect_inputs(model.directory / MODEL_INFO_FILE for model in input_models):
        check_outputs(paths)
