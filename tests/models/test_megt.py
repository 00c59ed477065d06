"""MEGT against naive implementations of the paper's equations, in the paper's notation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.networks import compute_slide_loss
from wsitool.models.base import Bag, ModelShape
from wsitool.models.megt import nystrom
from wsitool.models.megt.egt import Egt
from wsitool.models.megt.fusion import CrossAttention, FusionModule
from wsitool.models.megt.graph import GraphTransformerLayer, propagate_by_attention
from wsitool.models.megt.megt import Megt, compute_divergence
from wsitool.models.megt.pruning import select_top_tokens
from wsitool.models.megt.settings import EgtSettings, MegtSettings

SMALL_SETTINGS = {"width": 32, "heads": 4, "graph_width": 24, "dropout": 0.0}


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def compute_weights(queries, keys):
    return (queries @ keys.mT / queries.shape[-1] ** 0.5).softmax(-1)


def compute_naive_means(tokens, count):
    return torch.stack([part.mean(1) for part in tokens.tensor_split(count, dim=1)], dim=1)


def compute_naive_inverse(a, iterations):
    identity = torch.eye(a.shape[-1], dtype=a.dtype)
    norms = torch.linalg.matrix_norm(a, 1) * torch.linalg.matrix_norm(a, float("inf"))
    z = a.mT / norms[:, None, None]
    for _ in range(iterations):
        z = z @ (13 * identity - a @ z @ (15 * identity - a @ z @ (7 * identity - a @ z))) / 4
    return z


def compute_naive_nystrom_matrix(q, k, landmarks):
    q_landmarks, k_landmarks = compute_naive_means(q, landmarks), compute_naive_means(k, landmarks)
    return (
        compute_weights(q, k_landmarks)
        @ compute_naive_inverse(compute_weights(q_landmarks, k_landmarks), 6)
        @ compute_weights(q_landmarks, k)
    )


def make_bags(*tile_counts):
    return [Bag(torch.randn(count, 16), torch.zeros(count, 2)) for count in tile_counts]


@given(token_count=st.integers(1, 60), data=st.data())
def test_landmarks_are_means_of_near_equal_segments(token_count, data):
    count, values = data.draw(st.integers(1, token_count)), randn(2, token_count, 3)
    assert_close(nystrom.compute_segment_means(values, count), compute_naive_means(values, count))


def test_pseudo_inverse_iteration_matches_nystromformer():
    kernel = compute_weights(randn(3, 12, 8), randn(3, 12, 8))
    values = randn(3, 12, 5)
    assert_close(
        nystrom.apply_pseudo_inverse(kernel, values, 6), compute_naive_inverse(kernel, 6) @ values
    )
    assert_close(
        nystrom.apply_pseudo_inverse(kernel.mT, values, 6),
        compute_naive_inverse(kernel, 6).mT @ values,
    )


def test_pseudo_inverse_iteration_converges():
    kernel, values = compute_weights(randn(3, 12, 8), randn(3, 12, 8)), randn(3, 12, 5)
    exact = torch.linalg.pinv(kernel) @ values
    assert_close(nystrom.apply_pseudo_inverse(kernel, values, 40), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("sharpness", [0.05, 1, 4])
def test_pseudo_inverse_iteration_is_accurate_in_fp32(sharpness):
    kernel, values = (
        compute_weights(sharpness * randn(2, 256, 64), randn(2, 256, 64)),
        randn(2, 256, 64),
    )
    for iterations, tolerance in ((6, 1e-3), (10, 0.05)):
        expected = compute_naive_inverse(kernel, iterations) @ values
        actual = nystrom.apply_pseudo_inverse(kernel.float(), values.float(), iterations)
        assert (actual - expected).norm() < tolerance * expected.norm()


def test_nystrom_is_exact_with_one_landmark_per_token(monkeypatch):
    monkeypatch.setattr(
        nystrom, "apply_pseudo_inverse", lambda a, values, _: torch.linalg.pinv(a) @ values
    )
    q, k, v = randn(3, 2, 20, 8)
    assert_close(
        nystrom.compute_nystrom_attention(q, k, v, 20, 0),
        compute_weights(q, k) @ v,
        atol=1e-8,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("tokens", "class_row"), [(16, "nystrom"), (17, "nystrom"), (50, "nystrom"), (50, "exact")]
)
def test_self_attention_follows_equations_1_and_3(tokens, class_row):
    settings = EgtSettings(**SMALL_SETTINGS, landmarks=8, exact_ratio=2, class_row=class_row)
    layer, x = nystrom.SelfAttention(settings).double(), randn(tokens, 32)
    q, k, v = (x @ layer.to_qkv.weight.T).view(tokens, 3, 4, 8).permute(1, 2, 0, 3)
    matrix = compute_weights(q, k) if tokens <= 16 else compute_naive_nystrom_matrix(q, k, 8)
    if class_row == "exact":
        matrix[:, 0] = compute_weights(q, k)[:, 0]
    output, scores = layer(x, True)
    assert_close(output, layer.project(torch.cat(list(matrix @ v), dim=1)))
    assert_close(scores, matrix[:, 0, 1:].mean(0))


@pytest.mark.parametrize("gain", [1, 0.1])
def test_encoder_layer_follows_equation_2(gain):
    settings = EgtSettings(**SMALL_SETTINGS, residual_gain=gain)
    layer, x = nystrom.EncoderLayer(settings, mlp=True).double(), randn(9, 32)
    attention_output = gain * layer.attention(layer.norm(x), False)[0] + x
    assert_close(layer(x)[0], gain * layer.mlp(attention_output) + attention_output)


@given(scores=st.lists(st.integers(-3, 5), min_size=1, max_size=30), k=st.integers(1, 30))
def test_pruning_follows_equation_4(scores, k):
    n, patches = len(scores), randn(len(scores), 5)
    ranking = sorted(range(n), key=lambda i: (-scores[i], i))
    kept, fused = sorted(ranking[:k]), ranking[k:]
    pruning = select_top_tokens(torch.tensor(scores).double(), k)
    tokens = pruning.reduce_tokens(torch.cat([randn(1, 5), patches]))[1:]
    assert len(tokens) == (k + 1 if n > k else n)
    assert_close(tokens[: len(kept)], patches[kept])

    weights = torch.rand(len(tokens)).softmax(0)
    tile_weights = pruning.expand_weights(weights)
    assert pruning.compute_maps(weights)["kept"].nonzero().flatten().tolist() == kept
    assert_close(tile_weights[kept], weights[: len(kept)])
    assert tile_weights.sum().item() == pytest.approx(1)
    if fused:
        assert_close(tokens[-1], sum(max(scores[i], 0) * patches[i] for i in fused))
        clamped_scores = np.maximum([scores[i] for i in fused], 0)
        fractions = (
            clamped_scores / clamped_scores.sum()
            if clamped_scores.any()
            else np.full(len(fused), 1 / len(fused))
        )
        np.testing.assert_allclose(tile_weights[fused], weights[-1].item() * fractions, 1e-5)


def test_pruned_tiles_pass_gradients_to_their_scores():
    scores = torch.tensor([0.5, 0.1, 0.3, 0.2], requires_grad=True)
    select_top_tokens(scores, 2).reduce_tokens(torch.ones(5, 3)).sum().backward()
    assert scores.grad.tolist() == [0, 3, 0, 3]


@pytest.mark.parametrize("mlp", [False, True])
def test_forward_and_prune_matches_pruning_after_forward(mlp):
    layer, x = (
        nystrom.EncoderLayer(EgtSettings(**SMALL_SETTINGS, landmarks=4), mlp).double(),
        randn(40, 32),
    )
    tokens, scores = layer(x, return_scores=True)
    assert_close(
        layer.forward_and_prune(x, 7)[0], select_top_tokens(scores, 7).reduce_tokens(tokens)
    )


@pytest.mark.parametrize("class_row", ["exact", "nystrom"])
@pytest.mark.parametrize("tokens", [2, 40])
def test_forward_class_token_matches_first_row_of_forward(tokens, class_row):
    settings = EgtSettings(**SMALL_SETTINGS, landmarks=4, class_row=class_row)
    layer, x = nystrom.EncoderLayer(settings, mlp=True).double(), randn(tokens, 32)
    expected, scores = layer(x, return_scores=True)
    assert_close(layer.forward_class_token(x), (expected[0], scores))


def test_graph_operator_is_row_stochastic():
    operator = propagate_by_attention(randn(1, 7, 7), randn(1, 7, 7), torch.eye(7).double()[None])
    assert operator.min() >= 0
    assert_close(operator.sum(-1), torch.ones(1, 7).double())


def test_graph_layer_follows_equations_5_to_10():
    layer, x = GraphTransformerLayer(EgtSettings(**SMALL_SETTINGS)).double(), randn(11, 32)
    q, k, v1, v2 = (layer.norm(x) @ layer.to_qkvv.weight.T).view(11, 4, 4, 6).permute(1, 2, 0, 3)
    attention_outputs, graph_outputs = [], []
    for head in range(4):
        weights = compute_weights(q[head], k[head])
        attention_outputs.append(weights @ v1[head])
        adjacency = weights + torch.eye(11)
        degree_scale = torch.diag(adjacency.sum(1) ** -0.5)
        graph_outputs.append(
            (degree_scale @ adjacency @ degree_scale @ v2[head] @ layer.graph_weight[head]).relu()
        )
    branches = [
        layer.project_attention(torch.cat(attention_outputs, 1)),
        layer.project_graph(torch.cat(graph_outputs, 1)),
    ]
    assert_close(layer(x), x + 0.1 * layer.project_both(torch.cat(branches, 1)))


def test_graph_layer_is_permutation_equivariant():
    layer, x = GraphTransformerLayer(EgtSettings(**SMALL_SETTINGS)).double(), randn(11, 32)
    order = torch.randperm(11)
    assert_close(layer(x[order]), layer(x)[order])


@pytest.mark.parametrize("gain", [1, 0.1])
def test_cross_attention_follows_equations_11_and_12(gain):
    layer, tokens, other_tokens = CrossAttention(32, gain).double(), randn(5, 32), randn(9, 32)
    context = layer.norm(torch.cat([tokens[:1], other_tokens[1:]]))
    weights = compute_weights(layer.query(context[:1]), layer.key(context))
    outputs, other_weights = layer(tokens, other_tokens)
    assert_close(outputs[:1], tokens[:1] + gain * weights @ layer.value(context))
    assert torch.equal(outputs[1:], tokens[1:])
    assert_close(other_weights, weights[0, 1:])


def test_default_map_is_independent_of_cross_attention():
    model, bags = (
        Megt(ModelShape(16, 2, 2), MegtSettings(**SMALL_SETTINGS, k=8)).eval(),
        make_bags(40, 12),
    )
    original_maps = model(bags).maps[0]
    model.fusion[-1].exchange.low_queries_high.query.weight.data *= -20
    modified_maps = model(bags).maps[0]
    assert not torch.allclose(
        modified_maps["raw_attention"], original_maps["raw_attention"], atol=0.01
    )
    assert torch.equal(modified_maps["attention"], original_maps["attention"])


@pytest.mark.parametrize("k", [4, 9])
def test_alignment_loss_is_divergence_between_tile_maps(k):
    pruning = select_top_tokens(torch.rand(9).softmax(0), k)
    self_attention, cross_attention = torch.rand(2, min(k + 1, 9))
    target = pruning.compute_maps(self_attention)["attention"]
    expected = (target * (target / pruning.expand_weights(cross_attention)).log()).sum()
    assert_close(compute_divergence(pruning, self_attention, cross_attention), expected)


def test_alignment_loss_reverses_cross_attention_that_opposes_default_map():
    settings = MegtSettings(**SMALL_SETTINGS, fusion_modules=1, high_layers=1)
    model, bags = Megt(ModelShape(16, 2, 2), settings), make_bags(12, 4)
    optimizer = torch.optim.Adam(model.fusion[0].exchange.parameters(), 0.01)
    for sign, step_count in ((-1, 5), (1, 40)):
        for _ in range(step_count):
            (sign * model(bags).penalty).backward()
            optimizer.step()
            optimizer.zero_grad()
        maps = model(bags).maps[0]
        distance = (maps["raw_attention"] - maps["attention"]).abs().sum()
        assert distance > 1 if sign < 0 else distance < 0.2


def test_both_scales_receive_gradients():
    bags = make_bags(40, 12)
    for bag in bags:
        bag.features.requires_grad_()
    Megt(ModelShape(16, 3, 2), MegtSettings(**SMALL_SETTINGS, k=8))(bags).logits[0].backward()
    assert all(bag.features.grad.abs().sum(1).min() > 0 for bag in bags)


@pytest.mark.parametrize("exact_ratio", [1, 4])
@pytest.mark.parametrize("tile_count", [1, 15, 16, 17, 32, 33, 63, 64])
def test_boundary_bag_sizes_give_finite_loss_and_gradients(tile_count, exact_ratio):
    """The sizes straddle `landmarks`, `k` and `exact_ratio * landmarks`."""
    settings = MegtSettings(**SMALL_SETTINGS, landmarks=16, k=32, exact_ratio=exact_ratio)
    model = Megt(ModelShape(16, 2, 2), settings)
    loss = compute_slide_loss(model, make_bags(tile_count, 3), 0)
    loss.backward()
    assert loss.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.eval()(make_bags(tile_count, 3)).maps[0]["kept"].sum() == min(tile_count, 32)


def test_tile_order_matters_only_with_nystrom_attention():
    model = Megt(ModelShape(16, 2, 2), MegtSettings(**SMALL_SETTINGS, landmarks=8)).eval()

    def measure_shuffle_effect(tile_count):
        high, low = make_bags(tile_count, 4)
        shuffled = Bag(high.features[torch.randperm(tile_count)], high.centers)
        return (model([high, low]).logits - model([shuffled, low]).logits).abs().max()

    assert measure_shuffle_effect(30) < 1e-6 < measure_shuffle_effect(200)


def test_parameter_counts_match_tables_2_and_3():
    def count_millions(module_class, *arguments):
        with torch.device("meta"):
            parameters = module_class(*arguments).parameters()
        return round(sum(parameter.numel() for parameter in parameters) / 1e6, 2)

    assert count_millions(Egt, ModelShape(768, 2, 1), EgtSettings(graph_layer=False)) == 2.50
    assert count_millions(Egt, ModelShape(768, 2, 1), EgtSettings()) == 4.22
    assert count_millions(FusionModule, MegtSettings()) == 11.03
    assert count_millions(Megt, ModelShape(768, 2, 2), MegtSettings()) == pytest.approx(31, abs=0.1)
