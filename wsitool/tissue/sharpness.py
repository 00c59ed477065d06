"""Focus measurement on tiles at `SHARPNESS_MPP`."""

import math
from itertools import pairwise

import cv2
import numpy as np

from wsitool.slides.level import Pixels
from wsitool.tissue.background import MIN_STAIN_CHROMA

SHARPNESS_MPP = 0.5  # a coarser slide is measured at its native resolution
# In pixels. Differences of consecutive blurs give the fine, middle and coarse frequency bands.
GAUSSIAN_SIGMAS = (0.7, 1.5, 4.0, 10.0)
MIN_CONTRAST = 1.0  # standard deviation of a band, in gray levels; a lower value may be only noise
QUANTIZATION_NOISE = 0.35  # gray levels in the fine band, from rounding and compression
MIN_SHARPNESS = 0.32  # the score after a Gaussian blur of about 0.8 µm; real scans score 0.4 to 0.8
MIN_NUCLEAR_CONTRAST_RATIO = 0.5  # middle / coarse contrast; even a single sharp edge exceeds it


def compute_sharpness(tile: Pixels) -> float:
    """Return the contrast of `tile` at chromatin scale divided by its contrast at nucleus scale.

    The ratio is independent of stain intensity. Return 0 if even the nuclei are blurred out,
    because any fine contrast is then camera noise. Return NaN if `tile` contains only background.
    """
    gray = cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY).astype(np.float32)
    margin = min(8, min(gray.shape) // 4)  # excludes the filters' border reflection
    interior = np.s_[margin : gray.shape[0] - margin, margin : gray.shape[1] - margin]
    blurs = (cv2.GaussianBlur(gray, (0, 0), sigma)[interior] for sigma in GAUSSIAN_SIGMAS)
    fine, middle, coarse = (float((first - second).std()) for first, second in pairwise(blurs))
    if middle < MIN_CONTRAST:
        has_tissue = np.ptp(cv2.mean(tile)[:3]) > MIN_STAIN_CHROMA or coarse > MIN_CONTRAST
        return 0.0 if has_tissue else math.nan
    if middle <= MIN_NUCLEAR_CONTRAST_RATIO * coarse:
        return 0.0
    return math.sqrt(max(0, fine**2 - QUANTIZATION_NOISE**2)) / middle


def is_blurred(tile: Pixels) -> bool:
    return compute_sharpness(tile) < MIN_SHARPNESS
