"""The tile classifier of `--tile-labels`: a linear model on each tile's feature vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from wsitool.artifacts.model import TILE_TENSOR_PREFIX
from wsitool.artifacts.tensors import Features
from wsitool.inference.model import Model
from wsitool.inference.predictors import FeaturePredictor, PixelPredictor
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.slide_data import SlideData
from wsitool.targets.class_calibration import softmax
from wsitool.utils.parallel import DropCacheOnPickle, locked_cached_property

TILES_PER_READ = 512  # limits the decoded pixels in memory
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 8 * 256**2, 64 * 256**2


class LinearClassifier(NamedTuple):
    """probabilities = softmax(vectors @ weight + bias). The parameters include the calibration."""

    weight: NDArray[np.float32]  # [d, classes]
    bias: NDArray[np.float32]  # [classes]

    @classmethod
    def from_weights(cls, weights: bytes) -> Self:
        tensors = safetensors.numpy.load(weights)
        return cls(*(tensors[TILE_TENSOR_PREFIX + name] for name in cls._fields))

    def add_to_weights(self, weights: bytes) -> bytes:
        """Return a network's serialized `weights` with this classifier's tensors added."""
        pairs = zip(self._fields, self, strict=True)
        tensors = {TILE_TENSOR_PREFIX + name: np.ascontiguousarray(array) for name, array in pairs}
        return safetensors.numpy.save(safetensors.numpy.load(weights) | tensors)

    def compute_probabilities(self, vectors: NDArray[Any]) -> NDArray[np.float64]:
        """Map `vectors` [tiles, d] to probabilities [tiles, classes]."""
        return softmax((vectors @ self.weight + self.bias).astype(np.float64))


@dataclass
class TileVectorizer(DropCacheOnPickle):
    """Computes the input vectors of one network's tile classifier, at the network's finest scale.

    A tile's vector is its encoder features or, if the network reads pixels, the pooled output of
    the network's backbone.
    """

    model: Model
    pipeline: Pipeline  # with the model's recipe

    @property
    def reads_pixels(self) -> bool:
        return self.model.info.backbone is not None

    def vectorize_slide(self, slide: SlideData, max_tile_count: int | None = None) -> Features:
        """Return vectors [n, d] for all the slide's tiles, including those that are not selected.

        If the network reads pixels, `max_tile_count` limits the result to a random sample of tiles.
        """
        info = self.model.info
        if not self.reads_pixels:
            return FeaturePredictor.load_inputs(self.pipeline, info, slide, None)[0]
        grid = next(grid for grid in slide.grids if grid.mpp == info.scales[0])
        indices = np.random.default_rng(info.seed).permutation(len(grid.coordinates))
        indices, chunks = np.sort(indices[:max_tile_count]), []
        for chunk in np.array_split(indices, len(indices) // TILES_PER_READ + 1):
            (tiles,) = self.pipeline.read_tiles(slide, [grid.select_tiles(chunk)], info.features)
            chunks.append(Features(tiles.grid, self.vectorize_pixels(tiles.values)))
        return _concatenate_features(chunks)

    def vectorize_pixels(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Map uint8 `tiles` [n, size, size, 3] to the backbone's mean activations [n, d]."""
        import torch

        backbone, device = self._backbone
        batch_pixels = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
        batches = torch.split(torch.from_numpy(tiles), max(1, batch_pixels // tiles.shape[1] ** 2))
        with torch.inference_mode():
            maps = (
                backbone.forward_late(backbone.forward_early(batch.to(device))) for batch in batches
            )
            return torch.cat([batch_maps.mean((2, 3)) for batch_maps in maps]).cpu().numpy()

    @locked_cached_property
    def _backbone(self) -> tuple[Any, Any]:
        """The network's backbone, and its torch device."""
        network: Any = PixelPredictor(self.model, self.pipeline).network
        return network.module.backbone, network.device


def _concatenate_features(chunks: Sequence[Features]) -> Features:
    grids, values = zip(*chunks, strict=True)
    coordinates = np.concatenate([grid.coordinates for grid in grids])
    fractions = np.concatenate([grid.tissue_fractions for grid in grids])
    grid = grids[0]._replace(coordinates=coordinates, tissue_fractions=fractions)
    return Features(grid, np.concatenate(values))
