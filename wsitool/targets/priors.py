"""A heavy-tailed prior, for calibration parameters that are fitted on few patients."""

import math

DEGREES_OF_FREEDOM = 3


def compute_t_penalty(value: float, center: float, scale: float) -> float:
    """Return the negative log density of Student's t distribution, up to a constant.

    The penalty shrinks a noisy `value` toward `center`; heavy tails let strong evidence dominate.
    """
    deviation = (value - center) / scale
    return (DEGREES_OF_FREEDOM + 1) / 2 * math.log1p(deviation**2 / DEGREES_OF_FREEDOM)
