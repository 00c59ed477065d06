"""The base class of steps. For each slide, a step writes an artifact, skips it, or fails."""

import errno
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from wsitool.artifacts.failures import Failure, FailureCode
from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.ownership import check_outputs, protect_inputs
from wsitool.artifacts.versions import find_outdated_steps, get_versions
from wsitool.errors import TRACEBACK_LOG_LEVEL, InputError, SetupError, format_error
from wsitool.pipeline import staleness
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.slide_data import SlideData
from wsitool.utils.parallel import DropCacheOnPickle

log = logging.getLogger(__name__)


class StepOutput(NamedTuple):
    paths: list[Path]  # the first is the artifact
    was_up_to_date: bool = False


type SlideResult = StepOutput | Failure


class PreparedSlide(NamedTuple):
    files: SlideFiles
    slide: SlideData
    header: Header  # the header of the output artifact


@dataclass
class Step(DropCacheOnPickle):
    """Writes one kind of artifact to `output_directory`, for one slide at a time."""

    pipeline: Pipeline
    output_directory: Path
    force: bool

    name: ClassVar[str]
    kind: ClassVar[Kind]
    is_expensive: ClassVar[bool] = False  # if true, a change of settings requires --force
    reads_tiles: ClassVar[bool] = True  # if true, `prepare` computes the tile grids in advance

    # Methods that subclasses override.

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        raise NotImplementedError

    def get_output_path(self, files: SlideFiles) -> Path:
        return self.kind.get_path(self.output_directory, files.id)

    def list_outputs(self, files: SlideFiles) -> list[Path]:
        """Return the paths that `write_artifact` writes, whether or not they exist."""
        return [self.get_output_path(files)]

    def list_inputs(self, files: SlideFiles) -> list[Path | None]:
        """Return the files that are read for the slide, which no output may replace."""
        paths = (path for paths in files.paths.values() for path in paths)
        return [*paths, self.pipeline.find_regions_file(files.whole_slide_id)]

    def validate_inputs(self, files: SlideFiles) -> None:
        self.pipeline.validate_inputs(files)

    def should_use_gpu(self, files: SlideFiles) -> bool:
        return False

    def get_pipeline(self, files: SlideFiles) -> Pipeline:
        """Return the pipeline whose recipe decides whether `files` is split into regions."""
        return self.pipeline

    def is_short_task(self, files: SlideFiles) -> bool:
        """Return whether the slide's work takes milliseconds on a CPU, mostly under the GIL."""
        return False

    def open_slide(self, files: SlideFiles, existing: Header | None) -> SlideData:
        return self.pipeline.open_slide(files, existing)

    def make_header(self, slide: SlideData) -> Header:
        return self.pipeline.make_header(slide, self.kind)

    def find_missing_outputs(self, path: Path, existing: Header) -> str | None:
        """Describe the companion files that the up-to-date artifact at `path` lacks, if any."""
        return None

    def finalize_outputs(self, path: Path, header: Header) -> list[Path]:
        """Write any exports of the up-to-date artifact at `path`. Return the paths to print."""
        return [path]

    def redact_failure(self, failure: Failure, files: SlideFiles) -> Failure:
        """Return `failure` without the details that must not be stored in `output_directory`."""
        return failure

    # Methods that the runner and the executors call.

    def prepare(self, files: SlideFiles) -> PreparedSlide | SlideResult:
        """Plan the slide's work, or return its result if it is up to date or fails.

        An executor may call this for the next slides while `write` runs for an earlier one.
        """
        try:
            plan = self._plan_slide(files)
            if isinstance(plan, PreparedSlide):
                self._check_outputs(files)
                if self.reads_tiles and plan.slide.source.kind < Kind.TILES < self.kind:
                    _ = plan.slide.grids
        except Exception as error:
            return self._make_failure(files, error)
        return plan

    def write(self, plan: PreparedSlide | SlideResult) -> SlideResult:
        """Write the outputs that `prepare` planned."""
        if not isinstance(plan, PreparedSlide):
            return plan
        files, slide, header = plan
        try:
            with slide:
                self.write_artifact(slide, header, path := self.get_output_path(files))
            slide.warn_about_problems()
            return StepOutput(self.finalize_outputs(path, header))
        except Exception as error:
            return self._make_failure(files, error)

    def run_preflight(self, files: SlideFiles) -> StepOutput | None:
        """Return the slide's result if its output is up to date, and otherwise None.

        Raise if writing the outputs would overwrite an input or a file that must be preserved.
        """
        with suppress(InputError, OSError):  # `prepare` reports these as the slide's failure
            if any(map(os.path.lexists, self.list_outputs(files))):
                if result := self.get_cached_result(files):
                    return result
                self._check_outputs(files)
        return None

    def get_cached_result(self, files: SlideFiles) -> StepOutput | None:
        """Return the result for `files` if its output is up to date, else None.

        Exceptions are suppressed, because `prepare` raises them again.
        """
        with suppress(Exception):
            if not self.force and self.get_output_path(files).exists():
                plan = self._plan_slide(files, log_reason=False)
                return plan if isinstance(plan, StepOutput) else None
        return None

    def _check_outputs(self, files: SlideFiles) -> None:
        with protect_inputs(filter(None, self.list_inputs(files))):
            check_outputs(self.list_outputs(files))

    def _plan_slide(self, files: SlideFiles, log_reason: bool = True) -> PreparedSlide | StepOutput:
        path = self.get_output_path(files)
        existing = staleness.try_read_header(path)
        plan = self._open_with_header(files, None if self.force else existing)
        reason: str | None = staleness.DAMAGED_REASON
        if existing and not self.force:
            staleness.check_overwrite(path, existing, plan.header, self.is_expensive)
            reason = staleness.get_output_stale_reason(path, existing, plan.header)
            if not (reason := reason or self.find_missing_outputs(path, existing)):
                return StepOutput(self.finalize_outputs(path, existing), was_up_to_date=True)
            # Do not reuse the slide metadata of an outdated header, or of format 1 (no checksum).
            is_outdated = not plan.slide.info.checksum or find_outdated_steps(existing.algorithms)
            if plan.slide.source.kind is Kind.SLIDE and is_outdated:
                plan = self._open_with_header(files, None)
        if log_reason and not self.force and path.exists():
            log.info("%s: making %s again: %s", files.id, path, reason)
        return plan

    def _open_with_header(self, files: SlideFiles, existing: Header | None) -> PreparedSlide:
        slide = self.open_slide(files, existing)
        header = self.make_header(slide)
        versions = get_versions(self.kind, header.recipe, slide.source.header.algorithms)
        return PreparedSlide(files, slide, replace(header, algorithms=versions))

    def _make_failure(self, files: SlideFiles, error: Exception) -> Failure:
        """Convert `error` to a failure record, or raise SetupError if it affects every slide."""
        if isinstance(error, SetupError):
            raise error
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            hint = "free some space, and run the command again"
            raise SetupError(f"{error.strerror}: {self.output_directory}; {hint}") from error
        log.log(TRACEBACK_LOG_LEVEL, "%s:", files.id, exc_info=error)
        cause = format_error(error)
        if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
            cause = "its name is too long for an output file; shorten it"
        if isinstance(error, staleness.OverwriteRefusedError):
            return files.make_failure(cause, FailureCode.OVERWRITE_REFUSED)
        return files.make_failure(cause, FailureCode.ERROR)
