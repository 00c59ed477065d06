"""Per-pixel features of a slide overview: optical density, color, texture and straight lines."""

from functools import reduce

import cv2
import numpy as np

from wsitool.slides.level import Pixels
from wsitool.tissue import morphology
from wsitool.tissue.background import compute_optical_density, estimate_background_color, find_fill
from wsitool.tissue.morphology import BinaryImage, FloatImage, apply_box_filter, resize_image
from wsitool.tissue.pens import pack_pen_masks

SMOOTHING_UM = 24.0  # a few cells wide, which suppresses scanner noise
TEXTURE_RADIUS_UM = 24.0
FILL_MARGIN = 2  # pixels
MAX_BACKGROUND_DENSITY = 0.05  # a pixel up to this optical density may be glass
MIN_FOREGROUND_DENSITY = 0.1  # a pixel above this optical density is not glass
# A stained pixel has a lower ratio of min to max channel density. Dust, shadows and coverslip
# edges are nearly gray, so their ratio is higher.
MAX_STAIN_CHANNEL_RATIO = 0.8
NOISE_MULTIPLIER = 7  # converts the mean negative deviation to three standard deviations
QUANTIZATION_NOISE = 2.4  # gray levels, from rounding and compression
MIN_MEMBRANE_FRACTION = 0.02  # a membrane's minimum contrast / mean density of the stained tissue
LINE_RADIUS_UM = 300.0
MIN_LINE_COHERENCE = 0.75  # structure tensor coherence, which is near 0 for tissue
MIN_LINE_GRADIENT = 0.02  # Sobel gradient of the optical density
MAX_INK_ROUGHNESS = 0.015  # ink on glass has at most this `Appearance.roughness`
MIN_TISSUE_ROUGHNESS = 0.035  # nearly all tissue is rougher than this value
TEXTURED_ROUGHNESS = 0.06  # most tissue is rougher than this value
MIN_CLIPPED_DENSITY = 2.0  # above this optical density, stray light reduces a channel's contrast
MIN_UNCLIPPED_DENSITY = 0.5  # lower bound of the divisor of a pale channel, which is mostly noise


class Appearance:
    """Feature maps [rows, columns] of an RGB overview, relative to its background color.

    Attributes:
        density: Smoothed optical density of the most absorbed channel.
        roughness: Fine detail divided by density, which is independent of section thickness.
        is_stained: The chroma exceeds `min_stain`, and the pixel is not nearly gray.
        is_saturated: Like `is_stained`, with the threshold 3 × `min_stain`.
        is_speck: The pixel is darker than its neighbors by more than the noise level, as nuclei,
            membranes and dust are.
        is_strong_speck: Like `is_speck`, with twice the threshold.
        is_line: The pixel belongs to a straight structure, such as a coverslip edge.
        pen_bits: The output of `pack_pen_masks`.
        fill_margin: Pixels that resampling and compression blend with the unscanned area, or None
            if there is no such area.
    """

    def __init__(self, image: Pixels, mpp: float, min_stain: float) -> None:
        shape = image.shape[:2]
        self.image, self.mpp = image, mpp
        self.background_color = estimate_background_color(image)
        self.density, self.roughness = np.empty(shape, np.float32), np.empty(shape, np.float32)
        self.is_stained, self.is_saturated = np.empty(shape, bool), np.empty(shape, bool)
        self.pen_bits = np.empty(shape, np.uint16)
        raw_density, detail = np.empty(shape, np.float32), np.empty(shape, np.float32)

        fill = find_fill(image, self.background_color)
        self.fill_margin = morphology.dilate_mask(fill, FILL_MARGIN) & ~fill if fill.any() else None
        if self.fill_margin is not None:
            fill |= self.fill_margin
        self._texture_radius = radius = max(2, round(TEXTURE_RADIUS_UM / mpp))
        smoothing_radius = (SMOOTHING_UM / mpp - 1) / 2
        for rows, padded_rows, inner_rows in morphology.iterate_bands(shape, margin=2 * radius + 2):
            channels = compute_optical_density(image[padded_rows], self.background_color)
            for channel in channels if self.fill_margin is not None else ():
                channel[fill[padded_rows]] = 0
            band_density = reduce(np.maximum, channels)
            band_detail = compute_fine_detail(band_density)
            channels = [apply_box_filter(channel, smoothing_radius) for channel in channels]
            for channel in channels:
                cv2.threshold(channel, 0, 0, cv2.THRESH_TOZERO, channel)
            max_density = reduce(np.maximum, channels)
            mean_detail = apply_box_filter(np.abs(band_detail), radius)[inner_rows]
            mean_density = apply_box_filter(max_density, radius)[inner_rows]
            np.divide(mean_detail, mean_density + MAX_BACKGROUND_DENSITY, out=self.roughness[rows])
            raw_density[rows], detail[rows] = band_density[inner_rows], band_detail[inner_rows]
            channels = [channel[inner_rows] for channel in channels]
            min_density, max_density = reduce(np.minimum, channels), max_density[inner_rows]
            self.density[rows], chroma = max_density, max_density - min_density
            has_color = min_density < MAX_STAIN_CHANNEL_RATIO * max_density
            self.is_stained[rows] = has_color & (chroma > min_stain)
            self.is_saturated[rows] = has_color & (chroma > 3 * min_stain)
            self.pen_bits[rows] = pack_pen_masks(channels, min_density, max_density)

        # Specks are only dark but noise is symmetric, so estimate the noise from bright deviations.
        background_detail = detail[::7][self.density[::7] < MAX_BACKGROUND_DENSITY]
        noise = -background_detail.clip(max=0).sum() / max(1, len(background_detail))
        stain_densities = self.density[::7][self.is_saturated[::7]]
        min_membrane = MIN_MEMBRANE_FRACTION * stain_densities.sum() / max(1, len(stain_densities))
        quantization = QUANTIZATION_NOISE / self.background_color.min()
        threshold = max(min_stain / 4, NOISE_MULTIPLIER * noise, quantization, min_membrane)
        self.is_speck, self.is_strong_speck = detail > threshold, detail > 2 * threshold
        del detail
        self.is_line = _find_lines(raw_density, mpp)

    def compute_unclipped_roughness(self) -> FloatImage:
        """Return `roughness`, raised to that of the least absorbed channel in very dense areas.

        A thick section transmits almost none of the most absorbed channel, which hides its texture.
        """
        roughness, radius = self.roughness.copy(), self._texture_radius
        for rows, padded_rows, inner_rows in morphology.iterate_bands(roughness.shape, radius + 2):
            if not (is_clipped := self.density[rows] > MIN_CLIPPED_DENSITY).any():
                continue
            channels = compute_optical_density(self.image[padded_rows], self.background_color)
            density = reduce(np.minimum, channels)
            detail = apply_box_filter(np.abs(compute_fine_detail(density)), radius)[inner_rows]
            detail /= apply_box_filter(density, radius)[inner_rows].clip(MIN_UNCLIPPED_DENSITY)
            np.maximum(roughness[rows], detail, out=roughness[rows], where=is_clipped)
        return roughness

    def find_textured_foreground(self, margin: int) -> BinaryImage:
        """Return the textured pixels that lie at least `margin` pixels inside the foreground."""
        interior = morphology.erode_mask(self.density > MIN_FOREGROUND_DENSITY, margin)
        return (self.roughness > TEXTURED_ROUGHNESS) & interior


def compute_fine_detail(density: FloatImage) -> FloatImage:
    """Subtract the 5 × 5 median from `density`. The result is 0 at step edges and smooth ramps."""
    return np.asarray(density - cv2.medianBlur(density, 5), np.float32)


def _find_lines(density: FloatImage, mpp: float) -> BinaryImage:
    """Find areas of parallel gradients, such as pen strokes, cracks and coverslip edges.

    To save memory, this overwrites `density`.
    """
    step = max(1, round(LINE_RADIUS_UM / mpp / 4))
    coarse_shape = tuple(-(-length // step) for length in density.shape)
    dx, dy = (cv2.Sobel(density, cv2.CV_32F, *order) for order in ((1, 0), (0, 1)))
    xy, xx, yy = (
        apply_box_filter(resize_image(np.multiply(*factors, out=density), coarse_shape), 4)
        for factors in ((dx, dy), (dx, dx), (dy, dy))
    )
    is_line = np.hypot(xx - yy, 2 * xy) > MIN_LINE_COHERENCE * (xx + yy) + MIN_LINE_GRADIENT**2
    return resize_image(is_line, density.shape)
