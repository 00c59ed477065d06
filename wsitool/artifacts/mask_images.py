"""Reading a mask image, whose pixel values or colors are annotation classes."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from wsitool.artifacts.annotation_classes import format_color_class
from wsitool.errors import InputError
from wsitool.slides.identity import SlideInfo
from wsitool.slides.image import open_image_header, read_image_orientation
from wsitool.slides.orientation import check_annotation_frame, orient_pixels, read_tiff_orientation
from wsitool.slides.pyramid import MAX_DECODED_PIXELS
from wsitool.slides.tiff import suppress_tifffile_logs

# The finest pyramid level within this limit is read, because coarser levels may have interpolated
# between class values.
MAX_LEVEL_PIXELS = 32_000_000
BACKGROUND_CLASS = "0"
BLACK, WHITE, TRANSPARENT = 0, 0xFFFFFF, -1  # pixel codes of a color image


def read_mask_image(
    path: Path, slide: SlideInfo, shape: tuple[int, int]
) -> tuple[NDArray[np.int32], dict[int, str]]:
    """Return the image as an integer array of `shape`, and the class name of each integer code.

    A code is a gray value or a packed RGB color. The image is resampled by nearest neighbor.
    """
    pixels, orientation = _read_png(path) if path.suffix.lower() == ".png" else _read_tiff(path)
    check_annotation_frame(path, slide, orientation)
    pixels = orient_pixels(pixels, orientation)
    height, width = pixels.shape[:2]
    if abs(width * slide.height / slide.width - height) > max(1.5, 0.02 * height):
        raise InputError(
            f"{path} is {width} × {height}, which is not the shape of the slide ({slide.width} × "
            f"{slide.height}); a mask image must cover the whole slide"
        )
    rows, columns = (
        ((np.arange(count) + 0.5) * size / count).astype(int)
        for count, size in zip(shape, (height, width), strict=True)
    )
    pixels = np.atleast_3d(pixels[np.ix_(rows, columns)])
    is_opaque = pixels[..., -1] > 0 if pixels.shape[2] in (2, 4) else np.True_
    channels = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
    if (channels != channels[..., :1]).any():
        return _encode_colors(channels, is_opaque)
    codes = np.asarray(channels[..., 0] * is_opaque, np.int32)
    return codes, {code: str(code) for code in np.unique(codes).tolist()}


def _encode_colors(rgb: NDArray[Any], is_opaque: Any) -> tuple[NDArray[np.int32], dict[int, str]]:
    """Return 0xRRGGBB codes and their classes.

    The background is whichever of transparent, black and white is most frequent on the border.
    """
    red, green, blue = np.moveaxis(rgb // 256 if rgb.max() > 255 else rgb, 2, 0).astype(np.int32)
    codes = np.where(is_opaque, red << 16 | green << 8 | blue, TRANSPARENT)
    classes = {
        code: BACKGROUND_CLASS if code == TRANSPARENT else format_color_class(*code.to_bytes(3))
        for code in np.unique(codes).tolist()
    }
    border = np.concatenate([codes[0], codes[-1], codes[:, 0], codes[:, -1]])
    candidates = [code for code in (TRANSPARENT, BLACK, WHITE) if code in classes]
    background = max(candidates, key=lambda code: np.count_nonzero(border == code), default=None)
    if background == WHITE:
        classes[WHITE] = BACKGROUND_CLASS
        if BLACK in classes:
            classes[BLACK] = "#000000"
    return codes, classes


def _read_png(path: Path) -> tuple[NDArray[Any], int]:
    """Return the stored pixels and the Orientation tag."""
    with open_image_header(path) as image:
        orientation = read_image_orientation(image)
        pixels = np.asarray(image)
        if image.mode == "P" and _is_color_palette(image):
            pixels = np.asarray(image.convert("RGBA"))
    return pixels, orientation


def _is_color_palette(image: Any) -> bool:
    """Return whether the palette's colors, instead of its indices, identify the classes.

    This is assumed if palette entry 0 is not a shade of gray, and some pixel is black or white.
    """
    palette = np.reshape(image.getpalette(), (-1, 3)).tolist()
    used_colors = [palette[index] for _, index in image.getcolors()]
    return len(set(palette[0])) > 1 and ([0] * 3 in used_colors or [255] * 3 in used_colors)


def _read_tiff(path: Path) -> tuple[NDArray[Any], int]:
    """Return the stored pixels and the Orientation tag."""
    with suppress_tifffile_logs(), tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        if len(series) > 1 or series.keyframe.samplesperpixel > 4:
            raise InputError(
                f"{path} has several planes ({series.axes} {series.shape}); save the mask image "
                "as one plane, with a value or color for each class"
            )
        pages = [level.keyframe for level in series.levels]
        sizes = [page.imagewidth * page.imagelength for page in pages]
        index = next((i for i, size in enumerate(sizes) if size <= MAX_LEVEL_PIXELS), -1)
        if sizes[index] > MAX_DECODED_PIXELS:
            raise InputError(
                f"{path} has no level under {MAX_DECODED_PIXELS:,} pixels; save the mask image "
                "at a lower resolution"
            )
        pixels = pages[index].asarray()
        if pages[index].axes[0] == "S":
            pixels = np.moveaxis(pixels, 0, 2)
        return pixels, read_tiff_orientation(pages[0])
