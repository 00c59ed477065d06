"""Reading of scanner formats with OpenSlide.

For a plain RGB TIFF, OpenSlide reads only the metadata, and tifffile reads the pixels.
"""

import re
from functools import partial
from pathlib import Path

import numpy as np
import openslide
from PIL import Image, ImageColor
from tifffile import TiffFile

from wsitool.errors import DamagedPixelsError, InputError
from wsitool.slides.color_space import convert_ycbcr
from wsitool.slides.dicom import find_ycbcr_levels
from wsitool.slides.identity import Box
from wsitool.slides.level import Color, Level, Pixels, Size
from wsitool.slides.pyramid import Pyramid, UnsupportedFormatError
from wsitool.slides.tiff_levels import build_levels, is_rgb

PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")  # other vendors offset or overlap their tiles
BLOCK_SIZE = 512  # pixels; rounded to a multiple of the format's tile size
# OpenSlide errors that indicate missing data. After any other error, the file may be intact.
MISSING_DATA_PATTERN = re.compile(
    r"short read|end of file|\bEOF\b|truncated|premature|no such file|corrupt", re.IGNORECASE
)


class _OpenSlideHandle:
    """An OpenSlide handle that is reopened after an error, which invalidates the old handle."""

    def __init__(self, path: Path) -> None:
        self._path, self.file = path, openslide.OpenSlide(path)
        # Copied now, because the handle cannot return this property after an OpenSlide error.
        self._downsamples = self.file.level_downsamples
        is_dicom = self.file.properties[openslide.PROPERTY_NAME_VENDOR] == "dicom"
        ycbcr_sizes = find_ycbcr_levels(path) if is_dicom else set()
        self._is_ycbcr_level = [size in ycbcr_sizes for size in self.file.level_dimensions]

    def decode_block(self, level: int, size: Size, fill: Color, column: int, row: int) -> Pixels:
        """Decode one block to RGB, with the color `fill` in transparent areas."""
        downsample = self._downsamples[level]
        location = round(column * size[0] * downsample), round(row * size[1] * downsample)
        try:
            region = self.file.read_region(location, level, size)
        except openslide.OpenSlideError:
            # Another thread's error may have invalidated the shared handle, so open a new handle.
            new_file = openslide.OpenSlide(self._path)
            try:
                region = new_file.read_region(location, level, size)
            except openslide.OpenSlideError as error:
                raise DamagedPixelsError(f"a stored tile is damaged ({error})") from error
            self.file = new_file
        block = Image.new("RGB", size, fill)
        if self._is_ycbcr_level[level]:
            block.paste(Image.fromarray(convert_ycbcr(np.asarray(region)[..., :3])), mask=region)
        else:
            block.paste(region, mask=region)
        return np.asarray(block)


def open_scanner_pyramid(path: Path, tiff: TiffFile | None) -> Pyramid | None:
    """Open `path`, or return None if OpenSlide does not recognize its format.

    `tiff` is the open TiffFile of `path`, or None if `path` is not a TIFF. Where possible, tiles
    are decoded from `tiff` instead of by OpenSlide.
    """
    try:
        handle = _OpenSlideHandle(path)
    except openslide.OpenSlideUnsupportedFormatError:
        return None
    except openslide.OpenSlideError as error:
        is_complete = tiff and not tiff.is_ndpi  # `open_tiff` has checked for truncation
        if is_complete or not MISSING_DATA_PATTERN.search(str(error)):
            raise UnsupportedFormatError(f"OpenSlide cannot read this variant ({error})") from error
        raise InputError(f"the slide is damaged or incomplete ({error}); copy it again") from error
    file, properties = handle.file, dict(handle.file.properties)
    vendor = properties[openslide.PROPERTY_NAME_VENDOR]
    tiff_levels = tiff and vendor in PLAIN_TIFF_VENDORS and _build_tifffile_levels(tiff, file)
    bounds = {"x": 0, "y": 0, "width": file.dimensions[0], "height": file.dimensions[1]}
    mpp_x = properties.get(openslide.PROPERTY_NAME_MPP_X)
    mpp_y = properties.get(openslide.PROPERTY_NAME_MPP_Y)

    def close() -> None:
        handle.file.close()
        if tiff:
            tiff.close()

    return Pyramid(
        vendor,
        "tifffile" if tiff_levels else "openslide",
        tiff_levels or _build_openslide_levels(handle, properties),
        list(file.level_downsamples),
        close,
        (float(mpp_x), float(mpp_y or mpp_x)) if mpp_x else None,
        Box(*(int(properties.get(f"openslide.bounds-{key}", bounds[key])) for key in bounds)),
        properties.get("tiff.ImageDescription", ""),
        "openslide.icc-size" in properties,
    )


def _build_tifffile_levels(tiff: TiffFile, file: openslide.OpenSlide) -> list[Level] | None:
    """Build levels from `tiff`. Return None unless each level of `file` has one tiled RGB page."""
    tiled_pages = [page for frame in tiff.pages if (page := frame.aspage()).is_tiled]
    levels = [
        [page for page in tiled_pages if (page.imagewidth, page.imagelength) == size]
        for size in file.level_dimensions
    ]
    is_supported = all(len(pages) == 1 and is_rgb(pages[0]) for pages in levels)
    return build_levels(levels) if is_supported else None


def _build_openslide_levels(handle: _OpenSlideHandle, properties: dict[str, str]) -> list[Level]:
    def choose_block_length(key: str) -> int:
        length = max(1, int(properties.get(key, BLOCK_SIZE)))
        return length * round(BLOCK_SIZE / length) if length < 2 * BLOCK_SIZE else BLOCK_SIZE

    hex_color = properties.get(openslide.PROPERTY_NAME_BACKGROUND_COLOR, "FFFFFF")
    background, levels = ImageColor.getrgb(f"#{hex_color}"), []
    for index, size in enumerate(handle.file.level_dimensions):
        prefix = f"openslide.level[{index}].tile"
        block_size = choose_block_length(f"{prefix}-width"), choose_block_length(f"{prefix}-height")
        decode_block = partial(handle.decode_block, index, block_size, background)
        levels.append(Level(size, block_size, decode_block, background))
    return levels
