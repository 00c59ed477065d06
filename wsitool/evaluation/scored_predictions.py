"""One target's predictions with their labels, and the metrics and intervals computed from them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.cohort.labels import SlideRecord
from wsitool.evaluation import estimates, resampling
from wsitool.evaluation.estimates import Estimate, Interval, Jackknife
from wsitool.targets.base import Floats, MetricFunction, Target
from wsitool.targets.interval_specs import build_proportion_spec
from wsitool.targets.registry import Targets, has_all_labels


@dataclass(frozen=True)
class ScoredPredictions:
    """Predictions of one target. `table`, `records` and `labels` have one row per prediction."""

    target: Target
    table: pl.DataFrame  # the target's prediction columns, without the target's name prefix
    records: Sequence[SlideRecord]
    labels: Floats  # [rows, len(target.columns)]
    unit: str = "slides"  # or "patients"
    # The fold of every out-of-fold slide of the study; `select_rows` does not filter this mapping.
    fold_by_slide: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def split_by_target(
        cls, targets: Targets, table: pl.DataFrame, records: Sequence[SlideRecord], unit: str
    ) -> list[Self]:
        """Return, for each target, the rows of `table` whose record has a label for it."""
        y_true = np.array([record.y_true for record in records])
        fold_names = table["fold"].cast(pl.String) if "fold" in table.columns else ()
        folds = {row.slide: fold for row, fold in zip(records, fold_names, strict=False) if fold}
        by_target = []
        for target, _, label_slice in targets.iter_slices():
            target_table = targets.select_target_columns(target, table)
            scored = cls(target, target_table, records, y_true[:, label_slice], unit, folds)
            by_target.append(scored.select_rows(has_all_labels(scored.labels)))
        return by_target

    def __len__(self) -> int:
        return len(self.records)

    @property
    def slide_ids(self) -> list[str]:
        return [record.slide for record in self.records]

    @property
    def patient_ids(self) -> list[str]:
        return [record.patient for record in self.records]

    @property
    def sampling_units(self) -> list[str]:
        """The id that each row is resampled with: its patient, or the patients of its slide."""
        return [record.sampling_unit for record in self.records]

    @property
    def unit_weights(self) -> Floats:
        """The weights [1, rows] with which a metric function counts every row once."""
        return np.ones((1, len(self)))

    @property
    def fold_names(self) -> list[str | None]:
        """The fold of each row, or None for a row that is not out of fold."""
        return list(map(self.fold_by_slide.get, self.slide_ids))

    @property
    def variance_factor(self) -> float:
        """The multiplier of all variances: above 1 if the rows pool cross-validation folds."""
        if len(set(self.fold_names) - {None}) < 2:
            return 1
        return estimates.compute_variance_factor(len(set(self.fold_by_slide.values())))

    def select_rows(self, mask: NDArray[Any] | Sequence[bool]) -> Self:
        return self._take_rows(np.flatnonzero(mask).tolist())

    def _take_rows(self, indices: list[int]) -> Self:
        table, records = self.table[indices], [self.records[index] for index in indices]
        return replace(self, table=table, records=records, labels=self.labels[indices])

    def select_shared_rows(self, other: ScoredPredictions) -> Self:
        """Select the rows whose slide is also in `other`, with the same label."""
        other_keys = set(other._pair_with_labels(other.slide_ids))
        keys = self._pair_with_labels(self.slide_ids)
        return self.select_rows([key in other_keys for key in keys])

    def has_same_outputs(self, other: ScoredPredictions) -> bool:
        """Return whether `other`, with the same rows, has equal probabilities, values or risks."""
        outputs = self.target.recover_outputs(self.table)
        return np.array_equal(outputs, other.target.recover_outputs(other.table))

    def _pair_with_labels(self, ids: Sequence[str]) -> Iterable[tuple[str, bytes]]:
        return zip(ids, (label.tobytes() for label in self.labels), strict=True)

    def split_by_fold(self) -> dict[str, Self]:
        """Return the rows of each fold, with numbered folds in numerical order."""
        row_folds = self.fold_names
        names = sorted(set(filter(None, row_folds)), key=lambda name: (len(name), name))
        return {name: self.select_rows([fold == name for fold in row_folds]) for name in names}

    def to_scoring_unit(self) -> Self:
        """Aggregate by patient if the target is scored only by patient, as survival is."""
        return self.aggregate_by_patient() if self.target.is_patient_level else self

    def group_rows_by_patient(self) -> list[list[int]]:
        """Return the row indices of each distinct pair of a patient and a label."""
        groups: dict[tuple[str, bytes], list[int]] = {}
        for index, key in enumerate(self._pair_with_labels(self.patient_ids)):
            groups.setdefault(key, []).append(index)
        return list(groups.values())

    def aggregate_by_patient(self) -> Self:
        """Average each patient's predictions. A patient with several labels has a row for each."""
        groups = self.group_rows_by_patient()
        if len(groups) == len(self):
            return replace(self, unit="patients")
        rows = self.table.to_dicts()
        means = [self._average_rows([rows[index] for index in group]) for group in groups]
        first_rows = self._take_rows([group[0] for group in groups])
        return replace(first_rows, table=pl.DataFrame(means), unit="patients")

    def _average_rows(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Average the float columns of one patient's `rows`.

        A column such as the predicted class is recomputed from the means if `rows` disagree on it.
        """
        if len(rows) == 1:
            return rows[0]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        means = {
            name: sum(values) / len(rows)
            for name, values in columns.items()
            if all(isinstance(value, float) for value in values)
        }
        recomputed_values = self.target.build_prediction(means).values | means
        return {
            name: values[0] if len(set(values)) == 1 else recomputed_values.get(name)
            for name, values in columns.items()
        }

    def compute_metrics(self) -> dict[str, Any]:
        """Return the row count, the metrics and `compute_details()`. An undefined metric is None.

        For example, the AUC is undefined if all rows have the same class.
        """
        metrics = self.target.build_metric_function(self.table, self.labels)(self.unit_weights)
        values = {name: float(x) if np.isfinite(x) else None for name, (x,) in metrics.items()}
        return {self.unit: len(self), **values, **self.compute_details()}

    def compute_details(self) -> dict[str, Any]:
        """Compute the results that have no interval, such as the log-rank p-value.

        That p-value is corrected for cross-validation with `variance_factor`.
        """
        details = self.target.build_report_details(self.table, self.labels)
        if (p_value := details.get("logrank_p")) is not None:
            details["logrank_p"] = estimates.correct_p_value(p_value, self.variance_factor)
        return details

    def count_positives(self) -> int | None:
        return self.target.count_positives(self.labels)

    def compute_losses(self) -> Floats:
        return self.target.compute_losses(self.table, self.labels)

    def compute_primary_metric(self) -> float:
        outputs = self.target.recover_outputs(self.table)
        metric_function = self.target.build_primary_metric_function(outputs, self.labels)
        return float(metric_function(self.unit_weights)[0])

    def create_jackknife(self, seed: int) -> Jackknife:
        return Jackknife.from_patient_ids(self.sampling_units, seed, self.variance_factor)

    def estimate_primary_metric(self, jackknife: Jackknife) -> Estimate:
        outputs = self.target.recover_outputs(self.table)
        metric_function = self.target.build_primary_metric_function(outputs, self.labels)
        spec = self.target.build_primary_interval_spec(self.labels)
        return jackknife.estimate_metric(metric_function, spec)

    def estimate_metrics(self, jackknife: Jackknife) -> dict[str, Estimate]:
        metric_function = self.target.build_metric_function(self.table, self.labels)
        specs = self.target.build_interval_specs(self.table, self.labels)
        return jackknife.estimate_metrics(metric_function, specs)

    def compute_intervals(self, seed: int, primary_only: bool = False) -> dict[str, Interval]:
        """Compute each metric with its 95% limits. `seed` selects the jackknife's groups."""
        jackknife = self.create_jackknife(seed)
        if primary_only:
            return {self.target.primary_metric: self.estimate_primary_metric(jackknife).interval}
        by_metric = self.estimate_metrics(jackknife)
        return {metric: estimate.interval for metric, estimate in by_metric.items()}

    def compute_proportion_intervals(
        self, is_success: NDArray[np.bool_], masks: Iterable[NDArray[np.bool_]], seed: int
    ) -> list[Interval]:
        """Compute the fraction of successes among the rows of each mask, with Wilson limits."""
        jackknife = self.create_jackknife(seed)
        return [
            jackknife.estimate_mean(is_success, mask, build_proportion_spec(mask)).interval
            for mask in masks
        ]

    def bootstrap_metrics(self, metric_function: MetricFunction, seed: int) -> dict[str, Floats]:
        """Evaluate `metric_function` on the cohort (index 0) and on bootstrap resamples.

        Each resample's deviation from index 0 is scaled, to multiply the variance by
        `variance_factor`.
        """
        results = resampling.bootstrap_metrics(metric_function, self.sampling_units, seed)
        extra_deviation_factor = self.variance_factor**0.5 - 1
        return {
            name: values + extra_deviation_factor * (values - values[0])
            for name, values in results.items()
        }
