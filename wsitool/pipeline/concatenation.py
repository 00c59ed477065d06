"""`--concatenate`: join the features that several encoders computed from the same tiles.

Each encoder's features are a *part*. The parts are sorted by their recipes, so that the order of
the inputs does not change a model or its predictions.
"""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import UNSET

from wsitool.artifacts.external_features import group_by_encoder, read_external_features
from wsitool.artifacts.header import Header
from wsitool.artifacts.records import compute_digest
from wsitool.artifacts.tensors import Features, read_feature_grids, read_features
from wsitool.errors import InputError, UsageError
from wsitool.pipeline.staleness import check_copies_agree, get_stale_reason
from wsitool.recipes import EncoderRecipe, ImportRecipe, Recipe
from wsitool.slides.identity import SlideInfo
from wsitool.tissue.grid import TileGrid

log = logging.getLogger(__name__)


class FeaturePart(NamedTuple):
    """One encoder's features of a slide."""

    paths: Sequence[Path]  # one path, or one for each scale of external features
    header: Header

    def load_features(self, scales: Sequence[float]) -> list[Features]:
        """Return the features at each of `scales` (mpp), or the pixels if a file caches tiles."""
        if imported := self.header.recipe.imported:
            slide = self.header.slide if self.header.has_slide else None
            return read_external_features("", self.paths, slide, len(imported.scales))[1]
        return read_features(self.paths[0], self.header, scales)


def join_feature_parts(parts: Sequence[Sequence[Features]]) -> list[Features]:
    """Concatenate the features [n, d] of `parts` along d, separately for each scale.

    `parts` is indexed by [encoder][scale]. Every part must have the same tiles.
    """
    if len(parts) == 1:
        return list(parts[0])
    return [
        Features(scale[0].grid, np.hstack([values for _, values in scale]))
        for scale in zip(*parts, strict=True)
    ]


def join_artifacts(headers: Mapping[Path, Header]) -> tuple[Header, list[FeaturePart]]:
    """Return the header and the parts of the concatenation of the feature files in `headers`.

    Raise InputError if the files differ in anything but their encoder and their coarse scales.
    """
    copies_by_encoder: dict[EncoderRecipe, dict[Path, Header]] = {}
    for path, header in headers.items():
        assert header.recipe.encoder is not None
        copies_by_encoder.setdefault(header.recipe.encoder, {})[path] = header
    encoders, parts = sorted(copies_by_encoder, key=EncoderRecipe.get_sort_key), []
    for copies in map(copies_by_encoder.__getitem__, encoders):
        check_copies_agree(copies)
        parts.append(FeaturePart([path := next(iter(copies))], copies[path]))
    tilings = [part.header.recipe.tiling for part in parts if part.header.recipe.tiling]
    scales = set.intersection(*(set(tiling.scales) for tiling in tilings))
    first_header, *other_headers = (
        replace(header, recipe=replace(header.recipe, tiling=tiling.restrict_scales(scales)))
        for (_, header), tiling in zip(parts, tilings, strict=True)
    )
    for part, header in zip(parts[1:], other_headers, strict=True):
        header_without_encoder = replace(header, recipe=replace(header.recipe, encoder=None))
        if reason := get_stale_reason(header_without_encoder, first_header):
            raise _make_tiles_error(parts[0], part, reason)
        grids = (
            read_feature_grids(paths[0], part_header, scales)
            for paths, part_header in (parts[0], part)
        )
        _check_same_tiles(parts[0], part, *grids)
    encoder, *following_encoders = (
        single_encoder for recipe in encoders for single_encoder in recipe.encoders
    )
    encoder = replace(encoder, concatenated=tuple(following_encoders) or UNSET)
    return replace(first_header, recipe=replace(first_header.recipe, encoder=encoder)), parts


def join_external_features(
    slide_id: str, paths: Sequence[Path], slide: SlideInfo | None, scale_count: int
) -> tuple[Header, list[FeaturePart], list[Features]]:
    """Return the header, the parts and the features of the concatenation of external files.

    The arguments are those of `read_external_features`.
    """
    loaded_parts = []
    for files in group_by_encoder(paths, scale_count):
        group = list(files)
        header, features = read_external_features(slide_id, group, slide, scale_count, files)
        assert header.recipe.imported is not None
        loaded_parts.append((header.recipe.imported, FeaturePart(group, header), features))
    distinct_encoders = {(recipe.features, recipe.encoder) for recipe, _, _ in loaded_parts}
    if len(distinct_encoders) < len(loaded_parts):
        names = _derive_encoder_names([part.paths[0] for _, part, _ in loaded_parts])
        loaded_parts = [
            (copy.replace(recipe, encoder=name), part, features)
            for name, (recipe, part, features) in zip(names, loaded_parts, strict=True)
        ]
    loaded_parts.sort(key=lambda item: (item[0].features, item[0].encoder))
    recipes, parts, features_by_part = map(list, zip(*loaded_parts, strict=True))
    header = parts[0].header
    if len(parts) == 1:
        return header, parts, features_by_part[0]
    for recipe, part, features in loaded_parts[1:]:
        if reason := _describe_geometry_difference(recipe, recipes[0]):
            raise _make_tiles_error(parts[0], part, reason)
        grids = ([grid for grid, _ in scales] for scales in (features_by_part[0], features))
        _check_same_tiles(parts[0], part, *grids)
    recipe = copy.replace(
        recipes[0],
        encoder=" + ".join(recipe.encoder for recipe in recipes if recipe.encoder),
        features=sum(recipe.features for recipe in recipes),
        concatenated=tuple(recipe.features for recipe in recipes),
    )
    digest = compute_digest([part.header.settings["features"] for part in parts], 32)
    header = Header(header.slide, Recipe(imported=recipe), {"features": digest})
    return header, parts, join_feature_parts(features_by_part)


def _derive_encoder_names(paths: Sequence[Path]) -> list[str]:
    """Return an encoder name for each of `paths`, derived from one of its parent directories.

    The directory is the innermost one whose name is different for every path. Its name is hashed,
    so that the model, which stores the encoder names, does not reveal a directory name.
    """
    levels = zip(*(path.absolute().parent.parts[::-1] for path in paths), strict=False)
    if (names := next((level for level in levels if len(set(level)) == len(paths)), None)) is None:
        raise InputError(
            f"{' and '.join(map(str, paths))} differ in neither encoder name nor feature count; "
            "give each encoder a directory with a distinct name"
        )
    log.warning(
        "the feature files do not identify their encoders, so the directory names %s do; "
        "`train` and `predict` must be given directories of the same names",
        " and ".join(sorted(names)),
    )
    return [f"directory-{compute_digest(name, 8)}" for name in names]


def _describe_geometry_difference(actual: ImportRecipe, expected: ImportRecipe) -> str | None:
    if actual.is_slide_level != expected.is_slide_level:
        return "only one has a single vector for the slide"
    if actual.has_coordinates != expected.has_coordinates:
        return "only one has coordinates, so their rows cannot be matched"
    for size, other_size in zip(actual.patch_size_um, expected.patch_size_um, strict=True):
        if size and other_size and size != other_size and not actual.is_slide_level:
            return f"the tiles are {size:g} µm wide, not {other_size:g}"
    return None


def _check_same_tiles(
    first: FeaturePart,
    second: FeaturePart,
    grids: Sequence[TileGrid],
    other_grids: Sequence[TileGrid],
) -> None:
    """Raise InputError unless `grids` (of `first`) equal `other_grids` (of `second`)."""
    for grid, other_grid in zip(grids, other_grids, strict=True):
        expected, actual = grid.coordinates, other_grid.coordinates
        if len(actual) != len(expected):
            raise _make_tiles_error(first, second, f"{len(actual)} tiles, not {len(expected)}")
        if len(indices := np.flatnonzero((actual != expected).any(1))):
            points = (tuple(points[indices[0]].tolist()) for points in (actual, expected))
            raise _make_tiles_error(first, second, "a tile is at {}, not {}".format(*points))
        if grid.size != other_grid.size:
            reason = f"the tiles are {other_grid.size} level-0 pixels wide, not {grid.size}"
            raise _make_tiles_error(first, second, reason)


def _make_tiles_error(first: FeaturePart, second: FeaturePart, reason: str) -> InputError:
    return InputError(
        f"{second.paths[0]} cannot be concatenated with {first.paths[0]} ({reason}); extract the "
        "features of every encoder from the same tiles, with one --size"
    )


def find_missing_directories(paths_by_id: Mapping[str, Sequence[Path]]) -> dict[str, list[Path]]:
    """Return, by id, the missing directories of the slides that are in fewer than another slide.

    These are the directories that have a file of another slide which shares a directory with it.
    """
    directories = {key: {path.parent for path in paths} for key, paths in paths_by_id.items()}
    related: dict[Path, set[Path]] = {}
    for slide_directories in directories.values():
        for directory in slide_directories:
            related.setdefault(directory, set()).update(slide_directories)
    max_count = max(map(len, directories.values()), default=0)
    return {
        slide_id: sorted(set[Path]().union(*(related[path] for path in paths)) - paths)
        for slide_id, paths in directories.items()
        if len(paths) < max_count
    }


def assign_weights(encoders: Sequence[EncoderRecipe], path: Path | None) -> list[Path | None]:
    """Return the local weights path of each of `encoders`, or None for one to be downloaded.

    `path` is the value of `--encoder-weights`. With several encoders, it contains a subdirectory
    named after each local encoder. If exactly one encoder has no `hub_id`, `path` may instead be
    the weights of that encoder.
    """
    if path is None or len(encoders) == 1:
        return [path] * len(encoders)
    directories = [path / encoder.name.rpartition("/")[2] for encoder in encoders]
    if any(map(Path.is_dir, directories)):
        return [directory if directory.is_dir() else None for directory in directories]
    if sum(encoder.hub_id is None for encoder in encoders) == 1:
        return [None if encoder.hub_id else path for encoder in encoders]
    raise UsageError(
        f"the model has {len(encoders)} encoders, so --encoder-weights must be a directory with "
        f"a subdirectory for each local copy: {', '.join(map(str, directories))}"
    )
