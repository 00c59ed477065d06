"""Reading of parquet files and xlsx workbooks as rows of text, within the size limits."""

import datetime
import logging
import shlex
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl
import polars.selectors as cs

from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError, format_truncated_list

log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 200_000_000
MAX_TABLE_ROWS = 2**20  # the limit of an Excel worksheet
CELL_OVERHEAD_BYTES = 8  # added to each cell's text size when estimating the decompressed size
HEADER_SEARCH_ROWS = 50

TextRows = list[list[str]]


def check_table_size(path: Path, byte_count: int, row_count: int = 0) -> None:
    """Raise InputError if `byte_count` or `row_count` exceeds its limit."""
    if byte_count > MAX_TABLE_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_TABLE_BYTES // 10**6} MB, the limit for a table "
            "(uncompressed); keep only the rows and columns that are needed"
        )
    if row_count > MAX_TABLE_ROWS:
        raise InputError(f"{path} has more than {MAX_TABLE_ROWS:,} rows, the limit for a table")


def format_cell(value: Any, number_format: str | None = None) -> str:
    """Format `value` like a spreadsheet: 7.0 gives "7", or "007" if `number_format` is "000"."""
    if value is None:
        return ""
    if type(value) in (int, float) and value % 1 == 0:
        padded_width = len(number_format) if number_format and not number_format.strip("0") else 0
        return f"{int(value):0{padded_width}}"
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.date) else str(value)


def read_parquet_rows(path: Path) -> TextRows:
    """Read a parquet file, after checking its decompressed size."""
    scan = pl.scan_parquet(path.read_bytes())
    schema, row_count = scan.collect_schema(), scan.select(pl.len()).collect().item()
    overhead = CELL_OVERHEAD_BYTES * row_count * len(schema)
    check_table_size(path, overhead, row_count)
    # Replace nested columns: no option accepts them, and their size is unknown until decoded.
    scan = scan.with_columns(
        pl.lit(f"a nested value of type {dtype}").alias(name)
        for name, dtype in schema.items()
        if dtype.is_nested()
    )
    text_sizes = (cs.string(include_categorical=True) | cs.enum()).cast(pl.String).str.len_bytes()
    sizes = text_sizes.cast(pl.Int64).sum(), cs.binary().bin.size().cast(pl.Int64).sum()
    sample_size = 1
    while sample_size < row_count:  # check growing prefixes, to fail before decoding every row
        sample_size *= 16
        totals = scan.head(sample_size).select(sizes).collect()
        check_table_size(path, overhead + sum(column.sum() for column in totals))
    frame = scan.collect()
    return [frame.columns, *([format_cell(value) for value in row] for row in frame.iter_rows())]


def read_workbook_rows(
    path: Path, sheet_name: str | None, score_sheet: Callable[[TextRows], int], hint: str
) -> TextRows:
    """Read the worksheet `sheet_name`, or else the one whose first rows have the highest score.

    If several worksheets tie, `hint` ends the error message, with `{}` replaced by a sheet name.
    """
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_table_size(path, sum(entry.file_size for entry in archive.infolist()))
        with path.open("rb") as file:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: sheet for sheet in workbook.worksheets}
            if sheet_name is None:
                scores = {
                    title: score_sheet(list(islice(_iter_rows(path, sheet), HEADER_SEARCH_ROWS)))
                    for title, sheet in sheets.items()
                }
                sheet_name = _select_sheet(path, scores, hint)
            for title in (sheet_name, *sheets):
                if title in sheets and normalize_key(title) == normalize_key(sheet_name):
                    return list(_iter_rows(path, sheets[title]))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot read {path} as a workbook ({error}); save it again") from error
    names = format_truncated_list(sheets, 30)
    raise InputError(f"--sheet: {path} has no sheet {sheet_name!r}, only {names}")


def _select_sheet(path: Path, scores: dict[str, int], hint: str) -> str:
    titles = [title for title, score in scores.items() if score == max(scores.values())]
    if len(titles) > 1 and scores[titles[0]] > 0:
        raise InputError(
            f"{path} has a matching table on several sheets ({', '.join(titles)}); "
            + hint.format(shlex.quote(titles[0]))
        )
    if len(scores) > 1:
        log.info("%s: reading the sheet %s", path, titles[0])
    return titles[0]


def _iter_rows(path: Path, sheet: Any) -> Iterator[list[str]]:
    """Yield the rows of `sheet`. Shared strings and empty cells count toward the size limit."""
    sheet.reset_dimensions()  # some programs store dimensions that are too small
    byte_count = 0
    for row_count, row_cells in enumerate(sheet.iter_rows(), 1):
        row = [format_cell(cell.value, cell.number_format) for cell in row_cells]
        byte_count += CELL_OVERHEAD_BYTES * len(row) + sum(map(len, row))
        check_table_size(path, byte_count, row_count)
        yield row
