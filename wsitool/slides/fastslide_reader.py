"""Reading of VSI, iSyntax and JPEG XR CZI slides with `fastslide`, which is an extra."""

import os
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import fastslide
import numpy as np
from numpy.typing import NDArray

from wsitool.errors import DamagedPixelsError, InputError, SetupError
from wsitool.slides.metadata import MULTIPLE_SCENES_MESSAGE, ImageSummary, find_scenes
from wsitool.slides.pyramid import Pyramid
from wsitool.slides.stored_level import StoredLevel, build_rgb_levels

BLOCK_SIZE = 1024  # pixels
CACHE_BYTES = 128 << 20  # for the file's own tiles, which may be larger than a block
# fastslide opens a VSI slide without the images that it cannot parse, and counts them here.
SKIPPED_IMAGES_PROPERTY = "olympus_vsi.skipped_stacks"


def open_fastslide_pyramid(path: Path) -> Pyramid:
    """Open the one brightfield scene at `path`. Raise InputError if it has none, or several."""
    if os.getpid() != _get_first_process_id():
        raise SetupError(
            "fastslide would hang in a fork of a process that has used it; start the workers with "
            'multiprocessing_context="forkserver" or "spawn"'
        )
    with ExitStack() as on_failure:
        try:
            file = fastslide.FastSlide.from_file_path(path.absolute(), cache=CACHE_BYTES)
        except RuntimeError as error:
            raise _make_unreadable_error(_format_cause(error)) from error
        on_failure.callback(file.close)
        if file.properties.get(SKIPPED_IMAGES_PROPERTY):
            raise _make_unreadable_error("one of its .ets files cannot be parsed")
        images = [file.images[index] for index in range(len(file.images))]
        summaries = [
            ImageSummary(image.name, image.dimensions, image.mpp if image.mpp[0] else None)
            for image in images
        ]
        index, *other_scenes = find_scenes(summaries)
        if other_scenes:
            raise InputError(MULTIPLE_SCENES_MESSAGE)
        image = images[index]
        if (image.z_count, image.t_count) != (1, 1) or image.num_channels != 3:
            raise InputError(
                f"the image has {image.num_channels} channels, {image.z_count} focal planes and "
                f"{image.t_count} time points, not one plane of RGB; export a brightfield image"
            )
        stored_levels = [_FastslideLevel(image, level) for level in range(image.level_count)]
        levels = build_rgb_levels(stored_levels, _is_rgb8(image))
        on_failure.pop_all()
    return Pyramid(
        file.format.lower(),
        "fastslide",
        levels,
        list(image.level_downsamples),
        file.close,
        summaries[index].mpp,
        has_icc_profile=file.icc_profile is not None,
    )


@cache
def _get_first_process_id() -> int:
    """Return the id of the process that owns fastslide's threads, which a fork does not inherit."""
    return os.getpid()


def _is_rgb8(image: Any) -> bool:
    """Return whether `image` is stored as 8-bit color, which only a decoded region reveals."""
    with suppress(RuntimeError):
        pixel = image.read_region((0, 0), 0, (1, 1))
        return bool(pixel.format == fastslide.ImageFormat.RGB and pixel.dtype == "uint8")
    return False


class _FastslideLevel(StoredLevel):
    def __init__(self, image: Any, level: int) -> None:
        super().__init__(image.level_dimensions[level], (BLOCK_SIZE, BLOCK_SIZE))
        self._image, self._level = image, level

    def read_raw_block(self, column: int, row: int) -> NDArray[Any]:
        left, top = column * BLOCK_SIZE, row * BLOCK_SIZE  # in this level's pixels
        size = min(BLOCK_SIZE, self.size[0] - left), min(BLOCK_SIZE, self.size[1] - top)
        try:
            region = self._image.read_region((left, top), self._level, size)
        except RuntimeError as error:
            cause = _format_cause(error)
            raise DamagedPixelsError(f"a stored tile cannot be decoded ({cause})") from error
        return np.asarray(region.to_interleaved().numpy())


def _make_unreadable_error(cause: str) -> InputError:
    return InputError(
        f"the slide is damaged, or is a variant that fastslide cannot read ({cause}); copy it "
        "again, or convert it to OME-TIFF"
    )


def _format_cause(error: RuntimeError) -> str:
    """Return fastslide's message without the C++ stack trace that follows it."""
    return str(error).partition("\n")[0]
