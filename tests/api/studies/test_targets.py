"""Training on each kind of target, with synthetic features that have a known effect."""

import json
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

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_report")]

SLIDE_COUNT = 60
SURVIVAL_OPTIONS = "--time-column", "months", "--event-column", "died"


def write_study(**columns):
    """Write a cohort. Odd-indexed slides have shifted features, higher scores and earlier death."""
    noise = np.random.default_rng(0).normal(size=SLIDE_COUNT)
    defaults = {
        "score": lambda index: 100 + 30 * (index % 2) + 3 * noise[index],
        "months": lambda index: round((60 - 45 * (index % 2)) * np.exp(noise[index] / 4), 1),
        "died": [1, 1, 1, 1, 0],
    }
    write_cohort(count=SLIDE_COUNT)
    return write_labels(count=SLIDE_COUNT, **defaults | columns)


def evaluate_metrics(cli, inputs="model"):
    cli("evaluate", inputs, "--labels", "labels.csv")
    rows = pl.read_parquet("evaluation/metrics.parquet").filter(pl.col("low").is_not_null())
    return {(row["target"], row["metric"]): row for row in rows.to_dicts()}


def test_mixed_targets_with_missing_labels_train_as_one_model(cli):
    write_study(mutated=[0, 1, 0, 1, "NA", ""])
    columns = (
        "--label-column=label",
        "--label-column=mutated",
        "--value-column=score",
        *SURVIVAL_OPTIONS,
    )
    stderr = run_train_to_convergence(cli, *columns, "--folds", 2, "--survival-at", 24).stderr
    assert "1 is an event (48 rows)" in stderr
    metrics = evaluate_metrics(cli)
    assert metrics["label", "auc"]["count"] == SLIDE_COUNT
    assert metrics["mutated", "auc"]["count"] == 40
    for key in (("label", "auc"), ("mutated", "auc"), ("score", "r")):
        assert metrics[key]["value"] > 0.85
    assert metrics["months", "c_index"]["value"] > 0.7

    cli("predict", write_cohort("new", 20, seed=1))
    rows = read_prediction_table().with_columns(odd=pl.col("slide_id").str.slice(1).cast(int) % 2)
    even_means, odd_means = (
        rows.group_by("odd").agg(pl.col(pl.Float64).mean()).sort("odd").to_dicts()
    )
    assert (even_means["score.value"], odd_means["score.value"]) == pytest.approx((100, 130), abs=8)
    assert even_means["months.survival_24"] > odd_means["months.survival_24"] + 0.2


@pytest.mark.parametrize(
    "arch", mark_benchmarks(["egt", "gtp", "dsmil", "transmil", "max"], ["max"])
)
def test_architecture_learns_regression_with_survival(cli, arch):
    write_study()
    write_cohort("grid", SLIDE_COUNT, ".h5")  # with tile coordinates
    width_option = "--set=query_width=16" if arch == "dsmil" else "--set=width=16"
    settings = f"--arch={arch}", width_option, "--set=epochs=3", "--set=learning_rate=0.02"
    run_train(cli, "--value-column=score", *SURVIVAL_OPTIONS, settings=settings, inputs=["grid"])
    rows = read_prediction_table("model/run").filter(split="test")
    assert rows.select(pl.corr("score.value", "score.true_value")).item() > 0.7
    assert rows.select(pl.corr("months.risk", "months.time")).item() < -0.5


@pytest.mark.benchmark
@pytest.mark.usefixtures("disable_cohort_repetition")
def test_intervals_cover_chance_level_for_shuffled_labels(cli):
    order = np.random.default_rng(0).permutation(SLIDE_COUNT)
    table = pl.read_csv(write_study())
    table.with_columns(pl.exclude("slide_id", "patient_id").gather(order)).write_csv("labels.csv")
    run_train(cli, "--label-column=label", "--value-column=score", *SURVIVAL_OPTIONS, "--folds", 2)
    metrics = evaluate_metrics(cli)
    for key, chance_level in (
        (("label", "auc"), 0.5),
        (("score", "r"), 0),
        (("months", "c_index"), 0.5),
    ):
        assert metrics[key]["low"] < chance_level < metrics[key]["high"]


@pytest.mark.usefixtures("small_figures")
def test_effect_map_highlights_lesion_that_raises_risk(cli):
    write_study()
    for index in range(SLIDE_COUNT):
        tiles = make_features(index, tiles=24)
        tiles[[5, 6], :4] += 4 * (index % 2)
        write_bag(f"lesions/s{index}.h5", tiles)
    run_train_to_convergence(
        cli, "--set=width=16", "--ensemble=3", *SURVIVAL_OPTIONS, arch="abmil", inputs=["lesions"]
    )
    cli("predict", "lesions/s1.h5", "--effects")
    tiles = pl.read_parquet("predictions/s1.attention.parquet").sort("x", "y")
    (effect,) = (tiles[name].to_numpy() for name in tiles.columns if name.startswith("effect"))
    assert set(effect.argsort()[-2:]) == {5, 6}
    assert effect[[5, 6]].min() > 10 * np.abs(np.delete(effect, [5, 6])).max()
    assert cli("heatmap", "predictions", "--map=effect").stdout


def test_sensitivity_option_moves_operating_point(cli):
    for index in range(200):
        write_bag(f"features/s{index}.npy", make_features(index, 0.15 * (index % 2)))
    write_labels(count=200)
    metrics = {}
    for name, options in {"balanced": (), "sensitive": ("--sensitivity", 0.95)}.items():
        run_train_to_convergence(
            cli, "--test-fraction=0.4", "--val-fraction=0.5", "-o", name, *options
        )
        metrics[name] = json.loads(Path(name, "run/metrics.json").read_text())
    assert metrics["sensitive"]["sensitivity"] >= 0.9 > metrics["balanced"]["sensitivity"]
    assert metrics["balanced"]["specificity"] > metrics["sensitive"]["specificity"]
