"""Small instances of each architecture, and synthetic bags and training examples for them."""

from dataclasses import fields
from functools import partial

import torch

from wsitool.models.base import Bag, ModelShape, TrainingExample
from wsitool.models.registry import ARCHITECTURES
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.training.data_loading import replace_loaders
from wsitool.training.loop import compute_total_loss

FEATURE_ARCHITECTURES = [
    name for name, spec in ARCHITECTURES.items() if spec.input_type == "features"
]
FEATURE_COUNT = 12
SMALL_SETTINGS = {"width": 32, "heads": 4, "graph_width": 32, "landmarks": 8, "k": 16, "pooled": 16}


def make_unweighted_targets(class_count):
    return Targets(
        (ClassTarget("label", list(map(str, range(class_count)))).without_class_weights(),)
    )


TWO_CLASSES = make_unweighted_targets(2)


def compute_slide_loss(network, bags, class_index):
    """Return the training loss of one slide."""
    output = network.forward_batch([bags])
    objective = make_unweighted_targets(output.logits.shape[1])
    return compute_total_loss(output, torch.tensor([[float(class_index)]]), objective)


def flip_labels(examples):
    return [
        TrainingExample.from_class_index(example.load_bags, 1 - example.stratum)
        for example in examples
    ]


def record_reads(examples):
    """Return copies of `examples`, and a list to which each load appends the example's index."""
    reads = []

    def load_bags(index):
        reads.append(index)
        return examples[index].load_bags()

    return replace_loaders(examples, load_bags), reads


def build_small_network(arch, seed=0, output_count=2, **overrides):
    spec = ARCHITECTURES[arch]
    names = {field.name for field in fields(spec.settings_class)}
    settings = {name: value for name, value in SMALL_SETTINGS.items() if name in names} | overrides
    torch.manual_seed(seed)
    shape = ModelShape(FEATURE_COUNT, output_count, spec.scale_count)
    return spec.build_network(shape, spec.settings_class(**settings))


def make_bags(arch, tile_count, seed=0, signal_count=0):
    """Return a bag of noise for each scale, with a signal in its first `signal_count` tiles."""
    shape = ARCHITECTURES[arch].scale_count, tile_count, FEATURE_COUNT
    features = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    features[:, :signal_count, :4] += 3
    indices = torch.arange(tile_count)
    centers = torch.stack([indices // 2, indices % 2], dim=1) * 100.0
    return [Bag(scale_features, centers) for scale_features in features]


def make_examples(arch, seeds, tile_count=60, signal_count=4):
    """Return an example for each seed. Odd seeds are class 1, and have the signal tiles."""

    def load_bags(seed):
        return make_bags(arch, tile_count, seed, signal_count * (seed % 2))

    return [TrainingExample.from_class_index(partial(load_bags, seed), seed % 2) for seed in seeds]


def make_pixel_examples(seeds, tile_count=8, tile_size=32):
    """Return examples of pale noise. Odd seeds are class 1, and their first 3 tiles are dark."""

    def load_bags(seed):
        shape, generator = (
            (tile_count, tile_size, tile_size, 3),
            torch.Generator().manual_seed(seed),
        )
        pixels = torch.randint(180, 240, shape, generator=generator, dtype=torch.uint8)
        pixels[: 3 * (seed % 2)] -= 150
        return [Bag(pixels, torch.zeros(tile_count, 2))]

    return [TrainingExample.from_class_index(partial(load_bags, seed), seed % 2) for seed in seeds]
