"""`wsitool.train`: train and save a model for each variant.

A variant is a combination of an architecture, a training fraction and a repeat.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from wsitool.api.wrapper import build_pipeline, wrap_command
from wsitool.artifacts.ownership import check_outputs
from wsitool.cohort.stored_splits import StoredSplits
from wsitool.errors import check_option
from wsitool.evaluation.held_out import HeldOutReport
from wsitool.models.registry import get_architecture
from wsitool.options import commands
from wsitool.pipeline.inputs import SlideFiles
from wsitool.training.calibration import calibrate_run
from wsitool.training.fitting import gather_run_inputs
from wsitool.training.plan import plan_run
from wsitool.training.publish import publish_model, read_model_json
from wsitool.training.repository_files import ignore_run_directory
from wsitool.training.screening import screen_slides
from wsitool.training.search import delete_candidates, fit_candidates, select_candidates
from wsitool.training.search_grid import list_candidates, parse_search
from wsitool.training.state import use_work_directory
from wsitool.training.study_builder import build_study, check_architecture_options
from wsitool.training.summary import list_summary_paths, write_summary
from wsitool.training.tile_training import TileTrainer
from wsitool.training.variants import list_variants, warn_about_other_models
from wsitool.utils.files import check_output_directory
from wsitool.utils.notebook import TableReprMixin

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class TrainingResult(TableReprMixin):
    """The held-out results of `train`. `os.fspath(result)` returns the model's directory."""

    path: Path
    reports: dict[str, HeldOutReport]  # by variant name (abmil, abmil/repeat-2); empty for a shard
    # With several repeats or training fractions: the primary metric, averaged over the repeats.
    summary: pl.DataFrame | None = None

    @property
    def report(self) -> HeldOutReport:
        """The report of the first architecture."""
        return next(iter(self.reports.values()))

    @property
    def table(self) -> pl.DataFrame:
        """The held-out metrics, with one row per architecture, target and split."""
        rows = [
            {"arch": arch, "target": name, "split": split}
            | {key: getattr(metrics, key) for key in result.target.printed_metrics}
            for arch, report in self.reports.items()
            for name, result in report.targets.items()
            for split, metrics in ((result.split, result.metrics), ("test", result.test))
            if metrics
        ]
        return pl.DataFrame(rows, infer_schema_length=None)

    def build_repr_content(self) -> tuple[str, pl.DataFrame]:
        return f"the model in {self.path}", self.table

    def __fspath__(self) -> str:
        return str(self.path)


@wrap_command(commands.Train)
def train(options: commands.Train) -> TrainingResult:
    output_directory, settings = options.out, options.settings
    specs = {name: get_architecture(name) for name in options.architectures}
    variants = list_variants(list(specs), options.train_fraction, options.repeats)
    grid = parse_search(options.search, settings)
    check_output_directory(output_directory)
    check_output_directory(options.work_dir, "--work-dir")
    check_option(0 <= options.seed < 2**62, f"--seed must be in [0, 2**62), got {options.seed}")
    check_architecture_options(options, specs.values(), {**settings, **list_candidates(grid)[0]})
    directories = {variant: variant.get_directory(output_directory) for variant in variants}
    existing_json = {variant: read_model_json(directories[variant]) for variant in variants}
    if has_summary := len(variants) > len(specs):
        check_outputs(list_summary_paths(output_directory))
    tile_trainer = TileTrainer(options)
    study = build_study(options, specs, build_pipeline(options))

    # Plan every variant first, so that errors are raised before hours of embedding or training.
    studies, plans = {}, {}
    for variant in variants:
        studies[variant] = study.for_variant(variant, options.val_fraction is not None)
        run = plan_run(studies[variant], variant.arch, settings, grid, directories[variant])
        tile_trainer.check_plan(run)
        run_name = options.run_name and "/".join([options.run_name, *variant.path_parts])
        plans[variant] = replace(run, name=run_name)
    if options.splits_from:
        StoredSplits(options.splits_from).log_differences(study.rows)
    with use_work_directory(options.work_dir):
        runs, inputs = {}, dict[str, SlideFiles]()
        # Two-scale architectures come first, so that single-scale ones can reuse the features.
        for variant in sorted(
            variants, key=lambda variant: (-specs[variant.arch].scale_count, variant)
        ):
            plan = plans[variant]
            run = gather_run_inputs(plan, inputs, options.allow_missing, options.patient_ids)
            tile_trainer.check_inputs(run)
            runs[variant.name], inputs = run, inputs or run.feature_inputs
        if options.stages.screen_encoder:
            runs = {
                name: screen_slides(name, run, study, options.allow_missing)
                for name, run in runs.items()
            }
        candidates = fit_candidates(runs, study, options.execution.is_in_shard)
        if options.execution.shard:
            log.info(
                "this shard is done; when all shards are, run the command without --shard to join "
                "them"
            )
            return TrainingResult(output_directory, {})
        if len(variants) > 1:
            ignore_run_directory(output_directory)
        reports = {}
        for variant in variants:
            run, networks = select_candidates(runs[variant.name], candidates[variant.name])
            model = calibrate_run(run, tile_trainer.add_classifiers(run, networks))
            reports[variant] = publish_model(run, model, studies[variant], existing_json[variant])
            delete_candidates(runs[variant.name])
            options.progress.finished(run.model_directory)
    summary = write_summary(output_directory, reports, runs) if has_summary else None
    warn_about_other_models(output_directory, directories.values())
    reports_by_name = {variant.name: report for variant, report in reports.items()}
    return TrainingResult(output_directory, reports_by_name, summary)
