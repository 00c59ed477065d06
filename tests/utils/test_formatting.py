import math

import pytest

from wsitool.utils.formatting import format_interval, format_limits


def format_number(value):
    return "-" if value is None else f"{value:.1f}"


@pytest.mark.parametrize(
    ("limits", "expected"),
    [((0.25, 0.5), "0.250 to 0.500"), ((None, None), ""), ((0.25, math.nan), "")],
)
def test_limits_are_empty_unless_both_are_defined(limits, expected):
    assert format_limits(*limits) == expected


@pytest.mark.parametrize(
    ("interval", "expected"),
    [((2, 1, 3), "2.0 (1.0 to 3.0)"), ((2, math.nan, None), "2.0"), ((math.nan, 1, 3), "-")],
)
def test_interval_omits_missing_parts(interval, expected):
    assert format_interval(*interval, format_number) == expected
