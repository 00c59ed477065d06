"""Convert a slide model's torch definition to an OpenVINO graph with dynamic tile counts."""

import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as fx_config

from wsitool.encoders import conversion
from wsitool.inference.compiled_graph import CompiledGraph, GraphSpec
from wsitool.inference.guards import TILE_COUNT, Expression, satisfies_guards, serialize_expression
from wsitool.models.base import Bag, Network

aten = torch.ops.aten
# Operations on sizes that OpenVINO lacks, and their equivalents on tensors.
SIZE_OPERATIONS: dict[Any, Any] = {
    torch.sym_min: aten.minimum.default,
    torch.sym_max: aten.maximum.default,
    operator.truediv: aten.div.Tensor,
    operator.mod: aten.remainder.Tensor,
}


class _FunctionalNetwork(nn.Module):
    """Wraps a network so that its weights are inputs: (features, weights) -> (logits, maps)."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        named_tensors = *network.named_parameters(), *network.named_buffers()
        names_by_id = {id(tensor): name for name, tensor in named_tensors}
        self.weights = network.state_dict(keep_vars=True)  # keyed by name in the weights file
        attribute_names = [names_by_id[id(tensor)] for tensor in self.weights.values()]

        def run_network(features: list[Tensor], weights: list[Tensor]) -> tuple[Any, ...]:
            bags = [Bag(values, None) for values in features]  # type: ignore[arg-type]
            tensors = dict(zip(attribute_names, weights, strict=True))
            output = torch.func.functional_call(network, tensors, (bags,))
            return output.logits, output.maps

        self.forward = run_network  # a closure, so that `network` is not a submodule


def convert_network(
    network: Network, tile_counts: Sequence[int], thread_count: int
) -> CompiledGraph:
    """Convert `network` to a graph of the branches that it takes for `tile_counts` (one per scale).

    Raise `OpenVinoUnsupportedError` if conversion fails, or if the output differs from torch's.
    """
    with conversion.wrap_conversion_errors():
        module = _FunctionalNetwork(network)
        weights = list(module.weights.values())
        # A tile count of 1 cannot be dynamic: torch treats size 1 as a constant for broadcasting.
        feature_shapes = [{0: Dim.DYNAMIC} if count > 1 else None for count in tile_counts]
        # Without this option, torch would add guards that each derived size is neither 0 nor 1.
        with fx_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            program = torch.export.export(
                module,
                (_make_random_features(network, tile_counts), weights),
                dynamic_shapes=(feature_shapes, [None] * len(weights)),
            )
        guards = _collect_guards(program, len(tile_counts))
        _replace_unsupported_operations(program.graph_module)
        model = conversion.openvino.convert_model(program)
        _, empty_maps = program.call_spec.out_spec.unflatten([None] * len(model.outputs))
        spec = GraphSpec(guards, list(module.weights), list(map(list, empty_maps)))
        graph = CompiledGraph.from_model(spec, model, thread_count)
        arrays = {name: tensor.numpy() for name, tensor in module.weights.items()}
        for counts in _select_test_counts(tile_counts, guards):
            features = _make_random_features(network, counts)
            logits, maps = graph.compute_outputs([values.numpy() for values in features], arrays)
            expected_logits, expected_maps = module(features, weights)
            conversion.check_output("logits", logits, expected_logits.numpy())
            for columns, expected_columns in zip(maps, expected_maps, strict=True):
                for name, expected in expected_columns.items():
                    conversion.check_output(f"`{name}` maps", columns[name], expected.numpy())
    return graph


def _make_random_features(network: Network, tile_counts: Sequence[int]) -> list[Tensor]:
    """Return random features [n, d] per scale, with the training features' mean and std."""
    generator = torch.Generator().manual_seed(0)
    means, stds = network.get_buffer("feature_mean"), network.get_buffer("feature_std")
    return [
        mean + std * torch.randn(count, len(mean), generator=generator)
        for count, mean, std in zip(tile_counts, means, stds, strict=True)
    ]


def _select_test_counts(
    tile_counts: Sequence[int], guards: list[Expression]
) -> Iterator[list[int]]:
    """Yield the traced `tile_counts`, then the smallest counts that satisfy `guards`."""
    yield (counts := list(tile_counts))
    for scale, traced_count in enumerate(tile_counts):
        candidates = (
            [*counts[:scale], n, *counts[scale + 1 :]] for n in range(1, traced_count + 1)
        )
        counts = next(candidate for candidate in candidates if satisfies_guards(candidate, guards))
    yield counts


def _collect_guards(program: ExportedProgram, scale_count: int) -> list[Expression]:
    """Return every assumption that the export made about the tile counts."""
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    guards: list[Expression] = []
    scale_indices = {}
    for scale, features in enumerate(inputs[:scale_count]):
        if isinstance(count := features.shape[0], int):
            guards.append(["Equality", [TILE_COUNT, scale], count])
        else:
            scale_indices[count.node.expr] = scale
    environment = inputs[0].fake_mode.shape_env
    assertions = (item for items in environment.deferred_runtime_asserts.values() for item in items)
    expressions = (item.expr for item in (*environment.guards, *assertions))
    return guards + [serialize_expression(expression, scale_indices) for expression in expressions]


def _replace_unsupported_operations(module: fx.GraphModule) -> None:
    """Rewrite, in place, the operations that OpenVINO cannot convert with dynamic sizes."""
    graph, autocast = module.graph, torch.ops.higher_order.wrap_with_autocast
    for node in graph.find_nodes(op="call_function", target=autocast):  # no effect in fp32
        _, _, _, _, attribute, *operands = node.args
        body = getattr(module, attribute.target).graph
        with graph.inserting_before(node):
            inputs = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
            _replace_outputs(node, graph.graph_copy(body, inputs))
        graph.erase_node(attribute)
    for node in list(graph.nodes):
        if node.target is aten.mT.default:
            node.target, node.args = aten.transpose.int, (*node.args, -2, -1)
        elif node.target is aten.tensor_split.indices:
            tensor, indices, axis = node.args
            slice_bounds = zip([0, *indices], [*indices, sys.maxsize], strict=True)
            with graph.inserting_before(node):
                slices = [
                    graph.call_function(aten.slice.Tensor, (tensor, axis, start, end))
                    for start, end in slice_bounds
                ]
            _replace_outputs(node, slices)
        else:
            node.target = SIZE_OPERATIONS.get(node.target, node.target)
    module.recompile()


def _replace_outputs(node: Any, outputs: Any) -> None:
    """Remove `node`, which returns a tuple, and make its users read `outputs` instead."""
    for getitem in list(node.users):
        getitem.replace_all_uses_with(outputs[getitem.args[1]])
        node.graph.erase_node(getitem)
    node.graph.erase_node(node)
