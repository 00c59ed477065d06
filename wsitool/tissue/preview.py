"""Preview images that show a mask's contour on the slide overview."""

import numpy as np
from PIL import Image

from wsitool.slides.level import Pixels
from wsitool.tissue.morphology import BinaryImage, dilate_mask, erode_mask

PREVIEW_SIZE, MAX_SCALE = 1200, 4  # pixels on the longer edge, and the maximum upsampling factor
TISSUE_COLOR = (0, 190, 50)


def draw_mask_preview(overview: Pixels, mask: BinaryImage) -> Image.Image:
    """Draw the contour of `mask` on `overview`. Both arrays must cover the same area."""
    image = scale_overview(overview, min(PREVIEW_SIZE / max(mask.shape), MAX_SCALE))
    draw_contour(image, mask, TISSUE_COLOR, 1)
    return image


def scale_overview(overview: Pixels, scale: float) -> Image.Image:
    size = max(1, round(overview.shape[1] * scale)), max(1, round(overview.shape[0] * scale))
    return Image.fromarray(overview).resize(size, Image.Resampling.BILINEAR)


def draw_contour(image: Image.Image, mask: BinaryImage, color: tuple[int, ...], width: int) -> None:
    """Resize `mask` to the size of `image`, and draw its contour on `image` in place.

    The line extends `width` pixels outside the mask and one pixel inside it.
    """
    if mask.any():
        resized = Image.fromarray(mask).convert("L").resize(image.size, Image.Resampling.BILINEAR)
        is_inside = np.asarray(resized) > 127
        is_edge = dilate_mask(is_inside, width) & ~erode_mask(is_inside, 1)
        image.paste(color, mask=Image.fromarray(is_edge))
