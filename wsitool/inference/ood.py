"""Out-of-distribution (OOD) detection: whether a slide differs from a model's training slides."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

OOD_TENSOR_PREFIX = "familiarity."
# The tensor name of each field of OodDetector in a model's weights file, in field order.
TENSOR_NAMES = [OOD_TENSOR_PREFIX + name for name in ("mean", "spread", "limit", "axes")]
# With probability CONFIDENCE, the threshold flags at most this fraction of in-distribution slides.
CONFIDENCE, MAX_FALSE_POSITIVE_RATE = 0.9, 0.05
THRESHOLD_MARGIN = 1.25  # with too few slides for that bound, threshold = this × largest distance
FOLD_COUNT = 10
MAX_NORM_Z_SCORE = 4  # a slide is also flagged if its embedding's log norm has a larger |z-score|
# With one principal axis per slide, each training slide could be identified from the stored axes.
MIN_SLIDES_PER_AXIS, MAX_AXES = 4, 256


class OodDetector(NamedTuple):
    """Flags a slide by the Mahalanobis distance of its embedding from the training embeddings.

    The fields are aggregate statistics, which contain no data of any single slide.
    """

    mean: Array
    std: Array
    threshold: Array
    # [k, d] principal axes of the z-scores, each scaled by
    # sqrt(1 - residual_variance / axis_variance). Models of format 1 have none.
    axes: Array | None = None

    @classmethod
    def fit(cls, embeddings: Array, patients: Sequence[str]) -> Self:
        """Fit to `embeddings` [slides, d]. The threshold is cross-validated over `patients`."""
        from scipy.stats import binom

        folds, fold_distances = np.unique(patients, return_inverse=True)[1] % FOLD_COUNT, []
        for fold in np.unique(folds):
            detector = cls._estimate_distribution(embeddings[folds != fold])
            fold_distances.append(detector._compute_mahalanobis(embeddings[folds == fold]))
        distances = np.sort(np.concatenate(fold_distances))
        rank = int(binom.ppf(CONFIDENCE, len(distances), 1 - MAX_FALSE_POSITIVE_RATE))
        quantile = distances[rank] if rank < len(distances) else THRESHOLD_MARGIN * distances[-1]
        threshold = np.array(quantile + 1e-12, np.float32)
        return cls._estimate_distribution(embeddings)._replace(threshold=threshold)

    @classmethod
    def _estimate_distribution(cls, embeddings: Array) -> Self:
        from sklearn.covariance import ledoit_wolf_shrinkage

        points = _to_direction_and_log_norm(embeddings)
        (count, width), variance = points.shape, points.var(0)
        # The variance floor prevents a nearly constant feature from dominating the distance.
        std = np.sqrt(variance + 0.01 * variance.mean() + 1e-12)
        diagonal_detector = cls(points.mean(0), std, np.ones(()), np.empty((0, width)))
        if count < MIN_SLIDES_PER_AXIS or not variance.any():
            return diagonal_detector
        z_scores = diagonal_detector._compute_z_scores(embeddings)
        shrinkage = ledoit_wolf_shrinkage(z_scores, assume_centered=True)
        loadings, singular_values, axes = np.linalg.svd(z_scores, full_matrices=False)
        # Keep only the axes before the first that one slide could dominate, revealing that slide.
        residuals = np.square(loadings * singular_values)[:, ::-1].cumsum(1)[:, ::-1]
        anonymous_axis_count = int(np.cumprod(singular_values**2 > 2 * residuals.max(0)).sum())
        rank = min(anonymous_axis_count, count // MIN_SLIDES_PER_AXIS, MAX_AXES, width - 1)
        eigenvalues = singular_values**2 / count
        axis_variance, residual_variance = (
            (1 - shrinkage) * values + shrinkage * eigenvalues.sum() / width
            for values in (eigenvalues[:rank], eigenvalues[rank:].sum() / (width - rank))
        )
        scales = np.sqrt((1 - residual_variance / axis_variance).clip(0))
        return diagonal_detector._replace(axes=axes[:rank] * scales[:, None])

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any]) -> Self:
        return cls(*(np.asarray(tensors[name]) for name in TENSOR_NAMES if name in tensors))

    def to_tensors(self) -> dict[str, Array]:
        pairs = zip(TENSOR_NAMES, self, strict=True)
        return {name: np.asarray(array, np.float32) for name, array in pairs if array is not None}

    def compute_distance(self, embeddings: Array) -> Array:
        """Return the distance of `embeddings` [..., d], scaled so that a value over 1 is OOD."""
        distance = self._compute_mahalanobis(embeddings) / self.threshold
        if self.axes is not None:
            norm_z_score = self._compute_z_scores(embeddings)[..., -1]
            distance = np.maximum(distance, abs(norm_z_score) / MAX_NORM_Z_SCORE)
        return np.asarray(distance)

    def is_outlier(self, embedding: Array) -> bool:
        """Return whether one slide's `embedding` [d] is out of distribution."""
        return bool(self.compute_distance(embedding) > 1)

    def _compute_z_scores(self, embeddings: Array) -> Array:
        points = embeddings if self.axes is None else _to_direction_and_log_norm(embeddings)
        return np.asarray((points - self.mean) / self.std)

    def _compute_mahalanobis(self, embeddings: Array) -> Array:
        z_scores = self._compute_z_scores(embeddings)
        squares = np.square(z_scores, dtype=np.float64).sum(-1)
        if self.axes is not None:
            squares = squares - np.square(z_scores @ self.axes.T, dtype=np.float64).sum(-1)
        return np.asarray(np.sqrt(np.maximum(squares, 0) / len(self.mean)))


def _to_direction_and_log_norm(embeddings: Array) -> Array:
    """Map [..., d] to [..., d + 1]: the normalized direction, then the log norm.

    The norm depends on how heterogeneous the tissue is. It is separated from the direction so that
    it affects one coordinate of the distance and not all d.
    """
    norms = np.linalg.norm(embeddings, axis=-1, keepdims=True) + 1e-12
    directions = embeddings / norms * math.sqrt(embeddings.shape[-1])
    return np.concatenate([directions, np.log(norms)], axis=-1)
