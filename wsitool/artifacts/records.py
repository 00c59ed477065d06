"""Conversion of stored records to and from JSON, with a format version.

A field's name is its JSON key. To rename a field, make the record a `msgspec.Struct` and keep the
key with `msgspec.field(name=...)`.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import msgspec

from wsitool.errors import NewerFormatError

FORMAT_VERSION = 3

Json = dict[str, Any]
Migrations = Mapping[int, Callable[[Json], Json]]  # key N converts from version N to N + 1


class VersionedRecord(Protocol):
    migrations: ClassVar[Migrations]


def to_json(record: object) -> Any:
    return msgspec.to_builtins(record, enc_hook=str)


def from_json[Record](content: object, record_type: type[Record]) -> Record:
    return msgspec.convert(content, record_type, dec_hook=lambda cls, value: cls(value))


def to_versioned_json(record: object) -> Json:
    return {"format_version": FORMAT_VERSION, **to_json(record)}


def from_versioned_json[T: VersionedRecord](content: Json, record_type: type[T], path: Path) -> T:
    """Parse a record of the current or an earlier format version, which was read from `path`."""
    if (stored_version := content["format_version"]) > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {stored_version}, and this wsitool reads up to "
            f"{FORMAT_VERSION}; upgrade wsitool"
        )
    for version in range(stored_version, FORMAT_VERSION):
        if migrate := record_type.migrations.get(version):
            content = migrate(content)
    return from_json(content, record_type)


def compute_digest(content: object, length: int = 12) -> str:
    """Return the first `length` hex digits of the SHA-256 of `content` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def anonymize_encoder_name(encoder: str) -> str:
    """Hash an external tool's encoder name if it is a path, which a shared model would reveal."""
    return f"encoder-{compute_digest(encoder, 8)}" if re.search(r"[/\\]", encoder) else encoder
