"""The report's tables and notes for each kind of target, and their layout."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest
from sksurv.nonparametric import kaplan_meier_estimator

from tests.evaluation.factories import make_noisy_predictions, make_scored_predictions
from tests.evaluation.report.studies import make_censored_cohort, make_small_survival_cohort
from wsitool.evaluation.report.formatting import ReportTable, format_estimate
from wsitool.evaluation.report.presenters import create_presenter
from wsitool.targets.classes import ClassTarget


def test_survival_errors_are_ranked_by_discordant_pairs():
    (error_table,) = create_presenter(make_small_survival_cohort()).tabulate_errors(lambda _: [])
    # p3 outlived five patients with a lower risk. p0 has four discordant pairs and two tied ones.
    assert error_table.rows[:2] == [
        ["p0", "2", "yes", "−1.00", "low", "1"],
        ["p3", "12", "no", "5.00", "low", "2"],
    ]


def test_median_follow_up_is_reverse_kaplan_meier_estimate():
    scored = make_censored_cohort()
    times, events = scored.labels.T
    step_times, probabilities = kaplan_meier_estimator(events == 1, times, reverse=True)
    text = " ".join(create_presenter(scored).describe_metrics())
    assert f"follow-up was {step_times[probabilities <= 0.5][0]:.3g} " in text


def test_class_table_has_wilson_interval_for_perfect_recall():
    columns = {f"p_class {index:02}": np.arange(24) % 3 == index for index in range(3)}
    scored = replace(make_noisy_predictions(3, 24), table=pl.DataFrame(columns).cast(pl.Float64))
    (table,) = create_presenter(scored).tabulate_details(seed=0)
    low = binomtest(8, 8).proportion_ci(method="wilson").low
    assert table.rows[0][2:4] == ["8 (8.0)", f"1.000 ({low:.3f} to 1.000)"]


def test_class_errors_list_each_slide_with_its_original_label():
    target = ClassTarget("label", ["benign", "low", "high"])
    columns = {"p_benign": [0.9, 0.1, 0.8], "p_low": [0.09, 0.7, 0.1], "p_high": [0.01, 0.2, 0.1]}
    scored = make_scored_predictions(
        target, columns, [[2], [2], [0]], patients=[0, 0, 0], label=["4+5", "4+4", "0+0"]
    )
    (error_table,) = create_presenter(scored).tabulate_errors(lambda _: [])
    assert error_table.rows == [
        ["s0", "high", "4+5", "benign", "0.010", "1"],
        ["s1", "high", "4+4", "low", "0.200", "2"],
    ]


def test_wide_table_is_split_with_first_column_repeated():
    parts = ReportTable("Metrics.", ["", *"abcdef"], [["AUC", *"123456"]]).split_columns()
    assert [part.columns for part in parts] == [["", *"abcd"], ["", *"ef"]]
    assert [part.rows for part in parts] == [[["AUC", *"1234"]], [["AUC", *"56"]]]


def test_from_columns_fills_missing_cells_within_each_block():
    counts, metrics = {"a": {}, "b": {"Events": "3"}}, {"a": {"AUC": "1"}, "b": {}}
    table = ReportTable.from_columns("", counts, metrics)
    assert table.columns == ["", "a", "b"]
    assert table.rows == [["Events", "–", "3"], ["AUC", "1", "–"]]


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((0.5, -0.25, 0.75), "0.500 (−0.250 to 0.750)"),
        ((1.0, 1.0, 1.0), "1.000"),
        ((2.0, 0.5, math.inf), "2.00"),
        ((0.5, math.nan, math.nan), "0.500"),
        ((None, None, None), "–"),
    ],
)
def test_estimate_omits_unusable_limits(interval, expected):
    assert format_estimate(*interval) == expected
