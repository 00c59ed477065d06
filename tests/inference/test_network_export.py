"""Compare a converted graph with its torch network, at every tile count that the graph accepts."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from tests.networks import FEATURE_COUNT, build_small_network
from wsitool.encoders.conversion import OpenVinoUnsupportedError
from wsitool.inference import network_export
from wsitool.inference.compiled_graph import read_weight_arrays
from wsitool.inference.guards import satisfies_guards
from wsitool.models.base import Bag, run_inference

pytestmark = pytest.mark.slow


def convert_small_network(name, tile_counts, **settings):
    network = build_small_network(name, **settings).eval().requires_grad_(False)
    return network, network_export.convert_network(network, tile_counts, thread_count=1)


def assert_matches_torch(network, graph, features):
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    logits, maps = graph.compute_outputs(features, weights)
    expected = run_inference(network, [Bag(torch.from_numpy(values), None) for values in features])
    np.testing.assert_allclose(logits, expected.logits, atol=1e-5)
    for columns, expected_columns in zip(maps, expected.maps, strict=True):
        assert list(columns) == list(expected_columns)
        for name, values in expected_columns.items():
            np.testing.assert_allclose(columns[name], values.numpy(), 1e-4, 1e-7, strict=True)


# With 8 landmarks and k = 16, pruning starts at 17 tiles, and Nyström attention at 32.
@pytest.mark.parametrize(
    ("name", "traced_counts", "valid_ranges"),
    [
        pytest.param("megt", [41, 9], [range(32, 60), range(2, 17)], marks=pytest.mark.benchmark),
        ("egt", [20], [range(18, 32)]),  # torch specializes on a single fused tile
        ("abmil", [1], [range(1, 2)]),
        ("dsmil", [5], [range(1, 60)]),
    ],
)
def test_graph_matches_torch_for_the_counts_that_take_the_traced_branches(
    name, traced_counts, valid_ranges
):
    settings = {"fusion_modules": 1, "high_layers": 1} if name == "megt" else {}
    network, graph = convert_small_network(name, traced_counts, **settings)
    all_counts = product(range(1, 60), repeat=len(traced_counts))
    valid_counts = [counts for counts in all_counts if satisfies_guards(counts, graph.spec.guards)]
    assert valid_counts == list(product(*valid_ranges))
    rng = np.random.default_rng(0)
    for index in range(len(valid_ranges[0])):
        shapes = [(counts[index % len(counts)], FEATURE_COUNT) for counts in valid_ranges]
        assert_matches_torch(network, graph, [rng.standard_normal(s, np.float32) for s in shapes])

    # The weights are inputs. With zero QKV weights all scores tie; pruning keeps the first tiles.
    for weight_name, weight in network.named_parameters():
        weight *= "to_qkv." not in weight_name
    assert_matches_torch(network, graph, [rng.standard_normal(s, np.float32) for s in shapes])


def test_graph_that_differs_from_torch_is_rejected(monkeypatch):
    monkeypatch.setitem(
        network_export.SIZE_OPERATIONS, torch.ops.aten.relu.default, torch.ops.aten.tanh.default
    )
    with pytest.raises(OpenVinoUnsupportedError, match="different logits"):
        convert_small_network("mean", [5])


def test_promotion_is_exact_for_every_finite_half_precision_value():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].reshape(-1, 64)
    stored = {"first": values[:99], "second": values[99:], "counts": np.arange(3)}
    safetensors.numpy.save_file(stored, path := Path("weights.safetensors"))
    arrays = read_weight_arrays(path)
    actual = np.concatenate([arrays["first"], arrays["second"]])
    np.testing.assert_array_equal(actual, values.astype(np.float32), strict=True)
    np.testing.assert_array_equal(arrays["counts"], stored["counts"], strict=True)
