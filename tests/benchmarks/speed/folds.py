"""Time five-fold training on one core, two cores, and two cores with one busy. Needs Linux."""

import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np

from tests.benchmarks.speed.bench import format_comparison

SLIDE_COUNT, TILE_COUNT, FEATURE_COUNT = 900, 40, 192  # as in the TCGA kidney cohort
EPOCH_COUNT = 8


def write_cohort(directory):
    """Write random features whose mean depends on the label, and `labels.csv`."""
    (directory / "fold-features").mkdir()
    rng, lines = np.random.default_rng(0), ["slide_id,patient_id,label"]
    for index in range(SLIDE_COUNT):
        features = rng.normal(0.02 * (index % 3), size=(TILE_COUNT, FEATURE_COUNT))
        np.save(directory / f"fold-features/s{index}.npy", features.astype(np.float32))
        lines.append(f"s{index},p{index},class{index % 3}")
    (directory / "labels.csv").write_text("\n".join(lines))


@contextmanager
def use_two_cores():
    """Restrict this process and its future children to two cores, and yield their indices."""
    all_cores = os.sched_getaffinity(0)
    assert len(all_cores) >= 2, "this benchmark needs two cores"
    os.sched_setaffinity(0, cores := sorted(all_cores)[:2])
    try:
        yield cores
    finally:
        os.sched_setaffinity(0, all_cores)


@contextmanager
def occupy_core(core):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, [core])
            yield
        finally:
            process.kill()


def benchmark_folds(bench):
    def time_training(name, worker_count):
        return bench.run_wsitool(
            *("train", "fold-features", "--labels", "labels.csv", "--arch", "abmil", "--folds", 5),
            *("--set", f"epochs={EPOCH_COUNT}", "--set", f"patience={EPOCH_COUNT}"),
            *("--device", "cpu", "--workers", worker_count, "-o", name),
        )[1]

    def read_weights(name):
        paths = (bench.directory / name).glob("*.safetensors")
        return {path.name: path.read_bytes() for path in paths}

    write_cohort(bench.directory)
    with use_two_cores() as cores:
        baseline = "one thread", time_training("serial", 1), "s", False
        yield format_comparison("Five folds, two cores", time_training("parallel", 2), *baseline)
        with occupy_core(cores[0]):
            seconds = time_training("busy", 2)
        yield format_comparison("Five folds, one of two cores busy", seconds, *baseline)
    assert read_weights("serial") == read_weights("parallel") == read_weights("busy") != {}
