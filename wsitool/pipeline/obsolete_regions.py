"""Delete the outputs of regions that a slide no longer has, which would count its tissue twice."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from wsitool.artifacts.failures import parse_failure_kind, read_failure
from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import Kind, parse_file_name
from wsitool.artifacts.ownership import delete_output
from wsitool.cohort.input_slides import MIXED_LAYOUTS_MESSAGE
from wsitool.errors import InputError
from wsitool.pipeline.inputs import SlideFiles, find_slide_path, get_content_hash
from wsitool.pipeline.slide_ids import index_outputs
from wsitool.pipeline.step import Step
from wsitool.pipeline.steps.tile import list_tile_images
from wsitool.slides.identity import REGION_SEPARATOR

log = logging.getLogger(__name__)


def delete_obsolete_regions(step: Step, slides: Iterable[SlideFiles]) -> Iterator[SlideFiles]:
    """Yield `slides`. Once they have had all of a slide's regions, delete its obsolete outputs."""
    list_outputs = cache(lambda: index_outputs(step.output_directory))
    digests: dict[str, str] = {}  # by slide: of the layout of its first region
    names_by_slide: dict[str, set[str]] = {}
    mixed_slide_ids = set[str]()
    for files in slides:
        slide_id, region = files.whole_slide_id, files.region
        if region and slide_id not in mixed_slide_ids:
            (names := names_by_slide.setdefault(slide_id, set())).add(region.name)
            if digests.setdefault(slide_id, region.layout_digest) != region.layout_digest:
                mixed_slide_ids.add(slide_id)
                log.warning(MIXED_LAYOUTS_MESSAGE.format(slide_id))
            elif len(names) == region.count:
                for output_id, paths in list_outputs().items():
                    prefix, _, name = output_id.rpartition(REGION_SEPARATOR)
                    if output_id == slide_id or (prefix == slide_id and name not in names):
                        for path in paths:
                            _delete_if_obsolete(step, path, files, names)
        yield files


def _delete_if_obsolete(step: Step, path: Path, files: SlideFiles, names: Collection[str]) -> None:
    """Delete `path` if `step` wrote it for an earlier region or failure of the slide of `files`.

    `names` are those of the slide's current regions.
    """
    with suppress(InputError, OSError):
        if parse_failure_kind(path) is step.kind and (failure := read_failure(path)):
            input_names = {path.name for paths in files.paths.values() for path in paths}
            if Path(failure.input).name in input_names:
                delete_output(path)
        elif parse_file_name(path)[1] is step.kind:
            slide = read_header(path).slide
            if not slide.region or slide.region.name in names:
                return
            is_same_file = (
                slide.path.resolve() == (find_slide_path(files.primary_path) or path).resolve()
            )
            if not (
                is_same_file or slide.content_hash.matches(get_content_hash(files.primary_path))
            ):
                return
            if step.is_expensive and not step.force:
                log.warning("%s: the slide no longer has this region; --force deletes it", path)
            else:
                log.info("%s: deleting it, because the slide no longer has this region", path)
                image_paths = list_tile_images(path) if step.kind is Kind.TILES else []
                for obsolete_path in (*image_paths, path):
                    delete_output(obsolete_path)
