"""Ridge regression with any target's likelihood, for covariate models and the site check."""

import numpy as np

from wsitool.targets.base import Floats, Target, WeightedOutputs
from wsitool.targets.registry import Targets, has_all_labels

WEIGHT_PRIOR_STD, BIAS_PRIOR_STD = 0.5, 10.0  # for standardized features


def fit_linear_model(targets: Targets, features: Floats, y_true: Floats) -> Floats:
    """Return the maximum a posteriori weights [features + 1, outputs]. The last row is the bias."""
    inputs, weights = append_bias_column(features), []
    for target, _, columns in targets.iter_slices():
        is_labeled = has_all_labels(y_true[:, columns])
        weights.append(_fit_target(target, inputs[is_labeled], y_true[is_labeled, columns]))
    return np.hstack(weights)


def append_bias_column(features: Floats) -> Floats:
    return np.column_stack([features, np.ones(len(features))])


def _fit_target(target: Target, inputs: Floats, y_true: Floats) -> Floats:
    from scipy.optimize import minimize

    prior_std = np.append(np.full(inputs.shape[1] - 1, WEIGHT_PRIOR_STD), BIAS_PRIOR_STD)
    # Scaling each parameter by its approximate curvature cuts the iterations to about ten.
    scale = 1 / np.sqrt(np.square(inputs).sum(0) / 4 + prior_std**-2)[:, None]
    shape, row_weights = (inputs.shape[1], target.output_count), np.ones(len(inputs))

    def compute_objective(parameters: Floats) -> tuple[float, Floats]:
        weights = scale * parameters.reshape(shape)
        data = WeightedOutputs(inputs @ weights, y_true, row_weights)
        loss, gradient = target.compute_log_loss(data)
        penalty_gradient = weights / prior_std[:, None] ** 2
        total_gradient = scale * (inputs.T @ gradient + penalty_gradient)
        return loss + (weights * penalty_gradient).sum() / 2, total_gradient.ravel()

    start = np.zeros(np.prod(shape))
    result = minimize(compute_objective, start, jac=True, method="L-BFGS-B", tol=1e-8)
    return np.asarray(scale * result.x.reshape(shape))
