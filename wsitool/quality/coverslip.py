"""Detection of a coverslip edge: a thin, dark, straight line.

Tissue has such lines too, but only a coverslip's continues over the glass to the scan's border.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsitool.slides.level import Pixels
from wsitool.tissue import morphology
from wsitool.tissue.background import compute_channel_range
from wsitool.tissue.morphology import BinaryImage, FloatImage

Points = NDArray[np.int64]  # [2, n]: rows and columns

EDGE_MPP = 32.0
MAX_EDGE_WIDTH_UM = 200.0  # a pen stroke is wider
MIN_CONTRAST = 0.06  # the fraction of light that the line absorbs in every channel
MIN_GLASS_BRIGHTNESS = 0.8  # relative to the background color; ink is darker
MAX_DEVIATION_UM = 50.0  # from a straight line
MIN_GLASS_LENGTH_UM, MIN_CROSSING_UM = 500.0, 300.0  # the line's length on glass, and on tissue
MIN_VISIBLE_FRACTION = 0.8  # of the line's length on glass, and of its length on tissue
MAX_CANDIDATE_COUNT = 100


class CoverslipEdge(NamedTuple):
    mask: BinaryImage  # a band along each edge, on the tissue or beside it
    crossing_mm: float  # the largest length of one edge that has tissue on both sides


def find_coverslip_edge(
    image: Pixels, mask: BinaryImage, background_color: FloatImage, mpp: float
) -> CoverslipEdge:
    """Find the coverslip's edges, and measure how far they cross the tissue `mask`.

    `image` is an RGB overview [rows, columns, 3] at `mpp`, in the same frame as `mask`.
    """
    step = max(1, round(EDGE_MPP / mpp))
    tissue, mpp = mask[::step, ::step], mpp * step
    radius = max(1, round(MAX_EDGE_WIDTH_UM / 2 / mpp))
    min_channel, max_channel = compute_channel_range(morphology.resize_image(image, tissue.shape))
    is_dark = max_channel < np.float32(1 - MIN_CONTRAST) * _erase_dark_lines(max_channel, radius)
    is_glass = (
        _erase_dark_lines(min_channel, radius) > MIN_GLASS_BRIGHTNESS * background_color.min()
    )
    is_glass &= ~morphology.dilate_mask(tissue, radius)
    is_near_dark = morphology.dilate_mask(is_dark, MAX_DEVIATION_UM / mpp)
    min_glass_length = max(2, round(MIN_GLASS_LENGTH_UM / mpp))

    def is_visible(points: Points, min_length: float) -> bool:
        is_long = points.shape[1] >= min_length
        return is_long and bool(is_near_dark[*points].mean() > MIN_VISIBLE_FRACTION)

    lines, crossing_length = np.zeros(tissue.shape, bool), 0
    for distance, angle in _find_candidate_lines(is_dark & is_glass, min_glass_length // 2):
        points = _sample_line(distance, angle, tissue.shape)
        if not is_visible(points[:, is_glass[*points]], min_glass_length):
            continue
        offset = (2 * radius * np.array([[math.sin(angle)], [math.cos(angle)]])).round().astype(int)
        left, right = (_get_pixels(tissue, points + sign * offset) for sign in (-1, 1))
        if is_visible(crossing := points[:, left & right], MIN_CROSSING_UM / mpp):
            lines[*points], crossing_length = True, max(crossing_length, crossing.shape[1])
        elif is_glass[*points].sum() >= min(tissue.shape) / 2:  # an edge beside the tissue
            lines[*points] = True
    if not lines.any():
        return CoverslipEdge(np.zeros_like(mask), 0.0)
    band = morphology.resize_image(morphology.dilate_mask(lines, radius), mask.shape)
    return CoverslipEdge(band, crossing_length * mpp / 1000)


def _find_candidate_lines(mask: BinaryImage, min_pixel_count: int) -> list[list[float]]:
    """Return the (distance, angle) of the Hough lines with the most true pixels of `mask`."""
    angle_step = 4 / math.hypot(*mask.shape)  # rounding shifts a line's ends by up to one pixel
    lines = cv2.HoughLines(mask.view(np.uint8), 1, angle_step, min_pixel_count)
    return [] if lines is None else list(lines.reshape(-1, 2)[:MAX_CANDIDATE_COUNT].tolist())


def _erase_dark_lines(channel: Pixels, radius: int) -> Pixels:
    """Replace the dark structures that are at most twice `radius` wide with their surroundings."""
    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    return np.asarray(cv2.morphologyEx(channel, cv2.MORPH_CLOSE, kernel), np.uint8)


def _sample_line(distance: float, angle: float, shape: tuple[int, ...]) -> Points:
    """Return the points at unit spacing along a Hough line, inside an image of `shape`."""
    offsets, sine, cosine = np.arange(-sum(shape), sum(shape)), math.sin(angle), math.cos(angle)
    points = np.stack([distance * sine + offsets * cosine, distance * cosine - offsets * sine])
    points = points.round().astype(np.int64)
    return np.asarray(points[:, ((points >= 0) & (shape > points.T).T).all(axis=0)])


def _get_pixels(mask: BinaryImage, points: Points) -> NDArray[np.bool_]:
    """Return `mask` at `points`, which are clipped to its shape."""
    return np.asarray(mask.ravel()[np.ravel_multi_index(tuple(points), mask.shape, mode="clip")])
