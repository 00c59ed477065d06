"""A network's graph, compiled by OpenVINO for this CPU. The weights are inputs of the graph."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from wsitool.encoders import conversion
from wsitool.encoders.conversion import openvino

SPEC_FILE, BLOB_FILE = "graph.json", "graph.blob"

type Arrays = Mapping[str, NDArray[Any]]


class GraphSpec(msgspec.Struct):
    guards: list[Any]  # the tile counts for which the graph is valid; see `guards.py`
    weight_names: list[str]  # the stored names of the weight inputs, which follow the features
    map_names: list[list[str]]  # for each scale, the per-tile outputs, which follow the logits

    @classmethod
    def read(cls, entry: Path) -> Self:
        return msgspec.json.decode((entry / SPEC_FILE).read_bytes(), type=cls)


class CompiledGraph:
    def __init__(self, spec: GraphSpec, compiled_model: Any) -> None:
        self.spec, self._compiled_model = spec, compiled_model
        self._request, self._lock = conversion.create_request(compiled_model), threading.Lock()
        self._bound_weights: Arrays | None = None

    @classmethod
    def from_model(cls, spec: GraphSpec, model: Any, thread_count: int) -> Self:
        return cls(spec, openvino.Core().compile_model(model, "CPU", _build_settings(thread_count)))

    @classmethod
    def read(cls, entry: Path, thread_count: int) -> Self:
        blob, settings = (entry / BLOB_FILE).read_bytes(), _build_settings(thread_count)
        return cls(GraphSpec.read(entry), openvino.Core().import_model(blob, "CPU", settings))

    def write(self, entry: Path) -> None:
        """Write the compiled graph to the cache directory `entry`.

        The compiled form is stored because compiling takes about as long as importing torch.
        """
        (entry / SPEC_FILE).write_bytes(msgspec.json.encode(self.spec))
        (entry / BLOB_FILE).write_bytes(self._compiled_model.export_model().getvalue())

    def compute_outputs(
        self, features: Sequence[NDArray[np.float32]], weights: Arrays
    ) -> tuple[NDArray[np.float32], list[dict[str, NDArray[Any]]]]:
        """Return the logits and each scale's per-tile maps, from each scale's `features` [n, d]."""
        inputs = list(features)
        with self._lock:
            if weights is not self._bound_weights:  # the request keeps its inputs between calls
                inputs += (weights[name] for name in self.spec.weight_names)
            self._bound_weights = weights
            for index, array in enumerate(inputs):
                self._request.set_input_tensor(index, openvino.Tensor(array, shared_memory=True))
            self._request.infer()
            outputs = iter([tensor.data.copy() for tensor in self._request.output_tensors])
        logits = next(outputs)
        return logits, [{name: next(outputs) for name in names} for names in self.spec.map_names]


def read_weight_arrays(path: Path) -> Arrays:
    """Read the tensors of the safetensors file at `path`, with float16 cast to float32."""
    with safe_open(path, "numpy") as file:
        # One allocation holds all the cast tensors, because NumPy requests huge pages only for a
        # large array. Page faults would otherwise take longer than the casts.
        free_space, arrays = np.empty(path.stat().st_size // 2, np.float32), {}
        for name in file.offset_keys():
            if (array := file.get_tensor(name)).dtype == np.float16:
                result, free_space = np.split(free_space, [array.size])
                array = _promote_to_fp32(array, result.reshape(array.shape))
            arrays[name] = array
    return arrays


def _promote_to_fp32(array: NDArray[Any], result: NDArray[np.float32]) -> NDArray[np.float32]:
    """Cast `array` into `result`, twice as fast as NumPy, and return `result`."""
    operations = openvino.opset13
    source, target = (openvino.Tensor(values, shared_memory=True) for values in (array, result))
    cast = operations.convert(operations.parameter(array.shape, np.float16), np.float32)
    if not cast.evaluate([target], [source]):
        result[...] = array
    return result


def _build_settings(thread_count: int) -> dict[str, Any]:
    # Snippets are kernels that OpenVINO generates at each start, which takes longer than they save.
    return conversion.build_settings("fp32", thread_count) | {"SNIPPETS_MODE": "DISABLE"}
