"""Convert a value from Python, the command line or a config file to an option's declared type."""

import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Union, get_args, get_origin

import msgspec

from wsitool.errors import UsageError, check_option
from wsitool.options.groups import PathArgument
from wsitool.options.spec import InMemoryTable, StdinArgument

MAX_QUOTED_LENGTH = 60  # for a longer repr, error messages show the value's type instead
TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    Path: "a path",
    InMemoryTable: "a polars or pandas table",
    str: "text",
    PathArgument: "paths, or the result of an earlier command",
}


def get_scalar_types(types: Sequence[Any]) -> tuple[Any, ...]:
    """Return the members of `types` to which a single value may be converted.

    An option that accepts `Path` converts every string to a `Path`, unless it also accepts `float`.
    """
    if Path in types and float not in types:
        return (Path,)
    return tuple(member for member in types if member not in (Path, InMemoryTable))


def convert_value(name: str, value: Any, types: Sequence[Any]) -> Any:
    """Return `value` as one of `types`, or raise a `UsageError` that names the option `name`."""
    for member in types:
        if get_origin(member) is Mapping:
            return _parse_settings(value)
        if member == Sequence[PathArgument]:
            paths = _flatten_paths(name, value)
            check_option(bool(paths), f"{name} is empty; give at least one path")
            return paths
        if get_origin(member) is Sequence:
            items = value if _is_collection(value) else [value]
            return tuple(convert_value(name, item, get_args(member)) for item in items)
    if InMemoryTable in types and (table := _to_table(name, value)):
        return table
    scalar = os.fspath(value) if isinstance(value, os.PathLike) else value
    if is_number := isinstance(value, Real) and not isinstance(value, bool):
        scalar = int(value) if isinstance(value, Integral) else float(value)  # NumPy's scalars too
    scalar_types = get_scalar_types(types)
    try:
        return msgspec.convert(scalar, Union[*scalar_types], dec_hook=lambda _, text: Path(text))
    except msgspec.ValidationError:
        if is_number and str in scalar_types:
            return str(value)  # classes are often named by numbers
        raise _make_type_error(name, value, types) from None


def _make_type_error(name: str, value: Any, types: Sequence[Any]) -> UsageError:
    expected = " or ".join(
        TYPE_DESCRIPTIONS.get(member) or " or ".join(get_args(member))
        for member in types
        if member is not str or Path not in types
    )
    actual = reprlib.repr(value) if isinstance(value, str | Real | list | tuple | dict) else ""
    if not 0 < len(actual) <= MAX_QUOTED_LENGTH:
        actual = f"a {type(value).__name__}"
    return UsageError(f"{name} takes {expected}, not {actual}")


def _is_collection(value: Any) -> bool:
    """Return whether `value` is an iterable other than a string, bytes, a mapping or a table."""
    is_table = hasattr(value, "collect") or hasattr(value, "columns")
    is_single_value = is_table or isinstance(value, str | bytes | Mapping)
    return isinstance(value, Iterable) and not is_single_value


def _flatten_paths(name: str, value: Any) -> list[PathArgument]:
    if isinstance(value, str):
        return [StdinArgument(value) if value == "-" else value]
    if isinstance(value, os.PathLike):
        return [Path(value)]
    if _is_collection(value):
        return [path for item in value for path in _flatten_paths(name, item)]
    raise _make_type_error(name, value, [PathArgument])


def _to_table(name: str, value: Any) -> InMemoryTable | None:
    """Convert a pandas or polars table, detected by its methods so that neither is imported."""
    if hasattr(value, "itertuples"):
        if not set(value.index.names) <= set(value.columns):
            value = value.reset_index(drop=not any(value.index.names), allow_duplicates=True)
        return InMemoryTable(name, [list(value.columns), *value.astype(object).to_numpy().tolist()])
    if hasattr(value, "collect_schema") and hasattr(value, "lazy"):
        table = value.lazy().collect()
        return InMemoryTable(name, [table.columns, *table.iter_rows()])
    return value if isinstance(value, InMemoryTable) else None


def _parse_settings(value: Any) -> dict[str, object]:
    """Parse the value of `--set`, which is a mapping or KEY=VALUE strings."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = []
        for text in convert_value("set", value, [Sequence[str]]):
            check_option("=" in text, f"--set takes KEY=VALUE, such as epochs=20, not {text!r}")
            pairs.append(text.split("=", 1))
    settings: dict[str, object] = {}
    for key, setting in pairs:
        name = str(key).strip().replace("-", "_")
        check_option(
            settings.setdefault(name, setting) is setting or settings[name] == setting,
            f"--set gives {name} twice, with different values; keep one",
        )
    return settings
