"""The CSV format of a review table. Cells that are not assigned are written back verbatim."""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from wsitool.cohort.table import SEPARATORS, SLIDE_COLUMNS, TextTable, is_same_header
from wsitool.errors import InputError
from wsitool.utils.formulas import escape_formula, unescape_formula

VERDICT_COLUMN, NOTE_COLUMN = "review_verdict", "review_note"
ENCODING = "utf-8-sig"  # without the byte order mark, Excel assumes a legacy code page

Row = list[str]


@dataclass
class ReviewFile:
    header: Row
    rows: list[Row]
    separator: str = ","

    @classmethod
    def from_labels(cls, labels_path: Path | None) -> Self:
        """Create a table with the rows and columns of the label table at `labels_path`, if any."""
        lines = [[SLIDE_COLUMNS[0]]]
        if labels_path:
            labels = TextTable.read(labels_path, SLIDE_COLUMNS)
            labels.require_column(SLIDE_COLUMNS, "rename its column of slide ids to slide_id")
            lines = [labels.header, *labels.rows]
        header, *rows = (list(map(escape_formula, line)) for line in lines)
        table = cls(header, rows)
        table._check_row_lengths(labels_path)
        for column in (VERDICT_COLUMN, NOTE_COLUMN):
            table._add_column(column)
        return table

    @classmethod
    def decode(cls, content: bytes, path: Path) -> Self:
        """Parse `content`, read from `path`. Raise InputError unless it is a review table."""
        try:
            lines = io.StringIO(content.decode(ENCODING), newline="").readlines()
        except UnicodeError as error:
            raise InputError(f"--review {path} is not UTF-8; save it as CSV UTF-8") from error
        for separator in SEPARATORS:
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
            table = cls([], [], separator)
            with suppress(csv.Error):  # a quoted header is invalid with another separator
                table.header = next(reader, [])
            if table.find_column([VERDICT_COLUMN]) and table.find_column(SLIDE_COLUMNS):
                try:
                    table.rows = list(reader)
                except csv.Error as error:
                    raise InputError(f"cannot read {path} ({error}); correct it") from error
                table._check_row_lengths(path)
                return table
        raise InputError(
            f"--review {path} is not a review table, whose first row has the columns slide_id and "
            f"{VERDICT_COLUMN}; name a new file, and give a label table to start from as --labels"
        )

    def encode(self) -> bytes:
        padded_rows = (row + [""] * (len(self.header) - len(row)) for row in self.rows)
        writer = csv.writer(buffer := io.StringIO(), delimiter=self.separator)
        writer.writerows([self.header, *padded_rows])
        return buffer.getvalue().encode(ENCODING)

    def find_column(self, names: Sequence[str]) -> str | None:
        """Return the first of `names` that is in the header, or None."""
        return next((name for name in names if self._find_index(name) is not None), None)

    def get_values(self, rows: Iterable[Row], column: str) -> list[str]:
        """Return the unescaped value of `column` in each of `rows`; "" if there is none."""
        index = self._find_index(column)
        texts = ("" if index is None or index >= len(row) else row[index] for row in rows)
        return [unescape_formula(text.strip()) for text in texts]

    def set_value(self, rows: Iterable[Row], column: str, value: str) -> None:
        """Assign `value` to `column` in each of `rows`. A missing column is appended."""
        index = self._add_column(column)
        for row in rows:
            row += [""] * (index + 1 - len(row))
            row[index] = escape_formula(value)

    def _find_index(self, column: str) -> int | None:
        names = (unescape_formula(name.strip()) for name in self.header)
        return next((i for i, name in enumerate(names) if is_same_header(name, column)), None)

    def _add_column(self, column: str) -> int:
        """Return the index of `column`, after appending it to the header if it is missing."""
        if (index := self._find_index(column)) is not None:
            return index
        self.header.append(escape_formula(column))
        return len(self.header) - 1

    def _check_row_lengths(self, path: Path | None) -> None:
        """Raise InputError if a row has values beyond the header, where new columns would go."""
        for row in self.rows:
            if any(row[len(self.header) :]):
                raise InputError(
                    f"{path}: the row that starts with {row[0]!r} has more values than the header "
                    "has columns; name every column, and quote values that contain the separator"
                )
