"""A heatmap as GeoJSON for QuPath.

Each tile becomes a detection object. Each region of high-scoring ("hot") tiles, or each tissue
class of a class map, becomes an annotation object. The fields are those that `QuPathTypeAdapters`
reads in QuPath 0.4 and later.
"""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import shapely

from wsitool.artifacts.header import METADATA_KEY
from wsitool.artifacts.records import Json
from wsitool.heatmaps.attention_map import AttentionMap
from wsitool.heatmaps.class_legend import LegendEntry
from wsitool.heatmaps.contours import merge_tile_regions, trace_class_area
from wsitool.heatmaps.renderer import HeatmapRenderer
from wsitool.heatmaps.tissue_renderer import ClassRenderer
from wsitool.slides.qupath_frame import get_qupath_frame
from wsitool.tissue.class_map import FIRST_CLASS_CODE

REGION_COLOR = [200, 0, 0]


def write_geojson(renderer: HeatmapRenderer, path: Path, metadata: dict[str, str]) -> None:
    """Write one feature per line, in level-0 pixels relative to QuPath's origin."""
    origin = np.rint(get_qupath_frame(renderer.header.slide)[:2]).astype(np.int64)
    annotations = _generate_annotations(renderer.attention_map, origin)
    if isinstance(renderer, ClassRenderer):
        annotations = _generate_class_annotations(renderer, origin)
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    lines = map(encode, chain(annotations, _generate_detections(renderer, origin)))
    with path.open("w", encoding="ascii") as file:
        file.write(f'{{"type": "FeatureCollection",\n"{METADATA_KEY}": {metadata[METADATA_KEY]},\n')
        file.write(f'"features": [\n{next(lines)}')
        file.writelines(f",\n{line}" for line in lines)
        file.write("\n]}\n")


def _generate_detections(renderer: HeatmapRenderer, origin: np.ndarray) -> Iterator[Json]:
    attention_map, size = renderer.attention_map, renderer.attention_map.tile_size
    table = attention_map.tiles.with_columns(heat=attention_map.values)
    table = table.drop("mpp", "x", "y", "size").cast(pl.Float64).fill_nan(None)
    table = table.select(pl.all().round_sig_figs(5))
    if isinstance(renderer, ClassRenderer):
        entries = [
            renderer.legend_entries[i] for i in renderer.attention_map.probabilities.argmax(1)
        ]
        styles: list[Json] = [{"classification": _describe_class(entry)} for entry in entries]
    else:
        colors = np.asarray(renderer.colormap(attention_map.values, bytes=True))[:, :3].tolist()
        styles = [{"color": color} for color in colors]
    coordinates = (attention_map.coordinates - origin).tolist()
    for (x, y), style, row in zip(coordinates, styles, table.iter_rows(named=True), strict=True):
        ring = [[x, y], [x + size, y], [x + size, y + size], [x, y + size], [x, y]]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        values = {name: value for name, value in row.items() if value is not None}
        yield _make_feature(geometry, objectType="detection", **style, measurements=values)


def _generate_annotations(attention_map: AttentionMap, origin: np.ndarray) -> Iterator[Json]:
    prediction = attention_map.prediction
    label = prediction.first_target.label if prediction else "Selected"
    for rank, region in enumerate(merge_tile_regions(attention_map, attention_map.is_hot), 1):
        polygon = shapely.transform(region.polygon, lambda points: points - origin)
        peak_value = round(attention_map.values[region.tile_indices[0]], 5)
        yield _make_feature(
            json.loads(shapely.to_geojson(polygon)),
            objectType="annotation",
            name=f"Hot region {rank}",
            classification={"name": attention_map.class_name or label, "color": REGION_COLOR},
            measurements={"tiles": len(region.tile_indices), "peak heat": peak_value},
        )


def _generate_class_annotations(renderer: ClassRenderer, origin: np.ndarray) -> Iterator[Json]:
    """Yield one annotation for each class that the slide has, with all of that class's regions."""
    areas, class_map = renderer.attention_map.areas, renderer.attention_map.class_map
    for code, entry in enumerate(renderer.legend_entries, FIRST_CLASS_CODE):
        if (area := trace_class_area(class_map, code)).is_empty:
            continue
        area = shapely.transform(area, lambda points: (points - origin).round(2))
        measurements = {
            "area_mm2": areas.areas_mm2[entry.name],
            "area_fraction": areas.fractions[entry.name],
            "tumor_percent": areas.tumor_percentages.get(entry.name),
        }
        yield _make_feature(
            json.loads(shapely.to_geojson(area)),
            objectType="annotation",
            classification=_describe_class(entry),
            measurements={name: value for name, value in measurements.items() if value is not None},
        )


def _describe_class(entry: LegendEntry) -> Json:
    return {"name": entry.name, "color": entry.color}


def _make_feature(geometry: Json, **properties: Any) -> Json:
    return {"type": "Feature", "geometry": geometry, "properties": properties}
