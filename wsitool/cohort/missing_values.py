"""`--missing-value`: codes, such as 999, that stand for no value."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from wsitool.artifacts.names import normalize_key
from wsitool.cohort.column_types import MAX_CATEGORY_CODES
from wsitool.cohort.table import is_same_header
from wsitool.errors import InputError, UsageError, format_truncated_list
from wsitool.options.groups import StringOrSequence, to_list
from wsitool.targets.numbers import format_missing_value_option, parse_numbers

log = logging.getLogger(__name__)

NO_CODE = "none"  # turns off the detection of codes
# SPSS, Stata and registries use 9, 99, 999, 998, 888, 777, 99.9, their negatives, and -1.
CONVENTIONAL_CODE = re.compile(r"-?(9+(\.9+)?|9+[78]|8{2,}|7{2,})|-[178]")
MIN_REPEAT_COUNT = 3  # minimum patient count of a code that CONVENTIONAL_CODE does not match
EXTREME_GAP = 5  # an extreme outlier's distance from the other values, divided by their range

NormalizedValue = float | str
ColumnCode = tuple[str | None, str]


def parse_codes(options: StringOrSequence, columns: Collection[str]) -> list[ColumnCode]:
    """Parse the `--missing-value` arguments `options` into (column, code) pairs for `columns`.

    A bare code, which has no COLUMN= prefix, gives the column None.
    """
    pairs: list[ColumnCode] = []
    for option in to_list(options):
        name, equals, code = option.partition("=")
        is_bare = not equals or name in ("<", ">")  # >=5 is a bare code
        if not (code := (option if is_bare else code).strip()):
            raise UsageError("--missing-value takes CODE or COLUMN=CODE, such as age=999")
        matches = [column for column in columns if is_same_header(column, name)]
        pairs += [(None, code)] if is_bare else [(column, code) for column in matches]
    return pairs


def check_code_columns(options: StringOrSequence, header: Collection[str]) -> None:
    """Raise UsageError if the column of a COLUMN=CODE in `options` is not in `header`."""
    for option in to_list(options):
        if not parse_codes(option, header):
            names = format_truncated_list(header, 50)
            raise UsageError(
                f"--missing-value {option}: the table has no such column, only {names}"
            )


def clear_codes(
    rows: Sequence[dict[str, str | None]], columns: Collection[str], options: StringOrSequence
) -> list[str]:
    """Replace the codes of `options` by None in `columns` of `rows`, in place.

    Return the applied codes as COLUMN=CODE strings. A code without a COLUMN= prefix is expanded to
    one string per column that `_resolve_columns` selects.
    """
    pairs = parse_codes(options, columns)
    if not pairs:
        return []
    keys = {name: Counter(_get_key(row[name]) for row in rows if row[name]) for name in columns}
    code_keys = {_get_key(code) for _, code in pairs}
    column_codes = [(column, code) for column, code in pairs if column]
    for code in (code for column, code in pairs if column is None):
        column_codes += [
            (column, code) for column in _resolve_columns(code, keys, code_keys, column_codes)
        ]
    column_codes = list(dict.fromkeys(column_codes))
    for column, code in column_codes:
        if code != NO_CODE and (row_count := keys[column][key := _get_key(code)]):
            log.info("%s: %s is a missing value (%d rows)", column, code, row_count)
            for row in rows:
                if row[column] and _get_key(row[column]) == key:
                    row[column] = None
    return [f"{column}={code}" for column, code in column_codes]


def _resolve_columns(
    code: str,
    keys: Mapping[str, Counter[NormalizedValue]],
    code_keys: set[NormalizedValue],
    explicit_codes: Collection[tuple[str, str]],
) -> list[str]:
    """Return the columns in which `code`, given without a COLUMN= prefix, means a missing value.

    `keys` has the value counts of each column. A column whose numeric range includes `code` is
    excluded, since `code` could be a measurement there, unless `code` occurs in that column only.
    """
    key, columns_in_range = _get_key(code), []
    for column, counts in keys.items():
        values = [value for value in counts.keys() - code_keys if isinstance(value, float)]
        if isinstance(key, float) and values and min(values) < key < max(values):
            columns_in_range.append(column)
    code_columns = [column for column, counts in keys.items() if counts[key]]
    if len(code_columns) == 1:
        return [
            column for column in keys if column in code_columns or column not in columns_in_range
        ]
    for column in columns_in_range:
        if column in code_columns and not {(column, code), (column, NO_CODE)} & set(explicit_codes):
            raise InputError(
                f"--missing-value {code} is ambiguous: it occurs in "
                f"{format_truncated_list(code_columns)}, and lies within the range of {column}; "
                f"add {format_missing_value_option(column, NO_CODE)} if it is a measurement there, "
                f"or {format_missing_value_option(column, code)} if it is missing there too"
            )
    return [
        name
        for name in keys
        if name not in columns_in_range and (name, NO_CODE) not in explicit_codes
    ]


def describe_undeclared_codes(
    patient_rows: Iterable[tuple[str, Mapping[str, str | None]]],
    columns: Collection[str],
    options: StringOrSequence,
) -> str | None:
    """Return a message that lists outliers in `columns` that resemble missing-value codes.

    Return None if there are no such outliers.
    """
    exempt = {column for column, code in parse_codes(options, columns) if code == NO_CODE}
    patient_rows = list(patient_rows)
    codes = []
    for column in () if None in exempt else (name for name in columns if name not in exempt):
        values = [
            value for _, value in {(name, row[column]) for name, row in patient_rows} if value
        ]
        with suppress(InputError):  # a column of text
            counts = Counter(parse_numbers(values, "").tolist())
            codes += [(column, _format_number(code), counts[code]) for code in _find_codes(counts)]
    if not codes:
        return None
    descriptions = [f"{column}={code} ({count} patients)" for column, code, count in codes]
    missing_flags = " ".join(format_missing_value_option(column, code) for column, code, _ in codes)
    exemptions = (format_missing_value_option(column, NO_CODE) for column, *_ in codes)
    measurement_flags = " ".join(dict.fromkeys(exemptions))
    return (
        f"{', '.join(descriptions)} lies far from the column's other values, like a code for a "
        f"missing value; give {missing_flags} if it is one, or {measurement_flags} if it is a "
        "measurement"
    )


def _find_codes(counts: Counter[float]) -> list[float]:
    """Return the values that look like codes, given the number of patients with each value."""
    candidates = {value for value in counts if CONVENTIONAL_CODE.fullmatch(_format_number(value))}
    non_codes = sorted(counts.keys() - candidates)
    if len(non_codes) < 2:
        return []
    codes = [value for value in candidates if _is_outlying(value, counts[value], non_codes)]
    if len(non_codes) > MAX_CATEGORY_CODES:  # also test the minimum and maximum of `non_codes`
        for value, others in ((non_codes[0], non_codes[1:]), (non_codes[-1], non_codes[:-1])):
            is_repeated = value != 0 and counts[value] >= MIN_REPEAT_COUNT
            if is_repeated and _compute_gap(value, others) > EXTREME_GAP:
                codes.append(value)
    return sorted(codes)


def _is_outlying(code: float, count: int, others: Sequence[float]) -> bool:
    """Return whether `code`, which `count` patients have, is far from the sorted `others`."""
    gap, is_measurement = _compute_gap(code, others), len(others) > MAX_CATEGORY_CODES
    if count == 1:
        is_impossible = code < -1 and others[0] > 0
        return is_measurement and (is_impossible or (abs(code) >= 99 and gap > EXTREME_GAP))
    if code < 0 <= others[0]:  # -1 may also be a grade, as in -1, 0, 1, 2
        return is_measurement or code < -1 or gap > 1
    return gap > 1 and abs(code) > 2 * max(abs(others[0]), abs(others[-1]))


def _compute_gap(value: float, others: Sequence[float]) -> float:
    """Return the distance of `value` from the sorted `others`, divided by their range."""
    return max(others[0] - value, value - others[-1], 0) / (others[-1] - others[0])


@lru_cache(maxsize=4096)
def _get_key(text: str) -> NormalizedValue:
    key = normalize_key(text)
    with suppress(ValueError):
        if math.isfinite(number := float(key.replace(",", ".").replace("−", "-"))):
            return number
    return key


def _format_number(value: float) -> str:
    return repr(value).removesuffix(".0")
