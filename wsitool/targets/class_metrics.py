"""Classification metrics, vectorized over resamples of a cohort.

`weights` [samples, slides] has one weight vector per resample. scikit-learn's functions evaluate
one resample per call, which would take minutes for a large cohort.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from wsitool.targets import interval_specs
from wsitool.targets.base import Floats
from wsitool.targets.interval_specs import IntervalSpec, build_bounded_spec, build_proportion_spec
from wsitool.targets.roc import RocCurve
from wsitool.targets.weighted_sums import average_finite, sum_by_group

BIN_COUNT = 10  # equal-width probability bins
MIN_PROBABILITY = 1e-300  # keeps the loss finite


@dataclass(frozen=True)
class ClassificationMetrics:
    """The metrics of the predicted `probabilities` [slides, classes] against `y_true` [slides]."""

    y_true: NDArray[np.int64]
    probabilities: Floats
    y_pred: NDArray[np.int64]  # after the decision thresholds, so not always the argmax
    classes: Sequence[str]
    positive: str | None = None  # if set, recall and F1 refer to this class; else macro averages
    ranks: Sequence[int] | None = None  # ordinal ranks; if set, kappa has quadratic weights

    def compute_confusion_matrix(self, weights: Floats) -> Floats:
        """Compute the weighted counts [samples, true class, predicted class]."""
        size = len(self.classes)
        flat_indices = self.y_true * size + self.y_pred
        return sum_by_group(weights, flat_indices, size**2).reshape(-1, size, size)

    def compute_reliability_bins(
        self, weights: Floats, class_index: int | None = None
    ) -> tuple[Floats, ...]:
        """Return the slide count, summed confidence and correct count, each [samples, bins].

        Confidence is the probability of `class_index`, or else of each slide's most probable class.
        """
        indices = self.probabilities.argmax(1) if class_index is None else class_index
        confidence = self.probabilities[np.arange(len(self.y_true)), indices]
        bins, factors = _assign_bins(confidence), (1, confidence, self.y_true == indices)
        return tuple(sum_by_group(weights * factor, bins, BIN_COUNT) for factor in factors)

    @cached_property
    def _roc_curves(self) -> list[RocCurve]:
        return [RocCurve(self.y_true == index, p) for index, p in enumerate(self.probabilities.T)]

    def compute_roc_counts(self, weights: Floats, class_index: int) -> tuple[Floats, Floats]:
        """Return `RocCurve.compute_counts` for `class_index` against the other classes."""
        return self._roc_curves[class_index].compute_counts(weights)

    def compute_class_auc(self, weights: Floats, class_index: int) -> Floats:
        return self._roc_curves[class_index].compute_auc(weights)

    def compute_macro_auc(self, weights: Floats) -> Floats:
        """Average the one-vs-rest AUCs of the classes that occur, giving [samples]."""
        aucs = [self.compute_class_auc(weights, index) for index in np.unique(self.y_true)]
        return average_finite(np.stack(aucs, axis=1))

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_binary_metrics(self, weights: Floats, positive_index: int) -> dict[str, Floats]:
        """Compute the metrics [samples] that only a binary target has."""
        confusion = self.compute_confusion_matrix(weights)
        correct_counts = confusion.diagonal(0, 1, 2)
        recalls, precisions = correct_counts / confusion.sum(2), correct_counts / confusion.sum(1)
        controls, cases = self.compute_roc_counts(weights, positive_index)
        precision_curve = np.nan_to_num(cases.cumsum(1) / (cases + controls).cumsum(1))
        return {
            "sensitivity": recalls[:, positive_index],
            "specificity": recalls[:, 1 - positive_index],
            "ppv": precisions[:, positive_index],
            "npv": precisions[:, 1 - positive_index],
            "average_precision": (precision_curve * cases).sum(1) / cases.sum(1),
        }

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_metrics(self, weights: Floats, positive_index: int | None) -> dict[str, Floats]:
        """Compute each metric [samples], and the binary ones if there is a `positive_index`.

        Macro averages include only the classes with nonzero weight in the resample.
        """
        confusion = self.compute_confusion_matrix(weights)
        true_counts, predicted_counts = confusion.sum(2), confusion.sum(1)
        correct_counts, total = confusion.diagonal(0, 1, 2), true_counts.sum(1)
        recalls = correct_counts / true_counts
        f1s = np.where(
            true_counts > 0, 2 * correct_counts / (true_counts + predicted_counts), np.nan
        )
        indices = slice(None) if self.positive is None else [self.classes.index(self.positive)]
        ranks = np.array(self.ranks or range(len(self.classes)))
        costs = np.square(ranks[:, None] - ranks) if self.ranks else ranks[:, None] != ranks
        chance_cost = np.einsum("si,ij,sj->s", true_counts, costs, predicted_counts) / total
        kappa = 1 - (confusion * costs).sum((1, 2)) / chance_cost
        return {
            "accuracy": correct_counts.sum(1) / total,
            "balanced_accuracy": average_finite(recalls),
            "recall": average_finite(recalls[:, indices]),
            "f1": average_finite(f1s[:, indices]),
            "auc": self.compute_macro_auc(weights),
            "kappa": np.where((true_counts > 0).sum(1) > 1, kappa, np.nan),
            "calibration_error": self.compute_calibration_errors(weights).mean(1),
        } | ({} if positive_index is None else self.compute_binary_metrics(weights, positive_index))

    def compute_calibration_errors(self, weights: Floats) -> Floats:
        """Compute each class's expected calibration error, giving [samples, classes].

        The error is the sum over bins of |expected - observed count|, divided by the slide count.
        """
        errors = []
        for index, probabilities in enumerate(self.probabilities.T):
            residuals = probabilities - (self.y_true == index)
            in_bin = _assign_bins(probabilities)[:, None] == np.arange(BIN_COUNT)
            errors.append(np.abs(weights @ (in_bin * residuals[:, None])).sum(1))
        return np.asarray(np.stack(errors, axis=1) / weights.sum(1, keepdims=True))

    def compute_losses(self) -> Floats:
        """Compute each slide's cross-entropy."""
        true_probabilities = self.probabilities[np.arange(len(self.y_true)), self.y_true]
        return np.asarray(0 - np.log(true_probabilities.clip(MIN_PROBABILITY)))

    def build_interval_specs(self, positive_index: int | None) -> dict[str, IntervalSpec]:
        """Specify the confidence interval of each metric of `compute_metrics`."""
        y_true, y_pred, class_indices = self.y_true, self.y_pred, np.unique(self.y_true)
        balanced_weights = 1 / (len(class_indices) * np.bincount(y_true)[y_true])
        indices = class_indices if self.positive is None else [self.classes.index(self.positive)]
        f1_weights = [interval_specs.normalize_mask((y_true == i) | (y_pred == i)) for i in indices]
        specs = {
            "accuracy": build_proportion_spec(np.ones(len(y_true), bool)),
            "balanced_accuracy": build_bounded_spec(balanced_weights),
            "recall": build_bounded_spec(balanced_weights),
            "f1": build_bounded_spec(np.mean(f1_weights, axis=0)),
            "auc": build_auc_interval_spec(y_true),
            "kappa": IntervalSpec("bounded", balanced_weights, (-1, 1)),
            "calibration_error": IntervalSpec("linear", None, (0, 1), self._estimate_noise_floor()),
        }
        if self.positive is not None:
            specs["recall"] = build_proportion_spec(y_true == indices[0])
        if positive_index is None:
            return specs
        return specs | {
            "sensitivity": build_proportion_spec(y_true == positive_index),
            "specificity": build_proportion_spec(y_true != positive_index),
            "ppv": build_proportion_spec(y_pred == positive_index),
            "npv": build_proportion_spec(y_pred != positive_index),
            "average_precision": build_bounded_spec(
                interval_specs.normalize_mask(y_true == positive_index)
            ),
        }

    def _estimate_noise_floor(self) -> float:
        """Estimate the mean calibration error that calibrated probabilities would have."""
        columns = self.probabilities.T
        variances = [np.bincount(_assign_bins(p), p * (1 - p), BIN_COUNT) for p in columns]
        mean_errors = np.sqrt(2 / np.pi * np.clip(variances, 0, None))
        return float(mean_errors.sum() / self.probabilities.size)


def compute_auc(is_positive: NDArray[np.bool_], scores: Floats) -> float:
    """Compute the unweighted AUC of `scores` [n]. It is NaN if only one class occurs."""
    return float(RocCurve(is_positive, scores).compute_auc(np.ones((1, len(scores))))[0])


def build_auc_interval_spec(y_true: NDArray[np.int64]) -> IntervalSpec:
    """Specify the interval of the macro average of the one-vs-rest AUCs."""
    masks = (y_true == index for index in np.unique(y_true))
    coefficients = [interval_specs.compute_auc_coefficients(mask, ~mask) for mask in masks]
    return build_bounded_spec(np.mean(coefficients, axis=0))


def _assign_bins(probabilities: Floats) -> NDArray[np.int64]:
    return np.minimum(probabilities * BIN_COUNT, BIN_COUNT - 1).astype(np.int64)
