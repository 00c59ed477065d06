"""Selection of the TIFF pages that form a pyramid, for layouts that OpenSlide misreads."""

import math
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPageSeries

from wsitool.errors import DamagedPixelsError, InputError
from wsitool.slides import tiff_metadata
from wsitool.slides.level import Level
from wsitool.slides.metadata import (
    MIN_SCENE_FRACTION,
    MULTIPLE_SCENES_MESSAGE,
    MppPair,
    has_same_aspect_ratio,
)
from wsitool.slides.orientation import orient_pyramid, read_tiff_orientation
from wsitool.slides.pyramid import TRUNCATED_FILE_MESSAGE, Pyramid, UnsupportedFormatError
from wsitool.slides.tiff import is_page_complete
from wsitool.slides.tiff_levels import Planes, build_levels, is_decodable, is_rgb

PATCH_POSITIONS = 0.2, 0.4, 0.6, 0.8  # relative x and y at which two levels are compared
PATCH_SIZE = 128  # pixels of the finer level
COLOR_TOLERANCE = 20  # gray levels


def build_tiff_pyramid(tiff: TiffFile) -> Pyramid:
    """Build a pyramid from the largest image in `tiff` and its reduced-resolution copies."""
    series_by_descending_area = sorted(
        enumerate(tiff.series), key=lambda pair: -_count_pixels(pair[1].keyframe)
    )
    (image_index, image), *others = series_by_descending_area
    base_page, ome_images = image.keyframe, tiff_metadata.parse_ome_images(tiff)
    mpps = dict(enumerate(map(tiff_metadata.parse_ome_mpp, ome_images)))
    min_scene_area = MIN_SCENE_FRACTION * _count_pixels(base_page) if ome_images else math.inf
    _check_single_rgb_plane(image)
    candidates = [*_read_subifd_levels(list(image)), *map(list, image.levels[1:])]
    for index, other in others:
        if (other.name or "").lower().startswith(("label", "macro")):
            continue
        if _is_downsampled_copy(other.keyframe, base_page, mpps.get(index), mpps.get(image_index)):
            # In a tiled pyramid, a page that is stored in strips is a thumbnail.
            if other.keyframe.is_tiled or not base_page.is_tiled:
                candidates += map(list, other.levels)
        elif _count_pixels(other.keyframe) >= min_scene_area:
            raise InputError(MULTIPLE_SCENES_MESSAGE)
    candidates = [planes for planes in candidates if _is_level_candidate(planes, image)]
    planes_by_width = {planes[0].keyframe.imagewidth: planes for planes in candidates}
    level_planes = [
        list(image),
        *(planes_by_width[width] for width in sorted(planes_by_width, reverse=True)),
    ]
    if not all(is_page_complete(page) for planes in level_planes for page in planes):
        raise InputError(TRUNCATED_FILE_MESSAGE)
    if ome_images and len(image) == 3:
        rgb_order = tiff_metadata.parse_ome_rgb_order(ome_images[image_index])
        level_planes = [[planes[index] for index in rgb_order] for planes in level_planes]
    base_level, *reduced_levels = build_levels(level_planes)
    levels = [base_level]
    for (page, *_), level in zip(level_planes[1:], reduced_levels, strict=True):
        if _is_tagged_reduced(page.keyframe) or _has_same_content(levels[-1], level):
            levels.append(level)
        elif _count_pixels(page.keyframe) >= min_scene_area:
            raise InputError(MULTIPLE_SCENES_MESSAGE)
    stored_pyramid = Pyramid(
        "ome-tiff" if ome_images else "tiff",
        "tifffile",
        levels,
        [float(np.mean(np.divide(base_level.size, level.size))) for level in levels],
        tiff.close,
        mpps.get(image_index) if ome_images else tiff_metadata.read_tiff_mpp(tiff, base_page),
        description=base_page.description,
        has_icc_profile=base_page.iccprofile is not None,
    )
    return orient_pyramid(stored_pyramid, read_tiff_orientation(base_page))


def is_misread_by_openslide(tiff: TiffFile) -> bool:
    """Return whether `tiff` violates an assumption of OpenSlide's generic TIFF reader.

    That reader uses page 0 as level 0, fails above 16 bits, and renders separate channels as gray.
    """
    first_page, *other_pages = (page.aspage() for page in tiff.pages)
    area = _count_pixels(first_page)
    if any(page.shape == first_page.shape or _count_pixels(page) > area for page in other_pages):
        return True
    if first_page.photometric != PHOTOMETRIC.MINISBLACK:
        return first_page.dtype not in (np.uint8, np.uint16)
    return first_page.dtype != np.uint8 or first_page.samplesperpixel > 2


def has_smaller_pages(tiff: TiffFile) -> bool:
    """Return whether the first page is RGB, and other pages exist and are all smaller."""
    first_page, *other_pages = (page.aspage() for page in tiff.pages)
    are_smaller = all(_count_pixels(page) < _count_pixels(first_page) for page in other_pages)
    return is_rgb(first_page) and are_smaller and bool(other_pages or first_page.subifds)


def _check_single_rgb_plane(image: TiffPageSeries) -> None:
    """Raise unless `image` is one decodable RGB page, or three grayscale channels."""
    page, lengths = image.keyframe, zip(image.axes, image.shape, strict=True)
    extra_axes = {axis: length for axis, length in lengths if axis not in "YXS" and length > 1}
    is_gray = page.photometric == PHOTOMETRIC.MINISBLACK
    has_three_pages = extra_axes == {"C": 3} and page.samplesperpixel == 1
    has_three_samples = not extra_axes and page.samplesperpixel == 3
    is_color_plane = (has_three_pages or has_three_samples) if is_gray else not extra_axes
    if not is_color_plane:
        kind = "fluorescence scans" if is_gray and "Z" not in extra_axes else "stacks"
        raise InputError(
            f"the image is not one plane of 8-bit RGB but {image.dtype} {image.axes} "
            f"{image.shape}, as in {kind}; export a brightfield color image"
        )
    if any(plane is None or plane.parent is not image.parent for plane in image):
        raise UnsupportedFormatError("the image is spread over several files")
    if has_three_pages and len(image) < 3:
        raise UnsupportedFormatError("only the first channel has a directory in the file")
    if not (is_decodable(page) if is_gray else is_rgb(page)):
        space, codec = (getattr(tag, "name", tag) for tag in (page.photometric, page.compression))
        message = f"no reader decodes {page.dtype} {space} pixels with {codec} compression"
        raise UnsupportedFormatError(message)


def _read_subifd_levels(planes: Planes) -> list[Planes]:
    if not (count := len(planes[0].keyframe.subifds or ())):
        return []
    try:
        subifds_by_plane = [plane.aspage().pages for plane in planes]
        return [[pages[level] for pages in subifds_by_plane] for level in range(count)]
    except Exception as error:  # a truncated IFD can raise any exception
        raise InputError(TRUNCATED_FILE_MESSAGE) from error


def _is_tagged_reduced(page: Any) -> bool:
    return bool(page.is_reduced or page.is_subifd)


def _is_downsampled_copy(
    page: Any, base_page: Any, mpp: MppPair | None, base_mpp: MppPair | None
) -> bool:
    """Return whether `page` is a reduced-resolution copy of `base_page`.

    It is if it is tagged as reduced, or if it is smaller by an integer factor. In the second case,
    `mpp` / `base_mpp` must also equal that factor when both are known.
    """
    factor = round(base_page.imagewidth / page.imagewidth)
    return _is_tagged_reduced(page) or (
        factor > 1
        and abs(base_page.imagewidth / factor - page.imagewidth) <= 1
        and abs(base_page.imagelength / factor - page.imagelength) <= 1
        and (not mpp or not base_mpp or math.isclose(mpp[0], base_mpp[0] * factor, rel_tol=0.1))
    )


def _is_level_candidate(planes: Planes, image: TiffPageSeries) -> bool:
    """Return whether `planes` can be a reduced level of `image`.

    Label and mask images may be tagged as reduced too, but differ from `image` in aspect ratio or
    pixel format.
    """
    page, base = planes[0].keyframe, image.keyframe
    sizes = (page.imagewidth, page.imagelength), (base.imagewidth, base.imagelength)
    return (
        page.imagewidth < base.imagewidth
        and has_same_aspect_ratio(*sizes)
        and (len(planes), page.samplesperpixel) == (len(image), base.samplesperpixel)
        and (page.dtype, is_rgb(page)) == (base.dtype, is_rgb(base))
        and is_decodable(page)
    )


def _has_same_content(fine: Level, coarse: Level) -> bool:
    """Return whether `fine` and `coarse` have similar mean colors in corresponding patches.

    Size alone is insufficient, because a second scene or a label image can have a level's size.
    """
    factor, mismatch_count = np.divide(fine.size, coarse.size), 0
    for position in product(PATCH_POSITIONS, repeat=2):
        box = np.array([np.floor(np.multiply(position, coarse.size)), np.ceil(PATCH_SIZE / factor)])
        with suppress(DamagedPixelsError):
            expected, actual = (
                level.read_region(*np.rint(patch).astype(int).ravel().tolist()).mean(axis=(0, 1))
                for level, patch in ((fine, box * factor), (coarse, box))
            )
            mismatch_count += np.abs(actual - expected).max() > COLOR_TOLERANCE
    return mismatch_count < 2


def _count_pixels(page: Any) -> int:
    return int(page.imagewidth * page.imagelength)
