from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from wsitool.evaluation.resampling import bootstrap_metrics
from wsitool.targets.class_metrics import ClassificationMetrics


def build_argmax_metrics(y_true, probabilities, classes, **options):
    return ClassificationMetrics(y_true, probabilities, probabilities.argmax(1), classes, **options)


def compute_unweighted_metrics(evaluator):
    values = evaluator.compute_metrics(np.ones((1, len(evaluator.y_true))), None)
    return SimpleNamespace(**{name: samples[0] for name, samples in values.items()})


def test_binary_metrics_match_worked_example():
    scores = np.array([0.1, 0.25, 0.65, 0.35, 0.95])
    y_true, classes = np.array([0, 0, 0, 1, 1]), ["normal", "tumor"]
    evaluator = build_argmax_metrics(y_true, np.stack([1 - scores, scores], 1), classes)
    macro = compute_unweighted_metrics(evaluator)
    positive = compute_unweighted_metrics(replace(evaluator, positive="tumor"))
    assert evaluator.compute_confusion_matrix(np.ones((1, 5))).tolist() == [[[2, 1], [1, 1]]]
    assert (macro.accuracy, macro.recall, macro.auc) == pytest.approx((3 / 5, 7 / 12, 5 / 6))
    assert macro.calibration_error == pytest.approx((0.15 + 0.25 + 1.3) / 5)
    assert (positive.recall, positive.f1) == (0.5, 0.5)


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), ranks=st.sampled_from([None, [0, 1, 2], [0, 1, 5]]))
def test_multiclass_metrics_match_sklearn_with_weights_and_ties(seed, ranks):
    rng = np.random.default_rng(seed)
    y_true, weights = np.arange(40) % 3, rng.integers(1, 4, (1, 40)).astype(float)
    probabilities = rng.dirichlet([1, 1, 1], 12)[rng.integers(12, size=40)]
    true_and_predicted, options = (y_true, probabilities.argmax(1)), {"sample_weight": weights[0]}
    grades = np.array(ranks or range(3))
    expected = {
        "accuracy": metrics.accuracy_score(*true_and_predicted, **options),
        "balanced_accuracy": metrics.balanced_accuracy_score(*true_and_predicted, **options),
        "recall": metrics.recall_score(*true_and_predicted, average="macro", **options),
        "f1": metrics.f1_score(*true_and_predicted, average="macro", **options),
        "auc": metrics.roc_auc_score(y_true, probabilities, multi_class="ovr", **options),
        "kappa": metrics.cohen_kappa_score(
            *grades[np.array(true_and_predicted)],
            labels=range(6),
            weights=ranks and "quadratic",
            **options,
        ),
    }
    evaluator = build_argmax_metrics(y_true, probabilities, "abc", ranks=ranks)
    actual = evaluator.compute_metrics(weights, None)
    assert {name: actual[name][0] for name in expected} == pytest.approx(expected)


@settings(max_examples=15)
@given(seed=st.integers(0, 1000))
def test_binary_metrics_match_sklearn(seed):
    rng = np.random.default_rng(seed)
    y_true, weights, scores = (
        np.arange(40) % 2,
        rng.integers(1, 4, (1, 40)),
        rng.random(40).round(1),
    )
    y_pred, options = (scores > 0.3).astype(int), {"sample_weight": weights[0]}
    evaluator = ClassificationMetrics(y_true, np.c_[1 - scores, scores], y_pred, "ab")
    expected = {
        "sensitivity": metrics.recall_score(y_true, y_pred, **options),
        "specificity": metrics.recall_score(y_true, y_pred, pos_label=0, **options),
        "ppv": metrics.precision_score(y_true, y_pred, **options),
        "npv": metrics.precision_score(y_true, y_pred, pos_label=0, **options),
        "average_precision": metrics.average_precision_score(y_true, scores, **options),
    }
    actual = evaluator.compute_metrics(weights, positive_index=1)
    assert {name: actual[name][0] for name in expected} == pytest.approx(expected)


def test_macro_averages_skip_absent_classes():
    actual = compute_unweighted_metrics(
        build_argmax_metrics(np.array([1, 1]), np.eye(3)[[1, 1]], "abc")
    )
    assert (actual.recall, actual.f1) == (1, 1)
    assert np.isnan([actual.auc, actual.kappa]).all()


def test_duplicate_slides_of_patient_do_not_reduce_bootstrap_std():
    y_true, y_pred = np.arange(200) % 2, np.arange(200) % 2 ^ (np.arange(200) < 40)

    def compute_std(copy_count):
        patients = np.arange(200).repeat(copy_count)
        evaluator = build_argmax_metrics(y_true[patients], np.eye(2)[y_pred[patients]], "ab")
        compute_metrics = partial(evaluator.compute_metrics, positive_index=None)
        return bootstrap_metrics(compute_metrics, patients, 0)["accuracy"][1:].std()

    assert compute_std(5) == pytest.approx(compute_std(1), rel=0.1)
    assert compute_std(1) == pytest.approx((0.8 * 0.2 / 200) ** 0.5, rel=0.1)
