"""Classify a slide's tissue with a model's tile classifiers, and measure each class's area."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.artifacts.files import wrap_read_errors
from wsitool.artifacts.model import TileClassifierInfo
from wsitool.artifacts.tables import TILE_PROBABILITY_PREFIX, TileValues, build_tile_table
from wsitool.artifacts.tissue_areas import Core, TissueAreas, find_gleason_classes
from wsitool.errors import InputError
from wsitool.inference.model import Model
from wsitool.inference.tile_classifier import LinearClassifier, TileVectorizer
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.slide_data import SlideData
from wsitool.slides.identity import SlideInfo
from wsitool.tissue.class_map import FIRST_CLASS_CODE, GLASS_CODE, ClassMap, build_class_map
from wsitool.tissue.cores import measure_cores
from wsitool.tissue.grid import TileGrid
from wsitool.utils.parallel import DropCacheOnPickle, locked_cached_property

log = logging.getLogger(__name__)

MIN_CLASSIFIED_FRACTION = 0.9  # of the tissue; below it, a warning reports underestimated areas


class TissuePrediction(NamedTuple):
    areas: TissueAreas
    tiles: TileValues  # every tile of the finest scale, with the `tile_p_CLASS` columns
    class_map: ClassMap | None  # None for features without coordinates

    def add_to_table(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return the attention `table` with the class probability columns of `tiles` added.

        A row is appended for each tile that `table` lacks.
        """
        rows = build_tile_table([self.tiles])
        if not self.tiles.grid.has_coordinates:  # the finest scale's rows come first
            return pl.concat([table, rows.select(list(self.tiles.columns))], how="horizontal")
        keys = ["x", "y", "size"]
        new_rows = rows.join(table, keys, "anti", maintain_order="left")
        if "selected" in table.columns:
            new_rows = new_rows.with_columns(selected=False)
        table = table.join(
            rows.select(*keys, *self.tiles.columns), keys, "left", maintain_order="left"
        )
        new_rows = new_rows.select(name for name in new_rows.columns if name in table.columns)
        return pl.concat([table, new_rows], how="diagonal_relaxed")


@dataclass
class TissuePredictor(DropCacheOnPickle):
    model: Model
    pipeline: Pipeline

    @locked_cached_property
    def _members(self) -> list[tuple[TileVectorizer, LinearClassifier]]:
        with wrap_read_errors(self.model.directory):
            return [
                (
                    TileVectorizer(member, self.pipeline.with_recipe(member.info.recipe)),
                    LinearClassifier.from_weights(member.load_weights(member.info)),
                )
                for member in self.model.members
            ]

    def predict_slide(self, slide: SlideData) -> TissuePrediction | None:
        """Average the members' probabilities. Return None if the model has no tile classifier."""
        if (classifier := self.model.info.tile_classifier) is None:
            return None
        probabilities: Any = 0
        for vectorizer, linear_classifier in self._members:
            grid, vectors = vectorizer.vectorize_slide(slide)
            probabilities += linear_classifier.compute_probabilities(vectors) / len(self._members)
        names = (TILE_PROBABILITY_PREFIX + name for name in classifier.classes)
        tiles = TileValues(grid, dict(zip(names, probabilities.T.astype(np.float32), strict=True)))
        areas, class_map = measure_tissue(
            classifier, grid, probabilities, _compute_mask(slide), slide.info
        )
        if (fraction := areas.classified_fraction or 1) < MIN_CLASSIFIED_FRACTION:
            message = (
                "%s: the areas cover only %.0f%% of its tissue, because the rest is far from any "
                "tile; a model that is trained with a lower --min-tissue covers more"
            )
            log.warning(message, slide.info.id, 100 * fraction)
        return TissuePrediction(areas, tiles, class_map)


def _compute_mask(slide: SlideData) -> NDArray[np.bool_] | None:
    """Return the tissue mask that the tiles were made from, or None if it cannot be reproduced."""
    if slide.source.header.recipe.imported:
        return None
    if slide.info.path.exists():
        return slide.compute_mask()
    message = (
        "%s: the slide is no longer at %s, so its areas are estimated from its tiles alone; add "
        "the slide to the inputs, with --force, to measure them on the tissue mask"
    )
    log.warning(message, slide.info.id, slide.info.path)
    return None


def measure_tissue(
    classifier: TileClassifierInfo,
    grid: TileGrid,
    probabilities: NDArray[Any],
    mask: NDArray[np.bool_] | None,
    slide: SlideInfo,
) -> tuple[TissueAreas, ClassMap | None]:
    """Return each class's area and the class map, from tile `probabilities` [tiles, classes].

    The areas are measured on the class map. If `grid` has no coordinates, the map is None and the
    areas are fractions of the tile count.
    """
    classes, tile_count = classifier.classes, len(probabilities)
    if not grid.has_coordinates:
        counts = np.bincount(probabilities.argmax(1), minlength=len(classes))
        fractions = dict(zip(classes, (counts / tile_count).tolist(), strict=True))
        return TissueAreas(fractions, classifier.background, tile_count), None
    class_map, tissue = build_class_map(grid, probabilities, mask, slide)
    cell_counts = np.bincount(
        class_map.codes.ravel(), tissue.ravel(), FIRST_CLASS_CODE + len(classes)
    )
    if not (total := cell_counts[FIRST_CLASS_CODE:].sum()):
        raise InputError(
            "its tiles lie outside its tissue mask; give the slide itself as the input"
        )
    pixel_count, mask_area = float(total) * class_map.cell_size**2, None
    if mask is not None:
        mask_area = float(mask.mean()) * slide.width * slide.height
    areas = TissueAreas(
        dict(zip(classes, (cell_counts[FIRST_CLASS_CODE:] / total).tolist(), strict=True)),
        classifier.background,
        tile_count,
        pixel_count * (slide.mpp / 1000) ** 2 or None,
        mask_area and min(1.0, round(pixel_count / mask_area, 2) or 0.01),
        _measure_cores(class_map, classes, slide.mpp),
    )
    return areas, class_map


def _measure_cores(class_map: ClassMap, classes: list[str], mpp: float) -> list[Core] | None:
    tumor_codes = [FIRST_CLASS_CODE + classes.index(name) for name in find_gleason_classes(classes)]
    if not (tumor_codes and mpp):
        return None
    codes, size = class_map.codes, class_map.cell_size
    cores = measure_cores(codes != GLASS_CODE, np.isin(codes, tumor_codes), size * mpp / 1000)
    return [Core(*core) for core in cores]
