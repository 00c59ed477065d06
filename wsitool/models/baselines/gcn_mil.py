"""GCN-MIL: the DeepGraphSurv network (Li et al. 2018), with a classification head."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap

import torch
from torch import Tensor, nn

from wsitool.models import base
from wsitool.models.base import Bag, BagClassifier, Examples, ModelOutput, ModelShape
from wsitool.models.settings import ArchitectureSettings

EDGE_FRACTION = 0.3  # the fraction of node pairs, closest first, that are joined by an edge
CHEBYSHEV_ORDER = 3


@dataclass(frozen=True)
class GcnSettings(ArchitectureSettings):
    nodes: int = 500
    components: int = 128
    width: int = 256
    dropout: float = 0.2


def compute_squared_distances(points: Tensor) -> Tensor:
    squared_norms = points.square().sum(-1, keepdim=True)
    return (squared_norms + squared_norms.mT - 2 * points @ points.mT).clamp_min(0)


def normalize_affinity(affinity: Tensor) -> Tensor:
    """Return D^-½ A D^-½, where A is `affinity` and the diagonal matrix D holds its row sums.

    `affinity` must include self-loops, so that no row sum is zero.
    """
    inverse_sqrt_degrees = affinity.sum(-1, keepdim=True).rsqrt()
    return inverse_sqrt_degrees * affinity * inverse_sqrt_degrees.mT


class AdaptiveConvolution(nn.Module):
    """A Chebyshev graph convolution, Σⱼ Tⱼ(L + L_res) X Wⱼ, of the node features X.

    Tⱼ is the Chebyshev polynomial of degree j, and L is the graph's Laplacian. L_res is the
    Laplacian of a second graph, whose edge weights come from a learned distance between nodes.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.metric = nn.Linear(in_features, in_features, bias=False)
        self.residual_scale = nn.Parameter(torch.tensor(0.01))
        self.mix = nn.Linear(CHEBYSHEV_ORDER * in_features, out_features)

    def forward(self, nodes: Tensor, laplacian: Tensor) -> Tensor:
        distances = compute_squared_distances(self.metric(nodes).float()) / nodes.shape[-1]
        # Rescaling the Laplacian I - D^-½ A D^-½ to [-1, 1] subtracts I, so `operator` omits I.
        operator = laplacian - self.residual_scale * normalize_affinity((-distances).exp())
        terms = [nodes, operator @ nodes]
        terms.append(2 * operator @ terms[1] - nodes)
        output: Tensor = self.mix(torch.cat(terms, dim=-1))
        return output


class GcnMil(BagClassifier):
    """A graph network whose nodes are a sample of at most `settings.nodes` tiles.

    In the attention map, every tile gets the weight of the node that is nearest in feature space.
    """

    axes: Tensor  # [input_size, components]: the principal axes

    def __init__(self, shape: ModelShape, settings: GcnSettings) -> None:
        super().__init__(shape)
        component_count, width = min(settings.components, shape.input_size), settings.width
        self.register_buffer("axes", torch.eye(shape.input_size, component_count))
        self.max_node_count, self.dropout = settings.nodes, nn.Dropout(settings.dropout)
        widths = component_count, width, width, max(1, width // 2)
        self.layers = nn.ModuleList(starmap(AdaptiveConvolution, pairwise(widths)))
        self.gate = nn.ModuleList(starmap(AdaptiveConvolution, pairwise((component_count, 32, 1))))
        hidden_layer = nn.Linear(widths[-1], 64)
        self.head = nn.Sequential(hidden_layer, nn.Tanh(), nn.Linear(64, shape.output_count))

    def fit_preprocessing(self, train: Examples) -> Examples:
        """Fit the principal axes of the training tiles, with equal weight per slide."""
        mean, std = self.feature_mean[0], self.feature_std[0]
        second_moment = mean.new_zeros(len(mean), len(mean))
        center = torch.zeros_like(mean)
        for example in train:
            tiles = (example.load_bags()[0].features.to(mean.device) - mean) / std
            second_moment += tiles.T @ tiles / (len(tiles) * len(train))
            center += tiles.mean(0) / len(train)
        axes = torch.linalg.eigh(second_moment - center.outer(center))[1]
        self.axes.copy_(axes.flip(1)[:, : self.axes.shape[1]])
        return train

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        ((features, _),) = bags
        tiles, device = (features @ self.axes).float(), features.device
        tile_count = tiles.shape[-2]
        count = min(self.max_node_count, tile_count)
        if self.training:
            indices = torch.randperm(tile_count, device=device)[:count]
        else:
            indices = torch.arange(count, device=device) * tile_count // count
        nodes = tiles.index_select(-2, indices)
        distances = compute_squared_distances(nodes) * (1 - torch.eye(count, device=device))
        sorted_distances = distances.flatten(-2).sort().values
        threshold = sorted_distances[..., int(EDGE_FRACTION * count**2), None, None]
        laplacian = -normalize_affinity((distances <= threshold).float())
        gates = self.gate[1](self.gate[0](nodes, laplacian).relu(), laplacian)
        weights = gates.squeeze(-1).float().softmax(-1)
        hidden = nodes
        for layer in self.layers:
            hidden = self.dropout(layer(hidden, laplacian).relu())
        logits = self.head(base.pool_tiles(weights, hidden))
        if base.is_batched(bags):
            return ModelOutput(logits, [])
        tile_weights = weights[torch.cdist(tiles, nodes).argmin(1)]
        return ModelOutput(logits, [{"attention": base.normalize_weights(tile_weights)}])
