"""The metrics of a newly trained model on its held-out slides."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import polars as pl

from wsitool.artifacts.prediction_table import get_slide_ids
from wsitool.cohort.labels import SlideRecord
from wsitool.cohort.splits import OUT_OF_FOLD
from wsitool.evaluation.caveats import Caveat
from wsitool.evaluation.checks import CheckResult, run_target_checks
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.targets.base import Target
from wsitool.targets.registry import Targets


class HeldOutMetrics(SimpleNamespace):
    """A target's metrics, each as an attribute."""


@dataclass(frozen=True)
class HeldOutReport:
    """The results for a model's first target. `targets` has a report for every target."""

    target: Target
    split: str  # "oof" or "test"; "val" if the run has neither, which gives optimistic metrics
    metrics: HeldOutMetrics  # in a cross-validation, computed on the pooled out-of-fold predictions
    folds: dict[str, HeldOutMetrics]
    test: HeldOutMetrics | None  # test set metrics, if the run has both folds and a test set
    checks: dict[str, CheckResult]
    targets: dict[str, HeldOutReport] = field(default_factory=dict, repr=False)
    caveats: Sequence[Caveat] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the content of `run/metrics.json`."""
        content = {
            "target": self.target.name,
            "split": self.split,
            "folds": {name: vars(metrics) for name, metrics in self.folds.items()},
            "test": self.test and vars(self.test),
            **vars(self.metrics),
            "checks": {name: check.to_json() for name, check in self.checks.items()},
            "caveats": [asdict(caveat) for caveat in self.caveats],
        }
        if len(self.targets) > 1:
            content["targets"] = {name: report.to_json() for name, report in self.targets.items()}
        return content


def build_held_out_report(
    table: pl.DataFrame,
    parts: Mapping[str, pl.DataFrame],
    records: Sequence[SlideRecord],
    targets: Targets,
    site_column: str | None,
    seed: int,
) -> HeldOutReport:
    """Score `table`, the held-out predictions for `records`.

    `parts` has the predictions of the model's submodels, by their keys in `PART_DESCRIPTIONS`.
    """
    record_by_slide = {record.slide: record for record in records}
    bag_records = [record_by_slide[slide_ids[0]] for slide_ids in get_slide_ids(table)]
    unit = "patients" if len(bag_records) < len(records) else "slides"
    split = OUT_OF_FOLD if any(table["fold"]) else str(bag_records[0].split)

    def select_split(predictions: pl.DataFrame, name: str) -> list[ScoredPredictions]:
        return [
            scored.select_rows([row.split == name for row in scored.records]).to_scoring_unit()
            for scored in ScoredPredictions.split_by_target(targets, predictions, bag_records, unit)
        ]

    scored_parts = {name: select_split(part_table, split) for name, part_table in parts.items()}
    test_sets, reports = select_split(table, "test"), {}
    for index, scored in enumerate(select_split(table, split)):
        if not scored:
            continue
        folds, test_set = scored.split_by_fold(), test_sets[index]
        target_parts = {name: by_target[index] for name, by_target in scored_parts.items()}
        reports[scored.target.name] = HeldOutReport(
            scored.target,
            split,
            _summarize_metrics(scored, seed),
            {name: HeldOutMetrics(**fold.compute_metrics()) for name, fold in folds.items()},
            _summarize_metrics(test_set, seed) if folds and test_set else None,
            run_target_checks(scored, target_parts, site_column, seed),
        )
    return replace(next(iter(reports.values())), targets=reports)


def _summarize_metrics(scored: ScoredPredictions, seed: int) -> HeldOutMetrics:
    intervals = {
        name: [low, high] if np.isfinite([low, high]).all() else None
        for name, (_, low, high) in scored.compute_intervals(seed).items()
    }
    metrics = scored.compute_metrics() | {"positives": scored.count_positives()}
    primary_interval = intervals[scored.target.primary_metric]
    return HeldOutMetrics(**metrics, interval=primary_interval, intervals=intervals)
