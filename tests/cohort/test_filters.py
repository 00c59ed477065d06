"""Row filters of `--where`."""

import pytest

from tests.bags import write_labels
from tests.tables import read_slide_records
from wsitool.options.groups import LabelTable


@pytest.mark.parametrize(
    ("condition", "count"), [("site!=a", 18), ("site != a,b", 12), ("site!=NA", 18), ("site=NA", 6)]
)
def test_where_selects_rows(condition, count):
    path = write_labels(site=["a", "b", "c", ""], label=["x", "y", "z"])
    assert len(read_slide_records(LabelTable(path, where=condition))) == count
