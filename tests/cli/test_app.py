"""The contract that scripts rely on: output streams, exit status and help."""

import csv
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.slide_files import write_slide
from wsitool.cli import console
from wsitool.cli.app import app
from wsitool.encoders.registry import ENCODER_SPECS

COMMAND_NAMES = [command.name for command in app.registered_commands]
WSITOOL_COMMAND = [sys.executable, "-m", "wsitool"]


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_help_ends_with_example(cli, command):
    last_paragraph = cli(command, "--help").stdout.rpartition("╯")[2]
    assert last_paragraph.strip().startswith(f"Example: wsitool {command}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "unused_modules"),
    [(["train", "--help"], {"numpy", "torch"}), (["tile", "a.tif"], {"torch", "matplotlib"})],
)
def test_command_does_not_import_unused_libraries(arguments, unused_modules):
    write_slide(Path("a.tif"))
    command = [sys.executable, "-X", "importtime", "-m", "wsitool", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not unused_modules & {line.rpartition("|")[2].strip() for line in imports.splitlines()}


@pytest.fixture
def failed_run(cli):
    """Return the result of `mask` on slide `a`, which has no resolution, and on slide `b`."""
    write_slide(Path("slides/a.tif"), mpp=None)
    write_slide(Path("slides/b.tif"))
    return cli("mask", "slides", status=1)


def test_failed_slide_does_not_stop_other_slides(failed_run):
    assert failed_run.stdout == "masks/b.mask.safetensors\n"
    assert "error: a: the slide states no resolution" in failed_run.stderr


def test_traceback_is_shown_only_with_debug(cli, failed_run):
    assert "Traceback" not in failed_run.stderr
    assert "Traceback" in cli("mask", "slides", "--debug", status=1).stderr


@pytest.mark.usefixtures("failed_run")
def test_failure_record_exists_until_slide_succeeds(cli):
    record_path = Path("masks/a.mask.failed.json")
    assert "--slide-mpp" in json.loads(record_path.read_text())["cause"]
    cli("mask", "slides", "--allow-failures")
    assert record_path.exists()
    cli("mask", "slides", "--slide-mpp", 0.5)
    assert not record_path.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mask", "mask needs INPUTS"),
        ("mask a.tif --slide-mpp 1000", "--slide-mpp must be between"),
        ("mask a.tif --workers 0", "--workers must be at least 1, got 0"),
        ("mask a.tif --workers 1 --workers 2", "--workers takes one value"),
        ("mask a.tif --scheduler http://node", "--scheduler takes an address"),
        ("mask a.tif --shard 3", "--shard takes I/N"),
        ("mask a.tif --shard 4/3", "I must be at most N"),
        ("mask a.tif -o a.tif", "-o takes a directory"),
        ("tile a.tif --overlap 32", "--overlap (a fraction of the tile) must be between"),
        ("tile a.tif --mag 0", "--mag must be above 0"),
        ("tile a.tif --mpp nan", "scales must be between"),
        ("tile a.tif --preset lung", "choose from megt"),
        ("embed a.tif --device gpu", "--device takes"),
        ("embed a.tif --encoder resnet19", "did you mean"),
        ("train a.tif --labels absent.csv", "absent.csv is not a file"),
        ("train a.tif --labels absent.csv --arch vit", "choose from megt, egt, two-stage"),
        ("train a.tif --labels absent.csv --set k", "KEY=VALUE"),
        ("train a.tif --labels absent.csv --arch abmil --set k=3", "unknown setting 'k'"),
        ("heatmap a.tif --lesion Tumor", "--lesion needs --annotations"),
    ],
)
def test_usage_error_exits_with_status_2_before_writing(cli, arguments, message):
    write_slide(Path("a.tif"))
    result = cli(*shlex.split(arguments), status=2)
    assert message in result.stderr
    assert not result.stdout
    assert [path.name for path in Path().iterdir()] == ["a.tif"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["1", "2"])
def test_piped_path_is_processed_before_next_path_arrives(workers):
    command, pipe = [*WSITOOL_COMMAND, "mask", "-", "--workers", workers], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        for name in "ab":
            print(write_slide(Path(f"{name}.tif")), file=process.stdin, flush=True)
            assert process.stdout.readline() == f"masks/{name}.mask.safetensors\n"
    assert process.returncode == 0


def test_progress_uses_plain_lines_without_terminal(cli, monkeypatch):
    monkeypatch.setattr(console, "PROGRESS_LINE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(console, "MIN_REPORTED_TASK_SECONDS", 0)
    for name in "abc":
        write_slide(Path(f"slides/{name}.tif"))
    stderr = cli("mask", "slides", "--workers", 1).stderr
    assert "\x1b" not in stderr
    lines = stderr.splitlines()
    assert any("mask: 2/3 slides" in line and "slides/s, 0:00" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize(("redirection", "has_bars"), [("> paths", True), ("| cat > paths", False)])
def test_only_last_command_of_pipe_draws_progress_bars(redirection, has_bars):
    environment = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    command = f"{shlex.join(WSITOOL_COMMAND)} mask {write_slide(Path('a.tif'))} {redirection}"
    result = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment)
    assert Path("paths").read_text() == "masks/a.mask.safetensors\n"
    assert ("━" in result.stderr) == has_bars


def test_encoders_lists_every_encoder_with_license(cli):
    rows = list(csv.DictReader(cli("encoders", "--format", "csv").stdout.splitlines()))
    assert [row["name"] for row in rows] == list(ENCODER_SPECS)
    assert all(row["licence"] for row in rows)
