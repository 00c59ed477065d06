"""A seeded subset of tests/benchmarks/validity.py, whose full tables are in docs/validity.md."""

import numpy as np
import polars as pl
import pytest

from tests.benchmarks import validity
from tests.benchmarks.simulation import TARGETS, Effects, SimulatedStudy

pytestmark = [pytest.mark.slow, pytest.mark.benchmark]


@pytest.fixture(scope="module")
def simulation_results():
    """Simulate 2 studies for each of 6 independently seeded table rows: 12 per scenario."""
    rows = [(kind, design, 60) for kind in TARGETS for design in validity.DESIGNS]
    return pl.concat(validity.simulate_row(*row, range(2)) for row in rows)


def test_false_positives_are_rare(simulation_results):
    assert simulation_results.filter(table="null")["value"].mean() <= 0.07


def test_intervals_cover_the_true_metrics(simulation_results):
    assert simulation_results.filter(table="coverage")["value"].mean() >= 0.92


def test_formatted_tables_have_one_line_per_row(simulation_results):
    assert [table.count("| 60 |") for table in validity.format_tables(simulation_results)] == [
        6,
        6,
        6,
    ]


def test_cross_validated_noise_needs_the_variance_correction():
    rejections = []
    for seed in range(80):
        study = SimulatedStudy("survival", Effects(), 60, True, seed)
        scored = study.predict_held_out(study.fit_models(study.cohort, []), study.cohort)[""]
        details = scored.target.build_report_details(scored.table, scored.labels)
        _, low, high = scored.compute_intervals(seed, primary_only=True)["c_index"]
        p_value = scored.compute_details()["logrank_p"]
        rejections.append([details["logrank_p"] < 0.05, p_value < 0.05, not low <= 0.5 <= high])
    uncorrected_rate, *rates = np.mean(rejections, axis=0)
    assert max(rates) <= 0.07 < uncorrected_rate
