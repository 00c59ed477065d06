"""A raster of tissue classes, interpolated from the class probabilities of tiles."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.slides.identity import Box, SlideInfo
from wsitool.tissue.grid import TileGrid

GLASS_CODE, UNCLASSIFIED_CODE, FIRST_CLASS_CODE = 0, 1, 2
MAX_CLASS_COUNT = 20  # the number of colors that a legend can distinguish
CELLS_PER_TILE, MIN_CELLS_PER_TILE = 16, 2  # per tile edge; reduced to stay within MAX_CELL_COUNT
MAX_CELL_COUNT = 4_000_000
SMOOTHING_SIGMA = 0.2  # in tile widths; a one-tile region keeps over 80% of its area after the blur


class ClassMap(NamedTuple):
    """Square cells that cover `box`. The code of class i is `FIRST_CLASS_CODE + i`."""

    codes: NDArray[np.uint8]  # [rows, columns]
    box: Box  # level-0 pixels

    @property
    def cell_size(self) -> float:
        """The width of a cell in level-0 pixels."""
        return float(self.box.width / self.codes.shape[1])

    def sample_raster[T: np.generic](self, raster: NDArray[T], slide: SlideInfo) -> NDArray[T]:
        """Return the values of `raster`, which spans level 0, at the centers of the cells."""
        return resample_raster(
            raster, Box(0, 0, slide.width, slide.height), self.box, self.codes.shape
        )


def resample_raster[T: np.generic](
    raster: NDArray[T], source: Box, destination: Box, shape: tuple[int, ...]
) -> NDArray[T]:
    """Resample `raster`, which covers `source`, to `shape` over `destination` by nearest neighbor.

    The result is 0 outside `source`.
    """
    indices, is_inside = [], []
    for axis, (count, source_count) in zip(
        (1, 0), zip(shape, raster.shape, strict=True), strict=True
    ):
        centers = destination[axis] + (np.arange(count) + 0.5) * destination[axis + 2] / count
        positions = np.floor((centers - source[axis]) * source_count / source[axis + 2])
        is_inside.append((positions >= 0) & (positions < source_count))
        indices.append(positions.clip(0, source_count - 1).astype(np.intp))
    return np.asarray(raster[np.ix_(*indices)] * np.outer(*is_inside))


def build_class_map(
    grid: TileGrid, probabilities: NDArray[Any], mask: NDArray[np.bool_] | None, slide: SlideInfo
) -> tuple[ClassMap, NDArray[np.float32]]:
    """Return a map of each cell's most probable class, and the cells' tissue fractions.

    `probabilities` is [tiles, classes]. The probabilities of overlapping tiles are averaged, and
    tissue up to one tile width from a tile is classified by the nearest tiles.

    `mask` is the tissue mask, and spans level 0. If `mask` is None, the tissue is the union of the
    tiles, and the tissue fractions [rows, columns] are estimated from `grid.tissue_fractions`.
    """
    import cv2

    origin = grid.coordinates.min(0) - grid.size
    extent = grid.coordinates.max(0) + 2 * grid.size - origin
    cells_per_tile = int(grid.size / math.sqrt(math.prod(extent.tolist()) / MAX_CELL_COUNT))
    cells_per_tile = min(CELLS_PER_TILE, max(MIN_CELLS_PER_TILE, cells_per_tile))
    cell_size = grid.size / cells_per_tile
    column_count, row_count = np.ceil(extent / cell_size).astype(int).tolist()
    left, top = origin.tolist()
    box = Box(left, top, column_count * cell_size, row_count * cell_size)
    corners = np.rint((grid.coordinates - origin) / cell_size).astype(int).tolist()

    def sum_over_tiles(values: NDArray[Any]) -> NDArray[np.float32]:
        sums = np.zeros((row_count, column_count), np.float32)
        for (left, top), value in zip(corners, values.tolist(), strict=True):
            sums[top : top + cells_per_tile, left : left + cells_per_tile] += value
        return sums

    tile_counts = sum_over_tiles(np.ones(len(corners)))
    divisors, kernel_size = tile_counts.clip(1), (2 * cells_per_tile + 1,) * 2
    codes = np.full(tile_counts.shape, UNCLASSIFIED_CODE, np.uint8)
    best_scores = np.zeros_like(tile_counts)
    for code, class_probabilities in enumerate(probabilities.T, FIRST_CLASS_CODE):
        means = sum_over_tiles(class_probabilities) / divisors
        scores = cv2.GaussianBlur(means, kernel_size, SMOOTHING_SIGMA * cells_per_tile)
        codes[scores > best_scores] = code
        np.maximum(best_scores, scores, out=best_scores)
    if mask is None:
        tissue = sum_over_tiles(np.nan_to_num(grid.tissue_fractions, nan=1)) / divisors
    else:
        tissue = ClassMap(codes, box).sample_raster(mask, slide).astype(np.float32)
    codes[tissue == 0] = GLASS_CODE
    return ClassMap(codes, box), tissue
