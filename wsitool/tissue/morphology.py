"""Morphology and connected components of binary images. Lengths and areas are in pixels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

BinaryImage = NDArray[np.bool_]
FloatImage = NDArray[np.float32]

COARSE_GRID_RADIUS = 8  # a large dilation is subsampled so that its radius is about this value
BAND_PIXELS = 250_000  # pixels per band (a block of whole rows), chosen to fit the CPU cache


def count_pixels(mask: BinaryImage) -> int:
    return int(np.count_nonzero(mask))


def dilate_mask(mask: BinaryImage, radius: float) -> BinaryImage:
    """Dilate by an octagon, which approximates a disk."""
    return _spread_values(mask, radius, [True])


def erode_mask(mask: BinaryImage, radius: float) -> BinaryImage:
    return _spread_values(mask, radius, [False])


def open_mask(mask: BinaryImage, radius: float) -> BinaryImage:
    """Remove structures that are narrower than twice `radius`."""
    return _spread_values(mask, radius, [False, True])


def close_mask(mask: BinaryImage, radius: float) -> BinaryImage:
    """Fill gaps that are narrower than twice `radius`."""
    return _spread_values(mask, radius, [True, False])


def _spread_values(mask: BinaryImage, radius: float, values: list[bool]) -> BinaryImage:
    """For each of `values` in turn, dilate (True) or erode (False) `mask` by `radius` pixels.

    For speed, only the bounding box of the true pixels, plus a margin, is processed.
    """
    if (step := int(radius / COARSE_GRID_RADIUS)) > 2:
        for value in values:
            coarse_mask = _spread_values(mask, step, [value])[::step, ::step]
            coarse_mask = _spread_values(coarse_mask, radius / step - 1, [value])
            mask = coarse_mask.repeat(step, 1)[:, : mask.shape[1]].repeat(step, 0)[: len(mask)]
        return mask
    result, iteration_count = np.zeros(mask.shape, bool), max(1, round(radius))
    if not len(rows := np.flatnonzero(mask.any(1))):
        return result
    margin, columns = iteration_count + 1, np.flatnonzero(mask.any(0))
    window = tuple(
        slice(max(0, indices[0] - margin), indices[-1] + 1 + margin) for indices in (rows, columns)
    )
    result[window] = _spread_packed_values(mask[window], iteration_count, values)
    return result


def _spread_packed_values(
    mask: BinaryImage, iteration_count: int, values: list[bool]
) -> BinaryImage:
    """Dilate (True) or erode (False) `mask` by `iteration_count` pixels, for each of `values`.

    The computation packs 64 pixels into each 64-bit word.
    """
    height, width = mask.shape
    # Pad each row by the radius, so that bit shifts do not carry pixels into the adjacent row.
    row_length = -(-(width + iteration_count) // 64)
    is_inside = np.packbits(np.arange(64 * row_length) < width, bitorder="little")
    packed = np.zeros((height, 8 * row_length), np.uint8)
    packed[:, : -(-width // 8)] = np.packbits(mask, axis=1, bitorder="little")
    for value in values:
        words = ((packed if value else ~packed) & is_inside).view("<u8").ravel()
        packed = _dilate_words(words, row_length, iteration_count).view(np.uint8)
        packed = (packed if value else ~packed).reshape(height, -1)
    return np.unpackbits(packed, axis=1, count=width, bitorder="little").view(np.bool_)


def _dilate_words(words: NDArray[Any], row_length: int, iteration_count: int) -> NDArray[Any]:
    """Dilate the flattened rows of `row_length` words in place, by one pixel in each iteration."""
    for iteration in range(iteration_count):
        neighbors = words << 1
        neighbors |= words >> 1
        neighbors[1:] |= words[:-1] >> 63
        neighbors[:-1] |= words[1:] << 63
        # A 3 × 3 square kernel in 41% of the iterations and a cross in the rest give an octagon.
        source = words | neighbors if iteration < round(0.41 * iteration_count) else words
        neighbors[row_length:] |= source[:-row_length]
        neighbors[:-row_length] |= source[row_length:]
        words |= neighbors
    return words


def apply_box_filter(values: FloatImage | BinaryImage, radius: float) -> FloatImage:
    """Return the mean of the square window of `radius` around each pixel."""
    window_size = 2 * round(radius) + 1
    source: NDArray[Any] = values.view(np.uint8) if values.dtype == np.bool_ else values
    return np.asarray(cv2.boxFilter(source, cv2.CV_32F, (window_size, window_size)), np.float32)


class _Runs(NamedTuple):
    """The horizontal runs of true pixels in a band of a mask, in raster order."""

    rows: slice
    labels: NDArray[np.int32]  # each run's component index
    lengths: NDArray[np.int32]


class ConnectedComponents:
    """The 4-connected components of `mask`, with their areas and elongations.

    The components are stored as horizontal runs of pixels, so that the cost of each operation after
    labeling is proportional to the components' area.
    """

    def __init__(self, mask: BinaryImage) -> None:
        # Drop empty rows and columns before labeling, but keep one per gap to separate components.
        row_mask, column_mask = (np.convolve(mask.any(axis), [True, True])[:-1] for axis in (1, 0))
        row_mask[0] = column_mask[0] = True  # OpenCV needs at least one pixel
        pixels = mask[row_mask].compress(column_mask, axis=1).view(np.uint8)
        label_count, labels = cv2.connectedComponents(pixels, connectivity=4)
        label_rows, label_columns = row_mask.cumsum() - 1, column_mask.cumsum() - 1
        self.mask, self._bands, self.areas = mask, list[_Runs](), np.zeros(label_count - 1)
        # Each component's (top, left), and its (bottom, right), which is exclusive.
        starts, ends = np.full((2, label_count - 1), mask.size), np.zeros((2, label_count - 1), int)
        for rows, _, _ in iterate_bands(mask.shape, margin=0):
            if not mask[rows].any():
                continue
            padded = np.zeros((len(mask[rows]), mask.shape[1] + 2), bool)
            padded[:, 1:-1] = mask[rows]
            first, last = np.flatnonzero(np.diff(padded.ravel())).reshape(-1, 2).T
            y, x = np.divmod(first, padded.shape[1])
            runs = _Runs(
                rows,
                np.asarray(labels[label_rows[rows][y], label_columns[x]] - 1, np.int32),
                (last - first).astype(np.int32),
            )
            self._bands.append(runs)
            self.areas += np.bincount(runs.labels, runs.lengths, len(self.areas))
            for axis, (start, length) in enumerate([(y + rows.start, 1), (x, runs.lengths)]):
                np.minimum.at(starts[axis], runs.labels, start)
                np.maximum.at(ends[axis], runs.labels, start + length)
        # Approximately length / width of a straight or curved band; 2.5 for a disk.
        self.elongations = ((ends - starts) ** 2).sum(0) / self.areas

    def compute_means(self, values: FloatImage | BinaryImage) -> NDArray[np.float64]:
        """Return each component's mean of `values`. For a mask, that is the covered fraction."""
        sums = np.zeros(len(self.areas))
        for rows, labels, lengths in self._bands:
            pixels, offsets = values[rows][self.mask[rows]], lengths.cumsum() - lengths
            sums += np.bincount(labels, np.add.reduceat(pixels, offsets, dtype=float), len(sums))
        return np.asarray(sums / self.areas)

    def sample_pixels(self, index: int, count: int) -> list[tuple[int, int]]:
        """Return the (row, column) of `count` evenly spaced pixels of component `index`."""
        offsets = np.flatnonzero(self.to_mask(np.arange(len(self.areas)) == index))
        offsets = offsets[(2 * np.arange(count) + 1) * len(offsets) // (2 * count)]
        return [divmod(int(offset), self.mask.shape[1]) for offset in offsets]

    def to_mask(self, is_selected: NDArray[np.bool_]) -> BinaryImage:
        """Return the union of the components for which `is_selected` [n] is true."""
        union = np.zeros(self.mask.shape, bool)
        for rows, labels, lengths in self._bands:
            if (is_run_selected := is_selected[labels]).any():
                union[rows][self.mask[rows]] = is_run_selected.repeat(lengths)
        return union


def remove_small_components(mask: BinaryImage, max_area: float) -> BinaryImage:
    components = ConnectedComponents(mask)
    return components.to_mask(components.areas > max_area)


def fill_holes(mask: BinaryImage, max_area: float) -> BinaryImage:
    """Fill holes of up to `max_area`, or of half that area if they touch the image border."""
    holes = ConnectedComponents(~mask)
    is_at_border = holes.compute_means(make_border_mask(mask.shape)) > 0
    return mask | holes.to_mask(holes.areas <= np.where(is_at_border, max_area / 2, max_area))


def make_border_mask(shape: tuple[int, ...]) -> BinaryImage:
    border = np.ones(shape, bool)
    border[1:-1, 1:-1] = False
    return border


def select_seeded_components(mask: BinaryImage, seeds: BinaryImage) -> BinaryImage:
    """Return the components of `mask` that contain a pixel of `seeds`."""
    components = ConnectedComponents(mask)
    return components.to_mask(components.compute_means(seeds) > 0)


def iterate_bands(shape: tuple[int, ...], margin: int) -> Iterator[tuple[slice, slice, slice]]:
    """Split an image of `shape` into horizontal bands, and yield three row slices for each band.

    The slices select the band in the image, the band plus `margin` rows on each side in the image,
    and the band within that padded band.
    """
    height = max(1, 8 * margin, BAND_PIXELS // shape[1])
    for top in range(0, shape[0], height):
        start, end = max(0, top - margin), min(top + height, shape[0])
        yield slice(top, end), slice(start, end + margin), slice(top - start, end - start)


def resize_image[T: np.generic](image: NDArray[T], shape: tuple[int, ...]) -> NDArray[T]:
    """Resize to `shape` (rows, columns) by area averaging."""
    source: NDArray[Any] = image.view(np.uint8) if image.dtype == np.bool_ else image
    return np.asarray(cv2.resize(source, shape[1::-1], interpolation=cv2.INTER_AREA), image.dtype)
