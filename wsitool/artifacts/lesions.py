"""Lesion masks from the files of `--annotations`."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.annotation_classes import (
    format_classes,
    is_exclusion_class,
    parse_class_keys,
)
from wsitool.artifacts.annotations import AnnotationFiles, read_annotations
from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError, UsageError
from wsitool.options.groups import Annotations
from wsitool.slides.identity import SlideInfo

# The mask is downsampled from level 0 by at least this factor, and has at most this many pixels.
MIN_DOWNSAMPLE, MAX_MASK_PIXELS = 4, 25_000_000


class LesionReader:
    def __init__(self, annotations: Annotations) -> None:
        self.files = AnnotationFiles(annotations.path, "--annotations")
        self.lesion_classes = parse_class_keys(annotations.lesion)
        self.cut_out_classes = parse_class_keys(annotations.cut_out)
        if duplicates := format_classes({*self.lesion_classes} & {*self.cut_out_classes}):
            raise UsageError(f"{duplicates} is both --lesion and --cut-out; give it to only one")

    def read_mask(self, path: Path, slide: SlideInfo) -> tuple[NDArray[np.bool_], set[str]]:
        """Return the lesion mask, which spans level 0, and the classes in the file."""
        downsample = max(MIN_DOWNSAMPLE, (slide.width * slide.height / MAX_MASK_PIXELS) ** 0.5)
        shape = max(1, round(slide.height / downsample)), max(1, round(slide.width / downsample))
        is_lesion = self._is_lesion if self.lesion_classes else None
        mask, classes = read_annotations(path, slide, shape, is_lesion, self._is_cut_out)
        self.check_classes(classes, path)
        return mask, classes

    def check_classes(self, classes: set[str], path: Path) -> None:
        """Raise `InputError` if `--lesion` is unset and several `classes` could mark lesions.

        The user must choose, because some of the classes may mark normal tissue.
        """
        keys = {normalize_key(name) for name in classes if not is_exclusion_class(name)}
        if not self.lesion_classes and len(keys - {*self.cut_out_classes}) > 1:
            raise InputError(
                f"{path} has several classes ({format_classes(classes)}); name those that mark "
                "lesions with --lesion, and those that mark normal tissue inside a lesion with "
                "--cut-out"
            )

    def find_absent_classes(self, classes: set[str]) -> set[str]:
        """Return the classes of `--lesion` and `--cut-out` that are not in `classes`."""
        return {*self.lesion_classes, *self.cut_out_classes} - set(map(normalize_key, classes))

    def _is_lesion(self, name: str) -> bool:
        return normalize_key(name) in self.lesion_classes

    def _is_cut_out(self, name: str) -> bool:
        return normalize_key(name) in self.cut_out_classes
