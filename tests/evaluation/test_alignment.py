"""Comparison of models whose targets differ in ways that would change a metric's meaning."""

import polars as pl
import pytest

from tests.bags import run_train, write_cohort, write_labels

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("disable_cohort_repetition", "skip_figures"),
]

SURVIVAL_OPTIONS = "--time-column=months", "--event-column=died"


@pytest.fixture(autouse=True)
def _write_survival_cohort(_use_temporary_directory):
    write_cohort()
    write_labels(months=lambda index: 5 + 3 * index, died=[1, 1, 0])


def read_differences():
    metrics = pl.read_parquet("evaluation/metrics.parquet").drop_nulls(["against", "value"])
    return dict(metrics["metric", "value"].iter_rows())


def test_identical_models_with_opposite_positive_classes_do_not_differ(cli):
    for name in ("tumour", "normal"):
        run_train(cli, "--folds=2", "--positive", name, "-o", name)
    cli("evaluate", "tumour", "normal", "--labels", "labels.csv")
    differences = read_differences()
    assert {"sensitivity", "average_precision"} <= differences.keys()
    assert differences == pytest.approx(dict.fromkeys(differences, 0), abs=0.005)


def test_survival_models_are_compared_at_their_shared_times(cli):
    for name, times in {"early": (20, 30), "late": (30, 50), "other": (40,)}.items():
        options = (f"--survival-at={time}" for time in times)
        run_train(cli, *SURVIVAL_OPTIONS, *options, "--test-fraction=0.5", "-o", name)
    cli("evaluate", "early", "late", "--labels", "labels.csv")
    assert read_differences()["brier"] == pytest.approx(0)
    result = cli("evaluate", "early", "other", "--labels", "labels.csv", status=1)
    assert "different times" in result.stderr
