"""Cohort selection, covariates, site checks and `--init`, on synthetic features."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tests.bags import (
    make_features,
    read_prediction_table,
    run_train,
    run_train_to_convergence,
    write_bag,
    write_cohort,
    write_labels,
)
from tests.markers import mark_benchmarks

pytestmark = pytest.mark.slow


def read_splits():
    return pl.read_parquet("model/run/splits.parquet")


def read_check_metrics(name):
    """Return {metric: value} for the check `name`, from its "figures" entry in metrics.json."""
    check = json.loads(Path("model/run/metrics.json").read_text())["checks"][name]
    return {key: interval["value"] for key, interval in check["figures"].items()}


@pytest.fixture
def _write_organ_study():
    write_cohort()
    write_labels(count=30, organ=lambda index: "Kidney" if index < 16 else "lung")


@pytest.mark.usefixtures("_write_organ_study", "disable_cohort_repetition")
def test_where_restricts_cohort(cli):
    run_train(cli, "--where", "organ=kidney")
    assert set(read_splits()["slide_id"]) == {f"s{index}" for index in range(16)}


@pytest.mark.usefixtures("_write_organ_study")
def test_missing_slide_within_where_is_reported(cli):
    Path("features/s3.npy").unlink()
    assert "1 of 16 labelled slides" in run_train(cli, "--where", "organ=kidney", status=1).stderr


@pytest.mark.usefixtures("_write_organ_study")
def test_misspelled_where_value_is_rejected(cli):
    assert "no row has 'kidny'" in run_train(cli, "--where", "organ=kidny", status=1).stderr


@pytest.mark.usefixtures("disable_cohort_repetition", "skip_report")
def test_evaluate_reuses_merge_and_test_where(cli):
    write_cohort()
    write_labels(label=["a", "b", "a", "c"], site=["north", "east", "west"])
    run_train(cli, "--merge", "b=other", "--merge", "c=other", "--test-where", "site=west")
    assert json.loads(Path("model/model.json").read_text())["classes"] == ["a", "other"]
    assert set(read_splits().filter(split="test")["slide_id"]) == {
        f"s{index}" for index in range(2, 24, 3)
    }
    cli("evaluate", "model", "--labels", "labels.csv")
    assert set(pl.read_parquet("evaluation/metrics.parquet")["count"]) == {8}


@pytest.mark.usefixtures("disable_cohort_repetition")
def test_per_patient_pools_slides_into_one_bag(cli):
    write_cohort(count=40)
    write_labels(count=40, patient_id=lambda index: f"p{index % 20}")
    run_train(cli, "--per", "patient", "--folds", 2)
    assert json.loads(Path("model/run/metrics.json").read_text())["patients"] == 20
    write_bag(
        "joined/both.npy", np.vstack([np.load(f"features/s{index}.npy") for index in (1, 21)])
    )
    cli("predict", "joined", "-o", "expected")
    cli("predict", "features/s1.npy", "features/s21.npy", "--clinical", "labels.csv")
    assert read_prediction_table()["slide_id", "patient_id"].rows() == [("s1;s21", "p1")]
    assert read_prediction_table()["p_tumour"][0] == pytest.approx(
        read_prediction_table("expected")["p_tumour"][0]
    )

    for name in ("s1", "s21"):  # each run pools only its own inputs
        result = cli("predict", f"features/{name}.npy", "--clinical", "labels.csv", "-o", "apart")
    assert read_prediction_table("apart")["slide_id"].to_list() == ["s21"]
    assert "predicted in separate runs" in " ".join(result.stderr.split())


@pytest.mark.usefixtures("disable_cohort_repetition")
def test_covariate_in_wrong_unit_is_flagged_unfamiliar(cli):
    write_cohort(count=40)
    run_train(cli, "--covariate", "age", labels=write_labels(count=40, age=range(40, 80)))
    for name, age in (("years", 60), ("days", 21_900)):
        table = write_labels(f"{name}.csv", age=[age])
        cli("predict", "features/s1.npy", "--clinical", table, "-o", name)
        assert ("unfamiliar" in read_prediction_table(name)["flags"][0]) == (name == "days")


@pytest.mark.usefixtures("disable_cohort_repetition", "skip_figures")
def test_site_check_is_skipped_for_single_test_site(cli):
    write_cohort()
    write_labels(site=["north", "east", "west"])
    options = "--test-where", "site=west", "--site-column", "site"
    assert "come from one site" in run_train(cli, *options).stderr
    assert read_check_metrics("site") == {}
    cli("evaluate", "model", "--labels", "labels.csv")
    assert "come from one site" in Path("evaluation/index.html").read_text()


def test_class_directories_may_repeat_file_names(cli):
    for index in range(24):
        write_bag(
            f"features/{['normal', 'tumour'][index % 2]}/{index // 2}.npy",
            make_features(index, index % 2),
        )
    run_train_to_convergence(cli, "--folds", 2, labels="features")
    rows = read_prediction_table("model/run")
    assert len(rows) == 24
    assert (rows["prediction"] == rows["label"]).mean() > 0.9
    assert all(label in slide for slide, label in rows["slide_id", "label"].rows())


def write_covariate_study(is_image_informative):
    """Write a cohort with a `score` column, and return the `train` options that predict it.

    The score depends on age and stage and, if `is_image_informative`, on the slide's features.
    """
    ages = np.random.default_rng(0).normal(60, 10, 90).round()
    write_cohort(count=90)
    write_labels(
        count=90,
        age=lambda index: ages[index] if index % 15 else "NA",
        stage=["I", "II", "III"],
        score=lambda index: (
            ages[index] + 10 * (index % 3 == 1) + 30 * is_image_informative * (index % 2)
        ),
    )
    return "--value-column=score", "--covariate=age", "--covariate=stage", "--folds=2"


@pytest.mark.parametrize("is_image_informative", mark_benchmarks([False, True], [True]))
def test_covariate_check_detects_whether_image_adds_information(cli, is_image_informative):
    stderr = run_train_to_convergence(cli, *write_covariate_study(is_image_informative)).stderr
    assert ("The image adds to the covariates" in stderr) == is_image_informative
    metrics = read_check_metrics("covariates")
    assert metrics["both"] > 0.85
    gain = metrics["both"] - metrics["covariates alone"]
    assert metrics["both minus covariates"] == pytest.approx(gain)
    image_predictions = pl.read_parquet("model/run/predictions.image.parquet")
    correlation = image_predictions.select(pl.corr("value", "true_value")).item()
    assert metrics["image alone"] == pytest.approx(correlation)


@pytest.mark.usefixtures("disable_cohort_repetition")
def test_predict_reads_covariates_from_clinical_table(cli):
    run_train(cli, *write_covariate_study(is_image_informative=False)[:-1])  # without folds
    for name in "abc":
        write_bag(f"new/{name}.npy", make_features(0))
    assert "--clinical" in cli("predict", "new", status=2).stderr
    for age in (80, 70):  # a changed table invalidates the predictions
        Path("new.csv").write_text(f"slide_id,age,stage\na,40,I\nb,{age},i\nc,,I\n")
        cli("predict", "new", "--clinical", "new.csv")
        younger_row, older_row, imputed_row = read_prediction_table().sort("slide_id").to_dicts()
        assert older_row["value"] - younger_row["value"] == pytest.approx(age - 40, rel=0.15)
    assert younger_row["value"] < imputed_row["value"] < older_row["value"]
    assert ["missing-covariate" in row["flags"] for row in (older_row, imputed_row)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("is_site_effect", mark_benchmarks([False, True], [True]))
def test_site_check_detects_model_that_learned_only_site(cli, is_site_effect):
    """Odd-indexed slides have shifted features.

    The index parity determines the site if `is_site_effect`, and the class otherwise.
    """
    parity = np.arange(120) % 2
    noisy_parity = parity ^ (np.random.default_rng(0).random(120) < 0.2)
    site, label = (parity, noisy_parity) if is_site_effect else (noisy_parity, parity)
    write_cohort(count=120)
    write_labels(count=120, label=list(label), site=list(site))
    stderr = run_train_to_convergence(cli, "--site-column=site", "--folds=2").stderr
    assert read_check_metrics("site")["site alone"] > 0.7
    assert ("The site explains this result" in stderr) == is_site_effect


@pytest.fixture
def init_options(cli, disable_cohort_repetition):
    """Train the model `first` on 20 of 40 patients, and return options to initialize from it.

    The options set a negligible learning rate, so that training leaves the weights unchanged.
    """
    write_cohort(count=40)
    write_labels(count=40, part=lambda index: "first" if index < 20 else "second")
    run_train(cli, "--where=part=first", "--seed=1", "-o", "first")
    return "--set=learning_rate=1e-9", "--init", "first"


def test_init_copies_weights(cli, init_options):
    run_train(cli, *init_options, "--where=part=second", "-o", "second")
    ranks = []
    for model in ("first", "second"):
        cli("predict", "features", "--model", model, "-o", f"by-{model}")
        ranks.append(read_prediction_table(f"by-{model}")["p_tumour"].rank().to_list())
    assert ranks[0] == ranks[1]


def test_init_model_trained_on_held_out_patient_is_rejected(cli, init_options):
    assert "was trained on" in run_train(cli, *init_options, "--folds=2", status=1).stderr


@pytest.mark.parametrize("has_run_directory", [True, False])
@pytest.mark.usefixtures("skip_figures")
def test_report_warns_if_init_training_set_is_unknown(cli, init_options, has_run_directory):
    if not has_run_directory:
        shutil.rmtree("first/run")  # a published model has no `run/` directory
    run_train(cli, *init_options, "--where=part=second")
    cli("evaluate", "model", "--labels", "labels.csv")
    page = Path("evaluation/index.html").read_text()
    assert ("built on another model whose training set is unknown" in page) != has_run_directory


@pytest.mark.usefixtures("disable_cohort_repetition", "skip_report")
def test_evaluate_subsets_apply_within_training_where(cli):
    write_cohort(count=40)
    write_labels(
        count=40, organ=lambda index: "kidney" if index < 32 else "lung", sex=["f", "f", "m", ""]
    )
    run_train(cli, "--where", "organ=kidney", "--folds", 2)
    cli("evaluate", "model", "--labels", "labels.csv", "--by", "sex")
    counts = dict(pl.read_parquet("evaluation/metrics.parquet")["group", "count"].rows())
    assert counts == {"all": 32, "f": 16, "m": 8, "missing": 8}
    cli("evaluate", "model", "--labels", "labels.csv", "--where", "sex=f")
    assert set(pl.read_parquet("evaluation/metrics.parquet")["count"]) == {16}
