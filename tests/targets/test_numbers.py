"""Parsing of numeric columns."""

import pytest

from wsitool.targets.numbers import parse_numbers


@pytest.mark.parametrize("text", [">89", "> 89", ">=90", "≥90", "90+", "90 or older"])
def test_top_coded_age_is_read_as_90(text):
    assert parse_numbers(["50", text], "age").tolist() == [50, 90]


@pytest.mark.parametrize(
    "values",
    [("1200.25", "-3.5"), ("1,200.25", "-3.5"), ("1.200,25", "-3,5"), ("1 200,25", "\u22123,5")],
)
def test_number_notations_parse_to_same_values(values):
    assert parse_numbers(values, "score").tolist() == [1200.25, -3.5]
