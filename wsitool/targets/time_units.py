"""`--time-unit`: the unit of survival times, and their conversion to a model's unit."""

import logging
import math
import re
from itertools import permutations
from typing import NamedTuple

import numpy as np

from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError, check_option
from wsitool.targets.base import Floats

log = logging.getLogger(__name__)

DAYS_PER_UNIT = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
UNIT_WORDS = {
    "days": re.compile(r"days?|(os|pfs|dfs|dss|rfs|fu|surv|survival|time|followup)days"),
    "weeks": re.compile(r"[a-z]*weeks?|wks?"),
    "months": re.compile(r"[a-z]*months?|mos?|mths?"),
    "years": re.compile(r"[a-z]*years?|yrs?"),
}
COMMON_UNITS = "days", "months", "years"  # the units that an error message may suggest
# Limits on the follow-up ratio of two tables: above cohort variation, below 12 (months per year).
MAX_FOLLOW_UP_RATIO, MAX_RATIO_WITH_KNOWN_UNITS = 5, 10
MIN_TIME_COUNT = 5  # the unit check is skipped for a table with fewer positive times


class TimeColumn(NamedTuple):
    """The time column of a model's training table."""

    header: str
    unit: str | None
    follow_up: float | None


def parse_time_unit(option: str | None) -> tuple[str | None, str | None]:
    """Return the model's and the table's unit from `--time-unit [MODEL=]TABLE`."""
    if option is None:
        return None, None
    model_unit, equals, table_unit = option.rpartition("=")
    check_option(
        table_unit in DAYS_PER_UNIT and (not equals or model_unit in DAYS_PER_UNIT),
        f"--time-unit takes days, weeks, months or years, not {option!r}",
    )
    return model_unit or None, table_unit


def find_header_unit(header: str) -> str | None:
    """Return the unit that `header` names. In `5_year_os`, the year is not the unit."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).lower()
    words = re.findall(r"[a-z]+", re.sub(r"\d[\W_]?(day|week|month|year|yr)(?![a-z])", " ", text))
    units = [unit for unit, pattern in UNIT_WORDS.items() if any(map(pattern.fullmatch, words))]
    return units[0] if len(units) == 1 else None


def format_time(time: float, unit: str | None, header: str) -> str:
    """Format as `12 months`, or as `HEADER = 12` if the time column's `unit` is unknown."""
    if unit is None:
        return f"{header} = {time:,g}"
    return f"{time:,g} {unit.removesuffix('s') if time == 1 else unit}"


def compute_follow_up(times: Floats) -> float:
    """Return the 90th percentile of the positive `times`, rounded to two significant digits."""
    return float(f"{np.quantile(times[times > 0], 0.9):.2g}")


def convert_times(times: Floats, header: str, option: str | None, model: TimeColumn) -> Floats:
    """Convert the column `header` to the unit of `model`. `option` is the value of `--time-unit`.

    Raise InputError if the follow-up times suggest different units, unless the model's unit is
    known and `option` specifies the table's unit.
    """
    declared_model_unit, declared_unit = parse_time_unit(option)
    check_option(
        not (model.unit and declared_model_unit) or model.unit == declared_model_unit,
        f"--time-unit {option}: the model's times are in {model.unit}; "
        f"give --time-unit {declared_unit}",
    )
    model_unit = model.unit or declared_model_unit
    is_same_header = normalize_key(header) == normalize_key(model.header)
    unit = declared_unit or (model.unit if is_same_header else None) or find_header_unit(header)
    converted_times = times
    if model_unit and unit and unit != model_unit:
        log.info("%s is converted from %s to the model's unit, %s", header, unit, model_unit)
        converted_times = times * DAYS_PER_UNIT[unit] / DAYS_PER_UNIT[model_unit]
    if (model_unit and declared_unit) or not model.follow_up or (times > 0).sum() < MIN_TIME_COUNT:
        return converted_times
    ratio = compute_follow_up(converted_times) / model.follow_up
    limit = MAX_RATIO_WITH_KNOWN_UNITS if model_unit and unit else MAX_FOLLOW_UP_RATIO
    if not 1 / limit <= ratio <= limit:
        follow_up = compute_follow_up(times)
        likely_model_unit, likely_unit = _guess_units(follow_up / model.follow_up, model_unit, unit)
        value = likely_unit if model.unit else f"{likely_model_unit}={likely_unit}"
        raise InputError(
            f"the time units seem to differ: {header} reaches about {follow_up:g}, and the model's "
            f"{model.header} about {model.follow_up:g} {model_unit or '(unit not recorded)'}; "
            f"state the table's unit{'' if model.unit else ' after that of the model'} (days, "
            f"weeks, months or years), such as --time-unit {value}"
        )
    return converted_times


def _guess_units(ratio: float, model_unit: str | None, unit: str | None) -> tuple[str, str]:
    """Return the (model unit, table unit) whose conversion factor is closest to `ratio`.

    `ratio` is the table's follow-up time divided by the model's, each in its own unit.
    """
    units = dict.fromkeys(filter(None, (*COMMON_UNITS, model_unit, unit)))
    pairs = [*permutations(units, 2), *((name, name) for name in units)]
    errors = {
        (model, table): abs(math.log(ratio * DAYS_PER_UNIT[table] / DAYS_PER_UNIT[model]))
        for model, table in pairs
        if (model == model_unit if model_unit else unit in (None, table))
    }
    return min(errors, key=errors.__getitem__)
