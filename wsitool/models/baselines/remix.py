"""ReMix (Yang et al. 2022): DSMIL, trained on prototypes instead of tiles.

A slide's prototypes are the k-means centers of its tile features. They are augmented ("mixed")
with the prototypes of a donor, which is a random training slide of the same stratum.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wsitool.models.base import Bag, Examples, ModelShape, TrainingExample
from wsitool.models.baselines.dsmil import Dsmil, DsmilSettings
from wsitool.models.kmeans import compute_kmeans_labels
from wsitool.models.settings import check_setting

MIX_MODES = ("replace", "append", "interpolate", "covariance")


@dataclass(frozen=True)
class RemixSettings(DsmilSettings):
    prototypes: int = 8
    mix: Literal["replace", "append", "interpolate", "covariance", "joint"] = "covariance"
    mix_rate: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self, "mix_rate", 0 <= self.mix_rate <= 1, "between 0 and 1")


class ReducedBag(NamedTuple):
    example: TrainingExample
    clusters: Tensor  # [n]: each tile's cluster index
    centers: Tensor  # [prototypes, d]


class Remix(Dsmil):
    """Only the training bags are reduced and mixed. Inference is DSMIL on the full bag."""

    def __init__(self, shape: ModelShape, settings: RemixSettings) -> None:
        super().__init__(shape, settings)
        self.settings, self.supports_sampling = settings, False  # training bags are only prototypes

    def fit_preprocessing(self, train: Examples) -> Examples:
        """Replace each example's bag with its prototypes, which are mixed again on every load."""
        reduced_bags = [reduce_bag(example, self.settings.prototypes) for example in train]
        bags_by_stratum: dict[int, list[ReducedBag]] = {}
        for bag in reduced_bags:
            bags_by_stratum.setdefault(bag.example.stratum, []).append(bag)

        def load_bags(index: int) -> list[Bag]:
            # This runs on a loader thread, so it derives a private generator from the epoch's seed.
            rng, bag = np.random.default_rng([torch.initial_seed(), index]), reduced_bags[index]
            donors = bags_by_stratum[bag.example.stratum]
            donor = donors[rng.integers(len(donors))]
            tiles = mix_prototypes(bag.centers, donor, self.settings, rng)
            return [Bag(tiles, torch.zeros(len(tiles), 2))]

        return [item._replace(load_bags=partial(load_bags, i)) for i, item in enumerate(train)]


def reduce_bag(example: TrainingExample, prototype_count: int) -> ReducedBag:
    tiles = example.load_bags()[0].features
    labels = torch.from_numpy(compute_kmeans_labels(tiles.numpy(), prototype_count))
    clusters = torch.unique(labels, return_inverse=True)[1]
    centers = [tiles[clusters == cluster].mean(0) for cluster in range(int(clusters.max()) + 1)]
    return ReducedBag(example, clusters, torch.stack(centers))


def mix_prototypes(
    centers: Tensor, donor: ReducedBag, settings: RemixSettings, rng: np.random.Generator
) -> Tensor:
    """Augment each of `centers` [k, d] with the nearest prototype of `donor`."""
    modes = MIX_MODES if settings.mix == "joint" else (settings.mix,)
    strength, nearest_indices = rng.random(), torch.cdist(centers, donor.centers).argmin(1)
    tiles = donor.example.load_bags()[0].features if "covariance" in modes else None
    prototypes = list(centers)
    for index, (center, nearest_index) in enumerate(zip(centers, nearest_indices, strict=True)):
        donor_center = donor.centers[nearest_index]
        for mode in (mode for mode in modes if rng.random() < settings.mix_rate):
            if mode == "replace":
                prototypes[index] = donor_center
            elif mode == "append":
                prototypes.append(donor_center)
            elif mode == "interpolate":
                prototypes.append(center.lerp(donor_center, strength))
            elif tiles is not None:
                # A Gaussian-weighted sum of `deviations` has their covariance, so no d × d matrix
                # is needed to sample the noise.
                deviations = tiles[donor.clusters == nearest_index] - donor_center
                weights = torch.from_numpy(rng.standard_normal(len(deviations), np.float32))
                noise = strength * weights @ deviations / max(1, len(weights) - 1) ** 0.5
                prototypes.append(center + noise)
    return torch.stack(prototypes)
