"""Reading of delimited text, xlsx, parquet and in-memory tables as rows of strings."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from wsitool.artifacts.names import decode_text, normalize_key
from wsitool.cohort import table_formats
from wsitool.cohort.table_formats import HEADER_SEARCH_ROWS, TextRows, check_table_size, format_cell
from wsitool.errors import InputError, UsageError, check_option, format_truncated_list
from wsitool.options.spec import InMemoryTable
from wsitool.utils.formulas import unescape_formula

SEPARATORS = ",;\t|"
SLIDE_COLUMNS = ("slide_id", "slide", "filename", "image_id")
# Placeholders for a missing value in spreadsheets, pandas, R, SAS, the GDC and cBioPortal.
MISSING_VALUE = re.compile(
    r"""['"\[<(]? (
        | [-–—_?]* | n[./]?a | nan | nat | null | \\n | missing | unknown | unk | discrepancy
        | not[ _](available|applicable|reported|evaluated|allowed[ ]to[ ]collect) | no[ ]data
        | \#(n/a|nv|value!|div/0!|ref!|name\?|num!|null!|spill!|calc!)
    ) [\]>)]?""",
    re.VERBOSE,
)
TOTAL_LABEL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)  # marks a final totals row
# In a column with scores such as + or ++ (immunostains), a dash means negative and not missing.
PLUS_SCORE_PATTERN, DASHES = re.compile(r"[1-3]?\++"), frozenset("-–—−")


class TextTable:
    """A header and rows of strings. The header is the first row that has one of `id_headers`."""

    def __init__(
        self, path: Path | InMemoryTable, rows: TextRows, id_headers: Sequence[str]
    ) -> None:
        if not rows:
            raise InputError(f"{path} is empty")
        header_index = _find_header_row(rows, id_headers)[0]
        self.header, *body = (
            [unescape_formula(cell.strip()) for cell in row] for row in rows[header_index:]
        )
        self.path, numbered_rows = path, enumerate(body, header_index + 2)
        self._rows = [(n, row) for n, row in numbered_rows if row != self.header and any(row)]
        if self._rows and TOTAL_LABEL.fullmatch(next(filter(None, self._rows[-1][1]))):
            self._rows.pop()

    @classmethod
    def read(
        cls,
        location: Path | str | InMemoryTable,
        id_headers: Sequence[str],
        columns: Collection[str] | None = None,
        sheet: str | None = None,
    ) -> TextTable:
        """Read the table at `location`.

        From a workbook, read the worksheet `sheet`, or else the one whose header contains the most
        of `columns`. Pass `columns=None` if the `--sheet` option does not apply to this table.
        """
        suffix = "" if isinstance(location, InMemoryTable) else Path(location).suffix.lower()
        is_workbook = suffix in (".xlsx", ".xlsm")
        if sheet is not None and not is_workbook:
            raise UsageError(f"--sheet needs an xlsx workbook, not {location}")
        if isinstance(location, InMemoryTable):
            return cls(location, [list(map(format_cell, row)) for row in location.rows], id_headers)
        path = Path(location)
        check_option(path.is_file(), f"{path} is not a file")
        check_table_size(path, path.stat().st_size)
        try:
            if is_workbook:
                score_sheet = partial(_score_sheet, id_headers=id_headers, columns=columns or ())
                hint = "keep one" if columns is None else "select one, such as --sheet {}"
                rows = table_formats.read_workbook_rows(path, sheet, score_sheet, hint)
            elif suffix == ".parquet":
                rows = table_formats.read_parquet_rows(path)
            else:
                rows = _read_text_rows(path, id_headers)
            return cls(path, rows, id_headers)
        except (UnicodeError, csv.Error, pl.exceptions.PolarsError) as error:
            raise InputError(f"cannot read {path} ({error}); save it as xlsx or CSV") from error

    @property
    def rows(self) -> TextRows:
        """The rows below the header, in which missing values keep their spelling."""
        return [row for _, row in self._rows]

    def find_column(self, names: Sequence[str]) -> int | None:
        """Return the index of the first of `names` that is in the header, if any."""
        for name in names:
            indices = [i for i, header in enumerate(self.header) if is_same_header(header, name)]
            if len(indices) > 1:
                raise InputError(f"{self.path} has {len(indices)} columns named {name}; keep one")
            if indices:
                return indices[0]
        return None

    def require_column(self, names: Sequence[str], hint: str) -> int:
        """Return `find_column(names)`, or raise an InputError that ends with `hint`."""
        if (index := self.find_column(names)) is not None:
            return index
        if self._is_header_missing():
            raise InputError(
                f"{self.path} has no header: its first row is {format_truncated_list(self.header)}"
                f"; add a row above it that names the columns, such as {names[0]}"
            )
        raise InputError(
            f"{self.path} has no column {names[0]!r}, only "
            f"{format_truncated_list(filter(None, self.header), 50)}; {hint}"
        )

    def iter_rows(self, *columns: int | None) -> Iterator[tuple[int, list[str | None]]]:
        """Yield each row's 1-based number and its values in `columns`, with None if missing."""
        rows = self.rows
        signed_columns = {
            i for i in columns if any(PLUS_SCORE_PATTERN.fullmatch(_get_cell(r, i)) for r in rows)
        }

        def parse_cell(row: list[str], column: int | None) -> str | None:
            cell = _get_cell(row, column)
            if column in signed_columns and cell in DASHES:
                return "-"
            return None if MISSING_VALUE.fullmatch(normalize_key(cell)) else cell

        for number, row in self._rows:
            if any(row[len(self.header) :]):
                raise InputError(
                    f"{self.path}, row {number} has more cells than the header; put quotes around "
                    "cells that contain the separator"
                )
            yield number, [parse_cell(row, column) for column in columns]

    def _is_header_missing(self) -> bool:
        """Return whether the header looks like data: a cell recurs below it, ignoring digits."""
        return any(
            header and re.sub(r"\d+", "0", header) == re.sub(r"\d+", "0", cell)
            for _, row in self._rows[:HEADER_SEARCH_ROWS]
            for header, cell in zip(self.header, row, strict=False)
        )


def _get_cell(row: list[str], column: int | None) -> str:
    return "" if column is None or column >= len(row) else row[column]


def is_same_header(first: str, second: str) -> bool:
    return _normalize_header(first) == _normalize_header(second)


def _normalize_header(header: str) -> str:
    """Map `Slide ID`, `slide_id` and `slide-id` to the same key."""
    return re.sub(r"[\s_-]", "", header).casefold()


def _find_header_row(rows: TextRows, id_headers: Sequence[str]) -> tuple[int, bool, int]:
    """Return the best header row's index, whether it has one of `id_headers`, and its width."""
    keys = set(map(_normalize_header, id_headers)) - {""}
    candidates = [
        (index, not keys.isdisjoint(map(_normalize_header, row)), sum(map(bool, row)))
        for index, row in enumerate(rows[:HEADER_SEARCH_ROWS])
    ]
    # Skip rows that start with "#": cBioPortal writes column descriptions above the header.
    matches = [
        (index, has_id_header, width)
        for index, has_id_header, width in candidates
        if has_id_header and not rows[index][0].startswith("#")
    ]
    return max(matches or candidates, key=lambda candidate: candidate[1:], default=(0, False, 0))


def _score_sheet(rows: TextRows, id_headers: Sequence[str], columns: Collection[str]) -> int:
    """Score a worksheet as 1 plus the number of `columns` in its header.

    The score is 0 if the header has none of `id_headers`, and -1 if the worksheet is empty.
    """
    index, has_id_header, _ = _find_header_row(rows, id_headers)
    if not has_id_header:
        return 0 if any(map(any, rows)) else -1
    keys = set(map(_normalize_header, columns)) - {""}
    return 1 + len(keys.intersection(map(_normalize_header, rows[index])))


def _read_text_rows(path: Path, id_headers: Sequence[str]) -> TextRows:
    """Read a text table, split by the separator that gives the best `_find_header_row` match."""
    lines = io.StringIO(decode_text(path.read_bytes()), newline="").readlines()
    check_table_size(path, 0, len(lines))

    def parse_rows(lines: list[str], separator: str, strict: bool = False) -> TextRows:
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict))

    head = lines[:HEADER_SEARCH_ROWS]
    separator = max(
        SEPARATORS,
        key=lambda separator: _find_header_row(parse_rows(head, separator), id_headers)[1:],
    )
    # Without `strict`, an unclosed quote would merge all following rows into one cell.
    return parse_rows(lines, separator, strict=True)
