"""Calibration on simulated studies, whose true parameters are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import zscore
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from wsitool.cohort.labels import SlideRecord
from wsitool.cohort.splits import SplitConfig
from wsitool.errors import InputError
from wsitool.inference import image_weight
from wsitool.inference.calibration import MemberOutputs, calibrate_members
from wsitool.inference.image_weight import estimate_weight_priors
from wsitool.targets.base import Target, WeightedOutputs
from wsitool.targets.classes import ClassTarget
from wsitool.targets.linear import WEIGHT_PRIOR_STD, fit_linear_model
from wsitool.targets.quantiles import find_conformal_quantile
from wsitool.targets.registry import Targets
from wsitool.targets.survival import SurvivalTarget
from wsitool.targets.value import ValueTarget
from wsitool.training.sensitivity import adjust_val_fraction

TARGETS = {
    "classes": ClassTarget("y", ["0", "1"]),
    "value": ValueTarget("y"),
    "survival": SurvivalTarget("time", "event", [0.5, 1.0]),
}
SENSITIVITY_TARGETS = Targets((replace(TARGETS["classes"], sensitivity=0.95),))


def draw_labels(kind, effect, rng):
    if kind == "classes":
        return (rng.random(len(effect)) < expit(effect - 2.2))[:, None].astype(float)
    if kind == "value":
        return (effect + rng.normal(size=len(effect)))[:, None]
    times, censoring_times = rng.exponential(np.exp(-effect)), rng.exponential(2, len(effect))
    return np.column_stack([np.minimum(times, censoring_times), times < censoring_times])


def build_rows(targets, labels, ages=None):
    return [
        SlideRecord(
            str(i),
            str(i),
            None,
            {} if ages is None else {"age": str(ages[i])},
            tuple(label),
            stratum,
        )
        for i, (label, stratum) in enumerate(
            zip(labels, targets.assign_strata(labels), strict=True)
        )
    ]


def build_outputs(target, image_signal):
    """Simulate a network's outputs. Class logits have the shift that class weights cause."""
    return (
        np.column_stack([0 * image_signal, image_signal - 0.5])
        if target.output_count == 2
        else image_signal[:, None]
    )


def build_members(targets, rows, image_signal, split_config):
    return [
        MemberOutputs(
            targets.fit_label_statistics(
                np.array([row.y_true for row in cohort if row.split == "train"])
            ),
            cohort,
            build_outputs(targets.items[0], image_signal),
        )
        for cohort in split_config.split_cohort(rows).values()
    ]


def simulate_study(kind, seed, patient_count=300, image_effect=1.0, age_effect=0.0):
    rng, targets = np.random.default_rng(seed), Targets((TARGETS[kind],))
    image_signal, ages = rng.normal(size=(2, patient_count))
    rows = build_rows(
        targets, draw_labels(kind, image_effect * image_signal + age_effect * ages, rng), ages
    )
    return build_members(targets, rows, image_signal, SplitConfig(0.1, None, 3, None, 1, seed))


def get_split_mask(member, split):
    return np.array([row.split == split for row in member.rows])


@pytest.mark.parametrize("kind", TARGETS)
def test_log_loss_matches_the_differentiated_training_loss(kind):
    rng, target = np.random.default_rng(0), TARGETS[kind].without_class_weights()
    labels = draw_labels(kind, rng.normal(size=40), rng).round(1)  # with tied times
    data = WeightedOutputs(2 * rng.normal(size=(40, target.output_count)), labels, np.ones(40))
    loss, gradient = target.compute_log_loss(data)
    expected_loss, expected_gradient = Target.compute_log_loss(target, data)
    assert loss == pytest.approx(expected_loss)
    assert gradient == pytest.approx(expected_gradient)


def test_linear_model_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 4))
    labels = draw_labels("classes", features[:, 0], rng)
    weights = fit_linear_model(Targets((TARGETS["classes"],)), features, labels)
    expected = LogisticRegression(C=2 * WEIGHT_PRIOR_STD**2, tol=1e-8).fit(features, labels[:, 0])
    assert weights @ [-1, 1] == pytest.approx([*expected.coef_[0], *expected.intercept_], abs=2e-3)


@pytest.mark.parametrize("kind", TARGETS)
def test_fold_calibration_ignores_the_scored_fold(kind):
    member = simulate_study(kind, 0, age_effect=1)[0]
    is_scored = get_split_mask(member, "oof")
    modified_member = member._replace(
        rows=[
            row._replace(y_true=member.rows[0].y_true, values={"age": "9"})
            if is_row_scored
            else row
            for row, is_row_scored in zip(member.rows, is_scored, strict=True)
        ],
        values=np.where(is_scored[:, None], 7, member.values),
    )
    for split, is_equal in (("val", True), ("oof", False)):
        actual, expected = (
            calibrate_members([variant], ["age"], split) for variant in (modified_member, member)
        )
        assert (actual == expected) == is_equal


def test_expected_positives_match_observed_for_a_rare_class():
    for seed in range(5):
        expected_count = observed_count = 0
        for member in simulate_study("classes", seed, patient_count=600):
            (calibration,) = calibrate_members([member], [], "val")
            is_scored = get_split_mask(member, "oof")
            scores = calibration.targets.items[0].compute_scores(member.values[is_scored])
            expected_count += scores["p_1"].sum()
            observed_count += sum(row.y_true[0] for row in member.rows if row.split == "oof")
        assert expected_count == pytest.approx(observed_count, rel=0.15)


def test_saved_interval_uses_every_out_of_fold_error():
    members = simulate_study("value", 0, patient_count=99)
    errors = [
        abs(row.y_true[0] - member.targets.items[0].compute_slide_scores(outputs)["value"])
        for member in members
        for row, outputs in zip(member.rows, member.values, strict=True)
        if row.split == "oof"
    ]
    for calibration in calibrate_members(members, [], "oof"):
        assert calibration.targets.items[0].interval_half_width == pytest.approx(sorted(errors)[89])


def test_saved_survival_probabilities_match_the_true_ones():
    calibration, *_ = calibrate_members(
        simulate_study("survival", 0, patient_count=3000), [], "oof"
    )
    image_signal = np.array([-1.0, 0, 1])
    scores = calibration.targets.items[0].compute_scores(image_signal[:, None])
    assert scores["survival_1"] == pytest.approx(np.exp(-np.exp(image_signal)), abs=0.03)


@pytest.mark.parametrize("kind", ["classes", "survival"])
@pytest.mark.parametrize("image_effect", [0, 1])
def test_saved_image_weight_matches_the_true_effect(kind, image_effect):
    members = simulate_study(kind, 0, patient_count=1500, image_effect=image_effect, age_effect=0.5)
    calibration, *_ = calibrate_members(members, ["age"], "oof")
    assert calibration.covariates.image_weights[0] == pytest.approx(image_effect, abs=0.2)


def compare_with_covariates(seed, count, image_effect):
    """Return the correlations on new patients: image alone, covariate alone, and combined."""
    rng, targets = np.random.default_rng(seed), Targets((TARGETS["value"],))
    image_signal, ages = rng.normal(size=(2, count + 500))
    features = rng.normal(size=(len(image_signal), 32)) + np.outer(image_signal, np.arange(32) < 8)
    labels = draw_labels("value", image_effect * image_signal + 0.5 * ages, rng)
    rows = build_rows(targets, labels[:count], ages)
    (member,) = build_members(targets, rows, image_signal, SplitConfig(0.1, 0, None, None, 1, seed))
    indices = np.flatnonzero(get_split_mask(member, "train"))
    outputs = Ridge(alpha=50).fit(features[indices], labels[indices, 0]).predict(features)[:, None]
    priors = estimate_weight_priors(member.targets, member.rows, ["age"], features, outputs)
    member = member._replace(values=outputs[:count], weight_priors=priors)
    (calibration,) = calibrate_members([member], ["age"], "val")
    new_rows = [{"age": str(age)} for age in ages[count:]]
    combined, parts = calibration.covariates.compute_outputs(outputs[count:], new_rows)
    return np.corrcoef(np.hstack([labels[count:], *parts.values(), combined]).T)[0, 1:]


def test_probe_predicts_each_group_from_other_groups():
    rng, groups = np.random.default_rng(0), np.array(list("aabcbbdeee"))
    features, residuals = zscore(rng.normal(size=(10, 4))), rng.normal(size=(10, 2))
    ridge = Ridge(alpha=image_weight.RIDGE_PENALTY * 4, fit_intercept=False)
    expected = cross_val_predict(ridge, features, residuals, groups=groups, cv=LeaveOneGroupOut())
    assert image_weight._predict_out_of_group(features, residuals, groups) == pytest.approx(
        expected
    )


def test_regions_of_one_slide_give_no_evidence_for_image_weight():
    rng, targets = np.random.default_rng(0), Targets((TARGETS["value"],))
    labels = rng.normal(size=(60, 1))
    rows = [row._replace(split="train") for row in build_rows(targets, labels, rng.random(60))]
    linked_rows = [row._replace(linked_patient="0") for row in rows]
    targets = targets.fit_label_statistics(labels)
    unlinked_prior, linked_prior = (
        estimate_weight_priors(targets, cohort, ["age"], labels, labels)[0]
        for cohort in (rows, linked_rows)
    )
    assert unlinked_prior > 0.5
    assert linked_prior == 0


def test_uninformative_image_does_not_lower_correlation():
    _, covariates, combined = np.mean(
        [compare_with_covariates(seed, 200, 0) for seed in range(8)], 0
    )
    assert combined > covariates - 0.005


def test_strong_image_keeps_its_weight_with_few_validation_patients():
    *parts, combined = np.mean([compare_with_covariates(seed, 80, 1) for seed in range(8)], 0)
    assert combined > max(parts)


def test_repeated_slides_of_a_patient_count_once_in_a_quantile():
    scores = np.repeat(np.arange(19.0), 5)
    assert find_conformal_quantile(scores, np.full(95, 0.2), 0.9) == 17
    assert find_conformal_quantile(scores[5:], np.full(90, 0.2), 0.95) is None


@pytest.mark.slow
def test_sensitivity_is_reached_in_the_scored_folds():
    labels, detections = (np.arange(300) < 105)[:, None].astype(float), []
    rows = build_rows(SENSITIVITY_TARGETS, labels)
    split_config = adjust_val_fraction(
        SplitConfig(0.1, None, 3, None, 1, 0), rows, SENSITIVITY_TARGETS, False
    )
    assert split_config.val_fraction == 0.4  # 28 of a fold's 70 positive training patients
    members = build_members(SENSITIVITY_TARGETS, rows, labels[:, 0], split_config)
    for seed in range(30):
        image_signal = labels[:, 0] + np.random.default_rng(seed).normal(size=300)
        for member in members:
            outputs = build_outputs(SENSITIVITY_TARGETS.items[0], image_signal)
            (calibration,) = calibrate_members([member._replace(values=outputs)], [], "val")
            (target,) = calibration.targets
            positive_outputs = outputs[get_split_mask(member, "oof") & (labels[:, 0] == 1)]
            detections += [
                target.build_prediction(target.compute_slide_scores(row)).label == "1"
                for row in positive_outputs
            ]
    assert 0.95 <= np.mean(detections) < 0.985


@pytest.mark.parametrize(
    ("positive_count", "is_fixed", "val_count"), [(75, True, 5), (30, False, 10)]
)
def test_unreachable_sensitivity_is_rejected_with_the_count(positive_count, is_fixed, val_count):
    rows = build_rows(SENSITIVITY_TARGETS, (np.arange(300) < positive_count)[:, None].astype(float))
    with pytest.raises(
        InputError, match=f"needs 28 validation patients with y=1 .* has {val_count};"
    ):
        adjust_val_fraction(
            SplitConfig(0.1, None, 3, None, 1, 0), rows, SENSITIVITY_TARGETS, is_fixed
        )


@pytest.mark.parametrize(("is_weighted", "expected"), [(True, "c"), (False, "a")])
def test_multiclass_decision_follows_the_class_weights(is_weighted, expected):
    target = ClassTarget("y", list("abc"), class_fractions=[0.6, 0.3, 0.1], is_weighted=is_weighted)
    scores = {"p_a": 0.5, "p_b": 0.2, "p_c": 0.3}
    assert replace(target, offsets=[0, 0, -1]).build_prediction(scores).label == expected
    # Models of formats 1 and 2 have no `offsets`.
    assert target.build_prediction(scores).label == "a"
