"""Executing a planned run: gather and check its inputs once, then fit each member."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsitool.artifacts.checkpoints import read_checkpoint, write_checkpoint
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.records import compute_digest, to_json
from wsitool.artifacts.training_set import UNUSED_SPLIT, read_failed_slide_ids
from wsitool.cohort.splits import Cohort, MemberId, check_missing_slides
from wsitool.errors import InputError, SetupError, WorkerDiedError, format_truncated_list
from wsitool.options.groups import PatientIds
from wsitool.pipeline.cohort_consistency import warn_about_mixed_features
from wsitool.pipeline.executors.base import ThreadExecutor
from wsitool.pipeline.executors.factory import create_cooperative_executor, create_remote_executor
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.training import concurrency, input_cache
from wsitool.training.compatibility import check_data_leakage, make_model_exists_error
from wsitool.training.fit_result import FitResult, FitResults, group_rows_by_bag
from wsitool.training.outputs import has_intact_weights
from wsitool.training.plan import MemberPlan, TrainingRun
from wsitool.training.sensitivity import describe_positive_shortage
from wsitool.training.state import CHECKPOINT_DIRECTORY
from wsitool.training.study import Study
from wsitool.training.trainer import SlideInputs
from wsitool.version import __version__

log = logging.getLogger(__name__)


class _FitKey(NamedTuple):
    run_name: str
    member: MemberId

    def __str__(self) -> str:
        return ", ".join(filter(None, map(str, self)))


def gather_run_inputs(
    run: TrainingRun,
    computed_inputs: SlideInputs,
    allow_missing: bool,
    patient_ids: PatientIds | None = None,
) -> TrainingRun:
    """Return `run` with its artifacts; with `allow_missing`, slides that fail are dropped.

    `computed_inputs` has the features that were computed for an earlier architecture.
    """
    trainer, (info, cohort) = run.trainer, run.first_member
    inputs = {**run.inputs, **(computed_inputs if trainer.artifact_kind is Kind.FEATURES else {})}
    artifacts = trainer.gather_artifacts(info, [inputs[row.slide] for row in cohort])
    run = replace(run, artifacts=artifacts, inputs=input_cache.add_feature_paths(inputs, artifacts))
    failed_ids = {row.slide for row in cohort}.difference(artifacts)
    run = drop_slides(run, failed_ids, f"have no usable {trainer.artifact_kind}", allow_missing)
    if allow_missing and run.existing_info and info.screen_folds:
        # Selected tiles are read only after the screens are trained, which a rerun does not repeat.
        reason = "failed when the existing model was trained (--force tries them again)"
        run = drop_slides(run, read_failed_slide_ids(run.model_directory), reason, allow_missing)
    artifacts, plans = run.artifacts, run.members.values()
    input_cache.check_duplicate_scans(run.first_member.cohort, artifacts)
    warn_about_mixed_features(artifact.header for artifact in artifacts.values())
    check_cohorts(run)
    for parent in trainer.parent_models:
        check_data_leakage(parent, [plan.cohort for plan in plans], artifacts, patient_ids)
    if not (existing := run.existing_info):
        return run
    hashes = [input_cache.compute_cohort_hash(*plan, artifacts) for plan in plans]
    if [network.cohort_sha256 for network in existing.members or [existing]] != hashes:
        raise make_model_exists_error(run.model_directory, "on other slides, labels or splits")
    if not has_intact_weights(run.model_directory, existing):
        return run
    log.info("%s is up to date", run.model_directory)
    return replace(run, is_up_to_date=True)


def drop_slides(
    run: TrainingRun, slide_ids: Collection[str], reason: str, allow_missing: bool
) -> TrainingRun:
    """Return `run` without `slide_ids`. Raise `SetupError` for any, unless `allow_missing` is true.

    `reason` completes the message "N of M labelled slides ...".
    """
    artifacts = {key: value for key, value in run.artifacts.items() if key not in slide_ids}
    labeled_ids = {row.slide for row in run.first_member.cohort}
    check_missing_slides(labeled_ids, artifacts, reason, allow_missing)
    members = {
        member: MemberPlan(plan.info, [row for row in plan.cohort if row.slide in artifacts])
        for member, plan in run.members.items()
    }
    return replace(run, members=members, artifacts=artifacts)


def check_cohorts(run: TrainingRun) -> None:
    """Raise `InputError` if a member of `run` has too few slides to train and validate on."""
    for plan in run.members.values():
        _check_trainable(plan)
    cohorts = {member: plan.cohort for member, plan in run.members.items()}
    targets = Targets.from_json(run.first_member.info.targets)
    if error_message := describe_positive_shortage(cohorts, targets):
        raise InputError(error_message)


def find_slides_of_untrained_classes(cohort: Cohort, targets: Targets) -> list[str]:
    """Return the ids of the slides in `cohort` that have a class that no training slide has."""
    slide_ids: set[str] = set()
    for target, _, columns in targets.iter_slices():
        if isinstance(target, ClassTarget):
            labels = np.array([row.y_true[columns.start] for row in cohort])
            is_trained = np.isin(labels, labels[[row.split == "train" for row in cohort]])
            slide_ids.update(cohort[i].slide for i in np.flatnonzero(~is_trained & (labels >= 0)))
    return sorted(slide_ids)


def _check_trainable(plan: MemberPlan) -> None:
    info, cohort = plan
    train_rows = [row for row in cohort if row.split == "train"]
    labels = np.array([row.y_true for row in train_rows])
    targets = Targets.from_json(info.targets)
    try:
        targets.fit_label_statistics(labels)  # raises for too few labels
    except InputError as error:
        if slides := format_truncated_list(find_slides_of_untrained_classes(cohort, targets)):
            raise InputError(f"{error}. No training slide has the class of {slides}") from error
        raise
    if all(row.split != "val" for row in cohort):
        raise InputError(
            f"validation split is empty ({len({row.patient for row in train_rows})} training "
            "patients); add patients, raise --val-fraction or mark rows as split=val"
        )
    bags = group_rows_by_bag(cohort, info, {row.split for row in cohort})
    if patients := [rows[0].patient for rows in bags if len({str(row.y_true) for row in rows}) > 1]:
        raise InputError(
            "--per patient needs one outcome per patient, and these patients have several: "
            f"{format_truncated_list(patients)}"
        )


def fit_members(
    runs: Mapping[str, TrainingRun], study: Study, is_in_shard: Callable[[int], bool]
) -> dict[str, FitResults]:
    """Train this shard's networks, locally or on workers, and return them uncalibrated."""
    all_keys = [_FitKey(name, member) for name, run in runs.items() for member in run.members]
    shard_keys = (key for index, key in enumerate(all_keys) if is_in_shard(index))
    keys = [key for key in shard_keys if not runs[key.run_name].is_up_to_date]
    results, failures = {name: FitResults() for name in runs}, []

    def record_result(key: _FitKey, result: FitResult | WorkerDiedError) -> None:
        if isinstance(result, WorkerDiedError):
            failures.append(f"{key}: {result}")
        else:
            results[key.run_name][key.member] = result
        advance(1)

    for name, network_count in Counter(key.run_name for key in keys).items():
        _log_run_start(name, runs[name], network_count)
    remote = create_remote_executor(study.execution, len(keys) > 1, queue_depth=1) if keys else None
    task = _FitTask(runs, concurrency.select_single_threaded_runs(runs), study.execution.workers)
    shared_keys = [key for key in keys if remote or _is_distributable(task, key)]
    shared_names = {key.run_name for key in shared_keys}
    executor = remote or create_cooperative_executor(
        study.execution,
        len(shared_keys),
        lambda: max(concurrency.estimate_data_bytes(runs[name]) for name in shared_names),
        concurrency.import_training_modules,
    )
    local_keys = [key for key in keys if key not in shared_keys]
    directory = study.work_dir / CHECKPOINT_DIRECTORY
    with study.progress.task("training", len(keys), "networks") as advance:
        executor.map(task, shared_keys, record_result, directory)
        ThreadExecutor().map(task, local_keys, record_result, directory)
    if failures:
        raise SetupError("\n".join(failures))
    return results


def _is_distributable(task: _FitTask, key: _FitKey) -> bool:
    """Return whether the network of `key` is untrained and single-threaded."""
    result_path = get_fit_result_path(task.runs[key.run_name], key.member)
    return task.get_thread_limit(key) == 1 and not result_path.exists()


def _log_run_start(name: str, run: TrainingRun, network_count: int) -> None:
    rows = [row for row in run.first_member.cohort if row.split != UNUSED_SPLIT]
    patient_count = len({row.patient for row in rows})
    suffix = f", {network_count} networks in all" if network_count > 1 else ""
    log.info("training %s with %d slides of %d patients%s", name, len(rows), patient_count, suffix)


def get_fit_result_path(run: TrainingRun, member: MemberId) -> Path:
    """Return the path that stores `member`'s `FitResult` until the model directory is written."""
    info, cohort = run.members[member]
    cohort_hash = input_cache.compute_cohort_hash(info, cohort, run.artifacts)
    digest = compute_digest([to_json(info), cohort_hash, __version__], 16)
    return run.trainer.work_dir / CHECKPOINT_DIRECTORY / f"fitted-{digest}.safetensors"


@dataclass(frozen=True)
class _FitTask:
    """The executor's task: train one network, unless its result is already stored."""

    runs: Mapping[str, TrainingRun]
    single_threaded_runs: set[str]
    thread_count: int | None  # for CPU runs not in `single_threaded_runs`; None is torch's default

    def get_thread_limit(self, key: _FitKey) -> int | None:
        if self.runs[key.run_name].trainer.hardware.device.type != "cpu":
            return None
        return 1 if key.run_name in self.single_threaded_runs else self.thread_count

    def prepare(self, key: _FitKey) -> _FitKey:
        return key

    def write(self, key: _FitKey) -> FitResult:
        run = self.runs[key.run_name]
        path = get_fit_result_path(run, key.member)
        if content := read_checkpoint(path):
            return FitResult.from_bytes(content)
        log.debug("%s: training begins", key)
        with concurrency.limit_threads(self.get_thread_limit(key)):
            result = run.trainer.fit_member(*run.members[key.member], run.artifacts, run.inputs)
        write_checkpoint(path, result.to_bytes())
        losses = result.history.filter(part="model")["val_loss"]
        log.debug("%s: %d epochs, lowest validation loss %.3f", key, len(losses), losses.min())
        return result
