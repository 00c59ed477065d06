"""Opening a TIFF, and detecting truncation."""

import logging
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import TiffFile

from wsitool.errors import InputError
from wsitool.slides.pyramid import TRUNCATED_FILE_MESSAGE

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@contextmanager
def suppress_tifffile_logs() -> Iterator[None]:
    """Drop this thread's tifffile log records, which repeat errors that the caller handles."""
    thread_id = threading.get_ident()

    def is_other_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread_id

    tifffile.logger().addFilter(is_other_thread)
    try:
        yield
    finally:
        tifffile.logger().removeFilter(is_other_thread)


def open_tiff(path: Path) -> TiffFile | None:
    """Open `path`, or return None if it is not a TIFF. Raise InputError if it is truncated."""
    with path.open("rb") as file:
        if file.read(4) not in TIFF_SIGNATURES:
            return None
    try:
        tiff = TiffFile(path)
    except Exception as error:
        raise InputError(f"the file is truncated or damaged ({error}); copy it again") from error
    with suppress(Exception):  # a truncated IFD can raise any exception
        if _is_complete(tiff):
            return tiff
    tiff.close()
    raise InputError(TRUNCATED_FILE_MESSAGE)


def _is_complete(tiff: TiffFile) -> bool:
    file, pages = tiff.filehandle, tiff.pages
    if tiff.is_ndpi:  # NDPI offsets wrap at 4 GB, so they cannot be checked
        return True
    next_ifd_position = pages.next_page_offset
    if next_ifd_position is None or not len(pages):
        return False
    # An OME-TIFF stores its description at the end of the file, so truncation leaves it empty.
    if not pages.first.description and _has_truncated_tag(tiff):
        return False
    file.seek(next_ifd_position)
    return not any(file.read(tiff.tiff.offsetsize)) and all(map(is_page_complete, pages))


def _has_truncated_tag(tiff: TiffFile) -> bool:
    """Return whether any tag value of the first page extends beyond the end of the file."""
    file, layout = tiff.filehandle, tiff.tiff
    file.seek(tiff.pages.first.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    entries = struct.iter_unpack(layout.tagheaderformat, file.read(tag_count * layout.tagsize))
    for _, data_type, count, value in entries:
        size = count * struct.calcsize(tifffile.TIFF.DATA_FORMATS.get(data_type, ""))
        (offset,) = struct.unpack(layout.offsetformat, value)
        if size > layout.tagoffsetthreshold and offset + size > file.size:
            return True
    return False


def is_page_complete(page: Any) -> bool:
    """Return whether every tile or strip of `page` ends within the file."""
    ends = np.add(page.dataoffsets, page.databytecounts)
    return bool(ends.size) and ends.max() <= page.parent.filehandle.size
