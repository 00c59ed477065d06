"""Read the tiles of one grid, and track which of them are damaged."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wsitool.errors import DamagedPixelsError, InputError
from wsitool.recipes import Interpolation
from wsitool.slides.identity import Box
from wsitool.slides.level import Pixels
from wsitool.slides.slide import Slide
from wsitool.tissue.grid import TileGrid
from wsitool.tissue.stain import StainTransform

# The limit, as a fraction of a slide's tissue or tiles. A larger damaged area could hide a lesion.
MAX_DAMAGED_FRACTION = 0.05


class TileReadSpec(NamedTuple):
    """The parameters that convert a square region of a slide to a tile."""

    footprint: int  # the region's width, in level-0 pixels
    output_size: int  # the tile's width, in pixels
    level: int
    interpolation: Interpolation
    normalizer: StainTransform | None

    def read_tile(self, slide: Slide, x: int, y: int) -> Pixels:
        """Return the tile whose top left corner is at (`x`, `y`) in level-0 pixels."""
        box, size = Box(x, y, self.footprint, self.footprint), (self.output_size, self.output_size)
        pixels = slide.read_region(box, self.level, size, self.interpolation)
        return self.normalizer(pixels) if self.normalizer else pixels


@dataclass(eq=False)
class TileReader:
    """A callable that returns the tile at an index of `grid`, uint8 [output_size, output_size, 3].

    A damaged tile is returned as black pixels, and `is_intact[index]` is set to False.
    """

    slide: Slide
    grid: TileGrid
    spec: TileReadSpec
    max_damaged_fraction: float = MAX_DAMAGED_FRACTION

    def __post_init__(self) -> None:
        self.is_intact = np.ones(len(self.grid.coordinates), bool)

    def __call__(self, index: int) -> Pixels:
        try:
            return self.spec.read_tile(self.slide, *self.grid.coordinates[index].tolist())
        except DamagedPixelsError as error:
            self.is_intact[index] = False
            check_damaged_fraction((~self.is_intact).mean(), error, self.max_damaged_fraction)
            return np.zeros((self.spec.output_size, self.spec.output_size, 3), np.uint8)


def check_damaged_fraction(
    fraction: float, cause: object, limit: float = MAX_DAMAGED_FRACTION
) -> None:
    """Raise InputError if `fraction` exceeds `limit`, or if nothing is intact."""
    if fraction > limit or fraction == 1:
        problem = f"over {MAX_DAMAGED_FRACTION:.0%} of the tissue cannot be decoded"
        raise InputError(f"{problem}: {cause}; copy or scan it again")
