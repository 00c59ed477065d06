"""`wsitool.evaluate`: score predictions against labels, compare models, and write a report."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from wsitool.api.outputs import ANNOTATION_TABLES, EVALUATION_TABLES
from wsitool.api.wrapper import wrap_command
from wsitool.artifacts.index_page import INDEX_FILE
from wsitool.artifacts.ownership import delete_output
from wsitool.artifacts.tables import write_table
from wsitool.cohort.table import is_same_header
from wsitool.errors import check_option
from wsitool.evaluation import tables
from wsitool.evaluation.alignment import align_targets
from wsitool.evaluation.caveats import Caveat, find_evaluation_caveats, log_caveats
from wsitool.evaluation.checks import CheckResult
from wsitool.evaluation.column_selection import select_columns
from wsitool.evaluation.prediction_sets import find_prediction_sets
from wsitool.evaluation.scored_sets import InclusionPolicy, join_labels
from wsitool.options import commands
from wsitool.options.groups import CLASS_MAP, MapChoice
from wsitool.utils.files import check_output_directory
from wsitool.utils.notebook import TableReprMixin

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class EvaluationResult(TableReprMixin):
    """The tables that `evaluate` writes, with its checks and caveats."""

    metrics: pl.DataFrame  # a row per metric; if `against` names a set, the difference from it
    patients: pl.DataFrame
    maps: pl.DataFrame | None  # with annotations, a row for each slide that should have a lesion
    # Keyed by (prediction set, target, kind of check), where the kind is `covariates` or `site`.
    checks: Mapping[tuple[str, str, str], CheckResult]
    classes: pl.DataFrame  # a row for each class of each set
    caveats: Sequence[Caveat]
    errors: pl.DataFrame  # a row for each scored case, by descending loss
    areas: pl.DataFrame | None = None  # with annotations, a row for each slide and tissue class

    def build_repr_content(self) -> tuple[str, pl.DataFrame]:
        names = [column.name for column in self.metrics if column.null_count() < len(column)]
        return "metrics with their 95% intervals", self.metrics.select(names)


@wrap_command(commands.Evaluate)
def evaluate(options: commands.Evaluate) -> EvaluationResult:
    directory, seed, sources = options.out, options.seed, find_prediction_sets(options.inputs)
    check_output_directory(directory)
    check_option(
        bool(options.annotations) or options.choice == MapChoice(),
        "--map, --class, --scale and --target choose a map to score, which needs --annotations",
    )
    check_option(
        bool(options.annotations) or not options.tile_class, "--tile-class needs --annotations"
    )
    check_option(seed >= 0, f"--seed must be at least 0, got {seed}")
    site_column, groupings, grouped_columns, described_columns = select_columns(options, sources)
    policy = InclusionPolicy(options.allow_missing, options.allow_trained, options.patient_ids)
    for index, source in enumerate(sources):
        targets = source.targets.with_orders(options.labels.ordered)
        sources[index] = replace(source, targets=targets.with_positive_class(options.positive))
    sets = [
        scored_set
        for source in align_targets(sources)
        for scored_set in join_labels(
            source, options.labels, grouped_columns, described_columns, policy
        )
    ]
    # Imported after validation, so that a usage error is not delayed by matplotlib's import.
    from wsitool.evaluation.report import page, plotting

    by_target = [
        predictions for scored_set in sets for predictions in scored_set.by_target if predictions
    ]
    plotting.check_figure_outputs(directory, [predictions.target.kind for predictions in by_target])
    caveats, checks = find_evaluation_caveats(sets), tables.run_checks(sets, site_column, seed)
    records = [record for predictions in by_target for record in predictions.records]
    groupings = [
        grouping
        if site_column and is_same_header(grouping.column, site_column)
        else grouping.fit_bins(records)
        for grouping in groupings
    ]
    rows, maps, areas = list(tables.build_metric_rows(sets, groupings, seed)), {}, {}
    if options.annotations:
        from wsitool.artifacts.lesions import LesionReader
        from wsitool.evaluation.class_areas import build_area_rows, score_class_maps
        from wsitool.evaluation.localization import score_maps

        if options.choice.map != CLASS_MAP:
            lesion_reader = LesionReader(options.annotations)
            maps = {
                scored_set.name: score_maps(scored_set, lesion_reader, options.choice)
                for scored_set in sets
            }
            rows += tables.build_map_rows(tables.use_sampling_units(maps, sets), seed)
        areas = score_class_maps(sets, options.annotations, options.tile_class, options.choice)
        rows += build_area_rows(tables.use_sampling_units(areas, sets), seed)
    patients = {scored_set.name: tables.build_patient_table(scored_set) for scored_set in sets}
    result = EvaluationResult(
        tables.build_metric_table([*rows, *tables.build_check_rows(sets, checks)]),
        tables.concatenate_tables(patients),
        tables.concatenate_tables(maps) if maps else None,
        checks,
        tables.build_class_table(sets, seed),
        caveats,
        tables.concatenate_tables(
            {scored_set.name: tables.rank_errors(scored_set) for scored_set in sets}
        ),
        tables.concatenate_tables(areas) if areas else None,
    )
    _write_tables(directory, result)
    report_inputs = page.ReportInputs(
        seed=seed,
        sets=sets,
        metrics=tables.build_metric_table(rows),
        checks=checks,
        described_columns=list(described_columns),
        site_column=site_column,
        caveats=caveats,
        labels=options.labels,
        heatmap_directories=options.heatmaps,
    )
    page.write_report(directory, report_inputs)
    log_caveats(caveats)
    for (name, target, _), check in checks.items():
        level = logging.WARNING if check.is_warning else logging.INFO
        log.log(level, "%s, %s: %s", name, target, check.verdict)
    report_path = directory / INDEX_FILE
    log.info("the ranges are 95%% confidence intervals; the full report is %s", report_path)
    return result


def _write_tables(directory: Path, result: EvaluationResult) -> None:
    """Write each table of `result` as `FIELD.parquet`; delete the file of a field that is None."""
    for name in *ANNOTATION_TABLES, *EVALUATION_TABLES:
        if (table := getattr(result, Path(name).stem)) is None:
            delete_output(directory / name)
        else:
            write_table(directory / name, table)
