"""Training of networks on features, in batches of sub-bags (tile samples) or as in MEGT's paper."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import ModelInfo
from wsitool.inference.model import Model
from wsitool.inference.network import build_network, deserialize_weights
from wsitool.models.base import BagClassifier, Examples, Network
from wsitool.models.settings import check_setting
from wsitool.options.groups import Stages
from wsitool.training import sampling
from wsitool.training.data_loading import BagCache, prefetch_bags
from wsitool.training.loop import Phase, Schedule
from wsitool.training.trainer import Trainer, TrainingSetup

# An approximate minimum. To reach it, the batch size is reduced, and then examples are repeated.
MIN_STEPS_PER_EPOCH = 16
MIN_BATCH_SIZE = 4  # lower bound of a reduced batch size: a ranking loss needs several slides
MAX_TILES_PER_STEP = 2**16  # limits the batch size, because a step stores all its activations
MIN_LOSS_DELTA = 0.005  # a smaller decrease of the validation loss does not reset the patience
# Earlier epochs are never selected: on weak data, near-uniform outputs can have the lowest loss.
MIN_BEST_EPOCH = 4
MIN_FP16_TENSOR_SIZE = 2**16  # elements; smaller parameters are stored in fp32


@dataclass(frozen=True)
class FeatureTrainingSettings:
    """The `--set` keys of training on features, which docs/training.md explains."""

    schedule: Literal["batched", "paper"] = "batched"
    epochs: int = 30
    patience: int = 4
    batch: int = 32
    tile_share: float = 0.25
    opening_share: float = 0.25
    min_sub_bag: int = sampling.MIN_SUB_BAG_SIZE
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    label_smoothing: float = 0.1
    class_weights: bool = True
    ordinal_loss: bool = True
    median_class: bool = True
    standardize: bool = True
    averaging: float = 2.0
    feature_dropout: float = 0.25
    tile_dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("epochs", "patience", "batch", "min_sub_bag"):
            check_setting(self, name, getattr(self, name) >= 1, "at least 1")
        for name in ("tile_share", "opening_share"):
            check_setting(self, name, 0 < getattr(self, name) <= 1, "above 0 and at most 1")
        check_setting(self, "learning_rate", 0 < self.learning_rate < math.inf, "above 0")
        for name in ("weight_decay", "averaging"):
            check_setting(self, name, 0 <= getattr(self, name) < math.inf, "at least 0")
        for name in ("label_smoothing", "feature_dropout", "tile_dropout"):
            check_setting(self, name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")

    def with_schedule_defaults(self, schedule: str) -> Self:
        """Return the defaults of `schedule`. For "paper", they come from MEGT's Sec. IV-C."""
        if schedule != "paper":
            return self
        return type(self)(
            schedule="paper",
            epochs=150,
            patience=30,
            batch=1,
            tile_share=1.0,
            opening_share=1.0,
            learning_rate=1e-4,
            weight_decay=1e-5,
            label_smoothing=0.0,
            standardize=False,
            averaging=0.0,
            feature_dropout=0.0,
        )

    def prepare_training(
        self, model: BagClassifier, train: Examples, cache_gb: float = Stages.cache_gb
    ) -> tuple[Examples, Schedule]:
        """Fit the preprocessing of `model`, and return the training examples and the schedule.

        Up to `cache_gb` GB of training and validation bags stay in memory after their first read.
        """
        bag_cache = BagCache(cache_gb * 1e9)
        train = bag_cache.wrap_examples(train)
        mean, std, bag_sizes = _FeatureStatistics.from_examples(train, model.feature_mean.shape)
        if self.standardize:
            model.feature_mean.copy_(mean)
            model.feature_std.copy_(std)
        model.feature_dropout, model.tile_dropout = self.feature_dropout, self.tile_dropout
        is_batched = self.schedule == "batched"
        if is_sampled := model.supports_sampling and self.tile_share < 1:
            bag_sizes = [
                sampling.compute_sub_bag_size(size, self.tile_share, self.min_sub_bag)
                for size in bag_sizes
            ]
        batch_size = self._choose_batch_size(len(train), sum(bag_sizes) / len(train))
        train = model.fit_preprocessing(train)
        if is_batched:
            train = [*train] * max(1, round(MIN_STEPS_PER_EPOCH * batch_size / len(train)))
        curriculum: Examples = ()
        sampler = sampling.SubBagSampler(train, std, self.min_sub_bag)
        if model.supports_sampling and self.opening_share < 1:
            curriculum = sampler.build_examples(
                self.opening_share, sampling.CURRICULUM_RARE_FRACTION
            )
        if is_sampled:
            train = sampler.build_examples(self.tile_share, sampling.RARE_FRACTION)
        # A `batch_size` below `self.batch` gives noisier gradients, so lower the learning rate too.
        adam_options = {
            "lr": self.learning_rate * math.sqrt(batch_size / self.batch),
            "weight_decay": self.weight_decay,
            "decoupled_weight_decay": is_batched,
        }
        phase = Phase(
            "training", self.epochs, lambda: [{"params": model.parameters(), **adam_options}]
        )
        return train, Schedule(
            [phase],
            self.patience,
            batch_size=batch_size,
            ema_epochs=self.averaging,
            uses_cosine_decay=is_batched,
            label_smoothing=self.label_smoothing,
            min_delta=MIN_LOSS_DELTA if is_batched else 0,
            min_best_epoch=min(MIN_BEST_EPOCH, self.epochs) if is_batched else 0,
            curriculum_examples=curriculum,
            bag_cache=bag_cache,
        )

    def _choose_batch_size(self, slide_count: int, tiles_per_slide: float) -> int:
        limit = min(slide_count // MIN_STEPS_PER_EPOCH, int(MAX_TILES_PER_STEP / tiles_per_slide))
        return min(self.batch, max(MIN_BATCH_SIZE, limit))


class _FeatureStatistics(NamedTuple):
    """Each feature's mean and standard deviation [scales, d], with equal weight for each slide."""

    mean: Tensor
    std: Tensor
    bag_sizes: list[int]  # tile counts, for every slide and scale

    @classmethod
    def from_examples(cls, examples: Examples, shape: torch.Size) -> Self:
        moments, bag_sizes = torch.zeros(2, *shape, dtype=torch.float64), []
        for bags in prefetch_bags(examples, torch.device("cpu")):
            for scale, (features, _) in enumerate(bags):
                mean = features.mean(0)
                moments[0, scale] += mean
                moments[1, scale] += (features - mean).square().mean(0) + mean.double() ** 2
                bag_sizes.append(len(features))
        mean, mean_square = moments / len(examples)
        variance = (mean_square - mean**2).clamp_min(0)
        # Without a floor, the rare nonzero values of a sparse feature would get huge z-scores.
        floor = 0.01 * variance.mean(dim=1, keepdim=True) + 1e-12
        return cls(mean.float(), (variance + floor).sqrt().float(), bag_sizes)


class FeatureTrainer(Trainer):
    artifact_kind = Kind.FEATURES
    settings_class = FeatureTrainingSettings
    max_ood_slide_count = 1500

    def prepare_training(
        self, network: Network, info: ModelInfo, train: Examples, val: Examples
    ) -> TrainingSetup:
        assert isinstance(network, BagClassifier)
        settings = FeatureTrainingSettings(**info.training)
        train, schedule = settings.prepare_training(network, train, self.stages.cache_gb)
        if self.init:
            _load_initial_weights(self.init, network, info)
        return TrainingSetup(train, val, schedule)

    def _get_stored_tensors(self, network: Network) -> dict[str, Tensor]:
        """Convert large parameters to fp16. The file size halves, and values change by 0.1%."""
        tensors = super()._get_stored_tensors(network)
        for name, tensor in network.state_dict(keep_vars=True).items():
            is_large = isinstance(tensor, nn.Parameter) and tensor.numel() >= MIN_FP16_TENSOR_SIZE
            if is_large and tensor.half().isfinite().all():
                tensors[name] = tensor.detach().half()
        return tensors


def _load_initial_weights(init: Model, network: Network, info: ModelInfo) -> None:
    """Copy the weights of `init` into `network`. Skip the output layers if the targets differ."""
    source = init.members[0].info
    tensors, _ = deserialize_weights(init.load_weights(source))
    old_targets = [(target["name"], target.get("classes")) for target in source.targets]
    if old_targets != [(target["name"], target.get("classes")) for target in info.targets]:
        # Find the output layers by doubling the targets: only those layers' tensors change shape.
        doubled_info = replace(source, targets=source.targets * 2)
        doubled_state = build_network(doubled_info, "meta").state_dict()
        tensors = {
            key: value for key, value in tensors.items() if value.shape == doubled_state[key].shape
        }
    network.load_state_dict(tensors, strict=False)
