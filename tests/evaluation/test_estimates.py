"""Compare confidence intervals and p-values with reference implementations, on synthetic data."""

import numpy as np
import pytest
from scipy import stats

from tests.evaluation.factories import (
    make_class_predictions,
    make_scored_predictions,
    make_survival_predictions,
)
from wsitool.evaluation import estimates, tables
from wsitool.evaluation.estimates import adjust_p_values, subtract_estimates
from wsitool.targets.interval_specs import build_proportion_spec
from wsitool.targets.value import ValueTarget


def compute_wilson_limits(successes, count):
    return tuple(stats.binomtest(successes, count).proportion_ci(method="wilson"))


def make_detection_predictions(detected_count, positive_count, slides_per_patient=1):
    """Return predictions for `positive_count` positive patients and 20 true negatives.

    `detected_count` of the positive patients are true positives.
    """
    indices = np.repeat(np.arange(positive_count + 20), slides_per_patient)
    logits = np.where(indices < detected_count, 2.0, -2.0)
    return make_class_predictions((indices < positive_count).astype(int), logits, patients=indices)


def compute_delong_terms(labels, scores):
    is_ordered = scores[labels == 1, None] > scores[labels == 0]
    return is_ordered.mean(1), is_ordered.mean(0)


@pytest.mark.parametrize("counts", [(8, 8), (7, 8), (0, 5), (1, 1), (30, 50)])
def test_sensitivity_has_wilson_limits(counts):
    _, *limits = make_detection_predictions(*counts).compute_intervals(0)["sensitivity"]
    assert limits == pytest.approx(compute_wilson_limits(*counts))


@pytest.mark.parametrize("detected_count", [8, 6])
def test_duplicate_slides_do_not_narrow_sensitivity_interval(detected_count):
    _, *limits = make_detection_predictions(detected_count, 8, 5).compute_intervals(0)[
        "sensitivity"
    ]
    assert limits == pytest.approx(compute_wilson_limits(detected_count, 8))


def test_independent_slides_of_a_patient_narrow_sensitivity_interval():
    scores = np.random.default_rng(0).normal(1, 1, 1000)
    scored = make_class_predictions(np.ones(1000), scores, patients=np.arange(1000) // 5)
    _, *limits = scored.compute_intervals(0)["sensitivity"]
    assert limits == pytest.approx(compute_wilson_limits((scores > 0).sum(), 1000), abs=0.004)


def test_perfect_predictions_have_no_zero_width_interval():
    intervals = make_detection_predictions(8, 8).compute_intervals(0)
    del intervals["calibration_error"]
    assert all(value == high == pytest.approx(1) for value, _, high in intervals.values())
    assert all(low < 0.9 for _, low, _ in intervals.values())


@pytest.mark.parametrize("slides_per_patient", [1, 3])
def test_auc_of_one_positive_patient_has_no_interval(slides_per_patient):
    intervals = make_detection_predictions(1, 1, slides_per_patient).compute_intervals(0)
    assert str(intervals["auc"]) == "1.000 (no interval)"
    assert np.isnan(intervals["average_precision"].low)


def test_c_index_of_one_event_has_no_interval():
    indices = np.arange(20)
    scored = make_survival_predictions(indices + 1.0, indices == 3, np.sin(indices))
    value, low, _ = scored.compute_intervals(0)["c_index"]
    assert np.isfinite(value)
    assert np.isnan(low)


@pytest.mark.parametrize("patient_count", [300, 2000])
def test_auc_interval_matches_delong(patient_count):
    labels = np.arange(patient_count) % 3 // 2
    scores = labels + np.random.default_rng(0).normal(size=patient_count)
    variance = sum(terms.var(ddof=1) / len(terms) for terms in compute_delong_terms(labels, scores))
    scored = make_class_predictions(labels, scores)
    _, low, high = scored.compute_intervals(0, primary_only=True)["auc"]
    assert high - low == pytest.approx(2 * 1.96 * variance**0.5, rel=0.08)


def test_paired_p_value_matches_delong():
    labels, noise = np.arange(400) % 2, np.random.default_rng(0).normal(size=(3, 400))
    first_scores, second_scores = labels + noise[0] + noise[1], 0.6 * labels + noise[0] + noise[2]
    terms = zip(
        *(compute_delong_terms(labels, scores) for scores in (first_scores, second_scores)),
        strict=True,
    )
    differences = [first_terms - second_terms for first_terms, second_terms in terms]
    z = differences[0].mean() / sum(values.var(ddof=1) / 200 for values in differences) ** 0.5
    rows = tables.build_difference_rows(
        make_class_predictions(labels, first_scores),
        make_class_predictions(labels, second_scores),
        0,
    )
    (row,) = (row for row in rows if row["metric"] == "auc")
    assert stats.norm.isf(row["p_value"] / 2) == pytest.approx(abs(z), rel=0.04)


def test_correlation_interval_matches_fisher():
    labels, noise = np.random.default_rng(0).normal(size=(2, 300))
    scored = make_scored_predictions(
        ValueTarget("score"), {"value": labels + noise}, labels[:, None]
    )
    _, *limits = scored.compute_intervals(0, primary_only=True)["r"]
    expected = stats.pearsonr(labels, labels + noise).confidence_interval()
    assert limits == pytest.approx(tuple(expected), abs=0.01)


def test_difference_of_proportions_matches_newcombe():
    """Newcombe (1998), method 10: 56/70 minus 48/80 has the limits 0.0524 and 0.3339."""
    jackknife = estimates.Jackknife.from_patient_ids(list(map(str, range(150))), 0)
    is_first = np.arange(150) < 70
    is_success = np.append(np.arange(70) < 56, np.arange(80) < 48)
    first, second = (
        jackknife.estimate_mean(is_success, mask, build_proportion_spec(mask))
        for mask in (is_first, ~is_first)
    )
    interval = subtract_estimates(first, second).interval
    assert interval == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_p_value_agrees_with_its_interval(seed):
    labels, noise = np.arange(30) % 2, np.random.default_rng(seed).normal(size=(2, 30))
    models = (
        make_class_predictions(labels, 2 * labels - 1 + noise[0]),
        make_class_predictions(labels, noise[1]),
    )
    for row in tables.build_difference_rows(*models, 0):
        assert (row["p_value"] < 0.05) == (row["low"] > 0 or row["high"] < 0)


def compute_differences(scored, baseline):
    rows = tables.build_difference_rows(scored, baseline, 0)
    return {row["metric"]: (row["low"], row["high"], row["p_value"]) for row in rows}


@pytest.mark.parametrize("kind", ["classes", "survival"])
def test_identical_predictions_have_zero_width_difference(kind):
    rng = np.random.default_rng(0)
    outputs, labels = rng.normal(size=30), np.arange(30) % 2
    if kind == "classes":
        scored = make_class_predictions(labels, outputs)
    else:
        scored = make_survival_predictions(rng.exponential(15, 30), labels, outputs)
    assert set(compute_differences(scored, scored).values()) == {(0, 0, 1)}


def test_different_perfect_predictions_have_wide_difference():
    labels = np.arange(16) % 2
    models = (make_class_predictions(labels, scale * (2 * labels - 1)) for scale in (2, 3))
    low, high, _ = compute_differences(*models)["auc"]
    assert low < -0.1 < 0.1 < high


def test_holm_adjustment_skips_undefined_tests():
    adjusted_values = adjust_p_values([0.04, np.nan, 0.01, 0.03, 0.6])
    assert adjusted_values == pytest.approx([0.09, np.nan, 0.04, 0.09, 0.6], nan_ok=True)


def test_out_of_fold_survival_has_corrected_variance():
    rng = np.random.default_rng(0)
    risks = rng.normal(size=300)
    outcomes = rng.exponential(15 * np.exp(-0.3 * risks)), rng.random(300) < 0.7
    single_split = make_survival_predictions(*outcomes, risks)
    cross_validated = make_survival_predictions(*outcomes, risks, folds=np.arange(300) % 5)
    widths = [
        np.ptp(scored.compute_intervals(0)["c_index"]) for scored in (single_split, cross_validated)
    ]
    assert widths[1] / widths[0] == pytest.approx(1.5, rel=0.01)
    p_values = [scored.compute_metrics()["logrank_p"] for scored in (single_split, cross_validated)]
    statistics = stats.chi2.isf(p_values, 1)
    assert statistics[0] / statistics[1] == pytest.approx(2.25)
    assert cross_validated.split_by_fold()["0"].variance_factor == 1


@pytest.mark.parametrize("is_cross_validated", [False, True])
@pytest.mark.parametrize("has_comparisons", [False, True])
def test_method_text_mentions_only_applied_corrections(is_cross_validated, has_comparisons):
    text = estimates.describe_interval_method(is_cross_validated, has_comparisons)
    assert ("Nadeau" in text, "Holm" in text) == (is_cross_validated, has_comparisons)
