"""The ordinal loss and the median rule, and the parsing of `--ordered`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import log_loss

from wsitool.errors import InputError, UsageError
from wsitool.options.groups import LabelTable
from wsitool.targets import ordinal
from wsitool.targets.class_names import ISUP
from wsitool.targets.class_order import parse_orders
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets

# Constructed for a 4+3 biopsy (ISUP 3): the mode is ISUP 5, but 70% of the mass lies below it.
BIMODAL_SCORES = dict(
    zip((f"p_{name}" for name in ISUP), (0.01, 0.07, 0.2, 0.26, 0.16, 0.3), strict=True)
)
GLEASON_SCORES = ["0+0", "3+3", "3+4", "4+3", "4+4", "4+5"]


def configure_target(labels, **options):
    """Return the target that `train` builds from `labels`, and the parsed labels."""
    table, rows = LabelTable("labels.csv", **options), [{"label": label} for label in labels]
    targets = Targets.from_options(table)
    targets.check_options(rows, table)
    targets = targets.configure_from_table(rows, table)
    return targets.items[0], targets.parse_labels(rows, table)[:, 0]


@given(seed=st.integers(0, 1000), class_count=st.integers(2, 6))
def test_loss_is_sum_of_sklearn_log_losses_at_cutoffs(seed, class_count):
    rng = np.random.default_rng(seed)
    logits, y_true = rng.normal(0, 3, (9, class_count)), rng.integers(class_count, size=9)
    probabilities = softmax(logits, axis=1)
    expected = sum(
        log_loss(y_true >= index, probabilities[:, index:].sum(1), labels=[False, True])
        for index in range(1, class_count)
    )
    one_hot = torch.eye(class_count, dtype=torch.float64)[y_true]
    losses = ordinal.compute_cumulative_loss(torch.tensor(logits), one_hot)
    assert losses.mean().item() == pytest.approx(expected)
    assert ordinal.compute_prediction_losses(probabilities, y_true) == pytest.approx(losses.numpy())


def test_true_probabilities_minimize_expected_loss():
    probabilities = torch.tensor([[0.1, 0.4, 0.2, 0.3]])
    logits = probabilities.log().requires_grad_()
    ordinal.compute_cumulative_loss(logits, probabilities).backward()
    assert logits.grad.abs().max() < 1e-6


def test_loss_and_gradient_are_finite_for_extreme_logits():
    logits = torch.tensor([[1e4, 0.0, -1e4]], requires_grad=True)
    loss = ordinal.compute_cumulative_loss(logits, torch.tensor([[0.0, 0.0, 1.0]]))
    loss.backward()
    assert loss.item() == pytest.approx(3e4)
    assert logits.grad.isfinite().all()


def test_loss_grows_with_distance_from_true_class():
    target, labels = configure_target(GLEASON_SCORES, classes="isup")
    target = target.fit_label_statistics(labels[:, None])
    y_true, is_labeled = torch.zeros(1, 1), torch.ones(1)
    losses = [target.compute_loss(4 * row[None], y_true, is_labeled) for row in torch.eye(6)]
    assert (np.diff(losses) > 1).all()


@given(seed=st.integers(0, 1000), class_count=st.integers(3, 8))
def test_median_minimizes_expected_distance(seed, class_count):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(class_count), 20)
    indices = np.arange(class_count)
    expected = (probabilities @ np.abs(indices[:, None] - indices)).argmin(1)
    assert ordinal.find_median_class(probabilities).tolist() == expected.tolist()


def test_gleason_4_3_biopsy_is_isup3_by_median_although_mode_is_isup5():
    result = configure_target(GLEASON_SCORES, classes="isup")[0].build_prediction(BIMODAL_SCORES)
    assert (result.label, result.ranked_probabilities[0][0]) == ("isup3", "isup5")
    assert "median" in result.decision_rule


def test_most_probable_grades_are_listed_in_ascending_order():
    result = configure_target(GLEASON_SCORES, classes="isup")[0].build_prediction(BIMODAL_SCORES)
    assert [name for name, _ in result.list_probabilities(3)] == ["isup2", "isup3", "isup5"]


def test_grades_stored_without_ordinal_key_keep_most_probable_class():
    record = {"kind": "classes", "name": "label", "classes": list(ISUP), "ranks": list(range(6))}
    assert ClassTarget.from_json(record).build_prediction(BIMODAL_SCORES).label == "isup5"


def test_thresholds_move_median_toward_rare_class():
    target = ClassTarget("label", list("abc"), ranks=[0, 1, 2], is_ordinal=True)
    scores = {"p_a": 0.3, "p_b": 0.4, "p_c": 0.3}
    weighted_target = replace(target, class_fractions=[0.55, 0.4, 0.05], offsets=[0.0] * 3)
    assert [item.build_prediction(scores).label for item in (target, weighted_target)] == ["b", "c"]


def test_target_without_ordinal_loss_uses_cross_entropy_and_median():
    target = configure_target(GLEASON_SCORES)[0]
    target = target.with_ordinal_settings(use_median=True, use_ordinal_loss=False)
    probabilities = [0.45, 0.2, 0.35]
    logits = torch.tensor([probabilities]).log()
    loss = target.without_class_weights().compute_loss(logits, torch.zeros(1, 1), torch.ones(1))
    assert loss.item() == pytest.approx(-np.log(0.45))
    scores = dict(zip(("p_benign", "p_low", "p_high"), probabilities, strict=True))
    assert target.build_prediction(scores).label == "low"


def test_effect_weights_rise_with_class():
    target = configure_target(GLEASON_SCORES)[0]
    assert target.compute_effect_weights(np.array([5.0, 0, 0])).tolist() == [-1, 0, 1]


def test_screen_of_ordered_classes_is_not_ordinal():
    screen = configure_target(["benign", "x1", "x2"], ordered="benign,x1,x2")[0].to_screen_target()
    labels = screen.parse_labels([["x2", "benign", "GX"]], LabelTable("labels.csv"))
    assert not screen.is_ordinal
    np.testing.assert_equal(labels[:, 0], [1, 0, np.nan])


@pytest.mark.parametrize(
    ("options", "columns", "expected"),
    [
        ("I, II ,III", ["stage"], {"stage": ["I", "II", "III"]}),
        (["I", "II", "III"], ["stage"], {"stage": ["I", "II", "III"]}),
        ("<1,1-49,>=50", ["tps"], {"tps": ["<1", "1-49", ">=50"]}),
        (["Stage=I,II", "b=1,2"], ["stage", "b", "c"], {"stage": ["I", "II"], "b": ["1", "2"]}),
    ],
)
def test_orders_are_parsed_by_column(options, columns, expected):
    assert parse_orders(options, columns) == expected


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ("I,II", [], "needs a --label-column"),
        ("I,II", ["stage", "grade"], "COLUMN is one of stage, grade"),
        ("I", ["stage"], "two or more different classes"),
        ("I,,II", ["stage"], "two or more different classes"),
        ("I,II,i", ["stage"], "two or more different classes"),
        (["I,II", "II,I"], ["stage"], "two orders for the column stage"),
    ],
)
def test_invalid_order_is_rejected(options, columns, message):
    with pytest.raises(UsageError, match=message):
        parse_orders(options, columns)


@pytest.mark.parametrize(
    ("labels", "options", "classes", "ranks"),
    [
        (["High", "low", "mid"], {"ordered": "low,mid,high"}, ["low", "mid", "High"], [0, 1, 2]),
        (["10", "2.0", "9"], {"ordered": "2,9,10"}, ["2", "9", "10"], [0, 1, 2]),
        (["IV", "I", "II"], {"ordered": "I,II,III,IV"}, ["I", "II", "IV"], [0, 1, 3]),
        (["4+3", "3+3", "3+4"], {"ordered": "3+3,3+4,4+3"}, ["3+3", "3+4", "4+3"], [0, 1, 2]),
        (list("abcd"), {"ordered": "b,c,d", "merge": "a=b"}, list("bcd"), [0, 1, 2]),
        (["NX", "N0", "N1"], {"ordered": "N0,NX,N1"}, ["N0", "NX", "N1"], [0, 1, 2]),
    ],
)
def test_classes_follow_order(labels, options, classes, ranks):
    target, _ = configure_target(labels, **options)
    assert (target.classes, target.ranks, target.is_ordinal) == (classes, ranks, True)


@pytest.mark.parametrize("code", ["GX", "pTx", "Stage X"])
def test_unassessed_code_is_missing_with_warning(code, caplog):
    _, labels = configure_target(["G2", code, "G1", "G3"], ordered="G1,G2,G3")
    np.testing.assert_equal(labels, [1, np.nan, 0, 2])
    assert f"{code} means that it could not be assessed" in caplog.text


def test_unlisted_label_is_rejected():
    with pytest.raises(InputError, match=r"does not list: G4.*--merge G4=CLASS.*label=G4"):
        configure_target(["G1", "G2", "G3", "G4"], ordered="G1,G2,G3")


def test_unknown_column_is_rejected():
    with pytest.raises(UsageError, match="COLUMN is one of label"):
        configure_target(["G1", "G2", "G3"], ordered="lable=G1,G2,G3")


def test_class_name_may_contain_equals_sign():
    target, _ = configure_target(["3", "<=2", ">=4"], ordered="<=2,3,>=4")
    assert target.classes == ["<=2", "3", ">=4"]


def test_higher_of_two_ordered_classes_is_positive():
    target, _ = configure_target(["1", "2", "2"], ordered="1,2")
    assert (target.positive_class_index, target.is_ordinal) == (1, False)


@pytest.mark.parametrize(
    ("order", "benign"), [("benign,low,high", "benign"), ("normal,benign,invasive", None)]
)
def test_only_lowest_class_is_benign(order, benign):
    assert configure_target(order.split(","), ordered=order)[0].benign == benign


@pytest.mark.parametrize(
    ("options", "message"),
    [({"benign": "b"}, "first class of --ordered"), ({"classes": "isup"}, "already orders")],
)
def test_conflicting_option_is_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        configure_target(list("abc"), ordered="a,b,c", **options)


def test_order_of_trained_target_keeps_thresholds_by_class():
    fractions = [0.1, 0.7, 0.2]
    target = ClassTarget("label", list("abc"), class_fractions=fractions, offsets=[0.0] * 3)
    reordered = target.with_order(list("bca"))
    assert reordered.classes == list("bca")
    assert reordered.thresholds == pytest.approx(target.thresholds)


@pytest.mark.parametrize(
    ("order", "message"), [("high,low,benign", "trained with the order"), ("low,high", "lacks")]
)
def test_order_that_contradicts_trained_target_is_rejected(order, message):
    with pytest.raises(UsageError, match=message):
        configure_target(GLEASON_SCORES)[0].with_order(order.split(","))
