"""CLAM against a per-tile implementation of the equations of Lu et al. (2021)."""

import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.networks import build_small_network, compute_slide_loss, make_bags
from tests.training.test_paper import write_feature_cohort
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.targets.value import ValueTarget

for_both_variants = pytest.mark.parametrize("arch", ["clam-sb", "clam-mb"])


def compute_naive_forward(network, features, class_count):
    """Return the embeddings [n, width], each class's attention [classes, n] and the logits."""
    tiles = network.embed[0](features).relu()
    gated_vectors = [
        network.content[0](tile).tanh() * network.gate[0](tile).sigmoid() for tile in tiles
    ]
    attention, logits = [], []
    for index in range(class_count):
        weight = network.score.weight[index % len(network.score.weight)]
        attention.append(torch.stack([weight @ vector for vector in gated_vectors]).softmax(0))
        logits.append(network.head(attention[-1] @ tiles)[index])
    return tiles, torch.stack(attention), torch.stack(logits)


def compute_smooth_svm_loss(logits, label):
    margins = torch.tensor([float(index != label) for index in range(len(logits))])
    return (margins + logits - logits[label]).exp().sum().log()


@for_both_variants
def test_logits_and_attention_follow_equations(arch):
    network, bags = build_small_network(arch, output_count=3).eval(), make_bags(arch, 30)
    _, attention, logits = compute_naive_forward(network, bags[0].features, 3)
    output = network(bags)
    assert_close(output.logits, logits)
    assert_close(output.maps[0]["attention"], logits.softmax(0) @ attention)
    if arch == "clam-mb":
        assert_close(output.maps[0]["class_attention"], attention.T)


@for_both_variants
@pytest.mark.parametrize("subtyping", [False, True])
@pytest.mark.parametrize(("tile_count", "instance_count"), [(30, 8), (7, 3)])
def test_loss_adds_instance_clustering_term(arch, subtyping, tile_count, instance_count):
    network = build_small_network(arch, output_count=3, subtyping=subtyping).eval()
    bags, label = make_bags(arch, tile_count), 1
    tiles, attention, logits = compute_naive_forward(network, bags[0].features, 3)
    branch_losses = []
    for index in range(3) if subtyping else [label]:
        ranking = attention[index].argsort(descending=True).tolist()
        pseudo_labels = dict.fromkeys(ranking[:instance_count], int(index == label))
        if index == label:
            pseudo_labels |= dict.fromkeys(ranking[-instance_count:], 0)
        cluster_logits = network.instance_head(tiles)[:, 2 * index : 2 * index + 2]
        losses = [compute_smooth_svm_loss(cluster_logits[i], y) for i, y in pseudo_labels.items()]
        branch_losses.append(torch.stack(losses).mean())
    slide_loss = functional.cross_entropy(logits, torch.tensor(label))
    expected = 0.7 * slide_loss + 0.3 * torch.stack(branch_losses).mean()
    assert_close(compute_slide_loss(network, bags, label), expected)


def test_class_losses_skip_missing_labels_and_other_target_kinds():
    targets = Targets((ValueTarget("score"), ClassTarget("label", ["a", "b"])))
    class_losses = 2.0 ** torch.arange(12).view(2, 3, 2)
    labels = torch.tensor([[1.0, 1.0], [0.0, math.nan]])
    # Slide 0 contributes the entries [0, 1, 0] (not class a) and [0, 2, 1] (class b). Their sum is
    # divided by the number of targets.
    assert targets.reduce_class_losses(class_losses, labels).item() == (2**2 + 2**5) / 2


def test_instance_loss_requires_class_target(cli):
    write_feature_cohort()
    rows = "".join(f"s{index},{index / 7}\n" for index in range(12))
    Path("labels.csv").write_text(f"slide_id,score\n{rows}")
    options = "--labels=labels.csv", "--value-column=score", "--arch=clam-sb"
    assert "instance_loss=0" in cli("train", "features", *options, status=2).stderr
