"""The handler of `train`, which prints the held-out results on standard error."""

import math
from collections.abc import Mapping
from statistics import fmean, stdev
from typing import TYPE_CHECKING

from wsitool.cli.console import console
from wsitool.cli.printing import format_value_for_table, print_table
from wsitool.options.commands import Train
from wsitool.utils.formatting import format_interval, format_limits

if TYPE_CHECKING:
    from polars import DataFrame

    from wsitool.evaluation.checks import CheckResult
    from wsitool.evaluation.held_out import HeldOutMetrics, HeldOutReport

METRIC_HEADINGS = {
    "f1": "F1",
    "auc": "AUC",
    "r2": "R²",
    "mae": "MAE",
    "ppv": "PPV",
    "npv": "NPV",
    "c_index": "C-index",
    "uno_c_index": "Uno's C",
    "time_auc": "time AUC",
    "brier": "Brier score",
    "logrank_p": "log-rank p",
}
DETECTION_METRICS = "sensitivity", "specificity", "ppv", "npv", "average_precision"
SPLIT_TEMPLATES = {"oof": "{} by cross-validation", "test": "test {}", "val": "validation {}"}
MAX_CONFUSION_MATRIX_CLASSES = 8


def run_train(options: Train) -> None:
    from wsitool.api.train import train

    result = train(options)
    if options.quiet or not result.reports:
        return
    if result.summary is None:
        _print_reports(result.reports)
    else:
        _print_summary(result.summary, result.reports)
        console.print(f"This table is also in {result.path / 'run' / 'summary.parquet'}.")


def _print_summary(summary: DataFrame, reports: Mapping[str, HeldOutReport]) -> None:
    """Print the mean of the primary metric over the repeats, and each distinct warning."""
    console.print("\nMeans over the repeats. SD is over the repeats, which share their patients.")
    rows = []
    for row in summary.iter_rows(named=True):
        training_size = f"{row['train_fraction']:g}", f"{row['train_patients']:.0f}"
        metric = f"{_get_heading(row['metric'])} ({row['split']})"
        limits = format_limits(row["low"], row["high"]) or "none"
        statistics = row["value"], limits, row["sd"], row["repeats"]
        rows.append([row["arch"], row["target"], *training_size, metric, *statistics])
    headings = "", "target", "fraction", "patients", "metric", "mean", "95% CI", "SD", "repeats"
    print_table(headings, rows, stderr=True)
    warnings: dict[str, list[str]] = {}
    for name, report in reports.items():
        for target, target_report in report.targets.items():
            for check in target_report.checks.values():
                if check.is_warning:
                    warnings.setdefault(f"{target}: {check.verdict}", []).append(name)
    for text, names in warnings.items():
        console.print(f"In {len(names)} of {len(reports)} models, {text}", style="bold yellow")


def _print_reports(reports: Mapping[str, HeldOutReport]) -> None:
    """Print each target's metrics and checks, with one row per architecture."""
    targets = next(iter(reports.values())).targets
    for target in targets:
        target_reports = {arch: report.targets[target] for arch, report in reports.items()}
        first_report = next(iter(target_reports.values()))
        title = f"Results for {target} on" if len(targets) > 1 else "Results on"
        metrics = {arch: report.metrics for arch, report in target_reports.items()}
        _print_metrics(title, first_report.split, target_reports, metrics)
        for arch, report in target_reports.items():
            for name, check in report.checks.items():
                _print_check(f"{arch}, {name} check", check)
        if first_report.test:
            metrics = {arch: report.test for arch, report in target_reports.items() if report.test}
            _print_metrics(title, "test", target_reports, metrics)


def _print_check(title: str, check: CheckResult) -> None:
    texts = []
    for key, interval in check.intervals.items():
        p_value = check.p_values.get(key, math.nan)
        suffix = f", p {format_value_for_table(p_value)}" if p_value >= 0 else ""
        texts.append(f"{key} {interval}{suffix}")
    if texts:
        console.print(f"{title}, {_get_heading(check.metric)}: {'; '.join(texts)}.")
    verdict = f"{check.verdict} {check.note}".strip()
    console.print(verdict, style="bold yellow" if check.is_warning else None)


def _get_heading(metric: str) -> str:
    return METRIC_HEADINGS.get(metric, metric.replace("_", " "))


def _print_metrics(
    title: str,
    split: str,
    reports: Mapping[str, HeldOutReport],
    metrics_by_arch: Mapping[str, HeldOutMetrics],
) -> None:
    target = next(iter(reports.values())).target
    fields = vars(next(iter(metrics_by_arch.values())))  # the keys depend on the kind of target
    unit = "slides" if "slides" in fields else "patients"
    caption = f"\n{title} {fields[unit]} {SPLIT_TEMPLATES[split].format(unit)}"
    if fields.get("positives") is not None:
        caption += f" ({fields['positives']} {'events' if 'events' in fields else 'positive'})"
    if "averaging" in fields:
        caption += f". F1 and recall: {fields['averaging']}. Kappa: {fields['kappa_weights']}"
    console.print(f"{caption}.")
    names, rows = target.printed_metrics, []
    for arch, metrics in metrics_by_arch.items():
        limits = format_limits(*metrics.interval or (None, None)) or "none"
        rows.append([arch, *(getattr(metrics, name) for name in names), limits])
        if split == "oof":
            fold_statistics = (_format_fold_statistics(reports[arch], name) for name in names)
            rows.append(["folds, mean±SD", *fold_statistics, None])
    headings = "", *map(_get_heading, names), f"{_get_heading(target.primary_metric)}, 95% CI"
    print_table(headings, rows, stderr=True)
    if split == "oof":
        console.print("Intervals and p-values allow for the dependence between the folds.")
    if positive_class := fields.get("sought"):
        for arch, metrics in metrics_by_arch.items():
            text = ", ".join(_format_metric(metrics, name) for name in DETECTION_METRICS)
            console.print(f"{arch}, detecting class {positive_class}: {text}")
    classes = fields.get("classes", ())
    if len(metrics_by_arch) == 1 and 2 < len(classes) <= MAX_CONFUSION_MATRIX_CLASSES:
        confusion_rows = (
            [name, *row] for name, row in zip(classes, fields["confusion"], strict=True)
        )
        print_table(["true \\ predicted", *classes], confusion_rows, stderr=True)


def _format_metric(metrics: HeldOutMetrics, name: str) -> str:
    """Format one metric, with its 95% interval if it has one."""
    low, high = metrics.intervals.get(name) or (None, None)
    interval = format_interval(getattr(metrics, name), low, high, format_value_for_table)
    return f"{_get_heading(name)} {interval}"


def _format_fold_statistics(report: HeldOutReport, name: str) -> str | None:
    """Return `MEAN±SD` of a metric over the folds; None for a p-value or fewer than two values."""
    values = [value for fold in report.folds.values() if (value := getattr(fold, name)) is not None]
    if len(values) < 2 or name.endswith("_p"):
        return None
    return f"{fmean(values):.3f}±{stdev(values):.3f}"
