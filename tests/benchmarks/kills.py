"""Kill `embed` and `train` at random times, rerun each, and compare with an uninterrupted run."""

import argparse
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import polars as pl
import safetensors.numpy

import wsitool
from wsitool.artifacts.manifest import MANIFEST_NAME
from wsitool.options.groups import CONFIG_SUFFIX

RESUMED, RESTARTED = "resumed", "restarted"
RESUME_MESSAGE = re.compile(r"resuming after| is up to date|\b[1-9]\d* up to date")


def read_outputs(directory):
    """Return {relative path: content} of a command's outputs, without timings and options."""
    outputs = {}
    for path in filter(Path.is_file, directory.rglob("*")):
        if path.name.endswith((CONFIG_SUFFIX, MANIFEST_NAME)):
            continue
        if path.suffix == ".safetensors":
            content = {
                name: array.tobytes() for name, array in safetensors.numpy.load_file(path).items()
            }
        elif path.suffix == ".parquet":
            content = pl.read_parquet(path).drop("seconds", strict=False).rows()
        else:
            content = path.read_bytes()
        outputs[path.relative_to(directory)] = content
    return outputs


def run_command(arguments, directory, kill_after=None, kill_pattern=None):
    """Run wsitool, and return the seconds from its first message to its exit, and its messages.

    The process is killed `kill_after` seconds after its first message. If `kill_pattern` is given,
    both durations start when a file in `directory` first matches that glob pattern.
    """
    directory.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "wsitool", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
        while process.poll() is None and not os.fstat(log.fileno()).st_size:
            time.sleep(0.005)
        while kill_pattern and process.poll() is None and not any(directory.glob(kill_pattern)):
            time.sleep(0.005)
        start_time = time.monotonic()
        try:
            process.wait(kill_after)
        except subprocess.TimeoutExpired:
            process.kill()
        process.wait()
        log.seek(0)
        messages = log.read()
    assert kill_after is not None or process.returncode == 0, messages
    return time.monotonic() - start_time, messages


def count_rerun_outcomes(arguments, work_directory, kill_count, seed=0, kill_pattern=None):
    """Count the reruns that resumed and restarted; each must reproduce the uninterrupted outputs.

    The process is killed when a file matches `kill_pattern` if given, otherwise at a random time.
    """
    seconds, _ = run_command(arguments, work_directory / "uninterrupted")
    expected, rng, outcome_counts = (
        read_outputs(work_directory / "uninterrupted"),
        random.Random(seed),
        Counter(),
    )
    for index in range(kill_count):
        directory = work_directory / "killed"
        delay = 0 if kill_pattern else (index + rng.random()) / kill_count * seconds * 0.9
        run_command(arguments, directory, delay, kill_pattern)
        _, messages = run_command(arguments, directory)
        actual = read_outputs(directory)
        assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
        assert actual == expected, [name for name in actual if actual[name] != expected[name]]
        outcome_counts[RESUMED if RESUME_MESSAGE.search(messages) else RESTARTED] += 1
        shutil.rmtree(directory)
    shutil.rmtree(work_directory / "uninterrupted")
    return dict(outcome_counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        wsitool.sample(work_directory, slides=9)
        embed_arguments = (
            "embed",
            work_directory / "slides",
            "--encoder",
            "resnet18.a1_in1k",
            "--mpp",
            2,
            "--mpp",
            4,
        )
        print(
            "embed:",
            count_rerun_outcomes(embed_arguments, work_directory, args.kills // 2),
            flush=True,
        )
        run_command(embed_arguments, work_directory)
        train_arguments = (
            "train",
            work_directory / "features",
            "--labels",
            work_directory / "labels.csv",
        )
        train_arguments += "--arch", "egt", "--set", "width=64", "--set", "epochs=40"
        print(
            "train:",
            count_rerun_outcomes(train_arguments, work_directory, args.kills - args.kills // 2),
        )


if __name__ == "__main__":
    main()
