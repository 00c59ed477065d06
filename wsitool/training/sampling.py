"""Sub-bags: the sample of a slide's tiles that one training step reads.

Sub-bag sizes are powers of two, so that many slides have equal sizes and share one forward pass.
Sampling is stratified by rarity, which is a tile's distance from the slide's other tiles in feature
space. Every sub-bag therefore contains a small lesion in proportion to the lesion's size.
"""

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsitool.models.base import Bag, Examples
from wsitool.training.data_loading import replace_loaders

MIN_SUB_BAG_SIZE = 16  # tiles; the default of the setting `min_sub_bag`
# The fraction of a sub-bag reserved for the rarest tiles. A high fraction directs attention to a
# lesion before the network memorizes the slides, but distorts the slide's tile distribution.
CURRICULUM_RARE_FRACTION, RARE_FRACTION = 1 / 4, 1 / 64
REFERENCE_TILE_COUNT = 64  # rarity is measured against this many random reference tiles
NEIGHBOR_FRACTION = 1 / 8  # rarity is the radius that contains this fraction of the reference tiles


def compute_sub_bag_size(tile_count: int, fraction: float, min_size: int = MIN_SUB_BAG_SIZE) -> int:
    """Return the smallest `min_size` × 2ᵏ (k ≥ 0) that is at least `fraction` × `tile_count`."""
    size = min_size
    while size < fraction * tile_count:
        size *= 2
    return size


def rank_by_rarity(features: Tensor) -> NDArray[np.int32]:
    """Return the row indices of `features` [n, d] by descending k-nearest-neighbor distance."""
    reference_indices = np.random.default_rng(0).permutation(len(features))[:REFERENCE_TILE_COUNT]
    k = 1 + int(NEIGHBOR_FRACTION * len(reference_indices))
    rarity = torch.cdist(features, features[reference_indices]).kthvalue(k).values
    return rarity.argsort(descending=True, stable=True).int().numpy()


def sample_indices(
    ranking: NDArray[np.int32], size: int, rare_count: int, rng: np.random.Generator
) -> NDArray[np.int32]:
    """Return `size` tile indices in ascending order, drawn from `ranking` (rarest tile first).

    The first `rare_count` tiles of `ranking` are always included. The rest of `ranking` is divided
    into near-equal bins, and one tile is drawn from each bin.
    """
    if len(ranking) <= size:
        return np.sort(np.resize(rng.permutation(ranking), size))  # every tile, with repeats
    bin_count, pool_size = size - rare_count, len(ranking) - rare_count
    offsets = np.arange(bin_count + 1) * pool_size + rng.integers(bin_count)
    edges = rare_count + offsets // bin_count
    ranks = edges[:-1] + (rng.random(bin_count) * np.diff(edges)).astype(int)
    return np.sort(np.concatenate([ranking[:rare_count], ranking[ranks]]))


class SubBagSampler:
    def __init__(
        self, examples: Examples, feature_std: Tensor, min_size: int = MIN_SUB_BAG_SIZE
    ) -> None:
        """Sample from `examples`. Distances are measured in units of `feature_std` [scales, d]."""
        self._examples, self._feature_std, self._min_size = examples, feature_std, min_size
        self._rankings: dict[tuple[int, int], NDArray[np.int32]] = {}

    def build_examples(self, tile_fraction: float, rare_fraction: float) -> Examples:
        """Return examples that load different sub-bags in each epoch."""
        load_sub_bags = partial(self._load_sub_bags, tile_fraction, rare_fraction)
        return replace_loaders(self._examples, load_sub_bags)

    def _load_sub_bags(self, tile_fraction: float, rare_fraction: float, index: int) -> list[Bag]:
        # This runs on the prefetch thread, so it uses a separate generator with the epoch's seed.
        rng, sub_bags = np.random.default_rng([torch.initial_seed(), index]), []
        for scale, (features, centers) in enumerate(self._examples[index].load_bags()):
            if (index, scale) not in self._rankings:
                self._rankings[index, scale] = rank_by_rarity(features / self._feature_std[scale])
            size = compute_sub_bag_size(len(features), tile_fraction, self._min_size)
            # Round down in a tiny sub-bag: a tile that is in every sample would identify the slide.
            round_count = math.ceil if size >= MIN_SUB_BAG_SIZE else math.floor
            ranking, rare_count = self._rankings[index, scale], round_count(rare_fraction * size)
            rows = torch.from_numpy(sample_indices(ranking, size, rare_count, rng))
            sub_bags.append(Bag(features.index_select(0, rows), centers.index_select(0, rows)))
        return sub_bags
