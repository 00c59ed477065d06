"""A damaged or outdated output is computed again, and a failed write names its file."""

import json
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import safetensors.numpy

from tests.bags import run_train, write_cohort, write_labels
from tests.released.write_archive import extract_archive
from tests.slide_files import write_slide
from wsitool.artifacts.versions import ALGORITHM_VERSIONS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("disable_cohort_repetition")]


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_missing_or_truncated_weights_are_trained_again(cli):
    write_cohort(), write_labels(), run_train(cli)
    weights = Path("model/model.safetensors")
    expected = weights.read_bytes()
    for damage_weights in (weights.unlink, lambda: weights.write_bytes(expected[:-100])):
        damage_weights()
        assert "model.safetensors is missing or damaged" in run_train(cli).stderr
        assert weights.read_bytes() == expected


@pytest.mark.parametrize(
    "interrupted_function",
    [
        "wsitool.training.state.TrainingState.restore_best_weights",
        "wsitool.api.train.publish_model",
    ],
)
def test_checkpoint_with_zeroed_data_is_not_resumed(cli, interrupted_function):
    write_cohort(), write_labels()
    with mock.patch(interrupted_function, side_effect=OSError("interrupted")):
        run_train(cli, status=1)
    (checkpoint,) = Path("work/checkpoints").glob("*.safetensors")
    content = checkpoint.read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    checkpoint.write_bytes(content[:data_start].ljust(len(content), b"\0"))
    assert "is damaged; training from the start" in run_train(cli).stderr
    assert not Path("work").exists()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [(["qc"], "a.qc.jpg"), (["mask"], "a.mask.png"), (["tile", "--images"], "a.tiles/")],
)
def test_file_size_limit_error_names_the_file(cli, arguments, name):
    slide = write_slide(Path("a.tif"))
    with limit_file_size(15_000):
        result = cli(*arguments, slide, "-o", "out", status=1)
    assert f"File too large: out/{name}" in result.stderr
    assert not [path for path in Path("out").rglob("*") if path.suffix in (".png", ".jpg")]
    assert "1 done" in cli(*arguments, slide, "-o", "out").stderr


def test_heatmap_tiff_is_replaced_when_truncated_or_unlisted(cli):
    extract_archive(2)
    command = "heatmap", "predictions", "--as", "tiff"
    path = Path(cli(*command).stdout.strip())
    assert "1 up to date" in cli(*command).stderr
    path.write_bytes(path.read_bytes()[:-2000])
    assert "it is damaged" in cli(*command).stderr
    Path("heatmaps/.wsitool-manifest").unlink()  # format 2 wrote no manifest
    cli(*command, "--force")


@pytest.mark.parametrize("format_version", [1, 2])
def test_outdated_tiles_are_recomputed_once_from_the_slide(cli, format_version):
    extract_archive(format_version)
    command = "tile", "masks", "--mpp", 2, "--mpp", 4, "--size", 64
    assert "made by an earlier version of mask" in cli(*command).stderr
    assert "1 up to date" in cli(*command).stderr


def test_format_1_features_are_kept(cli):
    extract_archive(1)
    features = Path("features/s2.features.safetensors").read_bytes()
    assert "1 up to date" in cli("embed", "tiles", "--encoder", "encoder").stderr
    assert Path("features/s2.features.safetensors").read_bytes() == features


def test_outdated_prediction_is_recomputed_once(cli):
    extract_archive(1)
    command = "predict", "features", "--model", "models/megt"
    assert "made by an earlier version of predict" in cli(*command).stderr
    assert "1 up to date" in cli(*command).stderr


def test_incremented_mask_version_recomputes_later_steps(cli, monkeypatch):
    slide = write_slide(Path("a.tif"))
    commands = ["mask", slide], ["tile", "masks"], ["qc", slide]
    for command in commands:
        cli(*command)
    monkeypatch.setitem(ALGORITHM_VERSIONS, "mask", ALGORITHM_VERSIONS["mask"] + 1)
    for command in commands:
        assert "made by an earlier version of mask" in cli(*command).stderr


def test_cohort_with_mixed_versions_and_precisions_is_reported(cli, cohort):
    shutil.copytree(cohort / "features", "features")
    path = Path("features/sample-001.features.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["wsitool"])
    header |= {"format_version": 2, "algorithms": {}, "provenance": {"precision": "fp16"}}
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(path), path, {"wsitool": json.dumps(header)}
    )
    for result in (
        run_train(cli, labels=cohort / "labels.csv"),
        cli("explore", "features", "--like", "sample-002"),
    ):
        assert "mix algorithm versions" in result.stderr
        assert "fp16 for sample-001" in result.stderr
