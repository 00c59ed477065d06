"""Attention-based MIL on pixels (Sec. 3.1): the network of the screen, and of the grader."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from wsitool.models import base
from wsitool.models.base import Bag, ModelOutput, ModelShape, Network
from wsitool.models.settings import ArchitectureSettings, check_setting
from wsitool.models.two_stage.backbone import Backbone

POOLED_MAP_SIZE = 4
# The maximum pixel count of the tiles in one backbone call.
CPU_CHUNK_PIXELS, GPU_CHUNK_PIXELS = 32 * 128**2, 256 * 128**2
# Beyond this many pixels of a bag, activations are recomputed in the backward pass.
MAX_UNCHECKPOINTED_PIXELS = 256 * 128**2
# Added to each channel's variance, as a fraction of the mean variance. Without it, a channel that
# is almost always 0 in training would be amplified without bound.
VARIANCE_FLOOR = 0.1


@dataclass(frozen=True)
class StageSettings(ArchitectureSettings):
    """The defaults are the paper's, and apply to a stored model that lacks one of these keys."""

    embedding: Literal["flattened", "pooled"] = "flattened"
    reduced_channels: int = 64  # the channel count of the maps that are flattened
    width: int = 1024
    attention_width: int = 512
    instance_dropout: float = 0.5
    mean_weight: float = 0.0  # fraction of mean pooling mixed into attention; unused with 2 classes

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self, "mean_weight", 0 <= self.mean_weight < 1, "at least 0 and below 1")


class Standardizer(nn.Module):
    """Centers and scales the channels of [n, channels, 1, 1] by the training tiles' statistics."""

    mean: Tensor
    std: Tensor
    is_fitted: Tensor  # a buffer, so that a resumed training keeps the statistics

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channel_count, 1, 1))
        self.register_buffer("std", torch.ones(channel_count, 1, 1))
        self.register_buffer("is_fitted", torch.tensor(False))

    def fit_statistics(self, features: Tensor) -> None:
        variance, mean = torch.var_mean(features, dim=0, correction=0)
        std = (variance + VARIANCE_FLOOR * variance.mean()).sqrt()
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > 0, std, 1))
        self.is_fitted.fill_(True)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


class Stage(Network):
    """The network of one stage (the screen or the grader), with one attention map per class.

    For the tiles x, V = embed(backbone(x)) and α = softmax(tanh(V Wᵀ) U). The logit of class c is
    w_c · Σᵢ α_ic vᵢ + b_c. With `mean_weight` m and n tiles, (1 - m) α + m / n replaces α in that
    sum. Class 0 is the benign class. A bag holds either uint8 tiles [n, size, size, 3] or the
    output of `forward_frozen` for those tiles.
    """

    blank_features: Tensor  # `forward_frozen` of the single-color tile that replaces dropped tiles
    channel_dropout, shuffles_maps = 0.0, False  # applied in training only
    is_fine_tuning = False

    def __init__(self, shape: ModelShape, settings: StageSettings) -> None:
        super().__init__()
        assert shape.backbone is not None
        self.tile_size, self.dropout = shape.input_size, settings.instance_dropout
        self.backbone = Backbone(shape.backbone, self.tile_size)
        # Mean pooling is for grading only: a grade depends on the proportions of tissue patterns,
        # whereas benign versus cancer depends on whether any tile is cancerous.
        self.mean_weight = settings.mean_weight if shape.output_count > 2 else 0.0
        self.is_pooled = settings.embedding == "pooled"
        self.standardizer: nn.Module = nn.Identity()
        reduction: list[nn.Module] = []
        if self.is_pooled:
            feature_count = self.backbone.pooled_channel_count
            self.standardizer = Standardizer(feature_count)
        else:
            feature_count = settings.reduced_channels * POOLED_MAP_SIZE**2
            channel_counts = self.backbone.channel_count, settings.reduced_channels
            reduction = [nn.Conv2d(*channel_counts, 1), nn.ReLU()]
        self.embed = nn.Sequential(
            *reduction, nn.Flatten(), nn.Linear(feature_count, settings.width), nn.ReLU()
        )
        self.score = nn.Sequential(
            nn.Linear(settings.width, settings.attention_width, bias=False),
            nn.Tanh(),
            nn.Linear(settings.attention_width, shape.output_count, bias=False),
        )
        self.head = nn.Linear(settings.width, shape.output_count)

    def freeze_backbone(self, is_fine_tuning: bool, mean_rgb: Tensor) -> None:
        """Freeze the backbone, except for its last stages if `is_fine_tuning`.

        Also compute `blank_features` from a tile that is filled with the color `mean_rgb`.
        """
        self.is_fine_tuning = is_fine_tuning
        self.backbone.requires_grad_(False)
        for parameter in self.backbone.fine_tuned_parameters:
            parameter.requires_grad_(is_fine_tuning)
        color = mean_rgb.to(self.head.weight.device, torch.uint8)
        blank_tile = color.expand(1, self.tile_size, self.tile_size, 3)
        self.blank_features = self.forward_frozen(blank_tile)

    @torch.no_grad()
    def fit_standardizer(self, bags: Iterable[Tensor]) -> None:
        """Fit `standardizer` to the tiles of `bags`, unless it is unused or already fitted."""
        if isinstance(self.standardizer, Standardizer) and not self.standardizer.is_fitted:
            chunks = (chunk for tiles in bags for chunk in self._split_into_chunks(tiles))
            features = [self._compute_feature_maps(chunk) for chunk in chunks]
            self.standardizer.fit_statistics(torch.cat(features))

    @torch.no_grad()
    def forward_frozen(self, pixels: Tensor) -> Tensor:
        """Return the frozen layers' output [n, channels, h, w] for uint8 `pixels`."""

        def forward_chunk(chunk: Tensor) -> Tensor:
            maps = self.backbone.forward_early(chunk)
            return maps if self.is_fine_tuning else self._forward_late_and_pool(maps)

        return torch.cat([forward_chunk(chunk) for chunk in self._split_into_chunks(pixels)])

    def forward(self, bags: Sequence[Bag]) -> ModelOutput:
        ((tiles, _),) = bags
        if len(tiles) == 0:
            raise ValueError("cannot classify an empty bag")
        slide_embedding = None
        if not self.training:
            chunks = [self._compute_feature_maps(chunk) for chunk in self._split_into_chunks(tiles)]
            embeddings = torch.cat([self.embed(self.standardizer(chunk)) for chunk in chunks])
            channel_means = torch.cat([chunk.mean((2, 3)) for chunk in chunks]).mean(0)
            slide_embedding = channel_means[-self.backbone.channel_count :]
        elif self.dropout:
            keep_mask = base.sample_keep_mask(len(tiles), self.dropout)
            embeddings = self.embed_with_dropout(tiles, keep_mask)
        else:
            embeddings = self.embed_tiles(tiles)
        attention = self.score(embeddings).float().softmax(0)  # Eq. 1, a column for each class
        weights = (1 - self.mean_weight) * attention + self.mean_weight / len(embeddings)
        class_embeddings = weights.T @ embeddings.float()
        logits = (class_embeddings.float() * self.head.weight).sum(1) + self.head.bias
        # Average the attention maps of the non-benign classes, weighted by class probability.
        cancer_attention = attention[:, 1:] @ logits[1:].softmax(0)
        tile_logits = self.head(embeddings.detach()).detach().float()
        maps = {
            "attention": base.normalize_weights(cancer_attention),
            "class_attention": attention.detach(),
            "evidence": tile_logits[:, 1:].logsumexp(1) - tile_logits[:, 0],
        }
        return ModelOutput(logits, [maps], (), embeddings, slide_embedding)

    def embed_with_dropout(self, tiles: Tensor, keep_mask: Tensor) -> Tensor:
        """Return the embeddings V [n, width] of `tiles`, dropping those where `keep_mask` is False.

        A dropped tile gets the embedding of `blank_features`, which is computed once. If
        `mean_weight` is nonzero, its row is omitted instead, because the mean over the tiles
        includes no blank tiles at prediction time.
        """
        kept_indices = base.move_to_device(keep_mask.nonzero()[:, 0], tiles.device)
        if self.mean_weight:
            return self.embed_tiles(tiles[kept_indices])
        embeddings = self.embed_tiles(tiles[kept_indices], self.blank_features)
        rows = torch.where(keep_mask, keep_mask.cumsum(0) - 1, len(kept_indices))
        return embeddings.index_select(0, base.move_to_device(rows, tiles.device))

    def embed_tiles(self, tiles: Tensor, *extra_features: Tensor) -> Tensor:
        """Return the embeddings V [n, width] of `tiles`, followed by those of `extra_features`.

        Each of `extra_features` is an output of `forward_frozen`.
        """
        embeddings, pixel_count = [], 0
        chunks = self._split_into_chunks(tiles)
        for chunk in chunks:
            pixel_count += len(chunk) * self.tile_size**2
            inputs = (chunk, *extra_features) if chunk is chunks[-1] else (chunk,)
            if pixel_count > MAX_UNCHECKPOINTED_PIXELS and self.is_fine_tuning and self.training:
                embeddings.append(checkpoint(self._embed_chunk, *inputs, use_reentrant=False))
            else:
                embeddings.append(self._embed_chunk(*inputs))
        return torch.cat(embeddings)

    def _compute_feature_maps(self, tiles: Tensor, *extra_features: Tensor) -> Tensor:
        maps = self.forward_frozen(tiles) if tiles.dtype == torch.uint8 else tiles
        # Always copy: the backbone may modify its input in place, and `tiles` may be cached.
        maps = torch.cat([maps, *extra_features]).float()
        return self._forward_late_and_pool(maps) if self.is_fine_tuning else maps

    def _embed_chunk(self, tiles: Tensor, *extra_features: Tensor) -> Tensor:
        maps = self.standardizer(self._compute_feature_maps(tiles, *extra_features))
        maps = functional.dropout2d(maps, self.channel_dropout, self.training)
        if self.training and self.shuffles_maps and not self.is_pooled:
            order = torch.randperm(POOLED_MAP_SIZE**2, device=maps.device)
            maps = maps.flatten(2).index_select(2, order).view(maps.shape)
        embeddings: Tensor = self.embed(maps)
        return embeddings

    def _forward_late_and_pool(self, maps: Tensor) -> Tensor:
        if self.is_pooled:
            return self.backbone.forward_late_pooled(maps)[:, :, None, None]
        maps = self.backbone.forward_late(maps)
        # Pool by two matrix products: adaptive_avg_pool2d's CUDA gradient is nondeterministic.
        row_pooling, column_pooling = (
            functional.adaptive_avg_pool1d(torch.eye(size, device=maps.device), POOLED_MAP_SIZE)
            for size in maps.shape[2:]
        )
        return row_pooling.T @ maps @ column_pooling

    def _split_into_chunks(self, tiles: Tensor) -> Sequence[Tensor]:
        max_pixels = CPU_CHUNK_PIXELS if tiles.is_cpu else GPU_CHUNK_PIXELS
        chunk_size = max(1, max_pixels // self.tile_size**2)
        return tiles.tensor_split(math.ceil(len(tiles) / chunk_size))
