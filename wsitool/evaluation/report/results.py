"""The report's section for one target, with the models that predict it side by side."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

import polars as pl

from wsitool.artifacts.prediction_table import PART_DESCRIPTIONS
from wsitool.evaluation.alignment import are_comparable
from wsitool.evaluation.estimates import Interval
from wsitool.evaluation.report.figures import draw_comparison
from wsitool.evaluation.report.formatting import (
    MISSING,
    HeatmapLink,
    ReportTable,
    format_count,
    format_estimate,
    format_list,
    format_metric,
    format_metric_name,
    format_p_value,
)
from wsitool.evaluation.report.heatmap_links import HeatmapFinder
from wsitool.evaluation.report.plotting import CaptionedFigure
from wsitool.evaluation.report.presenters import create_presenter
from wsitool.evaluation.report.sentences import format_sentence, format_sentences
from wsitool.evaluation.report.study_design import get_split_name
from wsitool.evaluation.scored_sets import ScoredSet
from wsitool.evaluation.tables import CheckResults
from wsitool.targets.base import Target

CHECK_KINDS = "covariates", "screen", "site"
COVARIATE_SUMMARY_LABELS = {
    "image alone": "image alone",
    "covariates alone": "covariates alone",
    "both minus covariates": "gain from adding the image",
}
SITE_VERDICT_LABELS = {
    "model": "overall",
    "within sites": "within sites",
    "image alone within sites": "within sites from the image alone",
    "site alone": "from the site alone",
}
SPLIT_SUFFIXES = {"oof": " (cross-validation)", "test": " (test set)", "val": " (validation set)"}


class ModelResult:
    """One model's predictions, metrics and checks for one target. `name` is its display name."""

    def __init__(
        self,
        name: str,
        scored_set: ScoredSet,
        target_index: int,
        metrics: pl.DataFrame,
        checks: CheckResults,
    ) -> None:
        self.name, self.scored_set, self.target_index = name, scored_set, target_index
        self.scored = scored_set.scored_targets[target_index]
        self.target, self.presenter = self.scored.target, create_presenter(self.scored, name)
        self.main_metrics = self.target.primary_metric, *self.presenter.get_secondary_metrics()
        result_key = scored_set.name, self.target.name
        self.checks = {key[2]: check for key, check in checks.items() if key[:2] == result_key}
        rows = metrics.filter(predictions=scored_set.name, target=self.target.name)
        self.differences = rows.drop_nulls("against")
        self.overall_rows = rows.filter(pl.col("against").is_null(), pl.col("by").is_null())
        self.unit_rows = self.overall_rows.filter(unit=self.scored.unit)
        self.intervals = _index_intervals(self.unit_rows, "metric")
        groups = rows.drop_nulls("by").group_by("by", maintain_order=True)
        self.subgroup_rows = {column: group for (column,), group in groups}

    @property
    def size_label(self) -> str:
        """The number of scored cases and their split, as in `334 patients (cross-validation)`."""
        size = format_count(len(self.scored), self.scored.unit)
        if not self.scored_set.source.is_held_out:
            return size
        return size + SPLIT_SUFFIXES[get_split_name(self.scored_set)]

    def is_comparable_to(self, other: ModelResult) -> bool:
        first, second = self.scored_set, other.scored_set
        is_same_target = are_comparable(first.source, self.target, second.source, other.target)
        return is_same_target and first.split == second.split

    def compute_fold_metrics(self) -> dict[str, float]:
        """Compute the primary metric in each fold of a cross-validation."""
        folds = {} if self.scored_set.split else self.scored.split_by_fold()
        return {name: fold.compute_primary_metric() for name, fold in folds.items()}

    def tabulate_gains(self, baseline_name: str) -> dict[str, str]:
        """Format the primary metric's gain over the baseline and the covariates-only submodel."""
        primary_metric, texts = self.target.primary_metric, {}
        for row in self.differences.filter(metric=primary_metric).iter_rows(named=True):
            label = f"minus {baseline_name}"
            texts[label] = format_estimate(row["value"], row["low"], row["high"])
            texts[f"{label}: adjusted p"] = format_p_value(row["p_adjusted"])
        if check := self.checks.get("covariates"):
            for name, label in COVARIATE_SUMMARY_LABELS.items():
                texts[label] = format_estimate(*check.intervals[name])
        if check := self.checks.get("screen"):
            texts["screen alone"] = format_estimate(*check.intervals["screen alone"])
        metric_name = format_metric_name(primary_metric)
        return {f"{metric_name}, {label}": text for label, text in texts.items()}

    def describe_check(self, kind: str) -> str:
        """Return the check's verdict, with the covariates' names or the site check's estimates."""
        check, model = self.checks[kind], self.scored_set.source.model
        if kind == "covariates" and model and model.covariates:
            names = format_list(model.covariates["names"])
            return f"{format_sentence('covariate-names', names=names)} {check.verdict}"
        estimates = [
            f"{format_estimate(*check.intervals[name])} {label}"
            for name, label in SITE_VERDICT_LABELS.items()
            if name in check.intervals and math.isfinite(check.intervals[name].value)
        ]
        if not estimates:
            return check.verdict
        values = {"metric": format_metric_name(check.metric), "estimates": format_list(estimates)}
        return f"{check.verdict} {format_sentence('site-estimates', **values)}"

    def tabulate_subgroups(self, column: str) -> Iterator[ReportTable]:
        """Yield a table of metrics for the subgroups of `column`, then a table of p-values."""
        metrics, target, rows = self.subgroup_rows[column], self.target, []
        has_positives = not metrics["positives"].has_nulls()
        for group in metrics.partition_by("group"):
            name, count, positives = group["group", "count", "positives"].row(0)
            size = f"{count:,} ({positives:,})" if has_positives else f"{count:,}"
            intervals = _index_intervals(group, "metric")
            rows.append([name, size, *(format_estimate(*intervals[m]) for m in self.main_metrics)])
        size_heading = self.scored.unit.capitalize()
        if has_positives:
            size_heading += " (events)" if target.kind == "survival" else " (positives)"
        metric_names = list(map(format_metric_name, self.main_metrics))
        caption = format_sentence("subgroups", column=column, name=self.name)
        yield ReportTable(caption, [column, size_heading, *metric_names], rows)
        tests = metrics.filter(metric=target.primary_metric)["group", "p_value", "p_adjusted"]
        if tests["p_value"].count():
            caption = format_sentence("subgroup-tests", metric=metric_names[0], name=self.name)
            rows = [[name, *map(format_p_value, p_values)] for name, *p_values in tests.iter_rows()]
            yield ReportTable(caption, [column, "p", "Adjusted p"], rows)

    def tabulate_errors(self, heatmaps: HeatmapFinder) -> Iterator[ReportTable]:
        """List the worst errors, each with links to the heatmaps of its slide or patient."""

        def find_links(index: int) -> list[HeatmapLink]:
            record, scored_set = self.scored.records[index], self.scored_set
            slide_ids = [record.slide]
            if self.scored.unit == "patients":
                records = scored_set.by_target[self.target_index].records
                slide_ids = [other.slide for other in records if other.patient == record.patient]
            return heatmaps.find_links(scored_set.source, slide_ids)

        return self.presenter.tabulate_errors(find_links)


class CheckSection(NamedTuple):
    """The results of one kind of check, for all models that were checked."""

    question: str
    verdicts: list[tuple[str, bool]]  # (text, is_warning)
    table: ReportTable


@dataclass
class TargetSection:
    """The results of the models whose targets are comparable. The first one is the baseline."""

    results: list[ModelResult]

    @property
    def baseline(self) -> ModelResult:
        return self.results[0]

    @property
    def metric_name(self) -> str:
        """The display name of the primary metric."""
        return format_metric_name(self.baseline.target.primary_metric)

    @property
    def title(self) -> str:
        title = self.baseline.presenter.format_title()
        return f"{title}, test set" if self.baseline.scored_set.split else title

    @property
    def introduction(self) -> str:
        """The paragraph on the scored cases and on how to read the metrics."""
        baseline, by_target = self.baseline, self.baseline.scored_set.by_target
        sizes = {result.size_label for result in self.results}
        key = "first-scored-on" if len(sizes) > 1 else "scored-on"
        sentences = [format_sentence(key, name=baseline.name, size=baseline.size_label)]
        slide_ids = {slide_id for scored in by_target for slide_id in scored.slide_ids}
        unaggregated_predictions = by_target[baseline.target_index]
        if missing_count := len(slide_ids) - len(unaggregated_predictions):
            count = format_count(missing_count, unaggregated_predictions.unit)
            sentences.append(format_sentence("outcome-missing", count=count))
        return " ".join([*sentences, *baseline.presenter.describe_metrics()])

    def tabulate_summary(self) -> ReportTable:
        """Tabulate the counts, the main metrics, and the differences in the primary metric."""
        baseline, counts, metrics, gains = self.baseline, {}, {}, {}
        for result in self.results:
            name, intervals = result.name, result.intervals
            counts[name] = {"Scored on": result.size_label} | result.presenter.tabulate_counts()
            main_intervals = {m: intervals[m] for m in baseline.main_metrics if m in intervals}
            metrics[name] = _format_intervals(main_intervals, baseline.target)
            gains[name] = result.tabulate_gains(baseline.name)
        chance_level = baseline.target.chance_level
        caption = format_sentence("chance", metric=self.metric_name, chance=chance_level)
        return ReportTable.from_columns(caption, counts, metrics, gains)

    def tabulate_metrics(self) -> Iterator[ReportTable]:
        """Tabulate all metrics: overall, by patient, as differences, by fold and by subgroup."""
        results = {result.name: result for result in self.results}
        target = self.baseline.target
        overall = {name: result.unit_rows for name, result in results.items()}
        yield tabulate_side_by_side(format_sentence("metrics"), overall, target)
        by_patient = {
            name: result.overall_rows.filter(unit="patients") for name, result in results.items()
        }
        if any(
            len(by_patient[name]) and results[name].scored.unit != "patients" for name in results
        ):
            yield tabulate_side_by_side(format_sentence("by-patient"), by_patient, target)
        differences = {name: rows for name in results if len(rows := results[name].differences)}
        if differences:
            caption = format_sentence("differences", name=self.baseline.name)
            yield tabulate_side_by_side(caption, differences, target)
            yield _tabulate_difference_tests(self.baseline, differences)
        by_fold = {name: result.compute_fold_metrics() for name, result in results.items()}
        if any(by_fold.values()):
            yield _tabulate_folds(by_fold, self.metric_name)
        for result in self.results:
            for column in result.subgroup_rows:
                yield from result.tabulate_subgroups(column)

    def draw_figures(self, seed: int) -> Iterator[CaptionedFigure]:
        baseline, models = self.baseline, {result.name: result.scored for result in self.results}
        parts = baseline.scored_set.get_parts(baseline.target_index) if len(models) == 1 else {}
        parts = {PART_DESCRIPTIONS[name]: scored for name, scored in parts.items()}
        yield from baseline.presenter.draw_figures(models, parts, seed)
        if len(intervals := dict(self._list_primary_intervals())) > 1:
            yield draw_comparison(intervals, baseline.target)

    def _list_primary_intervals(self) -> Iterator[tuple[str, Interval]]:
        """Yield a label and the primary metric for each model, check estimate and subgroup."""
        for result in self.results:
            primary_metric = result.target.primary_metric
            yield result.name, result.intervals[primary_metric]
            prefix = f"{result.name}, " if len(self.results) > 1 else ""
            for check in result.checks.values():
                for name, interval in check.intervals.items():
                    if name not in ("both", "model") and "minus" not in name:
                        yield prefix + name, interval
            for column, rows in result.subgroup_rows.items():
                groups = rows.filter(metric=primary_metric)
                for name, interval in _index_intervals(groups, "group").items():
                    count = groups.filter(group=name)["count"][0]
                    yield f"{prefix}{column} {name} (n = {count})", interval

    def build_check_sections(self) -> Iterator[CheckSection]:
        for kind in CHECK_KINDS:
            if results := [result for result in self.results if kind in result.checks]:
                yield self._build_check_section(kind, results)

    def _build_check_section(self, kind: str, results: Sequence[ModelResult]) -> CheckSection:
        models_by_verdict: dict[tuple[str, bool], list[str]] = {}
        estimates, p_values = {}, {}
        for result in results:
            name, check, verdict = result.name, result.checks[kind], result.describe_check(kind)
            models_by_verdict.setdefault((verdict, check.is_warning), []).append(name)
            estimates[name] = {
                key.capitalize(): format_estimate(*interval)
                for key, interval in check.intervals.items()
            }
            p_values[name] = {
                f"{key.capitalize()}: p": format_p_value(p) for key, p in check.p_values.items()
            }
        verdicts = [
            (f"{format_list(names)}: {text}" if len(self.results) > 1 else text, is_warning)
            for (text, is_warning), names in models_by_verdict.items()
        ]
        notes = dict.fromkeys(result.checks[kind].note for result in results)
        caption = " ".join([format_sentence("check", metric=self.metric_name), *notes]).strip()
        table = ReportTable.from_columns(caption, estimates, p_values)
        return CheckSection(format_sentence(f"{kind}-question"), verdicts, table)

    def tabulate_details(self, seed: int) -> list[ReportTable]:
        return [
            table for result in self.results for table in result.presenter.tabulate_details(seed)
        ]

    def tabulate_errors(self, heatmaps: HeatmapFinder) -> list[ReportTable]:
        return [table for result in self.results for table in result.tabulate_errors(heatmaps)]


def build_target_sections(
    sets: Sequence[ScoredSet], names: Mapping[str, str], metrics: pl.DataFrame, checks: CheckResults
) -> list[TargetSection]:
    """Group the comparable targets of `sets`. `names` maps each source to its display name."""
    sections: list[TargetSection] = []
    for scored_set in sets:
        for index in scored_set.scored_targets:
            result = ModelResult(names[scored_set.source.name], scored_set, index, metrics, checks)
            matches = [section for section in sections if result.is_comparable_to(section.baseline)]
            if matches:
                matches[0].results.append(result)
            else:
                sections.append(TargetSection([result]))
    return sections


def tabulate_side_by_side(
    caption: str, rows_by_model: Mapping[str, pl.DataFrame], target: Target | None = None
) -> ReportTable:
    """Build a table with one column per model, from that model's rows of the metric table."""
    columns = {
        name: {"Scored on": format_count(rows["count"][0], rows["unit"][0])}
        | _format_intervals(_index_intervals(rows, "metric"), target)
        for name, rows in rows_by_model.items()
        if len(rows)
    }
    return ReportTable.from_columns(caption, columns)


def _tabulate_difference_tests(
    baseline: ModelResult, by_model: Mapping[str, pl.DataFrame]
) -> ReportTable:
    """Tabulate the p-values. Add the Holm-adjusted values if the adjustment changes any of them."""
    is_adjusted = any((rows["p_value"] != rows["p_adjusted"]).any() for rows in by_model.values())
    columns: dict[str, dict[str, str]] = {name: {} for name in by_model}
    for name, rows in by_model.items():
        for metric, p_value, p_adjusted in rows["metric", "p_value", "p_adjusted"].iter_rows():
            text = format_p_value(p_value)
            if is_adjusted and p_adjusted is not None:
                text += f" ({format_p_value(p_adjusted)})"
            columns[name][format_metric_name(metric, baseline.target)] = text
    caption_conditions = {"difference-tests": True, "adjusted-differences": is_adjusted}
    caption = format_sentences(caption_conditions, name=baseline.name)
    return ReportTable.from_columns(caption, columns)


def _tabulate_folds(by_model: Mapping[str, Mapping[str, float]], metric_name: str) -> ReportTable:
    folds, means = {}, {}
    for name, by_fold in by_model.items():
        if by_fold:
            folds[name] = {f"Fold {fold}": format_metric(value) for fold, value in by_fold.items()}
            means[name] = {"Mean ± standard deviation": _format_mean_and_std(by_fold.values())}
    return ReportTable.from_columns(format_sentence("folds", metric=metric_name), folds, means)


def _format_mean_and_std(values: Iterable[float]) -> str:
    if len(finite_values := list(filter(math.isfinite, values))) < 2:
        return MISSING
    return f"{format_metric(fmean(finite_values))} ± {format_metric(stdev(finite_values))}"


def _format_intervals(by_metric: Mapping[str, Interval], target: Target | None) -> dict[str, str]:
    return {
        format_metric_name(name, target): format_estimate(*by_metric[name]) for name in by_metric
    }


def _index_intervals(rows: pl.DataFrame, key_column: str) -> dict[str, Interval]:
    """Map each value of `key_column` to the interval in its row of the metric table."""
    table = rows.select(key_column, pl.col("value", "low", "high").fill_null(math.nan))
    return {key: Interval(*values) for key, *values in table.iter_rows()}
