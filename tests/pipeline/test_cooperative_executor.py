"""The queue that the calling process shares with its worker processes."""

import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from tests.cluster import PROJECT_ROOT
from wsitool.pipeline.executors import cooperative
from wsitool.pipeline.executors.cooperative import CooperativeExecutor

MARKER_PATH = Path("worker.pid")
TIMEOUT_SECONDS = 120


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@dataclass
class HandoverTask:
    """A task whose item 0 blocks the calling process until a worker has started item 1.

    `scenario` selects what happens next: "success", "error", "crash" or "interrupt".
    """

    scenario: str = "success"
    caller_pid: int = field(default_factory=os.getpid)

    def prepare(self, item):
        return item

    def write(self, item):
        if item == 0:
            wait_until(lambda: MARKER_PATH.exists() and MARKER_PATH.read_text())
            if self.scenario == "interrupt":
                raise KeyboardInterrupt
        elif os.getpid() != self.caller_pid:
            MARKER_PATH.write_text(str(os.getpid()))
            if self.scenario == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(TIMEOUT_SECONDS if self.scenario == "interrupt" else 0)
        if item == 1 and self.scenario == "error":
            raise ValueError("item 1 is invalid")
        return os.getpid(), os.environ.get("OMP_NUM_THREADS")


def run_task(task, items=(0, 1)):
    results = []
    CooperativeExecutor(1, os.getpid).map(task, items, lambda *pair: results.append(pair), Path())
    assert sorted(item for item, _ in results) == list(items)
    return dict(results)


@pytest.fixture
def immediate_workers(monkeypatch):
    monkeypatch.setattr(cooperative, "MIN_QUEUED_CPU_SECONDS", 0)
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "7")


def test_short_queue_starts_no_process(monkeypatch):
    pools = []
    monkeypatch.setattr(
        "wsitool.pipeline.executors.processes.ProcessPoolExecutor", lambda *_, **__: pools.append(1)
    )
    monkeypatch.setattr(HandoverTask, "write", lambda *_: time.sleep(0.15))
    run_task(HandoverTask(), range(3))
    assert not pools


@pytest.mark.slow
@pytest.mark.usefixtures("immediate_workers")
class TestWithWorker:
    def test_single_threaded_worker_runs_concurrently_with_caller(self):
        results = run_task(HandoverTask())
        worker_pid = int(MARKER_PATH.read_text())
        assert results == {0: (os.getpid(), "7"), 1: (worker_pid, "1")}
        assert not psutil.pid_exists(worker_pid)

    def test_caller_runs_item_of_crashed_worker(self, caplog):
        assert run_task(HandoverTask("crash"))[1][0] == os.getpid()
        assert "worker process terminated" in caplog.text

    def test_recurring_error_is_raised(self):
        with pytest.raises(ValueError, match="item 1 is invalid"):
            run_task(HandoverTask("error"))

    def test_interrupt_terminates_busy_worker(self, caplog):
        start_time = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            run_task(HandoverTask("interrupt"))
        assert time.monotonic() - start_time < TIMEOUT_SECONDS
        assert not psutil.pid_exists(int(MARKER_PATH.read_text()))
        assert not caplog.text
        assert list(Path().iterdir()) == [MARKER_PATH]
