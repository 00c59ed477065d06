"""A real Dask cluster that listens only on the loopback address."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from distributed import Client

PROJECT_ROOT = Path(__file__).parents[1]


@contextmanager
def start_local_cluster(directory):
    """Start a scheduler and two workers in `directory`, and yield a client."""
    scheduler_file = directory / "scheduler.json"
    options = ["--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", scheduler_file]
    options += "--dashboard-address", "127.0.0.1:0"
    environment_overrides = {
        "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1",
        # The profiler and the event loop monitor use CPU time even while the cluster is idle.
        "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
        "PYTHONPATH": str(PROJECT_ROOT),
    }
    worker_arguments = "worker", "--nthreads", "1", "--local-directory", directory
    with ExitStack() as stack, (directory / "dask.log").open("w") as log:
        for arguments in (("scheduler", "--port", "0"), worker_arguments, worker_arguments):
            command = [sys.executable, "-m", "dask", *arguments, *options]
            process = stack.enter_context(
                subprocess.Popen(
                    command,
                    cwd=directory,
                    env=os.environ | environment_overrides,
                    stderr=log,
                    process_group=0,
                )
            )
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        client = stack.enter_context(
            Client(scheduler_file=str(scheduler_file), set_as_default=False)
        )
        client.wait_for_workers(2, 120)
        yield client
