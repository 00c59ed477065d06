import numpy as np
import pytest
from scipy.spatial import cKDTree
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from wsitool.selection.smoothing import compute_default_map, interpolate_map

COORDINATES = np.indices((60, 50)).reshape(2, -1).T.astype(float)


def simulate_attention(is_lesion, log_ratio):
    weights = np.exp(np.random.default_rng(0).normal(size=len(COORDINATES)) + log_ratio * is_lesion)
    return (weights / weights.sum()).astype(np.float32)


def test_default_map_matches_documented_formula():
    coordinates, rng = COORDINATES[COORDINATES.max(1) < 3], np.random.default_rng(0)
    attention, evidence = rng.dirichlet(np.ones(9)), rng.normal(size=9)
    weights = np.exp(-np.square(coordinates[:, None] - coordinates).sum(2) / (2 * 0.7**2))
    scores = weights @ (np.log(attention) + evidence) / weights.sum(1)
    expected = np.exp(scores / (3 * scores.std()))
    assert compute_default_map(attention, evidence, coordinates) == pytest.approx(
        expected / expected.sum()
    )


def test_smoothing_raises_auc_for_wide_lesion():
    is_lesion = np.hypot(*(COORDINATES - 20).T) < 12
    attention = simulate_attention(is_lesion, 1)
    assert roc_auc_score(is_lesion, attention) < 0.8
    assert roc_auc_score(is_lesion, compute_default_map(attention, 0, COORDINATES)) > 0.94


def test_one_tile_lesion_remains_the_maximum():
    is_lesion = np.arange(len(COORDINATES)) == 1234
    assert compute_default_map(simulate_attention(is_lesion, 8), 0, COORDINATES).argmax() == 1234


@pytest.mark.parametrize("count", [1, 2, 40])
def test_constant_attention_gives_constant_map(count):
    attention = np.full(count, 1 / count, np.float32)
    attention[0] = np.nextafter(attention[0], np.float32(0))
    assert np.ptp(compute_default_map(attention, 0, COORDINATES[:count])) == 0


def test_map_without_coordinates_preserves_ranking():
    weights = compute_default_map(np.array([0, 0.3, 0.1, 0.6]), 0, None)
    assert weights.argsort().tolist() == [0, 2, 1, 3]
    assert weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("count", [2, 30, 900])
def test_smoothing_uses_the_21_nearest_tiles(count):
    rng = np.random.default_rng(0)
    coordinates, attention = rng.random((count, 2)) * count**0.5 / 2, rng.dirichlet(np.ones(count))
    distances, neighbors = cKDTree(coordinates).query(coordinates, min(21, count))
    weights = np.exp(-np.square(distances / 0.7) / 2)
    scores = np.average(np.log(attention)[neighbors], axis=1, weights=weights)
    actual = compute_default_map(attention, 0, coordinates)
    assert actual == pytest.approx(softmax(scores / (3 * scores.std())))


def test_interpolated_map_ranks_children_by_parent_then_by_neighbor():
    """Three tiles in a row have 4 × 4 children each."""
    centers = np.array([[0.5, 0.5], [1.5, 0.5], [2.5, 0.5]])
    child_centers = (np.indices((12, 4)).reshape(2, -1).T + 0.5) / 4
    weights = interpolate_map(np.array([0.1, 0.6, 0.3]), centers, child_centers, np.ones(48))
    weights = weights.reshape(3, 4, 4)
    assert weights.sum() == pytest.approx(1)
    assert weights[1].min() > weights[2].max() > weights[2].min() > weights[0].max()
    assert weights[1, 3].min() > weights[1, 0].max()


def test_interpolation_ranks_half_glass_tiles_last_within_their_parent():
    centers = np.array([[0.5, 0.5], [1.5, 0.5]])
    child_centers = (np.indices((8, 4)).reshape(2, -1).T + 0.5) / 4
    tissue_fractions = np.where(child_centers[:, 0] < 0.25, 0.55, 1)
    weights = interpolate_map(np.array([0.7, 0.3]), centers, child_centers, tissue_fractions)
    rows = weights.reshape(8, 4)
    assert rows[1:4].min() > rows[0].max() > rows[4:].max()
