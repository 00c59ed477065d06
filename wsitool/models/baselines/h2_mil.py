"""H²-MIL (Hou et al. 2022): attention over a graph of thumbnail, coarse and fine tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsitool.models.base import Bag, BagClassifier, ModelOutput, ModelShape, compute_evidence_map
from wsitool.models.geometry import find_adjacent_pairs, find_nearest_indices
from wsitool.models.settings import ArchitectureSettings
from wsitool.models.stored_names import keep_stored_names

CPU = torch.device("cpu")
THUMBNAIL, LOW, HIGH = NODE_TYPES = range(3)
PARENT_SEPARATION = 100.0  # exceeds any node distance, so that no cluster spans two parent clusters
TIE_TOLERANCE = torch.finfo(torch.float32).eps  # fitness values (-1 to 1) this close count as equal


@dataclass(frozen=True)
class H2Settings(ArchitectureSettings):
    width: int = 256
    dropout: float = 0.3


class HierarchyGraph(NamedTuple):
    """A graph on the CPU. The node order is: thumbnail, low-resolution, high-resolution."""

    node_types: Tensor  # [n]: THUMBNAIL, LOW or HIGH
    parents: Tensor  # [n]: the index of each node's parent
    coordinates: Tensor  # [n, 2], from -1 to 1
    edges: Tensor  # [2, e]: the target (row 0) and source (row 1) node index of each edge


def build_graph(high_centers: Tensor, low_centers: Tensor) -> HierarchyGraph:
    """Link each tile to its parent and its eight neighbors. The centers are [n, 2] arrays."""
    low_count, high_offset = len(low_centers), 1 + len(low_centers)
    node_types = torch.repeat_interleave(torch.tensor([1, low_count, len(high_centers)]))
    high_parents = 1 + find_nearest_indices(high_centers, low_centers, CPU)
    parents = functional.pad(high_parents, (high_offset, 0))  # the others' parent is the thumbnail
    parent_edges = torch.stack([torch.arange(len(parents)), parents])[:, 1:]
    low_edges = 1 + find_adjacent_pairs(low_centers, CPU)
    high_edges = high_offset + find_adjacent_pairs(high_centers, CPU)
    edges = torch.cat([parent_edges, parent_edges.flip(0), low_edges, high_edges], dim=1)
    centers = torch.cat([low_centers.mean(0, keepdim=True), low_centers, high_centers]).float()
    centers = centers - (centers.amin(0) + centers.amax(0)) / 2
    return HierarchyGraph(node_types, parents, centers / centers.abs().max().clamp_min(1), edges)


def sum_by_group(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    return values.new_zeros(group_count, *values.shape[1:]).index_add(0, groups, values)


class ResolutionAttention(nn.Module):
    """A graph convolution that weights each neighbor of a node by a product of two attentions.

    Node attention compares the neighbors within one scale. Scale attention compares the scales.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.project = nn.Linear(in_features, out_features, bias=False)
        # The four outputs are a node's target and source scores for node, then for scale attention.
        self.score = nn.Linear(out_features, 4, bias=False)

    def forward(self, nodes: Tensor, graph: HierarchyGraph) -> Tensor:
        hidden, group_count = self.project(nodes).to(nodes.dtype), len(NODE_TYPES) * len(nodes)
        target, source = graph.edges.to(nodes.device)
        # Edges are grouped by their target node and the scale of their source.
        groups = len(NODE_TYPES) * target + graph.node_types.to(nodes.device)[source]
        sum_edges = partial(sum_by_group, groups=groups, group_count=group_count)
        node_target, node_source, scale_target, scale_source = self.score(hidden).to(nodes.dtype).T
        scores = functional.leaky_relu(node_target[target] + node_source[source], 0.2)
        maxima = scores.new_zeros(group_count)
        maxima = maxima.scatter_reduce(0, groups, scores.detach(), "amax", include_self=False)
        weights, sizes = (scores - maxima[groups]).exp(), sum_edges(torch.ones_like(scores))
        weights = weights / sum_edges(weights)[groups]
        means = (sum_edges(scale_source[source]) / sizes.clamp_min(1)).view(len(nodes), -1)
        scale_scores = functional.leaky_relu(scale_target[:, None] + means, 0.2)
        scale_weights = scale_scores.masked_fill(sizes.view_as(means) == 0, -torch.inf).softmax(1)
        weights = weights * scale_weights.flatten()[groups]
        return sum_by_group(weights[:, None] * hidden[source], target, len(nodes))


def merge_ties(fitness: Tensor) -> Tensor:
    """Return the nodes' ranking scores `fitness` [n] in fp32, with near-equal values made equal.

    Sorted values that are at most `TIE_TOLERANCE` apart are merged. Nodes with the same neighbors
    have equal fitness except for rounding errors, and those errors must not decide their order.
    """
    sorted_fitness, order = fitness.sort()
    is_run_start = functional.pad(sorted_fitness.diff() > TIE_TOLERANCE, (1, 0), value=True)
    merged_fitness = sorted_fitness[is_run_start][is_run_start.cumsum(0) - 1]
    return merged_fitness[order.argsort()].float()


def call_in_dtype(module: nn.Module, nodes: Tensor, *arguments: object) -> Tensor:
    """Call `module` with its parameters cast to the dtype of `nodes`."""
    parameters = {name: value.to(nodes.dtype) for name, value in module.named_parameters()}
    output: Tensor = torch.func.functional_call(module, parameters, (nodes, *arguments))
    return output


def pool_graph(
    graph: HierarchyGraph, fitness: Tensor, is_last: bool
) -> tuple[HierarchyGraph, Tensor]:
    """Return the graph of clusters and each node's cluster index [n].

    Two nodes can be in one cluster only if their parents are in one cluster.
    """
    clusters, cluster_count = torch.zeros_like(graph.node_types), 1
    for node_type, last_center_count in ((LOW, 4), (HIGH, 2)):
        indices = (graph.node_types == node_type).nonzero()[:, 0]
        indices = indices[fitness[indices].argsort(stable=True)]
        parents, order = clusters[graph.parents[indices]].sort(stable=True)
        indices = indices[order]
        # Cluster centers are every tenth node by fitness; if `is_last`, a fixed number per parent.
        ranks = torch.arange(len(parents)) - torch.searchsorted(parents, parents)
        step = -(-parents.bincount()[parents] // last_center_count) if is_last else 10
        columns = graph.coordinates[indices], fitness[indices], PARENT_SEPARATION * parents
        points = torch.column_stack(columns)
        center_indices = find_nearest_indices(points, points[ranks % step == 0], CPU, norm=1)
        labels = torch.unique(center_indices, return_inverse=True)[1]
        clusters[indices] = cluster_count + labels
        cluster_count += int(labels.max()) + 1

    def compute_cluster_maxima(values: Tensor) -> Tensor:
        return values.new_zeros(cluster_count).scatter_reduce(0, clusters, values, "amax")

    edge_keys = torch.unique(clusters[graph.edges[0]] * cluster_count + clusters[graph.edges[1]])
    edges = torch.stack([edge_keys // cluster_count, edge_keys % cluster_count])
    coordinates = (
        sum_by_group(graph.coordinates, clusters, cluster_count) / clusters.bincount()[:, None]
    )
    node_types, parents = map(compute_cluster_maxima, (graph.node_types, clusters[graph.parents]))
    return HierarchyGraph(
        node_types, parents, coordinates, edges[:, edges[0] != edges[1]]
    ), clusters


class H2Mil(BagClassifier):
    """Two graph convolutions with pooling. The thumbnail node is the mean of the coarse tiles."""

    fitness: Tensor  # [2, width]: the projection that ranks the nodes in each pooling
    supports_stacking = supports_sampling = False  # the graph joins a slide's adjacent tiles

    def __init__(self, shape: ModelShape, settings: H2Settings) -> None:
        super().__init__(shape)
        width = settings.width
        self.convolutions = nn.ModuleList(
            ResolutionAttention(input_size, width) for input_size in (shape.input_size, width)
        )
        self.activations = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.LayerNorm(width), nn.Dropout(settings.dropout))
            for _ in range(2)
        )
        keep_stored_names(self, activations="afters")
        # Fitness only ranks and assigns nodes, so it receives no gradient.
        self.register_buffer("fitness", functional.normalize(torch.randn(2, width)))
        hidden_layer = nn.Linear(width, 128)
        self.head = nn.Sequential(hidden_layer, nn.ReLU(), nn.Linear(128, shape.output_count))

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        high, low = bags
        graph = build_graph(high.centers, low.centers)
        # Swapping two nodes' ranks can replace a cluster center and move a probability by 0.01. So
        # inference ranks in fp64, where summation-order errors are far below TIE_TOLERANCE.
        dtype = torch.float if self.training or high.features.is_mps else torch.double  # MPS: fp32
        nodes = torch.cat([low.features, high.features]).to(dtype)
        nodes = torch.cat([nodes[: len(low.features)].mean(0, keepdim=True), nodes])
        embeddings, readouts = [], []
        for index, convolution in enumerate(self.convolutions):
            hidden = call_in_dtype(convolution, nodes, graph)
            embeddings.append(call_in_dtype(self.activations[index], hidden))
            projection = embeddings[-1].detach() @ self.fitness[index].to(nodes.dtype)
            fitness = merge_ties(projection.to(nodes.dtype).tanh().cpu())
            graph, clusters = pool_graph(graph, fitness, is_last=index == 1)
            sizes = clusters.bincount()[:, None].to(nodes.device)
            nodes = sum_by_group(embeddings[-1], clusters.to(nodes.device), len(sizes)) / sizes
            readouts.append(nodes.mean(0))
        logits = self.head((readouts[0] + readouts[1]).float())
        if self.training:
            return ModelOutput(logits, [])
        node_logits = self.head(embeddings[0].float())
        _, coarse, fine = torch.split(node_logits, [1, len(low.features), len(high.features)])
        maps = [{"attention": compute_evidence_map(tiles, logits)} for tiles in (fine, coarse)]
        return ModelOutput(logits, maps)
