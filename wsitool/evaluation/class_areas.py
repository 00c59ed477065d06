"""Agreement of each slide's class map with its annotations: Dice and area error for each class.

A class map is the grid of tissue classes that a tile classifier predicted for a slide.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.artifacts.annotation_classes import format_classes
from wsitool.artifacts.class_annotations import OTHER_CLASS, ClassAnnotations
from wsitool.artifacts.class_maps import read_class_map
from wsitool.artifacts.lesions import LesionReader
from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.prediction_table import get_slide_ids
from wsitool.artifacts.tissue_areas import FRACTION_PREFIX, TissueAreas
from wsitool.errors import InputError, UsageError, check_option, format_truncated_list
from wsitool.evaluation.localization import open_attention_table
from wsitool.evaluation.scored_sets import ScoredSet
from wsitool.evaluation.tables import CLASS_MAP_UNIT, MetricRow, build_map_rows
from wsitool.options.groups import CLASS_MAP, Annotations, MapChoice
from wsitool.slides.identity import SlideInfo
from wsitool.tissue.class_map import FIRST_CLASS_CODE
from wsitool.utils.parallel import get_slide_concurrency, map_with_prefetch

log = logging.getLogger(__name__)

LESION_CLASS = "any lesion"  # the union of all classes except the background
AREA_METRICS = "dice", "area_error"
AREA_SCHEMA = dict.fromkeys(("slide_id", "patient_id", "class"), pl.String) | dict.fromkeys(
    (*AREA_METRICS, "area_fraction", "true_area_fraction", "area_mm2", "true_area_mm2"), pl.Float64
)


class _AnnotatedSlide(NamedTuple):
    info: SlideInfo
    patient_id: str
    areas: TissueAreas
    attention_path: Path
    annotation_path: Path


def score_class_maps(
    sets: Sequence[ScoredSet], options: Annotations, renames: Sequence[str], choice: MapChoice
) -> dict[str, pl.DataFrame]:
    """Map the name of each set that a tile classifier predicted to a table of `AREA_SCHEMA`."""
    scorer, tables = _ClassMapScorer(options, renames), {}
    check_option(
        choice.map != CLASS_MAP or choice == MapChoice(map=CLASS_MAP),
        "--map class scores every class; remove --class and --scale",
    )
    for scored_set in sets:
        if any(name.startswith(FRACTION_PREFIX) for name in scored_set.source.table.columns):
            tables[scored_set.name] = scorer.score_set(scored_set)
        elif choice.map == CLASS_MAP or renames:
            raise UsageError(f"{scored_set.name} has no tissue classes; train with --tile-labels")
    return tables


def build_area_rows(tables: Mapping[str, pl.DataFrame], seed: int) -> Iterator[MetricRow]:
    """Yield the metric rows `dice_CLASS` and `area_error_CLASS`, as means over the slides.

    If there are several `tables`, also yield each one's differences from the first.
    """
    for name in dict.fromkeys(name for table in tables.values() for name in table["class"]):
        rows_by_set = {
            key: rows
            for key, table in tables.items()
            if len(rows := table.filter(pl.col("class") == name))
        }
        metrics = [
            metric
            for metric in AREA_METRICS
            if all(rows[metric].count() for rows in rows_by_set.values())
        ]
        rows_by_set = {
            key: rows.select("slide_id", "patient_id", *metrics)
            for key, rows in rows_by_set.items()
        }
        for row in build_map_rows(rows_by_set, seed, "area_error"):
            yield row | {"metric": f"{row['metric']}_{name}", "unit": CLASS_MAP_UNIT}


class _ClassMapScorer:
    def __init__(self, options: Annotations, renames: Sequence[str]) -> None:
        self._lesions = LesionReader(options)
        self._annotations = ClassAnnotations(options.path, "--annotations", renames)
        for key in self._lesions.cut_out_classes:
            self._annotations.new_names.setdefault(key, OTHER_CLASS)

    def score_set(self, scored_set: ScoredSet) -> pl.DataFrame:
        slides = self._find_annotated_slides(scored_set)
        classes, should_score_lesion = self._match_classes(slides)
        score_slide = partial(self._score_slide, classes, should_score_lesion)
        results = map_with_prefetch(score_slide, slides, get_slide_concurrency(None))
        return pl.DataFrame([row for rows in results for row in rows], AREA_SCHEMA, orient="row")

    def _find_annotated_slides(self, scored_set: ScoredSet) -> list[_AnnotatedSlide]:
        scored, slides, unannotated_ids = scored_set.by_target[0], [], []
        bags = {key: bag for bag in get_slide_ids(scored_set.source.table) for key in bag}
        for record in scored.records:
            for slide_id in bags[record.slide]:
                whole_slide_id = scored_set.source.input_slides.get_whole_slide_id(slide_id)
                if (annotation_path := self._annotations.files.find_file(whole_slide_id)) is None:
                    unannotated_ids.append(slide_id)
                    continue
                path, header = open_attention_table(scored_set.source, slide_id)
                if not (header.prediction and (areas := header.prediction.tissue)):
                    raise InputError(f"{path} has no tissue classes; predict the slide again")
                slides.append(
                    _AnnotatedSlide(header.slide, record.patient, areas, path, annotation_path)
                )
        check_option(
            bool(slides),
            f"{self._annotations.files.path} has no file for the slides of {scored_set.name}; name "
            "the annotation files after the slides",
        )
        if unannotated_ids:
            log.warning(
                "%s: %d slides have no annotation file, so their areas are not scored: %s",
                scored_set.name, len(unannotated_ids), format_truncated_list(unannotated_ids),
            )  # fmt: skip
        return slides

    def _match_classes(self, slides: Sequence[_AnnotatedSlide]) -> tuple[list[str], bool]:
        """Return the model's classes that are annotated, and whether to score `LESION_CLASS`."""
        annotations, areas = self._annotations, slides[0].areas
        names = {
            name
            for slide in slides
            for name in annotations.read_classes(slide.annotation_path, slide.info)
        }
        new_names = {
            *filter(None, map(annotations.rename_class, names)),
            *annotations.new_names.values(),
        }
        keys = set(map(normalize_key, new_names)) - {OTHER_CLASS}
        unknown_keys = keys - set(map(normalize_key, areas.fractions))
        has_lesion = bool(self._lesions.lesion_classes) or (len(keys) == 1 and bool(unknown_keys))
        should_score_lesion = has_lesion and areas.background is not None
        check_option(
            should_score_lesion or not unknown_keys,
            f"the annotations have the classes {format_classes(unknown_keys)}, and the model "
            f"{format_classes({*areas.fractions})}; match them with --tile-class OLD=NEW, or name "
            "those that mark a lesion with --lesion",
        )
        if unknown_keys:
            return [], True
        # If nothing is annotated, every class is scored for its false positives.
        return [
            name for name in areas.fractions if normalize_key(name) in keys or not keys
        ], should_score_lesion

    def _score_slide(
        self, classes: list[str], should_score_lesion: bool, slide: _AnnotatedSlide
    ) -> list[tuple[object, ...]]:
        if (class_map := read_class_map(slide.attention_path)) is None:
            raise InputError(
                f"{slide.info.id}: its features have no tile coordinates, so it has no class map"
            )
        areas, is_scored = slide.areas, class_map.codes >= FIRST_CLASS_CODE
        model_classes, masks = list(areas.fractions), {}
        predicted = class_map.codes[is_scored] - FIRST_CLASS_CODE
        background_index = model_classes.index(areas.background) if areas.background else -1
        if classes:
            raster, names = self._annotations.read_raster(slide.annotation_path, slide.info)
            indices = {normalize_key(name): index for index, name in enumerate(model_classes)}
            class_index_by_code = np.array(
                [indices.get(normalize_key(name), background_index) for name in names]
            )
            expected = class_index_by_code[class_map.sample_raster(raster, slide.info)[is_scored]]
            # Without a background class, the tissue outside the annotations is unlabeled.
            is_labeled = expected >= 0
            for name in classes if is_labeled.any() else ():
                index = model_classes.index(name)
                masks[name] = predicted[is_labeled] == index, expected[is_labeled] == index
        if should_score_lesion:
            lesion, _ = self._lesions.read_mask(slide.annotation_path, slide.info)
            masks[LESION_CLASS] = (
                predicted != background_index,
                class_map.sample_raster(lesion, slide.info)[is_scored],
            )
        cell_mm2 = (class_map.cell_size * slide.info.mpp / 1000) ** 2
        return [
            (slide.info.id, slide.patient_id, name, *_compare_masks(*pair, cell_mm2))
            for name, pair in masks.items()
        ]


def _compare_masks(
    predicted: NDArray[np.bool_], expected: NDArray[np.bool_], cell_mm2: float
) -> tuple[float | None, ...]:
    """Return the numeric columns of `AREA_SCHEMA`. Dice is undefined if both masks are empty."""
    counts = int(predicted.sum()), int(expected.sum())
    dice = 2 * int((predicted & expected).sum()) / sum(counts) if any(counts) else None
    fractions = [count / len(predicted) for count in counts]
    return (
        dice,
        abs(fractions[0] - fractions[1]),
        *fractions,
        *(count * cell_mm2 for count in counts),
    )
