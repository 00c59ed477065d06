"""Spatial smoothing of attention, which produces the map that a heatmap shows by default.

Raw attention is high on only a few tiles, whereas the smoothed map shows a lesion's extent.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

NEIGHBOR_COUNT = 21  # on a regular grid, a 5 × 5 window without its corners
GAUSSIAN_SIGMA = 0.7  # in tile widths; a larger value would erase a one-tile lesion
INTERPOLATION_SIGMA = 0.2  # in widths of the larger tiles
# The weight that a tile of pure glass would lose. It outweighs the adjacent tiles' contribution.
GLASS_PENALTY = 0.2
CONTRAST = 3.0  # a score difference of this many standard deviations multiplies a weight by e
FLANN_EXACT_KD_TREE = {"algorithm": 4}  # FLANN_INDEX_KDTREE_SINGLE


def compute_default_map(
    attention: NDArray[Any], evidence: NDArray[Any] | float, coordinates: NDArray[Any] | None
) -> NDArray[np.float32]:
    """Return tile weights [n] that sum to 1: a softmax of spatially smoothed scores.

    A tile's score is log(`attention`) + `evidence`, where `evidence` [n] is the tile's log odds of
    a lesion. `coordinates` [n, 2] are in tile widths. If they are None, smoothing is skipped.
    """
    min_attention = float(attention[attention > 0].min(initial=1))
    scores = np.log(np.maximum(attention.astype(np.float64), min_attention / 2)) + evidence
    if coordinates is not None and len(coordinates) > 1:
        neighbors = find_neighbors(coordinates, coordinates, min(NEIGHBOR_COUNT, len(coordinates)))
        squared_distances = sum(
            np.square(axis[neighbors] - axis[:, None]) for axis in coordinates.T
        )
        kernel = np.exp(-squared_distances / (2 * GAUSSIAN_SIGMA**2))
        scores = np.average(scores[neighbors], axis=1, weights=kernel)
    # Treat a tiny `std` as a constant map, since dividing by it would amplify rounding errors.
    std = scores.std() if scores.std() > 1e-5 else np.inf
    weights = np.exp((scores - scores.max()) / (CONTRAST * std))
    return np.asarray(weights / weights.sum(), np.float32)


def interpolate_map(
    weights: NDArray[Any],
    centers: NDArray[Any],
    query_centers: NDArray[Any],
    tissue_fractions: NDArray[Any],
) -> NDArray[np.float32]:
    """Return tile weights [m] that sum to 1, for the smaller tiles at `query_centers` [m, 2].

    `weights` [n] belong to the tiles at `centers` [n, 2], whose width is the unit of all centers. A
    small tile gets nearly the weight of the tile that contains it. The adjacent tiles contribute
    just enough to rank the small tiles within one large tile. A tile whose value in
    `tissue_fractions` [m] is below 1 loses some weight, so that full tiles are selected first.
    """
    neighbors = find_neighbors(centers, query_centers, min(4, len(centers)))
    squared_distances = np.square(centers[neighbors] - query_centers[:, None]).sum(2)
    squared_distances -= squared_distances.min(1, keepdims=True)  # prevents underflow to all zeros
    kernel = np.exp(-squared_distances / (2 * INTERPOLATION_SIGMA**2))
    values = np.average(weights[neighbors], axis=1, weights=kernel)
    values *= 1 - GLASS_PENALTY * (1 - tissue_fractions)
    return np.asarray(values / (values.sum() or 1), np.float32)


def find_neighbors(coordinates: NDArray[Any], queries: NDArray[Any], count: int) -> NDArray[Any]:
    """Return the indices [m, count] of the `coordinates` [n, 2] nearest to `queries` [m, 2].

    OpenCV is used because importing SciPy's k-d tree would take a fifth of a short `predict` run.
    """
    points = np.ascontiguousarray(coordinates, np.float32)
    index = cv2.flann.Index(points, dict(FLANN_EXACT_KD_TREE))
    return np.asarray(index.knnSearch(np.ascontiguousarray(queries, np.float32), count)[0])
