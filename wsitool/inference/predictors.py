"""Predictors that run one network, on tile features or on pixels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts import prediction as flags
from wsitool.artifacts import tables
from wsitool.artifacts.files import wrap_read_errors
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.tables import TileValues
from wsitool.artifacts.tensors import Features
from wsitool.cohort.filters import RowValues
from wsitool.errors import InputError, SetupError
from wsitool.inference.converted_network import ConvertedNetwork
from wsitool.inference.covariates import CovariateModel
from wsitool.inference.model import Model
from wsitool.inference.network_output import NetworkOutput
from wsitool.pipeline.external import check_coordinates_available, warn_about_tile_spacing
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.tile_features import get_feature_provenance, load_tile_features
from wsitool.selection.smoothing import compute_default_map
from wsitool.targets.base import Scores
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.tissue.grid import TileGrid
from wsitool.utils.hardware import Hardware, is_cpu_device
from wsitool.utils.parallel import DropCacheOnPickle, locked_cached_property

if TYPE_CHECKING:
    from wsitool.inference.network import LoadedNetwork

# Key of the whole model in `member_scores`. Its submodels' keys are in `PART_DESCRIPTIONS`.
FULL_MODEL = ""


class PredictionInput(NamedTuple):
    slide: SlideData
    covariate_values: RowValues | None = None
    patient_slides: Sequence[SlideData] = ()  # all the patient's slides, if they form one bag
    with_effects: bool = False  # also compute each tile's signed contribution (its effect)
    is_screening: bool = False  # read every tile, even if the source is a selection


class PredictorOutput(NamedTuple):
    member_scores: list[dict[str, list[Scores]]]  # indexed by [network][submodel key][target]
    ood_fraction: float  # the fraction of networks for which the slide is out of distribution
    flags: list[str]
    maps: list[TileValues]  # one for each scale
    tile_embeddings: NDArray[np.float32]  # [n, d], at the finest scale
    provenance: dict[str, Any]
    cancer_probability: float | None = None  # according to a cascade's screen


class Predictor(DropCacheOnPickle, ABC):
    @abstractmethod
    def predict_slide(self, request: PredictionInput) -> PredictorOutput: ...


@dataclass
class NetworkPredictor(Predictor):
    model: Model
    pipeline: Pipeline  # with the model's recipe

    def __post_init__(self) -> None:
        # Created eagerly, because `create` returns None once an encoder or network imports torch.
        self._converted = ConvertedNetwork.create(self.model, self.pipeline.execution)

    @staticmethod
    @abstractmethod
    def load_inputs(
        pipeline: Pipeline, info: ModelInfo, slide: SlideData, grids: Sequence[TileGrid] | None
    ) -> list[Features]:
        """Return the network's input at each scale. `grids` defaults to the source's tiles."""

    @abstractmethod
    def get_provenance(self, slide: SlideData) -> dict[str, Any]: ...

    @locked_cached_property
    def network(self) -> LoadedNetwork:
        from wsitool.inference.network import LoadedNetwork

        device, info = Hardware.from_options(self.pipeline.execution.device).device, self.model.info
        try:
            with wrap_read_errors(self.model.directory):
                return LoadedNetwork(info, self.model.load_weights(info), device)
        except InputError as error:  # damaged weights would fail every slide
            raise SetupError(str(error)) from error

    @locked_cached_property
    def _targets(self) -> Targets:
        return self.model.targets

    @locked_cached_property
    def _covariates(self) -> CovariateModel | None:
        return CovariateModel.from_model_info(self.model.info)

    def predict_slide(
        self, request: PredictionInput, grids: Sequence[TileGrid] | None = None
    ) -> PredictorOutput:
        """Predict from the tiles in `grids`, which default to the source's tiles."""
        info, slide, row_values = self.model.info, request.slide, request.covariate_values
        slides = request.patient_slides or [slide]
        check_coordinates_available(info, slide.source.header.recipe)
        warn_about_tile_spacing(info, slide.source.header)
        if request.is_screening and slide.source.is_selection:
            grids = [grid for grid in slide.grids if grid.mpp in info.scales]
        converted = None if request.with_effects else self._converted  # effects need gradients
        should_preload = slide.source.kind < Kind.FEATURES and not (converted and converted.entries)
        with ThreadPoolExecutor(1) as background:
            if should_preload and is_cpu_device(self.pipeline.execution.device):
                # Loading the network imports torch, which takes seconds, so do it during encoding.
                # This is CPU-only, because a GPU must be idle while a CUDA graph is captured.
                background.submit(lambda: self.network)
            inputs = [self.load_inputs(self.pipeline, info, member, grids) for member in slides]
        logits, maps, embeddings, is_ood = self._run_network(inputs, converted)
        if not np.isfinite(logits).all():
            message = "the model's output is not finite (NaN or infinity); embed the slide again"
            raise InputError(message)
        targets = self._targets
        if request.with_effects:
            names = [targets.get_column_name(target, tables.EFFECT_COLUMN) for target in targets]
            effects = self.network.compute_effects(inputs, targets.compute_effect_weights(logits))
            for columns, scale_effects in zip(maps, effects, strict=True):
                columns.update(zip(names, scale_effects, strict=True))
        index, slide_maps = slides.index(slide), []
        for scale, (grid, _) in enumerate(inputs[index]):
            offset = sum(len(features[scale].values) for features in inputs[:index])
            slide_maps.append(self._extract_slide_maps(grid, maps[scale], offset))
        part_scores, lacks_covariates = dict[str, list[Scores]](), False
        if self._covariates and row_values:
            logits, part_scores = self._covariates.predict(logits, row_values)
            lacks_covariates = self._covariates.has_missing_value(row_values)
            is_ood |= self._covariates.has_outlier(row_values)
        conditions = {
            flags.DAMAGED_FLAG: any(member.damage for member in slides),
            flags.DOUBTFUL_MASK_FLAG: any(member.mask_doubts for member in slides),
            flags.NO_REGIONS_FLAG: info.regions and not slide.info.regions,
            flags.MISSING_COVARIATE_FLAG: lacks_covariates,
            flags.SYNTHETIC_FLAG: info.synthetic,
        }
        return PredictorOutput(
            member_scores=[{FULL_MODEL: targets.compute_slide_scores(logits), **part_scores}],
            ood_fraction=is_ood,
            flags=[flag for flag, applies in conditions.items() if applies],
            maps=slide_maps,
            tile_embeddings=inputs[index][0].values if embeddings is None else embeddings,
            provenance=self.get_provenance(slide),
        )

    def _run_network(
        self, slides: Sequence[Sequence[Features]], converted: ConvertedNetwork | None
    ) -> NetworkOutput:
        """Predict one bag of all `slides`, with a cached graph of `converted` or else on torch."""
        if converted and (output := converted.predict_slides(slides)):
            return output
        output = self.network.predict_slides(slides)
        if converted:
            converted.record_miss(self.network.module, slides)
        return output

    def _extract_slide_maps(
        self, grid: TileGrid, maps: tables.TileColumns, offset: int
    ) -> TileValues:
        """Return the map columns of the tiles of `grid`, which start at `offset` in the bag."""
        end = offset + len(grid.coordinates)
        columns = {name: values[offset:end] for name, values in maps.items()}
        attention, evidence = columns["attention"], columns.pop("evidence", 0)
        coordinates = grid.coordinates / grid.size if grid.has_coordinates else None
        columns["attention"] = compute_default_map(attention, evidence, coordinates)
        columns.setdefault(tables.RAW_ATTENTION_COLUMN, attention)
        class_attention, (target, *other_targets) = (
            columns.pop("class_attention", None),
            self._targets,
        )
        if class_attention is not None and isinstance(target, ClassTarget) and not other_targets:
            names = (tables.CLASS_ATTENTION_PREFIX + name for name in target.classes)
            columns |= zip(names, class_attention.T, strict=True)
        return TileValues(grid, columns)


class FeaturePredictor(NetworkPredictor):
    @staticmethod
    def load_inputs(
        pipeline: Pipeline, info: ModelInfo, slide: SlideData, grids: Sequence[TileGrid] | None
    ) -> list[Features]:
        cache_key = *info.scales, info.recipe.selection, info.recipe.stain, info.recipe.encoder
        if cache_key not in slide.cache:
            if slide.source.kind is Kind.FEATURES:
                slide.cache[cache_key] = slide.source.load_features(info.scales)[: info.scale_count]
            else:
                grids = grids or slide.get_input_grids(info.scales)
                slide.cache[cache_key] = load_tile_features(pipeline, slide, grids)
        return list(slide.cache[cache_key])

    def get_provenance(self, slide: SlideData) -> dict[str, Any]:
        return get_feature_provenance(self.pipeline, slide)


class PixelPredictor(NetworkPredictor):
    @staticmethod
    def load_inputs(
        pipeline: Pipeline, info: ModelInfo, slide: SlideData, grids: Sequence[TileGrid] | None
    ) -> list[Features]:
        grids = grids or slide.get_input_grids(info.scales)
        return pipeline.read_tiles(slide, grids, tile_size=info.features)

    def get_provenance(self, slide: SlideData) -> dict[str, Any]:
        return {"device": self.network.device.type, "precision": "fp32"}
