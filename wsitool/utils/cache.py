"""The per-user cache of file hashes and other slow results. It can be deleted at any time."""

import hashlib
import hmac
import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import xxhash
from platformdirs import user_cache_path

from wsitool.utils.files import write_without_manifest

CACHE_VARIABLE = "WSITOOL_CACHE"  # the environment variable that sets the cache directory
KEY_BYTES = 32
MIN_CACHED_BYTES = 4 << 20  # a smaller file is hashed as quickly as its hash is looked up
MIN_FILE_AGE_SECONDS = 2  # a newer file could change again without a change in its timestamps

HashAlgorithm = Literal["xxh3_128", "sha256"]


def get_cache_directory() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("wsitool")).expanduser()


def get_entry_path(subdirectory: str, key: object) -> Path:
    """Return the path of the cache entry for `key`, which must be serializable as JSON."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return get_cache_directory() / subdirectory / digest[:32]


def get_or_compute(path: Path, compute: Callable[[], str], parse: Callable[[str], Any]) -> Any:
    """Parse the text cached at `path`. If it is missing or invalid, compute and cache it."""
    with suppress(OSError, ValueError):
        if text := path.read_text():
            return parse(text)
    text = compute()
    with suppress(OSError):  # if the cache is not writable, the next call recomputes the text
        write_without_manifest(path, text.encode())
    return parse(text)


def hash_files(paths: Sequence[Path], algorithm: HashAlgorithm) -> str:
    """Return the hex digest of the files' concatenated contents, cached until a file changes."""
    stats = [path.stat() for path in paths]
    is_small = sum(stat.st_size for stat in stats) <= MIN_CACHED_BYTES
    if is_small or any(time.time() - stat.st_ctime < MIN_FILE_AGE_SECONDS for stat in stats):
        return compute_hash(paths, algorithm)
    # The key includes ctime because, unlike mtime, a program cannot reset it after an edit.
    key = repr([(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    directory = get_cache_directory() / ("checksums" if algorithm == "xxh3_128" else algorithm)
    entry_path = directory / xxhash.xxh3_128_hexdigest(key.encode())
    return str(get_or_compute(entry_path, lambda: compute_hash(paths, algorithm), str))


def compute_hash(paths: Sequence[Path], algorithm: HashAlgorithm) -> str:
    """Return the hex digest of the files' concatenated contents, without using the cache."""
    digest: Any = xxhash.xxh3_128() if algorithm == "xxh3_128" else hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return str(digest.hexdigest())


def get_secret_key() -> bytes:
    """Return this user's random key, which is stored only in the cache."""
    return _load_secret_key(os.environ.get(CACHE_VARIABLE))


def get_key_id() -> str:
    """Return a public identifier of the secret key."""
    return compute_keyed_digest("key id")


def compute_keyed_digest(text: str, key: bytes | None = None) -> str:
    """Return a truncated HMAC-SHA256 of `text`. `key` defaults to this user's secret key."""
    message = text.encode(errors="surrogateescape")
    return hmac.digest(key or get_secret_key(), message, "sha256").hex()[:16]


@cache
def _load_secret_key(_cache_setting: str | None) -> bytes:
    """Read or create the secret key. If the cache is not writable, each process has its own key.

    `_cache_setting`, the value of `$WSITOOL_CACHE`, is used only as the key of `@cache`.
    """
    path, key = get_cache_directory() / "keys" / str(os.getuid()), secrets.token_bytes(KEY_BYTES)
    with suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:  # mode 0600
                file.write(key)
                path.hardlink_to(file.name)  # fails if a concurrent process has created the key
    with suppress(OSError):
        if len(stored_key := path.read_bytes()) == KEY_BYTES:
            return stored_key
    return key
