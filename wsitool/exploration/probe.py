"""Linear probes: how well slide vectors predict a column, cross-validated by patient."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.covariance import oas
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import StratifiedKFold

from wsitool.evaluation.estimates import Jackknife, compute_variance_factor
from wsitool.exploration.vectors import Vectors
from wsitool.targets.base import Floats, MetricFunction
from wsitool.targets.interval_specs import IntervalSpec, build_bounded_spec

FOLD_COUNT = 5
MIN_PATIENT_COUNT = FOLD_COUNT  # per class, so that each fold has a patient of each class
MAX_COMPONENT_COUNT = 256
RIDGE_PENALTIES = np.logspace(0, 6, 13)

Array = NDArray[Any]


class ProbeResult(NamedTuple):
    column: str
    slide_count: int  # number of scored slides
    patient_count: int
    class_count: int | None  # None for a numeric column
    excluded_count: int  # number of slides whose value is missing or whose class is too rare
    metric: str
    value: float | None = None  # None if there are too few patients
    low: float | None = None
    high: float | None = None
    chance: float | None = None

    @property
    def verdict(self) -> str:
        if self.low is None or self.chance is None:
            return "too few patients or values"
        return "above chance" if self.low > self.chance else "not clearly above chance"


def probe_column(
    column: str, values: Sequence[Any], components: Vectors, patient_ids: Sequence[str], seed: int
) -> ProbeResult:
    """Predict `values` from the [slides, d] `components`, and return the cross-validated metric."""
    is_numeric = any(isinstance(value, float) for value in values)
    patient_counts = Counter(value for value, _ in set(zip(values, patient_ids, strict=True)))
    min_count = 1 if is_numeric else MIN_PATIENT_COUNT
    valid_values = {value for value, count in patient_counts.items() if count >= min_count} - {None}
    indices = [index for index, value in enumerate(values) if value in valid_values]
    y_true, groups = np.array([values[i] for i in indices]), [patient_ids[i] for i in indices]
    class_count, metric = (None, "R²") if is_numeric else (len(valid_values), "balanced accuracy")
    patient_count, excluded_count = len(set(groups)), len(values) - len(indices)
    result = ProbeResult(column, len(indices), patient_count, class_count, excluded_count, metric)
    if len(valid_values) < 2 or patient_count < 2 * MIN_PATIENT_COUNT:
        return result
    features = components[indices].astype(float)
    cross_validate = _cross_validate_ridge if is_numeric else _cross_validate_lda
    compute_metric, interval_spec = cross_validate(features, y_true, groups, seed)
    jackknife = Jackknife.from_patient_ids(groups, seed, compute_variance_factor(FOLD_COUNT))
    estimates = jackknife.estimate_metrics(compute_metric, {"score": interval_spec})
    value, low, high = estimates["score"].interval
    if np.isnan(low):  # for example, if all patients but one have the same value
        return result
    chance = 1 / class_count if class_count else 0.0
    return result._replace(value=value, low=low, high=high, chance=chance)


def _generate_test_masks(strata: Array, patient_ids: list[str], seed: int) -> Iterator[Array]:
    """Yield each fold's [slides] mask. A patient has the stratum of their first slide."""
    _, first_slides, patients = np.unique(patient_ids, return_index=True, return_inverse=True)
    strata = strata[first_slides]
    if np.bincount(strata).max() < FOLD_COUNT:
        strata = np.zeros_like(strata)
    splitter = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # a stratum may have fewer patients than folds
        folds = list(splitter.split(first_slides, strata))
    return (np.isin(patients, test_patients) for _, test_patients in folds)


def _cross_validate_lda(
    features: Array, labels: Array, patient_ids: list[str], seed: int
) -> tuple[MetricFunction, IntervalSpec]:
    """Cross-validate linear discriminant analysis; return a metric function and its interval spec.

    The function maps [resamples, slides] weights to the out-of-fold balanced accuracy.
    """
    _, y_true, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    # Without this noise, the covariance is zero if the slides within each class are duplicates.
    features = np.random.default_rng(seed).normal(features, 1e-6 * features.std())
    y_pred = np.empty_like(y_true)
    for is_test in _generate_test_masks(y_true, patient_ids, seed):
        y_pred[is_test] = _predict_with_lda(features[~is_test], y_true[~is_test], features[is_test])
    one_hot = np.eye(len(class_sizes))[y_true]
    correct_one_hot = one_hot * (y_pred == y_true)[:, None]

    def compute_balanced_accuracy(weights: Floats) -> dict[str, Floats]:
        with np.errstate(invalid="ignore"):  # a resample may lack a class
            return {"score": np.nanmean(weights @ correct_one_hot / (weights @ one_hot), axis=1)}

    slide_weights = 1 / (len(class_sizes) * class_sizes[y_true])
    return compute_balanced_accuracy, build_bounded_spec(slide_weights)


def _predict_with_lda(x_train: Array, y_train: Array, x_test: Array) -> Array:
    """Classify `x_test` with uniform class priors and OAS shrinkage of the pooled covariance.

    LDA's `priors` and `covariance_estimator` are not used, because they would weight and shrink
    each class's covariance separately, which is inaccurate for classes of a few slides.
    """
    classes, class_indices = np.unique(y_train, return_inverse=True)
    if len(classes) == 1:  # all patients of the other classes are in the test fold
        return np.repeat(classes, len(x_test))
    means = np.stack([x_train[y_train == label].mean(0) for label in classes])
    shrinkage = oas(x_train - means[class_indices], assume_centered=True)[1]
    lda = LinearDiscriminantAnalysis("lsqr", shrinkage).fit(x_train, y_train)
    return np.asarray(classes[(lda.predict_proba(x_test) / lda.priors_).argmax(1)])


def _cross_validate_ridge(
    features: Array, y_true: Array, patient_ids: list[str], seed: int
) -> tuple[MetricFunction, IntervalSpec]:
    """Cross-validate ridge regression; return a metric function and its interval spec.

    The function maps [resamples, slides] weights to the out-of-fold R².
    """
    errors, y_centered = np.empty(len(y_true)), y_true - y_true.mean()
    for is_test in _generate_test_masks(np.zeros(len(y_true), int), patient_ids, seed):
        ridge = RidgeCV(RIDGE_PENALTIES).fit(features[~is_test], y_true[~is_test])
        errors[is_test] = ridge.predict(features[is_test]) - y_true[is_test]

    def compute_r2(weights: Floats) -> dict[str, Floats]:
        total_sum_of_squares = weights @ y_centered**2 - (weights @ y_centered) ** 2 / weights.sum(
            1
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            return {"score": 1 - weights @ errors**2 / total_sum_of_squares}

    return compute_r2, IntervalSpec("log_complement")
