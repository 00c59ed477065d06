"""Tiles that lie mostly outside the scanned area, where they are filled with background."""

import logging
from collections.abc import Sequence

import numpy as np

from wsitool.slides.identity import SlideInfo
from wsitool.tissue.grid import TileGrid

log = logging.getLogger(__name__)

MAX_PADDED_FRACTION = 0.05  # of a slide's finest tiles; with fewer, the message is a detail


def count_padded_tiles(grid: TileGrid, slide: SlideInfo) -> int:
    """Count the tiles of `grid` that have over half of their area outside `slide.bounds`."""
    end = np.add(slide.bounds[:2], slide.bounds[2:])
    inside_fractions = np.minimum((end - grid.coordinates) / grid.size, 1).prod(axis=1)
    return int((inside_fractions < 0.5).sum())


def warn_about_padding(grids: Sequence[TileGrid], slide: SlideInfo) -> None:
    """Log how many tiles of each of `grids` (finest first) are mostly padding, if any are."""
    counts = [count_padded_tiles(grid, slide) for grid in grids]
    descriptions = [
        f"{count} of {len(grid.coordinates)} at {grid.mpp:g} mpp"
        for count, grid in zip(counts, grids, strict=True)
        if count
    ]
    if descriptions:
        is_frequent = counts[0] > MAX_PADDED_FRACTION * len(grids[0].coordinates)
        log.log(
            logging.WARNING if is_frequent else logging.DEBUG,
            "%s: some tiles are mostly padding beyond the image's edge (%s); choose a --size that "
            "divides the image, or drop the finest of them with --min-tissue 0.5",
            slide.id,
            ", ".join(descriptions),
        )
