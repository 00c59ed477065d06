import numpy as np
import pytest

from wsitool.targets.class_decision import (
    count_required_positives,
    fit_balanced_threshold,
    fit_sensitivity_threshold,
)


@pytest.mark.parametrize("sensitivity", [None, 0.95])
def test_operating_point_generalizes_for_rare_class(sensitivity):
    rng, rates = np.random.default_rng(0), []
    is_positive = np.arange(2000) % 10 == 0
    for _ in range(50):
        scores = 1 / (1 + np.exp(3 - 1.5 * is_positive - rng.normal(size=2000)))  # rarely > 0.5
        threshold = fit_balanced_threshold(scores[:400], is_positive[:400], np.ones(400), 0.1)
        if sensitivity:
            threshold = fit_sensitivity_threshold(scores[:400:10], range(40), sensitivity)
        y_true, y_pred = is_positive[400:], scores[400:] >= threshold
        rates.append((y_pred[y_true].mean(), 1 - y_pred[~y_true].mean()))
    recall, specificity = np.mean(rates, axis=0)
    assert recall == pytest.approx(sensitivity + 0.02 if sensitivity else specificity, abs=0.025)


@pytest.mark.parametrize(("sensitivity", "count"), [(0.95, 28), (0.95, 200), (0.8, 50)])
def test_threshold_reaches_sensitivity_with_75_percent_confidence(sensitivity, count):
    # With uniform scores, the true sensitivity is 1 - threshold.
    draws = np.random.default_rng(0).random((1000, count))
    thresholds = np.array(
        [fit_sensitivity_threshold(row, range(count), sensitivity) for row in draws]
    )
    assert 0.72 < np.mean(1 - thresholds >= sensitivity) < 0.87


@pytest.mark.parametrize("sensitivity", [0.7, 0.9, 0.95, 0.99])
def test_required_count_is_minimum_for_fitting_threshold(sensitivity):
    count = count_required_positives(sensitivity)
    probabilities = np.linspace(0.2, 0.9, count)
    threshold = fit_sensitivity_threshold(probabilities, range(count), sensitivity)
    assert threshold == pytest.approx(0.2, 1e-5)
    with pytest.raises(ValueError, match="too few"):
        fit_sensitivity_threshold(probabilities[1:], range(count - 1), sensitivity)
