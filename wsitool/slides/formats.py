"""Selection of the reader for a slide: OpenSlide, tifffile, Pillow, zarr or fastslide."""

from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from openslide import OpenSlide
from tifffile import TiffFile

from wsitool.errors import InputError, make_missing_extra_error
from wsitool.recipes import is_plausible_mpp
from wsitool.slides import tiff_layout
from wsitool.slides.identity import (
    FASTSLIDE_SUFFIXES,
    PLAIN_IMAGE_SUFFIXES,
    UNREADABLE_SUFFIXES,
    get_data_directory,
    list_data_files,
)
from wsitool.slides.image import open_image_pyramid
from wsitool.slides.metadata import has_same_aspect_ratio
from wsitool.slides.openslide_reader import PLAIN_TIFF_VENDORS, open_scanner_pyramid
from wsitool.slides.orientation import TOP_LEFT, read_tiff_orientation
from wsitool.slides.pyramid import TRUNCATED_FILE_MESSAGE, Pyramid, UnsupportedFormatError
from wsitool.slides.tiff import open_tiff, suppress_tifffile_logs
from wsitool.slides.tiff_metadata import read_tiff_mpp
from wsitool.utils.zarr_stores import is_zarr_store

HEADER_BYTES = 4096  # a valid file of any format has nonzero bytes within this many leading bytes


def open_pyramid(path: Path) -> Pyramid:
    """Open the slide at `path`. Raise InputError if it is empty, truncated or unsupported."""
    suffix = path.suffix.lower()
    if is_zarr_store(path):
        _check_extra("zarr", "an OME-Zarr store")
        from wsitool.slides.ome_zarr import open_zarr_pyramid

        return open_zarr_pyramid(path)
    if path.stat().st_size == 0:
        raise InputError("the file is empty; copy it again")
    if suffix in UNREADABLE_SUFFIXES:
        raise UnsupportedFormatError(f"wsitool cannot read {suffix} slides")
    if suffix in PLAIN_IMAGE_SUFFIXES:
        return open_image_pyramid(path)
    if suffix == ".mrxs" and not (path.with_suffix("") / "Slidedat.ini").is_file():
        raise InputError(
            f"the MIRAX data directory {path.with_suffix('')} is missing or has no Slidedat.ini; "
            "copy the whole directory beside the .mrxs file"
        )
    if suffix == ".vsi" and not list_data_files(path):
        raise InputError(
            f"the VSI data directory {get_data_directory(path)} is missing or has no .ets file; "
            "copy the whole directory beside the .vsi file"
        )
    if suffix in FASTSLIDE_SUFFIXES:
        return _open_with_fastslide(path, f"a {suffix} slide")
    with suppress_tifffile_logs(), ExitStack() as on_failure:
        if (tiff := open_tiff(path)) is None:
            return _open_non_tiff_pyramid(path)
        on_failure.enter_context(tiff)
        pyramid = _open_scanner_tiff(path, tiff) or tiff_layout.build_tiff_pyramid(tiff)
        on_failure.pop_all()
    return pyramid


def _check_extra(extra: str, subject: str) -> None:
    """Raise InputError, which fails only this slide, unless the module `extra` is installed."""
    if find_spec(extra) is None:
        raise InputError(str(make_missing_extra_error(subject, extra)))


def _open_with_fastslide(path: Path, subject: str) -> Pyramid:
    _check_extra("fastslide", subject)
    from wsitool.slides.fastslide_reader import open_fastslide_pyramid

    return open_fastslide_pyramid(path)


def _open_non_tiff_pyramid(path: Path) -> Pyramid:
    try:
        pyramid = open_scanner_pyramid(path, None)
    except UnsupportedFormatError as error:
        if path.suffix.lower() != ".czi":
            raise
        return _open_with_fastslide(path, f"{error.args[0]}, so it")
    if pyramid:
        return pyramid
    with path.open("rb") as file:
        if len(file.read(HEADER_BYTES).strip(b"\0")) < 4:
            raise InputError(TRUNCATED_FILE_MESSAGE)
    raise UnsupportedFormatError("the file is not in a format that wsitool reads")


def _open_scanner_tiff(path: Path, tiff: TiffFile) -> Pyramid | None:
    """Open `tiff` with OpenSlide. Return None if tifffile must parse the layout instead."""
    if tiff.is_ome:  # OpenSlide would miss the resolution and the reduced levels
        return None
    vendor = OpenSlide.detect_format(path)
    if vendor == "generic-tiff" and tiff_layout.is_misread_by_openslide(tiff):
        return None
    if vendor in PLAIN_TIFF_VENDORS and read_tiff_orientation(tiff.pages.first) != TOP_LEFT:
        return None  # OpenSlide ignores the Orientation tag, or applies it within each tile
    try:
        pyramid = open_scanner_pyramid(path, tiff)
    except UnsupportedFormatError:
        if vendor not in PLAIN_TIFF_VENDORS:
            raise
        return None  # fall back to tifffile, which supports more codecs than OpenSlide
    return _correct_generic_tiff(pyramid, tiff) if pyramid and vendor == "generic-tiff" else pyramid


def _correct_generic_tiff(pyramid: Pyramid, tiff: TiffFile) -> Pyramid:
    """Replace the resolution and the levels of `pyramid` where OpenSlide misread them.

    OpenSlide ignores a resolution in ImageDescription, levels that are not tagged as
    reduced-resolution images, and levels in SubIFDs. It also treats every page with that tag as a
    level, even the label image.
    """
    if not (pyramid.mpp and is_plausible_mpp(pyramid.mpp[0])):
        pyramid = replace(pyramid, mpp=read_tiff_mpp(tiff, tiff.pages.first) or pyramid.mpp)
    full_size, *sizes = (level.size for level in pyramid.levels)
    has_levels = sizes and all(has_same_aspect_ratio(size, full_size) for size in sizes)
    if has_levels or not tiff_layout.has_smaller_pages(tiff):
        return pyramid
    tifffile_pyramid = tiff_layout.build_tiff_pyramid(tiff)
    return replace(
        pyramid,
        reader=tifffile_pyramid.reader,
        levels=tifffile_pyramid.levels,
        downsamples=tifffile_pyramid.downsamples,
    )
