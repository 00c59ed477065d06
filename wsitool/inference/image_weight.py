"""Estimate the weight of a network's outputs relative to the linear model of the covariates.

A network overfits its training patients, and its validation patients are too few to distinguish a
weak image signal from no signal. A linear probe (a ridge regression on the image features),
cross-validated on the training patients, therefore sets the prior of the weight. The held-out
patients then update that prior.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.cohort.labels import SlideRecord
from wsitool.inference.covariates import encode_covariates, fit_covariates
from wsitool.targets.base import Floats, Target, WeightedOutputs
from wsitool.targets.linear import append_bias_column, fit_linear_model
from wsitool.targets.priors import compute_t_penalty
from wsitool.targets.registry import Targets, has_all_labels

PRIOR_SCALE = 0.15
MAX_WEIGHT = 4.0
RIDGE_PENALTY = 3.0  # per standardized feature


class ImageWeightData(NamedTuple):
    """One network's outputs and labels for one target, from which the image weight is fitted."""

    target: Target
    covariate_outputs: WeightedOutputs
    image_outputs: Floats  # the network's outputs minus their training mean


def fit_image_weight(members: Sequence[ImageWeightData], prior_center: float) -> float:
    """Return the maximum a posteriori weight of the image outputs, which is at least 0."""
    from scipy.optimize import minimize_scalar

    def compute_objective(weight: float) -> float:
        return compute_t_penalty(weight, prior_center, PRIOR_SCALE) + sum(
            target.compute_log_loss(linear._replace(values=linear.values + weight * image))[0]
            for target, linear, image in members
            if len(image)
        )

    result = minimize_scalar(compute_objective, bounds=(0, MAX_WEIGHT), options={"xatol": 0.003})
    return round(float(result.x), 2)


def estimate_weight_priors(
    targets: Targets,
    rows: Sequence[SlideRecord],
    covariate_names: Sequence[str],
    features: Floats,
    outputs: Floats,
) -> Floats:
    """Return the prior center of the image's weight for each target, from the training `rows`.

    `features` [rows, d] are the slide embeddings, and `outputs` [rows, output_count] are the
    network's outputs. A weight is fitted for the linear probe and rescaled to the network, assuming
    that both are equally predictive per standard deviation of their outputs.
    """
    # One row per patient. The patients whose regions share a slide are left out together.
    indices = list({row.patient: i for i, row in enumerate(rows) if row.split == "train"}.values())
    values, labels = [rows[i].values for i in indices], np.array([rows[i].y_true for i in indices])
    covariates = encode_covariates(fit_covariates(covariate_names, values), values)
    covariate_outputs = append_bias_column(covariates) @ fit_linear_model(
        targets, covariates, labels
    )
    units = np.array([rows[i].sampling_unit for i in indices])
    priors = np.zeros(len(targets.items))
    for index, (target, columns, label_columns) in enumerate(targets.iter_slices()):
        mask = has_all_labels(labels[:, label_columns])
        if len(set(units[mask])) < 2 or not (std := _compute_std(outputs[indices][mask, columns])):
            continue
        weights = np.ones(mask.sum())
        data = WeightedOutputs(
            covariate_outputs[mask, columns], labels[mask, label_columns], weights
        )
        probe_outputs = _predict_out_of_group(
            features[indices][mask], -target.compute_log_loss(data)[1], units[mask]
        )
        probe_outputs /= _compute_std(probe_outputs) or 1
        priors[index] = fit_image_weight([ImageWeightData(target, data, probe_outputs)], 0) / std
    return priors.clip(max=1)


def _predict_out_of_group(features: Floats, residuals: Floats, groups: NDArray[np.str_]) -> Floats:
    """Return each row's ridge prediction of `residuals` [n, width], fitted on other `groups`."""
    inputs = (features - features.mean(0)) / (features.std(0) + 1e-12)
    feature_count = inputs.shape[1]
    gram = inputs.T @ inputs + RIDGE_PENALTY * feature_count * np.eye(feature_count)
    projection = np.linalg.solve(gram, inputs.T)
    predictions = inputs @ (projection @ residuals)
    for group in np.unique(groups):
        indices = np.flatnonzero(groups == group)
        leverage = inputs[indices] @ projection[:, indices]
        predictions[indices] = np.linalg.solve(
            np.eye(len(indices)) - leverage, predictions[indices] - leverage @ residuals[indices]
        )
    return np.asarray(predictions)


def _compute_std(outputs: Floats) -> float:
    """Return the standard deviation of `outputs` [n, width] over the rows.

    If width > 1, return that of the difference of two logits, as the root mean square over pairs.
    """
    if (width := outputs.shape[1]) == 1:
        return float(outputs.std())
    contrasts = outputs - outputs.mean(1, keepdims=True)
    return float(np.sqrt(2 * contrasts.var(0).sum() / (width - 1)))
