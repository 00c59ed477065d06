"""The CPU backend. A network is converted once and cached; later runs do not import torch."""

import logging
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from wsitool.encoders import backend, conversion
from wsitool.encoders.backend import FeatureArray, ReadTile
from wsitool.encoders.checkpoint import EncoderCheckpoint
from wsitool.encoders.conversion import OpenVinoUnsupportedError, openvino
from wsitool.recipes import EncoderRecipe
from wsitool.utils.cache import CACHE_VARIABLE, get_entry_path
from wsitool.utils.parallel import count_usable_cores
from wsitool.utils.progress import ProgressCallback
from wsitool.version import __version__

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger(__name__)

MODEL_FILE = "encoder.xml"  # the weights are in `encoder.bin`


class OpenVinoEncoder(backend.TileEncoder):
    def __init__(
        self, model: Any, recipe: EncoderRecipe, precision: str, workers: int | None
    ) -> None:
        super().__init__(recipe, "cpu", precision, "openvino")
        self._thread_count = backend.get_thread_count(workers)
        stream_count = min(self._thread_count, count_usable_cores())
        # One thread per stream, so that the order of summation does not depend on `workers`.
        settings = conversion.build_settings(precision, stream_count, stream_count)
        compiled_model = openvino.Core().compile_model(model, "CPU", settings)
        self._idle_requests: SimpleQueue[Any] = SimpleQueue()
        for _ in range(stream_count):
            self._idle_requests.put(conversion.create_request(compiled_model))

    def _compute_features(
        self, read_tile: ReadTile, tile_count: int, advance: ProgressCallback
    ) -> FeatureArray:
        def encode_tile(index: int) -> FeatureArray:
            pixels, request = read_tile(index), self._idle_requests.get()
            try:
                request.get_input_tensor().data[0] = pixels
                request.start_async()  # uses an idle stream; `infer` may wait for a busy one
                request.wait()
                return np.array(request.get_output_tensor().data[0])
            finally:
                self._idle_requests.put(request)

        return backend.encode_in_threads(encode_tile, tile_count, self._thread_count, advance)


def resolve_precision(requested: str) -> str:
    """Resolve `--precision` against this CPU's instructions."""
    capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if requested == "auto":
        return "bf16" if "BF16" in capabilities else "fp32"
    if requested.upper() not in capabilities:
        raise OpenVinoUnsupportedError(f"this CPU has no {requested} instructions")
    return requested


def load_or_convert_model(checkpoint: EncoderCheckpoint) -> Any:
    """Return the OpenVINO model from the cache, converting `checkpoint` on a cache miss.

    The model is stored in fp32, so that CPUs with different precisions can share the cache.
    """
    recipe = checkpoint.recipe
    recipe_key = repr(replace(recipe, name="", hub_id=None, revision=None))
    versions = __version__, openvino.get_version()
    key = [recipe_key, checkpoint.config, checkpoint.spec.arguments, versions]
    entry = get_entry_path("openvino", key)
    if (cached_model := conversion.read_entry(entry, _read_model)) is not None:
        return cached_model

    from wsitool.encoders.network import load_network

    network = load_network(checkpoint)
    log.info("converting %s for this CPU; later runs start sooner", recipe.name)
    model = convert_network(network, recipe)
    conversion.write_entry(
        entry, lambda path: openvino.save_model(model, path / MODEL_FILE, compress_to_fp16=False)
    )
    if (cached_model := conversion.read_entry(entry, _read_model)) is not None:
        return cached_model  # so that the first run and later runs compute identical features
    hint = f"set ${CACHE_VARIABLE} to a writable directory with free space"
    log.warning("cannot write to %s, so each run converts the encoder; %s", entry.parents[1], hint)
    return model


def _read_model(entry: Path) -> Any:
    return openvino.Core().read_model(entry / MODEL_FILE)


def convert_network(network: nn.Module, recipe: EncoderRecipe) -> Any:
    """Convert `network` to an OpenVINO model whose input is one uint8 tile.

    The model is traced on one random tile, and verified against torch on another.
    """
    import torch

    from wsitool.encoders.network import PixelEncoder

    pixel_encoder = PixelEncoder(network, recipe)
    traced_tile, test_tile = (backend.make_random_tile(recipe.resize, seed) for seed in range(2))
    with conversion.wrap_conversion_errors():
        example = torch.tensor(traced_tile[None])
        model = openvino.convert_model(torch.export.export(pixel_encoder, (example,)))
        model.reshape(list(example.shape))
        settings = conversion.build_settings("fp32", thread_count=1)
        actual = openvino.Core().compile_model(model, "CPU", settings)(test_tile[None])[0]
        expected = pixel_encoder(torch.tensor(test_tile[None])).numpy()
    conversion.check_output("features", actual, expected)
    return model
