"""Division of a tissue mask into fragments, such as needle cores or serial sections."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsitool.tissue.cores import MAX_GAP_MM
from wsitool.tissue.morphology import BinaryImage, dilate_mask, erode_mask

LabelImage = NDArray[np.int32]  # [rows, columns]; 0 is the background

# A crumb is a component with less than this fraction of the typical component's area.
MAX_CRUMB_FRACTION = 0.1
MAX_CRUMB_DISTANCE_MM = 1.0
MIN_FRAGMENT_MM2 = 0.1  # a smaller crumb joins the nearest fragment at any distance


class Components(NamedTuple):
    """Disjoint sets of pixels. Component `i` has the label `i + 1`."""

    labels: LabelImage
    areas: NDArray[np.int64]  # [n], in pixels
    boxes: NDArray[np.int64]  # [n, 4]: left, top, width and height in pixels

    @classmethod
    def from_mask(cls, mask: BinaryImage, max_gap: float = 0) -> Components:
        """Find the 8-connected components of `mask`, bridging gaps of up to `max_gap` pixels."""
        bridged = dilate_mask(mask, max_gap / 2) | mask if max_gap else mask
        count, bridged_labels, stats, _ = cv2.connectedComponentsWithStats(bridged.view(np.uint8))
        labels = np.asarray(bridged_labels * mask, np.int32)
        areas = np.bincount(labels[mask], minlength=count)[1:]
        return cls(labels, areas, stats[1:, :4].astype(np.int64))

    @classmethod
    def from_labels(cls, labels: LabelImage) -> Components:
        """Measure the components of `labels`, in which every label up to the largest occurs."""
        from scipy import ndimage

        boxes = [
            (columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start)
            for rows, columns in ndimage.find_objects(labels)
        ]
        areas = np.bincount(labels[labels > 0])[1:]
        return cls(labels, areas, np.array(boxes, np.int64).reshape(-1, 4))

    @property
    def centers(self) -> NDArray[np.float64]:
        """The (x, y) of each bounding box's center, [n, 2]."""
        return np.asarray(self.boxes[:, :2] + self.boxes[:, 2:] / 2)

    @property
    def typical_area(self) -> float:
        """The median area over pixels, which the number of crumbs does not affect."""
        return float(np.quantile(self.areas, 0.5, weights=self.areas, method="inverted_cdf"))

    def relabel(self, new_labels: NDArray[Any]) -> LabelImage:
        """Return an image in which component `i` has the label `new_labels[i]`."""
        return np.append(0, new_labels).astype(np.int32)[self.labels]

    def find_nearest(self, is_target: NDArray[np.bool_]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the index [n] of the target nearest to each component, and the gap [n] in pixels.

        The targets are the components for which `is_target` [n] is true; there must be one.
        """
        from scipy.spatial import KDTree

        nearest, gaps = np.arange(len(is_target)), np.zeros(len(is_target))
        if is_target.all():
            return nearest, gaps
        mask = np.pad(self.labels > 0, 1)
        points = np.argwhere((mask & ~erode_mask(mask, 1))[1:-1, 1:-1])
        indices = self.labels[tuple(points.T)] - 1
        in_target = is_target[indices]
        distances, matches = KDTree(points[in_target]).query(points[~in_target])
        order = np.argsort(distances, kind="stable")
        sources, first_positions = np.unique(indices[~in_target][order], return_index=True)
        nearest[sources] = indices[in_target][matches[order[first_positions]]]
        gaps[sources] = distances[order[first_positions]]
        return nearest, gaps


def label_fragments(mask: BinaryImage, mpp: float) -> LabelImage:
    """Number the fragments of `mask` [rows, columns] from 1, in reading order.

    `mpp` is the resolution of `mask`. Each true pixel gets one label. Tissue that is closer than
    MAX_GAP_MM is one fragment, and each crumb is joined to the nearest fragment.
    """
    return number_fragments(Components.from_mask(mask, MAX_GAP_MM * 1000 / mpp), mpp)


def number_fragments(components: Components, mpp: float) -> LabelImage:
    """Number `components` from 1, in reading order. A crumb takes its nearest fragment's number."""
    pixels_per_mm = 1000 / mpp
    if not len(areas := components.areas):
        return components.labels
    is_large = areas >= min(MIN_FRAGMENT_MM2 * pixels_per_mm**2, float(areas.max()))
    is_fragment = is_large & (areas >= MAX_CRUMB_FRACTION * components.typical_area)
    nearest, gaps = components.find_nearest(is_fragment)
    if (is_isolated := is_large & (gaps > MAX_CRUMB_DISTANCE_MM * pixels_per_mm)).any():
        is_fragment |= is_isolated
        nearest, _ = components.find_nearest(is_fragment)
    fragments, numbers = np.flatnonzero(is_fragment), np.zeros(len(areas), int)
    numbers[fragments[sort_in_reading_order(components.boxes[fragments])]] = range(len(fragments))
    return components.relabel(numbers[nearest] + 1)


def sort_in_reading_order(boxes: NDArray[Any]) -> list[int]:
    """Return the indices of `boxes` [n, 4] (left, top, width, height) by row, then left to right.

    A box starts a new row if its center is below every box of the current row.
    """
    centers, keys = boxes[:, :2] + boxes[:, 2:] / 2, {}
    row, row_bottom = 0, -np.inf
    for index in np.argsort(boxes[:, 1], kind="stable").tolist():
        row += bool(centers[index, 1] > row_bottom)
        row_bottom = max(row_bottom, boxes[index, 1] + boxes[index, 3])
        keys[index] = row, centers[index, 0]
    return sorted(keys, key=keys.__getitem__)
