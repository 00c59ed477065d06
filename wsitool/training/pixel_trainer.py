"""The trainers for a network on pixels, and for a cascade of a screen and a grader."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import ModelInfo
from wsitool.cohort.splits import Cohort, check_missing_slides
from wsitool.encoders.checkpoint import EncoderCheckpoint, resolve_checkpoint
from wsitool.encoders.network import load_network
from wsitool.errors import InputError, UsageError, format_truncated_list
from wsitool.inference.model import Model
from wsitool.models.base import Examples, Network
from wsitool.models.registry import get_architecture
from wsitool.models.two_stage.backbone import Backbone
from wsitool.models.two_stage.stage import Stage
from wsitool.options.groups import DEFAULT_BACKBONE
from wsitool.pipeline.inputs import SlideFiles
from wsitool.recipes import ALL_TILES, Recipe, StainMethod, StainRecipe
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.tissue.stain import round_statistics
from wsitool.training.fit_result import CALIBRATION_SPLITS, FitResult, calibrate_models
from wsitool.training.input_cache import TrainingArtifacts
from wsitool.training.loop import use_seed
from wsitool.training.pretraining import TileClassifier, TileImageDataset
from wsitool.training.stage_schedule import PixelTrainingSettings, StageTrainingData
from wsitool.training.trainer import SlideInputs, Trainer, TrainingSetup

MAX_STAIN_REFERENCE_SLIDES = 64


class PixelTrainer(Trainer):
    artifact_kind, settings_class, max_ood_slide_count = Kind.PIXELS, PixelTrainingSettings, 100

    # `cached_property` values are pickled, unlike `locked_cached_property`, so workers reuse them.
    @cached_property
    def _backbone_checkpoint(self) -> EncoderCheckpoint:
        weights = None if self.pipeline.encoder.name else self.pipeline.encoder.weights_path
        checkpoint = resolve_checkpoint(self.stages.backbone or DEFAULT_BACKBONE, weights)
        if not checkpoint.is_timm:
            raise UsageError(f"--backbone takes a timm CNN; {checkpoint.spec.name} is not one")
        return checkpoint

    @cached_property
    def _pretraining_dataset(self) -> TileImageDataset | None:
        path, mpp = self.stages.pretrain, self.stages.pretrain_mpp
        return None if path is None or mpp is None else TileImageDataset(Path(path), mpp)

    def complete_model_info(self, info: ModelInfo, train_slides: Sequence[SlideFiles]) -> ModelInfo:
        target = get_class_target(info)
        if target.benign is None:
            raise UsageError(
                f"{info.architecture} needs a benign class; "
                f"name it with --benign, among {format_truncated_list(target.classes)}"
            )
        if info.per != "slide" or self.init:
            raise UsageError(
                "--per patient and --init work only with architectures that read features"
            )
        tile_size = _compute_input_size(info.architecture, info.recipe)
        backbone = _describe_backbone(self._backbone_checkpoint)
        Backbone(backbone, tile_size)  # raises UsageError unless it is a CNN
        stain = self._resolve_stain_recipe(info.recipe, train_slides)
        return replace(
            super().complete_model_info(info, train_slides),
            recipe=replace(info.recipe, stain=stain),
            backbone=backbone,
            features=tile_size,
            pretraining=self._pretraining_dataset.metadata if self._pretraining_dataset else None,
        )

    def fit_member(
        self, info: ModelInfo, cohort: Cohort, artifacts: TrainingArtifacts, inputs: SlideInputs
    ) -> FitResult:
        """Train one member on tiles that are gathered from `inputs`, not taken from `artifacts`.

        Each member needs its own tiles, because it has its own stain reference and tile selection.
        """
        info = self._add_cohort_metadata(info, cohort, artifacts)
        slide_ids = {row.slide for row in cohort if row.split in CALIBRATION_SPLITS}
        tiles = self.gather_artifacts(info, [inputs[slide_id] for slide_id in sorted(slide_ids)])
        check_missing_slides(slide_ids, tiles, "have no usable tiles", False)
        return self._train_network(info, cohort, tiles)

    def prepare_training(
        self, network: Network, info: ModelInfo, train: Examples, val: Examples
    ) -> TrainingSetup:
        assert isinstance(network, Stage)
        weights = load_network(self._backbone_checkpoint).get_submodule("backbone").state_dict()
        cnn = network.backbone.network
        cnn.load_state_dict({name: weights[name] for name in cnn.state_dict()})
        if self._pretraining_dataset:
            self._pretrain_backbone(network.backbone, info, self._pretraining_dataset)
        cache_bytes, progress = self.stages.cache_gb * 1e9, self.pipeline.progress
        data = StageTrainingData(network, train, val, cache_bytes, self.hardware, progress)
        is_grader = get_architecture(info.architecture).screen_architecture is not None
        schedule = data.build_schedule(PixelTrainingSettings(**info.training), is_grader)
        return TrainingSetup(data.train, data.val, schedule)

    def _resolve_stain_recipe(self, recipe: Recipe, slides: Sequence[SlideFiles]) -> StainRecipe:
        """Return the stain normalization recipe, including its reference color statistics.

        The reference comes from the options if given, else from the screen if it uses the same
        method, else from the mean statistics of a sample of `slides`.
        """
        options = self.pipeline.overrides.get("stain", {})
        method: StainMethod = options.get("method", "reinhard")
        if recipe.stain and ("reference" in options or method == "none"):
            return recipe.stain
        stain = self.screen.info.recipe.stain if self.screen and self.screen.info.backbone else None
        if stain and options.get("method", stain.method) == stain.method:
            return stain
        pipeline = self.pipeline.with_recipe(Recipe(recipe.mask, recipe.tiling, recipe.selection))
        sample, statistics = slides[:: math.ceil(len(slides) / MAX_STAIN_REFERENCE_SLIDES)], []
        with pipeline.progress.task("stain reference", len(sample), "slides") as advance:
            for files in sample:
                # A slide that fails here is reported when its tiles are gathered.
                with suppress(InputError, OSError), pipeline.open_slide(files) as slide:
                    statistics.append(slide.compute_stain_statistics(method, pipeline.worker_count))
                advance(1)
        reference = round_statistics(np.mean(statistics, axis=0).tolist()) if statistics else ()
        return StainRecipe(method, reference)

    def _pretrain_backbone(
        self, backbone: Backbone, info: ModelInfo, dataset: TileImageDataset
    ) -> None:
        """Train `backbone` in place on `dataset`, resampled to the resolution of the model."""
        tiling, stain = info.recipe.tiling, info.recipe.stain
        assert tiling is not None
        assert stain is not None
        mpp = info.scales[0] * tiling.size / info.features
        train, val = dataset.build_examples(info.features, mpp, stain, info.seed)
        names = (key for key in info.training if key.startswith("pretrain") or key.endswith("rate"))
        settings = [info.training[name] for name in names]
        cache_key = info.backbone, info.pretraining, info.features, mpp, stain, settings, info.seed
        checkpoint_path = self.get_checkpoint_path("pretraining", cache_key)
        labels = np.array([example.labels.tolist() for example in train])
        targets = Targets((ClassTarget("class", dataset.classes),)).fit_label_statistics(labels)
        # A resumed pretraining draws fewer random numbers, which must not affect later training.
        with torch.random.fork_rng(devices=[]), use_seed(info.seed, self.hardware.device):
            network = TileClassifier(backbone, len(dataset.classes))
            schedule = network.build_schedule(PixelTrainingSettings(**info.training))
            setup = TrainingSetup(train, val, schedule)
            self._run_training_loop(network, setup, targets, checkpoint_path)


class CascadeTrainer(PixelTrainer):
    """Trains a screen on all tiles, and then a grader on the tiles that the screen selects."""

    def complete_model_info(self, info: ModelInfo, train_slides: Sequence[SlideFiles]) -> ModelInfo:
        grader = super().complete_model_info(info, train_slides)
        return replace(grader, screen=derive_screen_info(grader))

    def gather_artifacts(self, info: ModelInfo, slides: Sequence[SlideFiles]) -> TrainingArtifacts:
        return super().gather_artifacts(derive_screen_info(info), slides)

    def fit_member(
        self, info: ModelInfo, cohort: Cohort, artifacts: TrainingArtifacts, inputs: SlideInputs
    ) -> FitResult:
        screen_info, screen_cohort = derive_screen_info(info), binarize_labels(cohort)
        screen_trainer = self._build_stage_trainer(screen=None)
        screen = screen_trainer.fit_member(screen_info, screen_cohort, artifacts, inputs)
        (screen_model,) = calibrate_models([(screen, screen_cohort)], "val")
        assert info.recipe.selection is not None
        selection = replace(info.recipe.selection, model=screen_model.info.id)
        recipe = replace(info.recipe, selection=selection)
        info = replace(info, screen=screen_model.info, recipe=recipe)
        grader = self._build_stage_trainer(screen_model).fit_member(info, cohort, artifacts, inputs)
        screen_history = screen.history.with_columns(part=pl.lit("screen"))
        return grader._replace(history=pl.concat([screen_history, grader.history]))

    def _build_stage_trainer(self, screen: Model | None) -> PixelTrainer:
        """Return the grader's trainer, or the screen's trainer if `screen` is None."""
        trainer = PixelTrainer(self.pipeline, self.work_dir, self.stages, screen, init=None)
        trainer.keeps_checkpoint = screen is None  # a run with another selection reuses the screen
        trainer._backbone_checkpoint = self._backbone_checkpoint
        trainer._pretraining_dataset = self._pretraining_dataset
        return trainer


def get_class_target(info: ModelInfo) -> ClassTarget:
    """Return the only target of `info`, or raise `UsageError` unless that is a class target."""
    target, *other_targets = Targets.from_json(info.targets)
    if other_targets or not isinstance(target, ClassTarget):
        raise UsageError(
            f"{info.architecture} predicts one --label-column, and no other kind of target"
        )
    return target


def derive_screen_info(info: ModelInfo) -> ModelInfo:
    """Return the `ModelInfo` of `info`'s screen, which classifies benign or cancer on all tiles."""
    name = get_architecture(info.architecture).screen_architecture
    assert name is not None
    return replace(
        info,
        architecture=name,
        targets=Targets((get_class_target(info).to_screen_target(),)).to_json(),
        recipe=replace(info.recipe, selection=ALL_TILES),
        features=_compute_input_size(name, info.recipe),
        covariates=None,
        screen=None,
    )


def binarize_labels(cohort: Cohort) -> Cohort:
    """Return `cohort` with every class other than the benign one (index 0) merged into index 1."""
    return [row._replace(y_true=(min(row.y_true[0], 1.0),)) for row in cohort]


def _compute_input_size(architecture: str, recipe: Recipe) -> int:
    """Return the width in pixels of a tile after the architecture's downsampling."""
    assert recipe.tiling is not None
    return recipe.tiling.size // get_architecture(architecture).downsample_factor


def _describe_backbone(checkpoint: EncoderCheckpoint) -> dict[str, Any]:
    """Return the configuration that rebuilds the backbone, and the identity of its weights."""
    recipe = asdict(checkpoint.recipe)
    return (
        {name: recipe[name] for name in ("name", "hub_id", "revision", "weights_sha256")}
        | {"mean": list(recipe["mean"]), "std": list(recipe["std"])}
        | {"architecture": checkpoint.config["architecture"]}
        | {"model_args": checkpoint.config.get("model_args", {})}
    )
