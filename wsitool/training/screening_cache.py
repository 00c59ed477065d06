"""The files that `--screen-encoder` keeps in the work directory.

`screen-DIGEST/` has the screen's features of each slide. `selected-DIGEST/` has the final encoder's
features, in a file for each slide and selection. A new selection copies the rows that those files
or the inputs have, so a tile is encoded once for all folds and runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from wsitool.artifacts.header import Header, read_header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.records import compute_digest, to_json
from wsitool.artifacts.tensors import Features, write_features
from wsitool.inference.screen_pipeline import build_screen_pipeline
from wsitool.inference.selector import TileSelector
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.runner import update_artifacts
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.source import SourceArtifact
from wsitool.pipeline.staleness import is_output_current
from wsitool.pipeline.step import Step
from wsitool.pipeline.tile_features import get_feature_provenance, load_tile_features
from wsitool.recipes import SelectionRecipe
from wsitool.training.input_cache import TrainingArtifacts, get_slide_directory
from wsitool.utils.files import remove_orphaned_temp_files


def gather_screen_features(
    slides: Sequence[SlideFiles], pipeline: Pipeline, info: ModelInfo, work_dir: Path
) -> TrainingArtifacts:
    """Return each slide's features for the screen of `info`. A slide that fails is omitted."""
    assert info.screen is not None
    cache_key = info.screen.recipe, info.screen.scales, pipeline.cache_key
    directory = work_dir / f"screen-{compute_digest(to_json(cache_key), 8)}"
    pipeline = pipeline.with_recipe(info.recipe)
    screen_pipeline = build_screen_pipeline(info.screen, pipeline)
    step = _ScreenFeaturesStep(pipeline, directory, False, screen_pipeline, info.screen.scales)
    paths = update_artifacts(step, slides).artifacts
    return {slide_id: _open_features(path) for slide_id, path in paths.items()}


def gather_selected_features(
    slides: Sequence[SlideFiles],
    selectors: Mapping[str, Sequence[TileSelector]],
    pipeline: Pipeline,
    info: ModelInfo,
    work_dir: Path,
) -> dict[str, list[SourceArtifact]]:
    """Return, by slide id, the features of the tiles that each of the slide's `selectors` selects.

    `pipeline` has the recipe of `info`. A slide that fails is logged and omitted.
    """
    assert info.recipe.tiling is not None
    # Runs that differ only in their selection or coarse scales share the directory.
    recipe = replace(info.recipe, selection=None, tiling=info.recipe.tiling.restrict_scales([]))
    directory = work_dir / f"selected-{compute_digest(to_json((recipe, pipeline.cache_key)), 8)}"
    step = _SelectedFeaturesStep(pipeline, directory, False, info.scales, selectors)
    failures = update_artifacts(step, slides).failures
    return {
        files.id: list(map(_open_features, step.list_outputs(files)))
        for files in slides
        if files.id not in failures
    }


def _open_features(path: Path) -> SourceArtifact:
    return SourceArtifact.from_path(Kind.FEATURES, path, read_header(path))


@dataclass
class _ScreenFeaturesStep(Step):
    """Writes the screen's features, and the tiles of the other scales with zero features each.

    Selecting from those tiles then needs no tissue mask.
    """

    name, kind = "screen", Kind.FEATURES

    screen_pipeline: Pipeline
    scales: Sequence[float]

    def get_output_path(self, files: SlideFiles) -> Path:
        return self.kind.get_path(get_slide_directory(self.output_directory, files), files.id)

    def should_use_gpu(self, files: SlideFiles) -> bool:
        return True

    def make_header(self, slide: SlideData) -> Header:
        return self.screen_pipeline.make_header(slide, self.kind)

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        pipeline = self.screen_pipeline
        features = load_tile_features(pipeline, slide, slide.get_input_grids(self.scales))
        features = features + [
            Features(grid, np.empty((len(grid.coordinates), 0), np.float32))
            for grid in slide.grids
            if grid.mpp not in self.scales
        ]
        remove_orphaned_temp_files(path.parent)
        header = replace(header, provenance=get_feature_provenance(pipeline, slide))
        write_features(path, header, features)


@dataclass
class _SelectedFeaturesStep(Step):
    """Writes a feature file for each of a slide's `selectors`."""

    name, kind = "embed", Kind.FEATURES

    scales: Sequence[float]
    selectors: Mapping[str, Sequence[TileSelector]]  # by slide id

    def list_outputs(self, files: SlideFiles) -> list[Path]:
        return self._list_paths(get_slide_directory(self.output_directory, files), files.id)

    def get_output_path(self, files: SlideFiles) -> Path:
        return self.list_outputs(files)[0]

    def should_use_gpu(self, files: SlideFiles) -> bool:
        return True

    def open_slide(self, files: SlideFiles, existing: Header | None) -> SlideData:
        """Open the slide with the files of its earlier selections as further inputs."""
        name = self.kind.get_path(Path(), files.id)
        directories = sorted(get_slide_directory(self.output_directory, files).glob("*/"))
        paths = [path for directory in directories if (path := directory / name).is_file()]
        feature_paths = {Kind.FEATURES: [*files.paths[Kind.FEATURES], *paths]}
        return super().open_slide(replace(files, paths=files.paths | feature_paths), existing)

    def make_header(self, slide: SlideData) -> Header:
        return _set_selection(super().make_header(slide), self.selectors[slide.info.id][0].recipe)

    def find_missing_outputs(self, path: Path, existing: Header) -> str | None:
        slide_id = existing.slide.id
        paths = self._list_paths(path.parents[1], slide_id)
        for selector, other_path in zip(self.selectors[slide_id], paths, strict=True):
            if not is_output_current(other_path, _set_selection(existing, selector.recipe)):
                return "another fold's selection is missing"
        return None

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        paths = self._list_paths(path.parents[1], slide.info.id)
        for selector, output_path in zip(self.selectors[slide.info.id], paths, strict=True):
            grids = selector.select_tiles(slide).get_selected_grids(self.scales)
            features = load_tile_features(self.pipeline, slide, grids)
            header = replace(header, provenance=get_feature_provenance(self.pipeline, slide))
            remove_orphaned_temp_files(output_path.parent)
            write_features(output_path, _set_selection(header, selector.recipe), features)

    def _list_paths(self, slide_directory: Path, slide_id: str) -> list[Path]:
        keys = (to_json((selector.recipe, self.scales)) for selector in self.selectors[slide_id])
        return [self.kind.get_path(slide_directory / compute_digest(key), slide_id) for key in keys]


def _set_selection(header: Header, selection: SelectionRecipe) -> Header:
    return replace(header, recipe=replace(header.recipe, selection=selection))
