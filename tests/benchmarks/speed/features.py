"""Time each feature on a small input and a tenfold one, through the command line and Python.

A command-line time is that of a whole process. A Python time is that of one call in a process that
has imported the libraries already.
"""

import shutil
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import wsitool
from tests.bags import write_bag
from tests.benchmarks.speed.heatmaps import write_attention_tables
from wsitool.artifacts.prediction_table import PREDICTIONS_FILE, PredictionTableMetadata
from wsitool.artifacts.tables import write_table
from wsitool.targets.registry import Targets
from wsitool.targets.survival import SurvivalTarget

# The sizes of the small input. The large input has SCALE_FACTOR times as many of each.
SLIDE_COUNT, TILE_COUNT, BAG_COUNT, PREDICTION_COUNT, TABLE_ROW_COUNT = 2, 400, 40, 1_000, 5_000
SCALE_FACTOR = 10
BAG_SHAPE = 40, 192  # tiles and features
CLASSES = "benign", "low", "high"
SURVIVAL_OPTIONS = {"time_column": "months", "event_column": "event"}


class Case(NamedTuple):
    title: str
    command: str
    inputs: list[str]
    options: dict[str, object]


def write_labels(path, row_count, bag_count=0):
    """Write a label table with every kind of target, and return it.

    The first `bag_count` rows have the value `a` in the column `cohort`.
    """
    rng, indices = np.random.default_rng(0), np.arange(row_count)
    grades, follow_up = indices % len(CLASSES), rng.uniform(5, 120, row_count)
    event_times = rng.exponential(50 * np.exp(1 - grades))
    table = pl.DataFrame(
        {
            "slide_id": [f"s{index}" for index in indices],
            "patient_id": [f"p{index}" for index in indices],
            "label": np.array(CLASSES)[grades],
            "score": rng.normal(grades),
            "months": np.minimum(event_times, follow_up),
            "event": (event_times < follow_up).astype(int),
            "age": rng.integers(40, 80, row_count),
            "site": rng.choice([*"ABCD"], row_count),
            "cohort": np.where(indices < bag_count, "a", "b"),
        }
    )
    table.write_csv(path)
    return table


def write_bags(directory, bag_count):
    """Write the features of two encoders, whose mean depends on the class of `write_labels`."""
    rng = np.random.default_rng(0)
    for encoder in "first", "second":
        for index in range(bag_count):
            values = rng.normal(0.1 * (index % len(CLASSES)), size=BAG_SHAPE).astype(np.float32)
            write_bag(directory / encoder / f"s{index}.h5", values, encoder=encoder)


def write_predictions(directory, labels):
    """Write a predictions table of classes and one of survival, for the rows of `labels`."""
    rng, grades = np.random.default_rng(1), np.arange(len(labels)) % len(CLASSES)
    probabilities = 0.6 * rng.dirichlet([1] * 3, len(labels)) + 0.4 * np.eye(3)[grades]
    columns = {f"p_{name}": column for name, column in zip(CLASSES, probabilities.T, strict=True)}
    labels.select("slide_id").with_columns(**columns).write_parquet(directory / "classes.parquet")

    risks, target = rng.normal(grades - 1), SurvivalTarget("months", "event", times=[12, 36, 60])
    columns = {"risk": risks, "risk_group": np.where(risks > 0, "high", "low")}
    columns |= {f"survival_{month}": np.exp(-month / 50 * np.exp(risks)) for month in target.times}
    metadata = PredictionTableMetadata("mean-00000000", "model", Targets((target,)).to_json())
    table = labels.select("slide_id").with_columns(**columns)
    write_table(directory / "survival" / PREDICTIONS_FILE, table, metadata)


def create_cases(bench, factor):
    """Write inputs of `factor` times the small size, and return the cases that read them."""
    directory = Path(tempfile.mkdtemp(dir=bench.directory))
    bag_count = BAG_COUNT * factor
    slides = [bench.create_slide(20, 20, 20, seed=seed) for seed in range(SLIDE_COUNT * factor)]
    slide = bench.create_slide(20 * factor, TILE_COUNT // 20, 20)
    attention_path = write_attention_tables(bench, slide, directory)["a lesion"]
    write_bags(directory, bag_count)
    write_labels(labels := directory / "labels.csv", bag_count)
    write_labels(long_table := directory / "long.csv", TABLE_ROW_COUNT * factor, BAG_COUNT)
    outcomes = directory / "outcomes.csv"
    write_predictions(directory, write_labels(outcomes, PREDICTION_COUNT * factor))
    bags, training = [directory / "first"], {"labels": labels, "arch": "abmil", "set": "epochs=2"}
    training_options = {
        "classes": {},
        "survival": SURVIVAL_OPTIONS,
        "a number": {"value_column": "score"},
        "`--covariate`": {"covariate": ["age", "site"]},
        "`--ordered`": {"ordered": ",".join(CLASSES)},
        "`--tile-labels slide`": {"tile_labels": "slide"},
    }
    return [
        Case("`info`", "info", slides, {}),
        Case("`qc`", "qc", slides, {}),
        Case("`select` by the blue ratio", "select", [slide], {"method": "blue-ratio"}),
        *(
            Case(f"`heatmap --as {name}`", "heatmap", [attention_path], {"as_": name})
            for name in ("png", "html", "geojson", "tiff")
        ),
        Case("`explore --by`", "explore", bags, {"labels": labels, "by": "site"}),
        *(
            Case(f"`train`, {name}", "train", bags, training | options)
            for name, options in training_options.items()
        ),
        Case(
            "`train --concatenate`",
            "train",
            [*bags, directory / "second"],
            training | {"concatenate": True},
        ),
        Case(
            "`train --where`, a long label table",
            "train",
            [directory / f"first/s{index}.h5" for index in range(BAG_COUNT)],
            training | {"labels": long_table, "where": "cohort=a"},
        ),
        Case(
            "`evaluate`, classes", "evaluate", [directory / "classes.parquet"], {"labels": outcomes}
        ),
        Case("`evaluate`, survival", "evaluate", [directory / "survival"], {"labels": outcomes}),
    ]


def create_case_pairs(bench):
    return zip(create_cases(bench, 1), create_cases(bench, SCALE_FACTOR), strict=True)


def time_command_line(bench, case):
    flags = [
        "--" + name.strip("_").replace("_", "-") + ("" if value is True else f"={value}")
        for name, values in _add_output_option(bench, case).items()
        for value in (values if isinstance(values, list) else [values])
    ]
    return bench.run_wsitool(case.command, *case.inputs, *flags)[1]


def time_python_call(bench, case):
    options = _add_output_option(bench, case)
    clock = time.process_time if bench.should_measure_cpu_time else time.perf_counter
    with chdir(bench.directory):
        start_time = clock()
        getattr(wsitool, case.command)(case.inputs, **options, quiet=True)
        return clock() - start_time


def _add_output_option(bench, case):
    """Return the options of `case` with an empty output directory, if its command writes files."""
    shutil.rmtree(output_directory := bench.directory / "output", ignore_errors=True)
    return case.options if case.command == "info" else case.options | {"out": output_directory}


def benchmark_python_calls(bench):
    for cases in create_case_pairs(bench):
        time_python_call(bench, cases[0])  # imports the libraries
        yield _compare_sizes(bench, cases, time_python_call)


def benchmark_command_lines(bench):
    for cases in create_case_pairs(bench):
        yield _compare_sizes(bench, cases, time_command_line)


def _compare_sizes(bench, cases, time_case):
    small_seconds, large_seconds = (time_case(bench, case) for case in cases)
    times = f"small: {small_seconds:.2f} s", f"large: {large_seconds:.2f} s"
    return cases[0].title, *times, f"{large_seconds / small_seconds:.1f}"
