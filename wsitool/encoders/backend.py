"""The interface of the encoder backends, and the threading that they share."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from wsitool.errors import InputError
from wsitool.recipes import EncoderRecipe
from wsitool.utils.parallel import count_usable_cores, map_with_prefetch
from wsitool.utils.progress import ProgressCallback

ReadTile = Callable[[int], NDArray[np.uint8]]  # a tile's index → [resize, resize, 3]
FeatureArray = NDArray[np.float32]

# Serializes encoder loading: conversion to OpenVINO changes process-wide state in torch, and
# OpenVINO's bindings must be initialized by one thread.
LOADING_LOCK = threading.Lock()


class TileEncoder(ABC):
    def __init__(self, recipe: EncoderRecipe, device: str, precision: str, backend: str) -> None:
        self.recipe = recipe
        self.provenance = {"device": device, "precision": precision, "backend": backend}

    def __str__(self) -> str:
        return "{device} in {precision} with {backend}".format(**self.provenance)

    def encode_tiles(
        self, read_tile: ReadTile, tile_count: int, advance: ProgressCallback
    ) -> FeatureArray:
        """Return the features [tile_count, d]. Raises `InputError` unless all are finite."""
        return self._check_finite(self._compute_features(read_tile, tile_count, advance))

    def _check_finite(self, features: FeatureArray) -> FeatureArray:
        precision = self.provenance["precision"]
        if not np.isfinite(features).all():
            hint = "check its weights" if precision == "fp32" else "use fp32"
            raise InputError(
                f"{self.recipe.name} gave features that are not finite with --precision "
                f"{precision}, so none were kept; {hint}"
            )
        return features

    @abstractmethod
    def _compute_features(
        self, read_tile: ReadTile, tile_count: int, advance: ProgressCallback
    ) -> FeatureArray: ...


def get_thread_count(workers: int | None) -> int:
    """Return `workers`, or `$OMP_NUM_THREADS` (set by Dask and job scripts), or the core count."""
    omp_threads = os.environ.get("OMP_NUM_THREADS", "")
    return workers or (int(omp_threads) if omp_threads.isdecimal() else 0) or count_usable_cores()


def encode_in_threads(
    encode: Callable[[int], FeatureArray], tile_count: int, workers: int, advance: ProgressCallback
) -> FeatureArray:
    """Return the features [tile_count, d], with each thread encoding one tile at a time.

    Compared with batching, each layer's output stays in the CPU cache, no thread waits for
    another, and a tile's features do not depend on the other tiles.
    """
    with closing(map_with_prefetch(encode, range(tile_count), workers)) as results:
        for index, result in enumerate(results):
            if index == 0:
                features = np.empty((tile_count, len(result)), np.float32)
            features[index] = result
            advance(1)
    return features


def make_random_tile(tile_size: int, seed: int = 0) -> NDArray[np.uint8]:
    return np.random.default_rng(seed).integers(0, 256, (tile_size, tile_size, 3), np.uint8)
