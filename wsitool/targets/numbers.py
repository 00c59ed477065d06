"""Parsing of numeric table columns."""

import logging
import re
import shlex

import numpy as np
import polars as pl

from wsitool.errors import InputError
from wsitool.targets.base import ColumnValues, Floats

log = logging.getLogger(__name__)

# HIPAA requires ages of 90 and above to be reported as one category (top coding).
TOP_CODED = re.compile(
    r"(?:>|over|above) ?(?P<above>\d\d)|(?:>=|≥|=>) ?(?P<minimum>\d\d)"
    r"|(?P<from>\d\d)(?: ?\+| (?:years )?(?:or|and) (?:older|over|above))"
)
MIN_TOP_CODED_AGE, HIPAA_AGE = 65, 90
AGE_HEADER = re.compile(r"(?<![a-z])[aA]ge(?![a-z])|(?<![A-Z])AGE(?![A-Z])|(?<=[a-z])Age")
COMMA_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
ASCII_DIGITS = str.maketrans("０１２３４５６７８９．−", "0123456789.-")


def format_missing_value_option(column: str, code: str) -> str:
    """Return the shell-quoted option that declares `code` as a missing value in `column`."""
    return f"--missing-value {shlex.quote(f'{column}={code}')}"


def parse_top_coded_age(text: str, column: str) -> int | None:
    """Return the lowest age of a category such as `>89` or `90+`; None for any other `text`."""
    if not (match := TOP_CODED.fullmatch(text.lower().removesuffix(" years"))):
        return None
    age = int(match["above"]) + 1 if match["above"] else int(match["minimum"] or match["from"])
    is_age = age == HIPAA_AGE or (age >= MIN_TOP_CODED_AGE and AGE_HEADER.search(column))
    return age if is_age else None


def _check_ambiguous_periods(texts: list[str], column: str) -> None:
    """Raise InputError if periods may be thousands separators, as in 850, 1.200, 3.148."""
    decimals = [text for text in texts if "." in text]
    if decimals and all(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) for text in decimals):
        integers = [int(text) for text in texts if re.fullmatch(r"\d{1,3}", text)]
        if max(integers, default=0) > 2 * max(abs(float(text)) for text in decimals):
            raise InputError(
                f"{column} has {decimals[0]}, where the point may mark thousands or decimals; "
                "write the numbers without thousands separators"
            )


def _normalize_separators(texts: list[str], column: str) -> list[str]:
    """Remove thousands separators and replace decimal commas. Raise InputError if ambiguous."""
    if any(re.fullmatch(r"-?\d{1,3}(\.\d{3})+,\d+", text) for text in texts):  # as in 1.200,25
        return [re.sub(r"\.(?=\d{3}\b)", "", text).replace(",", ".") for text in texts]
    if not (comma_count := sum("," in text for text in texts)):
        _check_ambiguous_periods(texts, column)
    grouped_texts = list(filter(COMMA_THOUSANDS.fullmatch, texts))
    if any("." in text or text.count(",") > 1 for text in grouped_texts):
        return [text.replace(",", "") if text in grouped_texts else text for text in texts]
    if grouped_texts and len(grouped_texts) == comma_count:
        raise InputError(
            f"{column} has {grouped_texts[0]}, where the comma may mark thousands or decimals; "
            "write the numbers without it, or with a decimal point"
        )
    return [text.replace(",", ".") for text in texts]


def parse_numbers(values: ColumnValues, column: str, allow_top_coded: bool = True) -> Floats:
    """Parse numbers with a decimal point or comma, and top-coded ages. Missing values are NaN."""
    raw_texts = [value for value in values if value]
    ages = {}
    for text in sorted(set(raw_texts)) if allow_top_coded else ():
        if age := parse_top_coded_age(text, column):
            ages[text] = str(age)
            if column:
                log.info("%s: %s is read as %d", column, text, age)
    texts = [re.sub(r"\s", "", ages.get(text, text)).translate(ASCII_DIGITS) for text in raw_texts]
    series = pl.Series(_normalize_separators(texts, column), dtype=pl.String)
    numbers = series.cast(pl.Float64, strict=False).to_numpy()
    if not np.isfinite(numbers).all():
        invalid_text = raw_texts[int(np.isfinite(numbers).argmin())]
        raise InputError(
            f"{column} has {invalid_text!r}, which is not a number; correct it, or give "
            f"{format_missing_value_option(column, invalid_text)} if it means no value"
        )
    result = np.full(len(values), np.nan)
    result[list(map(bool, values))] = numbers
    return result
