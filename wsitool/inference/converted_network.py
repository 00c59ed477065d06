"""Run a slide model from its cached OpenVINO graphs, so that a process need not import torch.

A graph contains no weights, so all models of one architecture and size share the graph. A graph is
valid for the tile counts that take the same branches of `forward` as the slide it was traced with.
"""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from wsitool import models
from wsitool.artifacts.records import compute_digest
from wsitool.artifacts.tensors import Features, concatenate_features
from wsitool.encoders.backend import LOADING_LOCK, get_thread_count
from wsitool.errors import TRACEBACK_LOG_LEVEL
from wsitool.inference.guards import satisfies_guards
from wsitool.inference.model import Model
from wsitool.inference.network_output import NetworkOutput
from wsitool.inference.ood import OodDetector
from wsitool.models.registry import get_architecture
from wsitool.options.groups import Execution
from wsitool.targets.registry import Targets
from wsitool.utils.cache import compute_hash, get_entry_path, hash_files
from wsitool.utils.files import HOST_ID, write_without_manifest
from wsitool.utils.hardware import CPU_INFO, is_cpu_device
from wsitool.utils.parallel import locked_cached_property
from wsitool.version import __version__

if TYPE_CHECKING:
    from wsitool.inference.compiled_graph import Arrays, CompiledGraph
    from wsitool.models.base import Network

log = logging.getLogger(__name__)

GRAPH_PREFIX, MISS_PREFIX = "graph-", "miss-"
FAILURE_FILE = "unsupported"  # contains a failed conversion's error, and prevents a retry
# In OpenVINO, sorting time and attention memory are quadratic in a bag's tile count. A run switches
# to torch once its squared tile counts sum to more than this limit, which amortizes torch's import.
MAX_SQUARED_TILE_COUNT = 5_000**2
MAX_SMALL_BAG_SIZE = 500  # tiles; the sum omits these bags, whose quadratic terms are negligible

type Slides = Sequence[Sequence[Features]]  # the slides of one bag, each with every scale


class ConvertedNetwork:
    """Runs one network from a cached graph, and converts the network if no cached graph applies.

    Converting takes several times as long as importing torch. The first run with a cache miss
    therefore only records the miss, and the next run that misses with the same model converts it.
    """

    def __init__(self, model: Model, workers: int | None):
        self._info = info = model.info
        self._weight_source = model.weight_sources[info.weights_sha256]
        self._thread_count = get_thread_count(workers)
        output_count = Targets.from_json(info.targets).output_count
        shape = info.features, output_count, info.scale_count
        key = [info.architecture, info.settings, shape, _describe_environment()]
        self._directory = get_entry_path("slide-models", key)
        self._miss_path = self._directory / (MISS_PREFIX + info.weights_sha256)
        self._has_earlier_miss = os.path.exists(self._miss_path)  # noqa: PTH110 (never raises)
        self._uses_torch, self._squared_tile_count = False, 0

    @classmethod
    def create(cls, model: Model, execution: Execution) -> Self | None:
        """Return an instance, or None if the network needs torch or torch is already imported."""
        spec = get_architecture(model.info.architecture)
        # The cache key hashes only built-in architectures' source code, so others are not cached.
        is_built_in = spec.class_path.startswith(".")
        if is_built_in and spec.input_type == "features" and not spec.needs_coordinates:
            is_local_cpu = not execution.scheduler and is_cpu_device(execution.device)
            if is_local_cpu and not is_torch_imported():
                with suppress(ImportError):  # OpenVINO is not installed
                    return cls(model, execution.workers)
        return None

    @locked_cached_property
    def entries(self) -> list[Path]:
        """The cache directory of each graph. The list is read once, on first access."""
        return sorted(self._directory.glob(f"{GRAPH_PREFIX}*"))

    @locked_cached_property
    def _weights(self) -> tuple[Arrays, OodDetector] | None:
        """None without an intact weights file. Loading the network on torch reports the cause."""
        from wsitool.inference.compiled_graph import read_weight_arrays

        path, digest = self._weight_source, self._info.weights_sha256
        with suppress(OSError):
            if isinstance(path, Path) and hash_files([path], "sha256") == digest:
                weights = read_weight_arrays(path)
                return weights, OodDetector.from_tensors(weights)
        return None

    def predict_slides(self, slides: Slides) -> NetworkOutput | None:
        """Return the output for one bag of all `slides`, or None if the caller must use torch."""
        tile_counts = _count_tiles(slides)
        if sum(tile_counts) > MAX_SMALL_BAG_SIZE:
            self._squared_tile_count += sum(tile_counts) ** 2
        self._uses_torch |= self._squared_tile_count > MAX_SQUARED_TILE_COUNT
        if self._uses_torch or not ((graph := self._find_graph(tile_counts)) and self._weights):
            return None
        weights, ood_detector = self._weights
        features = [concatenate_features(scale) for scale in zip(*slides, strict=True)]
        try:
            logits, maps = graph.compute_outputs(features, weights)
        except RuntimeError:
            log.log(TRACEBACK_LOG_LEVEL, "OpenVINO failed, so torch is used", exc_info=True)
            self._uses_torch = True
            return None
        is_ood = ood_detector.is_outlier(features[0].mean(0))
        return NetworkOutput(logits.astype(np.float64), maps, None, is_ood)

    def record_miss(self, network: Network, slides: Slides) -> None:
        """Record a cache miss: `network` ran on torch for `slides`.

        If an earlier run has already recorded a miss for this model, convert `network` instead.
        """
        is_first_miss, self._uses_torch = not self._uses_torch, True
        with suppress(OSError):  # an unwritable cache only costs time
            if not is_first_miss or (self._directory / FAILURE_FILE).exists():
                return
            if self._has_earlier_miss:
                self._miss_path.unlink()  # raises in all but one of several concurrent runs
                self._convert_network(network, _count_tiles(slides))
            else:
                write_without_manifest(self._miss_path)

    def _find_graph(self, tile_counts: list[int]) -> CompiledGraph | None:
        for entry in self.entries:
            guards = _read_guards(entry)
            if guards is not None and satisfies_guards(tile_counts, guards):
                return _load_graph(entry, self._thread_count)
        return None

    def _convert_network(self, network: Network, tile_counts: list[int]) -> None:
        from wsitool.encoders import conversion
        from wsitool.inference.network_export import convert_network

        log.info("converting %s for this CPU; later runs start sooner", self._info.architecture)
        try:
            with LOADING_LOCK:
                graph = convert_network(network, tile_counts, self._thread_count)
        except conversion.OpenVinoUnsupportedError as error:
            log.info("%s will keep running on torch: %s", self._info.architecture, error)
            write_without_manifest(self._directory / FAILURE_FILE, str(error).encode())
        else:
            name = GRAPH_PREFIX + compute_digest(graph.spec.guards)
            conversion.write_entry(self._directory / name, graph.write)


def _count_tiles(slides: Slides) -> list[int]:
    return [sum(len(values) for _, values in scale) for scale in zip(*slides, strict=True)]


def is_torch_imported() -> bool:
    return "torch" in sys.modules


@cache
def _describe_environment() -> list[str]:
    """Return what a compiled graph depends on besides the model: the code and the CPU flags."""
    from wsitool.encoders.conversion import openvino

    source_paths = sorted(Path(models.__file__).parent.rglob("*.py"))
    cpu = HOST_ID
    with suppress(OSError, StopIteration), CPU_INFO.open() as file:
        cpu = next(line for line in file if line.startswith(("flags", "Features")))
    return [__version__, compute_hash(source_paths, "xxh3_128"), openvino.__version__, cpu]


@cache
def _read_guards(entry: Path) -> list[Any] | None:
    from wsitool.encoders.conversion import read_entry
    from wsitool.inference.compiled_graph import GraphSpec

    spec = read_entry(entry, GraphSpec.read)
    return spec.guards if spec else None


@cache  # the members of an ensemble share a graph
def _load_graph(entry: Path, thread_count: int) -> CompiledGraph | None:
    from wsitool.encoders.conversion import read_entry
    from wsitool.inference.compiled_graph import CompiledGraph

    with LOADING_LOCK:
        return read_entry(entry, partial(CompiledGraph.read, thread_count=thread_count))
