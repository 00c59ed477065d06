"""The metric, class and error tables of `evaluate`, on constructed predictions."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import recall_score, roc_auc_score

import wsitool
from tests.bags import write_labels
from tests.evaluation.factories import (
    make_class_predictions,
    make_noisy_predictions,
    make_survival_predictions,
    write_prediction_table,
)
from wsitool.evaluation import tables
from wsitool.evaluation.subgroups import Grouping

pytestmark = pytest.mark.usefixtures("skip_figures")

LABELS, IS_MALE = np.arange(120) % 2, np.arange(120) % 4 < 2
NOISE = np.random.default_rng(0).normal(size=(3, 120))
# Model "a" is predictive only in men, "b" is noise, and "c" is weakly predictive in all patients.
LOGITS = {"a": 4 * (LABELS - 0.5) * IS_MALE + NOISE[0], "b": NOISE[1], "c": LABELS + NOISE[2]}


@pytest.fixture
def evaluate_models(cli):
    """Return a function that runs `evaluate` on some models of `LOGITS`, and returns its output."""

    def run_evaluate(names, *options):
        for name in names:
            write_prediction_table(name, make_class_predictions(LABELS, LOGITS[name]))
        labels = write_labels(count=120, label=["negative", "positive"], sex="mmff", age=str)
        return cli("evaluate", *names, "--labels", labels, *options).stdout

    return run_evaluate


def read_auc_rows():
    return pl.read_parquet("evaluation/metrics.parquet").filter(metric="auc")


def test_model_differences_are_adjusted_by_holm(evaluate_models):
    assert "auc: adjusted p" in evaluate_models("abc")
    smaller_p_row, larger_p_row = read_auc_rows().drop_nulls("against").sort("p_value").to_dicts()
    assert smaller_p_row["p_adjusted"] == pytest.approx(2 * smaller_p_row["p_value"])
    assert larger_p_row["p_adjusted"] == pytest.approx(larger_p_row["p_value"])


def test_subgroup_tests_are_adjusted_over_all_columns(evaluate_models):
    output = evaluate_models("a", "--by", "sex", "--by", "age")
    assert "label, age 40 to <80: 40 slides, 20 positive" in output
    female_row, male_row = read_auc_rows().filter(by="sex").to_dicts()
    assert male_row["value"] == pytest.approx(roc_auc_score(LABELS[IS_MALE], LOGITS["a"][IS_MALE]))
    # The p-value is adjusted for four comparisons: one for sex, and three for age.
    assert (
        male_row["p_adjusted"] == female_row["p_adjusted"] == pytest.approx(4 * male_row["p_value"])
    )
    assert male_row["p_adjusted"] < 0.001
    assert read_auc_rows().filter(by="age")["p_adjusted"].min() > 0.05


def test_subgroup_test_ignores_score_shifts_between_other_subgroups():
    """Every site has the same AUC, but any two sites pooled have a higher AUC."""
    sites, noise = np.arange(900) // 300, np.tile(np.random.default_rng(0).normal(size=300), 3)
    labels = np.tile(np.arange(300) % 10, 3) < np.array([1, 5, 9])[sites]
    scored = make_class_predictions(labels, 5 * sites - 5 + noise, site=sites)
    table = tables.build_metric_table(tables.build_subgroup_rows(scored, [Grouping("site")], 0))
    assert table.filter(metric="auc")["p_value"].min() > 0.05


def test_errors_are_ranked_by_log_loss(evaluate_models):
    evaluate_models("ab")
    errors = pl.read_parquet("evaluation/errors.parquet").filter(predictions="a")
    losses = np.logaddexp(0, (1 - 2 * LABELS) * LOGITS["a"])
    assert errors["rank"].to_list() == list(range(1, 121))
    assert errors["slide_id"].to_list() == [f"s{index}" for index in np.argsort(-losses)]
    assert errors["loss"].to_numpy() == pytest.approx(np.sort(losses)[::-1])


@pytest.mark.parametrize("seed", range(5))
def test_survival_loss_counts_misranked_pairs(seed):
    rng = np.random.default_rng(seed)
    times, events, risks = rng.integers(1, 9, 37), rng.random(37) < 0.6, rng.normal(size=37).round()
    is_later = (times > times[:, None]) | ((times == times[:, None]) & ~events)
    discordance = events[:, None] * is_later * (1 + np.sign(risks - risks[:, None])) / 2
    losses = make_survival_predictions(times, events, risks).compute_losses()
    assert losses == pytest.approx((discordance.sum(0) + discordance.sum(1)) / 36)


def test_calibration_error_does_not_cancel_between_bins():
    """The top class is calibrated at 0.7, but the positive class is overpredicted by 0.1."""
    labels = np.append(np.arange(100) < 20, np.arange(100) < 60)
    scored = make_class_predictions(labels, np.log(7 / 3) * np.repeat([-1, 1], 100))
    assert scored.compute_metrics()["calibration_error"] == pytest.approx(0.1)
    _, positive_row = tables.build_class_rows(scored)
    assert (positive_row.size, positive_row.expected) == pytest.approx((80, 100))


@pytest.mark.slow
def test_class_table_of_44_classes_matches_sklearn_within_80_columns(cli):
    scored = make_noisy_predictions(44, 132)
    directory = write_prediction_table("predictions", scored)
    labels = write_labels(count=132, label=scored.target.classes)
    lines = cli("evaluate", directory, "--labels", labels).stdout.splitlines()
    assert sum(line.startswith("class ") for line in lines) == 1 + 44
    assert max(map(len, lines)) <= 80
    y_true, probabilities = scored.labels[:, 0], scored.table.to_numpy()
    table = pl.read_parquet("evaluation/classes.parquet")
    recalls = recall_score(y_true, probabilities.argmax(1), average=None)
    aucs = roc_auc_score(y_true, probabilities, multi_class="ovr", average=None)
    assert table["recall"].to_numpy() == pytest.approx(recalls)
    assert table["auc"].to_numpy() == pytest.approx(aucs)


def test_integer_folds_of_external_predictions_widen_intervals():
    scored = make_class_predictions(LABELS, LOGITS["c"])
    labels = write_labels(count=120, label=["negative", "positive"])
    widths = []
    for name, columns in {"plain": {}, "folds": {"fold": pl.int_range(120) // 24}}.items():
        metrics = wsitool.evaluate(write_prediction_table(name, scored, **columns), labels).metrics
        low, high = metrics.filter(metric="auc")["low", "high"].row(0)
        widths.append(high - low)
    assert widths[1] / widths[0] == pytest.approx(1.5, rel=0.05)
