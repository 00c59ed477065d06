"""Placeholders, encodings and invalid values in label tables, through the CLI."""

import json
from pathlib import Path

import polars as pl
import pytest

from tests.bags import run_train, write_cohort, write_labels
from tests.slide_files import write_slide

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")


@pytest.fixture(autouse=True)
def _write_features(_use_temporary_directory):
    write_cohort()


def read_classes():
    return json.loads(Path("model/model.json").read_text())["classes"]


def read_splits():
    return pl.read_parquet("model/run/splits.parquet")


PLACEHOLDERS = (
    "[Not Available]",
    "'--",
    "#VALUE!",
    "<NA>",
    "[Unknown]",
    "Not Reported",
    "#DIV/0!",
    ".",
)


def test_placeholder_is_not_a_class(cli):
    run_train(
        cli,
        labels=write_labels(
            label=lambda index: PLACEHOLDERS[index] if index < 8 else "ab"[index % 2]
        ),
    )
    assert (read_classes(), len(read_splits())) == (["a", "b"], 16)


def test_placeholder_is_not_a_patient(cli):
    write_labels(patient_id=lambda index: PLACEHOLDERS[index] if index < 8 else index)
    assert run_train(cli, status=1).stderr.count("has no patient") == 8


def test_benign_class_is_stored_in_predictions(cli):
    run_train(cli, "--benign", "negative", labels=write_labels(label=["negative", "positive"]))
    path = next(Path("model/run").glob("*.attention.*"))
    (description,) = json.loads(cli("info", path, "--format=json").stdout)
    assert description["prediction"]["benign"] == "negative"


def test_splits_keep_slides_with_shared_case_id_together(cli):
    labels = write_labels(case_id=lambda index: index % 12)
    run_train(cli, "--folds", 2, "--test-fraction", 0.2, labels=labels)
    rows = read_splits().with_columns(case=pl.col("slide_id").str.slice(1).cast(int) % 12)
    assert rows["case", "fold", "split"].n_unique() == 12 * 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [("7,0.25\n", "lists none of the slides"), ("7,0.25\nb,0.5\n", "lists 7 and not 007")],
)
def test_mpp_table_with_unmatched_ids_is_rejected(cli, rows, message):
    for name in ("007", "b"):
        write_slide(Path(f"slides/{name}.tiff"))
    Path("mpp.csv").write_text(f"slide_id,mpp\n{rows}")
    assert message in cli("mask", "slides", "--slide-mpp", "mpp.csv", status=1).stderr


@pytest.mark.parametrize(
    "options", ["--seed 1 --seed=2", "--set epochs=3", "-o a --out b", "--labels x"]
)
def test_conflicting_option_values_are_rejected(cli, options):
    run_train(cli, *options.split(), labels=write_labels(), status=2)
    assert not Path("model").exists()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excel_encodings_keep_accents_in_classes(cli, encoding):
    text = Path(write_labels(label=["bénin", "malin"])).read_text()
    Path("labels.csv").write_bytes(text.encode(encoding))
    run_train(cli)
    assert read_classes() == ["bénin", "malin"]


def test_missing_header_is_reported(cli):
    Path("bare.csv").write_text(Path(write_labels()).read_text().partition("\n")[2])
    assert "has no header" in run_train(cli, labels="bare.csv", status=1).stderr


def test_continuous_label_error_suggests_value_column(cli):
    result = run_train(cli, labels=write_labels(label=lambda index: index / 7), status=2)
    assert "--value-column label" in result.stderr


SURVIVAL_OPTIONS = "--time-column", "time", "--event-column", "event"


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, ("--merge", "tumor=normal"), "no slide has the label tumor"),
        ({"label": [*"abcd"]}, ("--merge", "d=c", "--merge", "c=b"), "name the final class"),
        ({"time": ["", 5], "event": [0, 1]}, SURVIVAL_OPTIONS, "time of their last follow-up"),
        (
            {"time": [3, 5, 8], "event": [1], "patient_id": [*"pqrs"]},
            SURVIVAL_OPTIONS,
            "differ in time",
        ),
        (
            {"time": [3, 5], "disease_free": ["yes", "no"]},
            (*SURVIVAL_OPTIONS[:3], "disease_free"),
            "1 means censored",
        ),
        ({"age": [*range(40, 63), "old"]}, ("--covariate", "age"), "'old', which is not a number"),
        (
            {"age": [40, 50, 60], "patient_id": [*"pqrstuvw"]},
            ("--covariate", "age", "--per", "patient"),
            "differ in age",
        ),
    ],
)
def test_inconsistent_table_is_rejected_before_training(cli, columns, options, message):
    status = 2 if "--merge" in options or "disease_free" in options else 1
    stderr = run_train(cli, *options, labels=write_labels(**columns), status=status).stderr
    assert message in " ".join(stderr.split())
    assert not Path("model").exists()
