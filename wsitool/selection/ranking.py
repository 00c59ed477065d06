"""Select the highest-scoring tiles, overall or per cluster (Sec. 3.2 of the prostate paper)."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Scores = NDArray[np.floating]


def compute_blue_ratio(tile: NDArray[np.uint8]) -> float:
    """Return the mean blue ratio (Eq. 2 of the prostate paper) of RGB `tile` [rows, columns, 3].

    The ratio is high where nuclei are dense.
    """
    red, green, blue = np.moveaxis(tile, 2, 0).astype(np.float32)
    return float(np.mean(100 * blue / (1 + red + green) * 256 / (1 + red + green + blue)))


def select_top(scores: Scores, count: int) -> Indices:
    """Return the sorted indices of the `count` highest scores. Ties favor the lower index."""
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def select_top_by_cluster(attention: Scores, clusters: Indices, count: int) -> Indices:
    """Return the sorted indices of `count` tiles: those with the highest attention in each cluster.

    The number of tiles taken from a cluster is proportional to the cluster's mean attention.
    """
    cluster_members = [np.flatnonzero(clusters == cluster) for cluster in np.unique(clusters)]
    sizes = np.array([len(tiles) for tiles in cluster_members])
    quotas = allocate_quotas(
        sizes, np.array([attention[tiles].mean() for tiles in cluster_members]), count
    )
    pairs = zip(cluster_members, quotas, strict=True)
    return np.sort(np.concatenate([tiles[select_top(attention[tiles], n)] for tiles, n in pairs]))


def allocate_quotas(sizes: Indices, weights: Scores, total: int) -> Indices:
    """Divide `total` into integer quotas, proportional to `weights` and at most `sizes`.

    If a cluster's quota exceeds its size, the excess is divided among the other clusters. If their
    weights are all 0, it is divided in proportion to their `sizes`.
    """
    exact_quotas, is_full = sizes.astype(np.float64), np.zeros(len(sizes), bool)
    while not is_full.all():
        free_weights = (weights if weights[~is_full].any() else sizes)[~is_full].astype(np.float64)
        exact_quotas[~is_full] = (total - sizes[is_full].sum()) * (
            free_weights / free_weights.sum()
        )
        if not (exact_quotas > sizes).any():
            break
        is_full |= exact_quotas > sizes
        exact_quotas = np.minimum(exact_quotas, sizes)
    quotas = exact_quotas.astype(np.int64)
    # Round by the largest remainder method.
    quotas[select_top(exact_quotas - quotas, total - int(quotas.sum()))] += 1
    return quotas
