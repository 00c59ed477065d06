"""`predict` as a new process: on one slide, and on many small bags.

The comparison is with the checkout that `--baseline` names, which also trains the models so that
both versions can read them. Without `--baseline`, the comparison is with this version on torch.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import polars as pl

from tests.bags import write_bag, write_labels
from tests.benchmarks.speed.bench import ENVIRONMENT, format_comparison
from tests.benchmarks.speed.commands import SMALL_ENCODER

BIOPSY_PATH = "slides/panda-biopsy-gleason-4+3.tiff"  # in $WSITOOL_TEST_DATA
TORCH_SCRIPT = "import torch; from wsitool.cli.app import main; main()"
BAG_COUNT, REPEAT_COUNT = 10_000, 3


def run_version(bench, *arguments, is_baseline=False):
    """Run `wsitool ARGUMENTS` with a private cache, and return its stdout lines and seconds."""
    source = (is_baseline and bench.baseline_checkout) or ENVIRONMENT["PYTHONPATH"]
    variables = f"WSITOOL_CACHE={bench.directory / 'cache'}", f"PYTHONPATH={source}"
    uses_torch = is_baseline and not bench.baseline_checkout
    program = ("-c", TORCH_SCRIPT) if uses_torch else ("-m", "wsitool")
    return bench.time_command("env", *variables, sys.executable, *program, *arguments)


def compare_predictions(bench, title, inputs, model, repeat_count):
    """Yield the shortest times of both versions, and the largest difference in a probability."""
    seconds, probabilities = {}, {}
    for is_baseline in False, True:
        directory, times = bench.directory / "predictions", []
        for _ in range(repeat_count):
            shutil.rmtree(directory, ignore_errors=True)
            arguments = "predict", inputs, "--model", model
            times.append(run_version(bench, *arguments, is_baseline=is_baseline)[1])
        table = pl.read_parquet(directory / "predictions.parquet")
        seconds[is_baseline], probabilities[is_baseline] = min(times), table.select("^p_.*$")
    name = "baseline" if bench.baseline_checkout else "on torch"
    yield format_comparison(title, seconds[False], name, seconds[True], "s", False)
    difference = np.abs((probabilities[False] - probabilities[True]).to_numpy()).max()
    yield "", f"probabilities differ by {difference:.0e}", "", ""


def fill_cache(bench, inputs, model):
    """Run `predict` twice, and return each run's duration in seconds.

    The first run records a cache miss, and the second converts the network and caches it.
    """
    return [run_version(bench, "predict", inputs, "--model", model, "--force")[1] for _ in range(2)]


def benchmark_cold_prediction(bench):
    if not (data_directory := os.environ.get("WSITOOL_TEST_DATA")):
        yield "`predict` with MEGT", "skipped: WSITOOL_TEST_DATA is not set", "", ""
        return
    slide = Path(data_directory, BIOPSY_PATH).resolve()
    run_version(bench, "sample", "sample", "--slides", 9)
    options = "--labels", "sample/labels.csv", "--encoder", SMALL_ENCODER, "--set", "epochs=1"
    run_version(bench, "train", "sample/slides", *options, "-o", "cold", is_baseline=True)
    arguments = "embed", slide, "--encoder", SMALL_ENCODER, "-o", "biopsy"
    (features,), _ = run_version(bench, *arguments, is_baseline=True)
    times = " and ".join(f"{seconds:.1f} s" for seconds in fill_cache(bench, features, "cold"))
    yield "`predict` with MEGT from features, first and second run", times, "", ""
    for title, inputs in ("A later run", features), ("The same from the biopsy", slide):
        yield from compare_predictions(bench, title, inputs, "cold", REPEAT_COUNT)


def benchmark_small_bags(bench):
    """Time `predict` on bags sized like TCGA's HIPT features: 192 features, median 42 tiles."""
    rng = np.random.default_rng(0)
    for index, tile_count in enumerate(rng.lognormal(np.log(42), 0.7, BAG_COUNT).clip(2, 254)):
        values = rng.standard_normal((int(tile_count), 192), np.float32)
        write_bag(bench.directory / f"bags/s{index}.npy", values)
    labels = write_labels(bench.directory / "bags.csv", count=24)
    options = "--labels", labels, "--arch", "abmil", "--set", "epochs=1", "-o", "abmil"
    paths = [f"bags/s{index}.npy" for index in range(24)]
    run_version(bench, "train", *paths, *options, is_baseline=True)
    fill_cache(bench, paths[0], "abmil")
    yield from compare_predictions(bench, f"`predict`, {BAG_COUNT:,} bags", "bags", "abmil", 1)
