"""Decoders for one stored tile or strip of a TIFF, which detect corrupt streams."""

import re
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffPage

from wsitool.slides import color_space
from wsitool.slides.color_space import ADOBE_RGB_MARKER, JPEG2000_START, JPEG_START

# (stream, index of the block in the page) → [height, width, samples]
Codec = Callable[[bytes, int], NDArray[Any]]

JPEG2000_COMPRESSIONS = (
    COMPRESSION.JPEG2000,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.APERIO_JP2000_YCBC,
)
# The marker that precedes the coded data. Neither it nor END_OF_DATA can occur within that data.
START_OF_DATA: dict[int, bytes] = {
    COMPRESSION.JPEG: b"\xff\xda",
    **dict.fromkeys(JPEG2000_COMPRESSIONS, b"\xff\x93"),
}
END_OF_DATA = b"\xff\xd9"
# Errors that the strict decoder raises for an intact JPEG with a nonstandard header.
BENIGN_JPEG_ERRORS = re.compile(
    "JFIF revision|SOS parameters|subsampling|extraneous bytes before marker 0x(c.|d[abd]|e.)"
)


def make_codec(page: TiffPage) -> Codec:
    """Create the block decoder for `page`. It raises ValueError or RuntimeError on corrupt data."""
    is_interleaved = page.samplesperpixel == 3 and page.planarconfig == PLANARCONFIG.CONTIG
    codec = _make_tifffile_codec(page)
    if page.compression == COMPRESSION.JPEG and is_interleaved and page.dtype == np.uint8:
        return _make_strict_jpeg_codec(page, codec)
    return codec


def has_half_size_codec(page: TiffPage) -> bool:
    return (
        page.compression in START_OF_DATA
        and (page.samplesperpixel, page.planarconfig) == (3, PLANARCONFIG.CONTIG)
        and page.is_tiled
        and page.tilewidth % 2 == page.tilelength % 2 == 0
    )


def make_half_size_codec(page: TiffPage) -> Codec:
    """Create a decoder that skips the finest details of each JPEG or JPEG 2000 tile of `page`."""
    if page.compression == COMPRESSION.JPEG:
        return _make_strict_jpeg_codec(page, None, page.tilelength // 2, page.tilewidth // 2)
    return _make_tifffile_codec(page, is_half_size=True)


def _make_tifffile_codec(page: TiffPage, is_half_size: bool = False) -> Codec:
    decode, start_marker = page.decode, START_OF_DATA.get(page.compression)
    has_ycbcr_code = page.compression == COMPRESSION.APERIO_JP2000_YCBC
    # Aperio's YCbCr tiles are converted even if they have a component transform, as in OpenSlide.
    is_aperio_ycbcr = has_ycbcr_code and page.parent.is_svs
    # Bio-Formats stores RGB under the compression code that Aperio uses for YCbCr.
    is_bioformats = page.parent.is_ome or "Bio-Formats" in page.software
    is_tagged_ycbcr = page.photometric == PHOTOMETRIC.YCBCR or (
        has_ycbcr_code and not is_bioformats
    )

    def decode_block(data: bytes, index: int) -> Any:
        if start_marker and data.rfind(END_OF_DATA) <= data.rfind(start_marker):
            raise ValueError("its end marker is missing")  # the decoder would pad it silently
        pixels: NDArray[Any] | None
        if is_half_size:
            pixels = imagecodecs.jpeg2k_decode(data, skipres=1)[np.newaxis]
        else:
            pixels = decode(data, index, jpegtables=page.jpegtables)[0]
        assert pixels is not None
        # The JPEG 2000 decoder outputs RGB only if the stream has a component transform or chroma
        # subsampling, so other YCbCr streams are converted here.
        if (
            is_tagged_ycbcr
            and data.startswith(JPEG2000_START)
            and (is_aperio_ycbcr or not color_space.has_component_transform(data))
            and not color_space.is_subsampled_jpeg2000(data)
        ):
            return color_space.convert_ycbcr(pixels[0])
        return pixels[0]

    return decode_block


def _make_strict_jpeg_codec(
    page: TiffPage, lenient_codec: Codec | None, height: int = 0, width: int = 0
) -> Codec:
    """Create a JPEG decoder that raises ValueError for a corrupt stream.

    `lenient_codec` would silently fill the corrupt part with gray, so it is used only for streams
    whose error matches `BENIGN_JPEG_ERRORS`. A nonzero `height` and `width` reduce the output.
    """
    is_tagged_rgb, tables = page.photometric == PHOTOMETRIC.RGB, (page.jpegtables or b"")[2:-2]

    def decode_block(data: bytes, index: int) -> Any:
        segments = tables + data[2:]
        try:
            is_rgb = is_tagged_rgb and not color_space.is_ycbcr_jpeg(JPEG_START + segments)
            stream = JPEG_START + (ADOBE_RGB_MARKER if is_rgb else b"") + segments
            return simplejpeg.decode_jpeg(stream, "RGB", False, False, height, width, strict=True)
        except ValueError as error:
            if lenient_codec is None or not BENIGN_JPEG_ERRORS.search(str(error)):
                raise
        return lenient_codec(data, index)

    return decode_block
