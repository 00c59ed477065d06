"""An image of a slide on which each region is outlined and named."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from wsitool.slides.level import Pixels
from wsitool.tissue.fragments import LabelImage
from wsitool.tissue.preview import MAX_SCALE, draw_contour, scale_overview

OVERVIEW_SIZE, FONT_SIZE, LINE_WIDTH = 2000, 24, 2  # pixels
COLORS = (
    (0, 110, 255),
    (0, 160, 50),
    (255, 120, 0),
    (0, 0, 0),
    (0, 170, 190),
    (220, 0, 0),
    (130, 90, 0),
)


def draw_region_overview(overview: Pixels, labels: LabelImage, names: Sequence[str]) -> Image.Image:
    """Draw the regions of `labels` on `overview`. Both arrays must cover the same area.

    A region's crumbs have the color of its name.
    """
    from scipy import ndimage

    image = scale_overview(overview, min(OVERVIEW_SIZE / max(labels.shape), MAX_SCALE))
    labels = np.asarray(Image.fromarray(labels).resize(image.size, Image.Resampling.NEAREST))
    color_indices = np.where(labels > 0, (labels - 1) % len(COLORS), -1)
    for index, color in enumerate(COLORS):
        draw_contour(image, color_indices == index, color, LINE_WIDTH)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_SIZE)
    for index, window in enumerate(ndimage.find_objects(labels)):
        if window is None:  # the region is smaller than a pixel of `image`
            continue
        points = np.argwhere(labels[window] == index + 1) + [part.start for part in window]
        y, x = points[np.square(points - points.mean(0)).sum(1).argmin()]
        margins = np.array([font.getlength(names[index]), FONT_SIZE]) / 2 + 2 * LINE_WIDTH
        center = np.clip([x, y], margins, image.size - margins).tolist()
        color = COLORS[index % len(COLORS)]
        draw.text(center, names[index], color, font, "mm", stroke_width=3, stroke_fill="white")
    return image
