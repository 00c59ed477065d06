"""The failure record of a slide, kept in the output directory until a rerun succeeds."""

import json
import os
import re
from collections.abc import Iterable
from copy import replace
from enum import StrEnum
from pathlib import Path

import msgspec

from wsitool.artifacts.files import write_json
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.migrations import migrate_failure
from wsitool.artifacts.records import compute_digest, from_json, to_json

FAILURE_SUFFIX = ".failed.json"
# A longer slide id is shortened in the record's file name. File names are limited to 255 bytes, and
# exceeding that limit may be the failure that is being recorded.
MAX_ID_BYTES = 200


class FailureCode(StrEnum):
    """The category of a failure, for logic that must not depend on the wording of `cause`."""

    ERROR = "error"  # any other cause
    WORKER_DIED = "worker_died"  # out of memory, or a crash in a native library
    OVERWRITE_REFUSED = "overwrite_refused"
    ID_COLLISION = "id_collision"


class Failure(msgspec.Struct, frozen=True):
    slide_id: str
    input: str
    cause: str
    # If True, the existing artifact with this slide id was kept and is still valid.
    is_overwrite_refused: bool = msgspec.field(default=False, name="spared")
    code: FailureCode = FailureCode.ERROR

    def strip_directories(self, paths: Iterable[Path]) -> Failure:
        """Return a copy that is safe to share, with file names instead of full paths.

        Directories, including those of `paths`, are removed from the `input` and `cause` fields.
        """
        directories = {
            str(directory)
            for path in (Path(self.input), *paths)
            for directory in (*path.parents[:-1], *path.absolute().parents[:-1])
        }
        cause = self.cause
        for directory in sorted(directories, key=len, reverse=True):
            cause = cause.replace(f"{directory}/", "")
        return replace(self, input=Path(self.input).name, cause=re.sub(r"\S*/", "", cause))


def get_failure_path(directory: Path, slide_id: str, kind: Kind) -> Path:
    if len(os.fsencode(slide_id)) > MAX_ID_BYTES:
        slide_id = f"{slide_id[:40]}-{compute_digest(slide_id)}"
    return directory / f"{slide_id}.{kind}{FAILURE_SUFFIX}"


def parse_failure_kind(path: Path) -> Kind | None:
    """Return the `KIND` of a path named `ID.KIND.failed.json`, or None for any other name."""
    if not path.name.endswith(FAILURE_SUFFIX):
        return None
    return Kind.__members__.get(path.name.removesuffix(FAILURE_SUFFIX).rpartition(".")[2].upper())


def write_failure(directory: Path, kind: Kind, failure: Failure) -> None:
    write_json(get_failure_path(directory, failure.slide_id, kind), to_json(failure))


def read_failure(path: Path) -> Failure | None:
    """Return the record at `path`, or None if it is missing or invalid."""
    try:
        return from_json(migrate_failure(json.loads(path.read_bytes())), Failure)
    except OSError, ValueError, AttributeError:
        return None
