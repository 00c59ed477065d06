"""Predictors that combine others: prediction on selected tiles, a cascade, and an ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.prediction import PROBABILITY_PREFIX
from wsitool.artifacts.prediction_table import SCREEN_PART
from wsitool.artifacts.tables import RAW_ATTENTION_COLUMN, TileValues
from wsitool.artifacts.tensors import Features
from wsitool.inference.model import Model
from wsitool.inference.predictors import (
    FULL_MODEL,
    FeaturePredictor,
    NetworkPredictor,
    PixelPredictor,
    PredictionInput,
    Predictor,
    PredictorOutput,
)
from wsitool.inference.screen_pipeline import build_screen_pipeline
from wsitool.inference.selector import TileSelection, TileSelector
from wsitool.models.registry import get_architecture
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.tile_features import compute_tile_keys
from wsitool.recipes import SelectionRecipe
from wsitool.targets.base import Scores

PREDICTOR_CLASSES: dict[str, type[NetworkPredictor]] = {
    "features": FeaturePredictor,
    "pixels": PixelPredictor,
}


def build_predictor(model: Model, pipeline: Pipeline) -> Predictor:
    """Return the predictor for `model`. Its weights are loaded on first use."""
    info, spec = model.info, get_architecture(model.info.architecture)
    if info.members:
        return EnsemblePredictor([build_predictor(member, pipeline) for member in model.members])
    pipeline = pipeline.with_recipe(info.recipe)
    network = PREDICTOR_CLASSES[spec.input_type](model, pipeline)
    if info.recipe.selection is None or not info.recipe.has_selection:
        return network
    selector = build_selector(info.recipe.selection, model.screen, pipeline)
    if info.recipe.is_screened and spec.input_type == "features":
        return ScreenedPredictor(selector, network)
    if spec.input_type == "pixels" and model.screen:
        return CascadePredictor(selector, network, model.screen.info.targets[0].get("benign"))
    return SelectedTilesPredictor(selector, network)


def build_selector(
    recipe: SelectionRecipe, screen: Model | None, pipeline: Pipeline
) -> TileSelector:
    """Return a tile selector that ranks by the attention of `screen`, or else by blue ratio."""
    predictor = None
    if screen:
        predictor = build_predictor(screen, build_screen_pipeline(screen.info, pipeline))
    return TileSelector(recipe, predictor, pipeline.worker_count)


def load_network_inputs(
    pipeline: Pipeline, info: ModelInfo, slide: SlideData, selector: TileSelector | None
) -> list[Features]:
    """Return the network's input at each scale: the tiles that `selector` selects, or else all."""
    grids = selector.select_grids(slide, info.scales) if selector else None
    predictor_class = PREDICTOR_CLASSES[get_architecture(info.architecture).input_type]
    return predictor_class.load_inputs(pipeline, info, slide, grids)


def bind_screen(recipe: SelectionRecipe, model: Model) -> tuple[SelectionRecipe, Model]:
    """Return `recipe` for the screen of `model`, and that screen.

    If `model` was trained with --screen-encoder, the budget counts tiles at the scale it reads.
    """
    screen, model_selection = model.to_screen(), model.info.recipe.selection or recipe
    return replace(recipe, model=screen.info.id, mpp=model_selection.mpp), screen


@dataclass
class SelectedTilesPredictor(Predictor):
    """Runs `network` on the selected tiles only."""

    selector: TileSelector
    network: NetworkPredictor

    def predict_slide(self, request: PredictionInput) -> PredictorOutput:
        grids = self.selector.select_grids(request.slide, self.network.model.info.scales)
        result = self.network.predict_slide(request, grids)
        maps = [
            TileValues(grid, columns | {"selected": np.ones(len(grid.coordinates), bool)})
            for grid, columns in result.maps
        ]
        return result._replace(maps=maps)


@dataclass
class CascadePredictor(Predictor):
    """Runs the screen of `selector` on every tile, then `grader` on the selected tiles.

    The output has the per-tile maps of both networks.
    """

    selector: TileSelector
    grader: NetworkPredictor
    benign_class: str | None  # the name of the screen's benign class

    def predict_slide(self, request: PredictionInput) -> PredictorOutput:
        selection = self.selector.select_tiles(request.slide)
        output, screen_scores = _predict_selection(
            self.grader, request, selection, "grade_attention"
        )
        benign = self.benign_class
        probability = 1 - screen_scores[0][PROBABILITY_PREFIX + benign] if benign else None
        return output._replace(cancer_probability=probability)


@dataclass
class ScreenedPredictor(Predictor):
    """Runs the screen of `selector` on a small encoder's features, then `network` on a large one's.

    The output has the per-tile maps of both networks, and the screen's scores as a submodel's.
    """

    selector: TileSelector
    network: NetworkPredictor

    def predict_slide(self, request: PredictionInput) -> PredictorOutput:
        selection = self.selector.select_tiles(request.slide)
        output, screen_scores = _predict_selection(
            self.network, request, selection, "final_attention"
        )
        (scores,) = output.member_scores
        return output._replace(member_scores=[scores | {SCREEN_PART: screen_scores}])


def _predict_selection(
    network: NetworkPredictor, request: PredictionInput, selection: TileSelection, column: str
) -> tuple[PredictorOutput, list[Scores]]:
    """Run `network` on the selected tiles. Return both stages' output, and the screen's scores.

    In the output's maps, `attention` is the screen's, and the attention of `network` is `column`.
    """
    output = network.predict_slide(request, selection.get_selected_grids(network.model.info.scales))
    screen_output = selection.screen_output
    assert screen_output is not None
    combined_output = output._replace(
        ood_fraction=max(output.ood_fraction, screen_output.ood_fraction),
        flags=list(dict.fromkeys(output.flags + screen_output.flags)),
        maps=[_add_selected_maps(maps, output.maps, column) for maps in selection.maps],
    )
    return combined_output, screen_output.member_scores[0][FULL_MODEL]


def _add_selected_maps(
    screen: TileValues, selected: Sequence[TileValues], attention_column: str
) -> TileValues:
    """Add the columns of `selected` to the screen's, with NaN for the tiles that it lacks."""
    columns = dict(screen.columns)
    maps = next((values for values in selected if values.grid.mpp == screen.grid.mpp), None)
    for name in selected[0].columns:
        if name != RAW_ATTENTION_COLUMN:
            column = np.full(len(screen.grid.coordinates), np.nan, np.float32)
            if maps:
                column[np.isin(compute_tile_keys(screen.grid), compute_tile_keys(maps.grid))] = (
                    maps.columns[name]
                )
            columns[attention_column if name == "attention" else name] = column
    return TileValues(screen.grid, columns)


@dataclass
class EnsemblePredictor(Predictor):
    members: Sequence[Predictor]

    def predict_slide(self, request: PredictionInput) -> PredictorOutput:
        results = [member.predict_slide(request) for member in self.members]
        probabilities = [p for result in results if (p := result.cancer_probability) is not None]
        maps_by_scale = zip(*(result.maps for result in results), strict=True)
        return results[0]._replace(
            member_scores=[scores for result in results for scores in result.member_scores],
            ood_fraction=fmean(result.ood_fraction for result in results),
            flags=list(dict.fromkeys(flag for result in results for flag in result.flags)),
            maps=list(map(_average_maps, maps_by_scale)),
            cancer_probability=fmean(probabilities) if probabilities else None,
        )


def _average_maps(members: Sequence[TileValues]) -> TileValues:
    """Average each column over `members`, counting NaN as 0 unless every member has NaN.

    Boolean columns are combined with logical OR, and `cluster` is taken from the first member.
    """
    columns = {}
    for name, first_values in members[0].columns.items():
        values = np.stack([member.columns[name] for member in members])
        if name == "cluster":
            columns[name] = first_values
        elif values.dtype == bool:
            columns[name] = np.asarray(values.any(0))
        else:
            is_missing = np.isnan(values)
            mean = np.where(is_missing, 0, values).mean(0)
            columns[name] = np.where(is_missing.all(0), np.nan, mean).astype(first_values.dtype)
    return TileValues(members[0].grid, columns)
