"""`--where` and `--test-where`: filters on a table's rows."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wsitool.artifacts.names import normalize_key
from wsitool.cohort.patients import PATIENT_COLUMNS
from wsitool.cohort.table import MISSING_VALUE, SLIDE_COLUMNS, is_same_header
from wsitool.errors import InputError, check_option, format_truncated_list
from wsitool.options.groups import to_list

RowValues = Mapping[str, str | None]  # a row's values, by column
# Other headers of columns that identify a person.
ID_HEADER = re.compile(
    r"(accession|barcode|uuid|submitter|sample|specimen|block|slide|file|image|patient)s?"
    r"[\W_]?(id|name|path|number|no|nr)?$",
    re.IGNORECASE,
)


class RowFilter(NamedTuple):
    flag: str
    column: str
    values: str  # separated by commas
    is_negated: bool = False

    def __str__(self) -> str:
        return f"{self.column}{'!=' if self.is_negated else '='}{self.values}"

    def redact_ids(self, options: Mapping[str, object]) -> str:
        """Return the filter's text for a report: with a count in place of slide or patient ids.

        `options` has the fields of the `LabelTable`, which can name further columns of ids.
        """
        named_headers = (
            str(options.get(name) or "") for name in ("slide_column", "patient_column")
        )
        headers = *SLIDE_COLUMNS, *PATIENT_COLUMNS, *filter(None, named_headers)
        if ID_HEADER.search(self.column) or any(
            is_same_header(self.column, name) for name in headers
        ):
            count = self.values.count(",") + 1
            return str(self._replace(values=f"({count} {'id' if count == 1 else 'ids'})"))
        return str(self)

    def find_keys(self, rows: Sequence[RowValues]) -> set[str]:
        """Return the normalized keys of `self.values`. A placeholder such as NA has the key "".

        Each value must occur in `rows`, because a typo would change the cohort.
        """
        column_values = {row[self.column] or "" for row in rows}
        column_keys = set(map(normalize_key, column_values))
        parts, keys = self.values.split(","), set()
        while parts:  # a value may contain commas, so take the longest prefix that occurs
            prefixes = {
                end: normalize_value(",".join(parts[:end])) for end in range(1, len(parts) + 1)
            }
            ends = [n for n, key in prefixes.items() if key in column_keys and parts[n - 1].strip()]
            if not ends:
                raise InputError(
                    f"{self.flag}: no row has {parts[0].strip()!r} in the column {self.column}; "
                    f"its values are {format_truncated_list(column_values - {''}, 30)}"
                )
            keys.add(prefixes[ends[-1]])
            del parts[: ends[-1]]
        return keys


def normalize_value(value: str) -> str:
    """Return the comparison key of a table's `value`, which is empty if the value is missing."""
    key = normalize_key(value)  # "-" does not count as missing: it may be a negative test result
    return "" if key != "-" and MISSING_VALUE.fullmatch(key) else key


def parse_filters(options: str | Sequence[str], flag: str) -> list[RowFilter]:
    pairs = [text.partition("=") for text in to_list(options)]
    check_option(
        all(map(all, pairs)),
        f"{flag} takes COLUMN=VALUE, COLUMN=A,B for either value, or COLUMN!=A,B for neither",
    )
    return [
        RowFilter(flag, column.removesuffix("!").strip(), values, column.endswith("!"))
        for column, _, values in pairs
    ]


def evaluate_filters(rows: Sequence[RowValues], filters: Sequence[RowFilter]) -> list[bool]:
    """Return whether each of `rows` passes all `filters`."""
    conditions = [
        (row_filter.column, row_filter.find_keys(rows), row_filter.is_negated)
        for row_filter in filters
    ]
    return [
        all(
            (normalize_key(row[name] or "") in keys) != is_negated
            for name, keys, is_negated in conditions
        )
        for row in rows
    ]
