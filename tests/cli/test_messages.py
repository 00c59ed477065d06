"""Standard error stays short, and the log file has everything that it omits."""

import re
import uuid
from pathlib import Path

import pytest
from huggingface_hub import errors

from tests.bags import make_features, run_train, write_bag, write_cohort, write_labels
from tests.slide_files import make_tissue_image, write_slide
from wsitool.cli import console
from wsitool.encoders import hub

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")


def read_full_log(stderr):
    return Path(re.search(r"lists are in (.*)", stderr)[1]).read_text()


def format_tcga_id(index):
    return f"TCGA-AA-{index:04}-01Z-00-DX1.{uuid.UUID(int=index)}"


@pytest.mark.slow
def test_cross_validation_moves_long_lists_to_log_file(cli):
    for index in range(70):  # the first 12 slides have no table row, and 12 rows have no features
        write_bag(f"features/{format_tcga_id(index)}.npy", make_features(index, index % 3))
    slide_ids = [format_tcga_id(index + 12) for index in range(70)]
    write_labels(count=70, slide_id=slide_ids, patient_id=None, label=list("abc"))
    result = run_train(cli, "--folds", 5, "--allow-missing")
    assert result.stdout == "model\n"
    assert len(result.stderr.splitlines()) <= 40
    assert result.stderr.count("TCGA-AA") == 2
    assert "epoch" not in result.stderr
    log_text = read_full_log(result.stderr)
    assert all(format_tcga_id(index) in log_text for index in (*range(12), *range(70, 82)))


def test_progress_line_interval_grows_during_long_run(monkeypatch, capsys):
    monkeypatch.setattr(console.time, "monotonic", lambda: now)
    now, timestamps = 0, range(0, 24 * 3600, 60)
    with console.ConsoleProgress().task("training", len(timestamps), "steps") as advance:
        for now in timestamps:  # noqa: B007
            advance(1)
    assert 8 <= len(capsys.readouterr().err.splitlines()) <= 13


def test_repeated_error_is_printed_once_with_count(cli):
    pixels = make_tissue_image(120, 90, (12, 12, 96, 60))
    for index in range(12):
        write_slide(Path(f"slides/s{index:02}.tif"), pixels, mpp=None)
    Path("slides/broken.svs").write_bytes(b"?")
    stderr = cli("mask", "slides", "--workers", 1, status=1).stderr
    assert stderr.count("states no resolution") == 1
    assert "error: the message about 's00' was repeated for 11 more" in stderr
    assert "error: broken: " in stderr
    assert read_full_log(stderr).count("states no resolution") == 12
    assert cli("mask", "slides", "--verbose", status=1).stderr.count("states no resolution") == 12
    assert "states no resolution" in cli("mask", "slides", "--quiet", status=1).stderr


@pytest.mark.parametrize(("options", "metric"), [([], "accuracy"), (["--value-column=age"], "r")])
def test_verbose_prints_metrics_of_each_epoch(cli, options, metric):
    write_cohort(count=12), write_labels(count=12, age=range(40, 52))
    line_pattern = (
        rf"epoch 2: training loss [\d.]+; validation loss [\d.]+, validation {metric} -?[\d.]+\n"
    )
    assert re.search(line_pattern, run_train(cli, "-v", *options).stderr)


def test_quiet_prints_only_warnings(cli):
    write_cohort(count=12), write_labels(count=12)
    result = run_train(cli, "-q")
    assert result.stdout == "model\n"
    assert all(line.startswith("warning: ") for line in result.stderr.splitlines())


def test_quiet_conflicts_with_verbose(cli):
    assert "not both" in run_train(cli, "-q", "-v", status=2).stderr


@pytest.mark.slow
def test_single_scale_features_error_suggests_architecture(cli, cohort):
    external_arguments = write_cohort(), "--labels", write_labels()
    native_arguments = cohort / "features", "--labels", cohort / "labels.csv", "--scale", 0.5
    for arguments in external_arguments, native_arguments:
        stderr = cli("train", *arguments, status=2).stderr
        assert re.search("megt, the default, reads two scales.* use --arch abmil", stderr)


@pytest.mark.parametrize(("name", "alternative"), [("uni", "ctranspath"), ("ctranspath", "phikon")])
def test_download_error_suggests_ungated_encoder(cli, monkeypatch, name, alternative):
    def raise_forbidden(*_, **__):
        raise errors.LocalEntryNotFoundError("") from OSError("403 Forbidden: None.\nCannot access")

    monkeypatch.setattr(hub, "snapshot_download", raise_forbidden)
    stderr = cli("embed", write_slide(Path("a.tif")), "--encoder", name, status=1).stderr
    assert "(403 Forbidden)" in stderr
    assert f"needs no access: --encoder {alternative}" in stderr
    assert f"--encoder {name}" not in stderr
