"""The Orientation tag of TIFF and EXIF, which maps stored pixels to displayed pixels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsitool.errors import InputError
from wsitool.slides.identity import SlideInfo
from wsitool.slides.level import BlockSet, Level, Pixels
from wsitool.slides.pyramid import Pyramid

ORIENTATION_TAG, TOP_LEFT = 274, 1
RESET_TAG_HINT = "to use the stored pixels, reset the tag: exiftool -Orientation=1 -n SLIDE"
# The tag values that reverse the stored columns, reverse the stored rows, and then swap the axes.
REVERSES_COLUMNS, REVERSES_ROWS, SWAPS_AXES = (2, 3, 7, 8), (3, 4, 6, 7), (5, 6, 7, 8)


def read_tiff_orientation(page: Any) -> int:
    return parse_orientation(page.tags.valueof(ORIENTATION_TAG))


def parse_orientation(tag_value: Any) -> int:
    """Return the orientation code, 1 to 8. A missing or invalid `tag_value` gives TOP_LEFT."""
    return int(tag_value) if tag_value in range(1, 9) else TOP_LEFT


def check_annotation_frame(path: Path, slide: SlideInfo, orientation: int = TOP_LEFT) -> None:
    """Raise InputError if the annotations at `path` could be in either of the slide's two frames.

    `orientation` is the tag of the annotation file, which only a mask image can have.
    """
    if slide.orientation not in (TOP_LEFT, orientation):
        raise InputError(
            f"the slide has the Orientation tag {slide.orientation}, which some programs apply and "
            f"others ignore, so the coordinates in {path} are ambiguous; {RESET_TAG_HINT}"
        )


def orient_pixels[T: np.generic](pixels: NDArray[T], orientation: int) -> NDArray[T]:
    """Return a view of the stored `pixels` [rows, columns, ...] in display orientation."""
    pixels = pixels[::-1] if orientation in REVERSES_ROWS else pixels
    pixels = pixels[:, ::-1] if orientation in REVERSES_COLUMNS else pixels
    return pixels.swapaxes(0, 1) if orientation in SWAPS_AXES else pixels


def orient_pair[T](pair: tuple[T, T], orientation: int) -> tuple[T, T]:
    """Convert an (x, y) pair of sizes between the stored and the displayed axes."""
    return (pair[1], pair[0]) if orientation in SWAPS_AXES else pair


def orient_pyramid(pyramid: Pyramid, orientation: int) -> Pyramid:
    """Return `pyramid` in display orientation. `pyramid.bounds` must be None."""
    if orientation == TOP_LEFT:
        return pyramid
    return replace(
        pyramid,
        levels=[_OrientedLevel(level, orientation) for level in pyramid.levels],
        mpp=pyramid.mpp and orient_pair(pyramid.mpp, orientation),
        orientation=orientation,
    )


class _OrientedLevel(Level):
    """Maps each displayed region to the stored level, which decodes and caches the blocks."""

    def __init__(self, stored_level: Level, orientation: int) -> None:
        self._stored_level, self._orientation = stored_level, orientation
        self.size = orient_pair(stored_level.size, orientation)
        self.block_size = orient_pair(stored_level.block_size, orientation)
        self.background = stored_level.background

    def clear_cache(self) -> None:
        self._stored_level.clear_cache()

    def read_region(
        self, left: int, top: int, width: int, height: int, damaged_blocks: BlockSet | None = None
    ) -> Pixels:
        level, orientation = self._stored_level, self._orientation
        left, top = orient_pair((left, top), orientation)
        width, height = orient_pair((width, height), orientation)
        if orientation in REVERSES_COLUMNS:
            left = level.size[0] - left - width
        if orientation in REVERSES_ROWS:
            top = level.size[1] - top - height
        pixels = level.read_region(left, top, width, height, damaged_blocks)
        return np.ascontiguousarray(orient_pixels(pixels, orientation))
