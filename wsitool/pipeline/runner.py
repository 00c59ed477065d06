"""Run a step over many slides with an executor, and collect each slide's result."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Self

import polars as pl

from wsitool.artifacts import failures
from wsitool.artifacts.failures import Failure, FailureCode
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.ownership import delete_output
from wsitool.errors import OutputConflictError, WorkerDiedError, WsitoolError, format_truncated_list
from wsitool.pipeline import journal
from wsitool.pipeline.executors.base import ThreadExecutor
from wsitool.pipeline.executors.batching import BatchingExecutor
from wsitool.pipeline.executors.factory import (
    create_batching_executor,
    create_isolated_executor,
    create_remote_executor,
)
from wsitool.pipeline.inputs import SlideFiles, describe_id_collision
from wsitool.pipeline.obsolete_regions import delete_obsolete_regions
from wsitool.pipeline.region_splitting import RegionSplitter
from wsitool.pipeline.step import SlideResult, Step, StepOutput
from wsitool.utils.files import check_output_directory, remove_orphaned_temp_files
from wsitool.utils.notebook import TableReprMixin
from wsitool.utils.parallel import map_with_prefetch
from wsitool.utils.progress import ProgressCallback

log = logging.getLogger(__name__)


@dataclass(repr=False)
class Run(TableReprMixin):
    """Each slide's result, by id. Iteration yields the artifact paths, so a run can be an input."""

    artifacts: dict[str, Path] = field(default_factory=dict)  # new or already up to date
    failures: dict[str, str] = field(default_factory=dict)  # each failure's cause
    skipped: set[str] = field(default_factory=set)  # already up to date

    def __iter__(self) -> Iterator[Path]:
        return iter(self.artifacts.values())

    @property
    def status_summary(self) -> str:
        done_count = len(self.artifacts) - len(self.skipped)
        return f"{done_count} done, {len(self.skipped)} up to date, {len(self.failures)} failed"

    def build_repr_content(self) -> tuple[str, pl.DataFrame]:
        rows = [(slide_id, "failed", cause) for slide_id, cause in self.failures.items()]
        for slide_id, path in self.artifacts.items():
            rows.append((slide_id, "up to date" if slide_id in self.skipped else "done", str(path)))
        table = pl.DataFrame(rows, ["slide_id", "status", "result"], orient="row")
        return self.status_summary, table

    def check_failures(self, allow_failures: bool) -> Self:
        """Return this run, or raise SlidesFailedError if it has failures that are not allowed."""
        if self.failures and not allow_failures:
            raise SlidesFailedError(self)
        return self


class SlidesFailedError(WsitoolError):
    """Raised after all the other slides are done. `run` holds each slide's result."""

    def __init__(self, run: Run) -> None:
        total = len(run.artifacts.keys() | run.failures.keys())
        failed_ids = format_truncated_list(run.failures)
        super().__init__(f"{len(run.failures)} of {total} slides failed: {failed_ids}")
        self.run: Any = run  # the command's subclass of Run, such as one with `.table`

    def __reduce__(self) -> tuple[type[Self], tuple[Run]]:
        return type(self), (self.run,)


def run_step(step: Step, slides: Iterable[SlideFiles], thread_count: int = 1) -> Run:
    """Validate all `slides`, update the artifacts of those in this shard, and print the paths."""

    def iterate_shard() -> Iterator[SlideFiles]:
        slide_ids = set()
        for files in delete_obsolete_regions(step, slides):
            step.validate_inputs(files)
            slide_ids.add(files.whole_slide_id)
            if is_in_shard(files.whole_slide_id):
                yield files
        step.pipeline.validate_slide_ids(slide_ids)

    check_output_directory(step.output_directory)
    is_in_shard = step.pipeline.execution.is_in_shard
    if step.kind not in (Kind.MASK, Kind.QC):  # these describe whole slides
        splitter = RegionSplitter(step.get_pipeline, step.output_directory, is_in_shard)
        slides = splitter.split_slides(slides)
    shard = list(iterate_shard()) if isinstance(slides, Sequence) else iterate_shard()
    run = update_artifacts(step, shard, thread_count, print_paths=True)
    log.info("%s: %s", step.name, run.status_summary)
    return run


def update_artifacts(
    step: Step, slides: Iterable[SlideFiles], thread_count: int = 1, print_paths: bool = False
) -> Run:
    """Compute the missing and stale artifacts of `slides`, which may be a stream.

    Without remote workers, `thread_count` slides are written at a time.
    """
    directory, run = step.output_directory, Run()
    remove_orphaned_temp_files(directory)
    total = len(slides) if isinstance(slides, Sequence) else None
    with step.pipeline.progress.task(step.name, total, "slides") as advance:
        _StepRunner(step, run, total, thread_count, print_paths, advance).process_slides(slides)
    remove_orphaned_temp_files(directory)
    journal.delete_resolved_journals(directory, run.artifacts.keys() | run.failures.keys())
    run.artifacts = dict(sorted(run.artifacts.items()))  # slides finish in any order
    return run


@dataclass
class _StepRunner:
    """Schedules slides, and records each result in `run`, the log and the output directory."""

    step: Step
    run: Run
    slide_count: int | None  # None for a stream from standard input
    thread_count: int
    print_paths: bool
    advance: ProgressCallback
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def process_slides(self, slides: Iterable[SlideFiles]) -> None:
        pending = self._filter_runnable(slides)
        if self.slide_count is not None:
            pending_slides = self._run_preflight(list(pending))
            if batching_executor := self._create_batching_executor(pending_slides):
                directory = self.step.output_directory
                batching_executor.map(self.step, pending_slides, self._record_result, directory)
                return
            pending = iter(pending_slides)
        elif self.step.pipeline.execution.scheduler or self.thread_count == 1:
            pending = self._skip_cached_slides(pending)
        if (first := next(pending, None)) is None:
            return
        step, pending = self.step, chain([first], pending)
        use_all_gpus = step.should_use_gpu(first) and self.slide_count != 1
        if executor := create_remote_executor(step.pipeline.execution, use_all_gpus):
            if self.slide_count:  # largest slides first, so that the workers finish together
                pending = iter(sorted(pending, key=get_input_size, reverse=True))
            executor.map(step, pending, self._record_result, step.output_directory)
        else:
            self._execute_locally(pending)

    def _create_batching_executor(self, slides: Sequence[SlideFiles]) -> BatchingExecutor | None:
        if not all(map(self.step.is_short_task, slides)):
            return None
        return create_batching_executor(self.step.pipeline.execution, len(slides))

    def _filter_runnable(self, slides: Iterable[SlideFiles]) -> Iterator[SlideFiles]:
        """Drop the slides that failed in an earlier step, and repeated ids in a stream."""
        first_arrivals: dict[str, SlideFiles] = {}
        for files in slides:
            first = files if self.slide_count else first_arrivals.setdefault(files.id, files)
            if failure := files.earlier_failure:
                # The record is for later steps to report. It is not counted in `run.failures`.
                log.warning("%s: it failed in an earlier step: %s", files.id, failure.cause)
                self._write_failure(files, failure)
                self.advance(1)
            elif first is files:
                yield files
            elif cause := describe_id_collision(first, files):
                self._record_result(files, files.make_failure(cause, FailureCode.ID_COLLISION))
            else:
                self.advance(1)

    def _run_preflight(self, slides: list[SlideFiles]) -> list[SlideFiles]:
        """Check every slide's outputs before any is computed. Return the slides to compute."""
        pending, context = [], copy_context()  # the context holds the command's protected inputs

        def check_slide(files: SlideFiles) -> StepOutput | None:
            return context.copy().run(self.step.run_preflight, files)

        results: Iterable[StepOutput | None] = map(check_slide, slides)
        if self.thread_count > 1:
            results = map_with_prefetch(check_slide, slides, self.thread_count)
        for files, result in zip(slides, results, strict=True):
            if result is None:
                pending.append(files)
            else:
                self._record_result(files, result)
        return pending

    def _skip_cached_slides(self, slides: Iterator[SlideFiles]) -> Iterator[SlideFiles]:
        """Consume the leading up-to-date slides, so that a rerun starts no workers."""
        for files in slides:
            if (result := self.step.get_cached_result(files)) is None:
                return chain([files], slides)
            self._record_result(files, result)
        return slides

    def _execute_locally(self, slides: Iterable[SlideFiles]) -> None:
        """Process `slides` on threads.

        Slides that may have crashed an earlier run are processed last, in a subprocess.
        """
        step, directory, deferred_slides = self.step, self.step.output_directory, []
        crashed_ids = set[str]().union(*journal.find_unfinished_slides(directory).values())
        for path in directory.glob(f"*.{step.kind}{failures.FAILURE_SUFFIX}"):
            if (failure := failures.read_failure(path)) and failure.code is FailureCode.WORKER_DIED:
                crashed_ids.add(failure.slide_id)

        def defer_crashed_slides() -> Iterator[SlideFiles]:
            for files in slides:
                if files.id in crashed_ids:
                    deferred_slides.append(files)
                else:
                    yield files

        prefetch_count = min(4, max(1, step.pipeline.worker_count // 4))
        has_several_slides = (self.slide_count or 0) > 1
        executor = ThreadExecutor(self.thread_count, prefetch_count if has_several_slides else 0)
        with journal.open_journal(step, directory) as task:
            executor.map(task, defer_crashed_slides(), self._record_result, directory)
        if deferred_slides:
            create_isolated_executor().map(step, deferred_slides, self._record_result, directory)

    def _record_result(self, files: SlideFiles, result: SlideResult | WorkerDiedError) -> None:
        if isinstance(result, WorkerDiedError):
            result = files.make_failure(str(result), FailureCode.WORKER_DIED)
        with self._lock:
            if isinstance(result, Failure):
                self.run.failures[files.id] = result.cause
                log.error("%s: %s", files.id, result.cause)
                self._write_failure(files, result)
            else:
                self._record_output(files.id, result)
        self.advance(1)

    def _record_output(self, slide_id: str, output: StepOutput) -> None:
        step = self.step
        # Keep the failure record if another slide with this id failed.
        if slide_id not in self.run.failures:
            delete_output(failures.get_failure_path(step.output_directory, slide_id, step.kind))
        self.run.artifacts[slide_id] = output.paths[0]
        if output.was_up_to_date:
            self.run.skipped.add(slide_id)
        for path in output.paths if self.print_paths else ():
            step.pipeline.progress.finished(path)

    def _write_failure(self, files: SlideFiles, failure: Failure) -> None:
        with suppress(OSError, OutputConflictError):  # the failure has already been logged
            failure = self.step.redact_failure(failure, files)
            failures.write_failure(self.step.output_directory, self.step.kind, failure)


def get_input_size(files: SlideFiles) -> int:
    """Return the size of the slide's primary input in bytes, or 0 if it is unreadable."""
    with suppress(OSError):
        return files.primary_path.stat().st_size
    return 0
