"""Reading of a local OME-Zarr store with `zarr`, which the extra of that name installs."""

import threading
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs.numcodecs
import imagecodecs.zarr
import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import LocalStore

from wsitool.errors import DamagedPixelsError, InputError
from wsitool.slides import ome_zarr_metadata
from wsitool.slides.level import Level, Pixels, Size
from wsitool.slides.metadata import ImageSummary, find_scenes, has_same_aspect_ratio
from wsitool.slides.ome_zarr_metadata import ImageMetadata
from wsitool.slides.pyramid import Pyramid, UnsupportedFormatError
from wsitool.slides.stored_level import StoredLevel, build_rgb_levels
from wsitool.utils.zarr_stores import list_store_files

MIN_READ_SIZE = 512  # pixels; smaller chunks are read in groups, because a read has a fixed cost
# This pipeline decodes a group of chunks about twice as fast as zarr's default pipeline.
ZARR_SETTINGS = {"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"}
IMAGE_CODECS = ("jpeg", "jpeg2k", "jpegxl", "jpegxr", "png", "webp")

_settings_lock = threading.Lock()  # zarr's settings are process-wide

imagecodecs.numcodecs.register_codecs(IMAGE_CODECS, verbose=False)  # for Zarr format 2
imagecodecs.zarr.register_codecs(IMAGE_CODECS, verbose=False)


class _Image(NamedTuple):
    directory: Path
    metadata: ImageMetadata
    arrays: list[Any]  # a zarr array for each level, finest first
    summary: ImageSummary


def open_zarr_pyramid(store: Path) -> Pyramid:
    """Open the one brightfield scene in `store`. Raise InputError if it has none, or several."""
    try:
        images = list(map(_open_image, ome_zarr_metadata.list_image_directories(store)))
    except FileNotFoundError as error:
        raise InputError(f"the store is incomplete ({error}); copy it again") from error
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        message = f"the store's metadata is invalid or names an unknown codec ({error})"
        raise UnsupportedFormatError(message) from error
    image, *other_scenes = (images[i] for i in find_scenes([image.summary for image in images]))
    if other_scenes:
        raise InputError(
            f"the store holds {len(other_scenes) + 1} scenes; give each scene's directory, such "
            f"as {image.directory}, or a link to it whose name is the slide id"
        )
    stored_levels = [
        _ZarrLevel(image, array)
        for array in image.arrays
        if has_same_aspect_ratio(_get_size(image.metadata, array.shape), image.summary.size)
    ]
    if not all(level.get_stored_block_mask().any() for level in stored_levels):
        raise InputError("the store is incomplete (a level is empty); copy or convert it again")
    levels = build_rgb_levels(stored_levels, is_rgb8=False)
    # Level sizes are rounded, which distorts the ratio least along the longer axis.
    downsamples = [max(levels[0].size) / max(level.size) for level in levels]
    return Pyramid("ome-zarr", "zarr", levels, downsamples, lambda: None, image.summary.mpp)


def _open_image(directory: Path) -> _Image:
    metadata = ome_zarr_metadata.read_image_metadata(directory)
    multiscale = metadata.multiscales[0]
    # Given a LocalStore, zarr never interprets a path as a URL.
    store = LocalStore(directory.absolute(), read_only=True)
    with _settings_lock, zarr.config.set(ZARR_SETTINGS):
        arrays = [zarr.open_array(store, path=item.path, mode="r") for item in multiscale.datasets]
    sizes = [_get_size(metadata, array.shape) for array in arrays]
    order = sorted(range(len(arrays)), key=sizes.__getitem__, reverse=True)
    mpp = multiscale.compute_mpp(multiscale.datasets[order[0]])
    summary = ImageSummary(multiscale.name or "", sizes[order[0]], mpp)
    return _Image(directory, metadata, [arrays[index] for index in order], summary)


def _get_size(metadata: ImageMetadata, shape: tuple[int, ...]) -> Size:
    """Return the lengths of the x and y axes in `shape`."""
    lengths = dict(zip(metadata.multiscales[0].axis_names, shape, strict=True))
    return lengths["x"], lengths["y"]


class _ZarrLevel(StoredLevel):
    """One array. A block is a chunk, with all its channels."""

    def __init__(self, image: _Image, array: Any) -> None:
        metadata, self._array = image.metadata, array
        self._axes, self._rgb_order = metadata.multiscales[0].axis_names, metadata.rgb_order
        self._check_single_rgb_plane()
        super().__init__(_get_size(metadata, array.shape), _get_size(metadata, array.chunks))
        is_stored = self._find_stored_chunks(image.directory / array.path)
        self._is_stored = is_stored.all(axis=0)
        # A writer omits a chunk that equals `fill_value`. No brightfield channel is 0 on its own.
        self._lacks_channel = is_stored.any(axis=0) & ~self._is_stored & (not array.fill_value)

    def _check_single_rgb_plane(self) -> None:
        lengths, dtype = dict(zip(self._axes, self._array.shape, strict=True)), self._array.dtype
        extra_axes = {axis: n for axis, n in lengths.items() if axis not in ("x", "y") and n > 1}
        if extra_axes != {"c": 3} or dtype.kind != "u" or dtype.itemsize > 2:
            shape = ", ".join(f"{axis}={length}" for axis, length in lengths.items())
            raise InputError(
                f"the image is {dtype} ({shape}), not one focal plane and time point with three "
                "8-bit or 16-bit channels; export a brightfield color image"
            )

    def _find_stored_chunks(self, directory: Path) -> NDArray[np.bool_]:
        """Return whether each chunk's file exists: [channel files, block rows, block columns]."""
        array, names = self._array, set(list_store_files(directory))
        file_shape = np.array(array.shards or array.chunks)  # a shard is a file of several chunks
        counts = (-(-np.array(array.shape) // file_shape)).tolist()
        keys = map(array.metadata.encode_chunk_key, product(*map(range, counts)))
        is_stored = self._to_planes(np.reshape([key in names for key in keys], counts))
        y_factor, x_factor = (file_shape // array.chunks)[list(map(self._axes.index, "yx"))]
        row_count, column_count = self.grid_shape
        return is_stored.repeat(y_factor, 1).repeat(x_factor, 2)[:, :row_count, :column_count]

    def _to_planes(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return a view [channels, y, x] of `values`, which has the array's axes."""
        values = np.moveaxis(values, list(map(self._axes.index, "cyx")), (-3, -2, -1))
        return values.reshape(values.shape[-3:])

    def get_stored_block_mask(self) -> NDArray[np.bool_]:
        return np.asarray(self._is_stored)

    def read_raw_block(self, column: int, row: int) -> NDArray[Any] | None:
        if self._lacks_channel[row, column]:
            raise DamagedPixelsError("a channel of a stored tile is missing")
        return (
            self._read_cell(self.block_size, column, row) if self._is_stored[row, column] else None
        )

    def _read_cell(self, size: Size, column: int, row: int) -> NDArray[Any]:
        """Read [rows, columns, 3] at the stored bit depth, from a grid whose cells have `size`."""
        spans = {
            "x": slice(column * size[0], (column + 1) * size[0]),
            "y": slice(row * size[1], (row + 1) * size[1]),
        }
        try:
            values = self._array[tuple(spans.get(axis, slice(None)) for axis in self._axes)]
        except Exception as error:  # each codec has its own exception types
            if isinstance(error, OSError) and error.errno:  # raised by the file system
                raise
            raise DamagedPixelsError(f"a stored tile is damaged ({error})") from error
        planes = self._to_planes(values)
        return np.stack([planes[index] for index in self._rgb_order], axis=2)

    def build_level(self) -> Level:
        """Return a level whose blocks are groups of chunks."""
        column_count, row_count = np.maximum(1, np.floor_divide(MIN_READ_SIZE, self.block_size))
        group_size = int(column_count * self.block_size[0]), int(row_count * self.block_size[1])
        return Level(self.size, group_size, partial(self._decode_group, group_size))

    def _decode_group(self, size: Size, column: int, row: int) -> Pixels:
        """Decode a group of chunks: in one read if all are stored, and otherwise one by one."""
        (left, top), chunk_size = np.multiply((column, row), size).tolist(), self.block_size
        rows = slice(top // chunk_size[1], (top + size[1]) // chunk_size[1])
        columns = slice(left // chunk_size[0], (left + size[0]) // chunk_size[0])
        if self._is_stored[rows, columns].all():
            return self.convert_to_rgb(self._read_cell(size, column, row))
        return super().build_level().read_region(left, top, *size)
