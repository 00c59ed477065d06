import numpy as np
import pytest
import torch

from tests.networks import TWO_CLASSES, flip_labels, make_pixel_examples, record_reads
from tests.reference_prostate import build_stage
from wsitool.models.base import run_inference
from wsitool.training.loop import Schedule, fit_network, use_seed
from wsitool.training.stage_schedule import PixelTrainingSettings, StageTrainingData
from wsitool.training.state import EpochRecord
from wsitool.utils.hardware import Hardware
from wsitool.utils.progress import SILENT_PROGRESS

CPU = Hardware.from_options("cpu", "fp32")
NETWORK_SETTINGS = {"embedding": "pooled", "width": 32, "attention_width": 16}


def train_stage(train, val, cache_bytes=1e9, hardware=CPU, checkpoint_path=None, **settings):
    with use_seed(0, hardware.device):
        stage = build_stage("test_resnet", 32, **NETWORK_SETTINGS)
        initial_weights = {name: value.clone() for name, value in stage.state_dict().items()}
        data = StageTrainingData(stage, train, val, cache_bytes, hardware, SILENT_PROGRESS)
        schedule = data.build_schedule(PixelTrainingSettings(**settings), is_grader=False)
        arguments = data.train, data.val, TWO_CLASSES, schedule, hardware
        history = fit_network(stage, *arguments, checkpoint_path=checkpoint_path)
    changed_names = [
        name
        for name, value in stage.state_dict().items()
        if (value.cpu() != initial_weights[name]).any()
    ]
    return stage, history, changed_names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "fp32"),
        pytest.param("cpu", "bf16", marks=pytest.mark.benchmark),
        pytest.param("cuda", "auto", marks=pytest.mark.gpu),
    ],
)
def test_stage_learns_and_attends_to_dark_tiles(device, precision):
    train, test = make_pixel_examples(range(20)), make_pixel_examples(range(20, 30))
    settings = {"screen_frozen_epochs": 12, "epochs": 1, "learning_rate": 2e-3}
    stage, _, _ = train_stage(
        train, train[:6], hardware=Hardware.from_options(device, precision), **settings
    )
    outputs = [run_inference(stage, example.load_bags()) for example in test]
    assert [output.logits.argmax() for output in outputs] == [example.stratum for example in test]
    assert all(output.maps[0]["attention"].argmax() < 3 for output in outputs[1::2])


def test_frozen_phase_changes_only_new_layers():
    examples = make_pixel_examples(range(4))
    _, _, changed_names = train_stage(examples, examples, screen_frozen_epochs=2, epochs=0)
    assert {name.split(".")[0] for name in changed_names} == {
        "standardizer",
        "embed",
        "score",
        "head",
    }


@pytest.mark.parametrize("frozen_epochs", [0, 1])
def test_standardizer_is_fitted_to_training_tiles_before_fine_tuning(frozen_epochs):
    train, val = make_pixel_examples(range(3)), make_pixel_examples([3])
    settings = {"screen_frozen_epochs": frozen_epochs, "epochs": 1, "backbone_rate": 1e-2}
    stage, _, _ = train_stage(train, val, **settings)
    torch.manual_seed(0)
    backbone = build_stage("test_resnet", 32, **NETWORK_SETTINGS).backbone
    tiles = torch.cat([example.load_bags()[0].features for example in train])
    features = backbone.forward_late_pooled(backbone.forward_early(tiles))
    torch.testing.assert_close(stage.standardizer.mean.flatten(), features.mean(0))


def test_fine_tuning_changes_only_parameters_of_last_two_stages():
    examples = make_pixel_examples(range(4))
    _, _, changed_names = train_stage(examples, examples, screen_frozen_epochs=0, epochs=1)
    assert {name.split(".")[2] for name in changed_names if "backbone" in name} == {
        "layer3",
        "layer4",
    }
    assert not any("running" in name for name in changed_names)


@pytest.mark.slow
def test_frozen_layer_cache_reduces_reads_and_preserves_losses():
    examples, reads = record_reads(make_pixel_examples(range(4)))
    losses, read_counts = [], []
    for cache_bytes in (1e9, 50_000, 0):
        reads.clear()
        _, history, _ = train_stage(
            examples, examples[:2], cache_bytes, screen_frozen_epochs=2, epochs=2
        )
        losses.append([epoch.val_loss for epoch in history])
        read_counts.append(len(reads))
    assert read_counts[0] == 4 + 2 * 6 < read_counts[1] < read_counts[2]
    np.testing.assert_allclose(losses, [losses[0]] * 3, rtol=1e-4)


def test_learning_rate_drops_tenfold_after_plateau():
    train = make_pixel_examples(range(4))
    flipped_examples = flip_labels(train)
    settings = {"screen_frozen_epochs": 12, "epochs": 1, "plateau": 3, "learning_rate": 1e-3}
    *frozen_epochs, fine_tuning_epoch = train_stage(train, flipped_examples, **settings)[1]
    expected_rate, best_loss, stalled_count = 1e-3, np.inf, 0
    for epoch in frozen_epochs:
        assert epoch.learning_rate == pytest.approx(expected_rate)
        stalled_count, best_loss = (
            (0 if epoch.val_loss < best_loss else stalled_count + 1),
            min(best_loss, epoch.val_loss),
        )
        if stalled_count == 3:
            expected_rate, stalled_count = expected_rate / 10, 0
    assert expected_rate < 1e-3 == fine_tuning_epoch.learning_rate


def test_stage_selects_best_epoch_by_loss_by_default():
    data = StageTrainingData(build_stage("test_resnet", 32), [], [], 0, CPU, SILENT_PROGRESS)
    assert data.build_schedule(PixelTrainingSettings(), False).selection_metric == "loss"


def test_best_epoch_is_selected_by_metric_then_loss():
    losses_and_accuracies = [(0.1, 0.8), (0.5, 0.9), (0.4, 0.9), (0.4, 0.9)]
    history = [
        EpochRecord(number, 0, *pair, "", 0, 0) for number, pair in enumerate(losses_and_accuracies)
    ]
    assert Schedule([], selection_metric="accuracy").select_best_epoch(history).epoch == 2
    assert Schedule([]).select_best_epoch(history).epoch == 0


@pytest.fixture(scope="module")
def train_with_checkpoint():
    examples = make_pixel_examples(range(3))
    settings = {"screen_frozen_epochs": 2, "epochs": 4, "plateau": 1, "learning_rate": 1e-2}
    return lambda path: train_stage(examples, examples[1:], checkpoint_path=path, **settings)


@pytest.fixture(scope="module")
def uninterrupted_run(train_with_checkpoint):
    return train_with_checkpoint(None)


@pytest.mark.slow
@pytest.mark.parametrize("last_epoch", [1, 2, 3, 5])
def test_resumed_training_reaches_same_weights(
    monkeypatch, tmp_path, train_with_checkpoint, uninterrupted_run, last_epoch
):
    monkeypatch.setattr("wsitool.training.state.MAX_SAVE_TIME_FRACTION", np.inf)
    path, logged_epochs = tmp_path / "checkpoint", []
    expected_stage, expected_history, _ = uninterrupted_run

    def raise_interrupt(epoch, _):
        if epoch.epoch > last_epoch:
            raise KeyboardInterrupt

    monkeypatch.setattr("wsitool.training.loop._log_epoch", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_with_checkpoint(path)
    monkeypatch.setattr(
        "wsitool.training.loop._log_epoch", lambda epoch, _: logged_epochs.append(epoch)
    )
    for _ in range(2):  # the second run loads a finished checkpoint
        resumed_stage, history, _ = train_with_checkpoint(path)
        torch.testing.assert_close(
            resumed_stage.state_dict(), expected_stage.state_dict(), atol=0, rtol=0
        )
        assert [epoch[:-1] for epoch in history] == [epoch[:-1] for epoch in expected_history]
    assert [epoch.epoch for epoch in logged_epochs] == list(range(last_epoch + 1, 7))
