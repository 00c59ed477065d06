"""The preview image of a tissue mask."""

import numpy as np

from wsitool.tissue.preview import TISSUE_COLOR, draw_mask_preview


def test_mask_preview_draws_only_contour():
    mask = np.zeros((50, 50), bool)
    mask[10:30, 20:40] = True
    pixels = np.asarray(draw_mask_preview(np.full((50, 50, 3), 200, np.uint8), mask))
    rows, columns = (pixels == TISSUE_COLOR).all(axis=2).nonzero()
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (39, 120, 79, 160)
    assert (pixels[45:115, 85:155] == 200).all()
