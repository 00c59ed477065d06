"""Max pooling, and MS-Max, which is max pooling with a branch for each scale."""

from collections.abc import Sequence

import torch
from torch import nn

from wsitool.models import base
from wsitool.models.base import Bag, BagClassifier, ModelOutput, ModelShape
from wsitool.models.settings import WidthSettings


class MaxPooling(BagClassifier):
    """hᵢ = ReLU(W xᵢ), logits = linear(z), where zⱼ = maxᵢ hᵢⱼ over the tiles of all scales.

    A tile's attention is proportional to the number of features j in which that tile has the
    maximum of its scale.
    """

    def __init__(self, shape: ModelShape, settings: WidthSettings) -> None:
        super().__init__(shape)
        self.embeds = nn.ModuleList(
            nn.Linear(shape.input_size, settings.width) for _ in range(shape.scale_count)
        )
        self.head = nn.Linear(settings.width, shape.output_count)

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        scales = [embed(bag.features).relu() for embed, bag in zip(self.embeds, bags, strict=True)]
        logits = self.head(torch.stack([tiles.amax(-2) for tiles in scales]).amax(0))
        if base.is_batched(bags):
            return ModelOutput(logits, [])
        counts = (((tiles == tiles.amax(-2)) & (tiles > 0)).sum(1) for tiles in scales)
        maps = [{"attention": base.normalize_weights(count)} for count in counts]
        return ModelOutput(logits, maps)
