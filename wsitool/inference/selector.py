"""Select a slide's tiles by a model's attention, optionally per cluster, or by blue ratio."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.tables import MAP_COLUMNS, TileValues
from wsitool.inference.predictors import PredictionInput, Predictor, PredictorOutput
from wsitool.pipeline.slide_data import SlideData
from wsitool.recipes import SelectionRecipe
from wsitool.selection.ranking import compute_blue_ratio, select_top, select_top_by_cluster
from wsitool.selection.smoothing import find_neighbors, interpolate_map
from wsitool.tissue.grid import TileGrid, find_related_tiles
from wsitool.utils.parallel import map_with_prefetch


class TileSelection(NamedTuple):
    maps: list[TileValues]  # every tile at each scale, with attention, `cluster` and `selected`
    screen_output: PredictorOutput | None  # None if tiles are ranked by blue ratio

    def get_selected_grids(self, scales: Sequence[float]) -> list[TileGrid]:
        """Return the selected tiles, or their parents or children, at each of `scales` (mpp)."""
        maps = (values for values in self.maps if values.grid.mpp in scales)
        return [grid.select_tiles(columns["selected"]) for grid, columns in maps]


@dataclass(frozen=True)
class TileSelector:
    recipe: SelectionRecipe
    screen: Predictor | None
    worker_count: int

    def select_grids(self, slide: SlideData, scales: Sequence[float]) -> list[TileGrid] | None:
        """Return the selected tiles at `scales`, or None if the source is already a selection."""
        if slide.source.is_selection:
            return None
        return self.select_tiles(slide).get_selected_grids(scales)

    def select_tiles(self, slide: SlideData) -> TileSelection:
        if self.recipe not in slide.cache:
            slide.cache[self.recipe] = self._compute_selection(slide)
        selection: TileSelection = slide.cache[self.recipe]
        return selection

    def _compute_selection(self, slide: SlideData) -> TileSelection:
        """Rank and select tiles at `recipe.mpp`, or else at the finest scale that the screen reads.

        At the other scales, the parents or children of those tiles are selected.
        """
        recipe, request = self.recipe, PredictionInput(slide, is_screening=True)
        output = self.screen.predict_slide(request) if self.screen else None
        maps = output.maps if output else [self._score_by_blue_ratio(slide)]
        screen_grid = maps[0].grid
        if recipe.mpp and recipe.mpp != screen_grid.mpp:
            (ranked_grid,) = (grid for grid in slide.grids if grid.mpp == recipe.mpp)
            maps = [_interpolate_maps(maps[0], ranked_grid), *maps]
        finest_grid, scores = maps[0].grid, maps[0].columns[MAP_COLUMNS[recipe.map]]
        count, clusters_by_mpp = recipe.resolve_budget(len(scores)), {}
        if output and recipe.method == "cluster" and count < len(scores):
            from wsitool.selection.clustering import cluster_tiles

            clusters = cluster_tiles(output.tile_embeddings, recipe.clusters, recipe.components)
            if finest_grid is not screen_grid:  # a tile is in the cluster of its parent
                centers = _compute_centers(screen_grid, finest_grid)
                clusters = clusters[find_neighbors(*centers, count=1)[:, 0]]
            clusters_by_mpp[finest_grid.mpp] = clusters
            selected_grid = finest_grid.select_tiles(select_top_by_cluster(scores, clusters, count))
        else:
            selected_grid = finest_grid.select_tiles(select_top(scores, count))

        maps_by_mpp = {grid.mpp: TileValues(grid, {}) for grid in slide.grids}
        maps_by_mpp |= {values.grid.mpp: values for values in maps}
        selection = TileSelection([], output)
        for grid, screen_columns in maps_by_mpp.values():
            nan_column = np.full(len(grid.coordinates), np.nan, np.float32)
            columns = {name: screen_columns.get(name, nan_column) for name in MAP_COLUMNS.values()}
            columns["cluster"] = clusters_by_mpp.get(grid.mpp, nan_column)
            columns["selected"] = find_related_tiles(grid, selected_grid, slide.info, slide.tiling)
            selection.maps.append(TileValues(grid, columns))
        return selection

    def _score_by_blue_ratio(self, slide: SlideData) -> TileValues:
        grid = slide.grids[0]
        reader, indices = slide.make_low_resolution_reader(grid), range(len(grid.coordinates))
        results = map_with_prefetch(
            lambda i: compute_blue_ratio(reader(i)), indices, self.worker_count
        )
        ratios = np.array(list(results))
        weights = (ratios / (ratios.sum() or 1)).astype(np.float32)
        grid, weights = slide.drop_damaged_tiles(grid, reader, weights)
        return TileValues(grid, dict.fromkeys(MAP_COLUMNS.values(), weights))


def _interpolate_maps(screen: TileValues, grid: TileGrid) -> TileValues:
    """Return the attention maps of `screen` for the smaller tiles of `grid`."""
    centers = _compute_centers(screen.grid, grid)
    columns = {
        name: interpolate_map(screen.columns[name], *centers, grid.tissue_fractions)
        for name in MAP_COLUMNS.values()
    }
    return TileValues(grid, columns)


def _compute_centers(
    screen_grid: TileGrid, grid: TileGrid
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the tile centers [n, 2] of both grids, in tile widths of `screen_grid`."""
    screen_centers, centers = (item.coordinates + item.size / 2 for item in (screen_grid, grid))
    return screen_centers / screen_grid.size, centers / screen_grid.size
