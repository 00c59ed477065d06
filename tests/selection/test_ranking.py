import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsitool.errors import UsageError
from wsitool.recipes import SelectionRecipe
from wsitool.selection.clustering import cluster_tiles
from wsitool.selection.ranking import (
    allocate_quotas,
    compute_blue_ratio,
    select_top,
    select_top_by_cluster,
)


@pytest.mark.parametrize(
    ("sizes", "weights", "total", "expected"),
    [
        ((2, 10, 10, 10), (0.7, 0.15, 0.1, 0.05), 8, (2, 3, 2, 1)),
        ((2, 3, 30), (0.6, 0.3, 0.1), 9, (2, 3, 4)),
        ((2, 10, 20), (1, 0, 0), 8, (2, 2, 4)),
        ((2, 3), (0.9, 0.1), 5, (2, 3)),
    ],
)
def test_quotas_match_worked_examples(sizes, weights, total, expected):
    assert tuple(allocate_quotas(np.array(sizes), np.array(weights, float), total)) == expected


@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 1000), st.sampled_from([1, 40]))
def test_selection_takes_top_tiles_of_each_cluster(tile_count, count, seed, power):
    rng, count = np.random.default_rng(seed), min(tile_count, count)
    attention, clusters = (
        rng.random(tile_count, np.float32) ** power,
        rng.integers(4, size=tile_count),
    )
    selected = select_top_by_cluster(attention, clusters, count)
    assert len(set(selected)) == len(selected) == count
    for omitted_index in set(range(tile_count)) - set(selected):
        selected_in_cluster = selected[clusters[selected] == clusters[omitted_index]]
        assert (attention[selected_in_cluster] >= attention[omitted_index]).all()


def test_cluster_quota_follows_mean_attention_not_size():
    attention, clusters = np.array([0.02] * 30 + [0.04] * 10), np.repeat([0, 1], [30, 10])
    assert np.bincount(clusters[select_top_by_cluster(attention, clusters, 9)]).tolist() == [3, 6]


def test_ties_favor_lower_index():
    assert select_top(np.array([1.0, 3, 1, 3, 1]), 3).tolist() == [0, 1, 3]


def test_blue_ratio_is_the_mean_of_equation_2():
    expected = (100 * 150 / 141 * 256 / 291 + 100 * 255 / 511 * 256 / 766) / 2
    tile = np.array([[[90, 50, 150], [255, 255, 255]]], np.uint8)
    assert compute_blue_ratio(tile) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("cluster_count", "noise"), [(4, 0.1), (3, 0), (1, 0)])
def test_clustering_recovers_simulated_clusters(cluster_count, noise):
    rng = np.random.default_rng(0)
    labels = np.arange(12) % cluster_count
    embeddings = rng.normal(size=(cluster_count, 64))[labels] + noise * rng.normal(size=(12, 64))
    clusters = cluster_tiles(embeddings.astype(np.float32), 4, 32)
    assert len(set(clusters)) == len(set(zip(clusters, labels, strict=True))) == cluster_count


@pytest.mark.parametrize(
    ("budget", "tile_count", "count"),
    [("25%", 200, 50), ("25%", 41, 11), ("25%", 20, 8), ("25%", 5, 5), ("7%", 200, 14), (3, 20, 3)],
)
def test_budget_accepts_count_or_percentage(budget, tile_count, count):
    assert SelectionRecipe(budget=budget).resolve_budget(tile_count) == count


@pytest.mark.parametrize("budget", ["0.25", "0", "0%", "101%", "-3", "many"])
def test_invalid_budget_is_rejected(budget):
    with pytest.raises(UsageError, match="a count such as 32 or a percentage"):
        SelectionRecipe(budget=budget)
