"""The viewer's input slides. Requests address them by index, so no other file can be opened."""

import logging
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

import polars as pl

from wsitool.artifacts.class_maps import align_class_map, read_class_map
from wsitool.artifacts.failures import Failure
from wsitool.artifacts.header import Header, read_header
from wsitool.artifacts.kinds import Kind, is_external, parse_file_name
from wsitool.artifacts.lesions import LesionReader
from wsitool.artifacts.prediction import Prediction
from wsitool.artifacts.privacy import strip_patient_data
from wsitool.artifacts.tables import read_attention
from wsitool.artifacts.tensors import read_mask
from wsitool.cohort.resolutions import MppOverrides
from wsitool.errors import InputError, format_error
from wsitool.heatmaps.colormaps import resolve_colormap_name
from wsitool.heatmaps.deep_zoom import DeepZoomGrid
from wsitool.heatmaps.ground_truth import (
    TRUTH_SETTING,
    GroundTruthReader,
    LesionAnnotation,
    load_lesions,
)
from wsitool.heatmaps.slide_list import SlideListEntry
from wsitool.heatmaps.slide_page import SlidePage
from wsitool.heatmaps.tissue_map import list_maps
from wsitool.heatmaps.tissue_renderer import create_renderer
from wsitool.heatmaps.viewport import filter_selected_tiles
from wsitool.options import commands
from wsitool.pipeline.external import align_to_slide
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.staleness import CurrentModelIndex, check_copies_agree, get_input_stale_reason
from wsitool.recipes import Recipe
from wsitool.slides.identity import SlideInfo
from wsitool.slides.slide import Slide
from wsitool.utils.parallel import locked_cached_property

log = logging.getLogger(__name__)

TILE_SIZE, JPEG_QUALITY = 512, 85
MAX_OPEN_SLIDES = 2  # for two tabs; a large slide caches 400 MB of decoded pixels

Artifacts = dict[Kind, tuple[Path, Header]]  # ordered from the last pipeline step to the first


class SlideCatalog:
    def __init__(self, inputs: Sequence[SlideFiles], options: commands.View) -> None:
        self.slides = sorted(map(_apply_failure_records, inputs), key=lambda files: files.id)
        self._mpp_overrides = MppOverrides(options.slide_mpp)
        self._mpp_overrides.check_any_match([files.whole_slide_id for files in inputs])
        self._lesion_reader = LesionReader(options.annotations) if options.annotations else None
        if self._lesion_reader:
            for files in inputs:
                self._lesion_reader.files.register_slide(files.whole_slide_id)
        self._choice, self._cmap = options.choice, resolve_colormap_name(options.cmap)
        self._model_index, self._label_reader = CurrentModelIndex(), GroundTruthReader()
        self._pages: dict[int, SlidePage] = {}  # by slide index, least recently used first
        self._lock = threading.Lock()

    @locked_cached_property
    def listing(self) -> tuple[list[SlideListEntry], list[Failure]]:
        """An entry for every slide, and at most one failure for each."""
        entries, failures = [], []
        for index, files in enumerate(self.slides):
            header, slide_failures = None, list(files.failure_records.values())
            try:
                header = _get_last_header(self._read_artifacts(files))
            except (InputError, OSError) as error:
                log.error("%s: %s", files.id, format_error(error))
                slide_failures.append(Failure(files.id, "", format_error(error)))
            entries.append(SlideListEntry(files.id, f"{index}/", header))
            failures += slide_failures[:1]
        return entries, failures

    def try_read_header(self, index: int) -> Header | None:
        """Return the header of the slide's last artifact, or None if it has no readable one."""
        with suppress(InputError, OSError):
            return _get_last_header(self._read_artifacts(self.slides[index]))
        return None

    def find_any_prediction(self) -> Prediction | None:
        headers = (entry.header for entry in self.listing[0])
        return next((header.prediction for header in headers if header and header.prediction), None)

    def read_patient_id(self, index: int) -> str:
        """Return the patient id that the slide's predictions table records, or ""."""
        files = self.slides[index]
        paths = files.paths.get(Kind.ATTENTION)
        return self._label_reader.read_patient_id(paths[0], files.id) if paths else ""

    def describe_failures(self, index: int) -> list[str]:
        """Return a sentence, without directory names, for each of the slide's failure records."""
        sentences = []
        for kind, failure in self.slides[index].failure_records.items():
            output_name = "prediction" if kind is Kind.ATTENTION else f"{kind} file"
            cause = failure.strip_directories([]).cause
            sentences.append(f"Its {output_name} could not be made: {cause}")
        return sentences

    def open_page(self, index: int) -> SlidePage:
        with self._lock:  # concurrent requests for a page's resources must load the page only once
            page = self._pages.pop(index) if index in self._pages else self._load_page(index)
            self._pages[index] = page
            if len(self._pages) > MAX_OPEN_SLIDES:
                del self._pages[next(iter(self._pages))]
            return page

    def close_page(self, index: int) -> None:
        with self._lock:
            self._pages.pop(index, None)

    def close(self) -> None:
        self._pages.clear()

    def _load_page(self, index: int) -> SlidePage:
        """Load a page. Its slide file is closed once neither the cache nor a request uses it."""
        artifacts = self._read_artifacts(files := self.slides[index])
        with ExitStack() as stack:
            slide, info, warnings = self._open_slide(files, artifacts, stack)
            page = self._build_page(
                artifacts, slide, info, self.describe_failures(index) + warnings
            )
            weakref.finalize(page, stack.pop_all().close).atexit = False
        return page

    def _build_page(
        self, artifacts: Artifacts, slide: Slide | None, info: SlideInfo | None, warnings: list[str]
    ) -> SlidePage:
        header = _get_last_header(artifacts) or (Header(info, Recipe()) if info else None)
        if header is None:
            raise InputError("no input has the slide's pixels; add the slide to the inputs")
        kinds = [kind for kind in (Kind.ATTENTION, Kind.TILES) if kind in artifacts]
        tables = [read_attention(artifacts[kind][0]) for kind in kinds]
        if info and tables and tables[0]["size"].has_nulls():
            kinds, tables = [], []
            warnings.append("There is no map, because its features have no tile coordinates.")
        class_map = read_class_map(artifacts[kinds[0]][0]) if kinds else None
        if tables:
            class_map = align_class_map(class_map, header.slide, info or header.slide)
            header, tables[0] = align_to_slide(info, header, tables[0])
        elif info:
            header = replace(header, slide=info)
        has_map = bool(tables) and "attention" in tables[0].columns
        maps = list_maps(tables[0], header, self._choice, class_map) if has_map else []
        try:
            lesions = load_lesions(self._lesion_reader, header)
        except (InputError, OSError) as error:
            log.error("%s: %s", header.slide.id, format_error(error))
            lesions = LesionAnnotation(None, "The annotations could not be read.")
            warnings.append(f"Its annotations are not shown: {format_error(error)}")
        renderers = [create_renderer(slide, header, item, self._cmap, lesions) for item in maps]
        outlined_tiles: pl.DataFrame | None
        if Kind.TILES in kinds:
            outlined_tiles = tables[-1].filter(pl.col("size") == pl.col("size").min())
        else:
            outlined_tiles = filter_selected_tiles(tables[0]) if tables else None
        tissue_mask = read_mask(artifacts[Kind.MASK][0]) if Kind.MASK in artifacts else None
        grid = DeepZoomGrid(header.slide.bounds, TILE_SIZE, JPEG_QUALITY)
        return SlidePage(
            header, slide, grid, renderers, outlined_tiles, lesions, tissue_mask, warnings
        )

    def _read_artifacts(self, files: SlideFiles) -> Artifacts:
        """Read one header of each kind. Raise InputError if two artifacts of a kind differ."""
        artifacts: Artifacts = {}
        for kind in sorted(files.paths.keys() - {Kind.SLIDE}, reverse=True):
            for path in filterfalse(is_external, files.paths[kind]):
                header = read_header(path)
                header = replace(header, slide=replace(header.slide, id=files.id))
                first_path, first_header = artifacts.setdefault(kind, (path, header))
                check_copies_agree({first_path: first_header, path: header})
        if Kind.ATTENTION in artifacts:
            path, header = artifacts[Kind.ATTENTION]
            header = strip_patient_data(header)  # a page can be saved and shared
            self._model_index.resolve_model_id(path, header)  # raises if the model was replaced
            settings = header.settings | {
                TRUTH_SETTING: self._label_reader.read_labels(path, header)
            }
            artifacts[Kind.ATTENTION] = path, replace(header, settings=settings)
        return artifacts

    def _open_slide(
        self, files: SlideFiles, artifacts: Artifacts, stack: ExitStack
    ) -> tuple[Slide | None, SlideInfo | None, list[str]]:
        """Return the slide and its metadata (None if the file is missing), and page warnings.

        `stack` closes the slide. Raise InputError if an artifact is stale for the slide file.
        """
        headers = {path: header for path, header in artifacts.values() if header.has_slide}
        source = next((header.slide for header in headers.values()), None)
        path = files.slide_path or (source.path if source and source.path.exists() else None)
        if path is None:
            return None, None, ["The slide file was not found; add it to the inputs to see it."]
        mpp = self._mpp_overrides.get_mpp(files.whole_slide_id)
        for artifact_path, header in headers.items():
            # Without a checksum only the fingerprint is compared, which reads a few blocks.
            expected = replace(header.slide, path=path, mpp=mpp or header.slide.mpp, checksum=None)
            if reason := get_input_stale_reason(header, expected, is_slide_input=False):
                raise InputError(f"{artifact_path} is stale for {path} ({reason})")
        slide, warnings = stack.enter_context(Slide(path, source.mpp if source else mpp)), []
        try:
            info = slide.info
        except InputError as error:  # assume an invalid mpp; any other error recurs with mpp=1
            with Slide(path, mpp=1) as unscaled_slide:
                info = replace(unscaled_slide.info, mpp=0)
            warnings.append(f"The scale is in pixels, because {error}.")
        return slide, replace(info, id=files.id, region=files.region), warnings


def _apply_failure_records(files: SlideFiles) -> SlideFiles:
    """Drop an attention table that precedes a failed prediction.

    If the slide then has no inputs, use the input of the failed step, so that it can be viewed.
    """
    paths = dict(files.paths)
    if Kind.ATTENTION in files.failure_records:
        paths.pop(Kind.ATTENTION, None)
    for path in (Path(failure.input) for failure in files.failure_records.values()):
        if not paths and path.exists():  # an OME-Zarr slide is a directory
            paths = {parse_file_name(path)[1]: [path]}
    return replace(files, paths=paths)


def _get_last_header(artifacts: Artifacts) -> Header | None:
    return next((header for _, header in artifacts.values()), None)
