"""Convert an option to the function parameter from which Typer builds its flag."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from typing import Annotated, Any, get_args, get_origin

import typer

from wsitool.options.groups import PathArgument
from wsitool.options.parsing import Option
from wsitool.options.values import get_scalar_types

SHORT_FLAGS = {"--out": ["-o"], "--verbose": ["-v"], "--quiet": ["-q"]}


def to_typer_parameter(option: Option) -> inspect.Parameter:
    """Return the Typer parameter for `option`. It is optional, since `--config` may set it."""
    parsed_type, spec = _get_parsed_type(option.types), option.spec
    is_repeatable = get_origin(parsed_type) is list
    if option.is_argument:
        typer_info = typer.Argument(help=spec.help, show_default=False)
    else:
        typer_info = typer.Option(
            option.flag,
            *SHORT_FLAGS.get(option.flag, ()),
            help=f"{spec.help} Repeatable." if is_repeatable else spec.help,
            metavar=spec.metavar,
            show_default=_format_default(option),
            rich_help_panel=spec.panel,
        )
    return inspect.Parameter(
        option.keyword,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if option.default is MISSING or is_repeatable else option.keyword_default,
        annotation=Annotated[parsed_type, typer_info],
    )


def _get_parsed_type(types: Sequence[Any]) -> Any:
    """Return the type to which Typer converts the argument of an option with these `types`."""
    for member in types:
        if get_origin(member) is Mapping or member == Sequence[PathArgument]:
            return list[str]
        if get_origin(member) is Sequence:
            return list[get_args(member)[0]]  # type: ignore[misc]
    scalar_types = get_scalar_types(types)
    return scalar_types[0] if len(scalar_types) == 1 else str


def _format_default(option: Option) -> str | bool:
    """Return Typer's `show_default`: the text to show, or whether to show the default's value."""
    default = option.keyword_default
    if option.spec.default_text is not None:
        return str(option.spec.default_text)
    if isinstance(default, tuple):
        return ",".join(default) or False
    return default not in (None, MISSING, {}) and default is not False
