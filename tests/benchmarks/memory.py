"""Measure the peak resident memory of each command on slides of the largest realistic sizes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import wsitool
from tests.benchmarks.speed.bench import BenchmarkContext
from tests.benchmarks.speed.slides import MARGIN, write_svs


def measure_command(directory, *arguments):
    start_time, command = time.monotonic(), [sys.executable, "-m", "wsitool", *map(str, arguments)]
    process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds, peak_gb = time.monotonic() - start_time, usage.ru_maxrss * 1024 / 1e9
    print(f"{arguments[0]} {arguments[1]}: {peak_gb:.2f} GB, {seconds:.0f} s", flush=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_svs(
            directory / "flat.svs", (40_000 - 2 * MARGIN, 30_000 - 2 * MARGIN), downsamples=(1,)
        )
        write_svs(directory / "huge.svs", (100_000 - 2 * MARGIN, 80_000 - 2 * MARGIN), objective=20)
        # With depth 1, a CPU embeds 90,000 tiles in minutes. The feature size is CTransPath's.
        encoder = BenchmarkContext(directory, None).create_random_encoder(
            "vit_base_patch32_224", depth=1, mlp_ratio=0.1, patch_size=56
        )
        wsitool.sample(directory, slides=9)
        measure_command(
            directory, "train", "slides", "--labels", "labels.csv", "--set", "epochs=1", *encoder
        )
        measure_command(directory, "mask", "flat.svs", "-o", "flat")
        measure_command(directory, "mask", "huge.svs")
        measure_command(directory, "tile", "masks")
        measure_command(directory, "embed", "tiles", *encoder)
        measure_command(directory, "predict", "features")
        measure_command(directory, "heatmap", "predictions")


if __name__ == "__main__":
    main()
