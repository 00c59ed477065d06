"""Vector geometry in level-0 pixels: the contours of masks, and regions of adjacent tiles."""

from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from wsitool.heatmaps.attention_map import AttentionMap
from wsitool.slides.identity import SlideInfo
from wsitool.tissue.class_map import ClassMap


class TileRegion(NamedTuple):
    polygon: shapely.Polygon
    tile_indices: NDArray[np.int64]  # into the attention map, in descending order of value


def merge_tile_regions(attention_map: AttentionMap, mask: NDArray[np.bool_]) -> list[TileRegion]:
    """Merge the touching tiles that `mask` [n] selects into regions, highest peak value first."""
    indices = np.flatnonzero(mask)
    if not len(indices):
        return []
    indices = indices[np.argsort(-attention_map.values[indices], kind="stable")]
    coordinates, tile_size = attention_map.coordinates[indices], attention_map.tile_size
    polygons = shapely.get_parts(shapely.simplify(_compute_union(coordinates, tile_size), 0))
    centers = shapely.STRtree(shapely.points(coordinates + tile_size / 2))
    region_indices, ranks = centers.query(polygons, "contains")
    tile_counts = np.bincount(region_indices, minlength=len(polygons))
    region_ranks = np.split(ranks[np.lexsort((ranks, region_indices))], tile_counts.cumsum()[:-1])
    order = np.argsort([group[0] for group in region_ranks])
    return [TileRegion(polygons[index], indices[region_ranks[index]]) for index in order]


def _compute_union(coordinates: NDArray[np.int64], size: int) -> Any:
    """Return the union of the square tiles of width `size` at `coordinates` [n, 2].

    Consecutive tiles of a row are first merged into one box, so shapely unites far fewer boxes.
    """
    x, y = coordinates[np.lexsort(coordinates.T)].T
    starts = np.flatnonzero(np.append(True, (np.diff(x) > size) | (np.diff(y) != 0)))
    ends = np.append(starts[1:], len(x)) - 1
    return shapely.union_all(shapely.box(x[starts], y[starts], x[ends] + size, y[starts] + size))


def trace_class_area(class_map: ClassMap, code: int) -> Any:
    """Return the union of the cells that have `code`, in level-0 pixels."""
    is_class = np.pad(class_map.codes == code, ((0, 0), (1, 1)))
    rows, edges = np.nonzero(is_class[:, 1:] != is_class[:, :-1])
    union = shapely.union_all(shapely.box(edges[::2], rows[::2], edges[1::2], rows[::2] + 1))
    size, origin = class_map.cell_size, class_map.box[:2]
    return shapely.transform(shapely.simplify(union, 0), lambda points: points * size + origin)


def find_mask_contours(mask: NDArray[np.bool_] | None, slide: SlideInfo) -> NDArray[np.object_]:
    """Return the contours of `mask`, which spans level 0, as LineStrings in level-0 pixels."""
    if mask is None or not mask.any():
        return np.empty(0, object)
    from skimage.measure import find_contours

    rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    crop = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    downsample = np.divide((slide.width, slide.height), mask.shape[::-1])
    origin = np.array([columns[0], rows[0]]) - 0.5
    lines = [shapely.LineString((yx[:, ::-1] + origin) * downsample) for yx in find_contours(crop)]
    return np.asarray(shapely.simplify(lines, downsample.max() / 2))
