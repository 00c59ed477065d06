"""Slide IDs, content hashes and metadata. This module decodes no pixels."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from wsitool.utils.cache import hash_files
from wsitool.utils.zarr_stores import is_zarr_store, list_store_files

# Longer suffixes come first, so that `.ome.tif` matches before `.tif`.
SCAN_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".tiff", ".tif", ".btf", ".qptiff", ".svs", ".svslide"),
    *(".ndpi", ".vms", ".vmu", ".scn", ".mrxs", ".bif", ".czi", ".dcm", ".avs"),
)
PLAIN_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
ZARR_SUFFIXES = (".ome.zarr", ".zarr")
FASTSLIDE_SUFFIXES = (".vsi", ".isyntax", ".i2syntax")
UNREADABLE_SUFFIXES = (".kfb", ".sdpc", ".mds", ".mdsx", ".nd2")
SLIDE_SUFFIXES = (
    SCAN_SUFFIXES + PLAIN_IMAGE_SUFFIXES + ZARR_SUFFIXES + FASTSLIDE_SUFFIXES + UNREADABLE_SUFFIXES
)
SYNTHETIC_MARKER = "wsitool synthetic sample"  # prefix of a generated slide's ImageDescription
REGION_SEPARATOR = "__"  # between the slide id and the region's name in a region's id
FINGERPRINT_BLOCK_COUNT, FINGERPRINT_BLOCK_BYTES = 5, 1 << 15
FINGERPRINT_FILE_COUNT = 32  # of a Zarr store, many of whose chunks are only glass


class Box(NamedTuple):
    """A rectangle in level-0 pixels."""

    # `int | float` preserves integers when a header is written and read back.
    x: int | float
    y: int | float
    width: int | float
    height: int | float


class ContentHash(NamedTuple):
    """The hashes that identify a slide independently of its path."""

    fingerprint: str
    checksum: str | None = None  # None in artifacts of format version 1

    def matches(self, other: ContentHash) -> bool:
        """Compare the checksums if both exist, and otherwise the fingerprints."""
        if self.checksum and other.checksum:
            return self.checksum == other.checksum
        return self.fingerprint == other.fingerprint


@dataclass(frozen=True)
class Region:
    """One of the parts into which `--split-regions` divides a slide's tissue."""

    name: str  # never contains REGION_SEPARATOR
    count: int  # of the slide's regions
    layout_digest: str  # of the names and locations of all the slide's regions
    last_position: str | None  # of the grid (F10) or of the fragments (5); None for annotations

    def __str__(self) -> str:
        return f"{self.name} of layout {self.layout_digest}"

    def format_id(self, slide_id: str) -> str:
        return f"{slide_id}{REGION_SEPARATOR}{self.name}"

    def parse_slide_id(self, region_id: str) -> str:
        return region_id.removesuffix(self.format_id(""))


@dataclass(frozen=True)
class SlideInfo:
    """The slide metadata that is stored in every artifact's header."""

    id: str
    path: Path
    fingerprint: str
    mpp: float
    width: int
    height: int
    bounds: Box  # the scanned part of level 0
    synthetic: bool
    mpp_given: bool = False  # whether `mpp` comes from --slide-mpp instead of the file
    # The path of the --regions annotation file, and a hash of that file and the class lists below.
    regions: str | None = None
    regions_sha256: str | None = None
    checksum: str | None = None
    region_classes: tuple[str, ...] = ()  # --region-class
    excluded_classes: tuple[str, ...] = ()  # --exclude-class
    orientation: int = 1  # the TIFF or EXIF Orientation tag that the coordinates follow
    # If `region` is set, `id` is the region's id, and the other fields describe the whole slide.
    region: Region | None = None

    @property
    def whole_slide_id(self) -> str:
        return self.region.parse_slide_id(self.id) if self.region else self.id

    @property
    def content_hash(self) -> ContentHash:
        return ContentHash(self.fingerprint, self.checksum)

    def drop_regions(self) -> Self:
        """Return a copy without the fields that `--regions` and its related options set."""
        return replace(
            self,
            regions=None,
            regions_sha256=None,
            region_classes=(),
            excluded_classes=(),
            region=None,
        )


def parse_slide_id(file_name: str) -> str:
    """Strip the slide suffix from `file_name`. Other dots are kept: TCGA names contain them."""
    suffix = next(filter(file_name.lower().endswith, SLIDE_SUFFIXES), "")
    return file_name[: len(file_name) - len(suffix)]


def get_data_directory(path: Path) -> Path | None:
    """Return the directory in which a MIRAX or VSI slide keeps its pixels, or else None."""
    name = {".mrxs": path.stem, ".vsi": f"_{path.stem}_"}.get(path.suffix.lower())
    return path.with_name(name) if name else None


def list_data_files(path: Path) -> list[Path]:
    """List the files that belong to the slide at `path` in its data directory, if it has one."""
    directory = get_data_directory(path)
    pattern = "*/[!.]*.ets" if path.suffix.lower() == ".vsi" else "[!.]*"
    return sorted(filter(Path.is_file, directory.glob(pattern))) if directory else []


def compute_fingerprint(path: Path) -> str:
    """Hash the file size and evenly spaced blocks, including the first and the last.

    For a Zarr store, hash the names of its files and the fingerprints of evenly spaced files.
    """
    if is_zarr_store(path):
        names = list_store_files(path)
        sampled_names = names[:: len(names) // FINGERPRINT_FILE_COUNT + 1]
        return _hash_strings(*names, *(compute_fingerprint(path / name) for name in sampled_names))
    size = path.stat().st_size
    last_offset = max(size - FINGERPRINT_BLOCK_BYTES, 0)
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for index in range(FINGERPRINT_BLOCK_COUNT):
            file.seek(last_offset * index // (FINGERPRINT_BLOCK_COUNT - 1))
            digest.update(file.read(FINGERPRINT_BLOCK_BYTES))
    return digest.hexdigest()[:32]


def compute_checksum(path: Path) -> str:
    """Return a cached hash of the slide's bytes, including those of its data directory."""
    if is_zarr_store(path):  # a chunk's file name is its position in the image
        names = list_store_files(path)
        return _hash_strings(*names, hash_files([path / name for name in names], "xxh3_128"))
    return hash_files([path, *list_data_files(path)], "xxh3_128")


def _hash_strings(*strings: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(strings))).hexdigest()[:32]
