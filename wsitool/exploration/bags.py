"""Reading of a cohort's features, which must share one recipe, a few slides at a time."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.tensors import Features
from wsitool.errors import InputError, check_option, format_error
from wsitool.inference.model import Model
from wsitool.inference.slide_predictor import get_first_unusable_kind
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.source import SourceArtifact
from wsitool.recipes import Recipe, format_value, normalize_scales
from wsitool.slides.level import Pixels
from wsitool.training.input_cache import find_representative_input
from wsitool.utils.parallel import get_slide_concurrency, map_with_prefetch

log = logging.getLogger(__name__)

# Computes the slides' features, and returns their paths by slide ID.
EmbedFunction = Callable[[Sequence[SlideFiles]], Mapping[str, Path]]


class SlideBag(NamedTuple):
    slide_id: str
    scales: list[Features]  # finest first
    has_pixels: bool  # whether the slide file and the tile coordinates are available


class BagReader:
    """Reads features with the recipe of `model`, or else with that of the majority of `slides`."""

    def __init__(
        self, slides: list[SlideFiles], pipeline: Pipeline, model: Model | None, scale: float | None
    ) -> None:
        self.failures: dict[str, str] = {}  # maps a slide ID to the cause of its failure
        slides = sorted(slides, key=lambda files: files.id)
        self._files = {files.id: files for files in slides if files.paths}
        self._sources: dict[str, SourceArtifact] = {}
        self._thread_count = get_slide_concurrency(pipeline.execution.workers)
        for files in slides:
            if failure := files.earlier_failure:
                self._record_failure(files.id, f"it failed in an earlier step: {failure.cause}")
        if model:
            check_option(scale is None, f"--model determines the scale; remove --scale {scale}")
            message = "explore needs a --model that reads features, and this one reads pixels"
            check_option(get_first_unusable_kind(model) > Kind.FEATURES, message)
            message = "explore cannot use a --model that was trained with --screen-encoder"
            check_option(not model.info.recipe.is_screened, message)
            self.pipeline = pipeline.with_model_recipe(model.info.recipe)
            self.scales = model.info.scales
        else:
            source = find_representative_input(list(self._files.values()), pipeline)
            inherited_recipe = source.inherited_recipe if source else Recipe()
            recipe = pipeline.get_output_recipe(Kind.FEATURES, inherited_recipe)
            self.pipeline, self.scales = pipeline.with_recipe(recipe), _select_scale(recipe, scale)

    def __len__(self) -> int:
        return len(self._files)

    def read_or_embed_bags(self, embed: EmbedFunction) -> Iterator[SlideBag]:
        """Yield the bags of slides that have features, then `embed` the rest and yield those."""
        slides_to_embed: list[SlideFiles] = []
        yield from self._read_bags(list(self._files.values()), slides_to_embed)
        paths = embed(slides_to_embed) if slides_to_embed else {}
        for files in slides_to_embed:
            if path := paths.get(files.id):
                self._files[files.id] = replace(files, paths=files.paths | {Kind.FEATURES: [path]})
            else:
                self.failures.setdefault(files.id, "its features could not be computed")
        embedded_slides = [self._files[files.id] for files in slides_to_embed if files.id in paths]
        yield from self._read_bags(embedded_slides, [])

    def list_headers(self) -> list[Header]:
        """Return the headers of the features that have been read."""
        return [source.header for source in self._sources.values()]

    def reread_bags(self, slide_ids: Sequence[str]) -> Iterator[SlideBag]:
        """Yield the bags of slides that `read_or_embed_bags` has yielded before."""
        return map_with_prefetch(self._load_bag, slide_ids, self._thread_count)

    def read_tile_images(self, slide_id: str, indices: Sequence[int], size: int) -> list[Pixels]:
        """Read the tiles at `indices` of the finest scale, resized to `size` pixels."""
        with self.pipeline.open_slide(self._files[slide_id]) as slide:
            grid = slide.source.load_features(self.scales)[0].grid
            return list(map(slide.make_tile_reader(grid, size, size), indices))

    def _read_bags(self, slides: list[SlideFiles], skipped: list[SlideFiles]) -> Iterator[SlideBag]:
        """Yield the bags of `slides`, and append those without usable features to `skipped`."""
        results = map_with_prefetch(self._try_read_bag, slides, self._thread_count)
        with self.pipeline.progress.task("read", len(slides), "slides") as advance:
            for files, result in zip(slides, results, strict=True):
                if isinstance(result, SlideBag):
                    yield result
                elif result is None:
                    skipped.append(files)
                else:
                    self._record_failure(files.id, format_error(result))
                advance(1)

    def _try_read_bag(self, files: SlideFiles) -> SlideBag | Exception | None:
        if Kind.FEATURES not in files.paths:
            return None
        if files.external_paths:  # omit the slide file, since its checksum requires reading it all
            files = replace(files, paths={Kind.FEATURES: files.external_paths})
        try:
            if (source := self.pipeline.open_slide(files).source).kind is not Kind.FEATURES:
                return None
            self._sources[files.id] = source._replace(loaded_features=())
            return self._load_bag(files.id, source)
        except (InputError, OSError) as error:
            return error

    def _load_bag(self, slide_id: str, source: SourceArtifact | None = None) -> SlideBag:
        source = source or self._sources[slide_id]
        scales, header = source.load_features(self.scales), source.header
        input_path = self._files[slide_id].slide_path
        is_available = header.slide.path.exists() if header.has_slide else input_path is not None
        return SlideBag(slide_id, scales, is_available and scales[0].grid.has_coordinates)

    def _record_failure(self, slide_id: str, cause: str) -> None:
        log.error("%s: %s", slide_id, cause)
        self.failures[slide_id] = cause


def _select_scale(recipe: Recipe, requested_mpp: float | None) -> list[float]:
    """Return `[requested_mpp]`, or a list of the finest scale if `requested_mpp` is None.

    Return `[]` for features imported from another program.
    """
    if recipe.imported or recipe.tiling is None:
        message = "--scale does not apply to external features; give the directory of one scale"
        check_option(requested_mpp is None, message)
        return []
    scales = recipe.tiling.scales
    (mpp,) = normalize_scales([scales[0] if requested_mpp is None else requested_mpp])
    check_option(mpp in scales, f"--scale must be one of {format_value(scales)} mpp, got {mpp:g}")
    return [mpp]
