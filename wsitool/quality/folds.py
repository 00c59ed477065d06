"""Detection of tissue folds: elongated bands with about twice the optical density in each channel.

Dense nuclei are dark too, but they differ in color from the surrounding tissue.
"""

from functools import reduce

import cv2
import numpy as np

from wsitool.slides.level import Pixels
from wsitool.tissue import morphology
from wsitool.tissue.appearance import MIN_FOREGROUND_DENSITY
from wsitool.tissue.background import compute_optical_density
from wsitool.tissue.morphology import BinaryImage, FloatImage

FOLD_MPP = 16.0
NEIGHBORHOOD_UM = 600.0  # window size: more than twice the width of the widest fold
# Minimum optical density in a fold's center and at its edge, relative to the neighborhood's median.
MIN_CORE_RATIO, MIN_EDGE_RATIO = 1.5, 1.3
MAX_CHANNEL_IMBALANCE = 1.35  # the largest channel's density ratio divided by the smallest's
MIN_ELONGATION = 5
MIN_FOLD_UM2 = 15_000.0


def find_folds(
    image: Pixels, mask: BinaryImage, background_color: FloatImage, mpp: float
) -> BinaryImage:
    """Return the part of the tissue `mask` that is folded. `image` is an RGB overview at `mpp`."""
    step = max(1, round(FOLD_MPP / mpp))
    tissue, mpp = mask[::step, ::step], mpp * step
    image = morphology.resize_image(image, tissue.shape)
    median_image = cv2.medianBlur(image, max(3, round(NEIGHBORHOOD_UM / mpp) | 1))
    channels = compute_optical_density(image, background_color)
    medians = compute_optical_density(np.asarray(median_image, np.uint8), background_color)
    density, offset = reduce(np.maximum, channels), MIN_FOREGROUND_DENSITY / 2
    if not (tissue_densities := density[tissue & (density > MIN_FOREGROUND_DENSITY)]).size:
        return np.zeros_like(mask)
    ratios = [
        (morphology.apply_box_filter(channel, 1) + offset) / (median.clip(0) + offset)
        for channel, median in zip(channels, medians, strict=True)
    ]
    min_ratio, max_ratio = reduce(np.minimum, ratios), reduce(np.maximum, ratios)
    cores = tissue & (min_ratio > MIN_CORE_RATIO) & (max_ratio < MAX_CHANNEL_IMBALANCE * min_ratio)
    # Compare with the whole tissue too, since a strand beside a lumen is denser only locally.
    cores &= density > MIN_CORE_RATIO * np.median(tissue_densities)
    cores &= reduce(np.maximum, medians) > np.median(tissue_densities) / 2
    cores = morphology.open_mask(morphology.close_mask(cores, 2), 1)
    components = morphology.ConnectedComponents(cores)
    is_fold = (components.areas * mpp**2 > MIN_FOLD_UM2) & (components.elongations > MIN_ELONGATION)
    folds = morphology.dilate_mask(components.to_mask(is_fold), 2) & (min_ratio > MIN_EDGE_RATIO)
    return np.asarray(morphology.resize_image(folds, mask.shape) & mask)
