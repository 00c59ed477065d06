"""The figures of a survival target: Kaplan-Meier curves of the risk groups, and calibration."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from wsitool.evaluation.report import plotting
from wsitool.evaluation.report.formatting import format_count, format_metric, get_time_unit
from wsitool.evaluation.report.plotting import COLORS, COLUMN_WIDTH, CaptionedFigure
from wsitool.evaluation.report.sentences import format_sentences
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.targets.base import Floats
from wsitool.targets.survival import SURVIVAL_PREFIX
from wsitool.targets.survival_metrics import fit_kaplan_meier
from wsitool.targets.time_units import format_time

MAX_CALIBRATION_GROUPS, MIN_GROUP_SIZE = 4, 10  # groups per calibration plot; patients per group


def draw_survival_curves(models: Mapping[str, ScoredPredictions]) -> CaptionedFigure:
    """Draw a panel of Kaplan-Meier curves for each model, above a table of the numbers at risk."""
    rows, columns, width = plotting.compute_grid(len(models))
    figure = Figure((columns * width, rows * COLUMN_WIDTH), layout="constrained")
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[7, 1] * rows)
    has_bands = False
    for index, (name, scored) in enumerate(models.items()):
        row, column = divmod(index, columns)
        axes, table_axes = (figure.add_subplot(grid[2 * row + offset, column]) for offset in (0, 1))
        _draw_survival_panel(axes, table_axes, scored, max_ticks=round(2 * width))
        has_bands |= bool(axes.collections)
        plotting.set_title(axes, name)
    has_ticks = any((scored.labels[:, 1] == 0).any() for scored in models.values())
    caption_conditions = {
        "kaplan-meier": True,
        "kaplan-meier-bands": has_bands,
        "kaplan-meier-ticks": has_ticks,
    }
    return CaptionedFigure("survival", figure, format_sentences(caption_conditions))


def _draw_survival_panel(
    axes: Axes, table_axes: Axes, scored: ScoredPredictions, max_ticks: int
) -> None:
    is_high_risk = (scored.table["risk_group"] == "high").to_numpy()
    groups = {"Low": scored.labels[~is_high_risk], "High": scored.labels[is_high_risk]}
    max_time = scored.labels[:, 0].max() or 1
    unit = get_time_unit(scored.target)
    tick_steps = [1, 1.2, 2.4, 3.6, 6, 10] if unit == "months" else [1, 2, 5, 10]
    ticks = MaxNLocator(max_ticks, steps=tick_steps).tick_values(0, max_time)
    times, lines = [time for time in ticks if 0 <= time <= max_time], {}
    for row, (name, labels) in enumerate(groups.items()):
        if len(labels):
            events = format_count(int(labels[:, 1].sum()), "events")
            lines[f"{name} risk: {events}"] = _draw_kaplan_meier(axes, labels, COLORS[row])
        for time in times:
            at_risk = str((labels[:, 0] >= time).sum())
            table_axes.text(time, row, at_risk, color=COLORS[row], size=7, ha="center", va="center")
    p_value = format_metric(scored.compute_details()["logrank_p"])
    lines[f"Log-rank p = {p_value}"] = Line2D([], [], linestyle="")
    plotting.add_legend(axes, lines.values(), lines, "best")
    time_limits = -0.08 * max_time, 1.03 * max_time
    axes.set(xlim=time_limits, ylim=(0, 1.03), xticks=times, ylabel="Event-free probability")
    unit_label = unit or f"in the unit of {plotting.shorten_label(scored.target.name, 16)}"
    axes.set_xlabel(f"Time ({unit_label})")
    table_axes.set(xlim=time_limits, ylim=(1.5, -0.5), xticks=[], frame_on=False)
    table_axes.set_yticks([0, 1], list(groups), size=7)
    table_axes.tick_params(length=0)
    table_axes.set_title("Number at risk", loc="left", size=7, pad=2)


def _draw_kaplan_meier(axes: Axes, labels: Floats, color: str) -> Line2D:
    """Draw the curve of `labels` [patients, (time, event)], with 95% band and censoring ticks."""
    estimate, *limits = _fit_curve_with_limits(labels)
    times = np.append(0, estimate.quantiles)
    survival, low, high = (np.append(1, curve.probabilities) for curve in (estimate, *limits))
    low, high = (np.where(np.isnan(limit), survival, limit) for limit in (low, high))
    if (low < high).any():
        axes.fill_between(times, low, high, step="post", color=color, alpha=0.18, linewidth=0)
    censoring_times = np.unique(labels[labels[:, 1] == 0, 0])
    axes.plot(censoring_times, estimate.evaluate(censoring_times), "|", c=color, ms=3, mew=0.5)
    return axes.step(times, survival, where="post", color=color)[0]


def _fit_curve_with_limits(labels: Floats) -> list[Any]:
    """Return SciPy's Kaplan-Meier curve, and the curves of its lower and upper 95% limits."""
    estimate = fit_kaplan_meier(labels)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        # The log-log limits are undefined where the survival probability is 0 or 1.
        return [estimate, *estimate.confidence_interval(method="log-log")]


def draw_calibration(
    models: Mapping[str, ScoredPredictions], times: Sequence[float]
) -> CaptionedFigure:
    """Plot observed against predicted survival, in one panel for each of `times`."""
    figure, panels = plotting.create_panels(len(times))
    lines, has_intervals, has_omissions = {}, False, False
    for axes, time in zip(panels, times, strict=True):
        for index, (name, scored) in enumerate(models.items()):
            groups = list(_compute_calibration_points(scored, time))
            has_omissions |= None in groups
            if points := list(filter(None, groups)):
                (x, y, low, high), style = np.array(points).T, plotting.get_line_style(index)
                (lines[name],) = axes.plot(x, y, marker="o", markersize=3, **style)
                axes.vlines(x, low, high, color=style["color"], alpha=0.4)
                has_intervals |= bool((low < high).any())
        axes.set(xlabel="Predicted event-free probability", ylabel="Observed")
        axis_limits = max(0, min(axes.get_xlim()[0], axes.get_ylim()[0])), 1.01
        axes.plot(axis_limits, axis_limits, **plotting.REFERENCE_LINE_STYLE)
        axes.set(xlim=axis_limits, ylim=axis_limits)
        target = next(iter(models.values())).target
        plotting.set_title(axes, f"At {format_time(time, get_time_unit(target), target.name)}")
    plotting.add_shared_legend(figure, lines)
    caption_conditions = {
        "survival-calibration": True,
        "survival-calibration-intervals": has_intervals,
        "survival-calibration-omitted": has_omissions,
    }
    caption = format_sentences(caption_conditions, count=MAX_CALIBRATION_GROUPS)
    return CaptionedFigure("calibration", figure, caption)


def _compute_calibration_points(
    scored: ScoredPredictions, time: float
) -> Iterator[list[float] | None]:
    """Yield [mean prediction, observed survival, lower limit, upper limit] at `time` per group.

    The groups are patients with similar predictions, and have about equal sizes.

    Yield None for a group whose follow-up ends before `time`.
    """
    if (column := f"{SURVIVAL_PREFIX}{time:g}") not in scored.table.columns:
        return  # `times` are the first model's, and this model does not predict at `time`
    predictions = scored.table[column].to_numpy()
    group_count = max(1, min(MAX_CALIBRATION_GROUPS, len(scored) // MIN_GROUP_SIZE))
    for group in np.array_split(np.argsort(predictions, kind="stable"), group_count):
        curves = _fit_curve_with_limits(scored.labels[group])
        if scored.labels[group, 0].max() >= time or curves[0].probabilities[-1] == 0:
            yield [predictions[group].mean(), *(float(curve.evaluate(time)) for curve in curves)]
        else:
            yield None
