"""YCbCr detection from the header of a compressed tile, since container tags are often wrong."""

import numpy as np
import simplejpeg

from wsitool.slides.level import Pixels

JPEG_START, JPEG2000_START = b"\xff\xd8", b"\xff\x4f"  # start markers of raw codestreams (not JP2)
# Adobe's JPEG marker that declares RGB. Aperio omits it, so decoders would assume YCbCr.
ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
# The JPEG 2000 COD marker, and the byte offset from that marker to the component transform flag.
CODING_STYLE_MARKER, TRANSFORM_OFFSET = b"\xff\x52", 8
CHROMA_SUBSAMPLING_BYTES = slice(46, 48)  # XRsiz and YRsiz of a codestream's component 1
YCBCR_TO_RGB = (1, 0, 1.402, -179.456, 1, -0.34414, -0.71414, 135.46, 1, 1.772, 0, -226.816)


def convert_ycbcr(pixels: Pixels) -> Pixels:
    """Convert full-range YCbCr [rows, columns, 3] to RGB."""
    from PIL import Image  # imported lazily: a command on feature files imports this module too

    return np.asarray(Image.fromarray(pixels).convert("RGB", YCBCR_TO_RGB))


def is_ycbcr_jpeg(stream: bytes) -> bool:
    """Return whether a JFIF marker, an Adobe marker or subsampling identifies a JPEG as YCbCr."""
    header = JPEG_START + ADOBE_RGB_MARKER + stream[2:]  # the stream's markers take precedence
    try:
        *_, color_space, subsampling = simplejpeg.decode_jpeg_header(header, strict=False)
    except KeyError:  # a subsampling that simplejpeg has no name for
        return True
    return bool(color_space == "YCbCr" or subsampling != "444")


def is_subsampled_jpeg2000(stream: bytes) -> bool:
    return stream[CHROMA_SUBSAMPLING_BYTES] != b"\1\1"


def has_component_transform(stream: bytes) -> bool:
    """Return whether decoding a JPEG 2000 codestream includes the transform to RGB."""
    offset = len(JPEG2000_START)
    while offset < len(stream) and not stream.startswith(CODING_STYLE_MARKER, offset):
        offset += 2 + int.from_bytes(stream[offset + 2 : offset + 4])
    return stream.startswith(b"\1", offset + TRANSFORM_OFFSET)
