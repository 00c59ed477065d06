"""Bootstrap resampling of a cohort's patients, for the confidence bands of curves."""

from collections.abc import Sequence

import numpy as np

from wsitool.targets.base import Floats, MetricFunction

RESAMPLE_COUNT = 1000
MAX_BATCH_ELEMENTS = 100_000  # the size limit of a weight matrix, so that it fits in the CPU cache


def bootstrap_metrics(
    metric_function: MetricFunction, patient_ids: Sequence[str], seed: int
) -> dict[str, Floats]:
    """Evaluate `metric_function` on the cohort (index 0) and on `RESAMPLE_COUNT` resamples.

    `patient_ids` has an item per row. The same `patient_ids` and `seed` give the same resamples,
    so that two models can be compared on each resample.
    """
    unique_ids, patient_indices = np.unique(patient_ids, return_inverse=True)
    patient_count, row_count = len(unique_ids), len(patient_ids)
    rng, batch_size = np.random.default_rng(seed), max(1, MAX_BATCH_ELEMENTS // row_count)
    batches = [metric_function(np.ones((1, row_count)))]
    for start in range(0, RESAMPLE_COUNT, batch_size):
        draws = rng.integers(
            patient_count, size=(min(batch_size, RESAMPLE_COUNT - start), patient_count)
        )
        counts = np.array([np.bincount(draw, minlength=patient_count) for draw in draws], float)
        batches.append(metric_function(counts.take(patient_indices, axis=1)))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
