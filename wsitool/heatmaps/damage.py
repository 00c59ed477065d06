"""Hatching of a slide's undecodable blocks, which would otherwise look like empty glass."""

import numpy as np

from wsitool.heatmaps.viewport import Viewport
from wsitool.slides import orientation
from wsitool.slides.level import Pixels
from wsitool.slides.slide import Slide

DAMAGE_NOTE = "Hatched areas are damaged in the slide file, and may hide tissue."
HATCH_COLORS = np.array([(215, 215, 215), (179, 38, 30)], np.uint8)  # background, stripes
HATCH_PERIOD, STRIPE_WIDTH = 16, 4  # image pixels


def read_hatched(slide: Slide, viewport: Viewport) -> tuple[Pixels, bool]:
    """Return RGB pixels [height, width, 3] of `viewport`, and whether any of them are hatched."""
    pixels, is_damaged = slide.read_overview(*viewport), False
    for corners in _locate_damaged_blocks(slide):
        start, end = viewport.to_image_coordinates(corners).clip(0, viewport.size)
        if (start < end).all():
            (left, top), (right, bottom) = np.floor(start).astype(int), np.ceil(end).astype(int)
            phases = np.add.outer(np.arange(top, bottom), np.arange(left, right)) % HATCH_PERIOD
            pixels[top:bottom, left:right] = HATCH_COLORS[(phases < STRIPE_WIDTH).astype(int)]
            is_damaged = True
    return pixels, is_damaged


def _locate_damaged_blocks(slide: Slide) -> np.ndarray:
    """Return [n, 2, 2] top-left and bottom-right (x, y) of the blocks, in level-0 pixels.

    `slide.damaged_blocks` has indices in the stored image, before its Orientation tag is applied.
    """
    level, tag = slide.pyramid.levels[0], slide.pyramid.orientation
    size, block_size = (orientation.orient_pair(p, tag) for p in (level.size, level.block_size))
    starts = np.reshape(list(slide.damaged_blocks), (-1, 2)) * block_size
    corners = np.stack([starts, np.minimum(starts + block_size, size)], axis=1)
    is_reversed = tag in orientation.REVERSES_COLUMNS, tag in orientation.REVERSES_ROWS
    corners = np.sort(np.where(is_reversed, size - corners, corners), axis=1)
    return corners[..., ::-1] if tag in orientation.SWAPS_AXES else corners
