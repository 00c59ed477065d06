"""The types for declaring an option: `name: Annotated[type, OptionSpec(...)] = default`.

One such dataclass field defines the option's flag, Python keyword, `--config` key and help text.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


class OptionSpec(NamedTuple):
    """The help text and command-line spelling of one option."""

    help: str
    metavar: str | None = None
    default_text: object = None  # only displayed; the actual default is resolved at run time
    flag: str | None = None  # default: derived from the field's name
    panel: str | None = None
    is_python_keyword: bool = True


class OptionGroup(NamedTuple):
    """Marks a field that holds a dataclass, each of whose fields is an option."""

    path: OptionSpec | None = None  # the spec of the `path` field, whose flag is the group's name
    include: Collection[str] | None = None
    exclude: Collection[str] = ()


@dataclass(frozen=True, repr=False)
class InMemoryTable:
    """A polars or pandas table that is passed in place of a file."""

    name: str
    rows: Sequence[Sequence[Any]]  # the first row is the header

    def __repr__(self) -> str:
        return f"the table given as {self.name}"


class StdinArgument(str):
    """The input `-`. It records the paths read from stdin, for the saved config file."""

    def __init__(self, _: str) -> None:
        self.received_paths: list[Path] = []
