"""`wsitool.info`: describe slides, artifacts and models."""

import logging
import re
from pathlib import Path

import polars as pl

from wsitool.api.wrapper import wrap_command
from wsitool.errors import InputError, format_error
from wsitool.inference.model import resolve_model_path
from wsitool.options import commands
from wsitool.pipeline.description import (
    Description,
    describe_path,
    find_describable_paths,
    is_searched_directory,
)
from wsitool.pipeline.inputs import STDIN
from wsitool.recipes import format_value
from wsitool.utils.notebook import TableReprMixin

log = logging.getLogger(__name__)

SUMMARY_COLUMN_PATTERN = re.compile(
    r"path|kind|mpp|width|height|tissue_mm2|tiles.*|architecture|recipe.encoder.name"
)


class DescriptionList(TableReprMixin, list[Description]):
    """The descriptions of several files, which a notebook shows as a table."""

    def __init__(self) -> None:
        self.failures: dict[Path, str] = {}  # the error message of each unreadable file

    def to_rows(self) -> list[Description]:
        return [_flatten_description(description) for description in self]

    @property
    def table(self) -> pl.DataFrame:
        return pl.DataFrame(self.to_rows(), infer_schema_length=None, strict=False)

    def build_repr_content(self) -> tuple[str, pl.DataFrame]:
        caption = f"{len(self)} described, {len(self.failures)} unreadable (all in .table)"
        table = self.table
        names = [name for name in table.columns if SUMMARY_COLUMN_PATTERN.fullmatch(name)]
        return caption, table.select(names)


def _flatten_description(description: Description, prefix: str = "") -> Description:
    """Join nested keys with dots and list items with commas, and drop the values that are None."""
    row: Description = {}
    for name, value in description.items():
        if isinstance(value, dict):
            row |= _flatten_description(value, f"{prefix}{name}.")
        elif name == "concatenated" and value and isinstance(value[0], dict):
            row[prefix + name] = ", ".join(encoder["name"] for encoder in value)
        elif isinstance(value, list | tuple):
            row[prefix + name] = ", ".join(map(format_value, value))
        elif value is not None:
            row[prefix + name] = value
    return row


@wrap_command(commands.Info)
def info(options: commands.Info) -> Description | DescriptionList:
    path = Path(first_input := resolve_model_path(options.inputs[0]))
    if len(options.inputs) == 1 and first_input != STDIN and not is_searched_directory(path):
        return describe_path(next(find_describable_paths([path])), options.slide_mpp)
    return describe_inputs(options)


def describe_inputs(options: commands.Info) -> DescriptionList:
    """Describe every input, and record an unreadable one in `failures` instead of raising."""
    descriptions = DescriptionList()
    for path in find_describable_paths(map(resolve_model_path, options.inputs)):
        try:
            descriptions.append(describe_path(path, options.slide_mpp))
        except (InputError, OSError) as error:
            descriptions.failures[path] = format_error(error)
            log.error("%s: %s", path, format_error(error))
    return descriptions
