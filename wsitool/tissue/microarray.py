"""The grid positions of a tissue microarray's cores, such as B7: row B, column 7."""

import math
from itertools import product
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.errors import format_truncated_list
from wsitool.tissue.cores import MAX_GAP_MM
from wsitool.tissue.fragments import LabelImage, label_fragments
from wsitool.tissue.round_cores import MIN_REMNANT_MM2, RoundCores

MAX_CRUMB_FRACTION = 0.15  # of an intact core's area
MAX_ROTATION_DEGREES, MAX_NEIGHBOR_DEGREES = 20, 30
# A step to the next core skips a position if it is this much longer than the short steps.
SHORT_STEP_QUANTILE, MAX_STEP_RATIO = 0.2, 1.5
# In units of the grid's pitch: a core's offset from its position, and a single core's width.
MAX_OFFSET, MAX_CORE_WIDTH = 0.3, 1.3
MIN_ALIGNED_FRACTION = 0.8  # of the intact cores
MAX_MARKER_FRACTION = 0.25  # a first row or column that is this sparse holds orientation markers
EXTRA_PREFIX = "extra"

Cell = tuple[int, int]  # (row, column), from 0


class IrregularGridError(Exception):
    """The slide has many cores, but they do not form a rectangular grid."""


class Microarray(NamedTuple):
    labels: LabelImage  # the label of `names[i]` is `i + 1`
    names: list[str]  # the grid positions in reading order, then the tissue outside the grid
    last_position: str  # the position at the bottom right, even if it is empty
    notes: list[str]  # what the user must check


class _Lattice(NamedTuple):
    """A grid that follows the cores, so that a distortion does not accumulate along it."""

    basis: NDArray[Any]  # [2, 2]: the (x, y) steps in pixels to the next row and the next column
    centers: NDArray[Any]  # [n, 2]: the (x, y) of the intact cores
    cells: NDArray[Any]  # [n, 2]: their rows and columns

    def locate(self, points: NDArray[Any]) -> NDArray[Any]:
        """Return the fractional (row, column) [n, 2] of `points` [n, 2], from nearby cores."""
        from scipy.spatial import KDTree

        _, indices = KDTree(self.centers).query(points, [*range(1, min(3, len(self.cells)) + 1)])
        offsets = (points[:, None] - self.centers[indices]) @ np.linalg.inv(self.basis)
        return np.asarray(np.median(self.cells[indices] + offsets, axis=1))


def format_position(row: int, column: int) -> str:
    """Return the name of a position that is counted from 0. The rows after Z are AA, AB, ..."""
    prefix = ascii_uppercase[row // 26 - 1] if row >= 26 else ""
    return f"{prefix}{ascii_uppercase[row % 26]}{column + 1}"


def fit_microarray(cores: RoundCores) -> Microarray:
    """Label all the tissue with its grid position. Raise IrregularGridError if there is no grid."""
    components, is_intact, is_cut, mpp = cores
    mask, pixels_per_mm = components.labels > 0, 1000 / mpp
    lattice = _fit_lattice(components.centers[is_intact])
    positions = lattice.locate(components.centers)
    cells, areas = np.rint(positions).astype(int), components.areas
    is_aligned = abs(positions - cells).max(1) <= MAX_OFFSET
    is_crumb = areas < MAX_CRUMB_FRACTION * components.typical_area
    pitch = np.linalg.norm(lattice.basis, axis=1)[::-1]
    is_wide = (components.boxes[:, 2:] > MAX_CORE_WIDTH * pitch).any(1)
    origin, shape = _find_extent(cells[is_aligned & ~is_crumb & ~is_wide])

    def to_labels(cells: NDArray[Any]) -> NDArray[Any]:
        """Number `cells` [n, 2] in reading order from 1. A cell outside the grid gets 0."""
        is_inside = ((cells >= origin) & (cells < origin + shape)).all(1)
        return np.where(is_inside, (cells - origin) @ [shape[1], 1] + 1, 0)

    # A cell is occupied by the tissue near its center, and then also takes the rest of its tissue.
    component_labels = np.where(is_wide, 0, to_labels(cells))
    is_displaced = is_cut & is_intact  # a core that touches its neighbor may be far from its center
    cell_areas = np.bincount(component_labels, areas * (is_aligned | is_displaced))
    component_labels[cell_areas[component_labels] < MIN_REMNANT_MM2 * pixels_per_mm**2] = 0
    nearest, gaps = components.find_nearest(component_labels > 0)
    is_attached = is_crumb & (gaps <= MAX_GAP_MM * pixels_per_mm)
    component_labels[is_attached] = component_labels[nearest[is_attached]]
    labels = components.relabel(component_labels)
    cut_labels = set(component_labels[is_cut].tolist()) - {0}
    for index in np.flatnonzero(is_wide):  # cores that touch without a neck are cut between cells
        rows, columns = np.nonzero(components.labels == index + 1)
        pixel_cells = np.rint(lattice.locate(np.stack([columns, rows], 1))).astype(int)
        if (pixel_labels := to_labels(pixel_cells)).all():
            labels[rows, columns] = pixel_labels
            cut_labels.update(np.unique(pixel_labels).tolist())

    all_names = [format_position(*cell) for cell in product(*map(range, shape))]
    is_occupied = np.bincount(labels[mask], minlength=len(all_names) + 1)[1:] > 0
    names = [name for name, is_used in zip(all_names, is_occupied, strict=True) if is_used]
    labels = np.append(0, is_occupied.cumsum()).astype(np.int32)[labels]
    extra_labels = label_fragments(mask & (labels == 0), mpp)
    labels[extra_labels > 0] = extra_labels[extra_labels > 0] + len(names)
    extra_names = [f"{EXTRA_PREFIX}{number + 1}" for number in range(extra_labels.max())]
    cut_names = [all_names[label - 1] for label in cut_labels]
    notes = _describe_grid(is_occupied.reshape(shape), cut_names, extra_names)
    return Microarray(labels, names + extra_names, all_names[-1], notes)


def _fit_lattice(centers: NDArray[Any]) -> _Lattice:
    """Assign a cell to each of `centers` [n, 2], growing outward from the most central one."""
    basis = _estimate_basis(centers)
    distances = np.linalg.norm(centers[:, None] - centers, axis=2)
    seed = int(distances.sum(1).argmin())
    index_by_cell: dict[Cell, int] = {(0, 0): seed}

    def build_lattice() -> _Lattice:
        return _Lattice(basis, centers[[*index_by_cell.values()]], np.array([*index_by_cell]))

    for index in distances[seed].argsort()[1:].tolist():
        (position,) = build_lattice().locate(centers[[index]])
        if abs(position - np.rint(position)).max() <= MAX_OFFSET:
            index_by_cell.setdefault((round(position[0]), round(position[1])), index)
    if len(index_by_cell) < MIN_ALIGNED_FRACTION * len(centers):
        raise IrregularGridError(f"only {len(index_by_cell)} of {len(centers)} lie on one grid")
    return build_lattice()


def _estimate_basis(centers: NDArray[Any]) -> NDArray[Any]:
    """Return the (x, y) steps [2, 2] to the next row and the next column."""
    row_step, column_step = (_estimate_step(centers, axis) for axis in (1, 0))
    if row_step is None and column_step is not None:  # a single row
        row_step = column_step[::-1] * (-1, 1)
    elif column_step is None and row_step is not None:
        column_step = row_step[::-1] * (1, -1)
    min_cosine = math.cos(math.radians(MAX_ROTATION_DEGREES))
    for step, axis in ((row_step, 1), (column_step, 0)):
        if step is None or step[axis] < np.linalg.norm(step) * min_cosine:
            message = f"they form no grid within {MAX_ROTATION_DEGREES}° of the axes"
            raise IrregularGridError(message)
    return np.array([row_step, column_step])


def _estimate_step(centers: NDArray[Any], axis: int) -> NDArray[Any] | None:
    """Return the median (x, y) step to an adjacent core along `axis` (0 is x), if there is one."""
    steps = centers - centers[:, None]
    lengths = np.linalg.norm(steps, axis=2)
    is_ahead = steps[..., axis] > lengths * math.cos(math.radians(MAX_NEIGHBOR_DEGREES))
    if not len(origins := np.flatnonzero(is_ahead.any(1))):
        return None
    pairs = origins, np.where(is_ahead, lengths, np.inf).argmin(1)[origins]
    max_length = MAX_STEP_RATIO * np.quantile(lengths[pairs], SHORT_STEP_QUANTILE)
    return np.asarray(np.median(steps[pairs][lengths[pairs] <= max_length], axis=0))


def _find_extent(cells: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the first (row, column) and the shape of the grid that has the cores `cells` [n, 2].

    Leading rows and columns of orientation markers are omitted, because they would shift the names.
    """
    cells, origin = np.unique(cells, axis=0), []
    for indices in cells.T:
        values, counts = np.unique(indices, return_counts=True)
        origin.append(values[(counts > MAX_MARKER_FRACTION * counts.max()).argmax()])
    return np.array(origin), cells[(cells >= origin).all(1)].max(0) - origin + 1


def _describe_grid(
    is_occupied: NDArray[np.bool_], cut_names: list[str], extra_names: list[str]
) -> list[str]:
    rows, columns = (
        f"{count} {unit}{'' if count == 1 else 's'}"
        for count, unit in zip(is_occupied.shape, ("row", "column"), strict=True)
    )
    empty_names = [format_position(*cell) for cell in np.argwhere(~is_occupied).tolist()]
    notes = [
        f"{is_occupied.sum()} cores are named by their position in {rows} and {columns}, "
        "with A1 at the top left (empty: "
        f"{format_truncated_list(empty_names) or 'none'}). A lost first row or column, or a "
        "slide that was scanned upside down, would change every name"
    ]
    if not (is_occupied.any(0).all() and is_occupied.any(1).all()):
        notes.append("An empty row or column is counted as lost cores, but may be a gap in the map")
    if cut_names:
        notes.append(f"Touching cores were cut apart: {format_truncated_list(cut_names)}")
    if extra_names:
        notes.append(
            f"Tissue outside the grid is named {format_truncated_list(extra_names)}; it may be an "
            "orientation marker, or the remainder of a first row or column"
        )
    return notes
