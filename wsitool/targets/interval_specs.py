"""The range and sampling distribution of a metric, from which its confidence limits follow."""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray


class IntervalSpec(NamedTuple):
    """How the confidence limits of one metric are computed.

    `proportion`: a fraction of the rows, with Wilson limits.
    `bounded`: any other metric within `bounds`, with Wilson limits at its effective sample size.
    `fisher`, `log`, `log_complement`, `linear`: t limits on arctanh(x), log(x), -log(1 - x) or x.
    """

    kind: Literal["proportion", "bounded", "fisher", "log", "log_complement", "linear"] = "linear"
    # Per-row terms of a theoretical standard error, which stabilizes intervals for few rows.
    # The variance of a metric x is sum(coefficients**2), times x(1 - x) for Wilson limits.
    coefficients: NDArray[np.float64] | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    max_bias: float = 0.0  # upper bound on how far sampling noise raises the metric's mean


def build_proportion_spec(mask: NDArray[np.bool_]) -> IntervalSpec:
    """Specify the interval of a fraction of the rows in `mask`."""
    return IntervalSpec("proportion", normalize_mask(mask), (0, 1))


def build_bounded_spec(coefficients: NDArray[np.float64] | None) -> IntervalSpec:
    """Specify the interval of a metric in [0, 1] that is not a plain fraction of rows."""
    return IntervalSpec("bounded", coefficients, (0, 1))


def normalize_mask(mask: NDArray[np.bool_]) -> NDArray[np.float64]:
    return mask / max(1.0, float(mask.sum()))


def compute_auc_coefficients(
    is_case: NDArray[np.bool_], is_control: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return the `IntervalSpec.coefficients` [rows] of an AUC.

    At an AUC of 0.5, they give the Mann-Whitney variance, (1/cases + 1/controls) / 12.
    """
    return (normalize_mask(is_case) + normalize_mask(is_control)) / math.sqrt(3)
