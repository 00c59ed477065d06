"""Type inference for columns that are only displayed. A target's kind is never inferred."""

from contextlib import suppress
from typing import Any

import polars as pl

from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError
from wsitool.targets.base import ColumnValues
from wsitool.targets.numbers import parse_numbers

MAX_CATEGORY_CODES = 12  # a numeric column with at most this many distinct values is categorical


def infer_column_values(values: ColumnValues) -> list[Any]:
    """Parse `values` as floats if they are continuous numbers, or else as category names.

    Each category uses its first spelling in `values`. Missing values are None.
    """
    if len(set(values) - {None}) > MAX_CATEGORY_CODES:
        with suppress(InputError):
            return pl.Series(parse_numbers(values, ""), nan_to_null=True).to_list()
    spellings: dict[str, str] = {}
    return [value and spellings.setdefault(normalize_key(value), value) for value in values]
