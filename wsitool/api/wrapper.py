"""Turn a command's implementation into a Python function whose keywords are its options."""

import logging
from collections.abc import Callable
from dataclasses import MISSING, fields
from functools import wraps
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from wsitool.api.outputs import iterate_input_paths, list_summary_outputs
from wsitool.artifacts.files import write_bytes
from wsitool.artifacts.ownership import check_outputs, is_replaceable, protect_inputs
from wsitool.errors import OutputConflictError, check_option, format_error
from wsitool.options.base import Command, MaskOptions
from wsitool.options.config import build_options, format_config
from wsitool.options.groups import CONFIG_SUFFIX
from wsitool.options.parsing import collect_options
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.runner import SlidesFailedError
from wsitool.utils.messages import capture_log_messages, print_plain_message

log = logging.getLogger(__name__)


def wrap_command[C: Command, Result](
    command: type[C],
) -> Callable[[Callable[[C], Result]], Callable[..., Result]]:
    """Return a decorator that lets an implementation be called with its options as keywords.

    The implementation takes one instance of `command`. The decorated function also accepts such an
    instance, which is how the command line calls it. Type checkers and editors read the keywords
    from `signatures.pyi`.
    """
    positional_names = [field.name for field in fields(command) if not field.kw_only]

    def decorate(implementation: Callable[[C], Result]) -> Callable[..., Result]:
        @wraps(implementation)
        def wrapper(*arguments: Any, **keywords: Any) -> Result:
            if arguments and isinstance(arguments[0], command):
                return _run_command(implementation, arguments[0])
            positional_values = dict(zip(positional_names, arguments, strict=False))
            check_option(
                len(positional_values) == len(arguments)
                and positional_values.keys().isdisjoint(keywords),
                f"{command.get_name()} takes {', '.join(positional_names)} in this order, each "
                "once, and its other options by name; put several inputs in a list",
            )
            options = build_options(command, positional_values | keywords)
            if log.hasHandlers() and not (options.verbose or options.debug or options.quiet):
                return _run_command(implementation, options)  # the caller has configured logging
            with capture_log_messages(print_plain_message, options.get_log_level(logging.WARNING)):
                return _run_command(implementation, options)

        _document_options(wrapper, command, positional_names)
        return wrapper

    return decorate


def build_pipeline(options: MaskOptions) -> Pipeline:
    return Pipeline(options.build_request(), options.execution, options.progress)


def _run_command[C: Command, Result](implementation: Callable[[C], Result], options: C) -> Result:
    """Check the output paths, run the command, and save its options as a config file.

    The config file is also saved if individual slides fail, but not after any other exception.
    """
    with protect_inputs(iterate_input_paths(options)):
        config_path = _get_saved_config_path(options)
        check_outputs(filter(None, [*list_summary_outputs(options), config_path]))
        try:
            result = implementation(options)
        except SlidesFailedError:
            _save_config(options, config_path)
            raise
        _save_config(options, config_path)
        return result


def _get_saved_config_path(options: Command) -> Path | None:
    """Return the path of the config file that the run saves, or None to save no file.

    The result is None if the command has no directory for the file, or if saving would overwrite a
    `--config` file that wsitool may not replace.
    """
    if (directory := options.get_saved_config_directory()) is None:
        return None
    path = directory / f"{options.get_name()}{CONFIG_SUFFIX}"
    is_config = options.config is not None and options.config.resolve() == path.resolve()
    return None if is_config and not is_replaceable(path) else path


def _save_config(options: Command, path: Path | None) -> None:
    if path is None:
        return
    try:
        content = format_config(options).encode()
        if not path.is_file() or path.read_bytes() != content:
            write_bytes(path, content)
    except (OSError, OutputConflictError) as error:
        log.warning("the run's options are not saved: %s", format_error(error))
    except UnicodeError:
        log.warning("the run's options are not saved, because a path is not valid UTF-8")


def _document_options(function: Any, command: type[Command], positional_names: list[str]) -> None:
    """Set the signature and the docstring of `function`, which `help` and notebooks show."""
    options, parameters, lines = collect_options(command), [], [f"{command.__doc__}\n\nArgs:"]
    for name in dict.fromkeys([*positional_names, *options]):
        if (option := options[name]).spec.is_python_keyword:
            is_positional = name in positional_names
            kind = Parameter.POSITIONAL_OR_KEYWORD if is_positional else Parameter.KEYWORD_ONLY
            default = Parameter.empty if option.default is MISSING else option.keyword_default
            parameters.append(Parameter(name, kind, default=default))
            lines.append(f"    {name}: {option.spec.help}")
    function.__signature__, function.__doc__ = Signature(parameters), "\n".join(lines)
