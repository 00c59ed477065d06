"""Search a directory tree for slides and artifacts, ignoring other files."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from wsitool.artifacts.failures import parse_failure_kind
from wsitool.artifacts.kinds import Kind, is_external, parse_file_name
from wsitool.errors import SetupError
from wsitool.slides.identity import (
    FASTSLIDE_SUFFIXES,
    PLAIN_IMAGE_SUFFIXES,
    SCAN_SUFFIXES,
    UNREADABLE_SUFFIXES,
    get_data_directory,
)
from wsitool.utils.zarr_stores import is_zarr_store, may_hold_image

log = logging.getLogger(__name__)

# Files that wsitool writes beside its artifacts.
AUXILIARY_FILE = re.compile(
    r"\.(mask|regions|tiles|sheet)\.png$|\.qc\.jpg$|\.failed\.json$|\.tiles/[\d.]+mpp/x\d+_y\d+\.png$"
    r"|(^|/)(predictions(\.\w+)?\.parquet|index\.html|[a-z]+\.config\.toml)$"
)
# Files that mark a directory of wsitool's reports.
REPORT_MARKERS = ("metrics.parquet", "qc.parquet", "slides.parquet")


def search_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the slides and artifacts under `directory`, and the failure records."""
    if is_zarr_store(directory):  # the name gives the slide id, so `.` and `..` are resolved
        return [directory.resolve() if directory.name in ("", "..") else directory], []
    all_paths = list(walk_files(directory))
    paths = [path for path in all_paths if not AUXILIARY_FILE.search(str(path))]
    report_directories = {path.parent for path in paths if path.name in REPORT_MARKERS}
    ids, kinds = dict[Path, str](), dict[Path, Kind]()
    for path in paths:
        ids[path], kinds[path] = parse_file_name(path)
    scans = _select_scans({path: ids[path] for path in paths if kinds[path] is Kind.SLIDE})
    scan_ids = {ids[path] for path in scans if not path.name.lower().endswith(UNREADABLE_SUFFIXES)}
    images = {path for path in paths if path.suffix.lower() in PLAIN_IMAGE_SUFFIXES}
    artifacts = {path for path in paths if kinds[path] is not Kind.SLIDE}
    native_artifacts = {path for path in artifacts if not is_external(path)}
    processed_ids = {ids[path] for path in native_artifacts}
    has_native_features = any(kinds[path] is Kind.FEATURES for path in native_artifacts)
    # Images in a directory of artifacts are figures, unless one of them has an artifact's slide id.
    figure_directories = report_directories | {path.parent for path in artifacts}
    figure_directories -= {path.parent for path in images - artifacts if ids[path] in processed_ids}
    images_are_thumbnails = bool(scan_ids) or (not processed_ids and bool(artifacts))

    def is_input(path: Path) -> bool:
        if is_external(path):  # an export or unrelated if there are native features or scans
            return not (has_native_features or scan_ids)
        if path in artifacts:
            return True
        if path in images and ids[path] not in scan_ids:
            is_figure = images_are_thumbnails or path.parent in figure_directories
            return ids[path] in processed_ids or not is_figure
        return path in scans  # an unreadable scan is then reported as a failed slide

    inputs = dict.fromkeys(filter(is_input, paths))
    ignored_suffix_counts = Counter(
        path.suffix.lower() or "no suffix" for path in paths if path not in inputs
    )
    if ignored_suffix_counts:
        counts = ", ".join(
            f"{count} {suffix}" for suffix, count in ignored_suffix_counts.most_common(8)
        )
        log.info(
            "%s: ignoring %d other files (%s)", directory, ignored_suffix_counts.total(), counts
        )
    return list(inputs), list(filter(parse_failure_kind, all_paths))


def _select_scans(id_by_path: Mapping[Path, str]) -> set[Path]:
    """Return the scans among the paths. Of several with one id, keep those of the best format.

    A converted copy is thereby preferred to an original that needs an extra or cannot be read.
    """
    ranks = {path: rank for path in id_by_path if (rank := _rank_format(path)) is not None}
    scans, best_by_id = set(), dict[str, Path]()
    for path in sorted(ranks, key=ranks.__getitem__):
        best_path = best_by_id.setdefault(id_by_path[path], path)
        if ranks[path] == ranks[best_path]:
            scans.add(path)
        elif path.parent != best_path.parent:
            hint = "if they are different slides, rename one"
            log.warning("%s: skipped, because a slide in another format has its id; %s", path, hint)
    return scans


def _rank_format(path: Path) -> int | None:
    """Return the preference for the format of `path` (0 is best), or None if it is not a scan."""
    name = path.name.lower()
    if name.endswith(SCAN_SUFFIXES):
        return 0
    if name.endswith(FASTSLIDE_SUFFIXES):
        return 2
    if name.endswith(UNREADABLE_SUFFIXES):
        return 3
    return 1 if may_hold_image(path) else None


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the non-hidden files and Zarr stores in sorted order.

    Symlinks are followed, and a directory is visited once. Stores and the data directories of
    slides are not entered.
    """

    def raise_error(error: OSError) -> None:
        raise SetupError(f"cannot search {error.filename}: {error.strerror}") from error

    visited = set()
    for parent, subdirectories, files in os.walk(directory, onerror=raise_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        paths = [Path(parent, name) for name in sorted(files) if not name.startswith(".")]
        if is_zarr_store(Path(parent)):
            subdirectories.clear()
            paths = [Path(parent)]
        data_names = {path.name for path in map(get_data_directory, paths) if path}
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(".") and name not in data_names
        )
        yield from paths
