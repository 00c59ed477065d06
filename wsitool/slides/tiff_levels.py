"""TIFF pages as pyramid levels. tifffile locates the blocks, and each is decoded separately."""

import threading
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from wsitool.errors import DamagedPixelsError
from wsitool.slides.level import Level
from wsitool.slides.stored_level import StoredLevel, build_rgb_levels
from wsitool.slides.tiff_codecs import (
    JPEG2000_COMPRESSIONS,
    has_half_size_codec,
    make_codec,
    make_half_size_codec,
)

Planes = Sequence[Any]  # the pages of one level: one RGB page, or one page per channel


def is_decodable(page: Any) -> bool:
    return (
        page.dtype in (np.uint8, np.uint16)
        and page.imagedepth == 1
        and page.compression in tifffile.TIFF.DECOMPRESSORS
        and page.compression != COMPRESSION.OJPEG
    )


def is_rgb(page: Any) -> bool:
    """Return whether `page` decodes to RGB or RGBA."""
    decodes_to_rgb = page.photometric == PHOTOMETRIC.RGB or (
        page.photometric == PHOTOMETRIC.YCBCR
        and page.compression in (COMPRESSION.JPEG, *JPEG2000_COMPRESSIONS)
    )
    return decodes_to_rgb and page.samplesperpixel in (3, 4) and is_decodable(page)


def build_levels(pyramid: Sequence[Planes]) -> list[Level]:
    """Build an 8-bit RGB level from each entry of `pyramid`, which is ordered finest first."""
    lock = threading.Lock()
    stored_levels = [_TiffLevel(planes, lock) for planes in pyramid]
    base_page = pyramid[0][0].keyframe
    is_rgb8 = base_page.dtype == np.uint8 and is_rgb(base_page)
    levels = build_rgb_levels(stored_levels, is_rgb8, is_aperio=base_page.parent.is_svs)
    for level, stored_level, planes in zip(levels, stored_levels, pyramid, strict=True):
        if is_rgb8 and has_half_size_codec(planes[0].keyframe) and stored_level.is_complete():
            level.half_level = _HalfSizeLevel(planes, lock).build_level()
    return levels


class _TiffLevel(StoredLevel):
    def __init__(self, planes: Planes, lock: threading.Lock) -> None:
        """Wrap `planes`. `lock` guards the file position, and is shared by all levels."""
        page = planes[0].keyframe
        strip_size = page.imagewidth, page.rowsperstrip
        block_size = (page.tilewidth, page.tilelength) if page.is_tiled else strip_size
        super().__init__((page.imagewidth, page.imagelength), block_size)
        sample_count = page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1
        self._sample_grid_shape = sample_count, *self.grid_shape
        self._file, self._lock = page.parent.filehandle, lock
        self._planes = [(plane, make_codec(plane.keyframe)) for plane in planes]
        self.has_alpha = EXTRASAMPLE.UNSPECIFIED not in page.extrasamples

    def is_complete(self) -> bool:
        return all(0 not in plane.databytecounts for plane, _ in self._planes)

    def get_stored_block_mask(self) -> NDArray[np.bool_]:
        shape = self._sample_grid_shape
        lengths = [np.resize(plane.databytecounts, shape) for plane, _ in self._planes]
        return np.asarray(np.all(lengths, axis=(0, 1)))

    def read_raw_block(self, column: int, row: int) -> NDArray[Any] | None:
        sample_count, row_count, column_count = self._sample_grid_shape
        width = min(self.block_size[0], self.size[0] - column * self.block_size[0])
        height = min(self.block_size[1], self.size[1] - row * self.block_size[1])
        parts = []
        for (plane, decode), sample in product(self._planes, range(sample_count)):
            index = (sample * row_count + row) * column_count + column
            if not (length := plane.databytecounts[index]):
                return None
            with self._lock:
                self._file.seek(plane.dataoffsets[index])
                data = self._file.read(length)
            try:
                part = decode(data, index)
            except (ValueError, RuntimeError) as error:
                raise DamagedPixelsError(f"a stored tile is damaged ({error})") from error
            if len(part) < height or part.shape[1] < width:
                raise DamagedPixelsError("a stored tile is damaged (it is too small)")
            parts.append(part[:height, :width])
        return parts[0] if len(parts) == 1 else np.dstack(parts)


class _HalfSizeLevel(_TiffLevel):
    """The same grid of blocks, each decoded at half its width and height."""

    def __init__(self, planes: Planes, lock: threading.Lock) -> None:
        super().__init__(planes, lock)
        self.size = -(-self.size[0] // 2), -(-self.size[1] // 2)
        self.block_size = self.block_size[0] // 2, self.block_size[1] // 2
        self._planes = [(plane, make_half_size_codec(plane.keyframe)) for plane in planes]
