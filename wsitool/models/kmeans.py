"""Deterministic k-means clustering."""

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans

SEED = 0
RESTART_COUNT = 4


def compute_kmeans_labels(vectors: NDArray[np.float32], cluster_count: int) -> NDArray[np.int64]:
    """Group the rows of `vectors` [n, d] into at most `cluster_count` clusters; return labels."""
    cluster_count = min(cluster_count, count_distinct_rows(vectors))
    kmeans = KMeans(cluster_count, n_init=RESTART_COUNT, random_state=SEED)
    return np.asarray(kmeans.fit_predict(vectors), np.int64)


def count_distinct_rows(vectors: NDArray[np.float32]) -> int:
    return len({row.tobytes() for row in vectors})
