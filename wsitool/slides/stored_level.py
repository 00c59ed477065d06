"""Levels as a file stores them, and their conversion to 8-bit RGB with missing blocks resolved."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsitool.errors import DamagedPixelsError, InputError
from wsitool.slides.level import BlockSet, Level, Pixels, Size, flatten_alpha
from wsitool.slides.pyramid import MAX_DECODED_PIXELS

SAMPLE_BLOCK_COUNT, SAMPLE_PIXELS_PER_BLOCK = 50, 10_000
MIN_TISSUE_STD = 8  # gray levels; glass and unscanned areas vary less
MIN_BRIGHTFIELD_INTENSITY = 64  # lower bound for the median of each pixel's darkest channel


class StoredLevel(ABC):
    """A grid of blocks of 8-bit or 16-bit pixels, any of which may be missing."""

    has_alpha = True  # whether a fourth channel is opacity

    def __init__(self, size: Size, block_size: Size) -> None:
        if block_size[0] * block_size[1] > MAX_DECODED_PIXELS:
            raise InputError(
                f"the image is stored in blocks of over {MAX_DECODED_PIXELS:,} pixels; "
                "convert it to a tiled TIFF"
            )
        self.size, self.block_size = size, block_size
        self.grid_shape = -(-size[1] // block_size[1]), -(-size[0] // block_size[0])  # rows first
        self.bit_shift = 0
        self.lost_blocks: BlockSet = set()  # missing blocks, whose area is read from a finer level
        self.next_level: Level | None = None  # the next coarser level; set on level 0 only

    @abstractmethod
    def read_raw_block(self, column: int, row: int) -> NDArray[Any] | None:
        """Decode a block to [rows, columns, channels], cropped to the level; None if not stored."""

    def get_stored_block_mask(self) -> NDArray[np.bool_]:
        """Return a mask [block rows, block columns] of the blocks that the file stores."""
        return np.ones(self.grid_shape, bool)

    def is_complete(self) -> bool:
        return bool(self.get_stored_block_mask().all())

    def build_level(self) -> Level:
        return Level(self.size, self.block_size, self.decode_block)

    def decode_block(self, column: int, row: int) -> Pixels | None:
        if (column, row) in self.lost_blocks:
            raise DamagedPixelsError("a stored tile is missing")
        if (pixels := self.read_raw_block(column, row)) is None:
            if self._was_scanned(column, row):
                raise DamagedPixelsError("a stored tile is missing")
            return None
        return self.convert_to_rgb(pixels)

    def convert_to_rgb(self, pixels: NDArray[Any]) -> Pixels:
        if pixels.dtype != np.uint8:
            pixels = np.minimum(pixels >> self.bit_shift, 255).astype(np.uint8)
        is_rgba = pixels.shape[2] == 4 and self.has_alpha
        return flatten_alpha(pixels) if is_rgba else pixels[..., :3]

    def _was_scanned(self, column: int, row: int) -> bool:
        """Return whether the scanner captured this block, although the file does not store it.

        The evidence is texture in the next coarser level, at the center of the block's area.
        """
        if self.next_level is None:
            return False
        corner = np.multiply((column, row), self.block_size)
        extent = np.minimum(self.block_size, np.subtract(self.size, corner))
        scale = np.divide(self.next_level.size, self.size)
        box = np.ceil([(corner + extent / 4) * scale, extent / 2 * scale]).astype(int)
        left, top, width, height = box.ravel().tolist()
        patch = self.next_level.read_region(left, top, width, height, damaged_blocks=set())
        return bool(patch.std(axis=(0, 1)).max() > MIN_TISSUE_STD)

    def sample_pixels(self) -> NDArray[Any]:
        """Return [n, 3] pixels from blocks across the level, at their stored bit depth."""
        blocks = np.argwhere(self.get_stored_block_mask()).tolist()
        samples = [np.zeros((1, 3), np.uint8)]
        for row, column in blocks[:: len(blocks) // SAMPLE_BLOCK_COUNT + 1]:
            with suppress(DamagedPixelsError):  # reported later, if a tile overlaps the block
                if (pixels := self.read_raw_block(column, row)) is not None:
                    step = int((pixels[..., 0].size / SAMPLE_PIXELS_PER_BLOCK) ** 0.5) + 1
                    samples.append(pixels[::step, ::step, :3].reshape(-1, 3))
        return np.concatenate(samples)


def build_rgb_levels(
    stored_levels: Sequence[StoredLevel], is_rgb8: bool, is_aperio: bool = False
) -> list[Level]:
    """Build an 8-bit RGB level from each of `stored_levels`, which are ordered finest first.

    Unless the file declares 8-bit RGB (`is_rgb8`), a sample of its pixels must be brightfield.
    """
    if not is_rgb8:
        bit_shift = _estimate_bit_shift(stored_levels[-1].sample_pixels())
        for level in stored_levels:
            level.bit_shift = bit_shift
    _mark_lost_blocks(stored_levels, is_aperio)
    levels = [level.build_level() for level in stored_levels]
    stored_levels[0].next_level = next(iter(levels[1:]), None)
    return levels


def _estimate_bit_shift(sample: NDArray[Any]) -> int:
    """Return the right shift that converts the pixels `sample` [n, 3] to 8 bits.

    Files rarely record the camera's bit depth, so it is inferred from the nearly white glass.
    Raise InputError if the pixels are too dark for a brightfield scan.
    """
    bit_shift = max(0, int(np.quantile(sample, 0.999)).bit_length() - 8)  # ignores hot pixels
    scanned_pixels = sample[sample.any(axis=1)] >> bit_shift  # pure black is unscanned
    if not len(scanned_pixels) or np.median(scanned_pixels.min(axis=1)) < MIN_BRIGHTFIELD_INTENSITY:
        raise InputError(
            "the image is not one plane of 8-bit RGB, and its channels are dark, as in "
            "fluorescence; only brightfield scans can be used"
        )
    return bit_shift


def _mark_lost_blocks(levels: Sequence[StoredLevel], is_aperio: bool) -> None:
    """Set `lost_blocks` of each reduced level to its unstored blocks where level 0 has pixels.

    Aperio computes each level from the next finer one. So if `is_aperio` is true, a block that
    covers a lost block of the finer level is also marked as lost.
    """
    if all(level.is_complete() for level in levels[1:]):
        return
    scanned_blocks = np.argwhere(levels[0].get_stored_block_mask())[:, ::-1]
    for finer, level in pairwise(levels):
        is_lost = _find_covering_blocks(scanned_blocks, levels[0], level)
        is_lost &= ~level.get_stored_block_mask()
        if is_aperio and finer.lost_blocks:
            is_lost |= _find_covering_blocks(np.array(list(finer.lost_blocks)), finer, level)
        level.lost_blocks = {(column, row) for row, column in np.argwhere(is_lost).tolist()}


def _find_covering_blocks(
    blocks: NDArray[Any], fine: StoredLevel, coarse: StoredLevel
) -> NDArray[np.bool_]:
    """Return a mask [block rows, block columns] of the blocks of `coarse` that overlap `blocks`.

    `blocks` [n, 2] contains the (column, row) indices of blocks of `fine`.
    """
    extent = np.multiply(fine.block_size, coarse.size) / fine.size
    is_covering = np.zeros_like(coarse.get_stored_block_mask())
    for corner in product((0.05, 0.95), repeat=2):  # inset, because level sizes are rounded
        pixels = np.minimum((blocks + corner) * extent, np.subtract(coarse.size, 1))
        columns, rows = (pixels // coarse.block_size).astype(int).T
        is_covering[rows, columns] = True
    return is_covering
