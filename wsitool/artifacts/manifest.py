"""The manifest: an append-only log of the name and content hash of each file that wsitool writes.

An entry is appended before its file is renamed to the final path, and is never removed. If a
process is killed at any point, the manifest therefore lists the file's content, whether old or new.
"""

import fcntl
import os
import re
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import xxhash

from wsitool.utils.cache import compute_hash

MANIFEST_NAME = ".wsitool-manifest"
_MAGIC = b"wsitool manifest "
_ENTRY_PATTERN = re.compile(rb"([0-9a-f]{16}) ([0-9a-f]{32})\n")  # skips a partly written line
# Maps path patterns to the manifest's directory, relative to the `base` group. The matching files
# are in directories that users publish or other tools list, so their manifest is stored elsewhere.
_MANIFEST_DIRECTORIES = {
    re.compile(r"(?P<base>.*\.tiles)/[^/]+mpp/[^/]+"): "",
    re.compile(r"(?P<base>.*)/h5/[^/]+mpp/[^/]+"): "",
    re.compile(r"(?P<base>.*)/(slides|lesions)/sample-\d+\.(tiff|geojson)"): "",
    re.compile(
        r"(?P<base>.*)/(model\.json|README\.md|(member\d+\.)?(model|screen)\.safetensors)"
    ): "run",
}


class Entry(NamedTuple):
    manifest_path: Path
    # The file name is hashed, so that a shared manifest does not reveal the ids of deleted slides.
    name_hash: bytes
    content_hash: bytes


def get_manifest_path(path: Path) -> Path:
    """Return the absolute path of the manifest that lists `path`."""
    absolute_path = path.absolute()
    for pattern, subdirectory in _MANIFEST_DIRECTORIES.items():
        if match := pattern.fullmatch(str(absolute_path)):
            return Path(match["base"] or "/", subdirectory, MANIFEST_NAME)
    return absolute_path.with_name(MANIFEST_NAME)


def make_entry(path: Path, content: Path | bytes) -> Entry:
    """Return the entry for `path` with `content`, which is a file to hash or the bytes."""
    if isinstance(content, bytes):
        content_hash = xxhash.xxh3_128_hexdigest(content)
    else:
        content_hash = compute_hash([content], "xxh3_128")
    manifest_path = get_manifest_path(path)
    name = os.path.relpath(path, manifest_path.parent)
    name_hash = xxhash.xxh3_64_hexdigest(os.fsencode(name))
    return Entry(manifest_path, name_hash.encode(), content_hash.encode())


def is_foreign_manifest(manifest_path: Path) -> bool:
    """Return whether `manifest_path` exists and was not created by `append_entries`."""
    try:
        with manifest_path.open("rb") as file:
            return not _MAGIC.startswith(file.read(len(_MAGIC)))
    except FileNotFoundError, NotADirectoryError:
        return manifest_path.is_symlink()
    except IsADirectoryError:
        return True


def predates_manifest(path: Path) -> bool:
    """Return whether `path` is unchanged since its manifest was created, or has no manifest."""
    try:
        with get_manifest_path(path).open("rb") as file:
            creation_ms = uuid.UUID(file.read(len(_MAGIC) + 32)[len(_MAGIC) :].decode()).time
    except OSError, ValueError:
        return True
    return path.lstat().st_ctime_ns // 10**6 <= creation_ms


def read_content_hashes(entry: Entry) -> frozenset[bytes]:
    """Return every content hash that is listed under the name of `entry`."""
    try:
        with entry.manifest_path.open("rb") as file:
            index = _get_index(entry.manifest_path, file.readline(len(_MAGIC) + 33))
            with index.lock:
                file.seek(index.offset)
                appended = file.read()
                for name_hash, content_hash in _ENTRY_PATTERN.findall(appended):
                    index.content_hashes.setdefault(name_hash, set()).add(content_hash)
                index.offset += appended.rfind(b"\n") + 1
                return frozenset(index.content_hashes.get(entry.name_hash, ()))
    except FileNotFoundError, NotADirectoryError:
        return frozenset()


def append_entries(entries: Iterable[Entry]) -> None:
    """Append the entries that are not listed yet, with one write for each manifest."""
    lines: dict[Path, list[bytes]] = {}
    for entry in entries:
        if entry.content_hash not in read_content_hashes(entry):
            line = b"%s %s\n" % (entry.name_hash, entry.content_hash)
            lines.setdefault(entry.manifest_path, []).append(line)
    for manifest_path, manifest_lines in lines.items():
        manifest_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _append_lines(manifest_path, manifest_lines)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(manifest_path)) from error


def _append_lines(manifest_path: Path, lines: list[bytes]) -> None:
    with manifest_path.open("ab") as file:
        # Appending is not atomic on NFS without a lock. Some file systems do not support locks.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        if not os.fstat(file.fileno()).st_size:
            lines = [_MAGIC + uuid.uuid7().hex.encode() + b"\n", *lines]
            # Copy the directory's permissions, so that its group can also append to the manifest.
            with suppress(OSError):
                os.fchmod(file.fileno(), manifest_path.parent.stat().st_mode & 0o664)
        file.write(b"".join(lines))


class _Index:
    """The entries in the first `offset` bytes of a manifest."""

    def __init__(self) -> None:
        self.content_hashes: dict[bytes, set[bytes]] = {}
        self.offset = 0
        self.lock = threading.Lock()


@lru_cache(maxsize=8)
def _get_index(manifest_path: Path, first_line: bytes) -> _Index:
    """Return the cached index of `manifest_path`.

    `first_line` contains a UUID and is part of the cache key, so a manifest that was deleted and
    recreated gets a new index.
    """
    return _Index()
