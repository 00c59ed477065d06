"""Keep a summary of a directory's artifacts consistent while several runs write there."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from wsitool.artifacts.failures import Failure, parse_failure_kind, read_failure
from wsitool.artifacts.header import Header, read_header
from wsitool.artifacts.kinds import Kind
from wsitool.errors import InputError

log = logging.getLogger(__name__)

# Arguments: the headers of the slides without a later failure, and the failure records.
SummaryWriter = Callable[[list[Header], list[Failure]], None]


def update_summary(
    directory: Path, kind: Kind, suffix: str, write_summary: SummaryWriter
) -> Mapping[str, Header]:
    """Call `write_summary` repeatedly, until `directory` does not change during a call.

    The last run to write the summary has then read every other run's artifacts, so no lock is
    needed. Return the headers of the files that end in `suffix`, by slide id.
    """
    cache: dict[tuple[str, int], Header | None] = {}
    written_state, headers = None, dict[str, Header]()
    while (state := _list_modification_times(directory, (suffix, ".json"))) != written_state:
        json_paths = (directory / name for name, _ in state if name.endswith(".json"))
        failure_paths = (path for path in json_paths if parse_failure_kind(path) is kind)
        failures = list(filter(None, map(read_failure, failure_paths)))
        failed_ids = {failure.slide_id for failure in failures if not failure.is_overwrite_refused}
        keys = sorted((key for key in state if key[0].endswith(suffix)), key=itemgetter(1))
        cache = {key: cache.get(key) or _read_header_or_warn(directory / key[0]) for key in keys}
        headers = {header.slide.id: header for header in cache.values() if header}
        headers = {slide_id: headers[slide_id] for slide_id in sorted(headers.keys() - failed_ids)}
        write_summary(list(headers.values()), failures)
        written_state = state
    return headers


def _list_modification_times(directory: Path, suffixes: tuple[str, ...]) -> list[tuple[str, int]]:
    """Return `(name, mtime_ns)` of each file that ends in one of `suffixes`, sorted."""
    state = []
    for entry in os.scandir(directory) if directory.exists() else ():
        if entry.name.endswith(suffixes):
            with suppress(FileNotFoundError):
                state.append((entry.name, entry.stat().st_mtime_ns))
    return sorted(state)


def _read_header_or_warn(path: Path) -> Header | None:
    try:
        return read_header(path)
    except InputError as error:
        log.warning("%s", error)
        return None
