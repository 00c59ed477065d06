"""The agreement plot of a numeric target, and the figures that every kind of target has."""

import math
from collections.abc import Mapping
from itertools import starmap

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wsitool.evaluation.estimates import Interval
from wsitool.evaluation.report import plotting
from wsitool.evaluation.report.formatting import format_estimate, format_metric, format_metric_name
from wsitool.evaluation.report.plotting import COLORS, REFERENCE_LINE_STYLE, CaptionedFigure
from wsitool.evaluation.report.sentences import format_sentence, format_sentences
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.targets.base import Target

MAX_VECTOR_POINTS = 2000  # a larger scatter plot is rasterized within the SVG
LOSS_LABELS = {"train_loss": "training", "val_loss": "validation"}


def draw_agreement(models: Mapping[str, ScoredPredictions]) -> CaptionedFigure:
    """Plot predicted against true values, in one panel per model."""
    figure, panels = plotting.create_panels(len(models))
    values = np.concatenate(
        [np.append(scored.labels, scored.table["value"]) for scored in models.values()]
    )
    axis_limits = values.min(), values.max()
    for axes, (name, scored) in zip(panels, models.items(), strict=True):
        axes.plot(axis_limits, axis_limits, **REFERENCE_LINE_STYLE)
        x, y = scored.labels[:, 0], scored.table["value"]
        alpha, is_dense = min(0.8, max(0.1, 10 / math.sqrt(len(x)))), len(x) > MAX_VECTOR_POINTS
        axes.scatter(x, y, s=9, color=COLORS[0], alpha=alpha, linewidths=0, rasterized=is_dense)
        metrics, column = scored.compute_metrics(), plotting.shorten_label(scored.target.name, 24)
        text = f"r = {format_metric(metrics['r'])}\nMAE = {format_metric(metrics['mae'])}"
        axes.text(0.04, 0.97, text, transform=axes.transAxes, size=7, va="top")
        axes.set(xlabel=f"True {column}", ylabel=f"Predicted {column}")
        plotting.set_title(axes, name)
    return CaptionedFigure("agreement", figure, format_sentence("agreement"))


def draw_comparison(intervals: Mapping[str, Interval], target: Target) -> CaptionedFigure:
    """Draw a forest plot of `intervals`, which maps row labels to primary metric estimates."""
    figure = Figure((plotting.PAGE_WIDTH, 0.6 + 0.22 * len(intervals)), layout="constrained")
    axes, positions = figure.add_subplot(), range(len(intervals))
    values, low, high = np.array(list(intervals.values())).T
    metric_name = format_metric_name(target.primary_metric)
    axes.axvline(target.chance_level, **REFERENCE_LINE_STYLE)
    axes.hlines(positions, low, high, color=COLORS[0])
    axes.plot(values, positions, "s", color=COLORS[0], markersize=4)
    axes.set_yticks(positions, [plotting.shorten_label(label, 48) for label in intervals])
    axes.set(xlabel=metric_name, ylim=(len(intervals) - 0.4, -0.6))
    right_axis = axes.secondary_yaxis("right")
    right_axis.set_yticks(positions, list(starmap(format_estimate, intervals.values())))
    for axis in (axes, right_axis):
        axis.tick_params(axis="y", length=0)
        axis.spines[["left", "right"]].set_visible(False)
    caption_conditions = {"comparison": True, "comparison-intervals": (low < high).any()}
    return CaptionedFigure(
        "comparison", figure, format_sentences(caption_conditions, metric=metric_name)
    )


def draw_training_curves(histories: Mapping[str, pl.DataFrame]) -> CaptionedFigure:
    """Plot the losses in each model's `history.parquet`, in one panel per value of `part`."""
    parts = {
        name if part == "model" else f"{name}: {part}": rows
        for name, history in histories.items()
        for (part,), rows in history.group_by("part", maintain_order=True)
    }
    figure, panels = plotting.create_panels(len(parts), aspect_ratio=0.8)
    for axes, (name, history) in zip(panels, parts.items(), strict=True):
        lines = {}
        for run in history.partition_by("fold", "member"):
            for color, (loss, label) in zip(COLORS, LOSS_LABELS.items(), strict=False):
                (lines[label],) = axes.plot(run["epoch"], run[loss], ".-", c=color, ms=2, lw=0.8)
        axes.set(xlabel="Epoch", ylabel="Loss", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        plotting.add_legend(axes, lines.values(), lines, "lower left")
        plotting.set_title(axes, name)
    return CaptionedFigure("training", figure, format_sentence("training"))
