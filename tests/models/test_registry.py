"""Conformance tests for every architecture that reads features."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.networks import (
    FEATURE_ARCHITECTURES,
    TWO_CLASSES,
    build_small_network,
    compute_slide_loss,
    make_bags,
)
from wsitool.models.base import Bag, Network
from wsitool.training.loop import compute_total_loss

for_every_architecture = pytest.mark.parametrize("arch", FEATURE_ARCHITECTURES)


class MaxTensorSizeMode(TorchDispatchMode):
    max_element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.max_element_count = max([self.max_element_count, *sizes])
        return result


@for_every_architecture
@pytest.mark.parametrize("tile_count", [1, 2, 90])
def test_attention_is_distribution_over_all_tiles(arch, tile_count):
    bags = make_bags(arch, tile_count)
    logits, maps, *_ = build_small_network(arch).eval()(bags)
    assert logits.shape == (2,)
    for bag, scale_maps in zip(bags, maps, strict=True):
        assert all(len(values) == len(bag.features) for values in scale_maps.values())
        assert scale_maps["attention"].min() > 0 or (
            arch.endswith("max") and scale_maps["attention"].min() == 0
        )
        assert scale_maps["attention"].sum().item() == pytest.approx(1)


@for_every_architecture
def test_single_output_network_has_maps_and_gradients_at_each_scale(arch):
    bags = [Bag(bag.features.clone().requires_grad_(), bag.centers) for bag in make_bags(arch, 40)]
    logits, maps, *_ = build_small_network(arch, output_count=1).eval()(bags)
    gradients = torch.autograd.grad(logits[0], [bag.features for bag in bags])
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)
    assert all(scale_maps["attention"].std() > 0 for scale_maps in maps)


@pytest.mark.parametrize(
    ("arch", "overrides"),
    [
        *((arch, {}) for arch in FEATURE_ARCHITECTURES),
        ("egt", {"class_row": "nystrom", "prune": False, "encoder_mlp": True}),
        ("megt", {"adjacency": "knn", "fusion": "all-attention"}),
        ("megt", {"fusion": "class-token"}),
    ],
)
def test_batched_forward_matches_per_slide_forward(arch, overrides):
    network = build_small_network(arch, **overrides).eval()
    slides = [
        make_bags(arch, tile_count, seed) for seed, tile_count in enumerate([50, 7, 50, 1, 7, 50])
    ]
    batched, per_slide = network.forward_batch(slides), Network.forward_batch(network, slides)
    torch.testing.assert_close(batched.logits, per_slide.logits)
    labels = torch.tensor([[0.0], [1], [1], [0], [0], [1]])
    losses = [compute_total_loss(output, labels, TWO_CLASSES) for output in (batched, per_slide)]
    gradients = [torch.autograd.grad(loss, list(network.parameters())) for loss in losses]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@for_every_architecture
def test_empty_bag_raises_value_error(arch):
    with pytest.raises(ValueError, match="empty bag"):
        build_small_network(arch)(make_bags(arch, 0))


@pytest.mark.parametrize(
    ("arch", "overrides"),
    [
        *((arch, {}) for arch in FEATURE_ARCHITECTURES),
        pytest.param("megt", {"prune": False, "class_row": "nystrom"}, marks=pytest.mark.slow),
    ],
)
def test_tensor_sizes_are_linear_in_bag_size(arch, overrides):
    def measure_largest_tensor(tile_count):
        network, bags = build_small_network(arch, **overrides), make_bags(arch, tile_count)
        with MaxTensorSizeMode() as mode:
            network(bags).logits.sum().backward()
        return mode.max_element_count

    assert measure_largest_tensor(2000) <= 2.01 * measure_largest_tensor(1000)


@for_every_architecture
def test_mixed_precision_stays_close_to_fp32(arch):
    network, bags = build_small_network(arch).eval(), make_bags(arch, 90)
    with torch.autocast("cpu", torch.bfloat16):
        output, loss = network(bags), compute_slide_loss(network, bags, 0)
    loss.backward()
    # In H²-MIL, rounding can assign a tile to a different cluster.
    tolerance = 0.1 if arch == "h2-mil" else 0.03
    torch.testing.assert_close(output.logits.float(), network(bags).logits, atol=tolerance, rtol=0)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_abmil_matches_equations_for_any_tile_order():
    network, (bag,) = build_small_network("abmil").eval(), make_bags("abmil", 20)
    hidden_layer, _, output_layer = network.score
    embeddings = network.embed[0](bag.features).relu()
    scores = torch.stack(
        [(output_layer.weight[0] @ hidden_layer(tile).tanh()).exp() for tile in embeddings]
    )
    expected = network.head(
        sum(weight * tile for weight, tile in zip(scores / scores.sum(), embeddings, strict=True))
    )
    shuffled = Bag(bag.features[torch.randperm(20)], bag.centers)
    torch.testing.assert_close(network([shuffled]).logits, expected)
