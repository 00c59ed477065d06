"""Time a fine-tuning epoch of each stage with VGG11-BN against the paper's fp32 implementation.

Weights and pixels are random. An epoch trains on four slides and validates on one, from decoded
tiles in memory. With --tiles N, only wsitool runs, for one step, to measure its peak memory.
"""

import argparse
import resource
import time

import torch
from torch.nn import functional

from tests.networks import TWO_CLASSES, make_pixel_examples
from tests.reference_prostate import ReferenceStage, build_stage
from wsitool.models.base import sample_keep_mask
from wsitool.options.groups import Stages
from wsitool.training.loop import fit_network
from wsitool.training.stage_schedule import PixelTrainingSettings, StageTrainingData
from wsitool.utils.hardware import Hardware
from wsitool.utils.progress import SILENT_PROGRESS

STAGES = {"screen": (128, 200), "grader": (256, 50)}  # tile size, tiles per slide


def time_wsitool_epochs(stage, train, val, hardware, epochs):
    """Return the seconds per epoch, and the seconds of the one-time cache setup."""
    data = StageTrainingData(stage, train, val, Stages.cache_gb * 1e9, hardware, SILENT_PROGRESS)
    schedule = data.build_schedule(
        PixelTrainingSettings(screen_frozen_epochs=0, epochs=epochs), False
    )
    start_time = time.perf_counter()
    seconds = [
        epoch.seconds
        for epoch in fit_network(stage, data.train, data.val, TWO_CLASSES, schedule, hardware)
    ]
    epoch_seconds = sum(seconds) / epochs if hardware.device.type == "cpu" else min(seconds)
    return epoch_seconds, time.perf_counter() - start_time - sum(seconds)


def time_reference_epoch(reference, train, val, device):
    optimizer = torch.optim.Adam(
        [weight for weight in reference.to(device).parameters() if weight.requires_grad], 1e-5
    )
    (*bags, val_tiles) = [example.load_bags()[0].features for example in (*train, *val)]
    start_time = time.perf_counter()
    with device:
        for tiles, example in zip(bags, train, strict=True):
            logits = reference(
                tiles.to(device), sample_keep_mask(len(tiles), 0.5), torch.full((3,), 200)
            )
            functional.cross_entropy(logits, torch.tensor(example.stratum)).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            reference(val_tiles.to(device)).tolist()
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int)
    args, hardware = parser.parse_args(), Hardware.from_options()
    torch.manual_seed(0)
    if args.tiles:
        train, val = make_pixel_examples([0], args.tiles, 128), make_pixel_examples([1], 8, 128)
        seconds, _ = time_wsitool_epochs(build_stage("vgg11_bn", 128), train, val, hardware, 1)
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{args.tiles} tiles on {hardware}: {seconds:.1f} s, peak {peak_gib:.1f} GiB resident"
        )
        return
    for name, (tile_size, tile_count) in STAGES.items():
        stage = build_stage("vgg11_bn", tile_size)
        *train, val = make_pixel_examples(range(5), tile_count, tile_size)
        reference = ReferenceStage(stage)
        seconds, setup_seconds = time_wsitool_epochs(stage, train, [val], hardware, epochs=3)
        # On a GPU, the first epoch includes loading the kernels, so take the fastest of three.
        repeat_count = 1 if hardware.device.type == "cpu" else 3
        reference_seconds = min(
            time_reference_epoch(reference, train, [val], hardware.device)
            for _ in range(repeat_count)
        )
        print(
            f"{name} on {hardware}: reference {reference_seconds:.3g} s, wsitool {seconds:.3g} s, "
            f"ratio {reference_seconds / seconds:.1f}; one-time cache setup {setup_seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
