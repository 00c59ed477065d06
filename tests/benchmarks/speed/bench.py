"""Shared benchmark helpers: generated slides, encoders with random weights, and timing."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from tests.benchmarks.speed.slides import write_svs
from wsitool.encoders.network import build_timm_model
from wsitool.encoders.registry import ENCODER_SPECS, IMAGENET

# Importing wsitool sets THP_MEM_ALLOC_ENABLE, which speeds up any torch program. Peers inherit it.
# An installed package has cached bytecode, so the timed processes must be able to write it.
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(__file__).parents[3]),
    "PYTHONDONTWRITEBYTECODE": "",
}
TILE_SIZE, MPP = 256, 0.5
TILING_OPTIONS = "--size", TILE_SIZE, "--mpp", MPP


@dataclass
class BenchmarkContext:
    directory: Path
    peer_python: str | None
    should_measure_cpu_time: bool = False
    histoqc_python: str | None = None
    baseline_checkout: Path | None = None

    def create_slide(self, column_count, row_count, objective=40, codec="jpeg", seed=0):
        """Return the path of a slide whose tissue is `column_count` × `row_count` tiles."""
        path = self.directory / f"slides/{column_count}x{row_count}-{objective}x-{codec}-{seed}.svs"
        if not path.exists():
            footprint = TILE_SIZE * objective // 20
            write_svs(
                path, (column_count * footprint, row_count * footprint), objective, codec, seed
            )
        return path

    def create_random_encoder(self, architecture, **model_args):
        """Write an encoder with random weights, and return the command-line options that select it.

        `architecture` is a timm architecture or the name of a registered encoder.
        """
        spec, directory = ENCODER_SPECS.get(architecture), self.directory / architecture
        preprocessing = {"input_size": [3, 224, 224], "mean": IMAGENET.mean, "std": IMAGENET.std}
        config = {
            "architecture": spec.architecture if spec else architecture,
            "model_args": model_args,
        }
        if not directory.exists():
            directory.mkdir()
            torch.manual_seed(0)  # identical weights let later runs reuse the cached OpenVINO model
            network = build_timm_model(config, spec.arguments if spec else {})
            safetensors.torch.save_file(network.state_dict(), directory / "model.safetensors")
            (directory / "config.json").write_text(
                json.dumps(config | {"pretrained_cfg": preprocessing})
            )
        return "--encoder", architecture if spec else directory, "--encoder-weights", directory

    def run_wsitool(self, *arguments):
        """Run `wsitool ARGUMENTS`, and return its stdout lines and its duration in seconds."""
        return self.time_command(sys.executable, "-m", "wsitool", *arguments)

    def run_peer(self, function_name, *arguments):
        """Run a function of `peers.py` in a subprocess; return its result and elapsed seconds."""
        assert self.peer_python, "this benchmark needs --peer"
        script = Path(__file__).with_name("peers.py")
        lines, seconds = self.time_command(self.peer_python, script, function_name, *arguments)
        return json.loads(lines[-1]), seconds

    def time_command(self, *command):
        clock = _get_children_cpu_seconds if self.should_measure_cpu_time else time.perf_counter
        thread_environment = {"OMP_NUM_THREADS": "1"} if self.should_measure_cpu_time else {}
        start_time = clock()
        process = subprocess.run(
            list(map(str, command)),
            cwd=self.directory,
            env=ENVIRONMENT | thread_environment,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.splitlines(), clock() - start_time


def _get_children_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def format_comparison(title, value, baseline_name, baseline_value, unit, higher_is_better=True):
    ratio = value / baseline_value if higher_is_better else baseline_value / value
    return title, f"{value:,.4g} {unit}", f"{baseline_name}: {baseline_value:,.4g}", f"{ratio:.2f}"
