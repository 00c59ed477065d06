"""`wsitool.predict`: compute predictions and attention tables from slides or artifacts."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from wsitool.api.wrapper import build_pipeline, wrap_command
from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import ARTIFACT_SUFFIXES, Kind
from wsitool.artifacts.prediction_table import SLIDE_IDS_COLUMN, build_prediction_table
from wsitool.inference import slide_predictor
from wsitool.inference.clinical import read_clinical_rows
from wsitool.inference.model import get_default_model_location
from wsitool.inference.slide_predictor import PredictStep, SlidePredictor
from wsitool.inference.summary import PredictionTableWriter, warn_about_flags
from wsitool.options import commands
from wsitool.options.groups import MODEL_ENV_VAR
from wsitool.pipeline.inputs import SlideFiles, find_slides, index_input_slides, iterate_paths
from wsitool.pipeline.region_splitting import RegionSplitter
from wsitool.pipeline.runner import Run, run_step
from wsitool.pipeline.summary import update_summary


@dataclass(repr=False)
class PredictionRun(Run):
    table: pl.DataFrame = field(default_factory=pl.DataFrame)  # a row for each slide of this run

    def build_repr_content(self) -> tuple[str, pl.DataFrame]:
        return self.status_summary, self.table


@wrap_command(commands.Predict)
def predict(options: commands.Predict) -> PredictionRun:
    if options.model is None and os.environ.get(MODEL_ENV_VAR):
        options.model = Path(get_default_model_location())  # recorded in the saved config file
    model, directory = slide_predictor.open_model_for_prediction(options.model), options.out
    pipeline = build_pipeline(options).with_model_recipe(model.info.recipe)
    unusable_kind = slide_predictor.get_first_unusable_kind(model)
    # With --concatenate, read all of standard input first: a slide has a file for each encoder, and
    # those files may arrive in any order.
    inputs = list(iterate_paths(options.inputs)) if pipeline.is_concatenating else options.inputs
    slides: Iterable[SlideFiles] = find_slides(inputs, unusable_kind, directory)
    predictor = SlidePredictor(model, pipeline, effects=options.effects)
    if options.clinical or model.info.covariates or model.info.per == "patient":
        slides = list(RegionSplitter(lambda _: pipeline, directory).split_slides(list(slides)))
        input_slides = index_input_slides({files.id: files for files in slides})
        rows = read_clinical_rows(model.info, options.clinical, input_slides)
        predictor = SlidePredictor.from_cohort(model, pipeline, rows, slides, options.effects)
        slides = predictor.sort_by_patient(slides)
    run = run_step(PredictStep(pipeline, directory, options.force, predictor), slides)
    writer = PredictionTableWriter(directory, predictor, frozenset(run.artifacts))
    suffix = ARTIFACT_SUFFIXES[Kind.ATTENTION]
    header_cache = (
        update_summary(directory, Kind.ATTENTION, suffix, writer) if options.summary else {}
    )
    headers = [
        header_cache.get(slide_id) or read_header(path) for slide_id, path in run.artifacts.items()
    ]
    warn_about_flags(headers)
    # The table may be printed as CSV, which cannot hold a list column.
    table = build_prediction_table(headers).drop(SLIDE_IDS_COLUMN, strict=False)
    return PredictionRun(**vars(run), table=table).check_failures(options.execution.allow_failures)
