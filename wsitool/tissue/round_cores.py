"""Recognition of a tissue microarray's round cores, whether or not they lie on a grid."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsitool.tissue.cores import MAX_GAP_MM
from wsitool.tissue.fragments import Components, LabelImage, number_fragments
from wsitool.tissue.morphology import BinaryImage

MIN_CORE_COUNT, MAX_CORE_DIAMETER_MM = 6, 6.0
# An intact core has this area relative to the typical component, and a nearly square bounding box.
INTACT_AREA_RANGE, MAX_ASPECT_RATIO = (0.6, 1.5), 1.4
MIN_INTACT_FRACTION = 0.4  # of the tissue's area
MIN_REMNANT_MM2 = 0.05  # less tissue is not a core
MAX_NECK_WIDTH = 0.7  # of the contact between two cores, relative to a core's diameter
MAX_ROUND_AREA = 1.5  # of a round piece, relative to the area of its inscribed circle
MIN_ROUND_FRACTION = 0.5  # of a component's area, for the component to be cut at its necks


class RoundCores(NamedTuple):
    components: Components  # of all the tissue, with touching cores cut apart
    is_intact: NDArray[np.bool_]  # [n]
    is_cut: NDArray[np.bool_]  # [n]: whether the component was cut from a larger one
    mpp: float

    def label_cores(self) -> LabelImage:
        """Number the cores from 1, in reading order. Only the pieces of broken cores are joined."""
        intact_labels = self.components.relabel(self.is_intact.cumsum() * self.is_intact)
        is_remainder = (self.components.labels > 0) & (intact_labels == 0)
        remainder = Components.from_mask(is_remainder, MAX_GAP_MM * 1000 / self.mpp)
        labels = np.where(is_remainder, remainder.labels + intact_labels.max(), intact_labels)
        return number_fragments(Components.from_labels(labels), self.mpp)


def find_round_cores(mask: BinaryImage, mpp: float) -> RoundCores | None:
    """Return None unless `mask` [rows, columns], at `mpp`, consists of round cores of one size."""
    pixels_per_mm = 1000 / mpp
    components, is_cut = _cut_at_necks(Components.from_mask(mask), pixels_per_mm)
    if len(areas := components.areas) < MIN_CORE_COUNT:
        return None
    sizes, relative_areas = components.boxes[:, 2:], areas / components.typical_area
    is_intact = (relative_areas >= INTACT_AREA_RANGE[0]) & (relative_areas <= INTACT_AREA_RANGE[1])
    is_intact &= sizes.max(1) <= MAX_ASPECT_RATIO * sizes.min(1)
    is_intact &= sizes.max(1) <= MAX_CORE_DIAMETER_MM * pixels_per_mm
    is_intact &= areas >= MIN_REMNANT_MM2 * pixels_per_mm**2
    is_intact &= areas >= sizes.prod(1) / 2  # excludes diagonal needle cores
    is_dominant = areas[is_intact].sum() >= MIN_INTACT_FRACTION * areas.sum()
    if not is_dominant or is_intact.sum() < MIN_CORE_COUNT:
        return None
    return RoundCores(components, is_intact, is_cut, mpp)


def _cut_at_necks(
    components: Components, pixels_per_mm: float
) -> tuple[Components, NDArray[np.bool_]]:
    """Divide each cluster of touching cores. Return the new components, and which [n] were cut."""
    labels, is_cut = components.labels.copy(), [False] * len(components.areas)
    for index in np.flatnonzero(components.areas >= 2 * MIN_REMNANT_MM2 * pixels_per_mm**2):
        left, top, width, height = components.boxes[index].tolist()
        window = labels[top : top + height, left : left + width]
        is_inside = window == index + 1
        if (pieces := _find_round_pieces(is_inside, pixels_per_mm)) is not None:
            window[is_inside] = np.where(pieces, len(is_cut) + pieces, index + 1)
            is_cut[index] = True
            is_cut += [True] * pieces.max()
    return Components.from_labels(labels), np.array(is_cut, bool)


def _find_round_pieces(mask: BinaryImage, pixels_per_mm: float) -> NDArray[Any] | None:
    """Return the index of each true pixel's piece, or None if `mask` is no cluster of cores."""
    depths = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
    if 2 * (radius := depths.max()) > MAX_CORE_DIAMETER_MM * pixels_per_mm:
        return None
    is_outside_centers = depths <= MAX_NECK_WIDTH * radius
    _, nearest_centers = cv2.distanceTransformWithLabels(
        is_outside_centers.view(np.uint8), cv2.DIST_L2, 5
    )
    _, pieces, areas = np.unique(nearest_centers[mask], return_inverse=True, return_counts=True)
    np.maximum.at(radii := np.zeros(len(areas), np.float32), pieces, depths[mask])
    is_round = areas <= MAX_ROUND_AREA * math.pi * radii**2
    is_cluster = len(areas) > 1 and areas[is_round].sum() >= MIN_ROUND_FRACTION * areas.sum()
    return pieces if is_cluster else None
