"""Atomic writes, directory locks, and the cleanup of temporary files of terminated processes."""

import errno
import fcntl
import hashlib
import os
import platform
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wsitool.errors import check_option
from wsitool.utils.zarr_stores import check_outside_stores

HOST_ID = hashlib.sha256(platform.node().encode()).hexdigest()[:8]
# Another host's process id cannot be checked, so its temporary files expire after this time.
ORPHAN_TIMEOUT_SECONDS = 86_400
HEARTBEAT_INTERVAL_SECONDS = 3_600
TEMP_NAME_PATTERN = re.compile(r"\.[0-9a-f]{32}\.(?P<host>[0-9a-f]{8})-(?P<pid>\d+)\.\w+")


def check_output_directory(directory: Path, flag: str = "-o") -> None:
    """Raise `UsageError` if `directory` cannot be created or written, before any work starts."""
    check_outside_stores(directory, flag)
    path = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    check_option(path.is_dir(), f"{path} is a file; {flag} takes a directory")
    check_option(os.access(path, os.W_OK), f"{path} cannot be written to; choose another {flag}")


@contextmanager
def reserve_temp_path(directory: Path, suffix: str = "partial") -> Iterator[Path]:
    """Yield a hidden path whose name has the host and process id, and delete it on exit."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f".{uuid.uuid4().hex}.{HOST_ID}-{os.getpid()}.{suffix}"
    try:
        yield path
    finally:
        delete_path(path)


@contextmanager
def replace_atomically(
    path: Path, rename: Callable[[Path, Path], object] = Path.replace
) -> Iterator[Path]:
    """Yield a temporary path at which to write a file, or a directory without subdirectories.

    When the block ends, the files are synced to disk and `rename(temp_path, path)` is called. If
    the block raises, `path` is unchanged.
    """
    with reserve_temp_path(path.parent) as temp_path:
        with add_path_to_errors(path):
            yield temp_path
            for file_path in temp_path.iterdir() if temp_path.is_dir() else [temp_path]:
                with file_path.open("rb+") as file:
                    os.fsync(file.fileno())
        rename(temp_path, path)


def write_without_manifest(path: Path, *chunks: bytes | memoryview) -> None:
    """Write `chunks` atomically, with no ownership check and no manifest entry.

    So that no user's file is overwritten, `path` must be new, be in the cache directory, or have a
    name that is derived from a digest of a run's inputs.
    """
    with replace_atomically(path) as temp_path, temp_path.open("wb") as file:
        file.writelines(chunks)


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Add `path` to an OSError from a full disk, quota or file size limit, which lacks a path."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def heartbeat_file(directory: Path) -> Iterator[Path]:
    """Yield a temporary file in `directory` whose modification time is updated periodically.

    The updates prevent other hosts from deleting the file as orphaned. A worker can check that the
    file exists to confirm that it shares `directory` with this process.
    """
    stop_event = threading.Event()

    def touch_periodically() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                os.utime(path)

    with reserve_temp_path(directory) as path:
        path.touch()
        threading.Thread(target=touch_periodically, daemon=True).start()
        try:
            yield path
        finally:
            stop_event.set()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive `flock` on `directory`, which is released even if the process is killed."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def find_orphaned_temp_files(directory: Path, suffix: str) -> Iterator[Path]:
    """Yield the paths from `reserve_temp_path` in `directory` whose process has terminated."""
    for path in directory.glob(f".*.*-*.{suffix}"):
        if (match := TEMP_NAME_PATTERN.fullmatch(path.name)) is None:
            continue
        with suppress(OSError):  # another process has deleted it
            if match["host"] == HOST_ID:
                import psutil

                is_orphaned = not psutil.pid_exists(int(match["pid"]))
            else:
                is_orphaned = time.time() - path.stat().st_mtime > ORPHAN_TIMEOUT_SECONDS
            if is_orphaned:
                yield path


def remove_orphaned_temp_files(directory: Path) -> None:
    for path in find_orphaned_temp_files(directory, "partial"):
        delete_path(path)


def delete_path(path: Path) -> None:
    """Delete the file or directory tree at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
