"""Factories of `ScoredPredictions` with constructed values."""

from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

from wsitool.cohort.labels import SlideRecord
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.targets.classes import ClassTarget
from wsitool.targets.survival import SurvivalTarget


def make_scored_predictions(
    target, predictions, labels, patients=None, folds=(), unit="slides", **columns
):
    """Build predictions for slides s0, s1, …; each has its own patient unless `patients` is given.

    `columns` are further columns of the label table.
    """
    records = []
    for index, patient in enumerate(range(len(labels)) if patients is None else patients):
        values = {name: str(column[index]) for name, column in columns.items()}
        records.append(SlideRecord(f"s{index}", f"p{patient}", None, values))
    fold_by_slide = {f"s{index}": str(fold) for index, fold in enumerate(folds)}
    table, labels = pl.DataFrame(predictions), np.array(labels, float)
    return ScoredPredictions(target, table, records, labels, unit, fold_by_slide)


def make_class_predictions(labels, logits, **options):
    """Return binary `ScoredPredictions`, where `logits` are those of the class "positive"."""
    predictions = {"p_negative": expit(-logits), "p_positive": expit(logits)}
    target = ClassTarget("label", ["negative", "positive"])
    return make_scored_predictions(target, predictions, np.array(labels)[:, None], **options)


def make_noisy_predictions(class_count, slide_count, seed=0):
    """Return better-than-chance predictions. The labels cycle through "class 00", "class 01", …"""
    rng, names = np.random.default_rng(seed), [f"class {index:02}" for index in range(class_count)]
    labels = np.arange(slide_count) % class_count
    noise = rng.normal(size=(slide_count, class_count))
    odds = np.exp(noise + np.log(class_count) * np.eye(class_count)[labels])
    predictions = dict(zip((f"p_{name}" for name in names), odds.T / odds.sum(1), strict=True))
    return make_scored_predictions(ClassTarget("label", names), predictions, labels[:, None])


def make_survival_predictions(times, events, risks, **options):
    predictions = {
        "risk": risks,
        "risk_group": np.where(risks > 0, "high", "low"),
        "survival_10": np.exp(-np.exp(risks) * 10 / 15),
    }
    target = SurvivalTarget("time", "event", times=[10.0])
    return make_scored_predictions(target, predictions, np.column_stack([times, events]), **options)


def write_prediction_table(directory, scored, **columns):
    """Write `directory/predictions.parquet` as another program would, and return `directory`."""
    Path(directory).mkdir()
    table = scored.table.with_columns(slide_id=pl.Series(scored.slide_ids), **columns)
    table.write_parquet(f"{directory}/predictions.parquet")
    return directory
