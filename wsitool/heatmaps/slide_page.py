"""A slide's HTML page, and the resources that its script requests by name.

The viewer renders each resource on request. A static page embeds those that fit its size limit.

| Name                    | Content                                            |
|-------------------------|----------------------------------------------------|
| `tile/LEVEL/COLUMN/ROW` | a Deep Zoom tile (JPEG)                            |
| `outlines`              | tile boxes and mask contours (JSON)                |
| `map/INDEX`             | a map's extent, top tiles, regions and text (JSON) |
| `map/INDEX/layer`       | its colors (PNG)                                   |
| `map/INDEX/mask`        | where it exceeds its threshold (PNG)               |
| `map/INDEX/colorbar`    | its colormap (PNG)                                 |
| `map/INDEX/top/RANK`    | one of its highest tiles (JPEG)                    |
| `map/INDEX/values`      | the attention table's columns (JSON)               |
"""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
import shapely
from numpy.typing import NDArray
from PIL import Image

from wsitool.artifacts.header import METADATA_KEY, Header
from wsitool.artifacts.records import Json
from wsitool.heatmaps.contours import find_mask_contours, merge_tile_regions
from wsitool.heatmaps.damage import DAMAGE_NOTE
from wsitool.heatmaps.deep_zoom import DeepZoomGrid, DeepZoomTile, encode_jpeg
from wsitool.heatmaps.ground_truth import TRUTH_SETTING, LesionAnnotation
from wsitool.heatmaps.prediction_heading import (
    PATIENT_NOTE,
    get_heading,
    is_patient_prediction,
    list_survival_probabilities,
)
from wsitool.heatmaps.renderer import HeatmapRenderer
from wsitool.heatmaps.viewport import Viewport
from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide
from wsitool.utils.parallel import locked_cached_property
from wsitool.utils.templating import render_page

MAX_LAYER_SIZE, MAX_MASK_SIZE = 3000, 1000  # pixels on the longer edge
DAMAGED_TILE_TYPE = "image/jpeg;damaged=true"  # unlike a header, a parameter survives in a data URI


class PageResource(NamedTuple):
    content: bytes
    media_type: str


@dataclass(frozen=True)
class SlidePage:
    header: Header
    slide: Slide | None
    grid: DeepZoomGrid
    renderers: Sequence[HeatmapRenderer]  # one per map; the page initially shows the first
    outlined_tiles: pl.DataFrame | None
    lesions: LesionAnnotation
    tissue_mask: NDArray[np.bool_] | None = None  # spans level 0
    warnings: Sequence[str] = ()

    def render_html(
        self, metadata: Mapping[str, str], data_uris: Json | None, review: Json | None = None
    ) -> bytes:
        """Render the page's HTML.

        `data_uris` maps resource names to embedded data URIs. If it is None, the page fetches its
        resources by HTTP. `review` describes the viewer's review form, if it has one.
        """
        slide, prediction = self.header.slide, self.header.prediction
        maps = [
            {
                "name": item.attention_map.name,
                "scale": item.scale_label,
                "isBenign": item.attention_map.is_benign,
            }
            for item in self.renderers
        ]
        script_metadata = {
            "id": slide.id,
            "mpp": slide.mpp,
            "bounds": slide.bounds,
            "initialBox": self._compute_initial_box(),
            "tileSize": self.grid.tile_size,
            "maxLevel": self.grid.max_level,
            "hasPixels": self.slide is not None,
            "maps": maps,
            "damageNote": DAMAGE_NOTE,
        }
        return render_page(
            "slide.html",
            header=json.loads(metadata[METADATA_KEY]),
            prediction=prediction,
            heading=get_heading(self.header),
            patient_note=PATIENT_NOTE if is_patient_prediction(self.header) else None,
            true_labels=self.header.settings.get(TRUTH_SETTING) or {},
            warnings=[*self.warnings, *(prediction.warnings if prediction else ())],
            metadata=script_metadata,
            data_uris=data_uris,
            review=review,
            lesions=self.lesions,
            list_survival_probabilities=list_survival_probabilities,
        )

    def _compute_initial_box(self) -> Box:
        """Return the extent of the first map or of a region's tiles, or else the slide's bounds."""
        slide = self.header.slide
        tiles = self.outlined_tiles if slide.region else None
        if self.renderers:
            tiles = self.renderers[0].attention_map.tiles
        return slide.bounds if tiles is None else Viewport.from_tiles(tiles, slide.bounds, 1).box

    def render_resource(self, name: str) -> PageResource | None:
        """Return the resource `name`, or None if it does not exist."""
        match [
            int(part) if part.isdecimal() and len(part) < 9 else part for part in name.split("/")
        ]:
            case ["tile", int(level), int(column), int(row)]:
                if self.slide and (tile := DeepZoomTile(level, column, row)) in self.grid:
                    jpeg, is_damaged = self.grid.render_tile(self.slide, tile)
                    return PageResource(jpeg, DAMAGED_TILE_TYPE if is_damaged else "image/jpeg")
            case ["outlines"]:
                return self._outlines
            case ["map", int(index), *subpath] if index < len(self.renderers):
                return _render_map_resource(self.renderers[index], subpath)
        return None

    @locked_cached_property
    def _outlines(self) -> PageResource:
        boxes = [] if self.outlined_tiles is None else self.outlined_tiles["x", "y", "size"].rows()
        contours = {
            name: _list_points(find_mask_contours(mask, self.header.slide))
            for name, mask in {"tissue": self.tissue_mask, "lesion": self.lesions.mask}.items()
        }
        return _encode_json({"boxes": boxes, "contours": contours})


def _render_map_resource(renderer: HeatmapRenderer, path: list[int | str]) -> PageResource | None:
    attention_map = renderer.attention_map
    match path:
        case []:
            return _encode_json(_describe_map(renderer))
        case ["layer"]:
            return _encode_png(renderer.render_layer(renderer.fit_viewport(MAX_LAYER_SIZE)))
        case ["mask"]:
            mask = renderer.render_threshold_mask(renderer.fit_viewport(MAX_MASK_SIZE))
            return _encode_png(Image.fromarray(mask))
        case ["colorbar"]:
            colors = renderer.colormap(np.linspace([0], [1], 256).T, bytes=True)
            return _encode_png(Image.fromarray(colors))
        case ["top", int(rank)] if rank < len(images := renderer.top_tile_images):
            return PageResource(encode_jpeg(np.asarray(images[rank])), "image/jpeg")
        case ["values"]:
            table = attention_map.tiles.drop("mpp", "size", "scale", strict=False)
            rounded_floats = pl.col(pl.Float32, pl.Float64).cast(pl.Float64).round_sig_figs(4)
            return _encode_json(table.with_columns(rounded_floats).to_dict(as_series=False))
    return None


def _describe_map(renderer: HeatmapRenderer) -> Json:
    attention_map = renderer.attention_map
    regions = merge_tile_regions(attention_map, attention_map.is_above_threshold)
    return {
        "box": renderer.fit_viewport(MAX_LAYER_SIZE).box,
        "tileSize": attention_map.tile_size,
        "topTiles": attention_map.coordinates[attention_map.top_indices].tolist(),
        "regions": [
            {
                "rings": _list_points(shapely.get_rings(region.polygon)),
                "tiles": attention_map.coordinates[region.tile_indices].tolist(),
            }
            for region in regions
        ],
        "isBenign": attention_map.is_benign,
        "legend": renderer.legend,
        "classes": [entry._asdict() for entry in renderer.legend_entries],
        "colorbarLabels": renderer.colorbar_labels,
        "notes": renderer.notes,
    }


def _list_points(lines: NDArray[np.object_]) -> list[list[list[int]]]:
    """Return the rounded (x, y) vertices of each shapely line in `lines`."""
    return [shapely.get_coordinates(line).round().astype(int).tolist() for line in lines]


def _encode_json(content: Any) -> PageResource:
    return PageResource(msgspec.json.encode(content), "application/json")


def _encode_png(image: Image.Image) -> PageResource:
    image.save(buffer := io.BytesIO(), "png", compress_level=3)
    return PageResource(buffer.getvalue(), "image/png")
