"""Parsing of event columns."""

import polars as pl
import pytest

from tests.bags import write_labels
from tests.tables import read_slide_records
from wsitool.errors import WsitoolError
from wsitool.options.groups import LabelTable


def read_events(values, **options):
    path = write_labels(count=len(values), time=[5], status=values)
    columns = {} if "censored_column" in options else {"event_column": "status"}
    table = LabelTable(path, time_column="time", **columns, **options)
    return [row.y_true[1] for row in read_slide_records(table)]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (["Recurrence", "Recurrence-free"], {}),
        (["relapsed", "relapse_free"], {}),
        (["Recurrence", "No recurrence"], {}),
        (["Recurred/Progressed", "DiseaseFree"], {}),
        (["1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"], {}),
        (["2", "1"], {"event_value": "2"}),
        (["dead, of disease", "dead"], {"event_value": "Dead, of disease"}),
        (["0", "1"], {"event_value": "status=0"}),
        (["0", "1"], {"censored_column": "status"}),
        (["no", "yes"], {"censored_column": "status"}),
        (["uncensored", "censored"], {"censored_column": "status"}),
    ],
)
def test_first_value_is_read_as_event(values, options):
    assert read_events(values, **options) == [1, 0]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["dead of disease", "dead of other cause", "alive"], {}, "uncertain"),
        (["1", "2"], {}, "--event-value status=2 or --event-value status=1"),
        (["dead", "alive with disease"], {}, "uncertain"),
        (["recurrence", "recurrence unknown"], {}, "uncertain"),
        (["dead", "recurrence"], {}, "would all mean an event"),
        (["alive", "censored"], {}, "would all mean censored"),
        (["dead", "recurrence", "alive"], {}, "both deaths and recurrences"),
        (["dead", "alive"], {"event_value": "daed"}, "no row has daed"),
        (["dead", "alive"], {"event_value": "other=dead"}, "applies to no --event-column"),
    ],
)
def test_uncertain_event_column_is_rejected(values, options, message):
    with pytest.raises(WsitoolError, match=message):
        read_events(values, **options)


def test_mcat_table_is_read_with_censored_column(real_data):
    path = real_data / "tables/mcat-tcga-ucec.csv"
    rows = read_slide_records(
        LabelTable(path, time_column="survival_months", censored_column="censorship")
    )
    expected = pl.read_csv(path, columns=["slide_id", "censorship"]).sort("slide_id")
    assert [row.y_true[1] for row in rows] == (1 - expected["censorship"]).to_list()


@pytest.mark.parametrize("header", ["no_recurrence", "NED", "Non-progressor", "lost_to_followup"])
def test_negated_event_header_is_rejected(header):
    path = write_labels(time=[10, 20], **{header: [0, 1]})
    with pytest.raises(WsitoolError, match="--censored-column"):
        read_slide_records(LabelTable(path, time_column="time", event_column=header))
