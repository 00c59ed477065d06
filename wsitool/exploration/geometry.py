"""Standardization, nearest neighbors, outlier scores and the 2-D projection of slide vectors."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors

from wsitool.errors import SetupError
from wsitool.exploration.vectors import Vectors

OUTLIER_NEIGHBOR_COUNT = 10
TSNE_COMPONENT_COUNT, PERPLEXITY = 50, 20
MIN_TSNE_SLIDE_COUNT = 50  # with fewer slides t-SNE shows spurious clusters, so PCA is used
MAX_LANDMARK_COUNT = 5000  # t-SNE is superlinear, so it embeds only this many slides (landmarks)
LANDMARK_NEIGHBOR_COUNT = 5


class Standardizer(NamedTuple):
    mean: Vectors
    std: Vectors

    @classmethod
    def fit(cls, vectors: Vectors) -> Self:
        if not np.ptp(vectors, axis=0).any():
            raise SetupError("every slide has the same features, so there is nothing to explore")
        variance = vectors.var(0, dtype=np.float64)
        # The variance floor keeps a nearly constant feature from dominating the distances.
        std = np.sqrt(variance + 0.01 * variance.mean()).astype(np.float32)
        return cls(vectors.mean(0, dtype=np.float64).astype(np.float32), std)

    def transform(self, vectors: Vectors) -> Vectors:
        return (vectors - self.mean) / self.std


class SlideNeighbors(NamedTuple):
    indices: NDArray[np.int64]  # [slides, k], nearest first
    distances: Vectors  # [slides, k], the root mean square of the z-score differences
    outlier_scores: Vectors  # [slides], mean neighbor distance divided by its cohort median


def standardize_vectors(vectors: Vectors) -> Vectors:
    return Standardizer.fit(vectors).transform(vectors)


def find_neighbors(z_scores: Vectors, count: int) -> SlideNeighbors:
    """Find up to `count` nearest neighbors of each row of the [slides, d] `z_scores`."""
    query_count = min(max(count, OUTLIER_NEIGHBOR_COUNT), len(z_scores) - 1)
    distances, indices = NearestNeighbors(n_neighbors=query_count).fit(z_scores).kneighbors()
    distances = (distances / np.sqrt(z_scores.shape[1])).astype(np.float32)
    mean_distances = distances[:, :OUTLIER_NEIGHBOR_COUNT].mean(1)
    # The median is 0 if most slides are duplicates.
    reference_distance = np.median(mean_distances) or mean_distances.mean() or 1
    outlier_scores = mean_distances / reference_distance
    return SlideNeighbors(indices[:, :count], distances[:, :count], outlier_scores)


def fit_pca(z_scores: Vectors, max_component_count: int, seed: int) -> PCA:
    return PCA(min(max_component_count, *z_scores.shape), random_state=seed).fit(z_scores)


def project_to_2d(components: Vectors, seed: int) -> tuple[str, Vectors]:
    """Return the method's name, and [slides, 2] coordinates from the principal `components`."""
    if len(components) < MIN_TSNE_SLIDE_COUNT or components.shape[1] <= 2:
        return "principal components", np.pad(components, ((0, 0), (0, 1)))[:, :2]
    tsne = TSNE(perplexity=PERPLEXITY, max_iter=500, angle=0.8, random_state=seed)
    points = components[:, :TSNE_COMPONENT_COUNT]
    is_landmark = np.random.default_rng(seed).permutation(len(points)) < MAX_LANDMARK_COUNT
    coordinates = np.empty((len(points), 2), points.dtype)
    coordinates[is_landmark] = tsne.fit_transform(points[is_landmark])
    if not is_landmark.all():
        coordinates[~is_landmark] = _interpolate_coordinates(
            points[~is_landmark], points[is_landmark], coordinates[is_landmark]
        )
    return "t-SNE", coordinates


def _interpolate_coordinates(points: Vectors, landmarks: Vectors, coordinates: Vectors) -> Vectors:
    """Return [points, 2]: a weighted mean of the `coordinates` of each point's nearest `landmarks`.

    A landmark's weight decreases with its 2-D distance from the point's nearest landmark, so that a
    point whose neighbors are in two clusters is not placed in the gap between the clusters.
    """
    index = NearestNeighbors(n_neighbors=LANDMARK_NEIGHBOR_COUNT).fit(landmarks)
    distances, indices = index.kneighbors(points)
    positions = coordinates[indices]
    map_distances = np.linalg.norm(positions - positions[:, :1], axis=2)
    weights = 1 / ((1 + map_distances**2) * (distances**2 + 1e-12))  # t-SNE's kernel
    return np.asarray((weights[..., None] * positions).sum(1) / weights.sum(1, keepdims=True))
