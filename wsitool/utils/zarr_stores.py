"""Recognition and listing of Zarr stores, which are directories. This needs no `zarr` package."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from wsitool.errors import check_option

# An OME-Zarr group has one of these attributes: an image, a series of images, or a screening plate.
OME_KEYS = {"multiscales", "bioformats2raw.layout", "plate", "well"}
HIDDEN_METADATA_FILES = (".zattrs", ".zarray", ".zgroup")  # of Zarr format 2
ANALYSIS_DIRECTORIES = ("labels", "tables")  # results that other programs add to an image


def read_ome_attributes(directory: Path) -> dict[str, Any] | None:
    """Return the attributes of the Zarr group at `directory`, or None if they cannot be read.

    Version 0.5 of OME-Zarr nests its attributes under `ome`, and that level is removed.
    """
    for name in ("zarr.json", ".zattrs"):
        with suppress(OSError, ValueError, TypeError, AttributeError):
            document = json.loads((directory / name).read_bytes())
            attributes = document.get("attributes", {}) if name == "zarr.json" else document
            return dict(attributes.get("ome", attributes))
    return None


def is_zarr_store(path: Path) -> bool:
    """Return whether `path` is a directory that has the suffix `.zarr` or OME-Zarr attributes."""
    return path.is_dir() and _is_store_root(path)


def _is_store_root(path: Path) -> bool:
    return path.suffix.lower() == ".zarr" or not OME_KEYS.isdisjoint(
        read_ome_attributes(path) or ()
    )


def may_hold_image(path: Path) -> bool:
    """Return whether `path` is a Zarr store, unless its attributes show that it is not OME-Zarr."""
    if not is_zarr_store(path):
        return False
    attributes = read_ome_attributes(path)
    is_named_ome = path.name.lower().endswith(".ome.zarr")
    return is_named_ome or attributes is None or not OME_KEYS.isdisjoint(attributes)


def list_store_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of the chunks and metadata files under `directory`."""

    def iterate_files(parent: str | Path, prefix: str) -> Iterator[str]:
        with os.scandir(parent) as iterator:
            entries = list(iterator)
        for entry in entries:
            if entry.name.startswith(".") and entry.name not in HIDDEN_METADATA_FILES:
                continue
            if entry.is_file():
                yield prefix + entry.name
            elif entry.is_dir() and entry.name not in ANALYSIS_DIRECTORIES:
                yield from iterate_files(entry.path, f"{prefix}{entry.name}/")

    return sorted(iterate_files(directory, ""))


def check_outside_stores(directory: Path, flag: str) -> None:
    """Raise `UsageError` if `directory` is in a Zarr store, so that writing would alter a slide."""
    for path in (resolved_path := directory.resolve(), *resolved_path.parents):
        message = f"{flag} {directory} is in the Zarr store {path}; choose a directory outside it"
        check_option(not _is_store_root(path), message)
