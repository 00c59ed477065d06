"""The backend for GPUs, and for networks that OpenVINO cannot run on a CPU."""

import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import batched, chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wsitool.encoders import backend
from wsitool.encoders.backend import FeatureArray, ReadTile
from wsitool.encoders.cuda_graph import Forward, capture_cuda_graph
from wsitool.encoders.network import PixelEncoder
from wsitool.encoders.optimization import optimize_for_inference
from wsitool.errors import SetupError
from wsitool.recipes import EncoderRecipe
from wsitool.utils.hardware import Hardware
from wsitool.utils.parallel import count_usable_cores, map_with_prefetch
from wsitool.utils.progress import ProgressCallback

log = logging.getLogger(__name__)

TileIterator = Iterator[NDArray[np.uint8]]

GPU_BATCH_SIZE = 64
# Consecutive tiles per read task. Larger chunks would overflow the slide's cache of decoded blocks.
READ_CHUNK_SIZE = 4


class TorchEncoder(backend.TileEncoder):
    def __init__(
        self,
        network: nn.Module,
        recipe: EncoderRecipe,
        hardware: Hardware,
        workers: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(recipe, hardware.device.type, hardware.precision, "torch")
        self._hardware, self._workers = hardware, workers
        self._batch_size = batch_size or GPU_BATCH_SIZE
        self._graphs: dict[int, Forward] = {}  # by batch size
        optimize_for_inference(network, recipe.crop, hardware.dtype)
        try:
            self._network = PixelEncoder(network, recipe).to(hardware.device)
        except torch.OutOfMemoryError as error:
            raise self._make_memory_error() from error

    def encode_stream(
        self, tiles: TileIterator, tile_count: int, advance: ProgressCallback
    ) -> FeatureArray:
        """Encode `tiles` on the GPU. Unlike in `encode_tiles`, the caller reads the tiles."""
        return self._check_finite(self._encode_on_gpu(tiles, tile_count, advance))

    def _compute_features(
        self, read_tile: ReadTile, tile_count: int, advance: ProgressCallback
    ) -> FeatureArray:
        def encode(index: int) -> FeatureArray:
            return self._forward(torch.tensor(read_tile(index)[None]))[0].numpy()

        def read_chunk(indices: tuple[int, ...]) -> list[NDArray[np.uint8]]:
            return list(map(read_tile, indices))

        if self._hardware.device.type != "cpu":
            indices = batched(range(tile_count), READ_CHUNK_SIZE, strict=False)
            workers = self._workers or count_usable_cores()
            with closing(map_with_prefetch(read_chunk, indices, workers)) as chunks:
                return self._encode_on_gpu(chain.from_iterable(chunks), tile_count, advance)
        workers, torch_threads = backend.get_thread_count(self._workers), torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return backend.encode_in_threads(encode, tile_count, workers, advance)
        finally:
            torch.set_num_threads(torch_threads)

    def _encode_on_gpu(
        self, tiles: TileIterator, tile_count: int, advance: ProgressCallback
    ) -> FeatureArray:
        pin_memory, offset = self._hardware.device.type == "cuda", 0
        while offset < tile_count:
            shape = self._batch_size, self.recipe.resize, self.recipe.resize, 3
            pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=pin_memory)
            # Pad the last batch with zeros: GPU kernels, and their rounding, depend on the shape.
            for tile_buffer in pixels.numpy():
                tile_buffer[:] = next(tiles, 0)
            batch_features = self._forward_with_oom_retry(pixels)[: tile_count - offset]
            if offset == 0:
                features = torch.empty(tile_count, batch_features.shape[1], pin_memory=pin_memory)
            features[offset : offset + len(batch_features)].copy_(batch_features, non_blocking=True)
            offset += len(batch_features)
            advance(len(batch_features))
        torch.accelerator.synchronize(self._hardware.device)
        return features.numpy()

    def _forward_with_oom_retry(self, pixels: Tensor) -> Tensor:
        while True:
            try:
                parts = torch.split(pixels, self._batch_size)
                return torch.cat([self._forward_from_host(part) for part in parts])
            except torch.OutOfMemoryError as error:
                if self._batch_size == 1:
                    raise self._make_memory_error() from error
            self._batch_size //= 2
            self._graphs.clear()
            log.warning("out of memory; continuing with batches of %d", self._batch_size)

    def _forward_from_host(self, pixels: Tensor) -> Tensor:
        device = self._hardware.device
        if device.type != "cuda":
            return self._forward(pixels.to(device))
        if len(pixels) not in self._graphs:
            self._graphs[len(pixels)] = capture_cuda_graph(self._forward, pixels.to(device))
        return self._graphs[len(pixels)](pixels)

    @torch.no_grad()
    def _forward(self, pixels: Tensor) -> Tensor:
        """Map uint8 `pixels` [b, resize, resize, 3] to fp32 features [b, d] on the same device."""
        with self._hardware.autocast():
            features: Tensor = self._network(pixels)
        return features.float()

    def _make_memory_error(self) -> SetupError:
        return SetupError(
            f"{self._hardware.device} has too little free memory to run {self.recipe.name} on one "
            "tile; close other programs on it, or use another --device"
        )
