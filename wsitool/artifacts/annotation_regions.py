"""The annotations of `--regions` as separate, named regions, for `--split-regions`."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from wsitool.artifacts.annotation_classes import is_exclusion_class
from wsitool.artifacts.annotation_formats import read_shapes
from wsitool.artifacts.annotations import MASK_SUFFIXES, check_regions_unchanged, rasterize_window
from wsitool.artifacts.mask_images import BACKGROUND_CLASS, read_mask_image
from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError
from wsitool.slides.identity import SlideInfo
from wsitool.tissue.fragments import LabelImage, sort_in_reading_order

UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f/\\:*?"<>|;#]+|_{2,}')


def label_annotations(slide: SlideInfo, shape: tuple[int, int]) -> tuple[LabelImage, list[str]]:
    """Return labels of `shape` that span level 0, and the name of each label from 1.

    Only the annotations that `slide.regions` keeps are labeled. Where they overlap, the smaller one
    has priority. In a mask image, each value or color is one annotation.
    """
    path, labels = check_regions_unchanged(slide), np.zeros(shape, np.int32)
    if path.suffix.lower() in MASK_SUFFIXES:
        codes, class_by_code = read_mask_image(path, slide, shape)
        kept_classes = {name for name in class_by_code.values() if _is_kept(name, slide)}
        if not slide.region_classes:
            kept_classes.discard(BACKGROUND_CLASS)
        names = sorted(kept_classes, key=lambda name: (len(name), name))
        for code, name in class_by_code.items():
            if name in kept_classes:
                labels[codes == code] = names.index(name) + 1
        return labels, _to_file_names(names, path)
    areas: dict[str, list[Any]] = {}
    for name, area in _name_shapes(path, slide):
        areas.setdefault(name, []).append(area)
    unions = [shapely.union_all(parts) for parts in areas.values()]
    for index in np.argsort([-union.area for union in unions], kind="stable"):
        window, mask = rasterize_window(unions[index], slide, shape)
        labels[window][mask] = index + 1
    return labels, _to_file_names(list(areas), path)


def _is_kept(class_name: str, slide: SlideInfo) -> bool:
    key = normalize_key(class_name)
    if slide.region_classes:
        return key in slide.region_classes
    return key not in slide.excluded_classes and not is_exclusion_class(class_name)


def _name_shapes(path: Path, slide: SlideInfo) -> Iterator[tuple[str, Any]]:
    """Yield the name and geometry of each kept shape, in reading order.

    A shape without a name takes its class, and a number unless it is the only one of that class.
    """
    shapes = [
        shape._replace(geometry=area)
        for shape in read_shapes(path, slide)
        if _is_kept(shape.class_name, slide) and (area := shapely.make_valid(shape.geometry)).area
    ]
    boxes = np.reshape([shape.geometry.bounds for shape in shapes], (-1, 4))
    boxes[:, 2:] -= boxes[:, :2]
    totals, numbers = Counter(shape.class_name for shape in shapes), Counter[str]()
    explicit_names = {shape.name for shape in shapes}
    for index in sort_in_reading_order(boxes):
        class_name, area, name = shapes[index]
        if not name and totals[class_name] == 1 and class_name not in explicit_names:
            name = class_name
        while not name:
            numbers[class_name] += 1
            candidate = f"{class_name}-{numbers[class_name]}".removeprefix("-")
            name = "" if candidate in explicit_names else candidate
        yield name, area


def _to_file_names(names: list[str], path: Path) -> list[str]:
    """Return `names` without the characters that a file name or a region's id cannot contain."""
    name_by_key: dict[str, str] = {}
    file_names = [UNSAFE_CHARACTERS.sub("-", name).strip(" ._-") or "unnamed" for name in names]
    for name, file_name in zip(names, file_names, strict=True):
        if (other_name := name_by_key.setdefault(file_name.casefold(), name)) != name:
            raise InputError(
                f"{path} has annotations named {other_name!r} and {name!r}, which give the same "
                "file name; rename one"
            )
    return file_names
