"""Agreement of each slide's attention map with its annotated lesions."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from wsitool.artifacts.annotation_classes import format_classes
from wsitool.artifacts.header import Header, read_header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.lesions import LesionReader
from wsitool.artifacts.tables import read_attention
from wsitool.errors import InputError, check_option, format_truncated_list
from wsitool.evaluation.prediction_sets import PredictionSet
from wsitool.evaluation.scored_sets import ScoredSet
from wsitool.heatmaps.attention_map import AttentionMap
from wsitool.options.groups import MapChoice
from wsitool.targets.class_metrics import compute_auc
from wsitool.targets.classes import ClassTarget
from wsitool.tissue.grid import compute_coverage
from wsitool.utils.parallel import get_slide_concurrency, map_with_prefetch

log = logging.getLogger(__name__)

MAP_METRICS = "tile_auc", "dice", "top_tile_hit"
MAP_SCHEMA = {"slide_id": pl.String, "patient_id": pl.String} | dict.fromkeys(
    MAP_METRICS, pl.Float64
)
MapMetrics = tuple[float | None, float | None, float | None]
NO_METRICS = None, None, None


def score_maps(scored_set: ScoredSet, lesions: LesionReader, choice: MapChoice) -> pl.DataFrame:
    """Return `slide_id`, `patient_id` and `MAP_METRICS` for each slide not labeled benign.

    The metrics are null for a slide without an annotated lesion.
    """
    scored = scored_set.by_target[0]
    if isinstance(target := scored.target, ClassTarget) and target.benign:
        scored = scored.select_rows(scored.labels[:, 0] != target.classes.index(target.benign))
    score_map = partial(_score_map, scored_set.source, lesions, choice)
    results = list(map_with_prefetch(score_map, scored.slide_ids, get_slide_concurrency(None)))
    classes = {name for _, slide_classes in results for name in slide_classes}
    lesions.check_classes(classes, lesions.files.path)
    if (absent_classes := lesions.find_absent_classes(classes)) and classes:
        message = "no annotation has the class %s, only %s"
        log.warning(message, format_classes(absent_classes), format_classes(classes))
    rows = [
        (record.slide, record.patient, *metrics)
        for record, (metrics, _) in zip(scored.records, results, strict=True)
    ]
    table = pl.DataFrame(rows, MAP_SCHEMA, orient="row").fill_nan(None)
    unannotated_ids = table.filter(pl.col("dice").is_null())["slide_id"]
    check_option(
        len(unannotated_ids) < len(table),
        f"{lesions.files.path} marks no lesion on the slides of {scored_set.name}; name the "
        "annotation files after the slides, and check --lesion",
    )
    if count := len(unannotated_ids):
        log.warning(
            f"{scored_set.name}: {count} slides that are not benign have no annotation, so their "
            f"maps are not scored: {format_truncated_list(unannotated_ids)}"
        )
    return table


def open_attention_table(source: PredictionSet, slide_id: str) -> tuple[Path, Header]:
    """Return the path and header of the attention table of `slide_id`.

    Raise `InputError` if the table is missing or cannot be compared with annotations.
    """
    path, table = Kind.ATTENTION.get_path(source.path.parent, slide_id), source.table
    if not path.exists():
        error_message = f"attention table {path} is missing; predict the slide again"
    else:
        header = read_header(path)
        if "model" in table.columns and header.settings["model"] not in table["model"]:
            error_message = f"{path} was written by another model; predict the slide again"
        elif header.recipe.imported and not header.recipe.imported.has_coordinates:
            error_message = "its features have no tile coordinates, so no map can be drawn"
        elif not header.has_slide:
            error_message = "--annotations needs the slide file; give it to predict as an input"
        else:
            return path, header
    raise InputError(f"{slide_id}: {error_message}")


def _score_map(
    source: PredictionSet, lesions: LesionReader, choice: MapChoice, slide_id: str
) -> tuple[MapMetrics, set[str]]:
    """Return the slide's `MAP_METRICS`, and the classes of its annotations."""
    whole_slide_id = source.input_slides.get_whole_slide_id(slide_id)
    if (annotation_file := lesions.files.find_file(whole_slide_id)) is None:
        return NO_METRICS, set()
    path, header = open_attention_table(source, slide_id)
    try:
        tiles = AttentionMap.from_table(read_attention(path), header, choice)
        mask, classes = lesions.read_mask(annotation_file, header.slide)
    except InputError as error:
        raise InputError(f"{slide_id}: {error}") from error
    if not mask.any():
        return NO_METRICS, classes
    xs, column_indices = np.unique(tiles.coordinates[:, 0], return_inverse=True)
    ys, row_indices = np.unique(tiles.coordinates[:, 1], return_inverse=True)
    coverage_grid = compute_coverage(mask, xs, ys, tiles.tile_size, header.slide)
    coverage = coverage_grid[row_indices, column_indices]
    if header.slide.region and not coverage.any():  # the lesions are in the slide's other regions
        return NO_METRICS, classes
    # A lesion tile has at least half of the maximum coverage, so lesions smaller than a tile count.
    is_lesion, is_hot = (coverage > 0) & (coverage >= coverage.max() / 2), tiles.is_hot
    dice = 2 * (is_lesion & is_hot).sum() / max(1, int(is_lesion.sum() + is_hot.sum()))
    is_top_hit = tiles.values.any() and coverage[tiles.top_indices[0]] > 0
    return (compute_auc(is_lesion, tiles.values), float(dice), float(is_top_hit)), classes
