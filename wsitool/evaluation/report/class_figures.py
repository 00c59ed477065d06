"""The figures of a class target: ROC curves, confusion matrices and calibration."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wsitool.artifacts.prediction import THRESHOLD_PREFIX
from wsitool.evaluation.cutoffs import split_at_cutoffs
from wsitool.evaluation.estimates import Interval
from wsitool.evaluation.report import plotting
from wsitool.evaluation.report.formatting import format_estimate
from wsitool.evaluation.report.plotting import REFERENCE_LINE_STYLE, CaptionedFigure, shorten_label
from wsitool.evaluation.report.sentences import format_sentence, format_sentences
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.evaluation.tables import build_class_rows
from wsitool.targets.base import Floats
from wsitool.targets.class_metrics import ClassificationMetrics
from wsitool.targets.classes import ClassTarget

FPR_GRID = np.linspace(0, 1, 201)  # false positive rates at which ROC curves are interpolated
MAX_ROC_PANELS = 6  # with more classes, the ROC curves are averaged
MAX_MODELS_WITH_BANDS = 4  # more bands would hide the curves, and the legend would hide the panel
MAX_PANEL_CLASSES = 6  # a confusion matrix with more classes takes the full page width
MAX_LABELED_CLASSES = 80  # a confusion matrix with more classes has no names or counts
BIN_COUNT, MIN_BIN_SIZE = 10, 5  # calibration bins; a smaller bin gets no confidence interval
MIN_CELL_INCHES = 0.15  # the smallest cell in which a count is legible


def _get_class_target(scored: ScoredPredictions) -> ClassTarget:
    assert isinstance(scored.target, ClassTarget)
    return scored.target


def build_class_metrics(scored: ScoredPredictions) -> ClassificationMetrics:
    return _get_class_target(scored).build_metrics(scored.table, scored.labels)


def get_thresholds(scored: ScoredPredictions) -> Floats | None:
    """Return each row's threshold for the positive class; None if unknown or not binary."""
    target = _get_class_target(scored)
    if len(target.classes) != 2:
        return None
    for index, name in enumerate(target.classes):
        column = scored.table.get_column(THRESHOLD_PREFIX + name, default=None)
        if column is not None and not column.has_nulls():
            return np.asarray(column if index == target.positive_class_index else 1 - column)
    # File formats 1 and 2 store only the final model's threshold, which is wrong for pooled folds.
    if target.threshold is None or scored.variance_factor > 1:
        return None
    return np.full(len(scored), target.threshold)


def draw_roc(models: Mapping[str, ScoredPredictions], seed: int) -> CaptionedFigure:
    """Draw the ROC curves of all `models`, with panels that depend on the target's classes.

    A binary target has one panel, an ordinal target one per cutoff, and any other target one per
    class. If that would exceed `MAX_ROC_PANELS`, a single panel shows the mean over the classes.
    """
    first_name = next(iter(models))
    target = _get_class_target(models[first_name])
    names, positive_index = target.classes, target.positive_class_index
    # Each panel has a title, the predictions of each model, and the class indices to average.
    caption_keys = {"roc-classes": True}
    panel_specs = [
        (f"{name} against the rest", models, [index]) for index, name in enumerate(names)
    ]
    if len(names) == 2:
        panel_specs = [(f"{target.name}: {names[positive_index]}", models, [positive_index])]
        thresholds = map(get_thresholds, models.values())
        has_fold_thresholds = any(values is not None and np.ptp(values) for values in thresholds)
        caption_keys = {"roc": True, "roc-fold-thresholds": has_fold_thresholds}
    elif target.ranks and len(names) - 1 <= MAX_ROC_PANELS:
        cutoffs = {model: split_at_cutoffs(scored) for model, scored in models.items()}
        panel_specs = [
            (f"At least {name}", {model: cutoffs[model][name] for model in models}, [1])
            for name in names[1:]
        ]
        caption_keys = {"roc-cutoffs": True}
    elif len(names) > MAX_ROC_PANELS:
        panel_specs = [("Mean over the classes", models, list(range(len(names))))]
        caption_keys = {"roc-mean": True}
    has_legends = len(models) <= MAX_MODELS_WITH_BANDS
    aucs = {name: _compute_aucs(scored, seed) for name, scored in models.items() if has_legends}
    figure, panels = plotting.create_panels(len(panel_specs))
    for index, (title, panel_models, class_indices) in enumerate(panel_specs):
        lines = _draw_roc_panel(panels[index], panel_models, class_indices, seed)
        if has_legends:
            labels = (
                f"{shorten_label(name, 24)}\nAUC {format_estimate(*aucs[name][index])}"
                for name in lines
            )
            plotting.add_legend(panels[index], lines.values(), labels, "lower right")
        plotting.set_title(panels[index], title)
    if not has_legends:
        plotting.add_shared_legend(figure, lines)
    caption_keys["roc-bands"] = any(axes.collections for axes in panels)
    return CaptionedFigure("roc", figure, format_sentences(caption_keys, name=first_name))


def _compute_aucs(scored: ScoredPredictions, seed: int) -> list[Interval]:
    """Compute the AUC of each ROC panel, with the tables' confidence intervals."""
    if 0 < len(cutoffs := split_at_cutoffs(scored)) <= MAX_ROC_PANELS:
        return [auc for binary in cutoffs.values() for auc in _compute_aucs(binary, seed)]
    if 2 < len(_get_class_target(scored).classes) <= MAX_ROC_PANELS:
        rows = build_class_rows(scored, seed)
        return [Interval(row.auc, row.auc_low, row.auc_high) for row in rows]
    return [scored.compute_intervals(seed, primary_only=True)["auc"]]


def bootstrap_roc_curves(scored: ScoredPredictions, classes: Sequence[int], seed: int) -> Floats:
    """Compute the true positive rates at `FPR_GRID`, averaged over the class indices `classes`.

    The result is [1 + resamples, len(FPR_GRID)], and row 0 is for the cohort itself.
    """
    metrics = build_class_metrics(scored)

    def compute_curves(weights: Floats) -> dict[str, Floats]:
        curves, counts = np.zeros((len(weights), len(FPR_GRID))), np.zeros(len(weights))
        for class_index in classes:
            fpr, tpr = _compute_roc_rates(metrics, weights, class_index)
            finite_rows = np.flatnonzero(np.isfinite(fpr[:, -1] + tpr[:, -1]))
            for row in finite_rows:
                curves[row] += np.interp(FPR_GRID, fpr[row], tpr[row])
            counts[finite_rows] += 1
        with np.errstate(invalid="ignore"):
            return {"curve": curves / counts[:, None]}

    return scored.bootstrap_metrics(compute_curves, seed)["curve"].clip(0, 1)


def _compute_roc_rates(metrics: ClassificationMetrics, weights: Floats, class_index: int) -> Floats:
    """Compute the false and true positive rates [2, len(weights), thresholds], starting at 0."""
    counts = np.array(metrics.compute_roc_counts(weights, class_index))
    totals = np.pad(counts, ((0, 0), (0, 0), (1, 0))).cumsum(2)
    with np.errstate(invalid="ignore"):
        return totals / totals[..., -1:]


def _draw_roc_panel(
    axes: Axes, models: Mapping[str, ScoredPredictions], classes: list[int], seed: int
) -> dict[str, Artist]:
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    lines = dict[str, Artist]()
    for model_index, (name, scored) in enumerate(models.items()):
        metrics, weights = build_class_metrics(scored), scored.unit_weights
        style = plotting.get_line_style(model_index)
        mean_curves = bootstrap_roc_curves(scored, classes, seed)
        curves = [_compute_roc_rates(metrics, weights, index)[:, 0] for index in classes]
        if len(classes) > 1:
            for curve in curves if model_index == 0 else ():
                axes.plot(*curve, color="0.75", linewidth=0.4, zorder=0)
            curves = [np.array([np.append(0, FPR_GRID), np.append(0, mean_curves[0])])]
        (lines[name],) = axes.plot(*curves[0], **style)
        if len(metrics.classes) == 2:
            point = metrics.compute_binary_metrics(weights, classes[0])
            axes.plot(1 - point["specificity"], point["sensitivity"], "o", color=style["color"])
        if len(models) <= MAX_MODELS_WITH_BANDS:
            low, high = plotting.compute_band(mean_curves)
            if (low < high).any():
                axes.fill_between(FPR_GRID, low, high, color=style["color"], alpha=0.18, lw=0)
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return lines


def draw_confusion(models: Mapping[str, ScoredPredictions]) -> CaptionedFigure:
    """Draw a confusion matrix for each model. A cell's shade is its fraction of the row total."""
    target = _get_class_target(next(iter(models.values())))
    names = [shorten_label(name, 22) for name in target.classes]
    if len(names) <= MAX_PANEL_CLASSES:
        figure, panels = plotting.create_panels(len(models), max_width=1.8 + 0.28 * len(names))
    else:
        margin = 0.6 + 0.06 * max(map(len, names))
        matrix_width = MIN_CELL_INCHES * min(len(names), MAX_LABELED_CLASSES)
        width = max(plotting.PAGE_WIDTH * 0.7, matrix_width + margin)
        figure = Figure((width, width * len(models)), layout="constrained")
        panels = list(figure.subplots(len(models), squeeze=False)[:, 0])
    for axes, (name, scored) in zip(panels, models.items(), strict=True):
        counts = build_class_metrics(scored).compute_confusion_matrix(scored.unit_weights)[0]
        _draw_confusion_panel(axes, counts, names)
        plotting.set_title(axes, name)
    return CaptionedFigure("confusion", figure, format_sentence("confusion"))


def _draw_confusion_panel(axes: Axes, counts: Floats, names: Sequence[str]) -> None:
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set(xlabel="Predicted", ylabel="True")
    axes.spines[:].set_visible(False)
    if len(names) > MAX_LABELED_CLASSES:
        return
    font_size, is_large = 6.5 if len(names) > 20 else 8, len(names) > MAX_PANEL_CLASSES
    for (y, x), count in np.ndenumerate(counts):
        if count or not is_large:
            color, text = "white" if fractions[y, x] > 0.6 else "black", f"{count:.0f}"
            size = font_size * min(1, 2.3 / len(text)) if is_large else font_size
            axes.text(
                x, y, text, c=color, size=size, ha="center", va="center_baseline", in_layout=False
            )
    is_rotated = is_large or len(names) * max(map(len, names)) > 24
    axes.set_xticks(range(len(names)), names, size=font_size, rotation=90 if is_rotated else 0)
    axes.set_yticks(range(len(names)), names, size=font_size)
    axes.tick_params(length=0)
    if is_large:  # grid lines help to trace a cell to its class names
        edges, ends = np.arange(0, len(names), 4) - 0.5, (-0.5, len(names) - 0.5)
        axes.hlines(edges, *ends, color="0.75", linewidth=0.4)
        axes.vlines(edges, *ends, color="0.75", linewidth=0.4)


def draw_reliability(models: Mapping[str, ScoredPredictions], seed: int) -> CaptionedFigure:
    """Draw the calibration of the positive class (if binary) or of the most probable class."""
    figure, (axes,) = plotting.create_panels(1)
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    lines, has_intervals, has_small_bins = {}, False, False
    for index, (name, scored) in enumerate(models.items()):
        bins, style = _compute_bins(scored, seed), plotting.get_line_style(index)
        is_large = bins[:, 0] >= MIN_BIN_SIZE
        small_bins = bins[~is_large, 1:3].T
        axes.plot(*small_bins, "o", ms=3, markerfacecolor="none", color=style["color"], alpha=0.5)
        counts, probabilities, frequencies, low, high = bins[is_large].T
        (lines[name],) = axes.plot(probabilities, frequencies, marker="o", markersize=3, **style)
        axes.vlines(probabilities, low, high, color=style["color"], alpha=0.4)
        has_intervals |= bool((low < high).any())
        has_small_bins |= not is_large.all()
        if len(models) == 1:
            for count, x, y in zip(counts, probabilities, frequencies, strict=True):
                axes.annotate(f"{count:.0f}", (x, y), (3, -8), textcoords="offset points", size=6)
    target = _get_class_target(next(iter(models.values())))
    axes.set(xlabel="Probability of the likeliest class", ylabel="Accuracy")
    if is_binary := len(target.classes) == 2:
        label = shorten_label(target.classes[target.positive_class_index], 20)
        axes.set(xlabel=f"Predicted probability of {label}", ylabel=f"Observed share of {label}")
    plotting.add_shared_legend(figure, lines)
    caption_keys = {
        "reliability-positive" if is_binary else "reliability-top": True,
        "reliability-intervals": has_intervals,
        "reliability-small-bins": has_small_bins,
        "reliability-sizes": bool(axes.texts),
    }
    return CaptionedFigure("reliability", figure, format_sentences(caption_keys, size=MIN_BIN_SIZE))


def _compute_bins(scored: ScoredPredictions, seed: int) -> Floats:
    """Return an array [non-empty bins, 5] for the calibration plot.

    The columns are the row count, the mean predicted probability, the observed fraction, and the
    lower and upper 95% limits of that fraction.
    """
    metrics, target = build_class_metrics(scored), _get_class_target(scored)
    class_indices = metrics.probabilities.argmax(1)
    if len(target.classes) == 2:
        class_indices[:] = target.positive_class_index
    probabilities = metrics.probabilities[np.arange(len(scored)), class_indices]
    bins = np.minimum(probabilities * BIN_COUNT, BIN_COUNT - 1).astype(int)
    masks = [bins == index for index in np.unique(bins)]
    intervals = scored.compute_proportion_intervals(metrics.y_true == class_indices, masks, seed)
    pairs = zip(masks, intervals, strict=True)
    return np.array([[mask.sum(), probabilities[mask].mean(), *limits] for mask, limits in pairs])
