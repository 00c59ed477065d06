"""An executor on a Dask cluster, whose scheduler assigns items and retries them if workers die."""

import logging
import threading
import uuid
from concurrent.futures import CancelledError
from functools import partial
from itertools import count

from wsitool.errors import SetupError, WorkerDiedError, make_missing_extra_error
from wsitool.pipeline.executors.remote import RemoteExecutor, TaskPayload, TaskResponse, run_task

try:
    from distributed import Client, KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError
except ImportError as error:
    raise make_missing_extra_error("--scheduler", "cluster") from error

log = logging.getLogger(__name__)

BACKLOG = 256  # items queued beyond one per worker, so that an adaptive cluster adds workers


class DaskExecutor(RemoteExecutor):
    def __init__(self, address: str) -> None:
        try:
            self._client = Client(address, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise SetupError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        self._address, self._sequence_numbers, self._lock = address, count(), threading.Lock()
        worker_count = len(self._client.nthreads())
        self.max_in_flight = worker_count + BACKLOG
        suffix = "" if worker_count else "; waiting for some"
        log.info("%s has %d workers%s", address, worker_count, suffix)

    def close(self) -> None:
        # If the scheduler is down, the client would log a traceback for each reconnection attempt.
        with self._lock:
            client_log = logging.getLogger("distributed.client")
            client_log.disabled = True
            try:
                self._client.close()
            finally:
                client_log.disabled = False

    def run_item(self, payload: TaskPayload, item: bytes) -> TaskResponse:
        # Submit one partial object, because Dask searches tuple arguments and rebuilds them.
        task, key = partial(run_task, payload, item), f"wsitool-{uuid.uuid4().hex}"
        try:
            future = self._client.submit(task, key=key, priority=-next(self._sequence_numbers))
            response: TaskResponse = future.result()
        except KilledWorker as error:
            raise WorkerDiedError from error
        except (CancelledError, ClosedClientError, CommClosedError) as error:
            raise SetupError(
                f"lost the Dask scheduler at {self._address}; run the command again to continue"
            ) from error
        return response
