"""Thread pools with bounded prefetching, and thread-safe cached properties."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from wsitool.utils.import_lock import serialize_imports

CORES_VARIABLE = "WSITOOL_CORES"  # the environment variable that limits a process's core count


class locked_cached_property[Result]:  # noqa: N801
    """A `cached_property` that is computed once even if several threads access it."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, _: type | None = None) -> Result:
        attributes, name = vars(instance), self._compute.__name__
        with attributes.setdefault(f"_{name}_lock", threading.RLock()):
            if name not in attributes:
                attributes[name] = self._compute(instance)
        result: Result = attributes[name]
        return result


class DropCacheOnPickle:
    """A mixin that omits `locked_cached_property` values from pickles; they are recomputed."""

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self).copy()
        for cls in type(self).mro():
            for name, attribute in vars(cls).items():
                if isinstance(attribute, locked_cached_property):
                    state.pop(name, None)
                    state.pop(f"_{name}_lock", None)
        return state


def count_usable_cores() -> int:
    """Return the number of cores that this process may use, which a job scheduler can limit."""
    if core_count := os.environ.get(CORES_VARIABLE):
        return max(1, int(core_count))
    return os.process_cpu_count() or 1


@contextmanager
def _open_thread_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool with imports serialized; on exit, cancel the calls not yet started."""
    with serialize_imports():
        pool = ThreadPoolExecutor(workers)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed on `workers` threads.

    At most `2 * workers` calls are submitted and not yet yielded.
    """
    pending: deque[Future[Result]] = deque()
    with _open_thread_pool(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def get_slide_concurrency(workers: int | None) -> int:
    """Return how many slides to process concurrently: `workers`, or one per core up to 8.

    The default is capped because each slide keeps a low-resolution image in memory.
    """
    return workers or min(count_usable_cores(), 8)


def run_in_threads[Item](
    handle: Callable[[Item], None],
    items: Iterable[Item],
    workers: int,
    abort: Callable[[], None] | None = None,
) -> None:
    """Call `handle` on each of `items`, on `workers` threads.

    Submitted calls continue to run while `items` blocks, for example on standard input. `abort` is
    called after an error or Ctrl-C, and should make the running calls return soon.
    """
    if workers == 1 and abort is None:
        for item in items:
            handle(item)
        return
    free_slots = threading.Semaphore(workers)
    errors: list[BaseException] = []
    stop = abort or (lambda: None)

    def acquire_slot() -> None:
        # With polars' signal handler, Ctrl-C would not interrupt a wait without a timeout.
        while not free_slots.acquire(timeout=0.2):
            pass

    def run_item(item: Item) -> None:
        try:
            handle(item)
        except BaseException as error:
            errors.append(error)
            stop()
        finally:
            free_slots.release()

    with _open_thread_pool(workers) as pool:
        try:
            for item in items:
                acquire_slot()
                if errors:
                    free_slots.release()
                    break
                pool.submit(run_item, item)
            for _ in range(workers):
                acquire_slot()
        except BaseException:
            stop()
            raise
    if errors:
        raise errors[0]
