"""The schedule of Li et al. (2019), Sec. 4.2: train with a frozen backbone, then fine-tune it."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from wsitool.errors import check_option
from wsitool.models.base import Bag, Examples
from wsitool.models.settings import check_setting
from wsitool.models.two_stage.stage import Stage
from wsitool.training.data_loading import prefetch_bags, replace_loaders
from wsitool.training.loop import Phase, Schedule
from wsitool.utils.hardware import Hardware
from wsitool.utils.progress import Progress

log = logging.getLogger(__name__)

ZERO_ALLOWED_SETTINGS = "epochs", "averaging", "channel_dropout"
MAX_STANDARDIZER_SLIDES = 64


@dataclass(frozen=True)
class PixelTrainingSettings:
    """The `--set` keys of training on pixels, which docs/training.md explains."""

    screen_frozen_epochs: int = 10
    grade_frozen_epochs: int = 5
    epochs: int = 90  # fine-tuning epochs, which follow the frozen epochs
    learning_rate: float = 3e-4
    backbone_rate: float = 1e-5
    plateau: int = 10
    averaging: float = 2.0
    channel_dropout: float = 0.5
    shuffle_maps: bool = True  # grader only: shuffling could make a screen attend to benign tiles
    best_epoch: Literal["loss", "accuracy"] = "loss"  # validation metric that selects the epoch
    class_weights: bool = True
    ordinal_loss: bool = True
    median_class: bool = True
    pretrain_epochs: int = 50
    pretrain_patience: int = 10
    pretrain_batch: int = 50

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool | str):
                continue
            allows_zero = name.endswith("frozen_epochs") or name in ZERO_ALLOWED_SETTINGS
            is_valid = (0 < value < math.inf) or (allows_zero and value == 0)
            check_setting(self, name, is_valid, "at least 0" if allows_zero else "above 0")
        check_setting(self, "channel_dropout", self.channel_dropout < 1, "below 1")
        epoch_count = self.epochs + min(self.screen_frozen_epochs, self.grade_frozen_epochs)
        check_option(epoch_count > 0, "each stage needs a frozen or a fine-tuning epoch")


class StageTrainingData:
    """The schedule and examples of a screen or a grader. Caches the frozen layers' output."""

    def __init__(
        self,
        stage: Stage,
        train: Examples,
        val: Examples,
        cache_bytes: float,
        hardware: Hardware,
        progress: Progress,
    ) -> None:
        """Create `self.train` and `self.val` from `train` and `val`, whose examples load pixels.

        The new examples load the frozen layers' output instead, for slides that fit `cache_bytes`.
        """
        self._stage, self._hardware, self._progress = stage, hardware, progress
        self._pixel_examples, self._cache_bytes = [*train, *val], cache_bytes
        self._cache: dict[int, list[Bag]] = {}
        examples = replace_loaders(self._pixel_examples, self._load_bags)
        self.train, self.val = examples[: len(train)], examples[len(train) :]

    def build_schedule(self, settings: PixelTrainingSettings, is_grader: bool) -> Schedule:
        """Set the stage's regularization, and return its frozen and fine-tuning phases."""
        frozen_epochs = settings.grade_frozen_epochs if is_grader else settings.screen_frozen_epochs
        self._stage.channel_dropout = settings.channel_dropout
        self._stage.shuffles_maps = is_grader and settings.shuffle_maps
        prepare_phase = partial(self._prepare_phase, settings)
        phases = [
            Phase("frozen", frozen_epochs, partial(prepare_phase, is_fine_tuning=False)),
            Phase("fine-tuning", settings.epochs, partial(prepare_phase, is_fine_tuning=True)),
        ]
        return Schedule(
            phases,
            plateau_patience=settings.plateau,
            selection_metric=settings.best_epoch,
            ema_epochs=settings.averaging,
        )

    def _load_bags(self, index: int) -> list[Bag]:
        return self._cache.get(index) or self._pixel_examples[index].load_bags()

    @cached_property
    def _mean_rgb(self) -> Tensor:
        rgb_sum, tile_count = torch.zeros(3, dtype=torch.float64), 0
        train = self._pixel_examples[: len(self.train)]
        for ((tiles, _),) in prefetch_bags(train, torch.device("cpu")):
            for tile in tiles:
                rgb_sum += tile.float().mean((0, 1))
            tile_count += len(tiles)
        return (rgb_sum / tile_count).round()

    def _prepare_phase(
        self, settings: PixelTrainingSettings, is_fine_tuning: bool
    ) -> list[dict[str, Any]]:
        stage = self._stage
        with self._hardware.autocast():
            stage.eval().freeze_backbone(is_fine_tuning, self._mean_rgb)
            self._fill_cache()
            sample = self.train[:: math.ceil(len(self.train) / MAX_STANDARDIZER_SLIDES)]
            device = self._hardware.device
            stage.fit_standardizer(example.load_bags()[0].to(device).features for example in sample)
        new_layers = torch.nn.ModuleList([stage.embed, stage.score, stage.head])
        new_group = {"params": new_layers.parameters(), "lr": settings.learning_rate}
        backbone_group = {
            "params": stage.backbone.fine_tuned_parameters,
            "lr": settings.backbone_rate,
        }
        return [new_group, backbone_group] if is_fine_tuning else [new_group]

    def _fill_cache(self) -> None:
        self._cache.clear()
        stage, examples = self._stage, self._pixel_examples
        free_bytes, device = self._cache_bytes, self._hardware.device
        with self._progress.task("frozen layers", len(examples), "slides") as advance:
            for index, ((tiles, centers),) in enumerate(prefetch_bags(examples, device)):
                if (byte_count := len(tiles) * stage.blank_features.nbytes) <= free_bytes:
                    features = stage.forward_frozen(tiles.to(device)).cpu()
                    self._cache[index] = [Bag(features, centers)]
                    free_bytes -= byte_count
                advance(1)
        if len(self._cache) < len(examples):
            log.info(
                "the frozen layers' output is cached for only %d of %d slides; a larger "
                "--cache-gb would train faster",
                len(self._cache),
                len(examples),
            )
