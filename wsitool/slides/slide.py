"""An open slide: its metadata, and its pixels at any resolution."""

import math
from itertools import pairwise, product
from pathlib import Path
from typing import Self

import cykooz_resizer as resizer
import numpy as np

from wsitool.errors import DamagedPixelsError, InputError
from wsitool.recipes import Interpolation, is_plausible_mpp
from wsitool.slides import identity
from wsitool.slides.identity import Box, SlideInfo
from wsitool.slides.level import BlockSet, Pixels, Size
from wsitool.utils.parallel import locked_cached_property

SCALE_TOLERANCE = 0.02  # relative difference up to which two resolutions count as equal
MAX_OVERVIEW_UPSAMPLING = (
    1.3  # the largest factor by which `read_overview` upsamples a coarse level
)
OVERVIEW_CHUNK_SIZE = 4096, 512  # the largest (width, height) that an overview reads at once
MAX_SLIDE_SIZE = 1_000_000  # pixels: 125 mm at 0.125 mpp
FILTERS = {
    "bilinear": resizer.ResizeAlg.convolution(resizer.FilterType.bilinear),
    "bicubic": resizer.ResizeAlg.convolution(resizer.FilterType.catmull_rom),
}


class Slide:
    """A slide file in any supported format. Reading is thread-safe."""

    def __init__(self, path: Path, mpp: float | None = None) -> None:
        """Open `path`. `mpp` overrides the resolution in its metadata."""
        # Imported lazily, because a command whose inputs are feature files opens no slide.
        from wsitool.slides.formats import open_pyramid

        self.path, self._mpp, self.pyramid = path, mpp, open_pyramid(path)
        self.is_synthetic = self.pyramid.description.startswith(identity.SYNTHETIC_MARKER)
        self.width, self.height = self.pyramid.levels[0].size
        # Level-0 blocks that `read_overview` could not decode and replaced with background.
        self.damaged_blocks: BlockSet = set()
        if max(self.width, self.height) > MAX_SLIDE_SIZE:
            self.close()
            raise InputError(
                f"the slide has {self.width:,} × {self.height:,} pixels, over the limit of "
                f"{MAX_SLIDE_SIZE:,} on each side"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.pyramid.close()
        self.pyramid.levels.clear()  # frees the levels' block caches

    @locked_cached_property
    def info(self) -> SlideInfo:
        """The slide's metadata. Raises InputError if the resolution is missing or invalid."""
        return SlideInfo(
            id=identity.parse_slide_id(self.path.name),
            path=self.path.absolute(),
            fingerprint=identity.compute_fingerprint(self.path),
            mpp=self._mpp or self._get_validated_mpp(),
            width=self.width,
            height=self.height,
            bounds=self.pyramid.bounds or Box(0, 0, self.width, self.height),
            synthetic=self.is_synthetic,
            orientation=self.pyramid.orientation,
        )

    def _get_validated_mpp(self) -> float:
        hint = "give its true resolution in µm per pixel with --slide-mpp"
        if self.pyramid.mpp is None:
            raise InputError(f"the slide states no resolution; {hint}")
        mpp_x, mpp_y = self.pyramid.mpp
        if not is_plausible_mpp(mpp_x):
            raise InputError(
                f"the slide states {mpp_x:g} mpp, which is not a plausible resolution; {hint}"
            )
        if not math.isclose(mpp_x, mpp_y, rel_tol=SCALE_TOLERANCE):
            raise InputError(
                f"the slide's pixels are not square ({mpp_x:g} × {mpp_y:g} µm); if the file is "
                f"wrong about that, {hint}"
            )
        return mpp_x

    def select_level(self, downsample: float) -> int:
        """Return the coarsest level whose downsample factor does not exceed `downsample`."""
        limit = downsample * (1 + SCALE_TOLERANCE)
        return max(0, sum(factor <= limit for factor in self.pyramid.downsamples) - 1)

    def read_region(
        self, box: Box, level: int, size: Size, interpolation: Interpolation = "bilinear"
    ) -> Pixels:
        """Read `box` (level-0 pixels) from `level` as RGB, resized to `size` (width, height).

        The resize is antialiased. If the region is damaged, it is read from a finer level.
        """
        try:
            return self._read_resized(box, level, size, interpolation)
        except DamagedPixelsError:
            if level == 0:
                raise
            return self.read_region(box, level - 1, size, interpolation)

    def read_overview(self, box: Box, size: Size, level: int | None = None) -> Pixels:
        """Read `box` (level-0 pixels) as RGB, resized to `size` (width, height).

        Reading in chunks bounds the memory use for a slide without reduced levels.
        """
        step_x, step_y = box.width / size[0], box.height / size[1]
        level = self.select_level(step_x * MAX_OVERVIEW_UPSAMPLING) if level is None else level
        reduction = step_x / self.pyramid.downsamples[level]
        columns, rows = (
            pairwise([*range(0, length, max(1, int(max_length / reduction))), length])
            for length, max_length in zip(size, OVERVIEW_CHUNK_SIZE, strict=True)
        )
        pixels = np.empty((size[1], size[0], 3), np.uint8)
        for (top, bottom), (left, right) in product(rows, columns):
            chunk_size = right - left, bottom - top
            corner = box.x + left * step_x, box.y + top * step_y
            chunk_box = Box(*corner, chunk_size[0] * step_x, chunk_size[1] * step_y)
            try:
                chunk = self._read_resized(chunk_box, level, chunk_size, "bilinear", is_chunk=True)
            except DamagedPixelsError:
                chunk = self.read_overview(chunk_box, chunk_size, level - 1)
            pixels[top:bottom, left:right] = chunk
        return pixels

    def _read_resized(
        self, box: Box, level: int, size: Size, interpolation: Interpolation, is_chunk: bool = False
    ) -> Pixels:
        """Read `box` (level-0 pixels) from `level` and resize it to `size`.

        If `is_chunk` is true, `box` is one chunk of an overview. A margin is then read around `box`
        so that adjacent chunks join without seams, and undecodable level-0 blocks are added to
        `self.damaged_blocks` instead of raising DamagedPixelsError.
        """
        source, downsample = self.pyramid.levels[level], self.pyramid.downsamples[level]
        x, y, width, height = (value / downsample for value in box)
        left, top = math.floor(x), math.floor(y)
        right, bottom = math.ceil(x + width), math.ceil(y + height)
        if is_chunk:
            margin = math.ceil(width / size[0])
            left, top = (min(edge, max(0, edge - margin)) for edge in (left, top))
            right = max(right, min(source.size[0], right + margin))
            bottom = max(bottom, min(source.size[1], bottom + margin))
        damaged_blocks = self.damaged_blocks if is_chunk and level == 0 else None
        pixels = source.read_region(left, top, right - left, bottom - top, damaged_blocks)
        if (x, y, width, height) == (left, top, *size) and pixels.shape[1::-1] == size:
            return pixels
        return _resize_crop(pixels, Box(x - left, y - top, width, height), size, interpolation)


def _resize_crop(pixels: Pixels, box: Box, size: Size, interpolation: Interpolation) -> Pixels:
    """Crop `pixels` to `box` and resize the crop to `size` (width, height).

    The result is within one gray level of Pillow's, and is computed six times as fast.
    """
    height, width, _ = pixels.shape
    crop_size = min(box.width, width - box.x), min(box.height, height - box.y)
    crop_box = resizer.CropBox(box.x, box.y, *crop_size)
    result = resizer.ImageData(*size, resizer.PixelType.U8x3)
    source = resizer.ImageData(width, height, resizer.PixelType.U8x3, pixels.tobytes())
    options = resizer.ResizeOptions(FILTERS[interpolation], crop_box=crop_box)
    resizer.Resizer().resize(source, result, options)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(size[1], size[0], 3)
