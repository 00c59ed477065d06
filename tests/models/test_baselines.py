"""Each baseline is compared with a naive implementation of its equations."""

from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.models.test_megt import compute_naive_nystrom_matrix, compute_weights
from tests.networks import build_small_network, compute_slide_loss, make_bags, make_examples
from wsitool.models.base import Bag, ModelShape
from wsitool.models.baselines import gcn_mil, gtp, h2_mil, remix, transmil
from wsitool.models.geometry import find_adjacent_pairs, find_nearest_indices
from wsitool.models.megt.graph import propagate_by_knn

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def make_grid_centers(column_count, row_count, tile_size=100.0):
    return (
        torch.cartesian_prod(torch.arange(row_count), torch.arange(column_count)).flip(1) + 0.5
    ) * tile_size


def compute_adjacency(centers, tile_size=100):
    return (torch.cdist(centers, centers, torch.inf) == tile_size).float()


@pytest.mark.parametrize("arch", ["mean", "max", "dsmil", "ms-max", "ms-abmil", "dsmil-lc", "gtp"])
def test_logits_are_independent_of_tile_order(arch):
    network, bags, order = build_small_network(arch).eval(), make_bags(arch, 30), torch.randperm(30)
    shuffled_bags = [Bag(bag.features[order], bag.centers[order]) for bag in bags]
    assert_close(network(shuffled_bags).logits, network(bags).logits)


def test_pooling_operates_on_features():
    (mean_network, max_network), (high, low) = (
        map(build_small_network, ("mean", "ms-max")),
        make_bags("ms-max", 9),
    )
    assert_close(
        mean_network([high]).logits, mean_network.head(mean_network.embed(high.features).mean(0))
    )
    tiles = torch.cat(
        [max_network.embeds[0](high.features), max_network.embeds[1](low.features)]
    ).relu()
    assert_close(max_network([high, low]).logits, max_network.head(tiles.max(0).values))


def test_dsmil_lc_concatenates_parent_features():
    network = build_small_network("dsmil-lc")
    high, low = (
        Bag(torch.randn(8, 12), make_grid_centers(4, 2)),
        Bag(torch.randn(2, 12), make_grid_centers(2, 1, 200)),
    )
    x = torch.cat([high.features, low.features[[0, 0, 1, 1, 0, 0, 1, 1]]], dim=1)
    instances, q = network.instance(x), network.query(x)
    bag_vectors = [(q @ q[column.argmax()] / 128**0.5).softmax(0) @ x for column in instances.T]
    logits, output = network.head(torch.cat(bag_vectors)), network([high, low])
    assert_close(output.logits, logits)
    losses = [
        functional.binary_cross_entropy(values.sigmoid(), torch.tensor([0.0, 1]))
        for values in (logits, instances.amax(0))
    ]
    assert_close(compute_slide_loss(network, [high, low], 1), sum(losses) / 2)


@pytest.mark.parametrize("tile_count", [1, 3, 70])
def test_optimized_transmil_matches_naive_version(tile_count):
    network = build_small_network("transmil").double().eval()
    features, size = torch.randn(tile_count, 12).double(), int(tile_count**0.5 + 0.999)

    def apply_layer(layer, x):
        projections = layer.query, layer.key, layer.value
        q, k, v = (linear(layer.norm(x)).view(-1, 4, 8).transpose(0, 1) for linear in projections)
        is_exact = len(x) <= 8
        matrix = compute_weights(q, k) if is_exact else compute_naive_nystrom_matrix(q, k, 8)
        kernel = layer.value_kernel[:, None, :, None]
        residual = functional.conv2d(v, kernel, padding=(transmil.KERNEL_RADIUS, 0), groups=4)
        return x + layer.project(torch.cat(list(matrix @ v + residual), dim=1))

    tiles = network.embed(features)
    x = torch.cat([network.class_token, tiles, tiles[: size**2 - tile_count]])
    x = apply_layer(network.first_layer, x)
    grid = x[1:].T.reshape(-1, size, size)
    grid = grid + sum(convolve(grid) for convolve in network.ppeg)
    x = apply_layer(network.second_layer, torch.cat([x[:1], grid.flatten(1).T]))
    actual, expected = network([Bag(features, None)]).logits, network.head(x[0])
    assert_close(actual, expected)
    weights = list(network.parameters())
    assert_close(*(torch.autograd.grad(y.square().sum(), weights) for y in (actual, expected)))


def test_remix_modes_match_their_definitions():
    bag, donor = (remix.reduce_bag(example, 3) for example in make_examples("remix", [0, 2]))
    nearest_centers = donor.centers[torch.cdist(bag.centers, donor.centers).argmin(1)]

    def mix_bag(mode, seed=0):
        settings = remix.RemixSettings(mix=mode, mix_rate=1)
        return remix.mix_prototypes(bag.centers, donor, settings, np.random.default_rng(seed))

    assert_close(mix_bag("replace"), nearest_centers)
    assert_close(mix_bag("append"), torch.cat([bag.centers, nearest_centers]))
    strength = np.random.default_rng(0).random()
    assert_close(
        mix_bag("interpolate")[3:], (1 - strength) * bag.centers + strength * nearest_centers
    )
    samples = torch.stack(
        [
            (mix_bag("covariance", i)[3] - bag.centers[0]) / np.random.default_rng(i).random()
            for i in range(600)
        ]
    )
    cluster = donor.example.load_bags()[0].features[
        (donor.centers[donor.clusters] == nearest_centers[0]).all(1)
    ]
    assert (samples.T.cov() - cluster.T.cov()).norm() < 0.25 * cluster.T.cov().norm()


def test_adaptive_convolution_sums_chebyshev_polynomials():
    layer, x = gcn_mil.AdaptiveConvolution(4, 3), torch.randn(6, 4)
    adjacency_matrix = compute_adjacency(make_grid_centers(3, 2)) + torch.eye(6)
    affinity = (-(torch.cdist(layer.metric(x), layer.metric(x)) ** 2) / 4).exp()
    laplacian, residual_laplacian = (
        -(matrix.sum(1) ** -0.5).diag() @ matrix @ (matrix.sum(1) ** -0.5).diag()
        for matrix in (adjacency_matrix, affinity)
    )
    operator = laplacian + 0.01 * residual_laplacian
    polynomials = torch.eye(6), operator, 2 * operator @ operator - torch.eye(6)
    terms = zip(polynomials, layer.mix.weight.chunk(3, 1), strict=True)
    assert_close(layer(x, laplacian), sum(t @ x @ w.T for t, w in terms) + layer.mix.bias)


def test_adjacent_pairs_are_the_eight_neighbors():
    centers = make_grid_centers(5, 4)[:-3]
    actual = torch.zeros(17, 17).index_put(tuple(find_adjacent_pairs(centers, CPU)), torch.ones(()))
    assert_close(actual, compute_adjacency(centers))


def test_parent_is_the_nearest_coarse_tile():
    assert find_nearest_indices(
        make_grid_centers(4, 1), make_grid_centers(2, 1, 200), CPU
    ).tolist() == [0, 0, 1, 1]


def test_gtp_loss_sums_min_cut_and_orthogonality():
    centers, assignment = make_grid_centers(4, 3), torch.randn(12, 5).softmax(1)
    a, gram = compute_adjacency(centers), assignment.T @ assignment
    cut = (assignment.T @ a @ assignment).trace() / (
        assignment.T @ a.sum(1).diag() @ assignment
    ).trace()
    expected = (gram / gram.norm() - torch.eye(5) / 5**0.5).norm() - cut
    assert_close(gtp.compute_min_cut_loss(assignment, find_adjacent_pairs(centers, CPU)), expected)


def test_h2_attention_multiplies_node_and_scale_weights():
    graph, layer = (
        h2_mil.build_graph(make_grid_centers(4, 2), make_grid_centers(2, 1, 200)),
        h2_mil.ResolutionAttention(5, 6),
    )
    x = torch.randn(11, 5)
    h, (node_target, node_source, scale_target, scale_source) = layer.project(x), layer.score.weight
    # The first coarse tile's neighbors: the thumbnail, the other coarse tile, and its children.
    scales = [h[[0]], h[[2]], h[[3, 4, 7, 8]]]
    scale_vectors = [
        functional.leaky_relu(h[1] @ node_target + neighbors @ node_source, 0.2).softmax(0)
        @ neighbors
        for neighbors in scales
    ]
    scale_scores = torch.stack(
        [h[1] @ scale_target + neighbors.mean(0) @ scale_source for neighbors in scales]
    )
    assert_close(
        layer(x, graph)[1],
        functional.leaky_relu(scale_scores, 0.2).softmax(0) @ torch.stack(scale_vectors),
    )


def test_h2_pools_children_only_within_their_parents_cluster():
    graph = h2_mil.build_graph(make_grid_centers(40, 20), make_grid_centers(10, 5, 400))
    pooled_graph, clusters = h2_mil.pool_graph(graph, torch.rand(851), is_last=False)
    assert torch.equal(pooled_graph.node_types[clusters], graph.node_types)
    assert torch.equal(pooled_graph.parents[clusters], clusters[graph.parents])
    assert pooled_graph.node_types.bincount().tolist() == pytest.approx([1, 5, 82], abs=3)
    last_graph, _ = h2_mil.pool_graph(
        pooled_graph, torch.rand(len(pooled_graph.node_types)), is_last=True
    )
    assert (last_graph.node_types.bincount() <= torch.tensor([1, 4, 8])).all()


def test_knn_graph_is_symmetrically_normalized():
    points = torch.tensor([[0.0], [1], [3], [7]])
    adjacency_matrix = torch.eye(4) + torch.diag(torch.ones(3), 1) + torch.diag(torch.ones(3), -1)
    inverse_sqrt_degrees = (adjacency_matrix.sum(1) ** -0.5).diag()
    assert_close(
        propagate_by_knn(points, 1, torch.eye(4)[None])[0],
        inverse_sqrt_degrees @ adjacency_matrix @ inverse_sqrt_degrees,
    )


@pytest.mark.parametrize(
    ("fusion", "is_class_token_updated", "are_patches_updated"),
    [
        ("concatenation", False, False),
        ("class-token", True, False),
        ("cross-attention", True, False),
        ("all-attention", True, True),
    ],
)
def test_fusion_updates_only_expected_tokens(fusion, is_class_token_updated, are_patches_updated):
    network, high = (
        build_small_network("megt", fusion=fusion, adjacency="knn").eval(),
        torch.randn(5, 32),
    )
    first, second = (network.fusion[0](high, torch.randn(4, 32))[0] for _ in range(2))
    assert (first != second).any(1).tolist() == [is_class_token_updated, *[are_patches_updated] * 4]
    assert ("raw_attention" in network(make_bags("megt", 40)).maps[0]) == (
        fusion == "cross-attention"
    )


def test_merge_ties_merges_only_rounding_differences():
    fitness = torch.tensor([0.5 + 1e-9, -0.25, 0.5, 0.5 + 1e-6], dtype=torch.float64)
    assert torch.equal(h2_mil.merge_ties(fitness), torch.tensor([0.5, -0.25, 0.5, 0.5 + 1e-6]))


@pytest.mark.parametrize("seed", range(5))
def test_h2_logits_are_independent_of_summation_order(seed):
    """Permuting the features and their weights changes only the rounding, as another CPU does."""
    torch.manual_seed(seed)
    network = h2_mil.H2Mil(ModelShape(64, 3, 2), h2_mil.H2Settings(width=16))
    base_features = torch.randn(64)  # similar tiles, whose fitness is nearly tied
    centers = make_grid_centers(20, 10), make_grid_centers(10, 5, 200)
    bags = [Bag(base_features + 1e-4 * torch.randn(len(points), 64), points) for points in centers]
    with torch.no_grad():
        pool_spy = Mock(side_effect=h2_mil.pool_graph)
        with patch.object(h2_mil, "pool_graph", pool_spy):
            expected = network.eval()(bags).logits
            order = torch.randperm(64)
            weight = network.convolutions[0].project.weight
            weight.copy_(weight[:, order])
            actual = network([Bag(bag.features[:, order], bag.centers) for bag in bags]).logits
    fitness, _, permuted_fitness, _ = (call.args[1] for call in pool_spy.call_args_list)
    assert torch.equal(fitness.argsort(stable=True), permuted_fitness.argsort(stable=True))
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=0)
