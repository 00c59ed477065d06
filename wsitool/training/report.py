"""Writing a model's `run/` directory: its splits, history, and held-out predictions and metrics."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from wsitool.artifacts import prediction_table, training_set
from wsitool.artifacts.files import write_json
from wsitool.artifacts.header import Header, read_header
from wsitool.artifacts.model import HISTORY_FILE, METRICS_FILE
from wsitool.artifacts.records import FORMAT_VERSION
from wsitool.artifacts.tables import read_table, write_table
from wsitool.cohort.splits import OUT_OF_FOLD, Cohort, MemberId
from wsitool.evaluation.held_out import HeldOutReport, build_held_out_report
from wsitool.inference.model import Model
from wsitool.inference.slide_predictor import PredictStep, SlidePredictor
from wsitool.options.groups import to_list
from wsitool.pipeline.runner import update_artifacts
from wsitool.targets.registry import Targets
from wsitool.training.plan import TrainingRun
from wsitool.training.run_record import add_caveats, describe_run
from wsitool.training.study import Study


def write_history(run_directory: Path, histories: Mapping[MemberId, pl.DataFrame]) -> None:
    tables = (_add_member_columns(member, history) for member, history in histories.items())
    write_table(run_directory / HISTORY_FILE, pl.concat(tables))


def write_run_report(
    directory: Path, model: Model, run: TrainingRun, study: Study
) -> HeldOutReport:
    """Write the splits, predictions and metrics to `directory`, and return the report.

    The held-out slides are predicted by the `predict` command's `PredictStep`, using `model`
    as it is saved.
    """
    # The positive class affects only the report, so --positive overrides the stored class.
    pairs = zip(model.targets, Targets.from_json(run.first_member.info.targets), strict=True)
    targets = Targets(tuple(stored.with_report_settings(current) for stored, current in pairs))
    training_slides = _write_splits(directory, run, study, targets)
    headers, rows, folds = [], [], []
    for fold, fold_model, held_out_rows in _pair_models_with_held_out_rows(model, run):
        headers += _predict_held_out(directory, fold_model, held_out_rows, run)
        rows += held_out_rows
        folds += [fold] * len(held_out_rows)
    labels = _build_label_table(rows, targets).with_columns(fold=pl.Series(folds, dtype=pl.String))
    overlap = training_set.TrainingOverlap.from_headers(training_slides, headers)
    metadata = prediction_table.PredictionTableMetadata(
        model.info.id, "..", targets.to_json(), overlap, to_list(study.table.where), model.info.per
    )
    table = prediction_table.write_predictions(directory, headers, metadata, labels)
    parts = {
        name: read_table(path)
        for name in prediction_table.PART_DESCRIPTIONS
        if (path := prediction_table.get_part_path(directory, name)).exists()
    }
    report = build_held_out_report(table, parts, rows, targets, study.table.site_column, study.seed)
    report = add_caveats(report, table, model, run, study)
    design = describe_run(model, study, run.name)
    run_metadata = {"format_version": FORMAT_VERSION, "model": model.info.id, "design": design}
    write_json(directory / METRICS_FILE, run_metadata | report.to_json())
    return report


def _add_member_columns(member: MemberId, rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(fold=pl.lit(member.fold or None, pl.String), member=member.number)


def _build_label_table(rows: Cohort, targets: Targets) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "slide_id": [row.slide for row in rows],
            **targets.build_label_columns(np.array([row.y_true for row in rows])),
            "patient_id": [row.patient for row in rows],
            "split": [row.split for row in rows],
        }
    )


def _write_splits(
    directory: Path, run: TrainingRun, study: Study, targets: Targets
) -> pl.DataFrame:
    """Write the tables of splits, excluded slides and identifiers, and return the training set.

    The training set includes the training slides of the parent models (the screen and --init).
    """

    def write_rows(name: str, rows: Sequence[object], schema: Mapping[str, Any]) -> None:
        write_table(directory / name, pl.DataFrame(rows, schema, orient="row"))

    hash_rows = [(key, *artifact.header.input_hash) for key, artifact in run.artifacts.items()]
    hash_columns = [name for name in training_set.TRAINING_SET_COLUMNS if name != "patient_id"]
    hashes = pl.DataFrame(hash_rows, dict.fromkeys(hash_columns, pl.String), orient="row")
    splits = pl.concat(
        _add_member_columns(member, _build_label_table(plan.cohort, targets))
        for member, plan in run.members.items()
    ).join(hashes, "slide_id", maintain_order="left")
    write_table(directory / training_set.SPLITS_FILE, splits)

    failed_ids = (row.slide for row in study.first_cohort if row.slide not in run.artifacts)
    failures = [(slide_id, training_set.FAILED_REASON) for slide_id in failed_ids]
    exclusions = [*study.exclusion_reasons.items(), *failures]
    write_rows(training_set.LEFT_OUT_FILE, exclusions, {"slide_id": pl.String, "reason": pl.String})

    identifiers = [
        (row.slide, [training_set.format_identifier(*pair) for pair in row.identifiers])
        for row in run.first_member.cohort
    ]
    schema = training_set.TRAINING_SET_SCHEMA
    identifier_schema = {name: schema[name] for name in ("slide_id", "identifiers")}
    write_rows(training_set.IDENTIFIERS_FILE, identifiers, identifier_schema)

    inherited_slides = pl.DataFrame(schema=schema)
    for parent in run.trainer.parent_models:
        if (parent_slides := training_set.read_training_set(parent.directory)) is not None:
            inherited_slides = pl.concat([inherited_slides, parent_slides])
    if len(inherited_slides):
        write_table(directory / training_set.INHERITED_FILE, inherited_slides)
    training_slides = training_set.read_run_training_set(directory)
    assert training_slides is not None
    return training_slides


def _pair_models_with_held_out_rows(
    model: Model, run: TrainingRun
) -> Iterator[tuple[str | None, Model, Cohort]]:
    """Yield (fold, model, rows) for each fold's ensemble, and then for the whole model."""
    networks_by_fold: dict[str, list[Model]] = {}
    for member, network in zip(run.members, model.members, strict=True):
        if member.fold:
            networks_by_fold.setdefault(member.fold, []).append(network.restore_fold_calibration())
    for fold, networks in networks_by_fold.items():
        if rows := [row for row in run.members[MemberId(fold)].cohort if row.split == OUT_OF_FOLD]:
            yield fold, Model.from_members(networks), rows
    cohort = run.first_member.cohort
    has_test_rows = any(row.split == "test" for row in cohort)
    split = "test" if has_test_rows or networks_by_fold else "val"
    if rows := [row for row in cohort if row.split == split]:
        yield None, model, rows


def _predict_held_out(
    directory: Path, model: Model, rows: Cohort, run: TrainingRun
) -> list[Header]:
    pipeline = run.trainer.pipeline.with_recipe(model.info.recipe)
    slides, rows_by_slide = (
        [run.inputs[row.slide] for row in rows],
        {row.slide: row for row in rows},
    )
    predictor = SlidePredictor.from_cohort(model, pipeline, rows_by_slide, slides)
    step = PredictStep(pipeline, directory, False, predictor)
    result = update_artifacts(step, predictor.sort_by_patient(slides))
    return list(map(read_header, result.check_failures(allow_failures=False).artifacts.values()))
