"""Benchmark wsitool and its peers in one run, and print a Markdown table.

    python -m venv /tmp/peer
    /tmp/peer/bin/pip install lazyslide fastslide nystrom-attention torchmil
    python -m tests.benchmarks.speed --peer /tmp/peer/bin/python [PART]...

On a machine with CUDA the default parts are those named gpu, which need no peer and no network.
"""

import argparse
import tempfile
from pathlib import Path

from tests.benchmarks.speed import (
    commands,
    embedding,
    features,
    folds,
    gpu,
    heatmaps,
    masks,
    prediction,
    reading,
    runner,
    screening,
    training,
)
from tests.benchmarks.speed.bench import BenchmarkContext

PARTS = {
    "read": reading.benchmark_reading,
    "resnet": embedding.benchmark_resnet,
    "vit": embedding.benchmark_vit,
    "ctranspath": embedding.benchmark_ctranspath,
    "screening": screening.benchmark_screening,
    "cosine": embedding.benchmark_cosine,
    "steady": embedding.benchmark_steady,
    "megt": training.benchmark_megt,
    "transmil": training.benchmark_transmil,
    "folds": folds.benchmark_folds,
    "features-python": features.benchmark_python_calls,
    "features-cli": features.benchmark_command_lines,
    "heatmap": heatmaps.benchmark_heatmaps,
    "runner": runner.benchmark_runner,
    "tile": masks.benchmark_tile,
    "real-tile": masks.benchmark_real_tile,
    "glass": masks.benchmark_glass,
    "qc": masks.benchmark_qc,
    "commands": commands.benchmark_startup,
    "cold": prediction.benchmark_cold_prediction,
    "bags": prediction.benchmark_small_bags,
    "growth": commands.benchmark_growth,
    "gpu-steady": gpu.benchmark_steady,
    "gpu-process": gpu.benchmark_process,
    "gpu-step": gpu.benchmark_step,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--peer", help="a Python interpreter with the peers installed")
    parser.add_argument(
        "--histoqc", help="a Python interpreter with HistoQC, as docs/performance.md describes"
    )
    parser.add_argument(
        "--baseline",
        type=lambda text: Path(text).resolve(),
        help="an earlier checkout to compare with",
    )
    parser.add_argument(
        "--cpu-seconds",
        action="store_true",
        help="for a busy machine: give each timed process one thread, and count its CPU time",
    )
    args = parser.parse_args()
    parts = args.parts or [name for name in PARTS if name.startswith("gpu") == gpu.HAS_CUDA]
    print("| Work | wsitool | Beside | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        bench = BenchmarkContext(
            Path(directory), args.peer, args.cpu_seconds, args.histoqc, args.baseline
        )
        for part in parts:
            for row in PARTS[part](bench):
                print("|", " | ".join(row), "|", flush=True)


main()
