"""`wsitool.load_model`: a trained model as a PyTorch module."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack, cast

import torch
from torch import Tensor, nn

from wsitool.api.wrapper import build_pipeline
from wsitool.artifacts.prediction_table import build_target_columns
from wsitool.cohort.filters import normalize_value
from wsitool.cohort.missing_values import clear_codes
from wsitool.cohort.table_formats import format_cell
from wsitool.errors import check_option
from wsitool.inference.composition import build_selector, load_network_inputs
from wsitool.inference.covariates import CovariateModel
from wsitool.inference.model import Model
from wsitool.inference.network import LoadedNetwork, to_bags
from wsitool.inference.slide_predictor import (
    average_scores,
    get_first_unusable_kind,
    open_model_for_prediction,
)
from wsitool.models.base import Bag, ModelOutput
from wsitool.options import commands
from wsitool.options.config import build_options
from wsitool.options.groups import InputPaths, PathArgument
from wsitool.pipeline.external import check_coordinates_available
from wsitool.pipeline.inputs import collect_slides_by_id
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.region_splitting import check_already_split
from wsitool.pipeline.slide_data import SlideData
from wsitool.targets.base import Scores

if TYPE_CHECKING:
    from wsitool.api.signatures import _PredictKeywords

# One slide's bag at each scale. If the networks of an ensemble read different tiles, a list of
# those for each network.
ModelInput = Sequence[Bag] | Sequence[Sequence[Bag]]


class TrainedModelOutput(NamedTuple):
    prediction: dict[str, Any]  # the targets' columns of `predictions.parquet`, calibrated
    logits: Tensor  # [networks, outputs], with gradients; before covariates and calibration
    attention: list[list[Tensor]]  # [n] for each network and scale; each sums to 1


class TrainedModel(nn.Module):
    """A model's networks with the preprocessing, calibration and averaging of `wsitool.predict`."""

    networks: nn.ModuleList  # one for each fold and ensemble member

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model, device = model, torch.device("cpu")
        self.networks = nn.ModuleList(
            LoadedNetwork(member.info, member.load_weights(member.info), device).module
            for member in model.members
        )
        self.requires_grad_().eval()

    def preprocess(self, inputs: InputPaths, **keywords: Unpack[_PredictKeywords]) -> ModelInput:
        """Compute the input of `forward` from one slide, or from any artifact that `predict` takes.

        For a model that was trained per patient, `inputs` are all the slides of one patient.
        `keywords` are the options of `wsitool.predict`. Nothing is written.
        """
        options = build_options(commands.Predict, {"inputs": inputs, **keywords})
        model = self._model
        check_option(not options.model, "preprocess takes no model; give it to load_model")
        check_option(not options.clinical, "preprocess takes no clinical; give forward covariates")
        pipeline = build_pipeline(options).with_model_recipe(model.info.recipe)
        files = collect_slides_by_id(options.inputs, get_first_unusable_kind(model))
        check_already_split(files.values(), pipeline)
        message = f"preprocess takes one slide, got {len(files)}"
        check_option(len(files) == 1 or model.info.per == "patient", message)
        has_one_recipe = len({member.info.recipe for member in model.members}) == 1
        with ExitStack() as stack:
            slides = [stack.enter_context(pipeline.open_slide(files[key])) for key in sorted(files)]
            members = model.members[:1] if has_one_recipe else model.members
            bags = [_compute_bags(member, pipeline, slides) for member in members]
        for slide in slides:
            slide.warn_about_problems()
        return bags[0] if has_one_recipe else bags

    def forward(
        self, bags: ModelInput, covariates: Mapping[str, object] | None = None
    ) -> TrainedModelOutput:
        """Predict from `bags`, which come from `preprocess` or from a `BagDataset`.

        `covariates` maps each of the model's covariate columns to its value, or to None if missing.
        """
        row_values = self._parse_covariates(covariates or {})
        device = next(self.parameters()).device
        inputs = [bags] * len(self.networks) if isinstance(bags[0], Bag) else bags
        outputs: list[ModelOutput] = []
        member_scores: list[list[Scores]] = []
        members = zip(self._model.members, self.networks, inputs, strict=True)
        for member, network, member_bags in members:
            _check_bags(member, member_bags := cast("Sequence[Bag]", member_bags))
            outputs.append(network([bag.to(device) for bag in member_bags]))
            logits = outputs[-1].logits.detach().cpu().double().numpy()
            if covariate_model := CovariateModel.from_model_info(member.info):
                logits = covariate_model.predict(logits, row_values)[0]
            member_scores.append(member.targets.compute_slide_scores(logits))
        predictions = self._model.targets.build_predictions(average_scores(member_scores))
        return TrainedModelOutput(
            build_target_columns(predictions),
            torch.stack([output.logits for output in outputs]),
            [[maps["attention"] for maps in output.maps if maps] for output in outputs],
        )

    def _parse_covariates(self, covariates: Mapping[str, object]) -> dict[str, str | None]:
        """Return `covariates` as the text of a table's row, without the model's missing codes."""
        names = CovariateModel.get_names(self._model.info)
        message = f"covariates must have the keys {names}, got {list(covariates)}"
        check_option(covariates.keys() == set(names), message)
        texts = {name: format_cell(value) for name, value in covariates.items()}
        row_values = {name: text if normalize_value(text) else None for name, text in texts.items()}
        codes = self._model.targets.items[0].missing_values  # each is COLUMN=CODE
        clear_codes(
            [row_values], names, [code for code in codes if code.rpartition("=")[0] in names]
        )
        return row_values


def load_model(model: PathArgument | None = None) -> TrainedModel:
    """Load a trained model on the CPU, in evaluation mode.

    `model` is a directory, the result of `train` or hf-hub:OWNER/NAME. It defaults to
    `$WSITOOL_MODEL`, then `./model`.
    """
    return TrainedModel(open_model_for_prediction(model))


def _compute_bags(member: Model, pipeline: Pipeline, slides: Sequence[SlideData]) -> list[Bag]:
    """Return the input of one network, with the tiles of all `slides` in one bag per scale."""
    info, pipeline = member.info, pipeline.with_recipe(member.info.recipe)
    selection = info.recipe.selection if info.recipe.has_selection else None
    selector = build_selector(selection, member.screen, pipeline) if selection else None
    for slide in slides:
        check_coordinates_available(info, slide.source.header.recipe)
    return to_bags(*(load_network_inputs(pipeline, info, slide, selector) for slide in slides))


def _check_bags(member: Model, bags: Sequence[Bag]) -> None:
    actual = [bag.features.shape[1] for bag in bags]
    expected = [member.info.features] * member.info.scale_count
    message = f"the model takes a bag for each scale, with {expected} features, got {actual}"
    check_option(actual == expected, message)
