"""Mean pooling."""

from collections.abc import Sequence

from torch import nn

from wsitool.models import base
from wsitool.models.base import Bag, BagClassifier, ModelOutput, ModelShape
from wsitool.models.settings import WidthSettings


class MeanPooling(BagClassifier):
    """hᵢ = ReLU(W xᵢ), logits = linear(Σ hᵢ / n)."""

    def __init__(self, shape: ModelShape, settings: WidthSettings) -> None:
        super().__init__(shape)
        self.embed = nn.Sequential(nn.Linear(shape.input_size, settings.width), nn.ReLU())
        self.head = nn.Linear(settings.width, shape.output_count)

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        (bag,) = bags
        tile_logits = self.head(self.embed(bag.features))
        logits = tile_logits.mean(-2)
        if base.is_batched(bags):
            return ModelOutput(logits, [])
        return ModelOutput(logits, [{"attention": base.compute_evidence_map(tile_logits, logits)}])
