"""The handler of `evaluate`, which prints the metrics of the prediction sets side by side."""

from itertools import batched
from typing import TYPE_CHECKING

from wsitool.cli.printing import OutputRow, format_value_for_table, print_rows, print_table
from wsitool.options.commands import Evaluate
from wsitool.utils.formatting import format_interval

if TYPE_CHECKING:
    from wsitool.api.evaluate import EvaluationResult

MetricColumns = dict[str, dict[str, str]]  # formatted values by prediction set, then by row label
MAX_COLUMNS_PER_TABLE = 2  # more metrics with intervals would not fit in 80 characters
CLASS_COLUMNS = "class", "count", "recall", "precision", "auc", "mistaken_for", "mistakes"


def run_evaluate(options: Evaluate) -> None:
    from wsitool.api.evaluate import evaluate

    result = evaluate(options)
    if options.format != "table":
        print_rows(result.metrics.to_dicts(), result.metrics.columns, options.format)
        return
    for title, columns in _build_metric_tables(result).items():
        _print_columns(title, columns)
    for class_table in result.classes.partition_by("predictions", "target"):
        if len(class_table) > 2:
            print("{}, {}:".format(*class_table.row(0)))
            headings = [name.replace("_", " ") for name in CLASS_COLUMNS]
            print_table(headings, class_table.select(CLASS_COLUMNS).iter_rows())
            print()


def _build_metric_tables(result: EvaluationResult) -> dict[str, MetricColumns]:
    """Return a table for each target and group of slides, and for each check, by title."""
    checks, tables = result.checks, dict[str, MetricColumns]()
    check_keys = {(*key[:2], group) for key, check in checks.items() for group in check.intervals}
    survival_targets = set(result.metrics.filter(metric="c_index")["target"])
    for row in result.metrics.to_dicts():
        if row["by"] or (row["predictions"], row["target"], row["group"]) not in check_keys:
            title = _format_title(row, row["target"] in survival_targets)
            column = tables.setdefault(title, {}).setdefault(row["predictions"], {})
            interval = row["value"], row["low"], row["high"]
            column[row["metric"]] = format_interval(*interval, format_value_for_table)
            if row["p_adjusted"] is not None:
                column[f"{row['metric']}: adjusted p"] = format_value_for_table(row["p_adjusted"])
    for (name, target, kind), check in checks.items():
        tables.setdefault(f"{target}, {kind} check: {check.metric}", {})[name] = {
            group: format_interval(*interval, format_value_for_table)
            for group, interval in check.intervals.items()
        }
    return tables


def _print_columns(title: str, columns: MetricColumns) -> None:
    print(title)
    for names in batched(columns, MAX_COLUMNS_PER_TABLE, strict=False):
        labels = dict.fromkeys(label for name in names for label in columns[name])
        rows = ([label, *(columns[name].get(label) for name in names)] for label in labels)
        print_table(["", *names], rows)
        print()


def _format_title(row: OutputRow, has_events: bool) -> str:
    group = f"{row['by']} {row['group']}" if row["by"] else row["group"]
    title = f"{row['target'] or 'maps'}, {group}: {row['count']} {row['unit']}"
    if row["positives"] is not None:
        title += f", {row['positives']} {'with an event' if has_events else 'positive'}"
    return f"{title}, minus {row['against']}" if row["against"] else title
