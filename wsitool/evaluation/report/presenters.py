"""The report's content for each kind of target. A kind not in `PRESENTERS` shows only metrics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from wsitool.artifacts.names import normalize_key
from wsitool.evaluation.checks import Indices
from wsitool.evaluation.cutoffs import split_at_cutoffs
from wsitool.evaluation.report import class_figures, figures, survival_figures
from wsitool.evaluation.report.formatting import (
    MISSING,
    HeatmapLink,
    ReportTable,
    format_cell,
    format_count,
    format_estimate,
    format_list,
    format_metric,
)
from wsitool.evaluation.report.plotting import CaptionedFigure
from wsitool.evaluation.report.sentences import format_sentence
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.evaluation.tables import build_class_rows
from wsitool.targets.base import Target
from wsitool.targets.classes import ClassTarget
from wsitool.targets.survival import SurvivalTarget
from wsitool.targets.survival_metrics import fit_kaplan_meier
from wsitool.targets.value import COVERAGE

# Row limits of the error table: for value and survival targets, and for class targets.
MAX_ERROR_ROWS, MAX_MISCLASSIFIED_ROWS = 10, 30
MAX_LISTED_CLASSES = 6
CUTOFF_METRICS = {"auc": "AUC", "sensitivity": "Sensitivity", "specificity": "Specificity"}

ByModel = Mapping[str, ScoredPredictions]  # keyed by the model's display name


@dataclass(frozen=True)
class TargetPresenter:
    """Builds the sentences, tables and figures for the predictions of one model and target."""

    target: Target
    scored: ScoredPredictions
    model_name: str

    def format_title(self) -> str:
        return self.target.name

    def get_secondary_metrics(self) -> tuple[str, ...]:
        """Return the metrics that the summary adds, since the primary metric alone can mislead."""
        return ()

    def describe_metrics(self) -> Iterator[str]:
        """Yield the sentences that a reader needs to interpret the metrics."""
        yield from ()

    def describe_method(self) -> Iterator[str]:
        """Yield the target's sentences of the Methods section."""
        yield format_sentence("other-target", name=self.target.name, kind=self.target.kind)

    def tabulate_counts(self) -> dict[str, str]:
        """Return the rows that precede the metrics, such as the number of positives."""
        return {}

    def draw_figures(self, models: ByModel, parts: ByModel, seed: int) -> Iterator[CaptionedFigure]:
        """Draw all `models` together. `parts` are the image-only and covariate-only predictions."""
        yield from ()

    def tabulate_details(self, seed: int) -> Iterator[ReportTable]:
        """Yield the tables that precede the errors, such as the metrics of each class."""
        yield from ()

    def select_errors(self, ranking: Indices) -> tuple[str, Indices]:
        """Return the error table's caption and row indices.

        `ranking` has all row indices of `scored`, sorted by descending loss.
        """
        return "", ranking[:0]

    def build_prediction_columns(self) -> dict[str, list[Any]]:
        """Return the prediction columns of the table of errors, with a value for every row."""
        return {}

    def tabulate_errors(
        self, find_links: Callable[[int], Sequence[HeatmapLink]]
    ) -> Iterator[ReportTable]:
        """List the worst errors. `find_links` returns the heatmaps of a row of `scored`."""
        scored = self.scored
        ranking = np.argsort(-scored.compute_losses(), kind="stable")
        caption, indices = self.select_errors(ranking)
        if not len(indices):
            return
        ids = scored.patient_ids if scored.unit == "patients" else scored.slide_ids
        label_columns = self.target.build_label_columns(scored.labels)
        columns = {
            scored.unit.removesuffix("s"): ids,
            **{name.replace("_", " "): values for name, values in label_columns.items()},
            **self.build_prediction_columns(),
            "rank": (np.argsort(ranking) + 1).tolist(),
        }
        text_columns = list(takewhile(lambda values: isinstance(values[0], str), columns.values()))
        links = list(map(find_links, indices))
        hint = format_sentence("heatmap-links" if any(links) else "no-heatmaps")
        yield ReportTable(
            f"{caption} {format_sentence('ranking')} {hint}",
            [name[0].upper() + name[1:] for name in columns],
            [[format_cell(values[index]) for values in columns.values()] for index in indices],
            text_column_count=len(text_columns),
            links=links if any(links) else (),
        )


class ClassPresenter(TargetPresenter):
    target: ClassTarget

    def get_secondary_metrics(self) -> tuple[str, ...]:
        if len(self.target.classes) == 2:
            return "sensitivity", "specificity"
        return ("kappa", "accuracy") if self.target.ranks else ("accuracy", "balanced_accuracy")

    def describe_metrics(self) -> Iterator[str]:
        target, scored = self.target, self.scored
        if len(target.classes) > 2:
            present_count = len(np.unique(scored.labels))
            yield format_sentence("macro-averages", count=present_count)
            if present_count < len(target.classes):
                yield format_sentence("absent-classes", count=len(target.classes))
        else:
            name = target.classes[target.positive_class_index]
            count = format_count(scored.count_positives() or 0, scored.unit)
            yield format_sentence("positive-class", name=name, count=count)
            yield format_sentence("positive-recall" if target.positive else "macro-recall")
        if target.ranks:
            yield format_sentence("quadratic-kappa")

    def describe_method(self) -> Iterator[str]:
        target = self.target
        yield format_sentence("class-target", name=target.name, count=len(target.classes))
        if len(target.classes) <= MAX_LISTED_CLASSES:
            yield format_sentence("class-names", names=format_list(target.classes))
        if target.has_ordinal_loss:
            yield format_sentence("ordinal-loss")

    def tabulate_counts(self) -> dict[str, str]:
        if len(self.target.classes) != 2:
            return {}
        scored, index = self.scored, self.target.positive_class_index
        expected_count = class_figures.build_class_metrics(scored).probabilities[:, index].sum()
        rows = {
            f"Positives ({self.target.classes[index]})": f"{scored.count_positives():,}",
            "Positives expected from the probabilities": f"{expected_count:,.1f}",
        }
        if (thresholds := class_figures.get_thresholds(scored)) is not None:
            low, high = format_metric(thresholds.min()), format_metric(thresholds.max())
            rows["Threshold"] = low if low == high else f"{low} to {high} (by fold)"
        return rows

    def draw_figures(self, models: ByModel, parts: ByModel, seed: int) -> Iterator[CaptionedFigure]:
        yield class_figures.draw_roc({**models, **parts}, seed)
        yield class_figures.draw_reliability(models, seed)
        yield class_figures.draw_confusion(models)

    def tabulate_details(self, seed: int) -> Iterator[ReportTable]:
        if len(self.target.classes) == 2:
            return
        rows = [
            [
                row.name,
                f"{row.mistaken_for} ({row.mistakes})" if row.mistakes else MISSING,
                f"{row.size:,} ({row.expected:,.1f})",
                format_estimate(row.recall, row.recall_low, row.recall_high),
                format_metric(row.precision),
                format_estimate(row.auc, row.auc_low, row.auc_high),
                format_metric(row.calibration_error),
            ]
            for row in build_class_rows(self.scored, seed)
        ]
        columns = ["Class", "Most often mistaken for", f"{self.scored.unit.title()} (expected)"]
        columns += ["Recall", "Precision", "AUC", "Calibration error"]
        caption = format_sentence("classes", name=self.model_name)
        yield ReportTable(caption, columns, rows, text_column_count=2)
        if self.target.ranks:
            yield self._tabulate_cutoffs(seed)

    def _tabulate_cutoffs(self, seed: int) -> ReportTable:
        rows = []
        for name, scored in split_at_cutoffs(self.scored).items():
            intervals = scored.compute_intervals(seed)
            cells = (format_estimate(*intervals[metric]) for metric in CUTOFF_METRICS)
            rows.append([name, f"{scored.count_positives():,}", *cells])
        columns = ["At least", self.scored.unit.title(), *CUTOFF_METRICS.values()]
        return ReportTable(format_sentence("cutoffs", name=self.model_name), columns, rows)

    def select_errors(self, ranking: Indices) -> tuple[str, Indices]:
        metrics = class_figures.build_class_metrics(self.scored)
        errors = ranking[(metrics.y_pred != metrics.y_true)[ranking]]
        count = min(len(errors), MAX_MISCLASSIFIED_ROWS)
        key = "distant-mistakes" if self.target.is_ordinal else "some-mistakes"
        key = "all-mistakes" if count == len(errors) else key
        caption = format_sentence(key, name=self.model_name, count=count, total=len(errors))
        return caption, errors[:count]

    def build_prediction_columns(self) -> dict[str, list[Any]]:
        target, scored = self.target, self.scored
        metrics, columns = class_figures.build_class_metrics(scored), {}
        # Also show the original labels if a class merges several, such as Gleason 4+4 and 4+5.
        labels = [record.values.get(target.name) or "" for record in scored.records]
        classes = (target.classes[index] for index in metrics.y_true)
        if all(labels) and list(map(normalize_key, labels)) != list(map(normalize_key, classes)):
            columns["in the label table"] = labels
        columns["predicted"] = [target.classes[index] for index in metrics.y_pred]
        if (thresholds := class_figures.get_thresholds(scored)) is None:
            name, values = "the label", metrics.probabilities[range(len(scored)), metrics.y_true]
        else:
            positive_index = target.positive_class_index
            name, values = target.classes[positive_index], metrics.probabilities[:, positive_index]
        columns[f"probability of {name}"] = ["<0.001" if p < 0.001 else f"{p:.3f}" for p in values]
        if thresholds is not None:
            columns["threshold"] = list(map(format_metric, thresholds))
        return columns


class ValuePresenter(TargetPresenter):
    def get_secondary_metrics(self) -> tuple[str, ...]:
        return "r2", "mae"

    def describe_metrics(self) -> Iterator[str]:
        yield format_sentence("interval-coverage", coverage=COVERAGE)

    def describe_method(self) -> Iterator[str]:
        yield format_sentence("value-target", name=self.target.name)

    def draw_figures(self, models: ByModel, parts: ByModel, seed: int) -> Iterator[CaptionedFigure]:
        yield figures.draw_agreement({**models, **parts})

    def select_errors(self, ranking: Indices) -> tuple[str, Indices]:
        rows = ranking[:MAX_ERROR_ROWS]
        return format_sentence("largest-differences", name=self.model_name, count=len(rows)), rows

    def build_prediction_columns(self) -> dict[str, list[Any]]:
        names = {"predicted": "value", "interval from": "value_low", "to": "value_high"}
        return {name: self.scored.table[column].to_list() for name, column in names.items()}


class SurvivalPresenter(TargetPresenter):
    target: SurvivalTarget

    def format_title(self) -> str:
        return f"Survival ({self.target.name})"

    def get_secondary_metrics(self) -> tuple[str, ...]:
        return ("hazard_ratio",)

    def describe_metrics(self) -> Iterator[str]:
        target, labels = self.target, self.scored.labels
        events = format_count(self.scored.count_positives() or 0, "events")
        # Reverse Kaplan-Meier: with events and censoring swapped, it estimates the follow-up time.
        follow_up = fit_kaplan_meier(np.column_stack([labels[:, 0], 1 - labels[:, 1]]))
        if medians := follow_up.quantiles[follow_up.probabilities <= 0.5].tolist():
            yield format_sentence("follow-up", events=events, median=format_cell(medians[0]))
        else:
            yield format_sentence("follow-up-not-reached", events=events)
        key = "time-unit" if target.time_unit else "time-column"
        yield format_sentence(key, unit=target.time_unit, column=target.name)
        times = [f"{time:g}" for time in target.times]
        yield format_sentence("survival-times", times=format_list(times), last=times[-1])

    def describe_method(self) -> Iterator[str]:
        yield format_sentence("survival-target", time=self.target.name, event=self.target.event)

    def tabulate_counts(self) -> dict[str, str]:
        return {"Events": f"{self.scored.count_positives():,}"}

    def draw_figures(self, models: ByModel, parts: ByModel, seed: int) -> Iterator[CaptionedFigure]:
        yield survival_figures.draw_survival_curves({**models, **parts})
        yield survival_figures.draw_calibration({**models, **parts}, self.target.times)

    def select_errors(self, ranking: Indices) -> tuple[str, Indices]:
        rows = ranking[self.scored.compute_losses()[ranking] > 0][:MAX_ERROR_ROWS]
        return format_sentence("most-discordant", name=self.model_name, count=len(rows)), rows

    def build_prediction_columns(self) -> dict[str, list[Any]]:
        risks = [f"{risk:.2f}".replace("-", "−") for risk in self.scored.table["risk"]]
        return {"risk": risks, "risk group": self.scored.table["risk_group"].to_list()}


PRESENTERS = {"classes": ClassPresenter, "value": ValuePresenter, "survival": SurvivalPresenter}


def create_presenter(scored: ScoredPredictions, model_name: str = "model") -> TargetPresenter:
    return PRESENTERS.get(scored.target.kind, TargetPresenter)(scored.target, scored, model_name)
