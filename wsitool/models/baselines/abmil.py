"""Attention-based multiple-instance learning (Ilse et al. 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from wsitool.models import base
from wsitool.models.base import Bag, BagClassifier, ModelOutput, ModelShape
from wsitool.models.settings import ArchitectureSettings


@dataclass(frozen=True)
class AbmilSettings(ArchitectureSettings):
    width: int = 500
    attention_width: int = 128


class Abmil(BagClassifier):
    """hᵢ = ReLU(W xᵢ), a = softmax(wᵀ tanh(V h)), logits = linear(Σ aᵢ hᵢ)."""

    def __init__(self, shape: ModelShape, settings: AbmilSettings) -> None:
        super().__init__(shape)
        self.embed = nn.Sequential(nn.Linear(shape.input_size, settings.width), nn.ReLU())
        self.score = nn.Sequential(
            nn.Linear(settings.width, settings.attention_width),
            nn.Tanh(),
            nn.Linear(settings.attention_width, 1, bias=False),
        )
        self.head = nn.Linear(settings.width, shape.output_count)

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        tiles = self.embed(torch.cat([bag.features for bag in bags], dim=-2))
        attention = self.score(tiles).squeeze(-1).float().softmax(-1)
        logits = self.head(base.pool_tiles(attention, tiles))
        if base.is_batched(bags):
            return ModelOutput(logits, [])
        scale_weights = torch.split(attention, [bag.features.shape[0] for bag in bags])
        maps = [{"attention": base.normalize_weights(weights)} for weights in scale_weights]
        return ModelOutput(logits, maps)
