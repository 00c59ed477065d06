"""Tile grid geometry. Coordinates and footprints are in level-0 pixels."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.errors import InputError
from wsitool.recipes import TilingRecipe
from wsitool.slides.identity import SlideInfo
from wsitool.tissue.morphology import BinaryImage

Coordinates = NDArray[np.int64]

SNAP_TOLERANCE = 0.02  # relative distance within which a downsample factor snaps to an integer
MAX_UPSAMPLING = 1.5
MAX_GRID_POSITIONS = 50_000_000


class TileGrid(NamedTuple):
    """The tiles of one scale, in raster order."""

    mpp: float  # NaN for external features without a resolution
    size: int  # tile width in level-0 pixels; 0 for external features without coordinates
    coordinates: Coordinates  # [n, 2]: x and y of the top left corner
    tissue_fractions: NDArray[np.float32]  # [n]: the fraction of each tile that the mask covers

    @property
    def has_coordinates(self) -> bool:
        return self.size > 0

    def select_tiles(self, selection: NDArray[np.int64 | np.bool_]) -> TileGrid:
        coordinates, fractions = self.coordinates[selection], self.tissue_fractions[selection]
        return self._replace(coordinates=coordinates, tissue_fractions=fractions)


def compute_footprint(tile_size: int, mpp: float, slide_mpp: float) -> int:
    """Return the width in level-0 pixels of a tile of `tile_size` pixels at `mpp`."""
    ratio = mpp / slide_mpp
    if ratio * MAX_UPSAMPLING < 1:
        raise InputError(
            f"the slide has {slide_mpp:.3g} mpp, too coarse for tiles at {mpp:g} mpp; "
            "use a finer scan or a coarser --mpp"
        )
    should_snap = abs(round(ratio) / ratio - 1) <= SNAP_TOLERANCE
    return tile_size * round(ratio) if should_snap else round(tile_size * ratio)


def build_tile_grids(mask: BinaryImage, slide: SlideInfo, recipe: TilingRecipe) -> list[TileGrid]:
    """Build one grid per scale, finest first, each starting at the corner of `slide.bounds`.

    A tile of the finest scale is kept if its tissue fraction is at least `recipe.min_tissue`. A
    coarser tile is kept if it contains a kept fine tile. So every fine tile has a parent, and a
    narrow biopsy has tiles at every scale.
    """
    footprint = compute_footprint(recipe.size, recipe.scales[0], slide.mpp)
    stride = _compute_stride(footprint, recipe)
    x, y, width, height = map(int, slide.bounds)
    counts = [max(0, math.ceil((extent - footprint) / stride)) + 1 for extent in (width, height)]
    if math.prod(counts) > MAX_GRID_POSITIONS:
        raise InputError(
            f"the tile grid would have {math.prod(counts):,} positions, over the limit of "
            f"{MAX_GRID_POSITIONS:,}; use a larger --size or --mpp, or less --overlap"
        )
    grids = []
    for mpp in recipe.scales:
        factor = recipe.get_scale_factor(mpp)
        xs = x + stride * np.arange(0, counts[0], factor)
        ys = y + stride * np.arange(0, counts[1], factor)
        fractions = compute_coverage(mask, xs, ys, footprint * factor, slide)
        if factor == 1:
            is_finest_kept = (fractions >= recipe.min_tissue) & (fractions > 0)
            if not is_finest_kept.any():
                raise InputError(
                    f"no tile at {mpp:g} mpp is {recipe.min_tissue:.0%} tissue (the best is "
                    f"{fractions.max():.0%}); lower --min-tissue or use smaller tiles"
                )
        is_kept = np.zeros(fractions.shape, bool)
        is_kept[tuple(index // factor for index in is_finest_kept.nonzero())] = True
        rows, columns = is_kept.nonzero()
        coordinates = np.stack([xs[columns], ys[rows]], axis=1)
        tissue_fractions = fractions[is_kept].astype(np.float32)
        grids.append(TileGrid(mpp, footprint * factor, coordinates, tissue_fractions))
    return grids


def compute_coverage(
    mask: BinaryImage, xs: Coordinates, ys: Coordinates, footprint: int, slide: SlideInfo
) -> NDArray[np.float64]:
    """Return the fraction [len(ys), len(xs)] of each tile that `mask` covers.

    `mask` spans level 0. The tiles' left edges `xs`, top edges `ys` and width `footprint` are in
    level-0 pixels.
    """
    row_means = _compute_interval_means(mask, ys, footprint, slide.height)
    return _compute_interval_means(row_means.T, xs, footprint, slide.width).T.round(4)


def find_related_tiles(
    grid: TileGrid, other_grid: TileGrid, slide: SlideInfo, recipe: TilingRecipe
) -> NDArray[np.bool_]:
    """Return a mask [n] of the `grid` tiles that equal, contain or lie in an `other_grid` tile."""
    footprint = compute_footprint(recipe.size, recipe.scales[0], slide.mpp)
    step = _compute_stride(footprint, recipe) * recipe.get_scale_factor(
        max(grid.mpp, other_grid.mpp)
    )
    corner = np.array(slide.bounds[:2], np.int64)
    keys = [(tiles.coordinates - corner) // step @ [1, 1 << 32] for tiles in (grid, other_grid)]
    return np.isin(keys[0], keys[1])


def _compute_stride(footprint: int, recipe: TilingRecipe) -> int:
    return max(1, round(footprint * (1 - recipe.overlap)))


def _compute_interval_means(
    values: NDArray[np.bool_ | np.float64], starts: NDArray[np.int64], length: int, extent: int
) -> NDArray[np.float64]:
    """Average the rows of `values` over [start, start + length), for each start in `starts`.

    The rows together span the coordinates [0, extent), and values outside that range count as 0. A
    row that lies partly in an interval is weighted by its overlap.
    """
    row_count = len(values)
    cumulative_sums = values.astype(np.result_type(values, np.int32), order="C")
    for previous, row in pairwise(cumulative_sums):  # `np.cumsum` is slow along the first axis
        row += previous

    def integrate(positions: NDArray[np.int64]) -> NDArray[np.float64]:
        ends = np.clip(positions * row_count / extent, 0, row_count)
        rows = np.minimum(ends.astype(int), row_count - 1)
        return np.asarray(cumulative_sums[rows] - (rows + 1 - ends)[:, None] * values[rows])

    return (integrate(starts + length) - integrate(starts)) * extent / (row_count * length)
