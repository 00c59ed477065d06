"""Detection and declaration of missing-value codes."""

import pytest

from tests.bags import write_labels
from tests.tables import read_slide_records
from wsitool.errors import InputError
from wsitool.options.groups import LabelTable

AGES = list(range(40, 88, 2))


def read_values(values, **options):
    path = write_labels(count=len(values), age=values)
    return sorted(
        row.y_true[0] for row in read_slide_records(LabelTable(path, value_column="age", **options))
    )


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        *((AGES, [code] * 3) for code in (999, 999.9, 888, 9999, -1, -9, -99, 1000)),
        (AGES, [999]),
        (AGES, [-9]),
        ([1, 2, 3, 4] * 5, [9] * 2),
        (AGES, [998, 998, 999, 999]),
        ([1, 2, 3, 4] * 5, [9] * 3),
        ([0, 1] * 10, [99] * 2),
    ],
)
def test_outlying_code_must_be_declared(values, codes):
    with pytest.raises(InputError, match=f"--missing-value age={codes[0]}"):
        read_values(values + codes)
    assert read_values(values + codes, missing_value=list(map(str, codes))) == sorted(values)
    assert read_values(values + codes, missing_value="age=none") == sorted(values + codes)


@pytest.mark.parametrize(
    "values",
    [
        [*AGES, 99, 99, 99],
        [*AGES, 0, 0, 0],
        [-1, 0, 1, 2] * 5,
        [*range(30, 3000, 100), 999, 999, 999],
    ],
)
def test_plausible_measurement_is_not_a_code(values):
    assert read_values(values) == sorted(values)


def test_bare_code_does_not_apply_to_ids():
    path = write_labels(
        count=3, slide_id=[997, 998, 999], patient_id=[999, 1, 2], age=[50, 999, 60]
    )
    rows = read_slide_records(LabelTable(path, value_column="age", missing_value="999"))
    assert [(row.slide, row.patient) for row in rows] == [("997", "999"), ("999", "2")]
