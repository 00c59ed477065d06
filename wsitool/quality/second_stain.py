"""Detection of a separate section with another stain, such as the control on an IHC slide."""

from functools import reduce

import numpy as np

from wsitool.slides.level import Pixels
from wsitool.tissue import morphology
from wsitool.tissue.appearance import MAX_STAIN_CHANNEL_RATIO, MIN_FOREGROUND_DENSITY
from wsitool.tissue.background import compute_optical_density
from wsitool.tissue.fragments import label_fragments
from wsitool.tissue.ink import FRINGE_UM
from wsitool.tissue.mask import UM2_PER_MM2
from wsitool.tissue.morphology import BinaryImage, FloatImage

SAMPLING_MPP = 24.0
MIN_STAINED_MM2 = 0.1  # a fragment with a smaller stained area may be dirt
MIN_GAP_UM = 1000.0  # pieces of one specimen, and the cores of an array, are closer together
MIN_COLOR_DIFFERENCE = 0.5  # between two fragments, in one color's fraction of the stained area
MIN_EOSIN_RATIO = 1.25  # green / red optical density, which is near 1.1 for hematoxylin alone


def find_second_stain(
    image: Pixels, mask: BinaryImage, ink: BinaryImage, background_color: FloatImage, mpp: float
) -> BinaryImage:
    """Return the distant fragments of the tissue `mask` that are stained unlike the largest one.

    `image` is an RGB overview [rows, columns, 3] at `mpp`, in the same frame as `mask` and `ink`.
    """
    step = max(1, round(SAMPLING_MPP / mpp))
    grid, mpp = np.s_[::step, ::step], mpp * step
    labels = label_fragments(mask[grid], mpp)
    if labels.max() < 2:
        return np.zeros_like(mask)
    is_sampled = mask[grid] & ~morphology.dilate_mask(ink[grid], FRINGE_UM / mpp)
    color_masks = _classify_stain_colors(np.ascontiguousarray(image[grid]), background_color)
    color_areas = np.column_stack(
        [
            np.bincount(labels[is_sampled & color], minlength=labels.max() + 1)
            for color in color_masks
        ]
    )
    stained_areas = color_areas.sum(axis=1)
    is_section = stained_areas * mpp**2 >= MIN_STAINED_MM2 * UM2_PER_MM2
    fractions = color_areas / stained_areas[:, None].clip(1)
    main_label = (np.bincount(labels.ravel()) * is_section).argmax()
    differences = np.abs(fractions - fractions[main_label]).max(axis=1)
    is_different = is_section & (differences >= MIN_COLOR_DIFFERENCE)
    specimen = (is_section & ~is_different)[labels]
    is_different[labels[morphology.dilate_mask(specimen, MIN_GAP_UM / mpp)]] = False
    if not is_different.any():
        return np.zeros_like(mask)
    sections = morphology.dilate_mask(is_different[labels], 1)
    return np.asarray(morphology.resize_image(sections, mask.shape) & mask)


def _classify_stain_colors(image: Pixels, background_color: FloatImage) -> list[BinaryImage]:
    """Return the masks of brown (DAB), pink (eosin), and blue or green pixels. Gray is in none."""
    red, green, blue = channels = compute_optical_density(image, background_color)
    min_density, max_density = reduce(np.minimum, channels), reduce(np.maximum, channels)
    has_color = min_density < MAX_STAIN_CHANNEL_RATIO * max_density
    has_color &= max_density > MIN_FOREGROUND_DENSITY
    is_brown = has_color & (blue == max_density)
    is_pink = has_color & ~is_brown & (green > MIN_EOSIN_RATIO * red)
    return [is_brown, is_pink, has_color & ~is_brown & ~is_pink]
