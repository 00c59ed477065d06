"""A slide as a pyramid of JPEG tiles, in which each level halves the resolution."""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from wsitool.errors import DamagedPixelsError
from wsitool.heatmaps.damage import read_hatched
from wsitool.heatmaps.viewport import Viewport
from wsitool.slides.identity import Box
from wsitool.slides.level import Pixels
from wsitool.slides.slide import SCALE_TOLERANCE, Slide

MAX_DIRECT_READ_PIXELS = 5_000_000


class DeepZoomTile(NamedTuple):
    """A tile's position in a `DeepZoomGrid`. The tile is downsampled by 2**level.

    `column` and `row` count from the top-left corner of the grid's `bounds`.
    """

    level: int
    column: int
    row: int

    @property
    def name(self) -> str:
        return "tile/{}/{}/{}".format(*self)


@dataclass(frozen=True)
class DeepZoomGrid:
    bounds: Box  # level-0 pixels
    tile_size: int  # width and height, in pixels at the tile's level
    jpeg_quality: int

    @property
    def max_level(self) -> int:
        """The level at which one tile covers the slide."""
        return max(0, math.ceil(math.log2(max(self.bounds[2:]) / self.tile_size)))

    def count_tiles(self, level: int) -> tuple[int, int]:
        """Return the number of columns and of rows at `level`."""
        footprint = self.tile_size << level
        return math.ceil(self.bounds.width / footprint), math.ceil(self.bounds.height / footprint)

    def __contains__(self, tile: DeepZoomTile) -> bool:
        if not 0 <= tile.level <= self.max_level:
            return False
        column_count, row_count = self.count_tiles(tile.level)
        return 0 <= tile.column < column_count and 0 <= tile.row < row_count

    def list_tiles(self, level: int) -> list[DeepZoomTile]:
        return [DeepZoomTile(level, *position) for position in np.ndindex(self.count_tiles(level))]

    def find_tiles(self, corners: NDArray[np.int64], size: int, level: int) -> list[DeepZoomTile]:
        """Return the distinct tiles at `level` that intersect the given squares.

        `corners` [n, 2] are the squares' top-left corners and `size` is their width, in level-0
        pixels. The result follows the order of `corners`.
        """
        edges = np.stack([corners, corners + size - 1], axis=1) - self.bounds[:2]
        max_position = np.subtract(self.count_tiles(level), 1)
        ranges = (edges // (self.tile_size << level)).clip(0, max_position).astype(int)
        positions = dict.fromkeys(
            position
            for left, top, right, bottom in ranges.reshape(-1, 4).tolist()
            for position in product(range(left, right + 1), range(top, bottom + 1))
        )
        return [DeepZoomTile(level, *position) for position in positions]

    def render_tile(self, slide: Slide, tile: DeepZoomTile) -> tuple[bytes, bool]:
        """Return `tile` as a JPEG, and whether part of it is hatched as damaged.

        Tiles at the right and bottom edges are cropped to `bounds`.
        """
        downsample, footprint = 1 << tile.level, self.tile_size << tile.level
        left, top = tile.column * footprint, tile.row * footprint
        width = min(self.tile_size, math.ceil((self.bounds.width - left) / downsample))
        height = min(self.tile_size, math.ceil((self.bounds.height - top) / downsample))
        x, y = self.bounds.x + left, self.bounds.y + top
        viewport = Viewport(Box(x, y, width * downsample, height * downsample), (width, height))
        pixels, is_damaged = _read_directly(slide, viewport), False
        if pixels is None:
            pixels, is_damaged = read_hatched(slide, viewport)
        return encode_jpeg(pixels, self.jpeg_quality), is_damaged


def _read_directly(slide: Slide, viewport: Viewport) -> Pixels | None:
    """Read `viewport` in one piece. Return None if it is damaged, or too large for that.

    Its origin and size are rounded to whole pixels of the pyramid level that is read. The shift is
    too small to see. It saves a copy, and resizing by an integer factor is many times faster.
    """
    box, size = viewport
    index = slide.select_level(box.width / size[0])
    level, downsample = slide.pyramid.levels[index], slide.pyramid.downsamples[index]
    if level.half_level and 2 * downsample <= box.width / size[0] * (1 + SCALE_TOLERANCE):
        level, downsample = level.half_level, 2 * downsample
    left, top, width, height = (round(value / downsample) for value in box)
    if 0 < width * height <= MAX_DIRECT_READ_PIXELS:
        with suppress(DamagedPixelsError):
            pixels = level.read_region(left, top, width, height)
            return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
    return None


def encode_jpeg(pixels: Pixels, quality: int = 85) -> bytes:
    return bytes(simplejpeg.encode_jpeg(pixels, quality, "RGB", "420", fastdct=False))
