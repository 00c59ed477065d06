"""The base class that trains one network, from cached inputs to serialized weights."""

import hashlib
import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import polars as pl
import safetensors.torch
import torch
from msgspec import UNSET
from numpy.typing import NDArray

from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.records import compute_digest, to_json
from wsitool.cohort.splits import Cohort
from wsitool.inference.covariates import CovariateModel
from wsitool.inference.image_weight import estimate_weight_priors
from wsitool.inference.model import Model
from wsitool.inference.network import build_network, compute_ood_embedding, to_bags
from wsitool.inference.ood import OodDetector
from wsitool.models.base import Bag, Examples, Network, TrainingExample, run_inference
from wsitool.options.groups import Stages
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.pipeline import Pipeline
from wsitool.targets.base import Floats
from wsitool.targets.registry import Targets
from wsitool.training.derived_settings import derive_settings
from wsitool.training.fit_result import FitResult, group_rows_by_bag
from wsitool.training.input_cache import TrainingArtifacts, compute_cohort_hash, gather_artifacts
from wsitool.training.loop import Schedule, fit_network, use_seed
from wsitool.training.state import CHECKPOINT_DIRECTORY
from wsitool.utils.hardware import Hardware
from wsitool.utils.parallel import DropCacheOnPickle, locked_cached_property
from wsitool.version import __version__

log = logging.getLogger(__name__)

SlideInputs = Mapping[str, SlideFiles]  # by slide id


class TrainingSetup(NamedTuple):
    train: Examples
    val: Examples
    schedule: Schedule


@dataclass
class Trainer(DropCacheOnPickle, ABC):
    """Trains the networks of one run. There is a subclass for each type of network input."""

    pipeline: Pipeline
    work_dir: Path
    stages: Stages
    screen: Model | None  # a trained model that selects the tiles
    init: Model | None  # the model of --init
    keeps_checkpoint: bool = False  # do not delete the checkpoint when training finishes

    artifact_kind: ClassVar[Kind]  # the network's input, which is cached for each slide
    settings_class: ClassVar[type[Any]]
    max_ood_slide_count: ClassVar[int]  # for fitting the out-of-distribution (OOD) detector

    @property
    def parent_models(self) -> list[Model]:
        """The trained models that this run depends on: the screen and the --init model, if any."""
        return [model for model in (self.screen, self.init) if model]

    @locked_cached_property
    def hardware(self) -> Hardware:
        execution = self.pipeline.execution
        return Hardware.from_options(execution.device, execution.precision)

    def complete_model_info(self, info: ModelInfo, train_slides: Sequence[SlideFiles]) -> ModelInfo:
        """Return `info` with all the fields that can be set before the inputs are computed."""
        return replace(info, screen=self.screen.info if self.screen else None)

    def gather_artifacts(self, info: ModelInfo, slides: Sequence[SlideFiles]) -> TrainingArtifacts:
        """Return each slide's input artifact for the first network (the screen, in a cascade).

        A slide that fails is logged and omitted.
        """
        pipeline, kind = self.pipeline.with_recipe(info.recipe), self.artifact_kind
        return gather_artifacts(slides, pipeline, info, self.screen, kind, self.work_dir)

    @abstractmethod
    def prepare_training(
        self, network: Network, info: ModelInfo, train: Examples, val: Examples
    ) -> TrainingSetup:
        """Initialize `network`, and return the examples and the schedule to train it with."""

    def fit_member(
        self, info: ModelInfo, cohort: Cohort, artifacts: TrainingArtifacts, inputs: SlideInputs
    ) -> FitResult:
        """Train one ensemble member on `cohort`. `calibrate_models` calibrates it afterwards."""
        info = self._add_cohort_metadata(info, cohort, artifacts)
        return self._train_network(info, cohort, artifacts)

    def get_checkpoint_path(self, name: str, cache_key: object) -> Path:
        """Return a path unique to `cache_key`, so that only a run with that key resumes from it."""
        device, precision = self.hardware.device, self.hardware.precision
        digest = compute_digest([to_json(cache_key), device.type, precision, __version__], 16)
        return self.work_dir / CHECKPOINT_DIRECTORY / f"{name}-{digest}.safetensors"

    def _add_cohort_metadata(
        self, info: ModelInfo, cohort: Cohort, artifacts: TrainingArtifacts
    ) -> ModelInfo:
        slides = [artifact.header.slide for artifact in artifacts.values()]
        has_synthetic_parent = any(parent.info.synthetic for parent in self.parent_models)
        if mask := info.recipe.mask:  # the recipe may be a screen's, which was trained otherwise
            mask = replace(mask, split_regions=any(slide.region for slide in slides) or UNSET)
        return replace(
            info,
            recipe=replace(info.recipe, mask=mask),
            cohort_sha256=compute_cohort_hash(info, cohort, artifacts),
            synthetic=has_synthetic_parent or any(slide.synthetic for slide in slides),
            regions=any(slide.regions for slide in slides),
        )

    def _train_network(
        self, info: ModelInfo, cohort: Cohort, artifacts: TrainingArtifacts
    ) -> FitResult:
        strata = sorted({row.stratum for row in cohort})

        def to_example(rows: Cohort) -> TrainingExample:
            labels, stratum = torch.tensor(rows[0].y_true), strata.index(rows[0].stratum)
            return TrainingExample(partial(load_bags, rows, info, artifacts), labels, stratum)

        train_bags, val_bags = (
            group_rows_by_bag(cohort, info, [split]) for split in ("train", "val")
        )
        examples = {rows[0].slide: to_example(rows) for rows in group_rows_by_bag(cohort, info)}
        train, val = ([examples[rows[0].slide] for rows in bags] for bags in (train_bags, val_bags))
        info = derive_settings(info, train)
        _log_splits(cohort)
        log.debug("training %s on %s", info.architecture, self.hardware)
        train_labels = np.array([rows[0].y_true for rows in train_bags])
        targets = Targets.from_json(info.targets).fit_label_statistics(train_labels)
        if not info.training.get("class_weights", True):
            targets = targets.map(lambda target: target.without_class_weights())
        targets = targets.map(
            lambda target: target.with_ordinal_settings(
                use_median=info.training.get("median_class", True),
                use_ordinal_loss=info.training.get("ordinal_loss", True),
            )
        )
        input_size = train[0].load_bags()[0].features.shape[1]
        info = replace(info, targets=targets.to_json(), features=input_size)
        checkpoint_path = self.get_checkpoint_path(info.architecture, info)
        with use_seed(info.seed, self.hardware.device):
            network = build_network(info)
            setup = self.prepare_training(network, info, train, val)
            epochs = self._run_training_loop(network, setup, targets, checkpoint_path)

        tensors = self._get_stored_tensors(network)
        network.load_state_dict(tensors)  # calibrate with the rounded weights that prediction uses
        all_examples: Examples = list(examples.values())
        if bag_cache := setup.schedule.bag_cache:
            all_examples = bag_cache.wrap_examples(all_examples)
        outputs, weight_priors, embeddings = _compute_calibration_inputs(
            network, info, cohort, all_examples
        )
        ood_bags = train_bags + val_bags
        ood_bags = ood_bags[:: math.ceil(len(ood_bags) / self.max_ood_slide_count)]
        ood_embeddings = np.stack([embeddings[rows[0].slide] for rows in ood_bags])
        ood_detector = OodDetector.fit(ood_embeddings, [rows[0].sampling_unit for rows in ood_bags])
        tensors |= {name: torch.tensor(array) for name, array in ood_detector.to_tensors().items()}
        model = self._build_model(info, tensors)
        if not self.keeps_checkpoint:
            checkpoint_path.unlink(missing_ok=True)
        return FitResult(model, epochs.with_columns(part=pl.lit("model")), outputs, weight_priors)

    def _run_training_loop(
        self, network: Network, setup: TrainingSetup, targets: Targets, checkpoint_path: Path
    ) -> pl.DataFrame:
        """Train `network` in place, and return a row for each epoch."""
        (train, val, schedule), hardware, progress = setup, self.hardware, self.pipeline.progress
        return pl.DataFrame(
            fit_network(network, train, val, targets, schedule, hardware, progress, checkpoint_path)
        )

    def _build_model(self, info: ModelInfo, tensors: Mapping[str, torch.Tensor]) -> Model:
        """Return an in-memory model with `tensors` as its weights, and with its screen, if any."""
        cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        weights = safetensors.torch.save(cpu_tensors)
        info = replace(info, weights_sha256=hashlib.sha256(weights).hexdigest()).with_id()
        weights_by_hash: dict[str, Path | bytes] = {info.weights_sha256: weights}
        if screen := self.screen:
            weights_by_hash[screen.info.weights_sha256] = screen.load_weights(screen.info)
        return Model(Path(), info, weights_by_hash)

    def _get_stored_tensors(self, network: Network) -> dict[str, torch.Tensor]:
        return dict(network.state_dict())


def _compute_calibration_inputs(
    network: Network, info: ModelInfo, cohort: Cohort, examples: Examples
) -> tuple[Floats, Floats, dict[str, NDArray[np.float32]]]:
    """Return `FitResult.outputs`, `FitResult.weight_priors` and each bag's OOD embedding [d].

    `examples` has the bags of `group_rows_by_bag(cohort, info)`. The key of an embedding is the id
    of the bag's first slide.
    """
    covariates, bag_rows = CovariateModel.get_names(info), group_rows_by_bag(cohort, info)
    logits, embeddings = [], {}
    for rows, example in zip(bag_rows, examples, strict=True):
        output = run_inference(network, bags := example.load_bags())
        logits.append(output.logits)
        embeddings[rows[0].slide] = compute_ood_embedding(bags[0], output)
    outputs = torch.stack(logits).double().cpu().numpy()
    if not covariates:
        return outputs, np.zeros(0), embeddings
    targets, features = Targets.from_json(info.targets), np.array([*embeddings.values()], float)
    first_rows = [rows[0] for rows in bag_rows]
    weight_priors = estimate_weight_priors(targets, first_rows, covariates, features, outputs)
    return outputs, weight_priors, embeddings


def load_bags(rows: Cohort, info: ModelInfo, artifacts: TrainingArtifacts) -> list[Bag]:
    """Return one bag for each scale, with the tiles of all the slides in `rows`."""
    slides = (artifacts[row.slide].load_features(info.scales)[: info.scale_count] for row in rows)
    return to_bags(*slides)


def _log_splits(cohort: Cohort) -> None:
    for split in dict.fromkeys(row.split for row in cohort):
        rows = [row for row in cohort if row.split == split]
        stratum_counts = sorted(Counter(row.stratum for row in rows).items())
        strata = ", ".join(f"{stratum} {count}" for stratum, count in stratum_counts)
        patient_count = len({row.patient for row in rows})
        log.debug("%s: %d slides of %d patients (%s)", split, len(rows), patient_count, strata)
