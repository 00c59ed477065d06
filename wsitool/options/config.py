"""Read options from a `--config` TOML file, and format the file that each run saves."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wsitool.errors import UsageError, check_option, format_error, format_truncated_list
from wsitool.options import commands, parsing
from wsitool.options.base import Command
from wsitool.options.groups import Request
from wsitool.options.parsing import Option, collect_options, flag_to_keyword, validate_keywords
from wsitool.options.spec import InMemoryTable
from wsitool.version import __version__

log = logging.getLogger(__name__)

OMITTED_OPTIONS_PREFIX = "Not saved here, so give them again: "
MAX_CONFIG_BYTES = 100_000_000
# These options are omitted from the saved config file, since they affect one invocation and not its
# outputs. A saved `force` would also overwrite the outputs of every rerun.
UNSAVED_OPTIONS = {"config", "verbose", "quiet", "debug", "force", "shard", "scheduler"}
# An option on the command line also overrides its alternative in the config file.
ALTERNATIVE_OPTIONS = {"mpp": "mag", "mag": "mpp", "quiet": "verbose", "verbose": "quiet"}

KeywordValues = dict[str, Any]


def build_options[C: Command](command: type[C], values: Mapping[str, Any]) -> C:
    """Build `command` from the keyword `values`, which override those in `values["config"]`."""
    values = validate_keywords(command, values)
    if (path := values.get("config")) is None:
        return parsing.instantiate_command(command, values)
    try:
        top_level, section, omitted_names = _read_config(path, command)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    keywords = {*top_level, *section, *values}
    missing_names = [
        name for name in omitted_names if flag_to_keyword(name.lower()) not in keywords
    ]
    if missing_names:
        names = format_truncated_list(missing_names)
        log.warning("%s was saved without %s, so this run may differ", path, names)
    options = collect_options(command)
    top_level = {
        keyword: value
        for keyword, value in top_level.items()
        if not parsing.is_group_path_missing(options[keyword], options, keywords)
    }
    merged = _merge_values(_merge_values(top_level, section), values)
    return parsing.instantiate_command(command, merged)


def _merge_values(values: KeywordValues, overrides: KeywordValues) -> KeywordValues:
    """Return `values` updated with `overrides`.

    An override also removes its counterpart in `ALTERNATIVE_OPTIONS` from `values`. The `--set`
    mappings are merged key by key instead of replaced.
    """
    merged_values = {
        key: value for key, value in values.items() if ALTERNATIVE_OPTIONS.get(key) not in overrides
    }
    merged_values |= overrides
    if "set" in values and "set" in overrides:
        merged_values["set"] = values["set"] | overrides["set"]
    return merged_values


def _read_config(
    path: Path, command: type[Command]
) -> tuple[KeywordValues, KeywordValues, list[str]]:
    """Return the file's top-level values, its `[command]` section, and the omitted flags.

    The omitted flags are those that a saved config file lists after `OMITTED_OPTIONS_PREFIX`.
    """
    import tomllib

    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        check_option(len(content) <= MAX_CONFIG_BYTES, "the file is larger than 100 MB")
        document = tomllib.loads(text := content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(error.strerror or format_error(error)) from error
    except ValueError as error:
        raise UsageError(f"the file is not valid TOML: {error}") from error
    command_names = [cls.get_name() for cls in commands.ALL]
    sections = {
        name: document.pop(name) for name in command_names if isinstance(document.get(name), dict)
    }
    top_level, section = (
        {flag_to_keyword(key): value for key, value in table.items()}
        for table in (document, sections.get(command.get_name(), {}))
    )
    options = collect_options(command)
    all_keywords = {keyword for cls in commands.ALL for keyword in collect_options(cls)}
    check_option("config" not in top_level | section, "one config file cannot name another")
    if unknown_keys := top_level.keys() - all_keywords:
        prefix = "there is no option or command"
        raise parsing.make_unknown_name_error(
            min(unknown_keys), [*all_keywords, *command_names], prefix
        )
    if unknown_keys := section.keys() - options.keys():
        prefix = f"{command.get_name()} has no option"
        raise parsing.make_unknown_name_error(min(unknown_keys), options, prefix)
    top_level = {keyword: value for keyword, value in top_level.items() if keyword in options}
    omitted_line = text.partition(OMITTED_OPTIONS_PREFIX)[2].partition("\n")[0]
    omitted_names = omitted_line.replace(",", " ").split()
    return validate_keywords(command, top_level), validate_keywords(command, section), omitted_names


def format_config(options: Command) -> str:
    """Return a config file that repeats the run. A comment lists the options that it omits."""
    import tomli_w

    name, values, omitted_names = options.get_name(), {}, []
    for keyword, option in collect_options(type(options)).items():
        value = option.get_value(options)
        is_unset = value in (None, (), {}) or value is False
        if keyword in UNSAVED_OPTIONS or is_unset or not option.spec.is_python_keyword:
            continue
        items = value if isinstance(value, list | tuple) else [value]
        if all(_is_savable(item, option, options.omits_paths_from_config) for item in items):
            values[option.flag.removeprefix("--")] = _to_toml_value(value)
        else:
            omitted_names.append(option.display_name)
    if getattr(options, "request", Request()) != Request():
        omitted_names.append("request")
    lines = [
        f"Written by wsitool {__version__}, and replaced by the next run. Copy it before editing.",
        "To repeat the run, go to the directory where it was started and run:",
        f"  wsitool {name} --config THIS_FILE",
    ]
    if omitted_names:
        lines.append(OMITTED_OPTIONS_PREFIX + ", ".join(omitted_names))
    return "".join(f"# {line}\n" for line in lines) + "\n" + tomli_w.dumps({name: values})


def _to_toml_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        toml_types = bool, int, float
        return {key: item if type(item) in toml_types else str(item) for key, item in value.items()}
    if isinstance(value, list | tuple):  # the input `-` is saved as the paths read from stdin
        items = (path for item in value for path in getattr(item, "received_paths", [item]))
        return list(map(_to_toml_value, items))
    return os.fspath(value) if isinstance(value, Path) else value


def _is_savable(value: Any, option: Option, omits_paths_from_config: bool) -> bool:
    """Return whether `value` may be written to the saved config file.

    An in-memory table may not. With `omits_paths_from_config`, neither may a possible path,
    because the file would disclose the path to the recipients.
    """
    may_be_path = isinstance(value, Path | str) and (
        option.is_argument or Path in option.types or os.path.lexists(value)
    )
    return not (isinstance(value, InMemoryTable) or (omits_paths_from_config and may_be_path))
