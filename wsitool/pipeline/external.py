"""Checks and conversions for external features, which another tool (CLAM, TRIDENT, STAMP) made.

`SourceResolver` converts external feature files to wsitool's `Header` and `Features`. The result
may still lack coordinates, a tile size or the slide file. The functions here also accept wsitool's
own artifacts, so that their callers need no special case.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from wsitool.artifacts.external_features import read_external_features, read_scales
from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import is_external
from wsitool.artifacts.model import ModelInfo
from wsitool.errors import InputError
from wsitool.models.registry import get_architecture
from wsitool.pipeline.concatenation import join_external_features
from wsitool.recipes import Recipe
from wsitool.slides.identity import Box, SlideInfo

log = logging.getLogger(__name__)

SPACING_TOLERANCE = 0.2  # relative; exceeds the mpp variation among scanners of one magnification


def check_distinct_scales(paths: Sequence[Path], scale_count: int) -> None:
    """Raise UsageError if a slide's feature `paths` cannot be assigned to `scale_count` scales."""
    if len({path.suffix for path in paths}) < len(paths):
        with suppress(InputError):  # reported later, as the failure of this slide alone
            read_scales(paths, scale_count)


def check_made_from_features(path: Path, header: Header, feature_paths: Sequence[Path]) -> None:
    """Raise InputError if the artifact at `path` was made from external features of other content.

    `feature_paths` are the slide's current external feature files, which are compared by hash.
    """
    if (imported := header.recipe.imported) and feature_paths:
        read_files = join_external_features if imported.concatenated else read_external_features
        current_header = read_files("", feature_paths, None, len(imported.scales))[0]
        if current_header.input_hash != header.input_hash:
            raise InputError(f"{path} was not made from the features in {feature_paths[0]}")


def check_image_available(slide: SlideInfo) -> None:
    """Raise InputError if `slide` describes a feature file, which has no pixels."""
    if is_external(slide.path):
        raise InputError(
            "another tool's features do not include the image; give them together with the slide"
        )


def check_coordinates_available(info: ModelInfo, recipe: Recipe) -> None:
    """Raise InputError if the model needs tile coordinates and features of `recipe` have none."""
    imported, name = recipe.imported, info.architecture
    if imported and not imported.has_coordinates and get_architecture(name).needs_coordinates:
        cause = ".pt and .npy files lack; give the .h5 files"
        if imported.is_slide_level:
            cause = "one vector per slide lacks; use --arch mean"
        raise InputError(f"{name} needs the tiles' coordinates, which {cause}")


def warn_about_tile_spacing(info: ModelInfo, header: Header) -> None:
    """Warn if external features have another tile spacing, in pixels, than the training slides.

    The check applies only to feature files that do not record their tile size in µm.
    """
    actual = header.recipe.imported and header.recipe.imported.tile_spacing
    expected = info.recipe.imported and info.recipe.imported.tile_spacing
    if actual and expected and not math.isclose(actual, expected, rel_tol=SPACING_TOLERANCE):
        message = (
            "%s: its tiles are %d pixels apart, and those of a training slide %d; check that the "
            "patch size and magnification were the same"
        )
        log.warning(message, header.slide.id, actual, expected)


def align_to_slide(
    slide: SlideInfo | None, header: Header, rows: pl.DataFrame
) -> tuple[Header, pl.DataFrame]:
    """Return a tile table's `header` and `rows` in the level-0 pixels of `slide`.

    Only the tiles of external features that were read without the slide file need converting. If
    the slide file is still unavailable, the coordinates are unchanged, and the slide bounds in the
    header are set to the extent of the tiles.
    """
    if header.recipe.imported and header.recipe.imported.is_slide_level:
        raise InputError(
            "its features are one vector for the whole slide, so there are no tiles to draw; for a "
            "heatmap, train a model on tile features"
        )
    if rows["size"].has_nulls():
        raise InputError("its features have no tile coordinates, so no map can be drawn")
    stored_slide = header.slide
    if header.has_slide:
        return replace(header, slide=slide or stored_slide), rows
    if slide is None or is_external(slide.path):
        width, height = rows.select((pl.col("x", "y") + pl.col("size")).max()).row(0)
        extent = replace(stored_slide, width=width, height=height, bounds=Box(0, 0, width, height))
        return replace(header, slide=extent), rows
    if not stored_slide.width:  # format 1 did not record whether the coordinates are pixels or µm
        raise InputError(
            "its attention table was made by an earlier wsitool without the slide; predict it again"
        )
    factor = stored_slide.mpp / slide.mpp if stored_slide.mpp else 1
    rows = rows.with_columns((pl.col("x", "y", "size") * factor).round().cast(pl.Int64))
    max_x, max_y = rows.select(pl.col("x", "y").max()).row(0)
    if max_x >= slide.width or max_y >= slide.height:
        raise InputError(
            f"its tiles lie outside {slide.path.name}, which has {slide.width:,} × "
            f"{slide.height:,} pixels; give the slide that the features were made from"
        )
    return replace(header, slide=slide), rows
