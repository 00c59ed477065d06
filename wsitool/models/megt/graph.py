"""The graph-transformer layer (Eq. 5 to 10)."""

import torch
from torch import Tensor, nn

from wsitool.models.megt.nystrom import compute_attention, merge_heads, split_heads
from wsitool.models.megt.settings import EgtSettings


def propagate_by_attention(queries: Tensor, keys: Tensor, nodes: Tensor) -> Tensor:
    """Return D^-½ Ã D^-½ `nodes` (Eq. 8), with the attention weights as the adjacency matrix.

    Each row of Ã = softmax(A) + I sums to 2, so the degree normalization is a division by 2.
    """
    return (compute_attention(queries, keys, nodes) + nodes) / 2


def propagate_by_knn(patches: Tensor, neighbor_count: int, nodes: Tensor) -> Tensor:
    """Apply Eq. 8 to `nodes`, on a graph that links each patch to its nearest feature neighbors.

    This is the paper's EGT-KNN variant.
    """
    points = patches.detach().float()
    distances = torch.cdist(points, points)
    neighbors = distances.topk(min(neighbor_count + 1, points.shape[-2]), largest=False).indices
    adjacency = torch.zeros_like(distances).scatter(-1, neighbors, 1)  # includes self-loops
    adjacency = torch.maximum(adjacency, adjacency.mT)
    degree_scale = adjacency.sum(-1, keepdim=True).rsqrt()
    operator = (degree_scale * adjacency * degree_scale.mT).to(nodes.dtype)
    return torch.einsum("...ij,...hje->...hie", operator, nodes)


class GraphTransformerLayer(nn.Module):
    """Applies attention and a graph convolution to patches [n, width], and combines the results.

    By default, the attention weights are also the adjacency matrix of the graph.
    """

    def __init__(self, settings: EgtSettings) -> None:
        super().__init__()
        width, graph_width, self.heads = settings.width, settings.graph_width, settings.heads
        head_width = graph_width // self.heads
        self.gain = settings.residual_gain
        self.neighbor_count = settings.neighbours if settings.adjacency == "knn" else None
        self.norm = nn.LayerNorm(width)
        self.to_qkvv = nn.Linear(width, 4 * graph_width, bias=False)
        self.graph_weight = nn.Parameter(torch.empty(self.heads, head_width, head_width))
        nn.init.uniform_(self.graph_weight, -(head_width**-0.5), head_width**-0.5)
        self.project_attention = nn.Linear(graph_width, width)
        self.project_graph = nn.Linear(graph_width, width)
        self.project_both = nn.Linear(2 * width, width)

    def forward(self, patches: Tensor) -> Tensor:
        queries, keys, values, nodes = (  # Eq. 5
            split_heads(part, self.heads) for part in self.to_qkvv(self.norm(patches)).chunk(4, -1)
        )
        attention_output = merge_heads(compute_attention(queries, keys, values))  # Eq. 6
        attention_output = self.project_attention(attention_output)  # Eq. 7
        if self.neighbor_count:
            nodes = propagate_by_knn(patches, self.neighbor_count, nodes)
        else:
            nodes = propagate_by_attention(queries, keys, nodes)
        nodes = torch.einsum("...hne,hef->...hnf", nodes, self.graph_weight).relu()  # Eq. 8
        graph_output = self.project_graph(merge_heads(nodes))  # Eq. 9
        both_outputs = torch.cat([attention_output, graph_output], -1)
        update: Tensor = self.project_both(both_outputs)  # Eq. 10
        return patches.add(update, alpha=self.gain)
