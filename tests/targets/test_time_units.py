"""Parsing of survival times, and conversion of their units."""

import numpy as np
import pytest

from tests.bags import write_labels
from tests.tables import read_slide_records
from wsitool.errors import InputError
from wsitool.options.groups import LabelTable
from wsitool.targets.time_units import TimeColumn, convert_times, find_header_unit


@pytest.mark.parametrize("times", [["850", "1,200"], ["850", "1.200"]])
def test_thousands_separator_is_read_only_in_days(times):
    path = write_labels(count=2, time=times, event=[1, 0])
    options = {"time_column": "time", "event_column": "event"}
    with pytest.raises(InputError, match="thousands or decimals"):
        read_slide_records(LabelTable(path, **options))
    rows = read_slide_records(LabelTable(path, time_unit="days", **options))
    assert [row.y_true[0] for row in rows] == [850, 1200]


def test_lower_bound_of_a_time_is_rejected():
    path = write_labels(time=[5, ">89"], event=[1, 0])
    with pytest.raises(InputError, match="not a number"):
        read_slide_records(LabelTable(path, time_column="time", event_column="event"))


@pytest.mark.parametrize(
    ("header", "unit"),
    [
        ("OS_MONTHS", "months"),
        ("diagnoses.days_to_last_follow_up", "days"),
        ("Follow-up (yrs)", "years"),
        ("os_weeks", "weeks"),
        ("survivalDays", "days"),
        ("5_year_os_months", "months"),
        ("5year_os", None),
        ("time_to_today", None),
        ("OS.time", None),
    ],
)
def test_time_unit_is_inferred_from_header(header, unit):
    assert find_header_unit(header) == unit


@pytest.mark.parametrize(("model_unit", "option"), [("months", "days"), (None, "months=days")])
def test_different_time_scale_needs_a_unit(model_unit, option):
    months, model = np.linspace(1, 100, 20), TimeColumn("time", model_unit, 90)
    with pytest.raises(InputError, match=f"--time-unit {option}$"):
        convert_times(months * 30.4375, "time", None, model)
    np.testing.assert_allclose(convert_times(months * 30.4375, "time", option, model), months)
    np.testing.assert_array_equal(convert_times(months / 3, "time", None, model), months / 3)
