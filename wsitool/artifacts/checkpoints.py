"""Training checkpoints: temporary safetensors files that hold a checksum of their own bytes.

A training run names each checkpoint by a digest of the run's inputs, and deletes it afterwards.
Checkpoints are therefore not listed in the manifest of output files.
"""

import logging
import re
from pathlib import Path

import xxhash

from wsitool.utils.files import write_without_manifest

log = logging.getLogger(__name__)

CHECKSUM_METADATA = {"wsitool_checksum": "0" * 32}  # `write_checkpoint` fills in the value
_CHECKSUM_PATTERN = re.compile(rb'"wsitool_checksum":"([0-9a-f]{32})"')


def write_checkpoint(path: Path, content: bytes) -> None:
    """Write `content`, a safetensors file whose metadata includes `CHECKSUM_METADATA`."""
    match = _CHECKSUM_PATTERN.search(content)
    assert match is not None
    view = memoryview(content)
    write_without_manifest(
        path, view[: match.start(1)], _compute_checksum(match), view[match.end(1) :]
    )


def read_checkpoint(path: Path) -> bytes | None:
    """Return the file's content, or None if it is missing or does not match its checksum."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    if (match := _CHECKSUM_PATTERN.search(content)) and match[1] == _compute_checksum(match):
        return content
    log.warning("%s is damaged; training from the start", path)
    return None


def _compute_checksum(match: re.Match[bytes]) -> bytes:
    view = memoryview(match.string)
    checksum = xxhash.xxh3_128(view[: match.start(1)])
    checksum.update(view[match.end(1) :])
    return checksum.hexdigest().encode()
