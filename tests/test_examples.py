"""The scripts in examples/ that no tutorial covers."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest
from sklearn.metrics import accuracy_score

import wsitool
from tests.bags import write_labels
from tests.slide_files import make_tissue_image, write_slide
from wsitool.evaluation.prediction_sets import find_prediction_sets

pytestmark = pytest.mark.slow

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def run_script(*command, **stubs):
    """Return the stdout of a Bash script in which shell functions replace the programs in `stubs`.

    `source` is always replaced, so that environment.sh installs nothing.
    """
    bodies = {"source": ":"} | stubs
    functions = {f"BASH_FUNC_{name}%%": f"() {{ {body}; }}" for name, body in bodies.items()}
    return subprocess.check_output(command, env=os.environ | functions, text=True)


@pytest.fixture
def check_training_plan(cli, monkeypatch):
    """Return a function that runs `train` only until it has planned every model."""
    stop = Mock(side_effect=wsitool.SetupError("stopped by the test"))
    monkeypatch.setattr("wsitool.api.train.use_work_directory", stop)

    def check_plan(*arguments):
        assert "stopped by the test" in cli("train", *arguments, status=1).stderr

    return check_plan


@pytest.fixture
def ablation_command(cli, encoder):
    """Write the inputs of prostate_ablations.sh, and return its command line."""
    for index in range(9):
        pixels = make_tissue_image(800, 600, (30, 30, 740, 540), seed=index)
        write_slide(Path(f"slides/s{index}.tif"), pixels, mpp=1)
    write_labels(count=9, label=["benign", "low", "high"])
    for index in range(2):
        cli("tile", f"slides/s{index}.tif", "--preset=prostate", "--images", f"-oimages/{index}")
    epochs = "epochs=0", "pretrain_epochs=1", "screen_frozen_epochs=1", "grade_frozen_epochs=1"
    settings = (f"--set={setting}" for setting in (*epochs, "width=16", "attention_width=8"))
    script = EXAMPLES_DIRECTORY / "prostate_ablations.sh"
    return script, "slides", "labels.csv", "images", "1", "--backbone", encoder, *settings


def record_wsitool_calls(command):
    """Return the arguments of each `wsitool` call in a script, without running those calls."""
    run_script(*command, wsitool='(IFS="|"; echo "$*") >>commands', python=":")
    return [line.split("|") for line in Path("commands").read_text().splitlines()]


def test_ablation_script_plans_every_row(cli, ablation_command, check_training_plan):
    tile_call, *train_calls = record_wsitool_calls(ablation_command)
    cli(*tile_call)
    assert len(train_calls) == 6
    for _, *arguments in train_calls:
        check_training_plan(*arguments)


@pytest.mark.benchmark
def test_ablation_script_trains_distinct_model_per_row(cli, ablation_command):
    for arguments in record_wsitool_calls(ablation_command):
        cli(*arguments)
    rows = pl.read_csv(run_script(*ablation_command, wsitool=":").encode(), separator="\t")
    assert len({wsitool.info(f"ablations/{name}")["id"] for name in rows["model"]}) == 6
    for name, accuracy in rows["model", "accuracy"].iter_rows():
        held_out = pl.read_parquet(f"ablations/{name}/run/predictions.parquet")
        assert accuracy == pytest.approx(accuracy_score(held_out["label"], held_out["prediction"]))


@pytest.fixture
def megt_table_calls(monkeypatch, cohort):
    """Return the arguments of each `wsitool` call that megt_tables.sh prints with DRY_RUN."""
    monkeypatch.setenv("DRY_RUN", "1")
    monkeypatch.setenv("FOLDS", "2")
    labels = pl.read_csv(cohort / "labels.csv").filter(pl.col("label") != "low").head(8)
    labels.write_csv("labels.csv")
    settings = "--set=epochs=1", "--set=width=16", "--set=heads=2", "--set=graph_width=8"
    command = EXAMPLES_DIRECTORY / "megt_tables.sh", cohort / "features", "labels.csv", *settings
    return [line.strip().split("\t") for line in run_script(*command).splitlines()]


def test_megt_table_script_plans_every_model(megt_table_calls, check_training_plan):
    train_calls = [arguments for name, *arguments in megt_table_calls if name == "train"]
    assert len(train_calls) == 13
    for arguments in train_calls:
        check_training_plan(*arguments)


@pytest.mark.benchmark
@pytest.mark.usefixtures("disable_cohort_repetition")
def test_megt_table_script_commands_succeed(cli, megt_table_calls):
    set_counts = []
    for name, *arguments in megt_table_calls:
        if name == "evaluate":
            set_counts.append(len(find_prediction_sets(arguments[: arguments.index("--labels")])))
        if name == "train" or set_counts[-1] == 5:  # the larger reports are slow to plot
            cli(name, *arguments)
    assert set_counts == [14, 5, 9]
    assert pl.read_parquet("tables/2/evaluation/metrics.parquet")["predictions"].n_unique() == 5


def test_slurm_array_covers_every_slide_once(monkeypatch):
    slides = [write_slide(Path(f"slides/{name}.tif")) for name in "abcde"]
    monkeypatch.setenv("SHARDS", "2")
    outputs = []
    for task_id in "12":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task_id)
        outputs.append(run_script(EXAMPLES_DIRECTORY / "slurm_array.sh", "tile", "slides"))
    assert all(outputs)
    expected = [f"tiles/{path.stem}.tiles.parquet" for path in slides]
    assert sorted("".join(outputs).split()) == expected


def test_dask_script_runs_with_fake_slurm(encoder, tmp_path):
    write_slide(Path("slides/a.tif"))
    fake_programs = {
        "sbatch": 'setsid bash -c "$(cat "$1")" >>jobs.log 2>&1 & echo $! | tee -a jobs',
        "scancel": 'kill -9 -- "-$1" || true',
    }
    for name, line in fake_programs.items():
        Path(name).write_text(f"#!/bin/bash\n{line}\n")
        Path(name).chmod(0o755)
    command = [sys.executable, EXAMPLES_DIRECTORY / "dask_slurm.py", "slides", encoder, "lo"]
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    try:
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    finally:
        for job_id in Path("jobs").read_text().split() if Path("jobs").exists() else ():
            with suppress(ProcessLookupError):
                os.killpg(int(job_id), signal.SIGKILL)
    assert run.returncode == 0, run.stderr
    assert "tls://127.0.0.1" in run.stderr
    assert wsitool.info("features/a.features.safetensors")["shapes"]["features@0.5"][1] == 96
