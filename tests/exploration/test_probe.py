"""Linear probes of a column from slide vectors."""

import numpy as np
from sklearn.covariance import oas

from wsitool.exploration import probe


def test_lda_matches_closed_form_with_pooled_covariance_and_uniform_priors():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [200, 20, 5])
    features = rng.normal(size=(len(labels), 8)) * np.arange(1, 9) + labels[:, None]
    means = np.stack([features[labels == label].mean(0) for label in range(3)])
    precision = np.linalg.inv(oas(features - means[labels], assume_centered=True)[0])
    residuals = features[:, None] - means
    expected = np.einsum("ncd,de,nce->nc", residuals, precision, residuals).argmin(1)
    np.testing.assert_array_equal(probe._predict_with_lda(features, labels, features), expected)


def test_lda_with_one_training_class_predicts_that_class():
    features = np.random.default_rng(0).normal(size=(6, 3))
    assert probe._predict_with_lda(features, np.full(6, 2), features[:2]).tolist() == [2, 2]


def test_classes_of_duplicate_slides_are_separated():
    class_indices = np.arange(30) % 3
    labels, vectors = [f"class {index}" for index in class_indices], np.eye(3)[class_indices]
    result = probe.probe_column("site", labels, vectors, list(map(str, range(30))), 0)
    assert result.value == 1
