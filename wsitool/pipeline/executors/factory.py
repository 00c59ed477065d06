"""Create the executor for a run's options and hardware."""

import logging
from collections.abc import Callable
from functools import partial

from wsitool.encoders.backend import get_thread_count
from wsitool.options.groups import Execution
from wsitool.pipeline.executors.base import ThreadExecutor
from wsitool.pipeline.executors.batching import BatchingExecutor
from wsitool.pipeline.executors.cooperative import CooperativeExecutor
from wsitool.pipeline.executors.remote import RemoteExecutor, is_worker
from wsitool.utils import hardware
from wsitool.utils.parallel import count_usable_cores, get_slide_concurrency

log = logging.getLogger(__name__)

PROCESS_BYTES = 1e9  # memory of one process for its libraries, one network and its optimizer
MIN_SHORT_ITEMS_PER_WORKER = 500  # fewer would not amortize the worker's startup


def create_remote_executor(
    execution: Execution, use_all_gpus: bool, queue_depth: int = 3
) -> RemoteExecutor | None:
    """Return a Dask or multi-GPU executor, or None if this process should do the work.

    `use_all_gpus` is true if there is work for several GPUs.
    """
    if is_worker():  # a worker never starts further workers
        return None
    if execution.scheduler:
        from wsitool.pipeline.executors.cluster import DaskExecutor

        return DaskExecutor(execution.scheduler)
    if not use_all_gpus or execution.device not in ("auto", "cuda"):
        return None
    if len(gpus := hardware.list_visible_gpus()) < 2:
        return None
    from wsitool.pipeline.executors.processes import ProcessExecutor, make_core_limits

    limits = make_core_limits(max(1, count_usable_cores() // len(gpus)))
    return ProcessExecutor([limits | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus], queue_depth)


def create_cooperative_executor(
    execution: Execution,
    item_count: int,
    estimate_data_bytes: Callable[[], float],
    warm_up: Callable[[], object],
) -> CooperativeExecutor | ThreadExecutor:
    """Return an executor for long single-threaded items on this machine's CPU.

    `estimate_data_bytes` returns the memory that one process needs beyond PROCESS_BYTES.
    """
    process_count = _count_processes(execution, item_count, estimate_data_bytes)
    return (
        CooperativeExecutor(process_count - 1, warm_up) if process_count > 1 else ThreadExecutor()
    )


def create_batching_executor(execution: Execution, item_count: int) -> BatchingExecutor | None:
    """Return an executor for many items of a few milliseconds each on this machine's CPU.

    Return None if one process suffices, or if `execution` selects a cluster or a GPU.
    """
    max_count = min(
        item_count // MIN_SHORT_ITEMS_PER_WORKER, get_slide_concurrency(execution.workers)
    )
    if max_count < 2 or execution.scheduler or not hardware.is_cpu_device(execution.device):
        return None
    if (process_count := _count_processes(execution, max_count, lambda: 0)) == 1:
        return None
    from wsitool.pipeline.executors.processes import ProcessExecutor, make_core_limits

    return BatchingExecutor(partial(ProcessExecutor, [make_core_limits(1)] * process_count))


def _count_processes(
    execution: Execution, max_count: int, estimate_data_bytes: Callable[[], float]
) -> int:
    """Return a count within `max_count`, `execution.workers`, the cores and the free memory."""
    max_count = min(max_count, get_thread_count(execution.workers), count_usable_cores())
    if max_count < 2:
        return 1
    from wsitool.utils import memory

    process_bytes = PROCESS_BYTES + estimate_data_bytes()
    count = max(1, int(memory.get_available_bytes() // process_bytes))
    if count < max_count:
        message = "memory limits the run to %d of %d processes, at about %.1f GB each"
        log.info(message, count, max_count, process_bytes / 1e9)
    return min(count, max_count)


def create_isolated_executor() -> RemoteExecutor:
    """Return an executor with one subprocess, for items that may crash their process."""
    from wsitool.pipeline.executors.processes import ProcessExecutor

    return ProcessExecutor([{}])
