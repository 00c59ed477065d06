"""`--ordered` through `train`, `predict` and `evaluate`, on features that rise with the grade."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import cohen_kappa_score, recall_score, roc_auc_score

import wsitool
from tests.bags import make_features, read_prediction_table, run_train, write_bag, write_labels
from tests.evaluation.factories import make_scored_predictions
from wsitool.evaluation.cutoffs import split_at_cutoffs
from wsitool.targets.classes import ClassTarget

pytestmark = pytest.mark.usefixtures("skip_report", "disable_cohort_repetition")

GRADES, SLIDE_COUNT = ["low", "mid", "high"], 45  # in alphabetical order, "high" would be first
ORDERED_OPTION = "--ordered", ",".join(GRADES)


def write_graded_cohort():
    """Write slides with the grade `GRADES[index % 3]`, except that the last slide has grade GX."""
    for index in range(SLIDE_COUNT + 1):
        write_bag(f"features/s{index}.npy", make_features(index, index % 3 / 3))
    labels = GRADES * (SLIDE_COUNT // 3) + ["GX"]
    write_labels(count=SLIDE_COUNT + 1, label=labels, age=lambda index: 50 + index % 7)


def compute_quadratic_kappa(table):
    y_true = [int(slide[1:]) % 3 for slide in table["slide_id"]]
    y_pred = list(map(GRADES.index, table["prediction"]))
    return cohen_kappa_score(y_true, y_pred, weights="quadratic")


def get_kappas(result):
    return result.metrics.filter(pl.col("against").is_null(), metric="kappa")["value"].to_list()


@pytest.mark.slow
def test_ensemble_with_covariate_predicts_median_and_reports_quadratic_kappa(cli):
    write_graded_cohort()
    stderr = run_train(cli, *ORDERED_OPTION, "--folds", 2, "--covariate", "age").stderr
    assert "Kappa: quadratic" in " ".join(stderr.split())
    assert pl.read_parquet("model/run/left_out.parquet")["slide_id"].to_list() == ["s45"]
    cli("predict", "features", "--clinical", "labels.csv")
    held_out_table = read_prediction_table("model/run")
    for table in read_prediction_table(), held_out_table:
        probabilities = table.select("^p_.*$")
        assert probabilities.columns == [f"p_{name}" for name in GRADES]
        medians = (probabilities.to_numpy().cumsum(1) >= 0.5).argmax(1)
        assert table["prediction"].to_list() == [GRADES[index] for index in medians]
        assert (medians != probabilities.to_numpy().argmax(1)).any()
    kappas = get_kappas(wsitool.evaluate("model", "labels.csv"))
    assert kappas == pytest.approx([compute_quadratic_kappa(held_out_table)])
    stderr = run_train(cli, "--ordered=mid,low,high", "--folds", 2, status=1).stderr
    assert "classes is" in " ".join(stderr.split())


@pytest.mark.slow
def test_evaluate_scores_unordered_model_in_order_of_option_or_other_model(cli):
    write_graded_cohort()
    run_train(cli, "--missing-value", "GX", "--folds", 2)
    run_train(cli, *ORDERED_OPTION, "--folds", 2, "-o", "ordered")
    tables = read_prediction_table("model/run"), read_prediction_table("ordered/run")
    expected = list(map(compute_quadratic_kappa, tables))
    assert json.loads(Path("model/model.json").read_text())["classes"] == sorted(GRADES)
    result = wsitool.evaluate("model", "labels.csv", ordered=GRADES)
    assert get_kappas(result) == pytest.approx(expected[:1])
    assert result.classes["class"].to_list() == GRADES
    assert get_kappas(wsitool.evaluate(["model", "ordered"], "labels.csv")) == pytest.approx(
        expected
    )


@pytest.mark.slow
def test_paper_option_keeps_order_but_predicts_most_probable_class(cli):
    write_graded_cohort()
    run_train(cli, *ORDERED_OPTION, "--folds", 2, "--paper")
    (target,) = json.loads(Path("model/model.json").read_text())["targets"]
    assert (target["ranks"], target["ordinal"], target["ordinal_loss"]) == ([0, 1, 2], False, False)
    table = read_prediction_table("model/run")
    modes = table.select("^p_.*$").to_numpy().argmax(1)
    assert table["prediction"].to_list() == [GRADES[index] for index in modes]


def test_cutoff_metrics_match_sklearn():
    rng = np.random.default_rng(0)
    probabilities, y_true = rng.dirichlet(np.ones(3), 40), rng.integers(3, size=40)
    target = ClassTarget("label", GRADES, ranks=[0, 1, 2], is_ordinal=True)
    columns = {f"p_{name}": probabilities[:, index] for index, name in enumerate(GRADES)}
    cutoffs = split_at_cutoffs(make_scored_predictions(target, columns, y_true[:, None]))
    assert list(cutoffs) == GRADES[1:]
    for index, cutoff_predictions in enumerate(cutoffs.values(), 1):
        metrics, scores = cutoff_predictions.compute_metrics(), probabilities[:, index:].sum(1)
        assert metrics["auc"] == pytest.approx(roc_auc_score(y_true >= index, scores))
        assert metrics["sensitivity"] == pytest.approx(recall_score(y_true >= index, scores > 0.5))
