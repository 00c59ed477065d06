"""Outputs are never stale or partial, and shareable outputs contain no private data."""

import errno
import fnmatch
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import wsitool
from tests.bags import (
    QUICK_TRAINING_OPTIONS,
    read_prediction_table,
    run_train,
    write_cohort,
    write_labels,
)
from tests.benchmarks.kills import read_outputs
from tests.privacy import find_secrets
from tests.slide_files import write_slide
from wsitool.training.publish import publish_model
from wsitool.utils import files

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
# Runs each command in a forked process, so that the libraries are imported only once.
FORKING_SCRIPT = """
import json, multiprocessing, sys
import sklearn.metrics, sklearn.model_selection, torch._dynamo, wsitool.api.train
from wsitool.cli.app import app

context = multiprocessing.get_context("fork")
processes = [context.Process(target=app, args=[command]) for command in json.loads(sys.argv[1])]
for process in processes:
    process.start()
for process in processes:
    process.join()
print([process.exitcode for process in processes])
"""


@pytest.fixture(autouse=True)
def _write_cohort(_use_temporary_directory):
    write_cohort(suffix=".h5")
    write_labels()


@pytest.mark.slow
def test_heatmap_index_lists_failure_without_local_path(cli):
    run_train(cli)
    write_cohort("Jane Doe", count=2, suffix=".h5", seed=1)
    Path("Jane Doe/broken.h5").write_text("no")
    cli("predict", "Jane Doe", status=1)
    cli("heatmap", "predictions", "--as", "html")
    cli("heatmap", Path("Jane Doe/broken.h5").absolute(), "-o", "heatmaps/direct", status=1)
    assert "Failed: broken: broken.h5 is damaged" in Path("heatmaps/index.html").read_text()
    assert len(list(Path("heatmaps").rglob("*.failed.json"))) == 2
    for path in filter(Path.is_file, Path("heatmaps").rglob("*")):
        assert not re.search(f"Jane |{re.escape(Path.cwd().name)}", path.read_text())


def test_different_benign_class_requires_force(cli):
    run_train(cli, labels=write_labels(label="ab"))
    assert "benign is unset, not a" in run_train(cli, "--benign", "a", status=1).stderr


@pytest.mark.slow
def test_heatmap_rejects_predictions_of_replaced_model(cli):
    run_train(cli)
    cli("predict", "features/s0.h5", "features/s1.h5")
    cli("heatmap", "predictions", "--as", "html")
    run_train(cli, "--seed", 1, "--force")
    cli("predict", "features/s1.h5")
    assert (
        "s0: it was predicted by model"
        in cli("heatmap", "predictions", "--as=html", status=1).stderr
    )
    assert "s0.heatmap.html" not in Path("heatmaps/index.html").read_text()


def test_training_keeps_model_that_another_run_saved_meanwhile(cli, monkeypatch):
    def publish_after_other_run(*arguments):
        monkeypatch.setattr("wsitool.api.train.publish_model", publish_model)
        wsitool.train("features", "labels.csv", arch="mean", set={"epochs": 1}, seed=2)
        other_outputs.update(read_outputs(Path("model")))
        return publish_model(*arguments)

    other_outputs = {}
    monkeypatch.setattr("wsitool.api.train.publish_model", publish_after_other_run)
    assert "another run has meanwhile saved a model" in run_train(cli, status=1).stderr
    assert json.loads(Path("model/model.json").read_text())["seed"] == 2
    assert read_outputs(Path("model")) == other_outputs


@pytest.mark.benchmark
def test_concurrent_trainings_leave_consistent_model():
    arguments = "train", "features", "--labels=labels.csv", *QUICK_TRAINING_OPTIONS
    variants = ["--seed=1"], ["--seed=2"], ["--seed=1", "-o", "twin"]
    commands = json.dumps([[*arguments, *options] for options in variants])
    command = sys.executable, "-c", FORKING_SCRIPT, commands
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    statuses = json.loads(result.stdout.splitlines()[-1])
    assert sorted(statuses[:2]) == [0, 1], result.stderr
    assert statuses[2] == 0, result.stderr
    model_info = json.loads(Path("model/model.json").read_text())
    assert statuses[model_info["seed"] - 1] == 0
    assert set(read_prediction_table("model/run")["model"]) == {model_info["id"]}


@pytest.mark.slow
def test_failed_forced_training_preserves_existing_model(cli, monkeypatch):
    run_train(cli)
    original_outputs, write_bytes = read_outputs(Path("model")), Path.write_bytes

    def write_to_full_disk(path, content):
        if "model" in path.parts and b"familiarity" in content[:2000]:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_to_full_disk)
    run_train(cli, "--seed", 1, "--force", status=1)
    assert read_outputs(Path("model")) == original_outputs


def test_cleanup_keeps_heartbeat_file_of_running_process():
    with files.heartbeat_file(Path("out")) as heartbeat_path:
        os.utime(heartbeat_path, (0, 0))
        files.remove_orphaned_temp_files(Path("out"))
        assert heartbeat_path.exists()


@pytest.mark.slow
def test_tiling_option_preserves_other_preset_settings(cli, cohort, encoder):
    Path("six.csv").write_text("\n".join((cohort / "labels.csv").read_text().split()[:7]))
    options = "--arch=one-stage", "--backbone", encoder, "--min-tissue", 0.5, "--test-fraction=0"
    settings = "--set=epochs=0", "--set=screen_frozen_epochs=1", "--set=width=8", "--stain=none"
    cli("train", cohort / "slides", "--labels", "six.csv", *options, *settings)
    tiling = json.loads(Path("model/model.json").read_text())["recipe"]["tiling"]
    assert tiling == {
        "scales": [1],
        "size": 256,
        "overlap": 0.125,
        "min_tissue": 0.5,
        "skip_blurred": False,
    }
    cli("predict", write_slide(Path("a.tif")), "--size", 256)
    cli("tile", cohort / "slides/sample-001.tiff", "--preset", "prostate")
    cli("embed", "tiles", "--size", 256, "--encoder", encoder, "-o", "embedded")


@pytest.mark.slow
def test_documented_upload_contains_no_patient_ids_or_local_paths(cli):
    write_cohort("named", suffix=".h5", encoder="/home/jdoe/weights/uni.bin")
    write_labels(patient_id="secret{}".format)
    cli("train", "named", "--labels=labels.csv", "--arch=mean,max", *QUICK_TRAINING_OPTIONS[2:])
    (line,) = re.findall(
        r"^hf upload .*", (DOCS_DIRECTORY / "training.md").read_text(), re.MULTILINE
    )
    words = shlex.split(line, comments=True)
    paths = filter(Path.is_file, Path("model").rglob("*"))
    names = [str(path.relative_to("model")) for path in paths]
    excluded_pattern = words[words.index("--exclude") + 1]
    uploaded_names = [name for name in names if not fnmatch.fnmatch(name, excluded_pattern)]
    assert "mean/model.json" in uploaded_names
    assert not any("run/" in name for name in uploaded_names)
    patient_ids = {f"secret{index}" for index in range(24)}
    assert find_secrets(["model/mean/run/splits.parquet"], patient_ids) == patient_ids
    assert not find_secrets(
        [Path("model", name) for name in uploaded_names], [*patient_ids, "jdoe"]
    )
    assert Path("model/.gitignore").read_text() == "run/\n"


def test_documented_dask_worker_has_no_memory_limit():
    from distributed.worker_memory import parse_memory_limit

    (line,) = re.findall(
        r"^dask worker .*",
        (DOCS_DIRECTORY / "scaling.md").read_text().replace("\\\n", ""),
        re.MULTILINE,
    )
    options = dict(zip(line.split(), line.split()[1:], strict=False))
    limit = options.get("--memory-limit", "auto")
    assert parse_memory_limit(limit, int(options["--nthreads"]), 64, logger=None) is None


def test_changed_model_args_count_as_different_encoder(cli, make_encoder):
    encoder_directory, slide = make_encoder(0), write_slide(Path("a.tif"))
    cli("embed", slide, "--encoder", encoder_directory)
    config = json.loads((encoder_directory / "config.json").read_text())
    (encoder_directory / "config.json").write_text(
        json.dumps(config | {"model_args": {"global_pool": "max"}})
    )
    assert "model_args" in cli("embed", slide, "--encoder", encoder_directory, status=1).stderr


@pytest.mark.slow
def test_heatmap_rejects_tiles_outside_slide(cli):
    write_cohort(suffix=".h5", tiles=40)
    run_train(cli, labels=write_labels())
    cli("predict", "features/s1.h5")
    stderr = cli("heatmap", "predictions", write_slide(Path("s1.tif")), status=1).stderr
    assert "tiles lie outside" in stderr


@pytest.mark.slow
@pytest.mark.usefixtures("small_figures")
def test_new_prediction_deletes_stale_heatmap_formats(cli):
    for seed, formats in ((0, "png,html"), (1, "png")):
        run_train(cli, "--seed", seed, "--force")
        cli("predict", "features/s1.h5")
        cli("heatmap", "predictions", "--as", formats)
    assert [path.name for path in Path("heatmaps").glob("s1.*")] == ["s1.heatmap.png"]
    assert "s1.heatmap.html" not in Path("heatmaps/index.html").read_text()
    cli("heatmap", "predictions", "--as", "html")
    cli("heatmap", "predictions", "--as", "png", "--cmap", "jet")
    assert Path("heatmaps/s1.heatmap.html").exists()


def test_saved_config_records_model_from_environment(cli, monkeypatch):
    write_cohort()
    run_train(cli, "-o", "chosen", labels=write_labels())
    monkeypatch.setenv("WSITOOL_MODEL", "chosen")
    cli("predict", "features/s1.npy")
    monkeypatch.delenv("WSITOOL_MODEL")
    cli("predict", "--config", "predictions/predict.config.toml", "-o", "again")
    assert read_prediction_table("again").equals(read_prediction_table())
