"""DICOM slides: a series of files in one directory, represented by its largest file."""

import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from wsitool.slides import color_space
from wsitool.slides.identity import SCAN_SUFFIXES, parse_slide_id
from wsitool.slides.pyramid import UnsupportedFormatError

PIXEL_DATA_HEADER_BYTES = 12  # tag, value representation and length, in explicit VR
JP2_SIGNATURE = b"\0\0\0\x0cjP  "


def resolve_series(path: Path) -> tuple[str, Path]:
    """Return the slide ID and the largest file of the DICOM series that contains `path`.

    The ID is the directory's name if the series has several files and the directory contains no
    other slide. Otherwise the ID is derived from the name of the largest file.
    """
    directory, default = path.parent, (parse_slide_id(path.name), path.name)
    if not directory.is_dir():
        return default[0], path
    series_by_name = _index_series(directory.resolve(), directory.stat().st_mtime_ns)
    slide_id, file_name = series_by_name.get(path.name, default)
    return slide_id, directory / file_name


def find_ycbcr_levels(path: Path) -> set[tuple[int, int]]:
    """Return the (width, height) of the levels in `path`'s series that OpenSlide leaves in YCbCr.

    OpenSlide 4.0.1 treats JPEG 2000 as RGB regardless of PhotometricInterpretation, and decodes
    JPEG according to that attribute regardless of the stream's markers.
    """
    directory = path.parent
    series_by_name = _index_series(directory.resolve(), directory.stat().st_mtime_ns)
    series = series_by_name.get(path.name)
    names = {path.name, *(name for name, other in series_by_name.items() if other == series)}
    return {size for name in names if (size := _read_ycbcr_level_size(directory / name))}


def _read_ycbcr_level_size(path: Path) -> tuple[int, int] | None:
    """Return the file's (width, height) if it is a level that needs YCbCr conversion, else None."""
    import pydicom
    from pydicom import encaps

    # Parse errors are ignored here, because a truncated frame is reported when its pixels are read.
    with path.open("rb") as file, suppress(ValueError, struct.error):
        header = pydicom.dcmread(file, stop_before_pixels=True)
        is_level = "VOLUME" in header.get("ImageType", ())
        if not is_level or not header.file_meta.TransferSyntaxUID.is_compressed:
            return None
        file.seek(PIXEL_DATA_HEADER_BYTES, 1)
        encaps.parse_basic_offsets(file)
        frame = next(encaps.generate_fragments(file), b"")
        if _needs_ycbcr_conversion(frame, header.PhotometricInterpretation):
            return header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows
    return None


def _needs_ycbcr_conversion(frame: bytes, photometric_interpretation: str) -> bool:
    is_tagged_ycbcr = photometric_interpretation.startswith("YBR")
    if frame.startswith(JP2_SIGNATURE):
        raise UnsupportedFormatError("the DICOM frames are JP2 files, not JPEG 2000 codestreams")
    if frame.startswith(color_space.JPEG2000_START):
        is_ycbcr = is_tagged_ycbcr or color_space.is_subsampled_jpeg2000(frame)
        return is_ycbcr and not color_space.has_component_transform(frame)
    return not is_tagged_ycbcr and color_space.is_ycbcr_jpeg(frame)


@lru_cache(maxsize=64)
def _index_series(directory: Path, _mtime_ns: int) -> dict[str, tuple[str, str]]:
    """Map each DICOM file name in `directory` to its series' (slide ID, largest file name).

    `_mtime_ns` is only part of the cache key, so that a modified directory is indexed again.
    """
    scans = [
        path
        for path in sorted(directory.iterdir())
        if path.name.lower().endswith(SCAN_SUFFIXES) and not path.name.startswith(".")
    ]
    paths_by_uid: dict[str, list[Path]] = {}
    for path in scans:
        if path.suffix.lower() == ".dcm" and (uid := _read_series_uid(path)):
            paths_by_uid.setdefault(uid, []).append(path)
    series_by_name: dict[str, tuple[str, str]] = {}
    for paths in paths_by_uid.values():
        largest_name = max(paths, key=lambda path: path.stat().st_size).name
        slide_id = directory.name if len(paths) == len(scans) > 1 else parse_slide_id(largest_name)
        series_by_name |= {path.name: (slide_id, largest_name) for path in paths}
    return series_by_name


def _read_series_uid(path: Path) -> str | None:
    import pydicom

    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
        return str(header.SeriesInstanceUID)
    except Exception:  # the file counts as a separate slide, and opening it reports the error
        return None
