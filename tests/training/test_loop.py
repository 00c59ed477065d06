import math
import weakref
from functools import partial

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional

from tests.markers import mark_benchmarks
from tests.networks import (
    FEATURE_ARCHITECTURES,
    TWO_CLASSES,
    build_small_network,
    flip_labels,
    make_bags,
    make_examples,
    record_reads,
)
from wsitool.errors import SetupError
from wsitool.models.base import TrainingExample, run_inference
from wsitool.targets.registry import Targets
from wsitool.training.data_loading import make_stratified_batches
from wsitool.training.feature_trainer import FeatureTrainingSettings
from wsitool.training.loop import fit_network, use_seed
from wsitool.training.overrides import apply_overrides
from wsitool.training.state import EpochRecord
from wsitool.utils.hardware import Hardware

CPU = Hardware.from_options("cpu", "fp32")


def train_network(
    arch, train, val, seed=0, hardware=CPU, cache_gb=1, checkpoint_path=None, **settings
):
    with use_seed(seed, hardware.device):
        network = build_small_network(arch, seed)
        training = FeatureTrainingSettings(**settings)
        train, schedule = training.prepare_training(network, train, cache_gb)
        history = fit_network(
            network, train, val, TWO_CLASSES, schedule, hardware, checkpoint_path=checkpoint_path
        )
    return network, history


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "device", "precision"),
    [
        *mark_benchmarks(
            [(arch, "cpu", "fp32") for arch in FEATURE_ARCHITECTURES],
            [("megt", "cpu", "fp32"), ("abmil", "cpu", "fp32")],
        ),
        # torch emulates bf16 on a CPU that lacks it.
        *mark_benchmarks(
            [(arch, "cpu", "bf16") for arch in ("egt", "abmil", "gtp")], [("abmil", "cpu", "bf16")]
        ),
        *(
            pytest.param(arch, "cuda", "auto", marks=pytest.mark.gpu)
            for arch in FEATURE_ARCHITECTURES
        ),
    ],
)
def test_network_learns_and_attends_to_signal_tiles(arch, device, precision):
    """The thresholds leave a margin for rounding differences between CPUs."""
    # These architectures average adjacent tiles, so they need more signal tiles.
    signal_count = 16 if arch in ("mean", "gtp", "h2-mil") else 4
    train, val, test = (
        make_examples(arch, range(start, start + 24), signal_count=signal_count)
        for start in (0, 24, 48)
    )
    is_expensive = arch in ("megt", "transmil", "gtp", "h2-mil")
    settings = {"epochs": 2 if is_expensive else 4, "learning_rate": 8e-3}
    hardware = Hardware.from_options(device, precision)
    network, _ = train_network(arch, train, val[:8], hardware=hardware, **settings)
    outputs = [run_inference(network, example.load_bags()) for example in test]
    margins = [output.logits.diff().item() for output in outputs]
    assert roc_auc_score([example.stratum for example in test], margins) >= 0.95
    attention = torch.stack([output.maps[0]["attention"].cpu() for output in outputs[1::2]])
    if "max" in arch:  # most tiles are the maximum of no feature, so their attention is tied
        assert attention[:, :signal_count].mean() >= 2 * attention[:, signal_count:].mean()
    elif arch != "gtp":  # GTP pools tiles before its attention, so its map localizes poorly
        is_signal = (torch.arange(60) < signal_count).repeat(12)
        assert roc_auc_score(is_signal, attention.flatten()) >= 0.9


@pytest.mark.usefixtures("disable_cohort_repetition")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_seed_determines_weights(device):
    examples, hardware = make_examples("megt", range(4)), Hardware.from_options(device, "fp32")
    first_weights, same_seed_weights, other_seed_weights = (
        torch.nn.utils.parameters_to_vector(
            train_network("megt", examples, examples, seed, hardware, epochs=2)[0].parameters()
        )
        for seed in (1, 1, 2)
    )
    assert torch.equal(first_weights, same_seed_weights)
    assert not torch.equal(first_weights, other_seed_weights)


@pytest.mark.usefixtures("disable_cohort_repetition")
@pytest.mark.parametrize(("schedule", "best_epoch"), [("batched", 4), ("paper", 1)])
def test_early_stopping_restores_best_epoch(schedule, best_epoch):
    train = make_examples("abmil", range(10))
    flipped_examples = flip_labels(train)
    settings = {"schedule": schedule, "patience": 3, "learning_rate": 1e-4}
    network, history = train_network("abmil", train, flipped_examples, **settings)
    assert len(history) == best_epoch + 3
    logits = torch.stack(
        [run_inference(network, example.load_bags()).logits for example in flipped_examples]
    )
    loss = functional.cross_entropy(
        logits, torch.tensor([example.stratum for example in flipped_examples])
    )
    assert loss.item() == pytest.approx(history[best_epoch - 1].val_loss)


@pytest.mark.parametrize(
    ("losses", "accuracy", "last_epoch"),
    [
        ([0.9, 0.7, 0.5, 0.4, 0.3, 0.2], 1, None),
        ([0.2, 0.6, 0.5, 0.4, 0.45, 0.42], 0.8, 6),  # epochs before MIN_BEST_EPOCH are ignored
        ([0.9, 0.7, 0.5, 0.4, 0.399, 0.398], 0.8, 6),  # decreases below MIN_LOSS_DELTA are ignored
        ([0.9, 0.09, 0.06, 0.04, 0.02, 0.01], 1, 3),  # converged
        ([0.9, 0.09, 0.06, 0.04, 0.02, 0.01], 0.99, None),
    ],
)
def test_phase_finishes_when_validation_stalls_or_converges(losses, accuracy, last_epoch):
    examples = make_examples("mean", range(2))
    _, schedule = FeatureTrainingSettings(patience=2).prepare_training(
        build_small_network("mean"), examples
    )
    history = [EpochRecord(n, 0, loss, accuracy, "", 0, 0) for n, loss in enumerate(losses, 1)]
    finished_epochs = (
        n for n in range(1, 7) if schedule.is_phase_finished(schedule.phases[0], history[:n])
    )
    assert next(finished_epochs, None) == last_epoch


def test_paper_schedule_matches_plain_adam_with_one_bag_per_step():
    examples = make_examples("abmil", range(5))
    (settings,) = apply_overrides({"epochs": 1, "schedule": "paper"}, FeatureTrainingSettings())
    assert (settings.with_schedule_defaults("paper").epochs, settings.patience) == (150, 30)
    network, _ = train_network("abmil", examples, examples, **vars(settings))

    reference = build_small_network("abmil")
    optimizer = torch.optim.Adam(reference.parameters(), 1e-4, weight_decay=1e-5)
    torch.manual_seed(torch.randint(2**62, ()).item())
    for index in torch.randperm(5):
        logits = reference(examples[index].load_bags()).logits
        functional.cross_entropy(logits, index % 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), atol=5e-6, rtol=0)


def test_learning_rate_warms_up_and_decays_along_cosine(monkeypatch):
    monkeypatch.setattr("wsitool.training.feature_trainer.MIN_STEPS_PER_EPOCH", 2)
    examples = make_examples("mean", range(2))
    _, history = train_network("mean", examples, examples, epochs=10, patience=10, batch=1)
    # An epoch records the learning rate at the midpoint of its last step. Warmup lasts 2 epochs.
    decay = [(1 + math.cos(math.pi * (epoch + 0.75) / 8)) / 2 for epoch in range(8)]
    actual = [epoch.learning_rate / 1e-3 for epoch in history]
    assert actual == pytest.approx([0.375, 0.875, *decay])


@pytest.mark.parametrize("arch", ["abmil", pytest.param("gtp", marks=pytest.mark.slow)])
def test_loss_receives_whole_batches_then_all_validation_slides(arch):
    calls = []

    class RecordingTargets(Targets):
        def compute_loss(self, outputs, labels, *options):
            calls.append((len(outputs), labels.sum().item()))
            return super().compute_loss(outputs, labels, *options)

    examples = [
        TrainingExample.from_class_index(
            partial(make_bags, arch, 5 + 9 * (seed % 11), seed), seed < 16
        )
        for seed in range(96)
    ]
    network = build_small_network(arch)
    train, schedule = FeatureTrainingSettings(epochs=1).prepare_training(network, examples)
    fit_network(network, train, examples[:20], RecordingTargets(TWO_CLASSES.items), schedule, CPU)
    assert [size for size, _ in calls] == [6] * 16 + [20]
    # The rare class is spread over the batches.
    assert max(positive_count for _, positive_count in calls[:-1]) <= 2


@pytest.mark.parametrize(
    ("slide_count", "tile_count", "batch_size", "step_count"),
    [(3, 9, 4, 16), (60, 9, 4, 15), (160, 9, 10, 16), (640, 9, 32, 20), (256, 20_000, 8, 32)],
)
def test_batch_size_adapts_to_cohort(slide_count, tile_count, batch_size, step_count):
    network, bags = build_small_network("mean"), make_bags("mean", tile_count)
    examples = [TrainingExample.from_class_index(lambda: bags, 0)] * slide_count
    train, schedule = FeatureTrainingSettings().prepare_training(network, examples)
    assert schedule.batch_size == batch_size
    assert len(make_stratified_batches(train, batch_size)) == step_count


@pytest.mark.parametrize("arch", ["egt", "remix"])
def test_resumed_training_reaches_same_weights(monkeypatch, tmp_path, arch):
    monkeypatch.setattr("wsitool.training.state.MAX_SAVE_TIME_FRACTION", math.inf)
    monkeypatch.setattr("wsitool.training.feature_trainer.MIN_STEPS_PER_EPOCH", 2)
    examples = make_examples(arch, range(4), tile_count=30)
    train = partial(train_network, arch, examples, examples, epochs=4)
    expected_network, _ = train()

    def raise_interrupt(epoch, _):
        if epoch.epoch == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("wsitool.training.loop._log_epoch", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint_path=tmp_path / "checkpoint")
    logged_epochs = []
    monkeypatch.setattr(
        "wsitool.training.loop._log_epoch", lambda epoch, _: logged_epochs.append(epoch)
    )
    resumed_network, _ = train(checkpoint_path=tmp_path / "checkpoint")
    assert [epoch.epoch for epoch in logged_epochs] == [2, 3, 4]
    torch.testing.assert_close(
        resumed_network.state_dict(), expected_network.state_dict(), atol=0, rtol=0
    )


@pytest.mark.usefixtures("disable_cohort_repetition")
def test_bag_cache_reduces_reads_and_preserves_weights():
    examples, reads = record_reads(make_examples("abmil", range(8)))
    weights, read_counts = [], []
    for cache_gb in (1, 1e-5, 0):
        reads.clear()
        network, _ = train_network("abmil", examples[:6], examples[6:], cache_gb=cache_gb, epochs=2)
        weights.append(network.state_dict())
        read_counts.append(len(reads))
    assert 8 == read_counts[0] < read_counts[1] < read_counts[2]
    torch.testing.assert_close(weights, [weights[0]] * 3, atol=0, rtol=0)


@pytest.mark.usefixtures("disable_cohort_repetition")
def test_standardization_uses_only_training_slides():
    train, val = make_examples("megt", range(6)), make_examples("megt", [7, 9])
    network, _ = train_network("megt", train, val, epochs=1)
    tiles = torch.cat([example.load_bags()[1].features for example in train])
    torch.testing.assert_close(network.feature_mean[1], tiles.mean(0))
    torch.testing.assert_close(network.feature_std[1], tiles.std(0), rtol=0.02, atol=0)


def test_uncached_bags_are_released_after_use():
    live_tensors, peak_count = weakref.WeakSet(), 0

    def load_bags():
        nonlocal peak_count
        bags = make_bags("abmil", 5)
        live_tensors.add(bags[0].features)
        peak_count = max(peak_count, len(live_tensors))
        return bags

    examples = [TrainingExample.from_class_index(load_bags, index % 2) for index in range(40)]
    train_network("abmil", examples, examples[:2], cache_gb=0, epochs=2)
    assert 1 <= peak_count <= 5


def test_divergence_raises_setup_error():
    examples = make_examples("abmil", range(4))
    with pytest.raises(SetupError, match="diverged in epoch 1"):
        train_network("abmil", examples, examples, learning_rate=1e30)
