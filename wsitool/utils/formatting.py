"""Text formatting of intervals, shared by the terminal, the report and the heatmaps."""

import math
from collections.abc import Callable
from typing import Any

NumberFormatter = Callable[[Any], str]


def format_limits(
    low: float | None, high: float | None, format_number: NumberFormatter = "{:.3f}".format
) -> str:
    """Return `LOW to HIGH`, or an empty string if either limit is None or NaN."""
    if _is_missing(low) or _is_missing(high):
        return ""
    return f"{format_number(low)} to {format_number(high)}"


def format_interval(
    value: float | None, low: float | None, high: float | None, format_number: NumberFormatter
) -> str:
    """Return `VALUE (LOW to HIGH)`, or `VALUE` alone if any of the three is None or NaN.

    `format_number` must accept None, for which it returns the placeholder of a missing value.
    """
    if _is_missing(value):
        return format_number(None)
    limits = format_limits(low, high, format_number)
    return f"{format_number(value)} ({limits})" if limits else format_number(value)


def _is_missing(value: float | None) -> bool:
    return value is None or math.isnan(value)
