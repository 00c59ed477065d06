from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wsitool.models.base import Bag, ModelShape, TrainingExample
from wsitool.models.registry import ARCHITECTURES
from wsitool.training.feature_trainer import FeatureTrainingSettings
from wsitool.training.sampling import (
    MIN_SUB_BAG_SIZE,
    RARE_FRACTION,
    SubBagSampler,
    compute_sub_bag_size,
    sample_indices,
)


@given(tile_count=st.integers(1, 3000), fraction=st.floats(0.01, 0.99))
def test_sub_bag_covers_fraction_with_sorted_evenly_repeated_indices(tile_count, fraction):
    size = compute_sub_bag_size(tile_count, fraction)
    assert fraction * tile_count <= size <= max(MIN_SUB_BAG_SIZE, 2 * fraction * tile_count)
    indices = sample_indices(np.arange(tile_count)[::-1], size, 1, np.random.default_rng(0))
    assert len(indices) == size
    assert indices[-1] == tile_count - 1
    assert (np.diff(indices) >= 0).all()
    assert np.ptp(np.bincount(indices, minlength=tile_count)) <= 1


@pytest.mark.parametrize(
    ("tile_count", "lesion_size"), [(40, 1), (60, 4), (4000, 1), (4000, 40), (4000, 400)]
)
def test_every_sub_bag_contains_lesion_in_proportion(tile_count, lesion_size):
    torch.manual_seed(0)
    tissue_means = torch.randn(4, 64)
    tissue_types = 1 + torch.arange(tile_count) % 3
    tissue_types[:lesion_size] = 0
    feature_scales = torch.logspace(-2, 2, 64)  # rarity must not depend on a feature's scale
    features = (tissue_means[tissue_types] + torch.randn(tile_count, 64)) * feature_scales
    bag = Bag(features, torch.arange(tile_count)[:, None].expand(-1, 2))
    sampler = SubBagSampler(
        [TrainingExample.from_class_index(lambda: [bag], 0)], feature_scales[None]
    )
    (example,) = sampler.build_examples(0.25, RARE_FRACTION)
    sampled_indices = set()
    for epoch in range(10):
        torch.manual_seed(epoch)
        ((sub_bag, centers),) = example.load_bags()
        assert torch.equal(sub_bag, features[centers[:, 0]])
        actual_count, expected_count = (
            (centers[:, 0] < lesion_size).sum(),
            lesion_size * len(sub_bag) / tile_count,
        )
        assert (
            max(1, int(expected_count))
            <= actual_count
            <= expected_count + 1.5 + RARE_FRACTION * len(sub_bag)
        )
        sampled_indices.update(centers[:, 0].tolist())
    assert len(sampled_indices) > 0.8 * tile_count


@pytest.mark.parametrize(("schedule_name", "expected_sizes"), [("batched", [64]), ("paper", [])])
def test_only_batched_schedule_has_sub_bag_curriculum(schedule_name, expected_sizes):
    bag = Bag(torch.randn(200, 16), torch.zeros(200, 2))
    settings = replace(
        FeatureTrainingSettings().with_schedule_defaults(schedule_name), tile_share=1
    )
    spec = ARCHITECTURES["mean"]
    network = spec.build_network(ModelShape(16, 2, 1), spec.settings_class())
    examples = [TrainingExample.from_class_index(lambda: [bag], 0)]
    train, schedule = settings.prepare_training(network, examples)
    assert len(train[0].load_bags()[0].features) == 200
    curriculum = schedule.curriculum_examples[:1]
    assert [len(example.load_bags()[0].features) for example in curriculum] == expected_sizes
