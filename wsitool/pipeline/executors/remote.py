"""The protocol between a run and its worker processes, and recovery from a worker's crash."""

import io
import logging
import pickle
import platform
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any, NamedTuple

from wsitool.errors import SetupError, WorkerDiedError
from wsitool.pipeline.executors.base import Task
from wsitool.utils.files import heartbeat_file
from wsitool.utils.parallel import run_in_threads
from wsitool.version import __version__

log = logging.getLogger("wsitool")

WORKER_DIED_MESSAGE = (
    "worker process terminated (out of memory, or a crash in a native library); increase the "
    "job's memory or check the input"
)

# Worker state: the log records of the current item, which are sent back with its result.
_log_records = ContextVar[list[logging.LogRecord] | None]("log_records", default=None)
_load_lock, _write_lock = threading.Lock(), threading.Lock()


class TaskPayload(NamedTuple):
    """A run's pickled task. It is sent with each item, and a worker unpickles it once."""

    task: bytes
    version: str
    heartbeat_path: Path
    log_level: int


class TaskResponse(NamedTuple):
    result: Any
    log_records: Sequence[logging.LogRecord]


class RemoteExecutor:
    """Runs a task in other processes. Subclasses implement the transport."""

    max_in_flight: int

    def close(self) -> None:
        """Abort the items in flight. This is idempotent and thread-safe."""
        raise NotImplementedError

    def run_item(self, payload: TaskPayload, item: bytes) -> TaskResponse:
        """Send one pickled item to a worker. Raise WorkerDiedError if the worker terminates."""
        raise NotImplementedError

    def map[Item, Prepared, Result](
        self,
        task: Task[Item, Prepared, Result],
        items: Iterable[Item],
        on_result: Callable[[Item, Result | WorkerDiedError], None],
        output_directory: Path,
    ) -> None:
        """Run `task` for each item, and call `on_result` in this process, in any order.

        Every worker must have access to `output_directory`. An item whose worker died is retried
        alone at the end, because another item in that worker may have caused the crash.
        """
        retries: list[Item] = []

        def handle_item(item: Item, is_retry: bool = False) -> None:
            try:
                result = self.dispatch_item(payload, item)
            except WorkerDiedError:
                if not is_retry:
                    retries.append(item)
                    return
                result = WorkerDiedError(WORKER_DIED_MESSAGE)
            on_result(item, result)

        with closing(self), open_payload(task, output_directory) as payload:
            run_in_threads(handle_item, items, self.max_in_flight, self.close)
            run_in_threads(partial(handle_item, is_retry=True), retries, 1, self.close)

    def dispatch_item(self, payload: TaskPayload, item: object) -> Any:
        """Run `item` on a worker, log the worker's messages here, and return the result."""
        result, log_records = self.run_item(payload, _serialize(item))
        for record in log_records:
            logging.getLogger(record.name).handle(record)
        return result


@contextmanager
def open_payload(task: object, output_directory: Path) -> Iterator[TaskPayload]:
    """Yield the payload of `task`. A heartbeat file exists in `output_directory` until exit.

    A worker checks for that file to verify that it can access `output_directory`.
    """
    with heartbeat_file(output_directory) as heartbeat:
        log_level = log.getEffectiveLevel()
        yield TaskPayload(_serialize(task), __version__, heartbeat.absolute(), log_level)


class _AbsolutePathPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle paths as absolute, because a worker has its own working directory."""
        return (Path, (str(value.absolute()),)) if isinstance(value, Path) else NotImplemented


def _serialize(value: object) -> bytes:
    _AbsolutePathPickler(content := io.BytesIO()).dump(value)
    return content.getvalue()


# The functions and classes below run in the worker.


def is_worker() -> bool:
    return _log_records.get() is not None


def run_task(payload: TaskPayload, item: bytes) -> TaskResponse:
    """Prepare and write one pickled item."""
    return prepare_task(payload, item)()


def prepare_task(payload: TaskPayload, item: bytes) -> Callable[[], TaskResponse]:
    """Prepare one pickled item, and return the function that writes it.

    The returned function acquires `_write_lock`, because each write uses all the cores.
    """
    if payload.version != __version__:
        raise SetupError(
            f"a worker has wsitool {__version__}, not {payload.version}; install the same version "
            "everywhere"
        )
    if not payload.heartbeat_path.exists():
        raise SetupError(
            f"the worker on {platform.node()} does not see {payload.heartbeat_path.parent}; use "
            "storage that every machine reaches by the same path"
        )
    log.handlers, log.propagate = [_WorkerLogHandler(None)], False  # type: ignore[arg-type]
    log.setLevel(payload.log_level)
    _log_records.set(log_records := list[logging.LogRecord]())
    with _load_lock:
        task = _load_task(payload)
    prepared = task.prepare(pickle.loads(item))

    def write_item() -> TaskResponse:
        _log_records.set(log_records)
        with _write_lock:
            return TaskResponse(task.write(prepared), log_records)

    return write_item


class _WorkerLogHandler(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        if (log_records := _log_records.get()) is not None:
            log_records.append(record)


@lru_cache(3)  # a cluster worker may alternate between the tasks of several piped commands
def _load_task(payload: TaskPayload) -> Any:
    """Unpickle the task. The cached task retains what it has loaded, such as the encoder."""
    return pickle.loads(payload.task)
