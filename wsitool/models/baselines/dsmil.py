"""Dual-stream MIL (Li et al. 2021). DSMIL-LC appends the parent tile's features to each tile."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from wsitool.models import base
from wsitool.models.base import Bag, BagClassifier, ModelOutput, ModelShape
from wsitool.models.geometry import find_nearest_indices
from wsitool.models.settings import ArchitectureSettings


@dataclass(frozen=True)
class DsmilSettings(ArchitectureSettings):
    query_width: int = 128


class Dsmil(BagClassifier):
    """Attention to tile i measures its similarity to m_c, the highest-scoring tile of class c.

    m_c = argmaxᵢ linear(xᵢ)_c, a_ic = softmaxᵢ(qᵢ · q_(m_c) / √e), logits = linear(Σᵢ a_ic xᵢ),
    where qᵢ is the query vector of tile i, and e is `query_width`.
    """

    def __init__(self, shape: ModelShape, settings: DsmilSettings) -> None:
        super().__init__(shape)
        # With several scales, the parent lookup by coordinates needs one slide's complete bags.
        self.supports_stacking = self.supports_sampling = shape.scale_count == 1
        input_size, width = shape.input_size * shape.scale_count, settings.query_width
        self.instance = nn.Linear(input_size, shape.output_count)
        self.query = nn.Sequential(
            nn.Linear(input_size, width), nn.ReLU(), nn.Linear(width, width), nn.Tanh()
        )
        self.head = nn.Linear(shape.output_count * input_size, shape.output_count)

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        fine, *coarse_bags = bags
        device = fine.features.device
        parents = [find_nearest_indices(fine.centers, bag.centers, device) for bag in coarse_bags]
        parent_features = (bag.features[i] for bag, i in zip(coarse_bags, parents, strict=True))
        tiles = torch.cat([fine.features, *parent_features], dim=-1)
        max_logits, critical_indices = self.instance(tiles).max(-2)
        queries = self.query(tiles)
        critical_queries = base.gather_rows(queries, critical_indices)
        attention = (queries @ critical_queries.mT / queries.shape[-1] ** 0.5).float().softmax(-2)
        logits = self.head((attention.mT @ tiles).flatten(-2))
        output = ModelOutput(logits, [], [(0.5, max_logits)], loss_weight=0.5, one_vs_rest=True)
        if base.is_batched(bags):
            return output
        scale_weights = [attention.detach()]  # [tiles, classes]; a parent gets its children's sum
        for bag, indices in zip(coarse_bags, parents, strict=True):
            zeros = attention.new_zeros(len(bag.features), len(logits))
            scale_weights.append(zeros.index_add(0, indices, scale_weights[0]))
        probabilities = logits.detach().float().softmax(0)
        for weights in scale_weights:
            combined_weights = base.normalize_weights(weights @ probabilities)
            output.maps.append({"attention": combined_weights, "class_attention": weights})
        return output
