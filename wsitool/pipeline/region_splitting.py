"""`--split-regions`: replace each input slide by its regions, which later code treats as slides."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import Kind
from wsitool.errors import TRACEBACK_LOG_LEVEL, InputError, SetupError, UsageError, format_error
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.region_layout import RegionLayout
from wsitool.pipeline.region_overview import report_regions
from wsitool.utils.parallel import get_slide_concurrency, map_with_prefetch

log = logging.getLogger(__name__)

SlideGroup = list[SlideFiles]  # the inputs of one slide: the whole slide, or its regions, or both


@dataclass(frozen=True)
class RegionSplitter:
    """Splits a slide if the options, the model or its input mask have --split-regions."""

    get_pipeline: Callable[[SlideFiles], Pipeline]
    overview_directory: Path
    is_in_shard: Callable[[str], bool] = lambda _: True  # other slides are not split

    def split_slides(self, slides: Iterable[SlideFiles]) -> Iterable[SlideFiles]:
        """Return `slides` with regions in place of the split slides. A stream remains a stream."""
        if not isinstance(slides, Sequence):
            return self._split_stream(slides)
        groups: dict[str, SlideGroup] = {}
        failed_slides = [files for files in slides if files.earlier_failure]
        for files in slides:
            if not files.earlier_failure:
                groups.setdefault(files.whole_slide_id, []).append(files)
        if not (pending := [group for group in groups.values() if self._should_split(group)]):
            return slides
        pipeline, context = self.get_pipeline(pending[0][0]), copy_context()
        results = map_with_prefetch(
            lambda group: context.copy().run(self._split_group, group),
            pending,
            get_slide_concurrency(pipeline.execution.workers),
        )
        with pipeline.progress.task("split", len(pending), "slides") as advance:
            for group, regions in zip(pending, results, strict=True):
                groups[group[0].whole_slide_id] = regions
                advance(1)
        files_by_id = _index_by_id(chain(*groups.values()))
        return list(({files.id: files for files in failed_slides} | files_by_id).values())

    def _split_stream(self, slides: Iterable[SlideFiles]) -> Iterator[SlideFiles]:
        for files in slides:
            yield from self._split_group([files]) if self._should_split([files]) else [files]

    def _should_split(self, group: SlideGroup) -> bool:
        """Return whether `group` has a whole slide to split, or lacks regions that it can give."""
        files = group[0]
        if files.earlier_failure or files.layout or files.split_error:
            return False
        if not self.is_in_shard(files.whole_slide_id):
            return False
        if all(member.region for member in group):
            if _has_all_regions(group) or min(files.paths) > Kind.MASK:
                return False
        elif len(group) == 1 and max(files.paths) is Kind.MASK and _is_split_mask(files):
            return True
        return self.get_pipeline(files).splits_regions

    def _split_group(self, group: SlideGroup) -> SlideGroup:
        regions = [files for files in group if files.region]
        if _has_all_regions(regions):
            return regions
        files = next((files for files in group if not files.region), group[0])
        slide_id, pipeline = files.whole_slide_id, self.get_pipeline(files)
        if files.external_paths:
            raise UsageError("--split-regions cannot be applied to another tool's features")
        whole_slide = SlideFiles(slide_id, files.drop_artifacts_from(Kind.TILES).paths)
        try:
            layout = self._compute_layout(whole_slide, pipeline)
        except SetupError:
            raise
        except Exception as error:
            log.log(TRACEBACK_LOG_LEVEL, "%s:", slide_id, exc_info=error)
            return [replace(whole_slide, split_error=format_error(error))]
        artifacts = {files.region: files.paths for files in regions}
        return [
            SlideFiles(
                region.format_id(slide_id),
                whole_slide.paths | artifacts.get(region, {}),
                region=region,
                layout=layout,
            )
            for region in layout.regions
        ]

    def _compute_layout(self, files: SlideFiles, pipeline: Pipeline) -> RegionLayout:
        if min(files.paths) > Kind.MASK:
            raise InputError(
                f"{files.primary_path} was made without --split-regions; give the slide or its "
                "mask as the input"
            )
        with pipeline.open_slide(files) as slide:
            report_regions(slide, self.overview_directory)
            for reason in slide.layout.mask_doubts if slide.source.kind is Kind.SLIDE else ():
                log.warning("%s: the tissue mask may be wrong: %s", files.id, reason)
            return slide.layout


def split_cohort_slides(
    slides: Mapping[str, SlideFiles], pipeline: Pipeline, work_directory: Path
) -> dict[str, SlideFiles]:
    """Split all `slides`, by id, for a command that matches them to a table before any step."""
    splitter = RegionSplitter(lambda _: pipeline, work_directory / "regions")
    slides = {files.id: files for files in splitter.split_slides(list(slides.values()))}
    for files in slides.values():
        if files.split_error:
            log.error("%s: %s", files.id, files.split_error)
    return slides


def _has_all_regions(regions: SlideGroup) -> bool:
    return any(files.region and files.region.count == len(regions) for files in regions)


def _is_split_mask(files: SlideFiles) -> bool:
    with suppress(InputError, OSError):  # the step reports an unreadable file
        recipe = read_header(files.primary_path).recipe.mask
        return bool(recipe and recipe.split_regions)
    return False


def _index_by_id(slides: Iterable[SlideFiles]) -> dict[str, SlideFiles]:
    files_by_id: dict[str, SlideFiles] = {}
    for files in slides:
        if (other := files_by_id.setdefault(files.id, files)) is not files:
            raise UsageError(
                f"{other.primary_path} and {files.primary_path} both give the id {files.id!r}, "
                "one of them for a region; rename one"
            )
    return files_by_id


def check_already_split(slides: Iterable[SlideFiles], pipeline: Pipeline) -> None:
    """Raise UsageError if `pipeline` splits slides, and one of `slides` is a whole slide."""
    if pipeline.splits_regions and not all(files.region for files in slides):
        recipe = pipeline.required_recipe.mask
        is_required = recipe and recipe.split_regions
        cause = "the model was trained on regions" if is_required else "split_regions is set"
        raise UsageError(
            f"{cause}, so each region is a separate input; run `wsitool.tile` with "
            "split_regions=True, and give one region's tile table"
        )
