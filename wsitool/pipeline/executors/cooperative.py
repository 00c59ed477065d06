"""An executor in which this process and single-threaded worker processes share one queue."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from wsitool.errors import WorkerDiedError, format_error
from wsitool.pipeline.executors.base import Task
from wsitool.pipeline.executors.remote import WORKER_DIED_MESSAGE, open_payload
from wsitool.utils.import_lock import serialize_imports

log = logging.getLogger(__name__)

MIN_QUEUED_CPU_SECONDS = 10.0  # about the startup time of a worker that imports torch
POLL_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class CooperativeExecutor:
    """Runs items in the calling thread, and starts workers if the queued work is long enough.

    A worker takes an item only after its startup, so the calling thread never waits for a worker to
    start. If a worker fails, its item is queued again. An error in the calling thread is raised.
    """

    worker_count: int  # in addition to this process
    warm_up: Callable[[], object]  # a picklable function that each process calls before its items

    def map[Item, Prepared, Result](
        self,
        task: Task[Item, Prepared, Result],
        items: Iterable[Item],
        on_result: Callable[[Item, Result], None],
        output_directory: Path,
    ) -> None:
        """Run `task` for each item, and call `on_result` in this process, in any order."""
        self.warm_up()
        queue = _SharedQueue(items)

        def run_worker(worker_index: int) -> None:
            if not queue.wait_for_backlog(min_length=worker_index + 1):
                return
            from wsitool.pipeline.executors.processes import ProcessExecutor, make_core_limits

            executor = ProcessExecutor([make_core_limits(1)])
            try:
                with closing(executor), open_payload(task, output_directory) as payload:
                    queue.add_stop_callback(executor.close)
                    executor.start_workers(self.warm_up)
                    log.debug("worker %d is ready", worker_index + 1)
                    while queue.run_next(
                        lambda item: on_result(item, executor.dispatch_item(payload, item))
                    ):
                        pass
            except Exception as error:
                if not queue.is_stopped:
                    has_died = isinstance(error, WorkerDiedError)
                    cause = WORKER_DIED_MESSAGE if has_died else format_error(error)
                    log.warning("continuing with one worker fewer: %s", cause)

        def run_locally(item: Item) -> None:
            queue.local_item_count += 1
            on_result(item, task.write(task.prepare(item)))

        with serialize_imports(), ThreadPoolExecutor(self.worker_count) as pool, closing(queue):
            pool.map(run_worker, range(self.worker_count))
            while queue.unfinished_count:
                if not queue.run_next(run_locally):
                    time.sleep(POLL_INTERVAL_SECONDS)


class _SharedQueue[Item]:
    """A thread-safe queue of items, to which an item returns if its handler raises."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items, self._lock, self._stop_event = (
            deque(items),
            threading.Lock(),
            threading.Event(),
        )
        self.unfinished_count, self.local_item_count = len(self._items), 0
        self._stop_callbacks: list[Callable[[], None]] = []
        # Use CPU time: on a busy machine, wall time would overestimate the queued work.
        self._start_cpu_seconds = time.process_time()

    @property
    def is_stopped(self) -> bool:
        return self._stop_event.is_set()

    def run_next(self, handle: Callable[[Item], None]) -> bool:
        """Call `handle` on the first item. Return False if the queue is empty or stopped."""
        with self._lock:
            if self.is_stopped or not self._items:
                return False
            item = self._items.popleft()
        try:
            handle(item)
        except Exception:
            self._items.appendleft(item)
            raise
        with self._lock:
            self.unfinished_count -= 1
        return True

    def wait_for_backlog(self, min_length: int) -> bool:
        """Block until at least `min_length` items are queued, and their estimated CPU time reaches
        MIN_QUEUED_CPU_SECONDS. Return False if the queue is stopped first.
        """
        while not self._stop_event.wait(POLL_INTERVAL_SECONDS):
            cpu_seconds, length = time.process_time() - self._start_cpu_seconds, len(self._items)
            queued_seconds = length * cpu_seconds / max(1, self.local_item_count)
            if length >= min_length and queued_seconds >= MIN_QUEUED_CPU_SECONDS:
                return True
        return False

    def add_stop_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` in `close`, or at once if the queue is already stopped."""
        self._stop_callbacks.append(callback)
        if self.is_stopped:
            callback()

    def close(self) -> None:
        self._stop_event.set()
        for callback in self._stop_callbacks:
            callback()
