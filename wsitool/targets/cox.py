"""Cox's partial likelihood and Breslow's baseline hazard, for weighted rows."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wsitool.targets.base import Floats, WeightedOutputs

MAX_LOG_HAZARD = 50


def compute_cox_loss(data: WeightedOutputs) -> tuple[float, Floats]:
    """Return the negative log partial likelihood of the log hazards [n, 1], and its gradient."""
    log_hazards, events = _clip_log_hazards(data.values), data.weights * data.y_true[:, 1]
    _, time_index, event_counts, risk_sums = _sum_risk_sets(data)
    expected_events = (
        data.weights * np.exp(log_hazards) * (event_counts / risk_sums).cumsum()[time_index]
    )
    loss = event_counts @ np.log(risk_sums) - events @ log_hazards
    return float(loss), (expected_events - events)[:, None]


def estimate_baseline_hazard(data: WeightedOutputs, times: Sequence[float]) -> Floats:
    """Return the cumulative hazard at each of `times`, for a log hazard of 0."""
    distinct_times, _, event_counts, risk_sums = _sum_risk_sets(data)
    hazard = np.append(0, (event_counts / risk_sums).cumsum())
    return hazard[np.searchsorted(distinct_times, times, "right")]


def _sum_risk_sets(data: WeightedOutputs) -> tuple[Floats, NDArray[np.intp], Floats, Floats]:
    """Return the distinct times, each row's index into them, and two sums per distinct time.

    The sums are the weighted event count, and the weighted exp(log hazard) of the rows at risk.
    """
    times, time_index = np.unique(data.y_true[:, 0], return_inverse=True)
    event_counts = np.bincount(time_index, data.weights * data.y_true[:, 1])
    risks = np.bincount(time_index, data.weights * np.exp(_clip_log_hazards(data.values)))
    return times, time_index, np.asarray(event_counts, float), risks[::-1].cumsum()[::-1]


def _clip_log_hazards(log_hazards: Floats) -> Floats:
    return log_hazards[:, 0].clip(-MAX_LOG_HAZARD, MAX_LOG_HAZARD)
