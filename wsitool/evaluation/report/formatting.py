"""Text formatting of the report's numbers and names, and the table type of its template."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from wsitool.evaluation.report.sentences import format_sentence
from wsitool.targets.base import Target
from wsitool.targets.survival import SurvivalTarget
from wsitool.targets.time_units import format_time
from wsitool.utils.formatting import format_interval

MISSING = "–"
MAX_VALUE_COLUMNS = 4  # the number of columns with intervals that fit the width of an A4 page
METRIC_NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "recall": "Recall",
    "f1": "F1",
    "auc": "AUC",
    "kappa": "Cohen's kappa",
    "calibration_error": "Calibration error",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "average_precision": "Average precision",
    "r": "Pearson's r",
    "spearman": "Spearman's ρ",
    "r2": "R²",
    "mae": "Mean absolute error",
    "coverage": "Share within the predicted interval",
    "c_index": "Harrell's c-index",
    "uno_c_index": "Uno's c-index",
    "time_auc": "Time-dependent AUC",
    "brier": "Brier score",
    "hazard_ratio": "Hazard ratio, high to low risk",
    "logrank_p": "Log-rank p",
    "dice": "Dice",
}
# An architecture that is not listed has an acronym as its name, which is written in upper case.
ARCHITECTURE_NAMES = {
    "mean": "Mean pooling",
    "max": "Max pooling",
    "ms-max": "Two-scale max pooling",
    "transmil": "TransMIL",
    "remix": "ReMix",
    "one-stage": "One-stage grader",
    "two-stage": "Two-stage grader",
}


class HeatmapLink(NamedTuple):
    text: str
    url: str  # relative to the report


class ReportTable(NamedTuple):
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]  # a row with a single cell is a subheading
    text_column_count: int = 1  # the number of leading text columns; the others hold numbers
    links: Sequence[Sequence[HeatmapLink]] = ()  # the heatmaps of each row

    @classmethod
    def from_columns(cls, caption: str, *blocks: Mapping[str, Mapping[str, str]]) -> Self:
        """Build a table by stacking `blocks` vertically.

        Each block is `{column heading: {row label: cell text}}`, with the same column headings.
        """
        rows = [
            [label, *(column.get(label, MISSING) for column in block.values())]
            for block in blocks
            for label in dict.fromkeys(label for column in block.values() for label in column)
        ]
        return cls(caption, ["", *blocks[0]], rows)

    def split_columns(self) -> list[ReportTable]:
        """Split into tables that fit on an A4 page, each of which repeats the first column."""
        continued_caption = f"{self.caption} {format_sentence('continued')}"
        return [
            self._replace(
                caption=self.caption if start == 1 else continued_caption,
                columns=[self.columns[0], *self.columns[start : start + MAX_VALUE_COLUMNS]],
                rows=[[row[0], *row[start : start + MAX_VALUE_COLUMNS]] for row in self.rows],
            )
            for start in range(1, len(self.columns), MAX_VALUE_COLUMNS)
        ]


def format_architecture_name(architecture: str) -> str:
    return ARCHITECTURE_NAMES.get(architecture, architecture.upper())


def get_time_unit(target: Target) -> str | None:
    return target.time_unit if isinstance(target, SurvivalTarget) else None


def format_metric_name(metric: str, target: Target | None = None) -> str:
    """Return the display name of `metric`. One that is measured at a time needs its `target`."""
    if target and (match := re.fullmatch(r"(time_auc|brier)_(\d.*)", metric)):
        time = format_time(float(match[2]), get_time_unit(target), target.name)
        return f"{METRIC_NAMES[match[1]]} at {time}"
    if match := re.fullmatch(r"(dice|area_error)_(.+)", metric):
        return f"{match[1].replace('_', ' ').capitalize()}: {match[2]}"
    return METRIC_NAMES.get(metric, metric.replace("_", " "))


def format_metric(value: float | None) -> str:
    """Format with three decimals if `abs(value)` <= 1, two if it is below 100, otherwise one."""
    if value is None or not math.isfinite(value):
        return MISSING
    if 0 < abs(value) < 5e-4:
        return f"{value:.1e}".replace("-", "−")
    decimals = 1 if abs(value) >= 100 else 2 if abs(value) > 1.0005 else 3
    return f"{value:,.{decimals}f}".replace("-", "−")


def format_p_value(value: float | None) -> str:
    """Format to three decimals, or as `<0.001`, where the normal approximation is inaccurate."""
    return "<0.001" if value is not None and value < 0.001 else format_metric(value)


def format_estimate(value: float | None, low: float | None, high: float | None) -> str:
    """Format `VALUE (LOW to HIGH)`.

    Omit the limits if they are not finite or are equal. Equal limits mean that the observed
    variance is zero, which does not imply that the value is exact.
    """
    if low == high or MISSING in map(format_metric, (value, low, high)):
        return format_metric(value)
    return format_interval(value, low, high, format_metric)


def format_cell(value: object) -> str:
    """Format a label or a prediction; a float below 100 has three significant digits."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return (f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}").replace("-", "−")
    return MISSING if value is None else str(value)


def format_count(count: int, unit: str) -> str:
    """Format as `1 slide` or `1,200 slides`. `unit` is the plural."""
    return f"{count:,} {unit.removesuffix('s') if count == 1 else unit}"


def format_list(items: Sequence[str]) -> str:
    """Join as `a, b and c`."""
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)
