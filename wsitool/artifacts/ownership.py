"""Deciding whether wsitool may replace or delete a file, and replacing or deleting it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from wsitool.artifacts import manifest
from wsitool.artifacts.recognition import is_recognized
from wsitool.artifacts.truncation import is_truncated
from wsitool.errors import OutputConflictError, format_truncated_list

_FileId = tuple[int, int]  # (device, inode), which is equal for all paths and links to one file

_input_ids: ContextVar[frozenset[_FileId]] = ContextVar("input_ids", default=frozenset())


@contextmanager
def protect_inputs(paths: Iterable[Path]) -> Iterator[None]:
    """Forbid replacing or deleting `paths` inside the `with` block, even if wsitool wrote them."""
    token = _input_ids.set(_input_ids.get() | set(filter(None, map(_get_file_id, paths))))
    try:
        yield
    finally:
        _input_ids.reset(token)


def is_replaceable(path: Path) -> bool:
    """Return whether `path` is absent, or is wsitool's unedited output and not an input."""
    return _find_conflict(path, []) is None


def is_listed(path: Path) -> bool:
    """Return whether a manifest lists the name of `path`. The file is not read."""
    return bool(manifest.read_content_hashes(manifest.make_entry(path, b"")))


def check_outputs(paths: Iterable[Path]) -> None:
    """Raise `OutputConflictError` unless all of `paths` may be written.

    Existing files that no manifest lists, but that `is_recognized` accepts, are added to the
    manifest now. Recognition can depend on a second file, such as the mask of a preview image, and
    the command may replace that second file first.
    """
    paths, recognized_entries = list(paths), list[manifest.Entry]()
    conflicts = {
        path: cause for path in paths if (cause := _find_conflict(path, recognized_entries))
    }
    for path in filter(manifest.is_foreign_manifest, set(map(manifest.get_manifest_path, paths))):
        conflicts[path] = "was not written by wsitool"
    if conflicts:
        (path, cause), *other_conflicts = conflicts.items()
        other_paths = format_truncated_list(str(other) for other, _ in other_conflicts)
        note = f" (also in conflict: {other_paths})" if other_paths else ""
        raise OutputConflictError(
            f"{path} {cause}, and this command would replace it{note}; move it, or choose another "
            "output directory"
        )
    manifest.append_entries(recognized_entries)


def move_outputs(sources: Mapping[Path, Path]) -> None:
    """Rename files in order; `sources` maps each destination path to its source file.

    If any destination may not be written, raise `OutputConflictError` before renaming any file.
    """
    check_outputs(sources)
    manifest.append_entries(manifest.make_entry(*pair) for pair in sources.items())
    for directory in {path.parent for path in sources}:
        directory.mkdir(parents=True, exist_ok=True)
    for path, source in sources.items():
        source.replace(path)


def delete_output(path: Path) -> None:
    """Delete `path` if it is wsitool's unedited output and not a protected input.

    A file that is newer than the manifest and not listed in it is treated as a user's copy, and is
    kept even if its content is recognized as wsitool's.
    """
    with suppress(FileNotFoundError):
        is_candidate = os.path.lexists(path) and (
            is_listed(path) or manifest.predates_manifest(path)
        )
        if is_candidate and is_replaceable(path):
            path.unlink()


def adopt_output(path: Path) -> None:
    """Add `path` to its manifest. The caller must have verified that it holds no user data."""
    if not manifest.is_foreign_manifest(manifest.get_manifest_path(path)):
        manifest.append_entries([manifest.make_entry(path, path)])


def _find_conflict(path: Path, recognized_entries: list[manifest.Entry]) -> str | None:
    """Return the reason why `path` may not be replaced, or None if it may be.

    If no manifest lists `path` but its content is recognized as wsitool's, its new manifest entry
    is appended to `recognized_entries`.
    """
    if not os.path.lexists(path):
        return None
    if _get_file_id(path) in _input_ids.get():
        return "is one of the command's inputs"
    with suppress(FileNotFoundError):
        if path.is_file():
            # Hash before reading the manifest: a concurrent writer lists its file before renaming.
            entry = manifest.make_entry(path, path)
            if content_hashes := manifest.read_content_hashes(entry):
                is_unedited = entry.content_hash in content_hashes or is_truncated(path)
                return None if is_unedited else "was changed after wsitool wrote it"
            if is_recognized(path):
                recognized_entries.append(entry)
                return None
    return "was not written by wsitool" if os.path.lexists(path) else None


def _get_file_id(path: Path) -> _FileId | None:
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return status.st_dev, status.st_ino
