"""Which rows and label columns `evaluate` scores, for trained models."""

import json
from pathlib import Path

import polars as pl
import pytest

import wsitool
from tests.bags import run_train, write_cohort, write_labels
from wsitool.artifacts.prediction_table import read_table_metadata

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("disable_cohort_repetition", "skip_figures"),
]

EVALUATE_ARGUMENTS = "evaluate", "model", "--labels", "labels.csv"


@pytest.fixture(autouse=True)
def _write_labeled_cohort(_use_temporary_directory):
    write_cohort(), write_labels()


def test_out_of_fold_and_test_slides_are_scored_separately(cli):
    write_labels(split=lambda index: "test" if index < 6 else "train")
    run_train(cli, "--folds", 2)
    rows = json.loads(cli(*EVALUATE_ARGUMENTS, "--format=json").stdout)
    assert [row["count"] for row in rows if row["metric"] == "auc"] == [18, 6]
    card = Path("model/README.md").read_text()
    assert card.index("on out-of-fold slides (18)") < card.index("on test slides (6)")


def test_model_is_scored_only_against_its_label_column(cli):
    write_labels(label=None, mut_BRAF="01", mut_KRAS="0011", braf_again="01")
    run_train(cli, "--label-column", "mut_BRAF", "--positive", 1)
    stderr = cli(*EVALUATE_ARGUMENTS, "--label-column=mut_KRAS", status=2).stderr
    assert "predicts mut_BRAF, which does not match --label-column mut_KRAS" in stderr
    assert (
        cli(*EVALUATE_ARGUMENTS).stdout
        == cli(*EVALUATE_ARGUMENTS, "--label-column=mut_BRAF=braf_again").stdout
    )
    metrics = dict(pl.read_parquet("evaluation/metrics.parquet")["metric", "value"].rows())
    assert metrics["recall"] == metrics["sensitivity"]  # --positive is inherited from the model


def test_merging_predicted_classes_is_rejected(cli):
    run_train(cli)
    assert (
        "train with --merge" in cli(*EVALUATE_ARGUMENTS, "--merge=tumour=normal", status=1).stderr
    )


def test_allow_missing_describes_absent_training_slides(cli):
    run_train(cli)
    cli(*EVALUATE_ARGUMENTS, "--allow-missing")
    assert "Training" in Path("evaluation/index.html").read_text()


def test_slides_unused_by_train_fraction_are_not_missing(cli):
    run_train(cli, "--train-fraction", 0.5, "--name", "half")
    assert "unused" in pl.read_parquet("model/run/splits.parquet")["split"]
    metrics = wsitool.evaluate("model", "labels.csv").metrics
    assert set(metrics["count"]) == {4}
    assert set(metrics["predictions"]) == {"half"}


def test_run_config_is_found_without_stored_model_path(cli):
    """The path of a model outside the output's parent directory is private, and is not stored."""
    run_train(cli, "-o", "alice/trial/model", "--site-column=label")
    cli("predict", "features", "--model", "alice/trial/model")
    assert read_table_metadata(Path("predictions/predictions.parquet")).model_directory == ""
    cli("evaluate", "predictions", "--labels", "labels.csv")
    run_config = json.loads(Path("alice/trial/model/run/metrics.json").read_text())["design"]
    assert run_config["site_column"] == "label"
    assert "site alone" in pl.read_parquet("evaluation/metrics.parquet")["group"]
