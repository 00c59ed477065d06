"""The mapping from a region of a slide to an image, and the boxes around selected tiles."""

from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide

BOX_COLOR = (0, 60, 255)
PREVIEW_SIZE = 1200  # pixels on the longer edge


class Viewport(NamedTuple):
    """The region `box` (level-0 pixels), shown in an image of `size` (width, height)."""

    box: Box
    size: tuple[int, int]

    @classmethod
    def from_tiles(cls, tiles: pl.DataFrame, bounds: Box, max_size: int) -> Self:
        """Return a viewport that covers `tiles` plus a margin, clipped to `bounds`.

        The longer edge of the image has `max_size` pixels.
        """
        coordinates = tiles["x", "y"].to_numpy()
        start, end = coordinates.min(axis=0), coordinates.max(axis=0) + tiles["size"][0]
        margin = 0.04 * (end - start).max()
        start = np.maximum(start - margin, bounds[:2])
        extent = np.minimum(end + margin, np.add(bounds[:2], bounds[2:])) - start
        width, height = np.rint(extent * max_size / extent.max()).clip(1).astype(int).tolist()
        return cls(Box(*start.tolist(), *extent.tolist()), (width, height))

    def to_image_coordinates(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """Convert [n, 2] `points` from level-0 pixels to image pixels."""
        return np.asarray((points - self.box[:2]) * np.divide(self.size, self.box[2:]))

    def to_image_boxes(self, coordinates: NDArray[np.int64], tile_size: int) -> NDArray[np.int64]:
        """Return each tile's box [n, 4] as left, top, right and bottom in image pixels.

        Every box is at least one pixel wide and high.
        """
        starts = np.rint(self.to_image_coordinates(coordinates))
        ends = np.rint(self.to_image_coordinates(coordinates + tile_size))
        return np.hstack([starts, np.maximum(ends, starts + 1)]).astype(np.int64)

    def draw_selected_tiles(
        self, image: Image.Image, tiles: pl.DataFrame, color: tuple[int, ...] = BOX_COLOR
    ) -> Image.Image:
        """Draw a box around each selected tile on `image`, in place, and return `image`."""
        draw, coordinates = ImageDraw.Draw(image), filter_selected_tiles(tiles)["x", "y"].to_numpy()
        for left, top, right, bottom in self.to_image_boxes(coordinates, tiles["size"][0]).tolist():
            width = 1 if right - left < 12 else 2
            draw.rectangle((left, top, right - 1, bottom - 1), outline=color, width=width)
        return image


def filter_selected_tiles(tiles: pl.DataFrame) -> pl.DataFrame:
    """Return the rows whose `selected` is true, or no rows if there is no such column."""
    return tiles.filter("selected" if "selected" in tiles.columns else False)


def draw_selection_preview(slide: Slide, tiles: pl.DataFrame) -> Image.Image:
    """Draw the tissue with a blue box around each selected tile, as in the prostate paper's Fig. 3.

    `tiles` contains all the tiles of one scale, and so determines the region that is shown.
    """
    viewport = Viewport.from_tiles(tiles, slide.info.bounds, PREVIEW_SIZE)
    return viewport.draw_selected_tiles(Image.fromarray(slide.read_overview(*viewport)), tiles)
