"""Recovery from a killed process, Ctrl-C and a full disk."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from tests.benchmarks.kills import RESUME_MESSAGE, read_outputs, run_command
from tests.slide_files import write_slide
from wsitool.utils import files


def check_resume_after_kill(cli, arguments, kill_pattern):
    """Kill the command once `kill_pattern` matches, and compare its rerun with a full run."""
    run_command(arguments, Path("killed"), kill_after=0, kill_pattern=kill_pattern)
    with chdir("killed"):
        assert RESUME_MESSAGE.search(cli(*arguments).stderr)
    Path("uninterrupted").mkdir()
    with chdir("uninterrupted"):
        cli(*arguments)
    assert read_outputs(Path("killed")) == read_outputs(Path("uninterrupted"))


@pytest.mark.slow
def test_embed_resumes_after_kill(cli, cohort, encoder):
    slides = sorted((cohort / "slides").iterdir())[:4]
    arguments = "embed", *slides, "--encoder", encoder
    check_resume_after_kill(cli, arguments, "features/*.features.safetensors")


@pytest.mark.benchmark
def test_train_resumes_after_kill(cli, cohort):
    arguments = "train", cohort / "features", "--labels", cohort / "labels.csv", "--arch", "abmil"
    arguments += "--set", "epochs=12", "--set", "patience=12", "--set", "width=32"
    check_resume_after_kill(cli, arguments, "work/checkpoints/*.safetensors")


@pytest.mark.slow
def test_slide_that_crashed_the_run_is_isolated_in_every_rerun():
    for name in ("crash", "next", "other"):
        write_slide(Path(f"slides/{name}.tif"))
    program = """
import wsitool.api.mask, tests.faulty
tests.faulty.FaultyStep.should_use_gpu = lambda *_: False
wsitool.api.mask.MaskStep = tests.faulty.FaultyStep
print(*wsitool.mask("slides", workers=1, allow_failures=True).failures)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", program]
    assert subprocess.run(command, env=environment).returncode == -signal.SIGKILL
    for _ in range(2):
        assert subprocess.check_output(command, env=environment) == b"crash\n"
        assert len(list(Path("masks").glob("*.safetensors"))) == 2
        assert [path.name for path in Path("masks").glob(".*")] == [".wsitool-manifest"]


@pytest.mark.slow
def test_ctrl_c_exits_without_traceback_or_partial_files(cohort):
    command = [sys.executable, "-m", "wsitool", "tile", cohort / "slides", "--images"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate()
    assert (process.returncode, "Traceback" in stderr) == (130, False)
    assert not list(Path("tiles").rglob("*.partial"))


@pytest.mark.slow
def test_ctrl_c_during_finalizer_exits():
    program = """
import signal, time, wsitool
from wsitool.cli.app import main

class Interrupting:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
wsitool.mask = lambda _: [bool(Interrupting()), *(time.sleep(0.01) for _ in range(1000))]
main()
"""
    process = subprocess.run([sys.executable, "-c", program, "mask", "a.tif"], capture_output=True)
    assert (process.returncode, process.stderr.strip()) == (130, b"")


def test_cleanup_removes_only_temp_files_of_dead_processes(tmp_path):
    dead_id, alive_id, remote_id, old_remote_id = (letter * 32 for letter in "abcd")
    owner_by_id = {
        dead_id: f"{files.HOST_ID}-4999999",
        alive_id: f"{files.HOST_ID}-{os.getpid()}",
        remote_id: "0123abcd-1",
        old_remote_id: "0123abcd-1",
        "notes": "draft-1",
    }
    for name, owner in owner_by_id.items():
        (tmp_path / f".{name}.{owner}.partial").touch()
    for name in (old_remote_id, "notes"):
        os.utime(tmp_path / f".{name}.{owner_by_id[name]}.partial", (0, 0))
    files.remove_orphaned_temp_files(tmp_path)
    assert {path.name.split(".")[1] for path in tmp_path.iterdir()} == {
        alive_id,
        remote_id,
        "notes",
    }


@pytest.mark.parametrize("command", ["mask", "tile"])
def test_rerun_completes_after_full_disk(cli, monkeypatch, command):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for name in "ab":
        write_slide(Path(f"slides/{name}.tif"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert cli(command, "slides", "-o", "out", status=1).stderr.count("No space left") == 1
    assert not list(Path("out").iterdir())
    assert "2 done" in cli(command, "slides", "-o", "out").stderr
