"""Compute a slide's prediction and attention table, for `predict`, `heatmap` and `train`."""

import copy
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import polars as pl

from wsitool.artifacts import prediction as flags
from wsitool.artifacts import prediction_table as keys
from wsitool.artifacts.class_maps import encode_class_map
from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.prediction import Prediction
from wsitool.artifacts.records import compute_digest
from wsitool.artifacts.tables import build_tile_table, write_table
from wsitool.cohort.labels import SlideRecord, check_covariates_match
from wsitool.errors import InputError
from wsitool.inference.composition import build_predictor
from wsitool.inference.converted_network import is_torch_imported
from wsitool.inference.covariates import CovariateModel
from wsitool.inference.model import Model
from wsitool.inference.predictors import FULL_MODEL, PredictionInput, Predictor, PredictorOutput
from wsitool.inference.tissue_predictor import TissuePredictor
from wsitool.models.registry import get_architecture
from wsitool.options.groups import PathArgument
from wsitool.pipeline.inputs import SlideFiles, get_content_hash
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.runner import get_input_size
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.step import Step
from wsitool.targets.base import Scores
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.tissue.class_map import ClassMap
from wsitool.utils.cache import compute_keyed_digest, get_secret_key
from wsitool.utils.parallel import DropCacheOnPickle, locked_cached_property

log = logging.getLogger(__name__)

MAX_SMALL_BAG_BYTES = 8 << 20  # about 2,700 tiles of 768 features


def open_model_for_prediction(location: PathArgument | None) -> Model:
    """Open a model, and warn if it was trained on synthetic slides."""
    model = Model.open(location)
    if model.info.synthetic:
        log.warning(flags.SYNTHETIC_WARNING)
    return model


def get_first_unusable_kind(model: Model) -> Kind:
    """Return the earliest artifact kind, in pipeline order, that `model` cannot take as input."""
    reads_pixels = get_architecture(model.info.architecture).input_type == "pixels"
    return Kind.FEATURES if reads_pixels else Kind.ATTENTION


def average_scores(member_scores: Sequence[Sequence[Scores]]) -> list[Scores]:
    """Return each target's mean scores. `member_scores` is indexed by [network][target]."""
    by_target = zip(*member_scores, strict=True)
    return [{key: fmean(row[key] for row in rows) for key in rows[0]} for rows in by_target]


def aggregate_predictions(
    result: PredictorOutput, targets: Targets, parts: Mapping[str, Targets]
) -> Prediction:
    """Average the members' scores, and return the resulting predictions and flags.

    `parts` maps the name of each submodel (a key of `PART_DESCRIPTIONS`) to its targets.
    """

    def average_part(part: str) -> list[Scores]:
        return average_scores([scores[part] for scores in result.member_scores])

    predictions = targets.build_predictions(average_part(FULL_MODEL))
    by_member = [targets.build_predictions(scores[FULL_MODEL]) for scores in result.member_scores]
    triples = zip(targets, predictions, zip(*by_member, strict=True), strict=True)
    is_uncertain = any(target.is_uncertain(mean, members) for target, mean, members in triples)
    if (probability := result.cancer_probability) is not None:  # screen and grader may disagree
        is_uncertain |= (probability < 0.5) != predictions[0].is_benign
    conditions = {
        flags.UNCERTAIN_FLAG: is_uncertain,
        flags.UNFAMILIAR_FLAG: result.ood_fraction >= 0.5,
    }
    active_flags = [flag for flag, applies in conditions.items() if applies] + result.flags
    by_submodel = {name: part.build_predictions(average_part(name)) for name, part in parts.items()}
    return Prediction(predictions, active_flags, probability, by_submodel)


@dataclass
class SlidePredictor(DropCacheOnPickle):
    """Predicts one slide at a time, with its covariates and its patient's other slides."""

    model: Model
    pipeline: Pipeline  # with the model's recipe
    rows: Mapping[str, SlideRecord] = field(default_factory=dict)  # clinical data, by slide id
    # Each patient's slides, by patient id. Empty unless the model pools them into one bag.
    patient_slides: Mapping[str, Sequence[SlideFiles]] = field(default_factory=dict)
    # Compute each tile's signed contribution even if the only target is a classification target.
    effects: bool = False
    secret_key: bytes | None = field(default=None, repr=False)  # one digest key for all workers

    @classmethod
    def from_cohort(
        cls,
        model: Model,
        pipeline: Pipeline,
        rows: Mapping[str, SlideRecord],
        slides: Sequence[SlideFiles],
        effects: bool = False,
    ) -> SlidePredictor:
        patients: dict[str, list[SlideFiles]] = {}
        for files in slides if model.info.per == "patient" else ():
            if files.id in rows and files.paths:
                patients.setdefault(rows[files.id].patient, []).append(files)
        pooled_rows = (rows[files.id] for bag in patients.values() for files in bag)
        check_covariates_match(pooled_rows, CovariateModel.get_names(model.info))
        return cls(model, pipeline, rows, patients, effects, get_secret_key())

    def sort_by_patient(self, slides: Sequence[SlideFiles]) -> Sequence[SlideFiles]:
        """Sort `slides` by patient if the model pools each patient's slides into one bag."""
        if not self.patient_slides:
            return slides
        patients = {slide_id: row.patient for slide_id, row in self.rows.items()}
        return sorted(slides, key=lambda files: patients.get(files.id, ""))

    @locked_cached_property
    def _predictor(self) -> Predictor:
        return build_predictor(self.model, self.pipeline)

    @locked_cached_property
    def _tissue_predictor(self) -> TissuePredictor:
        return TissuePredictor(self.model, self.pipeline)

    @locked_cached_property
    def _targets(self) -> tuple[Targets, dict[str, Targets]]:
        """The model's targets, and each submodel's targets by name."""
        infos = (member.info for member in self.model.members)
        models = list(filter(None, map(CovariateModel.from_model_info, infos)))
        names = models[0].targets if models else {}
        by_submodel = {name: [model.targets[name] for model in models] for name in names}
        if self.model.info.screen_folds:
            screens = (member.to_screen() for member in self.model.members)
            by_submodel[keys.SCREEN_PART] = [screen.targets for screen in screens]
        return self.model.targets, {
            name: Targets.from_ensemble(targets) for name, targets in by_submodel.items()
        }

    @locked_cached_property
    def _patient_cache(self) -> dict[str, SlideData]:
        """The current patient's slides, by id.

        They are cached because predicting any one slide needs the features of all of them.
        """
        return {}

    @property
    def _should_compute_effects(self) -> bool:
        first_target, *other_targets = self._targets[0]
        is_requested = (
            self.effects or bool(other_targets) or not isinstance(first_target, ClassTarget)
        )
        return is_requested and get_first_unusable_kind(self.model) is Kind.ATTENTION

    def get_prediction_settings(self, slide_id: str) -> dict[str, Any]:
        """Return the header settings: everything besides the slide that affects its prediction."""
        info = self.model.info
        settings: dict[str, Any] = {"model": info.id}
        if self.effects:
            settings["effects"] = True
        names, is_per_patient = CovariateModel.get_names(info), info.per == "patient"
        if (names or is_per_patient) and slide_id not in self.rows:
            raise InputError("the --clinical table has no row for it")
        if names:
            # Hashing `slide_id` too gives slides with equal covariates different digests.
            values = [slide_id, *(self.rows[slide_id].values[name] for name in names)]
            digest = compute_digest(values, 64)
            settings[keys.COVARIATES_KEY] = compute_keyed_digest(digest, self.secret_key)
        if is_per_patient:
            patient = self.rows[slide_id].patient
            bag = self.patient_slides[patient]
            hashes = [(files.id, get_content_hash(files.primary_path)) for files in bag]
            settings |= {keys.PATIENT_KEY: patient, keys.BAG_DIGEST_KEY: compute_digest(hashes)}
        return settings

    def predict(
        self, slide: SlideData, header: Header
    ) -> tuple[Header, pl.DataFrame, ClassMap | None]:
        """Return `header` with the prediction added, the attention table, and the class map."""
        row = self.rows.get(slide.info.id)
        with ExitStack() as stack:
            bag = list(map(stack.enter_context, self._open_patient_slides(slide)))
            request = PredictionInput(slide, row and row.values, bag, self._should_compute_effects)
            result = self._predictor.predict_slide(request)
            tissue = self._tissue_predictor.predict_slide(slide)
        prediction = aggregate_predictions(result, *self._targets)
        table, class_map = build_tile_table(result.maps), None
        if tissue:
            prediction = copy.replace(prediction, tissue=tissue.areas)
            table, class_map = tissue.add_to_table(table), tissue.class_map
        bag_provenance = {keys.POOLED_SLIDES_KEY: [member.info.id for member in bag]} if bag else {}
        header = replace(
            header, prediction=prediction, provenance=result.provenance | bag_provenance
        )
        return header, table, class_map

    def _open_patient_slides(self, slide: SlideData) -> list[SlideData]:
        if not self.patient_slides:
            return []
        cache, slide_id = self._patient_cache, slide.info.id
        if cached_slide := cache.get(slide_id):
            slide.cache = cached_slide.cache
            slide.damage.update(cached_slide.damage)
            slide.mask_doubts[:] = cached_slide.mask_doubts
        else:
            cache.clear()
            bag = self.patient_slides[self.rows[slide_id].patient]
            other_slides = [files for files in bag if files.id != slide_id]
            cache.update({files.id: self.pipeline.open_slide(files) for files in other_slides})
        cache[slide_id] = slide
        return [cache[key] for key in sorted(cache)]


@dataclass
class PredictStep(Step):
    name, kind = "predict", Kind.ATTENTION

    predictor: SlidePredictor

    def should_use_gpu(self, files: SlideFiles) -> bool:
        return True

    def is_short_task(self, files: SlideFiles) -> bool:
        """Return True for a small feature file, unless this process has imported torch.

        Such a process, like that of `train`, may hold the model in memory. A screened model is
        excluded too, because it encodes the tiles that the feature file lacks.
        """
        if is_torch_imported() or files.paths.keys() != {Kind.FEATURES}:
            return False
        if self.predictor.model.info.recipe.is_screened:
            return False
        return get_input_size(files) <= MAX_SMALL_BAG_BYTES

    def make_header(self, slide: SlideData) -> Header:
        settings = self.predictor.get_prediction_settings(slide.info.id)
        return self.pipeline.make_header(slide, self.kind, **settings)

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        header, rows, class_map = self.predictor.predict(slide, header)
        write_table(path, rows, header, encode_class_map(class_map))
