"""Parsing of `--by`, and the subgroups that it defines."""

import pytest

from wsitool.cohort.labels import SlideRecord
from wsitool.errors import WsitoolError
from wsitool.evaluation.subgroups import Grouping


@pytest.mark.parametrize(
    ("option", "values", "expected"),
    [
        ("age", range(40, 70), [("<50", 10), ("50 to <60", 10), (">=60", 10)]),
        ("age=65,45.5", range(40, 70), [("<45.5", 6), ("45.5 to <65", 19), (">=65", 5)]),
        ("age", [0] * 40 + [*range(1, 12)], [("<1", 40), (">=1", 11)]),
        ("age", [1, 2, 2], [("1", 1), ("2", 2)]),
        ("age", ["old", "Old", "young"], [("old", 2), ("young", 1)]),
    ],
)
def test_column_is_split_into_subgroups(option, values, expected):
    records = [
        SlideRecord(f"s{index}", f"p{index}", None, {"age": text})
        for index, text in enumerate([*map(str, values), None])
    ]
    grouping = Grouping.from_option(option, ["age"]).fit_bins(records)
    sizes = {name: mask.sum() for name, mask in grouping.split_records(records)}
    assert sizes.pop("missing") == 1
    assert list(sizes.items()) == expected


@pytest.mark.parametrize("option", ["age=", "age=old", "age=nan", "=5"])
def test_invalid_cut_points_are_rejected(option):
    with pytest.raises(WsitoolError, match="cut points such as"):
        Grouping.from_option(option, ["age"])
