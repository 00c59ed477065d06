"""Log output that shows repeated messages once, and saves the complete log to a file."""

import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wsitool.errors import format_truncated_list
from wsitool.utils.cache import get_cache_directory

log = logging.getLogger("wsitool")

LEVEL_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}
LOG_RETENTION_SECONDS = 7 * 86_400
LOG_PATTERN = "????-??-??-??????-*.log"

PrintMessage = Callable[[int, str], None]  # takes a log level and a message


def print_plain_message(level: int, text: str) -> None:
    print(LEVEL_PREFIXES.get(level, "") + text, file=sys.stderr)


class DeduplicatingLogHandler(logging.Handler):
    """A log handler that prints only the first of similar messages, and counts the others.

    Messages are similar if they have the form `SUBJECT: TEXT` and differ only in the subject, such
    as a slide id, and in numbers.
    """

    def __init__(self, print_message: PrintMessage, min_level: int) -> None:
        super().__init__()
        self._print, self._min_level = print_message, min_level
        self._full_lists: dict[str, str] = {}  # keyed by the output of `format_truncated_list`
        # Maps (level, message pattern) to each subject's first message.
        self._groups: dict[tuple[int, str], dict[str, str]] = {}
        self._log_lines: list[str] = []
        self._is_abridged = False

    def emit(self, record: logging.LogRecord) -> None:
        if truncated_list := getattr(record, "truncated_list", None):
            self._full_lists[truncated_list] = record.getMessage()
            return
        level, text = record.levelno, self.format(record)
        full_text = self._expand_lists(text)
        self._log_lines.append(LEVEL_PREFIXES.get(level, "") + full_text)
        if level < self._min_level:
            return
        if self._min_level <= logging.DEBUG:
            self._print(level, full_text)
            return
        subject, colon, body = text.partition(": ")
        pattern = re.sub(r"\d[\d.,]*", "#", body.replace(subject, "")) if colon else text
        group = self._groups.setdefault((level, pattern), {})
        if not group or group.get(subject, text) != text:
            self._print(level, text)
        group.setdefault(subject, text)
        self._is_abridged |= full_text != text

    def _expand_lists(self, text: str) -> str:
        full_lists = self._full_lists if " more" in text else {}
        for truncated_list in filter(text.__contains__, full_lists):
            text = text.replace(truncated_list, full_lists[truncated_list])
        return text

    def report_repeats(self) -> None:
        """Print a count of each group's suppressed messages, and reset the groups."""
        groups, self._groups = self._groups, {}
        for (level, _), messages in groups.items():
            first_subject, *subjects = messages
            if len(subjects) == 1:
                self._print(level, messages[subjects[0]])
            elif subjects:
                self._is_abridged = True
                text = f"the message about {first_subject!r} was repeated for {len(subjects)} more"
                self._print(level, f"{text}: {format_truncated_list(subjects)}")

    def report_summary(self) -> None:
        self.report_repeats()
        if not self._is_abridged:
            return
        try:
            self._print(logging.INFO, f"all messages and complete lists are in {self._save_log()}")
        except OSError:
            self._print(logging.INFO, "--verbose shows all messages and complete lists")

    def _save_log(self) -> str:
        """Write the log to the cache directory with mode 0600, and return its path.

        The log contains slide ids, so it is not written to an output directory, which may be
        shared.
        """
        (directory := _get_log_directory()).mkdir(0o700, parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(".log", time.strftime("%Y-%m-%d-%H%M%S-"), directory)
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.writelines(f"{line}\n" for line in self._log_lines)
        return path


def _get_log_directory() -> Path:
    return get_cache_directory() / "logs"


def _delete_expired_logs() -> None:
    """Delete the saved logs older than `LOG_RETENTION_SECONDS`, because they contain slide ids."""
    for path in _get_log_directory().glob(LOG_PATTERN):
        with suppress(OSError):  # the log is another user's, or a concurrent run deleted it
            if time.time() - path.stat().st_mtime > LOG_RETENTION_SECONDS:
                path.unlink()


@contextmanager
def capture_log_messages(
    print_message: PrintMessage, level: int
) -> Iterator[DeduplicatingLogHandler]:
    """Send `wsitool` log messages of at least `level` only to `print_message`."""
    _delete_expired_logs()
    handler = DeduplicatingLogHandler(print_message, level)
    previous_state, previous_level = (log.handlers, log.propagate), log.level
    log.handlers, log.propagate = [handler], False
    log.setLevel(min(level, logging.DEBUG))
    try:
        yield handler
    finally:
        handler.report_summary()
        log.handlers, log.propagate = previous_state
        log.setLevel(previous_level)
