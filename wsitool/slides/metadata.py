"""The interpretation of metadata that several formats share: units, channels and scenes."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from wsitool.recipes import is_plausible_mpp
from wsitool.slides.level import Size

MppPair = tuple[float, float]  # µm per pixel in x and y

UM_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("µm", "μm", "um", r"\u00b5m", r"\u03bcm"), 1),
    **dict.fromkeys(("micron", "microns", "micrometer"), 1),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
    "inch": 25_400,
}
PRIMARIES = {"red": 0xFF0000, "green": 0x00FF00, "blue": 0x0000FF}  # channel names and colors
AUXILIARY_NAME = re.compile(r"(label|macro|thumbnail|overview|navigator)( image| \d+)?", re.I)
# An image below this fraction of the largest image's area is a thumbnail or label, not a scene.
MIN_SCENE_FRACTION = 1 / 4
MAX_SCENE_MPP = 1.5  # a finer image was scanned with a 10× objective or above, so it is a scene
MULTIPLE_SCENES_MESSAGE = "the file holds several scenes; export each as a separate file"


class ImageSummary(NamedTuple):
    """One of the images in a slide file."""

    name: str
    size: Size
    mpp: MppPair | None


def find_scenes(images: Sequence[ImageSummary]) -> list[int]:
    """Return the indices of the `images` that are scans of tissue, and not labels or overviews."""
    candidates = {
        index: image
        for index, image in enumerate(images)
        if not AUXILIARY_NAME.fullmatch(image.name)
    } or dict(enumerate(images))
    min_area = MIN_SCENE_FRACTION * max(math.prod(image.size) for image in candidates.values())

    def is_scene(image: ImageSummary) -> bool:
        if image.mpp and is_plausible_mpp(image.mpp[0]):
            return image.mpp[0] <= MAX_SCENE_MPP
        return math.prod(image.size) >= min_area

    return [index for index, image in candidates.items() if is_scene(image)] or [
        index for index, image in candidates.items() if math.prod(image.size) >= min_area
    ]


def find_rgb_order(names: Sequence[str], colors: Sequence[int]) -> list[int]:
    """Return the indices of the red, green and blue channels.

    Channels are identified by `names`, or else by `colors` (0xRRGGBB), or else by their order.
    """
    names = [name.lower() for name in names]
    if sorted(names) == sorted(PRIMARIES):
        return [names.index(name) for name in PRIMARIES]
    if sorted(colors) == sorted(PRIMARIES.values()):
        return [colors.index(color) for color in PRIMARIES.values()]
    return [0, 1, 2]


def has_same_aspect_ratio(size: Size, full_size: Size) -> bool:
    """Return whether `size` can result from downsampling `full_size`, allowing for rounding."""
    ratio = full_size[1] / full_size[0]
    # In a tall image, rounding the width by one pixel changes the height by several.
    return math.isclose(size[1], ratio * size[0], rel_tol=0.02, abs_tol=2 * max(1, ratio))
