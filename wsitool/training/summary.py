"""The summary of `--repeats` and `--train-fraction`: a table and a learning curve."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import polars as pl

from wsitool.artifacts.model import RUN_DIRECTORY
from wsitool.artifacts.ownership import delete_output
from wsitool.artifacts.tables import write_table
from wsitool.artifacts.training_set import TRAINING_SPLITS
from wsitool.evaluation.held_out import HeldOutReport
from wsitool.training.plan import TrainingRun
from wsitool.training.variants import Variant

CURVE_NAME = "learning-curve"


def list_summary_paths(output_directory: Path) -> list[Path]:
    """Return the path of the summary table, followed by the learning curve's PNG and SVG paths."""
    names = "summary.parquet", f"{CURVE_NAME}.png", f"{CURVE_NAME}.svg"
    return [output_directory / RUN_DIRECTORY / name for name in names]


def write_summary(
    output_directory: Path,
    reports: Mapping[Variant, HeldOutReport],
    runs: Mapping[str, TrainingRun],
) -> pl.DataFrame:
    """Write and return the summary table. With several training fractions, also plot it."""
    patient_counts = {variant: _count_patients(runs[variant.name]) for variant in reports}
    summary = summarize_variants(reports, patient_counts)
    table_path, *curve_paths = list_summary_paths(output_directory)
    write_table(table_path, summary)
    if summary["train_fraction"].n_unique() > 1:
        from wsitool.evaluation.report import learning_curve, plotting

        with plotting.use_report_style():
            figure = learning_curve.draw_learning_curve(summary, CURVE_NAME)
            plotting.save_figure(figure, table_path.parent)
    else:
        for path in curve_paths:
            delete_output(path)
    return summary


def _count_patients(run: TrainingRun) -> float:
    """Return the mean number of training and validation patients of the run's networks."""
    return fmean(
        len({row.patient for row in plan.cohort if row.split in TRAINING_SPLITS})
        for plan in run.members.values()
    )


def summarize_variants(
    reports: Mapping[Variant, HeldOutReport], patient_counts: Mapping[Variant, float]
) -> pl.DataFrame:
    """Average each target's primary metric and its interval over the repeats.

    All repeats use the same patients, so the `sd` column reflects only the splits and seeds. The
    mean over the repeats has no more variance than one repeat, so averaging the bounds of the
    confidence intervals gives a conservative interval.
    """
    rows = []
    for variant, held_out_report in reports.items():
        for name, report in held_out_report.targets.items():
            metric = report.target.primary_metric
            key = variant.arch, name, variant.train_fraction, report.split, metric
            value, interval = getattr(report.metrics, metric), report.metrics.interval
            rows.append((*key, patient_counts[variant], value, *(interval or (None, None))))
    keys = ["arch", "target", "train_fraction", "split", "metric"]
    schema: dict[str, type[pl.DataType]] = dict.fromkeys(keys, pl.String)
    schema |= dict.fromkeys(
        ["train_fraction", "train_patients", "value", "low", "high"], pl.Float64
    )
    bounds = pl.col("low", "high")
    return (
        pl.DataFrame(rows, schema, orient="row")
        .group_by(keys, maintain_order=True)
        .agg(
            pl.col("train_patients", "value").mean(),
            pl.when(bounds.null_count() == 0).then(bounds.mean()).name.keep(),
            sd=pl.col("value").std(),
            repeats=pl.col("value").count().cast(pl.Int64),
        )
    )
