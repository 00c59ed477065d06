"""Time and memory of a MEGT training step, on a slide of the paper's average size."""

import json
import sys
from dataclasses import replace

import psutil
import torch

from tests.benchmarks.speed.bench import format_comparison
from tests.benchmarks.speed.peers import get_peak_memory_bytes
from tests.networks import TWO_CLASSES
from wsitool.models.base import Bag, ModelShape, TrainingExample
from wsitool.models.registry import ARCHITECTURES
from wsitool.training.feature_trainer import FeatureTrainingSettings
from wsitool.training.loop import fit_network
from wsitool.utils.hardware import Hardware

TILE_COUNTS = 14_627, 4_263


def time_training_step(arch, step_count, tile_counts=TILE_COUNTS):
    """Return the seconds per step of the training loop on whole bags; the best of three epochs."""
    architecture, hardware = ARCHITECTURES[arch], Hardware.from_options()
    bags = [
        Bag(torch.randn(n, 768), torch.zeros(n, 2)) for n in tile_counts[: architecture.scale_count]
    ]
    validation_example = TrainingExample.from_class_index(
        lambda: [Bag(bag.features[:9], bag.centers[:9]) for bag in bags], 0
    )
    network = architecture.build_network(
        ModelShape(768, 2, architecture.scale_count), architecture.settings_class()
    )
    examples = [
        TrainingExample.from_class_index(lambda: bags, index % 2) for index in range(step_count)
    ]
    settings = FeatureTrainingSettings().with_schedule_defaults("paper")
    settings = replace(settings, epochs=3, averaging=2)
    examples, schedule = settings.prepare_training(network, examples)
    epochs = fit_network(network, examples, [validation_example], TWO_CLASSES, schedule, hardware)
    return min(epoch.seconds for epoch in epochs) / step_count


def benchmark_megt(bench):
    lines, _ = bench.time_command(sys.executable, "-m", __name__)
    seconds, gigabytes = json.loads(lines[-1])
    (peer_seconds, peer_gigabytes), _ = bench.run_peer("time_plain_megt_step", *TILE_COUNTS)
    title, name = "MEGT step, 14,627 + 4,263 tiles", "plain fp32 on nystrom-attention"
    yield format_comparison(title, seconds, name, peer_seconds, "s", False)
    yield format_comparison("Its peak memory", gigabytes, name, peer_gigabytes, "GB", False)


def benchmark_transmil(bench):
    seconds, (peer_seconds, _) = (
        time_training_step("transmil", 2, [10_000]),
        bench.run_peer("time_torchmil_step", 10_000),
    )
    yield format_comparison(
        "TransMIL step, 10,000 tiles", seconds, "torchmil", peer_seconds, "s", False
    )


if __name__ == "__main__":
    initial_bytes = psutil.Process().memory_info().rss
    seconds = time_training_step("megt", 2)
    print(json.dumps([seconds, (get_peak_memory_bytes() - initial_bytes) / 1e9]))
