"""Parsing of the time and event columns of a survival target."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from wsitool.errors import InputError, check_option
from wsitool.options.groups import LabelTable, to_list
from wsitool.targets import time_units
from wsitool.targets.base import ColumnValues, Floats, Target
from wsitool.targets.events import EventCoding, find_event_coding, parse_events
from wsitool.targets.numbers import format_missing_value_option, parse_numbers

THOUSANDS_OF_DAYS = re.compile(r"[1-9]\d?[.,]\d{3}")  # days never have three decimals
ROUND_TIMES = {"months": (6, 12, 36, 60), "days": (180, 365, 1095, 1825), "years": (0.5, 1, 3, 5)}


@dataclass(frozen=True)
class SurvivalColumns(Target):
    """The part of a survival target that the label table defines."""

    event: str = ""  # the header of the event column
    times: list[float] = field(default_factory=list)  # the times at which survival is predicted
    # The table options of `train`.
    is_censoring: bool = field(default=False, kw_only=True)  # `event` is a --censored-column
    event_values: list[str] = field(default_factory=list, kw_only=True)
    censored_values: list[str] = field(default_factory=list, kw_only=True)  # non-event values
    declared_unit: str | None = field(default=None, kw_only=True)
    follow_up: float | None = field(default=None, kw_only=True)  # see `compute_follow_up`

    flags = ("--time-column", "--event-column")

    @classmethod
    def from_columns(cls, *headers: str) -> Self:
        return cls(headers[0], headers[1])

    @property
    def columns(self) -> tuple[str, ...]:
        return self.name, self.event

    @property
    def time_unit(self) -> str | None:
        """The unit of `times` and the labels, from `--time-unit` or the header; None if unknown."""
        return self.declared_unit or time_units.find_header_unit(self.name)

    @property
    def defining_settings(self) -> dict[str, object]:
        return {"times": self.times, "time unit": self.time_unit}

    def configure_from_table(self, columns: Sequence[ColumnValues], table: LabelTable) -> Self:
        check_option(
            all(0 < time < math.inf for time in table.survival_at),
            f"--survival-at takes times above 0, got {list(table.survival_at)}",
        )
        model_unit, unit = time_units.parse_time_unit(table.time_unit)
        hint = f"train takes --time-unit days, weeks, months or years, got {table.time_unit!r}"
        check_option(model_unit is None, hint)
        target = replace(self, declared_unit=unit)
        times = target._parse_times(columns[0])
        if not (times > 0).any():
            raise InputError(f"{self.name} has no time above 0")
        is_censoring = self.event in to_list(table.censored_column)
        coding = find_event_coding(columns[1], self.event, table, EventCoding(is_censoring))
        requested_times = sorted(set(map(float, table.survival_at)))
        return replace(
            target,
            times=requested_times or _choose_default_times(target.time_unit, times[times > 0]),
            follow_up=time_units.compute_follow_up(times),
            is_censoring=is_censoring,
            event_values=list(coding.event_values),
            censored_values=list(coding.censored_values),
        )

    def parse_labels(self, columns: Sequence[ColumnValues], table: LabelTable) -> Floats:
        times = self._parse_times(columns[0])
        stored = EventCoding(self.is_censoring, self.event_values, self.censored_values)
        coding = find_event_coding(columns[1], self.event, table, stored)
        events = parse_events(columns[1], self.event, coding)
        self._check_censored_times(np.isnan(times), events)
        return np.column_stack([times, events])

    def parse_external_labels(
        self,
        headers: Sequence[str],
        columns: Sequence[ColumnValues],
        table: LabelTable,
        is_censoring: bool,
    ) -> Floats:
        """Parse the time and event columns `headers` of any table, in the model's time unit."""
        (name, event), unit = headers, time_units.parse_time_unit(table.time_unit)[1]
        target = replace(self, name=name, event=event, is_censoring=is_censoring)
        if (event, is_censoring) != (self.event, self.is_censoring):
            target = replace(target, event_values=[], censored_values=[])
        labels = replace(target, declared_unit=unit).parse_labels(columns, table)
        # Model format 2 does not store `follow_up`; the largest of `times` approximates it.
        follow_up = self.follow_up or max(self.times, default=None)
        model_column = time_units.TimeColumn(self.name, self.time_unit, follow_up)
        labels[:, 0] = time_units.convert_times(labels[:, 0], name, table.time_unit, model_column)
        return labels

    def _parse_times(self, values: ColumnValues) -> Floats:
        values_with_separator = [value for value in values if value and re.search("[.,]", value)]
        if self.time_unit == "days" and all(
            map(THOUSANDS_OF_DAYS.fullmatch, values_with_separator)
        ):
            values = [value and re.sub("[.,]", "", value) for value in values]
        times = parse_numbers(values, self.name, allow_top_coded=False)
        if (times < 0).any():
            codes = [f"{time:.15g}" for time in np.unique(times[times < 0])]
            options = " ".join(format_missing_value_option(self.name, code) for code in codes[:10])
            raise InputError(
                f"{self.name} has the time {codes[0]}; correct it, or give {options} to leave "
                "those rows out"
            )
        return times

    def _check_censored_times(self, lacks_time: NDArray[np.bool_], events: Floats) -> None:
        """Raise InputError if times are missing for most censored rows but not for most events.

        A time column such as days_to_death would otherwise exclude the censored patients.
        """
        censored, uncensored = lacks_time[events == 0], lacks_time[events == 1]
        if 2 * censored.sum() > len(censored) and 2 * uncensored.sum() < len(uncensored):
            raise InputError(
                f"{self.name} is empty for {censored.sum()} of the {len(censored)} rows without an "
                "event; fill in the time of their last follow-up"
            )


def _choose_default_times(unit: str | None, times: Floats) -> list[float]:
    """Choose up to three round times, none beyond the 90th percentile of `times`."""
    max_time = float(np.quantile(times, 0.9))
    round_times = [float(time) for time in ROUND_TIMES.get(unit or "", ()) if time <= max_time]
    if len(round_times) >= 2:
        return round_times[-3:]
    return sorted({float(f"{max_time * fraction:.1g}") for fraction in (0.25, 0.5, 0.75)})
