"""A log of the slides in progress, from which a rerun finds those that may have caused a crash."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from wsitool.pipeline.executors.base import Task
from wsitool.pipeline.inputs import SlideFiles
from wsitool.utils.files import add_path_to_errors, find_orphaned_temp_files, reserve_temp_path


class JournaledTask[Prepared, Result](NamedTuple):
    """Wraps `task`, and appends a slide's id to `path` when the slide starts and finishes."""

    task: Task[SlideFiles, Prepared, Result]
    descriptor: int
    path: Path

    def prepare(self, files: SlideFiles) -> tuple[str, Prepared]:
        self._append_id(files.id)
        return files.id, self.task.prepare(files)

    def write(self, prepared: tuple[str, Prepared]) -> Result:
        slide_id, item = prepared
        result = self.task.write(item)
        self._append_id(slide_id)
        return result

    def _append_id(self, slide_id: str) -> None:
        with add_path_to_errors(self.path):
            os.write(self.descriptor, json.dumps(slide_id).encode() + b"\n")


@contextmanager
def open_journal[Prepared, Result](
    task: Task[SlideFiles, Prepared, Result], directory: Path
) -> Iterator[JournaledTask[Prepared, Result]]:
    """Yield `task` wrapped with a journal file in `directory`. The file is deleted on exit."""
    with reserve_temp_path(directory, "journal") as path, path.open("ab") as file:
        yield JournaledTask(task, file.fileno(), path)


def find_unfinished_slides(directory: Path) -> dict[Path, set[str]]:
    """Map the journal of each crashed run to the ids of the slides that were in progress."""
    journals: dict[Path, set[str]] = {}
    for path in find_orphaned_temp_files(directory, "journal"):
        slide_ids = journals[path] = set()
        with suppress(OSError, ValueError):
            for line in path.read_bytes().splitlines():
                slide_ids ^= {json.loads(line)}
    return journals


def delete_resolved_journals(directory: Path, finished_ids: set[str]) -> None:
    """Delete the journals of crashed runs whose unfinished slides are all in `finished_ids`."""
    for path, slide_ids in find_unfinished_slides(directory).items():
        if slide_ids <= finished_ids:
            path.unlink(missing_ok=True)
