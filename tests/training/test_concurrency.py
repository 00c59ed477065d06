"""The threads and processes that train a command's networks."""

import time
from pathlib import Path

import pytest
import torch

from tests.benchmarks.kills import read_outputs
from tests.cluster import PROJECT_ROOT
from wsitool.errors import SetupError
from wsitool.pipeline.executors import cooperative
from wsitool.training import concurrency
from wsitool.training.trainer import Trainer
from wsitool.utils import memory


@pytest.fixture
def train(cli, cohort, monkeypatch):
    """Return a function that runs `train` on a machine with four cores and 100 GB."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("WSITOOL_CORES", "4")
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 100e9)
    command = "train", cohort / "features", "--labels", cohort / "labels.csv", "--arch", "abmil"
    return lambda *options, **keywords: cli(*command, "--set", "epochs=1", *options, **keywords)


@pytest.fixture
def get_concurrency(train, monkeypatch):
    """Return a function that runs `train` until the first network is about to be fitted.

    The function returns the number of processes and the number of torch threads at that point.
    """
    counts = {"processes": 1}

    def fit_member(*_):
        counts["threads"] = torch.get_num_threads()
        raise SetupError("stopped by the test")

    def record_processes(executor, *arguments, run=cooperative.CooperativeExecutor.map):
        counts["processes"] = 1 + executor.worker_count
        run(executor, *arguments)

    def run_train(*options):
        assert "stopped by the test" in train(*options, status=1).stderr
        return counts["processes"], counts["threads"]

    monkeypatch.setattr(Trainer, "fit_member", fit_member)
    monkeypatch.setattr(cooperative.CooperativeExecutor, "map", record_processes)
    with concurrency.limit_threads(2):
        yield run_train
        assert torch.get_num_threads() == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), (1, 2)),
        (("--workers", 1), (1, 1)),
        (("--arch", "mean"), (1, 2)),
        (("--folds", 3), (3, 1)),
        (("--folds", 3, "--workers", 1), (1, 1)),
        (("--folds", 3, "--shard", "1/3"), (1, 1)),
        (("--ensemble", 5, "--workers", 9), (4, 1)),
        (("--search", "width=8,16"), (2, 1)),
    ],
)
def test_options_determine_process_and_thread_counts(get_concurrency, options, expected):
    assert get_concurrency(*options) == expected


def test_omp_num_threads_limits_process_count(get_concurrency, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert get_concurrency("--folds", 3) == (2, 1)


@pytest.mark.parametrize(("gigabytes", "expected"), [(0.1, 1), (2.9, 2)])
def test_memory_limits_process_count(get_concurrency, monkeypatch, gigabytes, expected):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: gigabytes * 1e9)
    assert get_concurrency("--folds", 3) == (expected, 1)


@pytest.mark.parametrize(
    ("entry", "directory", "limit_name", "usage_key"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_available_memory_respects_parent_cgroup(
    monkeypatch, entry, directory, limit_name, usage_key
):
    Path(directory, "step").mkdir(parents=True)
    Path("cgroup").write_text(f"3:cpu,cpuacct:/\n{entry}\n")
    Path(directory, "step", limit_name).write_text("max\n")
    Path(directory, limit_name).write_text("5000\n")
    Path(directory, "memory.stat").write_text(f"file 3000\n{usage_key} 1000\n")
    monkeypatch.setattr(memory, "CGROUP_LIST", Path("cgroup"))
    monkeypatch.setattr(memory, "CGROUP_ROOT", Path())
    assert memory.get_available_bytes() == 4000


@pytest.mark.benchmark
def test_outputs_are_independent_of_worker_count(train, monkeypatch):
    train("--folds", 2, "--workers", 1, "-o", "serial/model")
    fit_member, local_calls = Trainer.fit_member, []

    def fit_after_worker(*arguments):
        deadline = time.monotonic() + 300
        while not any(Path("work/checkpoints").glob("fitted-*")):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        local_calls.append(arguments)
        return fit_member(*arguments)

    monkeypatch.setattr(Trainer, "fit_member", fit_after_worker)
    monkeypatch.setattr(cooperative, "MIN_QUEUED_CPU_SECONDS", 0)
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    stderr = train("--folds", 2, "--workers", 2, "-v", "-o", "parallel/model").stderr
    assert len(local_calls) == 1
    assert stderr.count("lowest validation loss") == 2
    assert read_outputs(Path("parallel/model")) == read_outputs(Path("serial/model"))
    assert not Path("work").exists()
