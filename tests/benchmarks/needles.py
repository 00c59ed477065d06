"""Measure whether EGT and MEGT find, despite pruning, the 1% of a bag that determines its class.

    python -m tests.benchmarks.needles egt megt --set k=512 --set class_row=exact

A tile is the mean of one of eight tissue types, plus noise, plus a per-slide offset (a batch
effect). The type proportions vary by slide. In every second slide, a random 1% of the tiles (the
"needles") are of a ninth type. It trains on 32 slides and validates on 8. For 40 test slides, it
prints the AUC and how well the pruning and the finest scale's maps identify the needles.
`--negate-queries` reverses MEGT's cross-attention after training, to show how little the slide's
prediction depends on it.
"""

import argparse
import time
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from tests.networks import TWO_CLASSES
from wsitool.models.base import Bag, ModelShape, TrainingExample, run_inference
from wsitool.models.megt.fusion import CrossAttention
from wsitool.models.registry import ARCHITECTURES
from wsitool.training.loop import fit_network, use_seed
from wsitool.training.overrides import apply_overrides
from wsitool.training.plan import get_default_settings
from wsitool.utils.hardware import Hardware

FEATURE_COUNT, TISSUE_TYPE_COUNT, NEEDLE_FRACTION = 128, 8, 0.01


def make_slide(seed, index, sizes, slide_offset, needle_fraction=NEEDLE_FRACTION):
    """Return a slide's bags, and for each bag a boolean array that marks its needles."""
    type_means = np.random.default_rng(seed).normal(size=(TISSUE_TYPE_COUNT + 1, FEATURE_COUNT))
    rng = np.random.default_rng([seed, index])
    mixture = rng.dirichlet(np.full(TISSUE_TYPE_COUNT, 5.0))
    offset = slide_offset * rng.normal(size=FEATURE_COUNT)
    bags, needles = [], []
    for size in sizes:
        type_indices = rng.choice(TISSUE_TYPE_COUNT, size, p=mixture)
        if index % 2:
            type_indices[rng.choice(size, round(needle_fraction * size), replace=False)] = (
                TISSUE_TYPE_COUNT
            )
        features = type_means[type_indices] + offset + rng.normal(size=(size, FEATURE_COUNT))
        bags.append(Bag(torch.from_numpy(features).float(), torch.zeros(size, 2)))
        needles.append(type_indices == TISSUE_TYPE_COUNT)
    return bags, needles


def train_and_score(arch, overrides, seed, tile_count, negates_queries=False, **slide_options):
    architecture = ARCHITECTURES[arch]
    sizes = (tile_count, tile_count // 4)[: architecture.scale_count]
    get_slide = partial(make_slide, seed, sizes=sizes, **slide_options)
    examples = [
        TrainingExample.from_class_index(lambda index=index: get_slide(index)[0], index % 2)
        for index in range(40)
    ]
    settings, training = apply_overrides(overrides, *get_default_settings(architecture))
    hardware = Hardware.from_options()
    with use_seed(seed, hardware.device):
        model = architecture.build_network(ModelShape(FEATURE_COUNT, 2, len(sizes)), settings)
        train, schedule = training.prepare_training(model, examples[:32])
        history = fit_network(model, train, examples[32:], TWO_CLASSES, schedule, hardware)
    for module in model.modules():
        if negates_queries and isinstance(module, CrossAttention):
            module.query.weight.detach().neg_()

    test_indices, margins, metrics_by_map = range(40, 80), [], defaultdict(list)
    for index in test_indices:
        bags, needles = get_slide(index)
        logits, maps, *_ = run_inference(model, bags)
        margins.append((logits[1] - logits[0]).item())
        if index % 2:
            for name, column in maps[0].items():
                metrics_by_map[name].append(compute_tile_metrics(needles[0], column.cpu().numpy()))
    slide_auc = roc_auc_score([index % 2 for index in test_indices], margins)
    return f"{len(history)} epochs; slide AUC {slide_auc:.3f}; " + "; ".join(
        "kept {:.1%}".format(*np.mean(metrics, axis=0))
        if name == "kept"
        else "{} AUC {:.3f}, top 1% {:.1%}".format(name, *np.mean(metrics, axis=0))
        for name, metrics in metrics_by_map.items()
    )


def compute_tile_metrics(needles, values):
    """Return metrics of how well the per-tile `values` identify the tiles marked in `needles`.

    For a boolean mask of the tiles that pruning keeps, return the recall. For attention, return the
    AUC and the recall among the top k tiles, where k is the number of needles.
    """
    if values.dtype == bool:
        return [values[needles].mean()]
    return [roc_auc_score(needles, values), needles[np.argsort(-values)[: needles.sum()]].mean()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="+", choices=ARCHITECTURES)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--tiles", type=int, default=4000)
    parser.add_argument("--slide-offset", type=float, default=0.2, help="SD of the batch effect")
    parser.add_argument("--needle-fraction", type=float, default=NEEDLE_FRACTION)
    parser.add_argument("--negate-queries", action="store_true")
    args = parser.parse_args()
    slide_options = {"slide_offset": args.slide_offset, "needle_fraction": args.needle_fraction}
    overrides = dict(pair.split("=") for pair in args.set)
    for arch in args.architectures:
        for seed in args.seeds:
            start_time = time.process_time()
            row = train_and_score(
                arch, overrides, seed, args.tiles, args.negate_queries, **slide_options
            )
            seconds = time.process_time() - start_time
            print(arch, *args.set, f"seed {seed}: {row} ({seconds:.0f} CPU-s)", flush=True)


if __name__ == "__main__":
    main()
