"""Masks, features and signatures (for duplicate slide detection), stored as safetensors."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from wsitool.artifacts.files import wrap_read_errors, write_bytes
from wsitool.artifacts.header import Header
from wsitool.errors import InputError
from wsitool.tissue.grid import TileGrid, compute_footprint


class Features(NamedTuple):
    """One scale's tiles and their features."""

    grid: TileGrid
    values: NDArray[Any]  # float32 [n, d], or the tiles' pixels as uint8 [n, size, size, 3]


def concatenate_features(slides: Sequence[Features]) -> NDArray[Any]:
    """Concatenate the `values` of `slides` along the tile axis, without a copy for one slide."""
    return np.concatenate([values for _, values in slides]) if len(slides) > 1 else slides[0].values


def write_mask(path: Path, header: Header, mask: NDArray[np.bool_]) -> None:
    _write_tensors(path, header, {"mask": mask})


def read_mask(path: Path) -> NDArray[np.bool_]:
    with wrap_read_errors(path):
        return safetensors.numpy.load_file(path)["mask"]


def write_signature(path: Path, header: Header, signature: NDArray[np.int8]) -> None:
    _write_tensors(path, header, {"signature": signature})


def read_signature(path: Path) -> NDArray[np.int8]:
    with wrap_read_errors(path):
        return safetensors.numpy.load_file(path)["signature"]


def write_features(path: Path, header: Header, scales: Iterable[Features]) -> None:
    tensors: dict[str, NDArray[Any]] = {}
    for grid, values in scales:
        arrays = {"features": values, "coords": grid.coordinates, "tissue": grid.tissue_fractions}
        tensors |= {f"{name}@{grid.mpp:g}": array for name, array in arrays.items()}
    _write_tensors(path, header, tensors)


def read_feature_grids(path: Path, header: Header, scales: Iterable[float]) -> list[TileGrid]:
    """Read only the tile grids at `scales` (mpp) from `path`, whose header is `header`."""
    tiling, grids = header.recipe.tiling, []
    assert tiling is not None
    finest_size = compute_footprint(tiling.size, tiling.scales[0], header.slide.mpp)
    with wrap_read_errors(path), safetensors.safe_open(path, "numpy") as file:
        for mpp in scales:
            arrays = (file.get_tensor(f"{name}@{mpp:g}") for name in ("coords", "tissue"))
            grids.append(TileGrid(mpp, finest_size * tiling.get_scale_factor(mpp), *arrays))
    return grids


def read_features(path: Path, header: Header, scales: Iterable[float]) -> list[Features]:
    """Read the features at `scales` (mpp) from `path`, whose header is `header`."""
    features = []
    with wrap_read_errors(path), safetensors.safe_open(path, "numpy") as file:
        for grid in read_feature_grids(path, header, scales):
            values = file.get_tensor(f"features@{grid.mpp:g}")
            check_finite(path, values, "delete it and rerun")
            features.append(Features(grid, values))
    return features


def check_finite(path: Path, values: NDArray[Any], hint: str) -> None:
    if values.dtype != np.uint8 and not np.isfinite(values).all():
        raise InputError(f"{path} holds features that are not finite (NaN or infinity); {hint}")


def read_tensor_shapes(path: Path) -> dict[str, list[int]]:
    with wrap_read_errors(path), safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        return {name: file.get_slice(name).get_shape() for name in names}


def _write_tensors(path: Path, header: Header, tensors: Mapping[str, NDArray[Any]]) -> None:
    # safetensors stores an array's raw memory, ignoring its strides.
    contiguous = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    write_bytes(path, safetensors.numpy.save(contiguous, header.to_metadata(path)))
