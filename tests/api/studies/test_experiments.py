"""`--search`, `--repeats`, `--train-fraction`, `--splits-from` and `--name`."""

import json
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.bags import write_cohort, write_labels
from wsitool.errors import UsageError
from wsitool.training.search_grid import parse_search

PATIENT_COUNT = 40
TRAINING_OPTIONS = "--set=epochs=6", "--set=width=8"


@pytest.fixture
def train(cli, disable_cohort_repetition):
    inputs = write_cohort(count=PATIENT_COUNT)
    write_labels(count=PATIENT_COUNT)

    def run_train(*options, labels="labels.csv", status=0):
        return cli("train", inputs, "--labels", labels, "--arch=mean", *options, status=status)

    return run_train


def read_model_json(directory="model"):
    return json.loads(Path(directory, "model.json").read_text())


def read_splits(directory):
    return pl.read_parquet(f"{directory}/run/splits.parquet")["fold", "member", "slide_id", "split"]


@pytest.mark.slow
def test_search_selects_candidate_with_lowest_validation_loss(train):
    options = *TRAINING_OPTIONS, "--folds=2", "--val-fraction=0.3"
    train(*options, "--search=learning_rate=1e-9,0.1")
    train(*options, "--set=learning_rate=0.1", "-o", "plain")
    member_pairs = zip(
        read_model_json()["members"], read_model_json("plain")["members"], strict=True
    )
    for member, expected in member_pairs:
        assert member["search"]["selected"] == {"learning_rate": 0.1}
        assert member["search"]["losses"][1] < member["search"]["losses"][0]
        assert member["weights_sha256"] == expected["weights_sha256"]
    assert not Path("work").exists()
    assert "up to date" in train(*options, "--search=learning_rate=1e-9,0.1").stderr
    assert "--search" in train(*options, "--search=learning_rate=0.2,0.1", status=1).stderr


@pytest.mark.slow
def test_search_is_independent_of_test_labels(train):
    table = pl.read_csv("labels.csv").with_row_index()
    is_test = pl.col("index") >= 30
    table = table.with_columns(
        split=pl.when(is_test).then(pl.lit("test")).otherwise(pl.lit("train"))
    )
    table.write_csv("true.csv")
    shifted_labels = pl.when(is_test).then(pl.col("label").shift(1)).otherwise("label")
    table.with_columns(label=shifted_labels).write_csv("wrong.csv")
    for name in ("true", "wrong"):
        train(
            *TRAINING_OPTIONS, "--search=learning_rate=1e-9,0.1", "-o", name, labels=f"{name}.csv"
        )
    assert read_model_json("true")["search"] == read_model_json("wrong")["search"]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["width"], "KEY=A,B"),
        (["width=8,"], "KEY=A,B"),
        (["width=8,16", "width=4,2"], "width is given twice"),
        (["epochs=1,2"], "epochs is given twice"),
        ([f"{key}=1,2,3,4,5" for key in "abc"], "125 combinations"),
    ],
)
def test_malformed_search_is_rejected(entries, message):
    with pytest.raises(UsageError, match=message):
        parse_search(entries, fixed_keys={"epochs"})


@pytest.mark.slow
@pytest.mark.usefixtures("skip_report")
def test_summary_averages_repeats_of_each_train_fraction(cli, train):
    train("--set=epochs=1", "--set=width=8", "--repeats=2", "--train-fraction=0.5,1", "--name=x")
    summary = pl.read_parquet("model/run/summary.parquet")
    assert summary["train_fraction", "train_patients", "repeats"].rows() == [
        (0.5, 16, 2),
        (1, 32, 2),
    ]
    paths = sorted(Path("model/fraction-0.5").glob("repeat-*/run/metrics.json"))
    aucs = [json.loads(path.read_text())["auc"] for path in paths]
    assert summary["value"][0] == pytest.approx(sum(aucs) / 2)
    assert Path("model/run/learning-curve.png").stat().st_size
    cli("evaluate", "model/fraction-0.5/repeat-1", "--labels", "labels.csv")
    metrics = pl.read_parquet("evaluation/metrics.parquet")
    assert metrics["predictions", "count"].row(0) == ("x/fraction-0.5/repeat-1", 8)


@pytest.mark.slow
def test_splits_from_reproduces_folds_with_new_patients_in_training(train):
    pl.read_csv("labels.csv").head(36).write_csv("fewer.csv")
    options = "--set=epochs=1", "--set=width=8"
    train(*options, "--folds=2", "--test-fraction=0.2", "-o", "earlier", labels="fewer.csv")
    assert "lacks these slides" in train(*options, "--splits-from=earlier", "--seed=5").stderr
    expected, actual = read_splits("earlier"), read_splits("model")
    is_earlier_slide = pl.col("slide_id").is_in(expected["slide_id"].implode())
    assert_frame_equal(actual.filter(is_earlier_slide), expected)
    assert actual.filter(~is_earlier_slide)["split"].to_list() == ["train"] * 8
    assert "remove --folds" in train("--splits-from=earlier", "--folds=3", status=2).stderr
