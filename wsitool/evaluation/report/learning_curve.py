"""The plot of a metric against the number of training patients."""

import polars as pl
from matplotlib.ticker import MaxNLocator

from wsitool.evaluation.report import plotting
from wsitool.evaluation.report.formatting import format_metric_name


def draw_learning_curve(summary: pl.DataFrame, name: str) -> plotting.CaptionedFigure:
    """Draw a panel for each target and a line for each architecture of `train`'s summary."""
    by_target = summary.partition_by("target", maintain_order=True)
    figure, panels = plotting.create_panels(len(by_target), aspect_ratio=0.8)
    lines = {}
    for axes, rows in zip(panels, by_target, strict=True):
        for index, curve in enumerate(rows.partition_by("arch", maintain_order=True)):
            counts, values, low, high = curve["train_patients", "value", "low", "high"].to_numpy().T
            style = plotting.get_line_style(index)
            (lines[curve["arch"][0]],) = axes.plot(counts, values, marker="o", **style)
            axes.fill_between(counts, low, high, color=style["color"], alpha=0.15, linewidth=0)
        target_name, metric = rows["target", "metric"].row(0)
        plotting.set_title(
            axes, f"Survival ({target_name})" if metric == "c_index" else target_name
        )
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.set_xlabel("Training and validation patients")
        axes.set_ylabel(f"{format_metric_name(metric)}\n(held out, 95% interval)")
    plotting.add_shared_legend(figure, lines)
    return plotting.CaptionedFigure(name, figure, "")
