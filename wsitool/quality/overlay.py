"""The per-slide image of `qc`: the overview with the tissue and its defects marked."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from wsitool.slides.level import Pixels
from wsitool.tissue.morphology import BinaryImage
from wsitool.tissue.preview import TISSUE_COLOR, draw_contour, scale_overview

OVERLAY_SIZE = 640  # pixels on the longer edge
LEGEND_COLORS = {
    "tissue": TISSUE_COLOR,
    "ink": (255, 130, 0),
    "fold": (0, 200, 255),
    "coverslip edge": (0, 60, 220),
    "second stain": (230, 0, 230),
    "blurred tile": (230, 0, 0),
}


def draw_quality_overlay(
    overview: Pixels, masks: Mapping[str, BinaryImage], blurred_centers: NDArray[np.float64]
) -> Image.Image:
    """Draw the contours of `masks`, keyed by legend name, and a dot on each blurred tile.

    `blurred_centers` [n, 2] holds x and y as fractions of the overview's width and height.
    """
    image = scale_overview(overview, OVERLAY_SIZE / max(overview.shape[:2]))
    for name, mask in masks.items():
        draw_contour(image, mask, LEGEND_COLORS[name], 2)
    for center in (blurred_centers * image.size).tolist():
        ImageDraw.Draw(image).circle(center, 6, LEGEND_COLORS["blurred tile"], "white", 2)
    return image
