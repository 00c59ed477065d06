"""Weighted sums for the metrics. `weights` [samples, rows] has one weight vector per resample."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsitool.targets.base import Floats


def sum_by_group(weights: NDArray[Any], groups: NDArray[np.int64], group_count: int) -> Floats:
    """Sum the weights of each group's rows, giving [samples, group_count]."""
    indices = groups + group_count * np.arange(len(weights))[:, None]
    sums = np.bincount(indices.ravel(), weights.ravel(), len(weights) * group_count)
    return np.asarray(sums, np.float64).reshape(-1, group_count)


@np.errstate(invalid="ignore")
def average_finite(values: Floats) -> Floats:
    """Average each row of `values` [samples, k], skipping NaN. An all-NaN row gives NaN."""
    return np.asarray(np.nansum(values, axis=1) / np.isfinite(values).sum(1))


class DominanceSums:
    """For each query `q`, sums the weights of rows `i < lengths[q]` with a lower rank.

    A row counts fully if `ranks[i] < query_ranks[q]`, and half if the ranks are equal. As in a
    Fenwick tree, each prefix of rows is a union of aligned blocks of 1, 2, 4, ... rows. Each block
    is sorted by rank once, so that each weight vector costs O(n log n).
    """

    def __init__(
        self, ranks: NDArray[np.int64], lengths: NDArray[np.int64], query_ranks: NDArray[np.int64]
    ) -> None:
        from scipy.sparse import csr_array

        rank_count = max(ranks.max(initial=0), query_ranks.max(initial=0)) + 1
        levels = np.arange(len(ranks).bit_length())

        def encode_key(level: Any, block: Any, rank: Any) -> Any:
            return (level * len(ranks) + block) * rank_count + rank

        # Each level has blocks of 2**level rows. Prefixes contain only blocks with an even index.
        level, rows = np.nonzero(np.arange(len(ranks)) >> levels[:, None] & 1 == 0)
        keys = encode_key(level, rows >> level, ranks[rows])
        order = keys.argsort()
        self._rows, keys = rows[order], keys[order]
        level, queries = np.nonzero(lengths >> levels[:, None] & 1)
        block_key = encode_key(level, (lengths[queries] >> level) - 1, 0)
        query_key = block_key + query_ranks[queries]
        columns = keys.searchsorted(np.concatenate([block_key, query_key, query_key + 1]))
        self._differences = csr_array(
            (np.repeat([-1, 0.5, 0.5], len(queries)), (np.tile(queries, 3), columns)),
            shape=(len(lengths), len(keys) + 1),
        )

    def compute(self, weights: Floats) -> Floats:
        """Map `weights` [samples, rows] to the sums [samples, queries]."""
        cumulative = np.cumulative_sum(weights.T[self._rows], axis=0, include_initial=True)
        return np.asarray(self._differences @ cumulative).T
