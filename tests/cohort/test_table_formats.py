"""Size limits of parquet files and workbooks."""

import openpyxl
import polars as pl
import pytest

from tests.tables import read_slide_records
from wsitool.errors import InputError
from wsitool.options.groups import LabelTable


@pytest.mark.parametrize(
    "expression",
    [
        pl.repeat("x" * 10_000, 30_000),
        pl.repeat("x" * 10_000, 30_000).cast(pl.Categorical),
        pl.repeat(b"x" * 10_000, 30_000),
        pl.repeat(1, 2_000_000, dtype=pl.Int8),
    ],
)
def test_parquet_limit_applies_after_decompression(expression):
    pl.select(slide_id=expression).write_parquet("labels.parquet", statistics=False)
    with pytest.raises(InputError, match="the limit for a table"):
        read_slide_records(LabelTable("labels.parquet"))


def test_workbook_limit_counts_empty_cells(monkeypatch):
    monkeypatch.setattr("wsitool.cohort.table_formats.MAX_TABLE_BYTES", 100_000)
    workbook = openpyxl.Workbook()
    workbook.active["XFD1"] = "label"
    workbook.save("labels.xlsx")
    with pytest.raises(InputError, match="the limit for a table"):
        read_slide_records(LabelTable("labels.xlsx"))
