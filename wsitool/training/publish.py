"""Move a trained model into its directory, in a way that tolerates crashes and concurrent runs."""

from dataclasses import replace
from pathlib import Path

from wsitool.artifacts.files import write_bytes
from wsitool.artifacts.kinds import ARTIFACT_SUFFIXES, Kind
from wsitool.artifacts.manifest import MANIFEST_NAME
from wsitool.artifacts.model import (
    MODEL_INFO_FILE,
    RUN_DIRECTORY,
    WEIGHTS_FILE_PATTERN,
    write_model_info,
)
from wsitool.artifacts.ownership import check_outputs, delete_output, move_outputs
from wsitool.errors import SetupError
from wsitool.evaluation.held_out import HeldOutReport
from wsitool.inference.model import Model
from wsitool.training.fit_result import FitResults
from wsitool.training.model_card import write_model_card
from wsitool.training.outputs import RUN_FILES
from wsitool.training.plan import TrainingRun
from wsitool.training.report import write_history, write_run_report
from wsitool.training.study import Study
from wsitool.utils.files import lock_directory, remove_orphaned_temp_files, reserve_temp_path


def read_model_json(model_directory: Path) -> bytes | None:
    path = model_directory / MODEL_INFO_FILE
    return path.read_bytes() if path.is_file() else None


def publish_model(
    run: TrainingRun, fit_results: FitResults, study: Study, initial_json: bytes | None
) -> HeldOutReport:
    """Write the model, its `run/` directory and its model card, and return the held-out report.

    `initial_json` is the content of `model.json` when the run began. If another run has replaced
    that file in the meantime, this function raises `SetupError`.
    """
    directory = run.model_directory
    remove_orphaned_temp_files(directory)
    if run.is_up_to_date:
        model = Model.open(directory)
        report = write_run_report(directory / RUN_DIRECTORY, model, run, study)
    else:
        members = [fit_results[member].model for member in run.members]
        model = replace(Model.from_members(members), directory=directory)
        # The temporary directories are siblings of `run/`, so relative paths survive the move.
        with reserve_temp_path(directory) as temp_run, reserve_temp_path(directory) as temp_model:
            write_history(temp_run, {member: fit_results[member].history for member in run.members})
            report = write_run_report(temp_run, model, run, study)
            for name, network in model.info.networks.items():
                write_bytes(temp_model / name, model.load_weights(network))
            write_model_info(temp_model, model.info)
            with lock_directory(directory):
                if read_model_json(directory) not in (initial_json, read_model_json(temp_model)):
                    raise SetupError(
                        f"another run has meanwhile saved a model in {directory}; run this "
                        "command again with another -o, which saves the finished model without "
                        "training it again"
                    )
                _move_model_files(directory, temp_run, temp_model)
    write_model_card(directory, model.info, report.to_json())
    return report


def _move_model_files(directory: Path, temp_run: Path, temp_model: Path) -> None:
    """Move the files of `temp_run` and `temp_model` into `directory`, and delete obsolete files.

    `model.json` is moved last, so that a rerun can detect an interrupted move.
    """
    run_directory = directory / RUN_DIRECTORY
    old_paths = {run_directory / name for name in RUN_FILES}
    old_paths |= set(run_directory.glob(f"*{ARTIFACT_SUFFIXES[Kind.ATTENTION]}"))
    old_paths |= {path for path in directory.iterdir() if WEIGHTS_FILE_PATTERN.fullmatch(path.name)}
    sources = {run_directory / path.name: path for path in temp_run.iterdir()}  # by destination
    sources.pop(run_directory / MANIFEST_NAME, None)
    sources |= {directory / path.name: path for path in temp_model.glob("*.safetensors")}
    check_outputs([*sources, directory / MODEL_INFO_FILE])
    move_outputs(sources)
    for path in old_paths.difference(sources):
        delete_output(path)
    move_outputs({directory / MODEL_INFO_FILE: temp_model / MODEL_INFO_FILE})
