"""Annotations as a raster of tissue classes, for training and scoring a tile classifier."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.annotation_classes import is_exclusion_class, parse_class_keys
from wsitool.artifacts.annotations import AnnotationFiles, read_annotations
from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError, check_option
from wsitool.slides.identity import SlideInfo

OTHER_CLASS = "other"  # the tissue outside every annotation
UNNAMED_CLASS = "annotated"  # for shapes that have no class
MIN_DOWNSAMPLE, MAX_RASTER_PIXELS = 4, 10_000_000
MAX_CLASSES_PER_FILE = 64


class ClassAnnotations:
    """The annotation files at `location`, with their classes renamed by `--tile-class`."""

    def __init__(self, location: Path | str, flag: str, renames: Sequence[str]) -> None:
        self.files, self.new_names = AnnotationFiles(location, flag), dict[str, str]()
        for text in renames:
            old_name, _, new_name = map(str.strip, text.rpartition("="))
            check_option(
                bool(old_name and new_name),
                f"--tile-class takes OLD=NEW, such as 3=Gleason3, not {text!r}",
            )
            for key in parse_class_keys(old_name):
                is_unique = self.new_names.setdefault(key, new_name) == new_name
                check_option(is_unique, f"--tile-class renames {key!r} twice; keep one")

    def read_classes(self, path: Path, slide: SlideInfo) -> set[str]:
        """Return the file's classes, before renaming."""
        return read_annotations(path, slide, _choose_shape(slide), lambda _: False)[1]

    def rename_class(self, name: str) -> str | None:
        """Return the tissue class for the annotation class `name`, or None for an exclusion."""
        if new_name := self.new_names.get(normalize_key(name)):
            return new_name
        return None if is_exclusion_class(name) else name.strip() or UNNAMED_CLASS

    def read_raster(self, path: Path, slide: SlideInfo) -> tuple[NDArray[np.uint8], list[str]]:
        """Return a raster [rows, columns] of class indices that spans level 0, and the class names.

        Index 0 is `OTHER_CLASS`. Where annotations overlap, the class with the smaller area has
        priority.
        """
        shape, names = _choose_shape(slide), sorted(self.read_classes(path, slide))
        if len(names) > MAX_CLASSES_PER_FILE:
            raise InputError(
                f"{path} has {len(names)} classes, over the limit of {MAX_CLASSES_PER_FILE}"
            )
        classes, layers = {normalize_key(OTHER_CLASS): OTHER_CLASS}, []
        for name in names:
            if new_name := self.rename_class(name):
                classes.setdefault(key := normalize_key(new_name), new_name)
                mask, _ = read_annotations(path, slide, shape, partial(operator.eq, name))
                layers.append((np.count_nonzero(mask), list(classes).index(key), mask))
        raster = np.zeros(shape, np.uint8)
        for _, index, mask in sorted(layers, key=lambda layer: -layer[0]):
            raster[mask] = index
        return raster, list(classes.values())


def _choose_shape(slide: SlideInfo) -> tuple[int, int]:
    downsample = max(MIN_DOWNSAMPLE, math.sqrt(slide.width * slide.height / MAX_RASTER_PIXELS))
    return max(1, round(slide.height / downsample)), max(1, round(slide.width / downsample))
