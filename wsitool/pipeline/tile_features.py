"""Get the features of any tiles of a slide, encoding each tile at most once for each encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.tensors import Features, read_tensor_shapes
from wsitool.errors import InputError
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.source import SourceArtifact
from wsitool.tissue.grid import TileGrid


def compute_tile_keys(grid: TileGrid) -> NDArray[np.int64]:
    """Pack each tile's (x, y) into one integer. Raster order gives ascending keys [n]."""
    return np.asarray(grid.coordinates @ np.array([1, 1 << 32]))


def load_tile_features(
    pipeline: Pipeline, slide: SlideData, grids: Sequence[TileGrid]
) -> list[Features]:
    """Return each grid's features from the encoder of `pipeline`, without the damaged tiles.

    A tile is encoded only if neither an earlier call nor `slide.stored_features` has its features.
    """
    cache = _get_cache(pipeline, slide)
    if not cache.features and not slide.stored_features:  # one progress bar for all the scales
        return cache.encode_tiles(pipeline, slide, grids)
    return [cache.load_grid(pipeline, slide, grid) for grid in grids]


def get_feature_provenance(pipeline: Pipeline, slide: SlideData) -> dict[str, Any]:
    """Return the provenance of the loaded features, without loading an encoder that was unused."""
    provenance = _get_cache(pipeline, slide).provenance
    return pipeline.get_provenance(slide) if provenance is None else provenance


@dataclass
class _FeatureCache:
    """The features of one slide that were read or computed so far, for one encoder and stain."""

    features: list[Features] = field(default_factory=list)  # any tiles, at any scales
    provenance: dict[str, Any] | None = None
    read_keys: set[tuple[str, float]] = field(default_factory=set)  # (path, mpp)
    complete_scales: set[float] = field(default_factory=set)  # a missing tile there is damaged

    def encode_tiles(
        self, pipeline: Pipeline, slide: SlideData, grids: Sequence[TileGrid]
    ) -> list[Features]:
        self.features += (features := pipeline.encode_tiles(slide, grids))
        self.provenance = pipeline.get_provenance(slide)
        return features

    def load_grid(self, pipeline: Pipeline, slide: SlideData, grid: TileGrid) -> Features:
        is_missing = self._find_missing(grid)
        for source in _filter_sources(pipeline, slide, grid.mpp):
            if is_missing.any() and (key := (str(source.path), grid.mpp)) not in self.read_keys:
                self.read_keys.add(key)
                self._read_source(source, slide, grid.mpp)
                is_missing = self._find_missing(grid)
        if is_missing.any() and grid.mpp not in self.complete_scales:
            try:
                self.encode_tiles(pipeline, slide, [grid.select_tiles(is_missing)])
            except InputError:
                if is_missing.all():
                    raise
                # The limit on damaged tiles applies to all of `grid`, not only to the missing part.
                self.encode_tiles(pipeline, slide, [grid])
        grid = grid.select_tiles(~self._find_missing(grid))
        if not len(grid.coordinates):
            raise InputError("all the selected tiles are damaged; copy or scan the slide again")
        parts, keys = self._list_parts(grid.mpp), compute_tile_keys(grid)
        values = np.empty((len(keys), parts[0].values.shape[1]), np.float32)
        for part in parts:
            part_keys = compute_tile_keys(part.grid)
            _, rows, part_rows = np.intersect1d(keys, part_keys, return_indices=True)
            values[rows] = part.values[part_rows]
        return Features(grid, values)

    def _read_source(self, source: SourceArtifact, slide: SlideData, mpp: float) -> None:
        # A file may lack a scale of its recipe, or list that scale's tiles with zero features.
        if read_tensor_shapes(source.path).get(f"features@{mpp:g}", [0])[-1]:
            self.features += source.load_features([mpp])
            self.provenance = source.header.provenance
            if not source.is_selection:
                self.complete_scales.add(mpp)
                slide.damage.update(source.header.damage)

    def _list_parts(self, mpp: float) -> list[Features]:
        return [part for part in self.features if part.grid.mpp == mpp]

    def _find_missing(self, grid: TileGrid) -> NDArray[np.bool_]:
        is_missing, keys = np.ones(len(grid.coordinates), bool), compute_tile_keys(grid)
        for part in self._list_parts(grid.mpp):
            is_missing &= ~np.isin(keys, compute_tile_keys(part.grid))
        return is_missing


def _get_cache(pipeline: Pipeline, slide: SlideData) -> _FeatureCache:
    recipe = pipeline.required_recipe
    key = _FeatureCache, recipe.stain, recipe.encoder
    cache: _FeatureCache = slide.cache.setdefault(key, _FeatureCache())
    return cache


def _filter_sources(pipeline: Pipeline, slide: SlideData, mpp: float) -> Iterator[SourceArtifact]:
    """Yield the `stored_features` whose rows at `mpp` equal those that `pipeline` would compute."""
    tiling = slide.tiling.restrict_scales([mpp])
    expected = replace(pipeline.required_recipe, tiling=tiling, selection=None)
    for source in slide.stored_features:
        if not source.header.recipe.find_incompatibilities(expected):
            yield source
