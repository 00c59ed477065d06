"""Finding and rasterizing a slide's annotation file (vector shapes or a mask image)."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from wsitool.artifacts.annotation_classes import (
    format_classes,
    is_exclusion_class,
    parse_class_keys,
)
from wsitool.artifacts.annotation_formats import SHAPE_FILE_SUFFIXES, read_shapes
from wsitool.artifacts.files import wrap_errors
from wsitool.artifacts.mask_images import BACKGROUND_CLASS, read_mask_image
from wsitool.artifacts.names import SlideIdIndex, normalize_key
from wsitool.artifacts.records import compute_digest
from wsitool.errors import InputError, UsageError
from wsitool.options.groups import StringOrSequence
from wsitool.slides.identity import SlideInfo, parse_slide_id
from wsitool.utils.cache import hash_files

log = logging.getLogger(__name__)

MASK_SUFFIXES = (".png", ".tif", ".tiff")
MASK_NAME_SUFFIXES = ("_mask", "-mask", "_labels", "-labels")  # as in PANDA's ID_mask.tiff
QUPATH_CONTAINER_CLASS = "region*"  # QuPath's class for an area that encloses other annotations

ClassPredicate = Callable[[str], bool]  # takes a shape's class, or a mask image's value as text


class AnnotationFiles:
    """Finds annotation files: `location` is one slide's file, or a directory with one per slide."""

    def __init__(self, location: Path | str, flag: str) -> None:
        self.path, self._flag = Path(location), flag
        if not self.path.exists():
            raise UsageError(f"{flag} takes a file or a directory; {location} does not exist")
        self._is_file = self.path.is_file()
        self._slide_by_file: dict[Path, str] = {}  # `setdefault` is atomic across threads
        self._files: dict[str, list[Path]] = {}
        for path in sorted(self.path.rglob("[!.]*")):
            if (suffix := path.suffix.lower()) in SHAPE_FILE_SUFFIXES + MASK_SUFFIXES:
                name = parse_slide_id(path.name) if suffix in MASK_SUFFIXES else path.stem
                for alias in {
                    name,
                    parse_slide_id(name),
                    *map(name.removesuffix, MASK_NAME_SUFFIXES),
                }:
                    self._files.setdefault(alias, []).append(path)
        self._index = SlideIdIndex(self._files)

    def register_slide(self, slide_id: str) -> None:
        """Raise `UsageError` if `path` is a single file that another slide already uses."""
        if self._is_file and self._slide_by_file.setdefault(self.path, slide_id) != slide_id:
            hint = "a directory with one file for each slide, named after it"
            raise UsageError(f"for several slides, {self._flag} takes {hint}")

    def find_file(self, slide_id: str) -> Path | None:
        self.register_slide(slide_id)
        if self._is_file:
            return self.path
        paths = [path for name in self._index.find_matches(slide_id) for path in self._files[name]]
        # The directory may also contain the slides, whose names match too. Prefer the files whose
        # names identify them as annotations.
        paths = list(filter(_has_annotation_name, paths)) or paths
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} both annotate {slide_id}; keep one")
        return next(iter(paths), None)


def _has_annotation_name(path: Path) -> bool:
    return path.suffix.lower() in SHAPE_FILE_SUFFIXES or path.stem.endswith(MASK_NAME_SUFFIXES)


class RegionFiles(AnnotationFiles):
    """The files of `--regions`, with the classes to keep and to subtract."""

    def __init__(
        self, location: Path | str, region_class: StringOrSequence, exclude_class: StringOrSequence
    ) -> None:
        super().__init__(location, "--regions")
        self._included = tuple(parse_class_keys(region_class))
        self._excluded = tuple(parse_class_keys(exclude_class))
        if duplicates := format_classes({*self._included} & {*self._excluded}):
            raise UsageError(f"{duplicates} is in both --region-class and --exclude-class")
        # Empty unless --region-class or --exclude-class is set, so that the default paths under
        # `work/` are unchanged.
        self.cache_key = (self._included, self._excluded) if region_class or exclude_class else ()

    def get_slide_fields(self, slide_id: str) -> dict[str, Any]:
        """Return the `SlideInfo` fields for the --regions file and classes of `slide_id`."""
        if (path := self.find_file(slide_id)) is None:
            raise InputError(f"{self.path} has no annotation file named after this slide")
        return {
            "regions": str(path.absolute()),
            "regions_sha256": _hash_regions(path, self._included, self._excluded),
            "region_classes": self._included,
            "excluded_classes": self._excluded,
        }


def _hash_regions(path: Path, included: Sequence[str], excluded: Sequence[str]) -> str:
    file_hash = hash_files([path], "sha256")
    return (
        compute_digest([file_hash, included, excluded], 64) if included or excluded else file_hash
    )


def check_regions_unchanged(slide: SlideInfo) -> Path:
    """Return the path `slide.regions`. Raise InputError if the file is missing or has changed."""
    path, classes = Path(slide.regions or ""), (slide.region_classes, slide.excluded_classes)
    if not path.is_file() or _hash_regions(path, *classes) != slide.regions_sha256:
        raise InputError(f"its annotations in {path} have moved or changed; give --regions again")
    return path


def read_regions(slide: SlideInfo, shape: tuple[int, int]) -> NDArray[np.bool_]:
    """Return the area that `slide.regions` selects, as a mask of `shape` that spans level 0."""
    path = check_regions_unchanged(slide)
    included, excluded = slide.region_classes, slide.excluded_classes

    def is_excluded(name: str) -> bool:
        return normalize_key(name) in excluded

    is_included = (lambda name: normalize_key(name) in included) if included else None
    mask, classes = read_annotations(path, slide, shape, is_included, is_excluded)
    keys, class_list = {*map(normalize_key, classes)}, format_classes(classes) or "none"
    if included and keys.isdisjoint(included):
        raise InputError(
            f"{path} has no annotation of --region-class {format_classes({*included})}; its "
            f"classes are {class_list}"
        )
    if absent_keys := {*included, *excluded} - keys:
        if any(keys >= {*map(normalize_key, key.split(","))} for key in absent_keys):
            raise InputError(
                f"{path} has no class {format_classes(absent_keys)}; repeat --region-class or "
                "--exclude-class for each class, instead of separating them by commas"
            )
        log.warning("%s has no class %s, only %s", path, format_classes(absent_keys), class_list)
    if included or not classes:
        return mask
    if all(map(is_excluded, classes)):
        log.info("%s has only excluded classes, so the rest of the slide is used", path)
        return ~read_annotations(path, slide, shape, is_excluded)[0]
    if all(is_excluded(name) or is_exclusion_class(name) for name in classes):
        raise InputError(
            f"{path} has only classes that mark exclusions ({class_list}); name them with "
            "--exclude-class to use the rest of the slide, or with --region-class to keep them"
        )
    if path.suffix.lower() in MASK_SUFFIXES and len(classes) > 1 and not excluded and mask.all():
        raise InputError(
            f"the mask image {path} has no background value; select among its classes "
            f"({class_list}) with --region-class or --exclude-class"
        )
    return mask


def read_annotations(
    path: Path,
    slide: SlideInfo,
    shape: tuple[int, int],
    is_included: ClassPredicate | None = None,
    is_excluded: ClassPredicate = lambda _: False,
) -> tuple[NDArray[np.bool_], set[str]]:
    """Return the annotated area as a mask of `shape` that spans level 0, and the file's classes.

    `is_included` defaults to every class. Classes that match `is_excluded` are subtracted. So are
    exclusion classes (see `is_exclusion_class`), unless `is_included` is given and matches them. A
    mask image's background counts as a class only if `is_included` or `is_excluded` matches it.
    """

    def is_requested(name: str) -> bool:
        return is_included is not None and is_included(name)

    def is_subtracted(name: str) -> bool:
        return is_excluded(name) or (is_exclusion_class(name) and not is_requested(name))

    def is_kept(name: str) -> bool:
        return (is_included is None or is_included(name)) and not is_subtracted(name)

    if slide.path.exists() and path.samefile(slide.path):
        raise InputError(f"{path} is the slide itself, not its annotations")
    with wrap_errors(f"cannot read {path} as annotations or a mask image"):
        if path.suffix.lower() in MASK_SUFFIXES:
            codes, class_by_code = read_mask_image(path, slide, shape)
            classes = set(class_by_code.values())
            if not (is_excluded(BACKGROUND_CLASS) or is_requested(BACKGROUND_CLASS)):
                classes.discard(BACKGROUND_CLASS)
            kept_classes = set(filter(is_kept, classes))
            kept_codes = [code for code, name in class_by_code.items() if name in kept_classes]
            return np.isin(codes, kept_codes), classes
        shapes = [(name, shapely.make_valid(area)) for name, area, _ in read_shapes(path, slide)]
        kept_area = shapely.union_all([area for name, area in shapes if is_kept(name)])
        holes = []
        for name, area in shapes:
            is_container = normalize_key(name) == QUPATH_CONTAINER_CLASS and not is_excluded(name)
            if is_subtracted(name) and (not is_container or kept_area.covers(area)):
                holes.append(area)
        annotated_area = kept_area - shapely.union_all(holes)
    slide_area = shapely.box(0, 0, slide.width, slide.height)
    if not kept_area.is_empty and not kept_area.intersects(slide_area):
        raise InputError(f"the annotations in {path} lie outside the slide {slide.id}; check them")
    mask, (window, window_mask) = (
        np.zeros(shape, bool),
        rasterize_window(annotated_area, slide, shape),
    )
    mask[window] = window_mask
    return mask, {name for name, _ in shapes}


def rasterize_window(
    area: Any, slide: SlideInfo, shape: tuple[int, int]
) -> tuple[tuple[slice, slice], NDArray[np.bool_]]:
    """Return the slices around `area` in an image of `shape`, and a mask of that window.

    The image spans level 0. The mask is True for the pixels whose centers lie in `area`.
    Pillow is not used, because it would also fill the pixels that the boundary only touches.
    """
    rings = shapely.get_rings(shapely.get_parts(shapely.get_parts(area)))
    points, ring_ids = shapely.get_coordinates(rings, return_index=True)
    points = points * np.divide(shape[::-1], (slide.width, slide.height)) - 0.5
    (x0, y0), (x1, y1) = (ends[np.diff(ring_ids) == 0].T for ends in (points[:-1], points[1:]))
    start_rows, end_rows = np.ceil(np.sort([y0, y1], axis=0)).clip(0, shape[0]).astype(int)
    edges = np.repeat(np.arange(len(start_rows)), end_rows - start_rows)
    rows = start_rows[edges] + np.arange(len(edges)) - np.searchsorted(edges, edges)
    crossings = x0[edges] + (rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    columns = np.ceil(crossings).clip(0, shape[1]).astype(int)
    top, left = rows.min(initial=shape[0]), columns.min(initial=shape[1])
    bottom, right = max(top, rows.max(initial=-1) + 1), max(left, columns.max(initial=0))
    # Even-odd rule: along a row, each crossing of an edge toggles between inside and outside.
    toggles = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(toggles, (rows - top, columns - left), True)
    window = slice(top, bottom), slice(left, right)
    return window, np.asarray(np.logical_xor.accumulate(toggles[:, :-1], axis=1))
