"""Detection of duplicate slides by their signatures, which are 32 × 32 grids of tissue contrast.

Matching does not depend on the file format, on flips or on 90° rotations.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from wsitool.slides.level import Pixels
from wsitool.tissue.morphology import BinaryImage, FloatImage, apply_box_filter

SIGNATURE_SIZE = 32
EXTENT_IN_STDS = 2.0  # the grid's half width, in standard deviations of the tissue's coordinates
MIN_SIMILARITY = 0.7  # minimum cosine similarity of duplicates; different sections are near 0
MIN_CELL_COUNT = 100  # with fewer nonzero cells, similarity is reduced to prevent chance matches
BATCH_SIZE = 256


def compute_signature(image: Pixels, mask: BinaryImage) -> NDArray[np.int8]:
    """Return [32, 32]: 1 where tissue is lighter than its neighbors, −1 where darker, else 0."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    darkness = np.asarray(gray[mask].max() - gray, np.uint8)
    weight = darkness * mask | mask  # pale edges get little weight, since noise shifts them
    rows, columns = _compute_cell_edges(weight.sum(axis=1)), _compute_cell_edges(weight.sum(axis=0))
    intensity, area = (
        _sum_row_ranges(_sum_row_ranges(plane, rows).T, columns).T for plane in (gray * mask, mask)
    )
    # Average both the cell and its neighborhood over tissue only, so equal contours do not match.
    contrast = intensity * apply_box_filter(area, 2) - apply_box_filter(intensity, 2) * area
    signs = np.sign(cv2.GaussianBlur(contrast, (3, 3), 0))
    return np.asarray(signs * (area > area.max() / 4), np.int8)


def find_duplicates(signatures: NDArray[np.int8]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of matching `signatures` [n, 32, 32], each pair in both orders."""
    grids = signatures.astype(np.float32)
    grids /= np.linalg.norm(grids, axis=(1, 2), keepdims=True).clip(MIN_CELL_COUNT**0.5)
    vectors = grids.reshape(len(grids), SIGNATURE_SIZE**2)
    for start in range(0, len(grids), BATCH_SIZE):
        batch = grids[start : start + BATCH_SIZE]
        variants = [np.rot90(flip, k, (1, 2)) for flip in (batch, batch[:, ::-1]) for k in range(4)]
        similarities = [variant.reshape(len(batch), -1) @ vectors.T for variant in variants]
        for first, second in np.argwhere(np.max(similarities, axis=0) > MIN_SIMILARITY).tolist():
            if start + first != second:
                yield start + first, second


def _compute_cell_edges(weights: NDArray[Any]) -> NDArray[np.int64]:
    """Return the pixel positions of the grid's cell edges along one axis.

    The grid is placed by the weighted mean and standard deviation of the positions, because debris
    changes those less than it changes a bounding box.
    """
    positions = np.arange(len(weights)) + 0.5
    center = np.average(positions, weights=weights)
    radius = max(
        1, EXTENT_IN_STDS * np.sqrt(np.average((positions - center) ** 2, weights=weights))
    )
    edges = np.linspace(center - radius, center + radius, SIGNATURE_SIZE + 1)
    return np.asarray(edges.round().clip(0, len(weights)), np.int64)


def _sum_row_ranges(values: NDArray[Any], edges: NDArray[np.int64]) -> FloatImage:
    return np.stack([values[top:end].sum(0, np.float32) for top, end in pairwise(edges)])
