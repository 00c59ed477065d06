"""Marker pen colors, as thresholds on optical density. Stains and blood can match them too."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.tissue.morphology import BinaryImage, FloatImage

# The minimum area of a round pen mark (a dot), for blue or green, red, and black ink.
MIN_DOT_AREAS_UM2 = 50_000.0, 300_000.0, 100_000.0
MIN_INK_DENSITY = 0.15  # ink whose most absorbed channel is less dense is only in `PenMasks.pale`


class PenMasks(NamedTuple):
    pure: BinaryImage  # dense, unmixed ink; every stroke contains some
    mixed: BinaryImage  # dense ink, including ink that is blended with the tissue beneath it
    pale: BinaryImage  # unmixed ink of any density
    distinctive: BinaryImage  # a color that is rare in stains, so it is ink even if it is textured
    min_dot_um2: float  # a smaller round component may be a blood vessel or pigment


def pack_pen_masks(
    channels: Sequence[FloatImage], min_density: FloatImage, max_density: FloatImage
) -> NDArray[np.uint16]:
    """Compute the four `PenMasks` masks of each of the three pens, packed as 12 bits per pixel.

    `channels` contains the red, green and blue optical densities. `min_density` and `max_density`
    are their per-pixel minimum and maximum.
    """
    red, green, blue = channels
    # Blue and green ink absorb red most. Red ink absorbs green and blue equally, while eosin
    # transmits more blue. Black ink absorbs all channels.
    pale_masks = red > 1.35 * green, blue - red > 0.5 * green, min_density > 0.62 * max_density
    packed = _pack_bits(zip((2, 6, 10), pale_masks, strict=True))

    # Compute the other masks only for dense pixels: they are empty on glass, most of a slide.
    is_dense = max_density > MIN_INK_DENSITY
    red, green, blue = (channel[is_dense] for channel in channels)
    min_density, max_density = min_density[is_dense], max_density[is_dense]
    is_cyan, is_pale_red, is_gray = (mask[is_dense] for mask in pale_masks)
    is_navy = (red > 0.95 * green) & (min_density < 0.8 * max_density)  # blue ink on dark tissue
    pure = is_cyan & (red - green > MIN_INK_DENSITY)
    pure |= is_navy & ((red > 1.5) | (red > 0.6) & (blue < 0.35 * red))
    mixed = pure | is_navy & (red > 0.4)
    blue_or_green_pen = pure, mixed, is_cyan, is_cyan & pure
    blue_excess = blue - red
    mixed = (blue_excess > 0.3 * green) & (green - red > 0.5)
    pure = (blue_excess > 0.7 * green) & (red < 0.2 * green) & (green > 0.8)
    distinctive = mixed & (blue_excess > 0.4 * green) & (red < 0.35 * green)
    red_pen = pure, mixed, is_pale_red, distinctive
    mixed = is_gray & (min_density > 0.6) | (min_density > 1.2)
    pure = (min_density > 0.9) & (min_density > 0.7 * max_density) | (min_density > 1.7)
    black_pen = pure, mixed, is_gray, np.zeros_like(is_gray)
    packed[is_dense] = _pack_bits(enumerate((*blue_or_green_pen, *red_pen, *black_pen)))
    return packed


def _pack_bits(masks: Iterable[tuple[int, BinaryImage]]) -> NDArray[np.uint16]:
    """Combine (bit index, mask) pairs into one array."""
    return reduce(np.bitwise_or, (mask * np.uint16(1 << bit) for bit, mask in masks))


def unpack_pen_masks(packed: NDArray[np.uint16]) -> Iterator[PenMasks]:
    for first_bit, min_dot_um2 in zip((0, 4, 8), MIN_DOT_AREAS_UM2, strict=True):
        pure, mixed, pale, distinctive = (
            packed & (1 << bit) > 0 for bit in range(first_bit, first_bit + 4)
        )
        yield PenMasks(pure, mixed, pale, distinctive, min_dot_um2)
