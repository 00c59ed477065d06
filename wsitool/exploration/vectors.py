"""One vector per slide, and a sample of bounded size from the cohort's tile features."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.files import wrap_read_errors
from wsitool.artifacts.tensors import Features
from wsitool.errors import SetupError
from wsitool.exploration.bags import SlideBag
from wsitool.inference.model import Model

TILE_SAMPLE_SIZE = 20_000  # divided equally among the slides, with at least one tile from each
MIN_SLIDE_COUNT = 3

Vectors = NDArray[np.float32]
# Maps a slide's features at each scale to one [d] vector.
PoolingFunction = Callable[[Sequence[Features]], Vectors]


class CohortVectors(NamedTuple):
    slide_ids: list[str]  # sorted
    tile_counts: list[int]
    vectors: Vectors  # [slides, d]
    tile_sample: Vectors  # [tiles, features], from the finest scale


def build_pooling(model: Model | None, device_name: str) -> PoolingFunction:
    """Return a function that computes `model`'s slide embedding, or else the mean tile features.

    The embeddings of an ensemble's members are concatenated rather than averaged, because each
    member has its own embedding space.
    """
    if model is None:
        return lambda scales: scales[0].values.mean(0, dtype=np.float64).astype(np.float32)
    from wsitool.inference.network import LoadedNetwork, to_bags
    from wsitool.utils.hardware import Hardware

    device, infos = Hardware.from_options(device_name).device, [item.info for item in model.members]
    with wrap_read_errors(model.directory):
        networks = [LoadedNetwork(info, model.load_weights(info), device) for info in infos]

    def compute_embedding(scales: Sequence[Features]) -> Vectors:
        bags = to_bags(scales[: model.info.scale_count])
        return np.concatenate([network.compute_slide_embedding(bags) for network in networks])

    return compute_embedding


def compute_cohort_vectors(
    bags: Iterable[SlideBag], max_bag_count: int, pool: PoolingFunction, seed: int
) -> CohortVectors:
    """Pool each bag into one vector and sample its tiles, without keeping the bags in memory."""
    rows, tiles_per_slide = [], math.ceil(TILE_SAMPLE_SIZE / max_bag_count)
    for slide_id, scales, _ in bags:
        features, rng = scales[0].values, np.random.default_rng([seed, *os.fsencode(slide_id)])
        indices = rng.choice(len(features), min(tiles_per_slide, len(features)), replace=False)
        rows.append((slide_id, len(features), pool(scales), features[indices]))
    if len(rows) < MIN_SLIDE_COUNT:
        raise SetupError(f"explore needs at least {MIN_SLIDE_COUNT} usable slides, not {len(rows)}")
    ids, tile_counts, vectors, samples = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
    return CohortVectors(list(ids), list(tile_counts), np.stack(vectors), np.concatenate(samples))
