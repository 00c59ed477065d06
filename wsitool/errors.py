"""The exceptions that wsitool raises. Each message names the cause and the remedy."""

import logging
from collections.abc import Iterable

log = logging.getLogger(__name__)

TRACEBACK_LOG_LEVEL = 5  # below DEBUG, so that `--verbose` shows details but no tracebacks
MAX_LIST_WIDTH = 100  # in characters; a TCGA slide id has 60


class WsitoolError(Exception):
    """The base class of every exception that wsitool defines."""


class InputError(WsitoolError):
    """One slide, artifact or table cannot be used. The other slides are still processed."""


class NewerFormatError(InputError):
    """The file has a newer format version, so it is neither read nor replaced."""


class DamagedPixelsError(InputError):
    """A region of a slide cannot be decoded. Other regions may be readable."""


class WorkerDiedError(WsitoolError):
    """A worker process terminated while it was running a single task."""


class SetupError(WsitoolError):
    """Something that every slide needs is missing, such as a model or a GPU. The run stops."""


class OutputConflictError(SetupError):
    """An output would overwrite a user's file, or one of the command's inputs."""


class DownloadError(SetupError):
    """The hub denies access to a model's files, or cannot be reached."""


class UsageError(SetupError):
    """Options contradict each other or are out of range."""


def check_option(condition: bool, message: str) -> None:
    """Raise `UsageError` with `message` unless `condition` holds."""
    if not condition:
        raise UsageError(message)


def make_missing_extra_error(feature: str, extra: str) -> SetupError:
    return SetupError(
        f"{feature} needs optional packages that are not installed: pip install 'wsitool[{extra}]'"
    )


def format_truncated_list(names: Iterable[str], max_count: int | None = None) -> str:
    """Sort `names` and join at most `max_count` of them, followed by `and N more`.

    By default, `max_count` is the number of names that fit in `MAX_LIST_WIDTH`, from 1 to 8. If
    names are omitted, the full list is logged at DEBUG level.
    """
    names = sorted(names)
    if max_count is None:
        max_count = max(1, sum(len(", ".join(names[:n])) <= MAX_LIST_WIDTH for n in range(1, 9)))
    if len(names) <= max_count:
        return ", ".join(names)
    text = f"{', '.join(names[:max_count])} and {len(names) - max_count} more"
    log.debug("%s", ", ".join(names), extra={"truncated_list": text})
    return text


def format_error(error: Exception) -> str:
    """Format an exception as one line for the user."""
    if isinstance(error, WsitoolError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return f"unexpected {type(error).__name__}: {error} (--debug shows where)"
