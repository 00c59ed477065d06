"""Cluster the tiles of one slide with PCA and k-means."""

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA

from wsitool.models.kmeans import SEED, compute_kmeans_labels, count_distinct_rows


def cluster_tiles(
    embeddings: NDArray[np.float32], cluster_count: int, component_count: int
) -> NDArray[np.int64]:
    """Return a cluster index [n] for each row of `embeddings` [n, d].

    There are fewer than `cluster_count` clusters if too few rows are distinct.
    """
    if not np.ptp(embeddings, axis=0).any():
        return np.zeros(len(embeddings), np.int64)
    pca = PCA(min(component_count, len(embeddings) - 1, embeddings.shape[1]), random_state=SEED)
    # Count distinct rows before the PCA projection, whose rounding can make equal rows differ.
    cluster_count = min(cluster_count, count_distinct_rows(embeddings))
    return compute_kmeans_labels(pca.fit(embeddings).transform(embeddings), cluster_count)
