"""Detection of truncated output files. They contain no user edits, so they may be overwritten."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

# By suffix: the first bytes of wsitool's files, and a marker that occurs only at their end.
_DELIMITERS = {
    ".png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\0\0\0\0IEND"),
    ".jpg": (b"\xff\xd8\xff\xe0\0\x10JFIF", b"\xff\xd9"),
    ".parquet": (b"PAR1\x15", b"PAR1"),
    ".html": (b'<!DOCTYPE html>\n<html lang="en">', b"</html>"),
    ".svg": (b"<?xml version", b"</svg>"),
    ".json": (b'{\n  "', b"\n}"),
    ".geojson": (b'{"type": "FeatureCollection",\n"wsitool"', b"\n]}"),
}
_TAIL_SIZE = 64
_HDF5_START = b"\x89HDF\r\n\x1a\n\0"  # superblock version 0, with the file's size at offset 40


def is_truncated(path: Path) -> bool:
    """Return whether `path` is empty, or starts like a file of its format and ends too early."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return True
        if path.suffix in _DELIMITERS:
            return _is_ending_missing(file, size, *_DELIMITERS[path.suffix])
        read_size = _SIZE_READERS.get(path.suffix)
        try:
            return read_size is not None and size < read_size(file)
        except ValueError, LookupError, TypeError, AttributeError:  # not a file of this format
            return False


def _is_ending_missing(file: BinaryIO, size: int, start: bytes, ending: bytes) -> bool:
    if not start.startswith(file.read(len(start))):
        return False
    file.seek(max(len(start), size - _TAIL_SIZE))
    if ending in file.read():
        return False
    file.seek(len(start))
    # If `ending` occurs earlier in the file, data was appended and the file is not truncated.
    return ending not in file.read()


def _read_safetensors_size(file: BinaryIO) -> int:
    header_size = int.from_bytes(file.read(8), "little")
    if header_size > 100_000_000 or file.read(2) != b'{"':  # safetensors' maximum header size
        return 0
    header = b'{"' + file.read(header_size - 2)
    if len(header) < header_size:
        return 8 + header_size
    ends = (tensor.get("data_offsets", [0])[-1] for tensor in json.loads(header).values())
    return int(8 + header_size + max(ends))


def _read_hdf5_size(file: BinaryIO) -> int:
    superblock = file.read(48)
    return int.from_bytes(superblock[40:], "little") if superblock.startswith(_HDF5_START) else 0


def _read_tiff_size(file: BinaryIO) -> int:
    """Return the expected file size, which is the end offset of the ImageDescription value.

    tifffile writes that value last in an OME-TIFF. Return 0 if `file` is not a little-endian
    BigTIFF with that tag.
    """
    if file.read(4) != b"II+\0":
        return 0
    file.seek(8)
    file.seek(int.from_bytes(file.read(8), "little"))
    for _ in range(min(int.from_bytes(file.read(8), "little"), 2**16)):
        tag = file.read(20)  # code, type, count, offset
        if len(tag) < 20:
            return file.tell() + 1
        if int.from_bytes(tag[:2], "little") == 270:  # the ImageDescription tag
            return int.from_bytes(tag[4:12], "little") + int.from_bytes(tag[12:], "little")
    return 0


_SIZE_READERS: dict[str, Callable[[BinaryIO], int]] = {
    ".safetensors": _read_safetensors_size,
    ".h5": _read_hdf5_size,
    ".tif": _read_tiff_size,
}
