"""How many threads each network trains with, and how much memory it needs."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module

import torch
from threadpoolctl import threadpool_limits

from wsitool.training.feature_trainer import MAX_TILES_PER_STEP, FeatureTrainer
from wsitool.training.fit_result import group_rows_by_bag
from wsitool.training.plan import TrainingRun

ACTIVATION_BYTES_PER_TILE = 1e5  # in a training step of MEGT, the largest network on features


def select_single_threaded_runs(runs: Mapping[str, TrainingRun]) -> set[str]:
    """Return the names of the `runs` whose networks are trained with one thread each.

    These are the `FeatureTrainer` runs whose architecture has several networks in `runs`. The
    thread count affects the trained weights, so the choice must not depend on the hardware or on
    which networks are already trained. Other trainers run a CNN or an encoder on all threads.
    """
    architectures = {name: run.first_member.info.architecture for name, run in runs.items()}
    counts = Counter(architectures[name] for name, run in runs.items() for _ in run.members)
    return {
        name
        for name, run in runs.items()
        if counts[architectures[name]] > 1 and isinstance(run.trainer, FeatureTrainer)
    }


@contextmanager
def limit_threads(thread_count: int | None) -> Iterator[None]:
    """Make torch and BLAS use `thread_count` threads. None leaves them unchanged."""
    if thread_count is None:
        yield
        return
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with threadpool_limits(thread_count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)


def estimate_data_bytes(run: TrainingRun) -> float:
    """Estimate the peak memory, in bytes, of the bags and activations of one network of `run`.

    Only the largest slide is loaded. The other tile counts are extrapolated from the file sizes.
    """
    info, cohort = run.first_member
    file_sizes = {
        row.slide: sum(path.stat().st_size for path in run.artifacts[row.slide].paths)
        for row in cohort
    }
    slide_id = max(file_sizes, key=file_sizes.__getitem__)
    scales = run.artifacts[slide_id].load_features(info.scales)[: info.scale_count]
    tile_count = sum(len(scale.values) for scale in scales)
    bag_sizes = [
        sum(file_sizes[row.slide] for row in rows) * tile_count / file_sizes[slide_id]
        for rows in group_rows_by_bag(cohort, info)
    ]
    fp32_bytes = 4 * sum(bag_sizes) * scales[0].values.shape[1]
    batch_tile_count = (
        sum(sorted(bag_sizes)[-info.training["batch"] :]) * info.training["tile_share"]
    )
    step_tile_count = max(*bag_sizes, min(batch_tile_count, MAX_TILES_PER_STEP))
    cache_bytes = min(fp32_bytes, run.trainer.stages.cache_gb * 1e9)
    return float(cache_bytes + ACTIVATION_BYTES_PER_TILE * step_tile_count)


def import_training_modules() -> None:
    """Import `torch._dynamo` in advance. Optimizers import it on first use, which takes seconds."""
    import_module("torch._dynamo")
