"""Shards, one worker process per GPU, and a real Dask cluster on the loopback address."""

import json
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextvars import copy_context
from pathlib import Path
from unittest import mock

import polars as pl
import psutil
import pytest

import wsitool
from tests.benchmarks.kills import read_outputs
from tests.cluster import PROJECT_ROOT, start_local_cluster
from tests.faulty import FaultyStep, MemoryGrowthTask
from tests.planted import write_box_annotations
from tests.slide_files import make_tissue_image, write_slide
from wsitool.artifacts import prediction_table
from wsitool.artifacts.failures import FailureCode, read_failure
from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import Kind
from wsitool.pipeline.executors import factory
from wsitool.pipeline.executors.processes import ProcessExecutor
from wsitool.pipeline.executors.remote import RemoteExecutor, TaskPayload, run_task
from wsitool.pipeline.inputs import find_slides
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.runner import run_step
from wsitool.utils import hardware, memory

WSITOOL_COMMAND = [sys.executable, "-m", "wsitool"]
TRAIN_OPTIONS = "--arch", "abmil,mean", "--folds", 2, "--set", "epochs=2", "--set", "width=16"
SLIDE_COUNT = 16


def write_slides(count, directory="slides"):
    for index in range(count):
        pixels = make_tissue_image(600 + 8 * index, 450, (30, 30, 480, 360), seed=index)
        write_slide(Path(directory, f"s{index:02}.tif"), pixels)
    return Path(directory)


def read_artifacts(directory):
    """Return every file's content, hidden ones included, and the headers of the features."""
    paths = Path(directory).glob("*.features.safetensors")
    return read_outputs(Path(directory)), {path.name: read_header(path) for path in paths}


def run_faulty_step(scheduler=None):
    execution = wsitool.Execution(scheduler=scheduler)
    pipeline = Pipeline(wsitool.Request(), execution, wsitool.Progress())
    return run_step(FaultyStep(pipeline, Path("masks"), False), find_slides("slides", Kind.MASK))


def check_crash_fails_one_slide(scheduler=None):
    write_slides(5).joinpath("s02.tif").rename("slides/crash.tif")
    run = run_faulty_step(scheduler)
    assert sorted(run.artifacts) == ["s00", "s01", "s03", "s04"]
    assert list(run.failures) == ["crash"]
    failure = read_failure(Path("masks/crash.mask.failed.json"))
    assert failure.code is FailureCode.WORKER_DIED
    assert "worker process terminated" in failure.cause


@pytest.fixture(scope="module")
def embed_reference(tmp_path_factory, cli, encoder):
    """An embed command, and its outputs from a single process."""
    directory = tmp_path_factory.mktemp("embed")
    slides = write_slides(SLIDE_COUNT, directory / "slides")
    command = "embed", slides, "--encoder", encoder, "--size", 96
    cli(*command, "-o", directory / "features")
    return command, read_artifacts(directory / "features")


@pytest.fixture(scope="module")
def train_reference(tmp_path_factory, cli, cohort):
    """A train command, and its outputs from a single process."""
    directory = tmp_path_factory.mktemp("train")
    command = "train", cohort / "features", "--labels", cohort / "labels.csv", *TRAIN_OPTIONS
    cli(*command, "-o", directory / "model", "--work-dir", directory / "work")
    return command, read_outputs(directory / "model")


@pytest.fixture
def two_gpus(monkeypatch):
    """Two fake GPU ids. Their workers find no such device, and use the CPU."""
    monkeypatch.setattr(hardware, "list_visible_gpus", lambda: ["70", "71"])
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    with start_local_cluster(tmp_path_factory.mktemp("dask")) as client:
        yield client


@pytest.mark.slow
class TestDask:
    def test_worker_crash_fails_only_its_slide(self, cluster):
        check_crash_fails_one_slide(cluster.scheduler.address)

    def test_embed_survives_killed_worker(self, cluster, embed_reference):
        command, expected = embed_reference
        command = [*WSITOOL_COMMAND, *map(str, command), "--scheduler", cluster.scheduler.address]
        cluster.wait_for_workers(2, 120)
        worker_pid = min(cluster.run(os.getpid).values())
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            lines = [process.stdout.readline()]
            os.kill(worker_pid, signal.SIGKILL)
            assert len(list(Path("features").glob("*.safetensors"))) < SLIDE_COUNT
            lines += process.stdout.readlines()
            stderr = process.stderr.read()
        assert process.returncode == 0, stderr
        assert len(set(lines)) == len(lines) == SLIDE_COUNT
        assert stderr.count(b"encoder tiny on") == 1
        assert read_artifacts("features") == expected


class InProcessExecutor(RemoteExecutor):
    """Pickles tasks and responses as a cluster does, but runs the tasks in this process."""

    max_in_flight = 1

    def close(self):
        pass

    def run_item(self, payload, item):
        log = logging.getLogger("wsitool")  # `run_task` reconfigures this logger
        with mock.patch.multiple(log, handlers=log.handlers, propagate=log.propagate):
            return pickle.loads(pickle.dumps(copy_context().run(run_task, payload, item)))


@pytest.fixture(params=["in-process", pytest.param("dask", marks=pytest.mark.benchmark)])
def scheduler_options(request, monkeypatch):
    """Return `--scheduler` and an address. Each worker of a real cluster must import torch."""
    if request.param == "dask":
        return "--scheduler", request.getfixturevalue("cluster").scheduler.address
    monkeypatch.setattr(
        "wsitool.pipeline.executors.cluster.DaskExecutor", lambda _: InProcessExecutor()
    )
    return "--scheduler", "tcp://127.0.0.1:1"


@pytest.mark.slow
def test_train_matches_single_process(cli, scheduler_options, train_reference):
    command, expected = train_reference
    assert "fold 1" in cli(*command, "-v", *scheduler_options).stderr
    assert read_outputs(Path("model")) == expected
    assert not Path("work").exists()


@pytest.mark.slow
def test_remaining_commands_run_on_workers(cli, scheduler_options, cohort, model):
    shutil.copytree(model, "model")
    write_slides(2)
    assert (
        "no tissue"
        in cli("mask", "slides", *scheduler_options, "--min-stain", 0.9, status=1).stderr
    )
    paths = cli("mask", "slides", *scheduler_options).stdout
    assert len(cli("tile", "-", *scheduler_options, stdin=paths).stdout.split()) == 2
    assert "2 done" in cli("select", "tiles", "--method", "blue-ratio", *scheduler_options).stderr
    features = cohort / "features/sample-001.features.safetensors"
    expected = cli("predict", features, "-o", "local").stdout
    assert cli("predict", features, *scheduler_options).stdout == expected
    assert len(cli("heatmap", features, *scheduler_options).stdout.split()) == 3
    assert "--encoder-weights" in cli("predict", "tiles", *scheduler_options, status=1).stderr


@pytest.mark.slow
def test_gpu_worker_crash_fails_only_its_slide(two_gpus):
    check_crash_fails_one_slide()


@pytest.mark.slow
def test_one_worker_per_gpu_takes_largest_slides_first(two_gpus):
    sizes = {path.stem: path.stat().st_size for path in write_slides(14).iterdir()}
    run_faulty_step()
    calls = list(map(json.loads, Path("masks/calls.jsonl").read_text().splitlines()))
    workers = {(call["gpu"], call["pid"]) for call in calls}
    assert sorted(gpu for gpu, _ in workers) == ["70", "71"]
    largest_slide_ids = sorted(sizes, key=sizes.get)[
        -6:
    ]  # each worker starts with three slides, in any order
    for gpu, pid in workers:
        assert next(call["slide"] for call in calls if call["gpu"] == gpu) in largest_slide_ids
        assert not psutil.pid_exists(pid)


@pytest.mark.slow
def test_worker_is_not_restarted_after_memory_growth(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    pids, executor = [], ProcessExecutor([{}], queue_depth=3)
    executor.map(MemoryGrowthTask(), range(4), lambda _, pid: pids.append(pid), Path())
    assert len(pids) == 4
    assert len(set(pids)) == 1


@pytest.mark.benchmark
def test_gpu_workers_match_single_process(cli, two_gpus, embed_reference):
    command, expected = embed_reference
    if hardware.has_gpu_driver():  # the reference used a real GPU, but these workers use the CPU
        cli(*command, "--device", "cpu", "-o", "on-cpu")
        expected = read_artifacts("on-cpu")
    assert cli(*command, "-v").stderr.count("encoder tiny on") == 2
    assert read_artifacts("features") == expected


@pytest.mark.gpu
def test_visible_gpus_match_torch_device_count():
    import torch

    assert len(set(hardware.list_visible_gpus())) == torch.cuda.device_count()


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_busy_worker_exits_with_parent(signal_number):
    program = """
import pathlib, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
import polars
from tests.faulty import HangingTask
from wsitool.pipeline.executors import factory
from wsitool.pipeline.executors.processes import ProcessExecutor
ProcessExecutor([{}]).map(HangingTask(), [0], print, pathlib.Path())
"""
    command = [sys.executable, "-c", program]
    environment = os.environ | {"PYTHONPATH": str(PROJECT_ROOT)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout.readline() == b"working\n"
        process.send_signal(signal_number)
        # Output ends only when the worker, which inherits the stdout pipe, has exited too.
        assert process.communicate(timeout=60)[0] == b""


@pytest.mark.slow
def test_shards_partition_slides_independent_of_input_order(cli, embed_reference):
    (step, slides, *options), expected = embed_reference
    paths = sorted(slides.iterdir())
    shards = [
        cli(step, *paths[:: (-1) ** index], *options, "--shard", f"{index}/3").stdout.split()
        for index in range(4)
    ]
    assert sorted(shards[0]) == sorted(shards[3])  # shards may be numbered from 0 or from 1
    assert sum(map(len, shards[1:])) == SLIDE_COUNT
    assert min(map(len, shards)) > 2
    assert read_artifacts("features") == expected


@pytest.mark.slow
def test_final_run_joins_folds_trained_by_shards(cli, train_reference):
    command, expected = train_reference
    logs = [cli(*command, "-v", "--shard", f"{index}/3").stderr for index in (1, 2, 3)]
    assert [log.count("epoch 1:") for log in logs] == [2, 1, 1]
    assert not Path("model").exists()
    assert "epoch 1:" not in cli(*command, "-v").stderr
    assert read_outputs(Path("model")) == expected


def test_summary_includes_run_that_finishes_while_it_is_written(cohort, model, monkeypatch):
    first_path, second_path = sorted((cohort / "features").glob("*.safetensors"))[:2]
    write_predictions = prediction_table.write_predictions

    def write_after_second_run(*arguments):
        monkeypatch.setattr(prediction_table, "write_predictions", write_predictions)
        wsitool.predict(second_path, model=model)
        return write_predictions(*arguments)

    monkeypatch.setattr(prediction_table, "write_predictions", write_after_second_run)
    wsitool.predict(first_path, model=model)
    assert len(pl.read_parquet("predictions/predictions.parquet")) == 2


@pytest.mark.benchmark
def test_concurrent_runs_in_one_directory_match_single_run(cli, cohort, model):
    features = sorted((cohort / "features").glob("*.safetensors"))
    with subprocess.Popen(
        [*WSITOOL_COMMAND, "predict", *features[:11], "--model", model]
    ) as process:
        while process.poll() is None and not any(Path().glob("predictions/*.attention.parquet")):
            time.sleep(0.01)
        cli("predict", *features[4:][::-1], "--model", model)
    assert process.returncode == 0
    cli("predict", *features, "--model", model, "-o", "expected")
    assert read_outputs(Path("predictions")) == read_outputs(Path("expected"))


@pytest.mark.parametrize(
    ("version", "message"),
    [(wsitool.__version__, "storage that every machine"), ("0.0", r"not 0\.0")],
)
def test_worker_rejects_unshared_storage_or_other_version(version, message):
    with pytest.raises(wsitool.SetupError, match=message):
        run_task(TaskPayload(b"", version, Path.cwd() / "missing", 0), None)


def test_missing_cluster_extra_reports_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "wsitool.pipeline.executors.cluster", raising=False)
    result = cli("mask", write_slides(1), "--scheduler", "tcp://127.0.0.1:1", status=1)
    assert "pip install 'wsitool[cluster]'" in result.stderr


@pytest.mark.parametrize("option", ["--regions", "--annotations"])
def test_single_annotation_file_rejected_across_shards(cli, option):
    write_box_annotations("one.geojson", Tumor=(0, 0, 300, 300))
    result = cli("heatmap", write_slides(2), option, "one.geojson", "--shard", "1/9999", status=2)
    assert f"{option} takes a directory" in result.stderr


@pytest.mark.slow
def test_crash_in_batch_of_short_tasks_fails_only_its_slide(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("WSITOOL_CORES", "2")
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT))
    monkeypatch.setattr(factory, "MIN_SHORT_ITEMS_PER_WORKER", 2)
    monkeypatch.setattr(hardware, "is_cpu_device", lambda _: True)
    monkeypatch.setattr(FaultyStep, "is_short_task", lambda *_: True)
    check_crash_fails_one_slide()


@pytest.mark.parametrize(
    ("item_count", "options", "expected"),
    [
        (999, {}, None),
        (1_500, {}, 3),
        (10_000, {}, 4),
        (10_000, {"workers": 1}, None),
        (10_000, {"scheduler": "tcp://127.0.0.1:8786"}, None),
    ],
)
def test_item_count_and_options_limit_batch_workers(monkeypatch, item_count, options, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("WSITOOL_CORES", "4")
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 100e9)
    executor = factory.create_batching_executor(
        wsitool.Execution(device="cpu", **options), item_count
    )
    assert (executor and executor.create_executor().max_in_flight) == expected
