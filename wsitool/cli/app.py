"""The Typer application: it registers the commands and maps errors to exit statuses."""

import atexit
import gc
import inspect
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

import wsitool
from wsitool.cli import evaluate, handlers, train
from wsitool.cli.console import ConsoleProgress, show_message
from wsitool.cli.parameters import to_typer_parameter
from wsitool.errors import TRACEBACK_LOG_LEVEL, UsageError, format_error
from wsitool.options import commands
from wsitool.options.base import Command
from wsitool.options.config import build_options
from wsitool.options.parsing import collect_options
from wsitool.utils import messages
from wsitool.version import __version__

log = logging.getLogger("wsitool")

# A command without a handler calls its Python function, and prints the paths that it writes.
HANDLERS: dict[type[Command], Callable[[Any], None]] = {
    commands.Doctor: handlers.run_doctor,
    commands.Encoders: handlers.run_encoders,
    commands.Evaluate: evaluate.run_evaluate,
    commands.Explore: handlers.run_explore,
    commands.Info: handlers.run_info,
    commands.Predict: handlers.run_predict,
    commands.Train: train.run_train,
    commands.View: handlers.run_view,
}


def _hide_flag_metavars(parameters: list[Any]) -> list[Any]:
    """Remove the `<bool>` that Typer shows beside a flag, which suggests that it takes a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = " "
    return parameters


class _RootGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_flag_metavars(super().get_params(ctx))


app = typer.Typer(
    cls=_RootGroup,
    help="From pathology whole-slide images to a slide-level prediction and a heatmap. "
    "For research, not for diagnosis.",
    epilog="Example: wsitool train slides/ --labels labels.csv && wsitool predict slide.svs",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"wsitool {__version__}")
        raise typer.Exit


@app.callback()
def _declare_root_options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


class _Subcommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_flag_metavars(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args`, and fail if a single-valued option is given different values.

        By default, the parser would silently keep the last value.
        """
        options = (option for option in self.params if isinstance(option, TyperOption))
        single_value_options = [
            option for option in options if not (option.multiple or option.is_flag)
        ]
        parser = self.make_parser(ctx)
        for option in single_value_options:
            parser.add_option(option, option.opts, option.name, action="append")
        values_by_name = {} if ctx.resilient_parsing else parser.parse_args(list(args))[0]
        for option in single_value_options:
            if len(values := dict.fromkeys(values_by_name.get(option.name or "", ()))) > 1:
                ctx.fail(f"{option.opts[0]} takes one value, and was given {' and '.join(values)}")
        return super().parse_args(ctx, args)


@contextmanager
def _report_errors(level: int) -> Iterator[None]:
    """Show the log messages from `level` up, and convert an exception to an exit status."""
    with messages.capture_log_messages(show_message, level) as handler:
        try:
            yield
        except typer.Exit, BrokenPipeError:  # Typer handles both without a message
            raise
        except Exception as error:
            handler.report_repeats()
            log.error("%s", format_error(error), exc_info=level <= TRACEBACK_LOG_LEVEL)
            raise typer.Exit(2 if isinstance(error, UsageError) else 1) from error


def _register_command(command: type[Command]) -> None:
    def invoke(context: typer.Context, **values: Any) -> None:
        explicit_values = {
            name: value
            for name, value in values.items()
            if (source := context.get_parameter_source(name))
            if source.name != "DEFAULT" and value != []
        }
        with _report_errors(TRACEBACK_LOG_LEVEL if values["debug"] else logging.INFO):
            options = build_options(command, explicit_values)
        level = options.get_log_level(logging.INFO)
        options.progress = ConsoleProgress(print_paths="format" not in values, level=level)
        with _report_errors(level):
            (HANDLERS.get(command) or getattr(wsitool, command.get_name()))(options)

    context = inspect.signature(invoke).parameters["context"]
    parameters = map(to_typer_parameter, collect_options(command).values())
    vars(invoke)["__signature__"] = inspect.Signature([context, *parameters])
    example = f"Example: {command.example}"
    app.command(command.get_name(), cls=_Subcommand, help=command.__doc__, epilog=example)(invoke)


for _command in commands.ALL:
    _register_command(_command)


def _skip_final_garbage_collection() -> None:
    """Keep the interpreter from scanning every library's objects for cycles at exit."""
    if "triton" not in sys.modules:  # triton reports uncollected objects as leaks
        gc.freeze()


def _reraise_keyboard_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
    """Send SIGINT again, because Python discards an interrupt that arrives in a finalizer."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    gc.set_threshold(500_000)  # collect less often: imports allocate many long-lived objects
    atexit.register(_skip_final_garbage_collection)
    sys.unraisablehook = _reraise_keyboard_interrupt
    # Typer builds every registered command before it parses, which takes a tenth of a second.
    invoked = [command for command in app.registered_commands if command.name in sys.argv[1:2]]
    app.registered_commands = invoked or app.registered_commands
    app(prog_name="wsitool")
