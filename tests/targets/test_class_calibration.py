import numpy as np
import pytest
import torch

from wsitool.targets.base import WeightedOutputs
from wsitool.targets.class_calibration import fit_scaling, softmax
from wsitool.targets.classes import ClassTarget


def fit_held_out_scaling(logits, labels):
    data = WeightedOutputs(logits, labels[:, None].astype(float), np.ones(len(labels)))
    return fit_scaling(data, WeightedOutputs(*(array[:0] for array in data)))


@pytest.mark.parametrize("scale", [0.5, 1, 4])
def test_scaling_recovers_true_probabilities_from_scaled_and_shifted_logits(scale):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 3)) - [0, 1, 4]
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    outputs = scale * (logits + np.array([0, 1, 3]))
    temperature, offsets = fit_held_out_scaling(outputs, labels)
    assert temperature == pytest.approx(scale, rel=0.07)
    assert np.abs(softmax(outputs / temperature + offsets) - softmax(logits)).mean() < 0.01


@pytest.mark.parametrize("patient_count", [2, 6, 100])
@pytest.mark.parametrize("margin", [3, 12])
def test_validation_size_limits_confidence_for_separable_classes(patient_count, margin):
    labels = np.arange(patient_count) % 2
    logits = margin * np.eye(2)[labels]
    temperature, offsets = fit_held_out_scaling(logits, labels)
    confidence, limit = (
        softmax(logits / temperature + offsets).max(),
        (patient_count + 1) / (patient_count + 2),
    )
    assert limit - 0.015 <= confidence <= max(softmax(logits).max(), limit + 0.005)


def test_class_without_held_out_patients_gets_a_finite_offset():
    logits = np.random.default_rng(0).normal(size=(20, 3))
    assert np.isfinite(fit_held_out_scaling(logits, np.arange(20) % 2)[1]).all()


def test_loss_upweights_rare_class_to_half_of_majority():
    y_true = np.repeat([0, 1, 2], [100, 60, 10])[:, None]
    target = ClassTarget("x", list("abc")).fit_label_statistics(y_true)
    losses = [
        target.compute_loss(torch.zeros(1, 3), torch.tensor([[index]]), torch.ones(1))
        for index in range(3)
    ]
    assert np.divide(losses, np.log(3)) == pytest.approx([1, 1, 5], rel=1e-4)


def test_prevalence_includes_training_patients():
    held_out, in_sample = (
        WeightedOutputs(
            np.zeros((count, 2)), 1.0 * (np.arange(count) < 12)[:, None], np.ones(count)
        )
        for count in (30, 270)
    )
    assert softmax(fit_scaling(held_out, in_sample)[1])[1] == pytest.approx(24 / 300, abs=0.002)


def test_expected_positive_count_is_unbiased_for_overfitted_network():
    rng, ratios = np.random.default_rng(0), []

    def draw_outputs(count, separation):
        labels = 1.0 * (np.arange(count) % 10 == 0)
        log_odds = rng.normal(-2.5 + separation * labels, 0.7)
        return WeightedOutputs(np.outer(log_odds, [0, 1]), labels[:, None], np.ones(count))

    for _ in range(20):
        temperature, offsets = fit_scaling(draw_outputs(30, 0.5), draw_outputs(270, 4))
        ratios.append(
            softmax(draw_outputs(1000, 0.5).values / temperature + offsets)[:, 1].mean() / 0.1
        )
    assert np.mean(ratios) == pytest.approx(1, abs=0.15)
