"""The length of each needle core of a biopsy, and of the tumor along it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.tissue.morphology import BinaryImage

MAX_GAP_MM = 0.2  # tissue fragments that are closer than this belong to one core
MIN_CORE_LENGTH_MM = 0.5  # a shorter fragment is listed only if it has tumor
# The centerline is a polynomial of degree (core length / core width) / WIDTHS_PER_DEGREE.
WIDTHS_PER_DEGREE, MAX_DEGREE = 3, 8
REFINEMENT_COUNT = 4
MAX_PROJECTED_CELL_GAP = 1.5  # adjacent cells project at most sqrt(2) cells apart


class CoreMeasurement(NamedTuple):
    length_mm: float
    tumor_length_mm: float
    row: int  # `row` and `column` index the core's leftmost cell
    column: int


def measure_cores(tissue: BinaryImage, tumor: BinaryImage, cell_mm: float) -> list[CoreMeasurement]:
    """Measure the cores in `tissue` [rows, columns], in the order of their leftmost cells.

    `cell_mm` is the width in mm of one cell (one element) of the masks `tissue` and `tumor`. The
    tumor length is the total length of the centerline segments whose cross-section contains a
    `tumor` cell, so it excludes benign tissue between two foci.
    """
    cores = []
    for cells, positions in _project_cores(tissue, cell_mm):
        tumor_positions = np.sort(positions[tumor[tuple(cells.T)]])
        gaps = np.diff(tumor_positions, prepend=-np.inf)
        tumor_length = np.where(gaps > MAX_PROJECTED_CELL_GAP, 1, gaps).sum() * cell_mm
        length = (np.ptp(positions) + 1) * cell_mm
        if length >= MIN_CORE_LENGTH_MM or tumor_length:
            start = cells[cells[:, 1].argmin()].tolist()
            cores.append(CoreMeasurement(float(length), float(tumor_length), *start))
    return sorted(cores, key=lambda core: (core.column, core.row))


def _project_cores(
    tissue: BinaryImage, cell_mm: float
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yield each core's cells [n, 2] as row and column, and their positions [n] along the core."""
    from scipy import ndimage

    dilated = ndimage.maximum_filter(tissue, int(MAX_GAP_MM / cell_mm) + 1)
    labels, _ = ndimage.label(dilated, np.ones((3, 3)))
    for label, window in enumerate(ndimage.find_objects(labels), 1):
        component = labels[window] == label
        cells = np.argwhere(component & tissue[window])
        distances = _compute_distances_from_end(component)[tuple(cells.T)]
        yield cells + [part.start for part in window], _project_on_centerline(cells, distances)


def _compute_distances_from_end(component: BinaryImage) -> NDArray[Any]:
    """Return the geodesic distance [rows, columns] from one end of `component`."""
    from skimage.graph import MCP_Geometric

    graph, distances = MCP_Geometric(np.where(component, 1.0, np.inf)), component
    for _ in range(2):
        start = np.unravel_index(np.where(component, distances, -1).argmax(), component.shape)
        distances, _ = graph.find_costs([start])
    return distances


def _project_on_centerline(cells: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
    """Fit a principal curve to `cells` [n, 2], and return their arc lengths [n] along it.

    `positions` [n] are geodesic distances from one end of the core, and only initialize the fit.
    They overestimate a length by up to 40%, because their paths run from corner to corner of the
    core, in steps that are restricted to eight directions.
    """
    from numpy.polynomial import Polynomial
    from scipy.spatial import KDTree

    for _ in range(REFINEMENT_COUNT):
        if (length := float(np.ptp(positions))) < 1:
            break
        width = len(cells) / length
        degree = int(np.clip(length / max(width, 2) / WIDTHS_PER_DEGREE, 1, MAX_DEGREE))
        margin = min(width, length) / 2
        samples = np.linspace(
            positions.min() - margin, positions.max() + margin, 4 * math.ceil(length + 2 * margin)
        )
        curve = np.stack([Polynomial.fit(positions, axis, degree)(samples) for axis in cells.T], 1)
        arc_lengths = np.append(0, np.linalg.norm(np.diff(curve, axis=0), axis=1).cumsum())
        positions = arc_lengths[KDTree(curve).query(cells)[1]]
    return positions
