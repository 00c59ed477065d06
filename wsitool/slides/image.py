"""Non-pyramidal images: tile images, stain references and small slides.

Pillow's `MAX_IMAGE_PIXELS` limit is process-wide and lower than `MAX_DECODED_PIXELS`. This module
leaves Pillow's limit unchanged, and opens large images through code paths that do not check it.
"""

import re
import struct
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from wsitool.errors import InputError
from wsitool.slides.level import Level, Pixels
from wsitool.slides.orientation import ORIENTATION_TAG, orient_pyramid, parse_orientation
from wsitool.slides.pyramid import MAX_DECODED_PIXELS, Pyramid

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
PNG_MAGIC = b"\x89PNG"
JPEG_EXIF_SEGMENT = re.compile(rb"\xff\xe1..(Exif\0\0.{0,65535})", re.DOTALL)


def open_image_header(path: Path) -> Image.Image:
    """Open an image in its stored mode, without decoding its pixels."""
    with path.open("rb") as file:
        is_png = file.read(len(PNG_MAGIC)) == PNG_MAGIC
    image = PngImageFile(path) if is_png else Image.open(path)
    if image.width * image.height > MAX_DECODED_PIXELS:
        image.close()
        raise _make_too_large_error(path)
    return image


def read_image_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation in the header of `image`, without decoding its pixels."""
    return _parse_exif_orientation(image.info.get("exif", b""))


def _parse_exif_orientation(content: bytes) -> int:
    exif = Image.Exif()
    with suppress(SyntaxError, struct.error):  # viewers ignore a malformed EXIF block too
        exif.load(content)
    return parse_orientation(exif.get(ORIENTATION_TAG))


def open_image(path: Path, decode: bool = True) -> Image.Image:
    """Decode an image to RGB on a white background. If not `decode`, read only its header."""
    try:
        image = open_image_header(path)
        if image.mode.startswith(("I", "F")):
            image.close()
            raise InputError(f"{path} is not an 8-bit image; convert it to RGB")
        if not decode:
            return image
        with image:
            if not image.has_transparency_data:
                return image.convert("RGB")
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise _make_unreadable_error(path, error) from error


def open_image_pyramid(path: Path) -> Pyramid:
    """Open a PNG or JPEG as a single level. Its DPI is a print setting, and is ignored."""
    if pyramid := _open_large_jpeg(path):
        return pyramid
    with open_image(path, decode=False) as image:
        level = Level(image.size, image.size, lambda *_: np.asarray(open_image(path)))
        exif = image.info.get("exif", b"")
        return _build_pyramid("pillow", level, "icc_profile" in image.info, exif)


def _open_large_jpeg(path: Path) -> Pyramid | None:
    """Open a JPEG that exceeds Pillow's `MAX_IMAGE_PIXELS`. Return None for any other file."""
    with path.open("rb") as file:
        header = file.read(1 << 24)  # enough for many embedded thumbnails and profiles
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(header, strict=False)
    except ValueError, KeyError:
        return None
    if width * height > MAX_DECODED_PIXELS:
        raise _make_too_large_error(path)
    if width * height <= (Image.MAX_IMAGE_PIXELS or MAX_DECODED_PIXELS):
        return None
    level = Level((width, height), (width, height), partial(_decode_jpeg, path))
    exif = match[1] if (match := JPEG_EXIF_SEGMENT.search(header)) else b""
    return _build_pyramid("libjpeg", level, b"ICC_PROFILE\0" in header, exif)


def _build_pyramid(reader: str, level: Level, has_profile: bool, exif: bytes) -> Pyramid:
    pyramid = Pyramid("picture", reader, [level], [1.0], lambda: None, has_icc_profile=has_profile)
    return orient_pyramid(pyramid, _parse_exif_orientation(exif))


def _decode_jpeg(path: Path, *_: int) -> Pixels:
    try:
        return np.asarray(simplejpeg.decode_jpeg(path.read_bytes(), "RGB", False, False))
    except ValueError as error:
        raise _make_unreadable_error(path, error) from error


def _make_unreadable_error(path: Path, error: Exception) -> InputError:
    return InputError(f"cannot read {path} as an image ({error})")


def _make_too_large_error(path: Path) -> InputError:
    return InputError(
        f"{path} exceeds the limit of {MAX_DECODED_PIXELS:,} pixels; convert it to a tiled TIFF"
    )
