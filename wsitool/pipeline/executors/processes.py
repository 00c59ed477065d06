"""An executor with local worker processes, each with its own environment variables."""

import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from loky import BrokenProcessPool, ProcessPoolExecutor

from wsitool.errors import SetupError, WorkerDiedError
from wsitool.pipeline.executors import remote
from wsitool.pipeline.executors.remote import RemoteExecutor, TaskPayload, TaskResponse
from wsitool.utils.parallel import CORES_VARIABLE

# Disables loky's restart of a worker whose memory grows by 300 MB, as loading an encoder would.
NO_RESTART_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}

# Worker state: a thread that prepares the submitted items, and their futures by item id.
_prepare_executor = ThreadPoolExecutor(1)
_futures_by_item_id: dict[str, Future[Callable[[], TaskResponse]]] = {}


def make_core_limits(core_count: int) -> dict[str, str]:
    """Return the environment variables that limit a worker to `core_count` threads."""
    return dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS", CORES_VARIABLE), str(core_count))


class ProcessExecutor(RemoteExecutor):
    """Runs items in loky workers. `multiprocessing` would rerun the user's script in each one."""

    def __init__(self, environments: Sequence[Mapping[str, str]], queue_depth: int = 1) -> None:
        """Configure one worker for each of `environments`, with `queue_depth` items in flight each.

        With a `queue_depth` of 3, the next item is already prepared when a worker finishes a write.
        """
        self.max_in_flight, self._environments = queue_depth * len(environments), environments
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._write_locks = [threading.Lock() for _ in environments]
        self._free_slots: SimpleQueue[int] = SimpleQueue()
        self._lock, self._is_closed = threading.Lock(), False
        for slot in range(self.max_in_flight):
            self._free_slots.put(slot % len(environments))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._pools:
                self._pools.popitem()[1].shutdown(kill_workers=True)

    def start_workers(self, warm_up: Callable[[], object]) -> None:
        """Start every worker, and wait until each has called `warm_up`."""
        pools = map(self._get_pool, range(len(self._environments)))
        try:
            for future in [self._submit(pool, warm_up) for pool in pools]:
                future.result()
        except BrokenProcessPool as error:
            raise WorkerDiedError from error

    def run_item(self, payload: TaskPayload, item: bytes) -> TaskResponse:
        worker_index, item_id = self._free_slots.get(), uuid.uuid4().hex
        try:
            pool = self._get_pool(worker_index)
            self._submit(pool, _start_item, item_id, payload, item)
            with self._write_locks[worker_index]:
                response: TaskResponse = self._submit(pool, _finish_item, item_id).result()
            return response
        except BrokenProcessPool as error:
            with self._lock:
                if self._pools.get(worker_index) is pool:
                    del self._pools[worker_index]
            raise WorkerDiedError from error
        finally:
            self._free_slots.put(worker_index)

    def _get_pool(self, worker_index: int) -> ProcessPoolExecutor:
        with self._lock:
            if worker_index not in self._pools:
                environment = {**self._environments[worker_index], **NO_RESTART_ENVIRONMENT}
                self._pools[worker_index] = ProcessPoolExecutor(
                    1, initializer=_exit_with_parent, initargs=[os.getpid()], env=environment
                )
            return self._pools[worker_index]

    def _submit(self, pool: ProcessPoolExecutor, *arguments: Any) -> Any:
        with self._lock:
            if self._is_closed:
                raise SetupError("the run was stopped")
            return pool.submit(*arguments)


def _start_item(item_id: str, payload: TaskPayload, item: bytes) -> None:
    _futures_by_item_id[item_id] = _prepare_executor.submit(remote.prepare_task, payload, item)


def _finish_item(item_id: str) -> TaskResponse:
    return _futures_by_item_id.pop(item_id).result()()


def _exit_with_parent(parent_pid: int) -> None:
    """Make this worker ignore Ctrl-C, which its parent handles, and exit when the parent ends."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=poll_parent, daemon=True).start()
