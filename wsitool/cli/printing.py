"""Results on standard output, as a table for people or as CSV or JSON for programs."""

import csv
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table

from wsitool.options.commands import OutputFormat
from wsitool.recipes import format_value
from wsitool.utils.formulas import escape_formula

OutputRow = dict[str, Any]

MAX_WRAPPED_ROWS = 200  # longer tables are not wrapped, since that takes milliseconds per row


def print_rows(rows: Sequence[OutputRow], columns: Sequence[str], format: OutputFormat) -> None:
    if format == "json":
        print(json.dumps(rows, indent=2, ensure_ascii=False))
    elif format == "csv":
        lines = [columns, *([row.get(column) for column in columns] for row in rows)]
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(_escape_formulas, lines))
    elif rows:
        print_table(columns, ([row[column] for column in columns] for row in rows))


def _build_wrapping_table(lines: Sequence[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in lines[0]:
        table.add_column(column, overflow="fold")
    for line in lines[1:]:
        table.add_row(*line)
    return table


def format_value_for_table(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 5e-4 else f"{value:.3f}"
    return "-" if value is None or value == "" else format_value(value)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], stderr: bool = False
) -> None:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    lines = [list(columns), *(list(map(format_value_for_table, row)) for row in rows)]
    if console.is_terminal and len(lines) <= MAX_WRAPPED_ROWS:
        console.print(_build_wrapping_table(lines))
        return
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    padded_lines = [
        "   ".join(map(set_cell_size, line, widths, strict=True)).rstrip() for line in lines
    ]
    padded_lines.insert(1, "─" * (sum(widths) + 3 * len(widths) - 3))
    print(*padded_lines, sep="\n", file=console.file)


def _escape_formulas(row: Sequence[Any]) -> list[Any]:
    return [escape_formula(value) if isinstance(value, str) else value for value in row]
