"""GTP (Zheng et al. 2022): a graph convolution, min-cut pooling, and a small transformer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsitool.models import base
from wsitool.models.base import Bag, BagClassifier, ModelOutput, ModelShape
from wsitool.models.geometry import find_adjacent_pairs
from wsitool.models.megt.egt import build_linear_head
from wsitool.models.settings import ArchitectureSettings


@dataclass(frozen=True)
class GtpSettings(ArchitectureSettings):
    width: int = 64
    heads: int = 8
    pooled: int = 100
    layers: int = 3


def sum_neighbors(values: Tensor, edges: Tensor) -> Tensor:
    """Return A @ `values` [n, d], where the adjacency matrix A is given by `edges` [2, e]."""
    return torch.zeros_like(values).index_add(0, edges[0], values.index_select(0, edges[1]))


def compute_min_cut_loss(assignment: Tensor, edges: Tensor) -> Tensor:
    """Return -tr(SᵀAS) / tr(SᵀDS) + ‖SᵀS / ‖SᵀS‖ - I / √k‖, the loss of min-cut pooling.

    S is `assignment` [tiles, k clusters]. A and D are the adjacency and degree matrices of `edges`.
    """
    degrees = sum_neighbors(torch.ones_like(assignment[:, :1]), edges)
    intra_cluster_weight = (assignment * sum_neighbors(assignment, edges)).sum()
    gram, cluster_count = (assignment.T @ assignment).float(), assignment.shape[1]
    target = torch.eye(cluster_count, device=gram.device) / cluster_count**0.5
    orthogonality_loss: Tensor = torch.linalg.norm(gram / torch.linalg.norm(gram) - target)
    total_weight = (degrees * assignment.square()).sum().clamp_min(1e-12)
    return orthogonality_loss - intra_cluster_weight / total_weight


class Gtp(BagClassifier):
    supports_stacking = supports_sampling = False  # the graph joins a slide's adjacent tiles

    def __init__(self, shape: ModelShape, settings: GtpSettings) -> None:
        super().__init__(shape)
        width = settings.width
        self.convolve = nn.Linear(shape.input_size, width, bias=False)
        self.bias = nn.Parameter(torch.zeros(width))
        self.norm = nn.BatchNorm1d(width)
        self.assign = nn.Linear(width, settings.pooled)
        self.class_token = nn.Parameter(torch.zeros(1, width))
        sizes = width, settings.heads, 2 * width
        make_block = partial(nn.TransformerEncoderLayer, *sizes, 0.0, "gelu", norm_first=True)
        self.blocks = nn.Sequential(*(make_block() for _ in range(settings.layers)))
        self.head = build_linear_head(width, shape.output_count)

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        ((features, centers),) = bags
        edges = find_adjacent_pairs(centers, features.device)
        hidden = self.convolve(features).float()
        nodes = functional.normalize(hidden + sum_neighbors(hidden, edges) + self.bias)
        # Normalize by running statistics in training too: batch statistics remove the slide's mean.
        if self.training and len(nodes) > 1:
            self.norm(nodes.detach())
        mean, variance = (self.norm.get_buffer(f"running_{key}").clone() for key in ("mean", "var"))
        nodes = functional.batch_norm(nodes, mean, variance, self.norm.weight, self.norm.bias)
        assignment = self.assign(nodes).float().softmax(1)
        cluster_tokens = assignment.T @ nodes
        logits = self._compute_logits(cluster_tokens)
        if self.training:
            return ModelOutput(logits, [], penalty=compute_min_cut_loss(assignment, edges))
        # A tile's relevance is its term in gradient × input, evaluated at `cluster_tokens`.
        gradient = assignment @ self._compute_margin_gradient(cluster_tokens)
        relevance = (gradient * nodes).sum(1).float()
        scores = relevance / (relevance.std(correction=0) + 1e-12)
        attention = base.normalize_weights(scores.softmax(0))
        return ModelOutput(logits, [{"attention": attention}])

    def _compute_logits(self, cluster_tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(torch.cat([self.class_token, cluster_tokens]))[0])
        return logits

    def _compute_margin_gradient(self, cluster_tokens: Tensor) -> Tensor:
        """Return the gradient of the largest centered logit with respect to `cluster_tokens`."""
        with torch.inference_mode(False), torch.enable_grad():
            tokens = cluster_tokens.detach().clone().requires_grad_()
            logits = self._compute_logits(tokens)
            return torch.autograd.grad(base.center_logits(logits).max(), tokens)[0]
