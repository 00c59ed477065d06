"""One pyramid level: a grid of stored blocks, with an LRU cache of the decoded ones."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from wsitool.errors import DamagedPixelsError

Pixels = NDArray[np.uint8]
Color = tuple[int, ...]
Size = tuple[int, int]  # width, height
BlockSet = set[tuple[int, int]]  # (column, row) indices
# (column, row) → RGB pixels that cover the block's part of the level, or None if it is not stored.
BlockDecoder = Callable[[int, int], Pixels | None]

WHITE = (255, 255, 255)
# Pixel rows to cache. Tiles are read in raster order, and adjacent rows of tiles share blocks.
CACHED_ROW_COUNT = 768
MAX_CACHE_BYTES = 256 << 20


class Level:
    """Thread-safe access to the pixels of one level."""

    # For display only: this level at half its size, if the codec decodes that faster.
    half_level: Level | None = None

    def __init__(
        self, size: Size, block_size: Size, decode_block: BlockDecoder, background: Color = WHITE
    ) -> None:
        self.size, self.block_size, self.background = size, block_size, background
        block_count = -(-size[0] // block_size[0]) * (CACHED_ROW_COUNT // block_size[1] + 2)
        max_block_count = MAX_CACHE_BYTES // (3 * block_size[0] * block_size[1])
        self._decode_block = lru_cache(max(1, min(block_count, max_block_count)))(decode_block)

    def clear_cache(self) -> None:
        self._decode_block.cache_clear()

    def read_region(
        self, left: int, top: int, width: int, height: int, damaged_blocks: BlockSet | None = None
    ) -> Pixels:
        """Read RGB pixels [height, width, 3] at (`left`, `top`) in this level's coordinates.

        Areas that the file does not store are filled with `self.background`. A damaged block raises
        DamagedPixelsError if `damaged_blocks` is None. Otherwise the block's (column, row) is added
        to `damaged_blocks`, and its area is filled with `self.background`.
        """
        pixels = np.empty((height, width, 3), np.uint8)
        if min(left, top) < 0 or left + width > self.size[0] or top + height > self.size[1]:
            pixels[:] = self.background
        rows = _split_span(top, height, self.block_size[1], self.size[1])
        columns = _split_span(left, width, self.block_size[0], self.size[0])
        for (row, source_y, target_y), (column, source_x, target_x) in product(rows, columns):
            try:
                block = self._decode_block(column, row)
            except DamagedPixelsError:
                if damaged_blocks is None:
                    raise
                damaged_blocks.add((column, row))
                block = None
            values = self.background if block is None else block[source_y, source_x]
            pixels[target_y, target_x] = values
        return pixels


def _split_span(
    start: int, length: int, block_length: int, extent: int
) -> Iterator[tuple[int, slice, slice]]:
    """Yield (block index, slice of the block, slice of the span) for a span along one axis."""
    position, end = max(start, 0), min(start + length, extent)
    while position < end:
        index, offset = divmod(position, block_length)
        count, span_offset = min(block_length - offset, end - position), position - start
        yield index, slice(offset, offset + count), slice(span_offset, span_offset + count)
        position += count


def flatten_alpha(rgba: Pixels) -> Pixels:
    """Composite RGBA [height, width, 4] onto white."""
    if rgba[..., 3].min() == 255:
        return np.ascontiguousarray(rgba[..., :3])
    opacity = rgba[..., 3:] / np.float32(255)
    return np.asarray(rgba[..., :3] * opacity + 255 * (1 - opacity) + 0.5, np.uint8)
