"""Messages and progress on standard error. Standard output is reserved for data."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, ProgressColumn, Task, TextColumn
from rich.progress import Progress as ProgressBars
from rich.text import Text

from wsitool.utils.messages import LEVEL_PREFIXES
from wsitool.utils.progress import Progress, ProgressCallback

PROGRESS_LINE_INTERVAL_SECONDS = 20.0  # the delay before the first progress line in a log file
MIN_REPORTED_TASK_SECONDS = 3.0  # a shorter task gets no progress line
LEVEL_STYLES = {logging.WARNING: "yellow", logging.ERROR: "bold red"}

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_message(level: int, text: str) -> None:
    console.print(Text.assemble((LEVEL_PREFIXES.get(level, ""), LEVEL_STYLES.get(level, "")), text))


def _format_rate(task: Task) -> str:
    if not task.speed:
        return ""
    rate = f"{task.speed:.{1 if task.speed >= 1 else 3}f} {task.fields['unit']}/s"
    seconds = task.time_remaining
    return rate if seconds is None else f"{rate}, {timedelta(seconds=seconds)} left"


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(_format_rate(task), "progress.remaining")


class ConsoleProgress(Progress):
    """Draws progress bars on a terminal, and otherwise prints a progress line periodically.

    The path of each finished artifact is printed to stdout if `print_paths` is true.
    """

    def __init__(self, print_paths: bool = True, level: int = logging.INFO) -> None:
        self._print_paths, self._is_quiet = print_paths, level > logging.INFO
        self._interval = PROGRESS_LINE_INTERVAL_SECONDS
        self._next_line_time = time.monotonic() + self._interval
        # Unless verbose, the interval doubles after each line, so 24 hours log about 12 lines.
        self._interval_factor = 1 if level < logging.INFO else 2
        # Only the last command of a shell pipeline draws bars; several would overwrite each other.
        is_last_in_pipe = not Path("/dev/stdout").is_fifo()
        self._draws_bars = console.is_terminal and is_last_in_pipe and not self._is_quiet
        if not self._draws_bars:  # huggingface_hub would write its bars into the log file
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        self._bars = ProgressBars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            _RateColumn(),
            console=console,
            transient=True,
            disable=not self._draws_bars,
            redirect_stdout=False,
            refresh_per_second=4,
            speed_estimate_period=600,
        )

    @contextmanager
    def task(self, name: str, total: int | None, unit: str) -> Iterator[ProgressCallback]:
        bars = self._bars
        bars.start()
        if not bars.tasks:
            earliest_time = time.monotonic() + MIN_REPORTED_TASK_SECONDS
            self._next_line_time = max(self._next_line_time, earliest_time)
        task_id = bars.add_task(name, total=total, unit=unit)

        def advance(unit_count: int) -> None:
            bars.advance(task_id, unit_count)
            if time.monotonic() > self._next_line_time and not (self._draws_bars or self._is_quiet):
                self._interval *= self._interval_factor
                self._next_line_time = time.monotonic() + self._interval
                console.print(" | ".join(map(_format_progress_line, bars.tasks)))

        try:
            yield advance
        finally:
            bars.remove_task(task_id)
            if not bars.tasks and self._draws_bars:
                bars.stop()

    def finished(self, artifact: Path) -> None:
        if not self._print_paths:
            return
        if self._draws_bars and sys.stdout.isatty():
            console.print(str(artifact))  # rich prints the path above the progress bars
        else:
            sys.stdout.buffer.write(os.fsencode(artifact) + b"\n")
            sys.stdout.buffer.flush()


def _format_progress_line(task: Task) -> str:
    count = f"{task.completed:.0f}" + (f"/{task.total:.0f}" if task.total else "")
    return f"{task.description}: {count} {task.fields['unit']}, {_format_rate(task)}".rstrip(", ")
