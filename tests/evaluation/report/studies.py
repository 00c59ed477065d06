"""Constructed studies: the files of a trained model and a label table, written without training."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import polars as pl

from tests.bags import write_labels
from tests.evaluation.factories import make_scored_predictions
from wsitool.artifacts.model import ModelInfo, write_model_info
from wsitool.artifacts.prediction import format_column_name
from wsitool.artifacts.prediction_table import (
    PART_DESCRIPTIONS,
    PredictionTableMetadata,
    get_part_path,
)
from wsitool.artifacts.tables import write_table
from wsitool.artifacts.training_set import TrainingOverlap, read_training_set
from wsitool.recipes import ImportRecipe, Recipe
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.targets.survival import SurvivalTarget
from wsitool.targets.value import ValueTarget
from wsitool.training.feature_trainer import FeatureTrainingSettings

SLIDE_COUNT = 48
BINARY_TARGET = ClassTarget(
    "label", ["normal", "tumour"], class_fractions=[0.5, 0.5], threshold=0.682
)
IMPORTED_RECIPE = Recipe(imported=ImportRecipe("", 8, (None,), has_coordinates=False))
# Slides 0 to 31 are the training set, 32 to 35 the validation set, and 36 to 47 the test set.
SINGLE_SPLIT = {None: ["train"] * 32 + ["val"] * 4 + ["test"] * 12}
NO_TEST_SET = {None: ["train"] * 24 + ["val"] * 24}
# Fold "0" holds out slides 0 to 17, and fold "1" slides 18 to 35. Slides 36 to 47 are the test set.
TWO_FOLDS = {
    "0": ["oof"] * 18 + ["train"] * 12 + ["val"] * 6 + ["test"] * 12,
    "1": ["train"] * 12 + ["val"] * 6 + ["oof"] * 18 + ["test"] * 12,
}


def make_small_survival_cohort():
    """Return scored survival predictions with Kaplan-Meier curves that are simple to verify."""
    labels = [[2, 1], [4, 0], [6, 1], [12, 0], [1, 1], [3, 1], [3, 0], [8, 1]]
    columns = {"risk": [-1.0, -1, -1, 5, 1, 1, 1, 1], "risk_group": ["low"] * 4 + ["high"] * 4}
    return make_scored_predictions(
        SurvivalTarget("time", "event"), columns, labels, unit="patients"
    )


def make_censored_cohort():
    """Return scored predictions of 80 randomly censored patients, sorted by survival at time 12."""
    rng, survival = np.random.default_rng(0), np.linspace(0.2, 0.9, 80)
    event_times, censoring_times = rng.exponential(-12 / np.log(survival)), rng.uniform(5, 40, 80)
    labels = np.column_stack(
        [np.minimum(event_times, censoring_times), event_times < censoring_times]
    )
    target = SurvivalTarget("time", "event", times=[12.0])
    return make_scored_predictions(target, {"survival_12": survival}, labels, unit="patients")


def write_study_labels(**columns):
    """Write `labels.csv`. Odd-indexed slides are tumours, with higher scores and earlier events."""
    defaults = {
        "score": lambda index: index % 2 + index / 100,
        "time": lambda index: 60 - 25 * (index % 2) - index / 3,
        "event": [1, 1, 0],
    }
    return write_labels(count=SLIDE_COUNT, **defaults | columns)


def make_model(targets=(BINARY_TARGET,), training=None, **fields):
    """Return the `ModelInfo` of a mean-pooling model on imported features, with `fields` set."""
    schedule = asdict(FeatureTrainingSettings(**training or {}))
    model = ModelInfo(
        "mean", {"width": 8}, Targets(targets).to_json(), [], IMPORTED_RECIPE, schedule, 0
    )
    return replace(model, **fields).with_id()


def predict_slide(target, index, is_wrong):
    """Predict slide `index`, whose true class is `index` modulo the number of classes."""
    if isinstance(target, ClassTarget):
        logits = np.random.default_rng(index).normal(size=target.output_count) / 4
        logits[(index + is_wrong) % target.output_count] += 3
        return target.build_prediction(target.compute_slide_scores(logits))
    output = (index + is_wrong) % 2 + index / 100 - 0.7 * (not isinstance(target, ValueTarget))
    return target.build_prediction(target.compute_slide_scores(np.array([output])))


def tabulate_predictions(targets, indices, wrong_indices=()):
    """Tabulate predictions that are correct, except for the slides in `wrong_indices`."""
    return pl.DataFrame(
        {"slide_id": f"s{index}"}
        | {
            format_column_name(target.name, name, len(targets) > 1): value
            for target in targets
            for name, value in predict_slide(target, index, index in wrong_indices).values.items()
        }
        for index in indices
    )


def write_external_predictions(directory, target, indices=range(SLIDE_COUNT), wrong_indices=()):
    """Write only the slide ids and class probabilities, as another program would."""
    Path(directory).mkdir()
    table = tabulate_predictions([target], indices, wrong_indices)
    table.select("slide_id", "^p_.*$").write_parquet(f"{directory}/predictions.parquet")
    return directory


def write_run(
    model, splits=SINGLE_SPLIT, *, design=None, wrong_indices=(), columns=None, caveats=()
):
    """Write `model/` with its `run/`. `columns` are expressions for more prediction columns."""
    (run_directory := Path("model/run")).mkdir(parents=True)
    write_model_info(run_directory.parent, model)
    design = {"patients_known": True} | (design or {})
    patient_prefix = "p" if design["patients_known"] else "s"
    rows = pl.DataFrame(
        [
            (f"s{index}", f"{patient_prefix}{index}", split, fold, 0, f"f{index}", None)
            for fold, names in splits.items()
            for index, split in enumerate(names)
        ],
        dict.fromkeys(("slide_id", "patient_id", "split", "fold"), pl.String)
        | {"member": pl.Int64, "fingerprint": pl.String, "checksum": pl.String},
        orient="row",
    )
    write_table(run_directory / "splits.parquet", rows)
    (run_directory / "metrics.json").write_text(
        json.dumps({"design": design, "caveats": list(caveats)})
    )
    held_out_rows = (
        rows.filter(split="val") if splits is NO_TEST_SET else _select_held_out_rows(rows)
    )
    indices = [int(slide_id[1:]) for slide_id in held_out_rows["slide_id"]]
    table = tabulate_predictions(Targets.from_json(model.targets).items, indices, wrong_indices)
    table = table.hstack(held_out_rows["split", "fold"]).with_columns(flags=pl.lit(""))
    table = table.with_columns(**columns or {})
    metadata = PredictionTableMetadata(model.id, "..", model.targets, read_training_overlap())
    write_table(run_directory / "predictions.parquet", table, metadata)
    for part in PART_DESCRIPTIONS:
        if model.screen_folds if part == "screen" else model.covariates:
            write_table(get_part_path(run_directory, part), table, metadata)
    return "model"


def _select_held_out_rows(rows):
    rows = rows.filter(pl.col("split").is_in(["oof", "test"]))
    rows = rows.with_columns(fold=pl.when(split="oof").then("fold"))
    return rows.unique("slide_id", maintain_order=True)


def read_training_overlap():
    """Return the `TrainingOverlap` that `predict` would record for the training set of `model/`."""
    return TrainingOverlap.from_headers(read_training_set(Path("model")), [])


def write_new_predictions(model, overlap, indices=range(SLIDE_COUNT)):
    """Write `predictions/`, as `predict` would with the model in `model/`."""
    Path("model").mkdir(exist_ok=True)
    Path("predictions").mkdir()
    write_model_info(Path("model"), model)
    table = tabulate_predictions(Targets.from_json(model.targets).items, indices)
    metadata = PredictionTableMetadata(model.id, "../model", model.targets, overlap)
    write_table(Path("predictions/predictions.parquet"), table, metadata)
    return "predictions"
