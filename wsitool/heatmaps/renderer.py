"""The colors, captions and pixels of one heatmap, which all output formats share."""

import math
from dataclasses import dataclass

import matplotlib
import numpy as np
import shapely
from matplotlib.colors import Colormap, ListedColormap
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from wsitool.artifacts.header import Header
from wsitool.heatmaps.attention_map import AttentionMap
from wsitool.heatmaps.class_legend import LegendEntry
from wsitool.heatmaps.contours import find_mask_contours
from wsitool.heatmaps.damage import read_hatched
from wsitool.heatmaps.ground_truth import NO_ANNOTATION, LesionAnnotation
from wsitool.heatmaps.viewport import Viewport
from wsitool.options.groups import DEFAULT_CMAP
from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide
from wsitool.utils.parallel import locked_cached_property

OPACITY = 0.6
MAX_TILE_IMAGE_SIZE = 384  # pixels
# Ranges from transparent to a light green that cannot be confused with a stain.
BENIGN_COLORMAP = ListedColormap(np.linspace([1, 1, 1, 0], [0, 0.65, 0.3, 0.4], 256))


@dataclass(frozen=True)
class HeatmapRenderer:
    slide: Slide | None  # None for external features without their slide
    header: Header
    attention_map: AttentionMap
    cmap: str
    lesions: LesionAnnotation = NO_ANNOTATION

    @locked_cached_property
    def colormap(self) -> Colormap:
        """The map's colors. A benign slide gets translucent green, to avoid suggesting cancer."""
        if self.attention_map.is_signed:
            return matplotlib.colormaps["coolwarm" if self.cmap == DEFAULT_CMAP else self.cmap]
        return BENIGN_COLORMAP if self.attention_map.is_benign else matplotlib.colormaps[self.cmap]

    @property
    def scale_label(self) -> str:
        tile_size, mpp = self.attention_map.tile_size, self.header.slide.mpp
        return f"tiles of {tile_size * mpp:.0f} µm" if mpp else f"tiles of {tile_size} pixels"

    @property
    def legend(self) -> str:
        return f"{self.attention_map.name}, in {self.scale_label}"

    @property
    def colorbar_labels(self) -> tuple[str, str]:
        if self.attention_map.is_signed:
            return "lowers the prediction", "raises it"
        return "this slide's lowest", "its highest"

    @locked_cached_property
    def legend_entries(self) -> list[LegendEntry]:
        """The legend entries that replace the color bar for a class map. Empty for other maps."""
        return []

    @property
    def map_notes(self) -> list[str]:
        if self.attention_map.is_signed:
            return ["The map shows which tiles raise and lower the model's prediction."]
        if (prediction := self.header.prediction) and self.attention_map.is_benign:
            result = prediction.first_target
            return [
                f"Predicted {result.label} at {result.probabilities[result.label]:.1%}, which does "
                "not rule out a lesion. The map shows where the model looked."
            ]
        return ["The map shows where the model looked, which need not be where disease is."]

    @property
    def notes(self) -> list[str]:
        """Sentences that explain the map and its outlines."""
        notes, selection = self.map_notes, self.header.recipe.selection
        if selection and "selected" in self.attention_map.tiles.columns:
            notes.append(f"Blue or white boxes: tiles selected by {selection.method}.")
        return notes

    def read_image(self, viewport: Viewport) -> Image.Image:
        """Read the slide's pixels in `viewport`. Without a slide, return a white image."""
        if self.slide is None:
            return Image.new("RGB", viewport.size, "white")
        return Image.fromarray(read_hatched(self.slide, viewport)[0])

    @locked_cached_property
    def top_tile_images(self) -> list[Image.Image]:
        size = self.attention_map.tile_size
        image_size = (min(size, MAX_TILE_IMAGE_SIZE),) * 2
        coordinates = self.attention_map.coordinates[self.attention_map.top_indices].tolist()
        viewports = (Viewport(Box(x, y, size, size), image_size) for x, y in coordinates)
        return list(map(self.read_image, viewports)) if self.slide else []

    @locked_cached_property
    def lesion_contours(self) -> NDArray[np.object_]:
        return find_mask_contours(self.lesions.mask, self.header.slide)

    def fit_viewport(self, max_size: int) -> Viewport:
        """Return a viewport of the tiles' bounding box, at most `max_size` pixels on each edge.

        If `max_size` allows it, every tile edge coincides with a pixel edge.
        """
        coordinates, tile_size = self.attention_map.coordinates, self.attention_map.tile_size
        offsets = coordinates - (origin := coordinates.min(axis=0))
        extent = offsets.max(axis=0) + tile_size
        grid_spacing = math.gcd(tile_size, np.gcd.reduce(offsets, axis=None))
        downsample = max(grid_spacing, extent.max() / max_size)
        width, height = np.ceil(extent / downsample).astype(int).tolist()
        return Viewport(Box(*origin.tolist(), *extent.tolist()), (width, height))

    def render_threshold_mask(self, viewport: Viewport) -> NDArray[np.bool_]:
        """Return a mask [height, width] of the pixels at which the map exceeds its threshold."""
        return np.asarray(self.render_layer(viewport)) > 255 * self.attention_map.threshold

    def render_layer(self, viewport: Viewport) -> Image.Image:
        """Render the map as a palette image that is transparent outside the tiles."""
        coordinates, size = self.attention_map.coordinates, self.attention_map.tile_size
        (x, y), (left, top, width, height) = coordinates.T, viewport.box
        is_visible = (x > left - size) & (x < left + width) & (y > top - size) & (y < top + height)
        boxes = viewport.to_image_boxes(coordinates[is_visible], size)
        values = self.attention_map.values[is_visible]
        layer = Image.fromarray(rasterize_tiles(boxes, values, viewport.size))
        layer.putpalette(self._palette, "RGBA")
        return layer

    @locked_cached_property
    def _palette(self) -> bytes:
        return bytes(4) + np.asarray(self.colormap(np.linspace(0, 1, 255), bytes=True)).tobytes()

    def blend_overlay(self, image: Image.Image, viewport: Viewport) -> Image.Image:
        """Return a copy of `image` with the map blended in.

        Unless the slide is benign, tissue under the map is converted to grayscale, so that the
        map's colors are not mistaken for stain.
        """
        layer = self.render_layer(viewport)
        if not layer.getbbox():
            return image.copy()
        overlay = layer.convert("RGB")
        if not self.attention_map.is_benign:
            overlay = Image.blend(image.convert("L").convert("RGB"), overlay, OPACITY)
        return Image.composite(overlay, image, layer.convert("RGBA"))

    def draw_lesion_contours(self, image: Image.Image, viewport: Viewport) -> Image.Image:
        """Draw the contours of `lesions` on `image` in place, and return `image`.

        The lines are black with white edges, so that they are visible on any colormap.
        """
        x, y, width, height = viewport.box
        contours = shapely.clip_by_rect(self.lesion_contours, x, y, x + width, y + height)
        lines = list(map(shapely.get_coordinates, shapely.get_parts(contours)))
        draw = ImageDraw.Draw(image)
        for color, thickness in (("white", 3), ("black", 1)):
            for points in map(viewport.to_image_coordinates, lines):
                draw.line(points.ravel().tolist(), color, thickness, joint="curve")
        return image


def rasterize_tiles(
    boxes: NDArray[np.int64], values: NDArray[np.float64], size: tuple[int, int]
) -> NDArray[np.uint8]:
    """Return palette indices [height, width] for the mean of the `values` that cover each pixel.

    Means from 0 to 1 map to the indices 1 to 255, and pixels outside all boxes get index 0.
    `boxes` is [n, 4] left, top, right and bottom in image pixels, `values` is [n] in [0, 1], and
    `size` is (width, height). The means are computed by cumulative sums on the grid of distinct box
    edges, which has far fewer cells than the image has pixels.
    """
    (x_edges, columns), (y_edges, rows) = (
        np.unique(np.append([0, length], boxes[:, axis::2].clip(0, length)), return_inverse=True)
        for axis, length in enumerate(size)
    )
    columns, rows = columns[2:].reshape(-1, 2), rows[2:].reshape(-1, 2)
    deltas = np.zeros((len(y_edges), len(x_edges), 2))
    weights = np.stack([values, np.ones_like(values)], axis=1)
    for row, column in np.ndindex(2, 2):
        np.add.at(deltas, (rows[:, row], columns[:, column]), weights * (-1) ** (row + column))
    sums, counts = np.moveaxis(deltas.cumsum(0, out=deltas).cumsum(1, out=deltas)[:-1, :-1], 2, 0)
    palette_indices = np.where(counts > 0, 1.5 + 254 * sums / counts.clip(1), 0).astype(np.uint8)
    return palette_indices.repeat(np.diff(x_edges), axis=1).repeat(np.diff(y_edges), axis=0)
