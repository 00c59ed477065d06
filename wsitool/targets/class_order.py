"""`--ordered`: the order of a label column's classes, lowest first."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError, check_option, format_truncated_list
from wsitool.options.groups import StringOrSequence, to_list
from wsitool.targets.class_names import ClassMapping, find_benign_class
from wsitool.targets.numbers import format_missing_value_option

log = logging.getLogger(__name__)

# The TNM system's codes for "cannot be assessed", such as GX, NX and pTX.
UNASSESSED = re.compile(r"([a-z]{0,2}[gtnm]|(grade|stage) ?)?x")


def parse_orders(options: StringOrSequence, columns: Collection[str]) -> dict[str, list[str]]:
    """Parse the `--ordered` arguments `options` into a mapping from column to ordered classes.

    Each argument is `A,B,C` or `COLUMN=A,B,C`, where COLUMN is one of `columns`. If no argument
    contains a comma, the arguments together form one list of classes.
    """
    texts, orders = to_list(options), dict[str, list[str]]()
    if texts and not any("," in text for text in texts):
        texts = [",".join(texts)]
    column_by_key = {normalize_key(column): column for column in columns}
    for text in texts:
        option = f"--ordered {shlex.quote(text)}"
        check_option(bool(columns), f"{option} needs a --label-column")
        prefix, equals, class_list = text.partition("=")
        if not (column := equals and column_by_key.get(normalize_key(prefix))):
            has_column_prefix = equals and prefix[-1:].isalnum()  # `<=2` is a class
            check_option(
                len(columns) == 1 and not has_column_prefix,
                f"{option}: write it as COLUMN=A,B,C, where COLUMN is one of {', '.join(columns)}",
            )
            (column,), class_list = columns, text
        names = [name.strip() for name in class_list.split(",")]
        check_option(
            len(set(map(normalize_key, filter(None, names)))) == len(names) > 1,
            f"{option} must list two or more different classes, lowest first, such as G1,G2,G3",
        )
        check_option(column not in orders, f"--ordered gives two orders for the column {column}")
        orders[column] = names
    return orders


def remove_unassessed(labels: Iterable[str | None], order: Sequence[str]) -> list[str | None]:
    """Replace each code for "cannot be assessed" by None, unless `order` lists it as a class."""
    listed_keys = set(map(normalize_key, order))
    keys = ((label, normalize_key(label or "")) for label in labels)
    return [
        None if UNASSESSED.fullmatch(key) and key not in listed_keys else label
        for label, key in keys
    ]


def map_by_order(labels: Iterable[str], order: Sequence[str], benign: str | None) -> ClassMapping:
    """Make each of `labels` a class, and sort the classes by `order`.

    Only the lowest class can be the benign class. It must equal `benign` or, if `benign` is None,
    have a name that `find_benign_class` recognizes.
    """
    spellings = {normalize_key(label): label for label in labels}
    names = tuple(spellings.get(normalize_key(name), name) for name in order)
    is_benign = normalize_key(benign or find_benign_class(names) or "") == normalize_key(names[0])
    benign_class = names[0] if is_benign and names[0] in spellings.values() else None
    return ClassMapping({label: label for label in spellings.values()}, names, benign_class, True)


def check_labels_listed(column: str, labels: Iterable[str], order: Sequence[str]) -> None:
    """Raise InputError for a label that `order` lacks, and warn of a class that no slide has."""
    counts, listed_keys = Counter(labels), set(map(normalize_key, order))
    if unlisted_labels := [label for label in counts if normalize_key(label) not in listed_keys]:
        label = max(unlisted_labels, key=counts.__getitem__)
        raise InputError(
            f"{column} has labels that --ordered does not list: "
            f"{format_truncated_list(unlisted_labels)}. "
            f"Add each to --ordered, rename it with --merge {shlex.quote(f'{label}=CLASS')}, "
            f"or leave its slides out with {format_missing_value_option(column, label)}"
        )
    label_keys = set(map(normalize_key, counts))
    if empty_classes := [name for name in order if normalize_key(name) not in label_keys]:
        message = "--ordered: no slide has the %s %s, so the model cannot predict it"
        log.warning(message, column, format_truncated_list(empty_classes))
