import numpy as np
import pytest
from sklearn.covariance import LedoitWolf

from wsitool.inference.ood import OodDetector


def make_embeddings(count, feature_count, seed=0):
    """Return [count, feature_count] embeddings with 8 latent factors and unit noise."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(count, 8)) @ rng.normal(size=(8, feature_count))
    return signal + rng.normal(size=(count, feature_count))


def fit_detector(embeddings):
    return OodDetector.fit(embeddings, list(map(str, range(len(embeddings)))))


def compute_z_scores(embeddings, detector):
    norms = np.linalg.norm(embeddings, axis=1, keepdims=True)
    points = np.hstack([embeddings / norms * np.sqrt(embeddings.shape[1]), np.log(norms)])
    return (points - detector.mean) / detector.std


@pytest.mark.parametrize(("count", "feature_count"), [(400, 64), (60, 1024)])
def test_detector_separates_training_distribution_from_another(count, feature_count):
    embeddings = make_embeddings(count + 500, feature_count)
    detector = fit_detector(embeddings[:count])
    assert (detector.compute_distance(embeddings[count:]) > 1).mean() <= 0.06
    other_embeddings = make_embeddings(100, feature_count, seed=1)
    assert (detector.compute_distance(other_embeddings) > 1).mean() >= 0.7


def test_false_positive_rate_is_low_with_twelve_training_slides():
    embeddings = make_embeddings(512, 96)
    detector = fit_detector(embeddings[:12])
    assert (detector.compute_distance(embeddings[12:]) > 1).mean() <= 0.06
    assert (detector.compute_distance(embeddings[12:] + 10) > 1).all()


def test_full_rank_distance_matches_ledoit_wolf():
    embeddings = make_embeddings(600, 20)
    detector = fit_detector(embeddings[:500])
    z_scores = compute_z_scores(embeddings, detector)
    expected = LedoitWolf().fit(z_scores[:500]).mahalanobis(z_scores[500:])
    ratios = detector.compute_distance(embeddings[500:]) ** 2 / expected
    assert ratios == pytest.approx(ratios[0], rel=1e-6)


def test_stored_axes_cannot_reconstruct_a_training_slide():
    embeddings = make_embeddings(60, feature_count := 1024)
    detector = fit_detector(embeddings)
    z_scores = compute_z_scores(embeddings, detector)
    projections = z_scores @ np.linalg.pinv(detector.axes) @ detector.axes
    assert np.linalg.norm(z_scores - projections, axis=1).min() > 0.2 * np.sqrt(feature_count / 9)


def test_rescaled_embeddings_are_out_of_distribution():
    embeddings = make_embeddings(500, 64) + 5
    assert (fit_detector(embeddings[:400]).compute_distance(embeddings[400:] * 10) > 1).all()
