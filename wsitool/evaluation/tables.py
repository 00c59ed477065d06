"""The result tables of `evaluate`: metrics, classes, patients and ranked errors."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from wsitool.evaluation.alignment import are_comparable
from wsitool.evaluation.checks import CheckResult, run_target_checks
from wsitool.evaluation.estimates import (
    Estimate,
    Jackknife,
    adjust_p_values,
    average_estimates,
    subtract_estimates,
)
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.evaluation.scored_sets import ScoredSet
from wsitool.evaluation.subgroups import Grouping
from wsitool.targets.class_metrics import build_auc_interval_spec
from wsitool.targets.classes import ClassTarget
from wsitool.targets.interval_specs import build_bounded_spec, build_proportion_spec

log = logging.getLogger(__name__)

METRIC_SCHEMA = {
    **dict.fromkeys(("predictions", "against", "group", "unit"), pl.String),
    "count": pl.Int64,
    "metric": pl.String,
    **dict.fromkeys(("value", "low", "high"), pl.Float64),
    **dict.fromkeys(("target", "by"), pl.String),
    "positives": pl.Int64,
    **dict.fromkeys(("p_value", "p_adjusted"), pl.Float64),
}
CLASS_SCHEMA = {
    **dict.fromkeys(("predictions", "target", "class"), pl.String),
    "count": pl.Int64,
    **dict.fromkeys(("recall", "precision", "auc"), pl.Float64),
    "mistaken_for": pl.String,
    "mistakes": pl.Int64,
    **dict.fromkeys(("recall_low", "recall_high", "auc_low", "auc_high"), pl.Float64),
    **dict.fromkeys(("expected", "calibration_error"), pl.Float64),
}

CLASS_MAP_UNIT = "class maps"  # the `unit` column of a tile classifier's metric rows

MetricRow = dict[str, Any]  # a subset of the columns of `METRIC_SCHEMA`
CheckResults = dict[tuple[str, str, str], CheckResult]  # by set name, target name and check kind


def build_metric_table(rows: Sequence[MetricRow]) -> pl.DataFrame:
    return pl.DataFrame(rows, METRIC_SCHEMA).fill_nan(None)


def build_metric_rows(
    sets: Sequence[ScoredSet], groupings: Sequence[Grouping], seed: int
) -> Iterator[MetricRow]:
    """Yield each set's metrics, then its differences from the first set of the same split."""
    for scored_set in sets:
        for scored in scored_set.scored_targets.values():
            rows = _build_rows(scored, scored.estimate_metrics(scored.create_jackknife(seed)))
            if len(patient_means := scored.aggregate_by_patient()) < len(scored):
                rows += _build_rows(
                    patient_means,
                    patient_means.estimate_metrics(patient_means.create_jackknife(seed)),
                )
            rows += build_subgroup_rows(scored, groupings, seed)
            yield from (row | {"predictions": scored_set.name} for row in rows)
    test_families: dict[tuple[str, str, str], list[MetricRow]] = defaultdict(list)
    differences = []
    for scored_set in sets:
        baseline = next(other for other in sets if other.split == scored_set.split)
        if scored_set is not baseline:
            for target_name, row in _compare_sets(scored_set, baseline, seed):
                test_families[scored_set.split, target_name, row["metric"]].append(row)
                differences.append(row)
    _add_adjusted_p_values(test_families.values())
    yield from differences


def _build_common_columns(scored: ScoredPredictions) -> MetricRow:
    counts = {"unit": scored.unit, "count": len(scored), "positives": scored.count_positives()}
    return {"group": "all", "target": scored.target.name, **counts}


def _build_rows(scored: ScoredPredictions, estimates: Mapping[str, Estimate]) -> list[MetricRow]:
    values = {metric: estimate.interval._asdict() for metric, estimate in estimates.items()}
    if (p_value := scored.compute_details().get("logrank_p")) is not None:
        values["logrank_p"] = {"value": p_value}
    common_columns = _build_common_columns(scored)
    return [common_columns | {"metric": metric} | row for metric, row in values.items()]


def build_subgroup_rows(
    scored: ScoredPredictions, groupings: Sequence[Grouping], seed: int
) -> list[MetricRow]:
    """Score each subgroup, and test it against the mean of its column's other subgroups.

    The other subgroups' metrics are averaged. Pooling their rows instead would give an AUC that
    also reflects the differences between those subgroups.
    """
    jackknife, rows = scored.create_jackknife(seed), []
    test_families: dict[str, list[MetricRow]] = defaultdict(list)
    test_pairs = []  # if a column has exactly two subgroups, they share one test
    for grouping in groupings:
        by_metric: dict[str, list[tuple[MetricRow, Estimate]]] = defaultdict(list)
        for name, mask in grouping.split_records(scored.records):
            subgroup = scored.select_rows(mask)
            estimates = subgroup.estimate_metrics(jackknife.select_rows(mask))
            for row in _build_rows(subgroup, estimates):
                rows.append(row := row | {"by": grouping.column, "group": name})
                if np.isfinite(row.get("low", np.nan)):  # a test needs an interval
                    by_metric[row["metric"]].append((row, estimates[row["metric"]]))
        for metric, members in by_metric.items():
            test_count = len(members) if len(members) > 2 else len(members) - 1
            for row, estimate in members[:test_count]:
                others = [member for member in members if member[0] is not row]
                sizes = [other_row["count"] for other_row, _ in others]
                mean = average_estimates([other_estimate for _, other_estimate in others], sizes)
                row["p_value"] = subtract_estimates(estimate, mean).p_value
                test_families[metric].append(row)
            if len(members) == 2:
                test_pairs.append([row for row, _ in members])
    _add_adjusted_p_values(test_families.values())
    for first, second in test_pairs:
        second |= {name: first[name] for name in ("p_value", "p_adjusted")}
    return rows


def _add_adjusted_p_values(test_families: Iterable[list[MetricRow]]) -> None:
    """Set `p_adjusted` in each row, by Holm's method within its family of tests."""
    for rows in test_families:
        adjusted_values = adjust_p_values([row["p_value"] for row in rows]).tolist()
        for row, p_adjusted in zip(rows, adjusted_values, strict=True):
            row["p_adjusted"] = p_adjusted


def _compare_sets(
    scored_set: ScoredSet, baseline_set: ScoredSet, seed: int
) -> list[tuple[str, MetricRow]]:
    """Return (baseline target name, row) for each metric's difference on the shared slides."""
    set_names, rows = {"predictions": scored_set.name, "against": baseline_set.name}, []
    for scored, baseline in product(scored_set.by_target, baseline_set.by_target):
        if not are_comparable(
            scored_set.source, scored.target, baseline_set.source, baseline.target
        ):
            continue
        if shared_rows := scored.select_shared_rows(baseline).to_scoring_unit():
            baseline_rows = baseline.select_shared_rows(scored).to_scoring_unit()
            differences = build_difference_rows(shared_rows, baseline_rows, seed)
            rows += [(baseline.target.name, row | set_names) for row in differences]
    if not rows:
        message = (
            "%s and %s cannot be compared, because they differ in their targets or share no slide"
        )
        log.warning(message, scored_set.name, baseline_set.name)
    return rows


def build_difference_rows(
    scored: ScoredPredictions, baseline: ScoredPredictions, seed: int
) -> Iterator[MetricRow]:
    """Yield each metric of `scored` minus that of `baseline`. Both must have the same rows."""
    baseline_estimates = baseline.estimate_metrics(baseline.create_jackknife(seed))
    common_columns, is_same = _build_common_columns(scored), scored.has_same_outputs(baseline)
    for metric, estimate in scored.estimate_metrics(scored.create_jackknife(seed)).items():
        if metric in baseline_estimates:
            interval, p_value = subtract_estimates(estimate, baseline_estimates[metric], is_same)
            yield common_columns | interval._asdict() | {"metric": metric, "p_value": p_value}


def run_checks(sets: Sequence[ScoredSet], site_column: str | None, seed: int) -> CheckResults:
    """Run the covariate and site checks that apply to each target of each set."""
    results: CheckResults = {}
    for scored_set in sets:
        for index, scored in scored_set.scored_targets.items():
            checks = run_target_checks(scored, scored_set.get_parts(index), site_column, seed)
            results |= {
                (scored_set.name, scored.target.name, kind): checks[kind] for kind in checks
            }
    return results


def build_check_rows(sets: Sequence[ScoredSet], checks: CheckResults) -> Iterator[MetricRow]:
    """Yield a row for each estimate of each check, with the estimate's name as its `group`."""
    common_columns = {
        (scored_set.name, scored.target.name): _build_common_columns(scored)
        for scored_set in sets
        for scored in scored_set.scored_targets.values()
    }
    for (name, target, _), check in checks.items():
        columns = common_columns[name, target] | {"predictions": name, "metric": check.metric}
        for group, interval in check.intervals.items():
            if group not in ("both", "model"):  # these groups repeat the set's primary metric
                p_value = check.p_values.get(group)
                yield columns | interval._asdict() | {"group": group, "p_value": p_value}


def use_sampling_units(
    tables: Mapping[str, pl.DataFrame], sets: Sequence[ScoredSet]
) -> dict[str, pl.DataFrame]:
    """Return each set's table with one `patient_id` for all the patients who share a slide."""
    units = {row.patient: row.sampling_unit for scored in sets for row in scored.labeled_records}
    column = pl.col("patient_id").replace(units)
    return {name: table.with_columns(column) for name, table in tables.items()}


def build_map_rows(
    maps: Mapping[str, pl.DataFrame], seed: int, required_metric: str = "dice"
) -> list[MetricRow]:
    """Average each map metric over the slides that have it, then compare each set with the first.

    `maps` has the result of `score_maps` for each set. Rows without `required_metric` are dropped.
    """
    tables = {name: table.drop_nulls(required_metric) for name, table in maps.items()}
    (baseline_name, baseline), *other_tables = tables.items()
    rows: list[MetricRow] = []
    test_families: dict[str, list[MetricRow]] = defaultdict(list)
    for name, table in tables.items():
        common_columns = {"predictions": name, "group": "all", "unit": "maps", "count": len(table)}
        for metric in table.columns[2:]:
            (estimate,) = _estimate_column_means(table, [metric], seed)
            rows.append(common_columns | {"metric": metric} | estimate.interval._asdict())
    for name, table in other_tables:
        pairs = table.join(baseline, "slide_id", maintain_order="left")
        common_columns = {"predictions": name, "group": "all", "unit": "maps", "count": len(pairs)}
        is_same = all(
            pairs[metric].equals(pairs[f"{metric}_right"]) for metric in table.columns[2:]
        )
        for metric in table.columns[2:] if len(pairs) else ():
            first, second = _estimate_column_means(pairs, [metric, f"{metric}_right"], seed)
            interval, p_value = subtract_estimates(first, second, is_same)
            row = common_columns | {"metric": metric, "against": baseline_name, "p_value": p_value}
            rows.append(row := row | interval._asdict())
            test_families[metric].append(row)
    _add_adjusted_p_values(test_families.values())
    return rows


def _estimate_column_means(
    table: pl.DataFrame, columns: list[str], seed: int
) -> Iterator[Estimate]:
    """Estimate the mean of each of `columns`, over the rows in which none of them is null."""
    jackknife = Jackknife.from_patient_ids(table["patient_id"].to_list(), seed)
    matrix = table.select(columns).to_numpy()
    mask = np.isfinite(matrix).all(1)
    for values in matrix.T:
        is_binary = np.isin(values[mask], (0, 1)).all()
        spec = build_proportion_spec(mask) if is_binary else build_bounded_spec(None)
        yield jackknife.estimate_mean(values, mask, spec)


def rank_errors(scored_set: ScoredSet) -> pl.DataFrame:
    """Rank each target's scored cases by their loss, the largest first."""
    tables = {}
    for scored in scored_set.scored_targets.values():
        columns = {
            "loss": scored.compute_losses(),
            "slide_id": scored.slide_ids,
            "patient_id": scored.patient_ids,
            "fold": pl.Series(scored.fold_names, dtype=pl.String),
            **scored.target.build_label_columns(scored.labels),
        }
        table = pl.DataFrame(columns).hstack(scored.table.drop(columns, strict=False))
        table = table.fill_nan(None).sort("loss", descending=True, maintain_order=True)
        rank = pl.when(pl.col("loss").is_not_null()).then(pl.int_range(1, len(table) + 1))
        tables[scored.target.name] = table.select(rank.alias("rank"), pl.all())
    return concatenate_tables(tables, "target")


def build_patient_table(scored_set: ScoredSet) -> pl.DataFrame:
    """Build a row for each patient and target, with the mean prediction of the patient's slides."""
    tables = []
    for scored in filter(None, scored_set.by_target):
        means, target = scored.aggregate_by_patient(), scored.target
        label_columns = target.build_label_columns(means.labels)
        slide_counts = [len(indices) for indices in scored.group_rows_by_patient()]
        columns = {"patient_id": means.patient_ids, **label_columns, "slides": slide_counts}
        table = pl.DataFrame(columns).hstack(means.table.drop(label_columns, strict=False))
        tables.append(table.with_columns(target=pl.lit(target.name)).sort("patient_id"))
    return pl.concat(tables, how="diagonal_relaxed")


class ClassRow(NamedTuple):
    """One class's metrics, in the order of `CLASS_SCHEMA`."""

    name: str
    size: int  # the number of rows with this label
    recall: float
    precision: float
    auc: float
    mistaken_for: str | None  # the most frequent wrong prediction
    mistakes: int  # the number of rows predicted as `mistaken_for`
    recall_low: float
    recall_high: float
    auc_low: float
    auc_high: float
    expected: float  # the sum of the class's probabilities, to compare with `size`
    calibration_error: float


def build_class_rows(scored: ScoredPredictions, seed: int = 0) -> Iterator[ClassRow]:
    """Summarize the confusion matrix in one row per class, which scales to many classes."""
    if not isinstance(scored.target, ClassTarget):
        return
    metrics = scored.target.build_metrics(scored.table, scored.labels)
    counts = metrics.compute_confusion_matrix(scored.unit_weights)[0].astype(int)
    with np.errstate(invalid="ignore"):
        precisions = counts.diagonal() / counts.sum(0)
    masks = metrics.y_true == np.arange(len(counts))[:, None]
    recalls = scored.compute_proportion_intervals(metrics.y_pred == metrics.y_true, masks, seed)
    calibration_errors = metrics.compute_calibration_errors(scored.unit_weights)[0]
    jackknife = scored.create_jackknife(seed)
    for index, error_counts in enumerate(counts - np.diag(counts.diagonal())):
        auc_function = partial(metrics.compute_class_auc, class_index=index)
        auc_spec = build_auc_interval_spec(masks[index].astype(np.int64))
        auc = jackknife.estimate_metric(auc_function, auc_spec).interval
        yield ClassRow(
            metrics.classes[index],
            int(counts[index].sum()),
            recalls[index].value,
            float(precisions[index]),
            auc.value,
            metrics.classes[error_counts.argmax()] if error_counts.any() else None,
            int(error_counts.max()),
            *recalls[index][1:],
            *auc[1:],
            float(metrics.probabilities[:, index].sum()),
            float(calibration_errors[index]),
        )


def build_class_table(sets: Sequence[ScoredSet], seed: int) -> pl.DataFrame:
    rows = [
        (scored_set.name, scored.target.name, *row)
        for scored_set in sets
        for scored in scored_set.scored_targets.values()
        for row in build_class_rows(scored, seed)
    ]
    return pl.DataFrame(rows, CLASS_SCHEMA, orient="row").fill_nan(None)


def concatenate_tables(
    tables: Mapping[str, pl.DataFrame], key: str = "predictions"
) -> pl.DataFrame:
    """Concatenate `tables`, with each one's name in a leading column `key`."""
    parts = (table.select(pl.lit(name).alias(key), pl.all()) for name, table in tables.items())
    return pl.concat(parts, how="diagonal_relaxed")
