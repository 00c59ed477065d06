"""Importing the feature files of CLAM, TRIDENT and STAMP, and exporting features for them."""

import hashlib
import io
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray

from wsitool.artifacts.files import wrap_errors, write_bytes
from wsitool.artifacts.header import Header
from wsitool.artifacts.records import anonymize_encoder_name
from wsitool.artifacts.tensors import Features, check_finite
from wsitool.errors import InputError, UsageError
from wsitool.recipes import MPP_AT_1X, ImportRecipe, Recipe, normalize_scales
from wsitool.slides.identity import Box, SlideInfo
from wsitool.tissue.grid import TileGrid

# Tile size (equal to the stride) in pixels and in µm. STAMP 1.x files do not store it.
STAMP_1_STRIDE, STAMP_1_MICRONS = 224, 256


class _FeatureFile(NamedTuple):
    values: NDArray[Any]
    coords: NDArray[Any] | None = None
    encoder: str = ""
    mpp: float | None = None
    tile_size: float = 0  # in the unit of `coords`; 0 if unknown
    is_in_microns: bool = False
    patch_size: int | None = None  # in pixels at `mpp`
    is_transposed: bool = False  # the file stored `coords` as (y, x)
    is_slide_level: bool = False  # `values` is a slide encoder's one vector for the whole slide

    @property
    def patch_size_um(self) -> float | None:
        size = self.tile_size if self.is_in_microns else (self.patch_size or 0) * (self.mpp or 0)
        return float(f"{size:.4g}") or None


type LoadedFiles = Mapping[Path, _FeatureFile | None]  # None for a file without features


def read_external_features(
    slide_id: str,
    paths: Sequence[Path],
    slide: SlideInfo | None,
    scale_count: int,
    loaded_files: LoadedFiles | None = None,
) -> tuple[Header, list[Features]]:
    """Convert one slide's files to the header and features of an artifact of `scale_count` scales.

    If `slide` is None, the header describes the area that the tiles cover. Its `mpp` is then 1 if
    the coordinates are in µm, and 0 (unknown) if they are in pixels. `loaded_files` is the content
    of `paths`, if the caller has read them.
    """
    files = read_scales(paths, scale_count, loaded_files)
    if len(files) < scale_count:
        hint = "give a directory for each scale"
        raise InputError(f"{paths[0]} has features at one scale, and the model reads two; {hint}")
    finest_file, has_coordinates = files[0], all(file.coords is not None for file in files)
    features = [
        _convert_features(file, slide.mpp if slide else 1, has_coordinates) for file in files
    ]
    digest = _hash_features(files, features)
    if slide is None:
        extents = [grid.coordinates.max(0) + grid.size for grid, _ in features]
        width, height = np.max(extents, 0).tolist()
        mpp, bounds = float(finest_file.is_in_microns), Box(0, 0, width, height)
        slide = SlideInfo(slide_id, paths[0].absolute(), digest, mpp, width, height, bounds, False)
    is_size_stated = finest_file.patch_size_um is not None
    recipe = ImportRecipe(
        finest_file.encoder,
        finest_file.values.shape[1],
        tuple(file.mpp for file in files),
        has_coordinates,
        patch_size=tuple(file.patch_size for file in files),
        patch_size_um=tuple(file.patch_size_um for file in files),
        tile_spacing=None if is_size_stated else features[0].grid.size or None,
        is_slide_level=finest_file.is_slide_level or UNSET,
    )
    return Header(slide, Recipe(imported=recipe), {"features": digest}), features


def _hash_features(files: Sequence[_FeatureFile], features: Sequence[Features]) -> str:
    """Hash the feature rows, sorted in raster order of the coordinates as the file stores them.

    Models identify their training slides by this hash, so it must not change when `_read_h5` swaps
    (y, x) coordinates to (x, y).
    """
    digest = hashlib.sha256()
    for file, (grid, values) in zip(files, features, strict=True):
        order = np.lexsort(grid.coordinates.T[::-1]) if file.is_transposed else slice(None)
        digest.update(values[order])
    return digest.hexdigest()[:32]


def read_scales(
    paths: Sequence[Path], max_scale_count: int, loaded_files: LoadedFiles | None = None
) -> list[_FeatureFile]:
    """Read one slide's files, and return one file for each of up to `max_scale_count` scales.

    The finest scale is first. The order is by `mpp` if the files store distinct values, and
    otherwise by descending tile count.
    """
    files: list[_FeatureFile] = []
    # CLAM writes each slide twice: prefer the copy with coordinates. Skip files without features.
    candidates = filter(
        None, loaded_files.values() if loaded_files else map(_read_feature_file, paths)
    )
    for file in sorted(candidates, key=lambda file: file.coords is None):
        if not any(np.array_equal(file.values, other.values) for other in files):
            files.append(file)
    if not files:
        raise InputError(f"{paths[0]} has no dataset named features or feats")
    if len(files) == 1:
        return files
    names = " and ".join(map(str, paths))
    has_distinct_mpps = len({file.mpp for file in files} - {None}) == len(files)
    if not has_distinct_mpps and max_scale_count == 1:
        raise UsageError(
            f"{names} have the same name but different features, and the model reads one scale. If "
            "they are two scales of a slide, give only one directory; if they are two slides, give "
            "the directory above both; if they are from two encoders, train with --concatenate"
        )
    if len(files) > 2 or len({(file.values.shape[1], file.encoder) for file in files}) > 1:
        hint = "give fewer directories, or train with --concatenate"
        raise InputError(f"{names} are not two scales of one encoder; {hint}")
    if not has_distinct_mpps and len(files[0].values) == len(files[1].values):
        raise InputError(
            f"{names} differ, but neither is a coarser scale of the other; give only one of them"
        )
    files.sort(key=lambda file: (has_distinct_mpps and file.mpp) or -len(file.values))
    return files[:max_scale_count]


def group_by_encoder(paths: Sequence[Path], scale_count: int) -> Sequence[LoadedFiles]:
    """Read one slide's files, and group them by encoder, in order of `paths`.

    A group may contain duplicates and several scales. Raise InputError if files of different scales
    cannot be paired, because several groups have the same encoder name and feature count.
    """
    groups: list[dict[Path, _FeatureFile]] = []
    for path in paths:
        if (file := _read_feature_file(path)) is None:
            continue
        copies = (
            group
            for group in groups
            if any(np.array_equal(file.values, other.values) for other in group.values())
        )
        scales = (
            group
            for group in groups
            if all(_is_other_scale(file, other, scale_count) for other in group.values())
        )
        if (group := next(chain(copies, scales), None)) is None:
            groups.append(group := {})
        group[path] = file
    group_encoders = [
        {(file.values.shape[1], file.encoder) for file in group.values()} for group in groups
    ]
    for group, encoders in zip(groups, group_encoders, strict=True):
        first, *others = (file.values for file in group.values())
        is_ambiguous = sum(bool(encoders & other_encoders) for other_encoders in group_encoders) > 1
        if is_ambiguous and not all(np.array_equal(first, values) for values in others):
            raise InputError(
                f"the scales in {' and '.join(map(str, paths))} cannot be paired, since their "
                "encoders differ in neither name nor feature count; give one scale, or .h5 files "
                "with the attribute encoder"
            )
    if not groups:
        return [dict.fromkeys(paths)]
    return groups


def _is_other_scale(file: _FeatureFile, other: _FeatureFile, scale_count: int) -> bool:
    if (file.values.shape[1], file.encoder) != (other.values.shape[1], other.encoder):
        return False
    if file.mpp and other.mpp:
        return file.mpp != other.mpp
    return scale_count > 1 and len(file.values) != len(other.values)


def is_single_slide(paths: Sequence[Path]) -> bool:
    """Return whether `paths`, which have the same name, belong to one slide.

    They do if their features are equal, or if they store different `mpp` values.
    """
    try:
        read_scales(paths, 1)
    except UsageError:
        return False
    except InputError:  # processing the slide raises this error again, failing only that slide
        pass
    return True


def _read_feature_file(path: Path) -> _FeatureFile | None:
    readers = {".h5": _read_h5, ".npy": _read_npy, ".pt": _read_pt}
    with wrap_errors(f"{path} is damaged, or is not a plain array of features"):
        if (file := readers[path.suffix.lower()](path)) is None:
            return None
        values = np.ascontiguousarray(_drop_batch_axis(file.values), np.float32)
    # TRIDENT stores the coordinates of all the tiles beside a slide encoder's vector.
    has_several_tiles = file.coords is not None and file.coords.size > 2
    if values.ndim == 1 or (values.shape[:-1] == (1,) and has_several_tiles):
        values, file = np.atleast_2d(values), file._replace(coords=None, is_slide_level=True)
    if values.ndim != 2 or not values.size:
        raise InputError(
            f"{path} has features of shape {values.shape}, not a vector or a row per tile"
        )
    if file.coords is not None and (shape := file.coords.shape) != (len(values), 2):
        raise InputError(f"{path} has {len(values)} tiles but coordinates of shape {shape}")
    check_finite(path, values, "extract them again")
    return file._replace(values=values, mpp=normalize_scales([file.mpp])[0] if file.mpp else None)


def _drop_batch_axis(array: NDArray[Any]) -> NDArray[Any]:
    return array[0] if array.ndim == 3 and len(array) == 1 else array


def _read_npy(path: Path) -> _FeatureFile:
    return _FeatureFile(np.load(path, allow_pickle=False))


def _read_pt(path: Path) -> _FeatureFile:
    """Read a tensor or, as TRIDENT saves it, a NumPy array. No other type is unpickled."""
    import torch

    reconstruct = np.empty(0).__reduce__()[0]
    safe_globals: list[Any] = [reconstruct, (reconstruct, "numpy.core.multiarray._reconstruct")]
    safe_globals += np.ndarray, np.dtype, *(type(np.dtype(f"f{size}")) for size in (2, 4, 8))
    torch.serialization.add_safe_globals(safe_globals)
    content = torch.load(path, "cpu", weights_only=True)
    return _FeatureFile(torch.as_tensor(content).detach().float().numpy())


def _read_h5(path: Path) -> _FeatureFile | None:
    import h5py

    with h5py.File(path, "r") as file:
        if (features := file.get("features", file.get("feats"))) is None:
            return None
        attributes = {**file.attrs, **features.attrs, **getattr(file.get("coords"), "attrs", {})}
        attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()}
        # STAMP 1 may add color-augmented copies of the tiles.
        rows = ~file["augmented"][()] if "augmented" in file else slice(None)
        values, is_stamp, coords = _drop_batch_axis(features[()])[rows], "feats" in file, None
        if "coords" in file:
            coords = _merge_scenes(_drop_batch_axis(file["coords"][()])[rows])
    encoder = anonymize_encoder_name(
        str(attributes.get("encoder", attributes.get("extractor", "")))
    )
    patch_size = attributes.get("tile_size_px", attributes.get("patch_size"))
    result = _FeatureFile(values, coords, encoder, patch_size=_parse_patch_size(patch_size))
    tile_size = attributes.get("tile_size")
    if tile_size_um := attributes.get(
        "tile_size_um", tile_size if attributes.get("unit") == "um" else None
    ):
        mpp = tile_size_um / attributes["tile_size_px"] if "tile_size_px" in attributes else None
        return result._replace(mpp=mpp, tile_size=float(tile_size_um), is_in_microns=True)
    if is_stamp and coords is not None and _is_stamp_1(coords, tile_size):
        mpp = STAMP_1_MICRONS / STAMP_1_STRIDE
        is_transposed = not tile_size and _is_transposed(coords)
        return result._replace(
            coords=(coords[:, ::-1] if is_transposed else coords) * mpp,
            mpp=mpp,
            tile_size=STAMP_1_MICRONS,
            is_in_microns=True,
            patch_size=STAMP_1_STRIDE,
            is_transposed=is_transposed,
        )
    mpp = MPP_AT_1X / float(attributes.get("target_magnification", np.inf))
    return result._replace(mpp=mpp, tile_size=float(attributes.get("patch_size_level0", 0)))


def _parse_patch_size(attribute: Any) -> int | None:
    """Return the width in an HDF5 attribute, which is a number or a (width, height) pair."""
    return None if attribute is None else round(float(np.ravel(attribute)[0]))


def _is_stamp_1(coords: NDArray[Any], tile_size: float | None) -> bool:
    return round(tile_size or _estimate_stride(coords)) == STAMP_1_STRIDE


def _is_transposed(coords: NDArray[Any]) -> bool:
    """Return whether `coords` are (y, x), as STAMP 1.0 to 1.1.1 writes them for a cached JPEG.

    STAMP 1 always writes the tiles row by row, so y is the coordinate that never decreases.
    """
    is_sorted = (coords[1:] >= coords[:-1]).all(axis=0)
    return bool(is_sorted[0] and not is_sorted[1])


def _merge_scenes(coords: NDArray[Any]) -> NDArray[Any]:
    """Return [n, 2] coordinates, from an array that may have a third column of scene indices."""
    if coords.ndim != 2 or coords.shape[1] != 3:
        return coords
    scene_column = 2 if coords[:, 2].max() <= coords[:, 0].max() else 0
    points, scenes = np.delete(coords, scene_column, axis=1), coords[:, scene_column]
    # If each scene has its own origin, offset the scenes along x so that they do not overlap.
    if len(np.unique(points, axis=0)) < len(points):
        x_offset = points[:, 0].max() + 2 * _estimate_stride(points)
        points[:, 0] += (np.unique_inverse(scenes).inverse_indices * x_offset).astype(points.dtype)
    return points


def _estimate_stride(coords: NDArray[Any]) -> float:
    steps = np.concatenate([np.diff(np.unique(axis)) for axis in coords.T])
    return float(steps.min()) if len(steps) else 0


def _convert_features(file: _FeatureFile, slide_mpp: float, has_coordinates: bool) -> Features:
    """Convert `file.coords` to level-0 pixels, and sort the tiles by y and then by x.

    The transformer models require this raster order.
    """
    mpp, tile_count = file.mpp or math.nan, len(file.values)
    tissue = np.full(tile_count, np.nan, np.float32)
    if file.coords is None or not has_coordinates:
        return Features(TileGrid(mpp, 0, np.zeros((tile_count, 2), np.int64), tissue), file.values)
    scale = slide_mpp if file.is_in_microns else 1
    coords = np.rint(file.coords / scale).astype(np.int64)
    order = np.lexsort(coords.T)
    steps = np.abs(np.diff(coords[order], axis=0)).max(axis=1)
    size = round(file.tile_size / scale) or (int(np.bincount(steps).argmax()) if len(steps) else 0)
    return Features(TileGrid(mpp, size, coords[order], tissue), file.values[order])


def write_h5(path: Path, header: Header, features: Features) -> None:
    """Write one scale in TRIDENT's layout, which is a superset of CLAM's."""
    import h5py

    (grid, values), slide, recipe = features, header.slide, header.recipe
    assert recipe.tiling is not None
    assert recipe.encoder is not None
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.create_dataset("features", data=values).attrs.update(
            encoder=recipe.encoder.name, name=slide.id
        )
        file.create_dataset("coords", data=grid.coordinates).attrs.update(
            patch_size=recipe.tiling.size,
            patch_size_level0=grid.size,
            level0_magnification=MPP_AT_1X / slide.mpp,
            target_magnification=MPP_AT_1X / grid.mpp,
            overlap=round(recipe.tiling.size * recipe.tiling.overlap),
            level0_width=slide.width,
            level0_height=slide.height,
        )
    write_bytes(path, content.getvalue())
