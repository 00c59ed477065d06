"""Parsers for the annotation files of QuPath, ASAP, ImageScope and NDP.view."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from wsitool.errors import InputError
from wsitool.slides.identity import SlideInfo
from wsitool.slides.orientation import check_annotation_frame
from wsitool.slides.qupath_frame import get_qupath_frame
from wsitool.slides.tiff_metadata import read_ndpi_geometry

XML_SUFFIXES = (".xml", ".ndpa")
SHAPE_FILE_SUFFIXES = (".geojson", ".json", *XML_SUFFIXES)
# ImageScope's region types that have an area. The others are arrows, rulers and counters.
FREEHAND, RECTANGLE, ELLIPSE = "0", "1", "2"
UNIT_CIRCLE = shapely.Point(0, 0).buffer(1, quad_segs=64)
GEOJSON_CLASS_PROPERTIES = ("classification", "class", "label", "name")  # in order of precedence
# Matches the default names that annotation programs generate, which are not class names. The
# CAMELYON16 data set numbers its annotations `_0`, `_1`, `_2`, ...
GENERATED_NAME = re.compile(r"(Annotation |Layer |_)\d+")


class AnnotationShape(NamedTuple):
    class_name: str
    geometry: Any  # a shapely geometry in level-0 pixels
    name: str = ""  # of this shape alone; empty if it has none


def read_shapes(path: Path, slide: SlideInfo) -> list[AnnotationShape]:
    check_annotation_frame(path, slide)
    if path.suffix.lower() not in XML_SUFFIXES:
        return list(_parse_geojson(json.loads(path.read_bytes()), slide))
    root = ElementTree.parse(path).getroot()
    if root.tag == "ASAP_Annotations":
        return list(_parse_asap(root))
    if root.tag == "Annotations" and _is_empty_or_contains(root, "Annotation/Regions"):
        return list(chain.from_iterable(map(_parse_imagescope_layer, root.iter("Annotation"))))
    if root.tag == "annotations" and _is_empty_or_contains(root, "ndpviewstate"):
        return list(_parse_ndp_view(root, slide))
    hint = "export the annotations as GeoJSON"
    raise InputError(f"{path} is XML, but not from ASAP, ImageScope or NDP.view; {hint}")


def _is_empty_or_contains(root: Element, xpath: str) -> bool:
    """Return whether `root` has no children, or has an element at `xpath`.

    The root tag alone does not identify the format, because other programs use the same tags.
    """
    return len(root) == 0 or root.find(xpath) is not None


def _parse_geojson(content: Any, slide: SlideInfo) -> Iterator[AnnotationShape]:
    origin = get_qupath_frame(slide)[:2]
    for feature in content if isinstance(content, list) else content.get("features", [content]):
        if mapping := feature.get("geometry", feature):
            geometry = shapely.transform(shapely.geometry.shape(mapping), lambda xy: xy + origin)
            properties = feature.get("properties") or {}
            name = "" if properties.get("name") is None else str(properties["name"])
            yield AnnotationShape(_get_geojson_class(properties), geometry, name)


def _get_geojson_class(properties: dict[str, Any]) -> str:
    for key in GEOJSON_CLASS_PROPERTIES:
        value = properties.get(key)
        if isinstance(value, dict):
            value = value.get("name", ": ".join(map(str, value.get("names", []))))
        if value not in (None, ""):
            return _drop_generated_name(str(value)) if key == "name" else str(value)
    return ""


def _drop_generated_name(name: str) -> str:
    """Return `name`, or an empty string if the annotation program generated it."""
    return "" if GENERATED_NAME.fullmatch(name) else name


def _parse_asap(root: Element) -> Iterator[AnnotationShape]:
    for annotation in root.iter("Annotation"):
        points = sorted(annotation.iter("Coordinate"), key=lambda xy: float(xy.get("Order", 0)))
        if annotation.get("Type") in ("Polygon", "Spline", "Rectangle") and len(points) >= 3:
            name = annotation.get("PartOfGroup", "")
            if name in ("", "None"):
                name = _drop_generated_name(annotation.get("Name", "")) or name
            polygon = shapely.Polygon(_parse_points(points))
            yield AnnotationShape(name, polygon, annotation.get("Name", ""))


def _parse_imagescope_layer(layer: Element) -> Iterator[AnnotationShape]:
    """Yield the layer's regions, with its negative regions (holes) subtracted.

    A hole is not subtracted from a region that lies entirely inside that hole.
    """
    geometries = {region: _parse_imagescope_region(region) for region in layer.iter("Region")}
    holes = [geometries.pop(region) for region in layer.iterfind(".//Region[@NegativeROA='1']")]
    layer_name = layer.get("Name", "")
    for region, geometry in geometries.items():
        if geometry:
            notes = [note.get("Value") for note in region.iterfind("Attributes/Attribute")]
            names = _drop_generated_name(layer_name), region.get("Text"), *notes, layer_name
            class_name = next(filter(None, names), layer.get("Id", ""))
            cutouts = [hole for hole in holes if hole and not hole.covers(geometry)]
            area = geometry - shapely.union_all(cutouts)
            yield AnnotationShape(class_name, area, region.get("Text", ""))


def _parse_imagescope_region(region: Element) -> Any:
    points = _parse_points(region.findall("Vertices/Vertex"))
    region_type = region.get("Type", FREEHAND)
    if region_type in (FREEHAND, RECTANGLE) and len(points) >= 3:
        return shapely.make_valid(shapely.Polygon(points))
    if region_type in (RECTANGLE, ELLIPSE) and len(points) >= 2:  # bounding box corners
        min_xy, max_xy = np.min(points, axis=0), np.max(points, axis=0)
        if region_type == RECTANGLE:
            return shapely.box(*min_xy, *max_xy)
        return _make_ellipse((min_xy + max_xy) / 2, (max_xy - min_xy) / 2)
    return None


def _parse_ndp_view(root: Element, slide: SlideInfo) -> Iterator[AnnotationShape]:
    """Yield NDP.view's shapes in level-0 pixels.

    The file stores coordinates in nanometers, relative to the center of the glass slide.
    """
    center, mpp = read_ndpi_geometry(slide.path)
    image_center = np.array([slide.width, slide.height]) / 2
    for view in root.iter("ndpviewstate"):
        for shape in view.iter("annotation"):
            points = [_parse_numbers(point, "x", "y") for point in shape.iter("point")]
            if shape.get("type") == "circle":
                radius = _parse_numbers(shape, "radius")
                geometry = _make_ellipse(_parse_numbers(shape, "x", "y"), radius)
            elif len(points) >= 3 and shape.findtext("closed") != "0":
                geometry = shapely.Polygon(points)
            else:
                continue
            geometry = shapely.transform(
                geometry, lambda points_nm: (points_nm - center) / 1000 / mpp + image_center
            )
            title = view.findtext("title", "").strip()
            yield AnnotationShape(title, geometry, title)


def _parse_points(points: list[Element]) -> list[list[float]]:
    return [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points]


def _parse_numbers(element: Element, *tags: str) -> list[float]:
    return [float(element.findtext(tag, "")) for tag in tags]


def _make_ellipse(center: Any, radii: Any) -> Any:
    return shapely.transform(UNIT_CIRCLE, lambda points: points * radii + center)
