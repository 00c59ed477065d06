"""Group a command's inputs (files, directories and `-` for standard input) by slide.

Each input is a slide or an artifact. `slide_ids` keeps the resulting ids stable across runs.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from wsitool.artifacts.external_features import is_single_slide
from wsitool.artifacts.failures import Failure, FailureCode, parse_failure_kind, read_failure
from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import Kind, is_external, parse_file_name
from wsitool.artifacts.manifest import MANIFEST_NAME
from wsitool.artifacts.names import decode_file_name, disambiguate_ids
from wsitool.cohort.input_slides import InputSlides
from wsitool.errors import InputError, SetupError, UsageError, check_option, format_error
from wsitool.options.groups import CONFIG_SUFFIX, InputPaths, PathArgument
from wsitool.options.spec import StdinArgument
from wsitool.pipeline.concatenation import find_missing_directories
from wsitool.pipeline.region_layout import RegionLayout
from wsitool.pipeline.search import search_directory
from wsitool.pipeline.slide_ids import PathsById, index_outputs, read_region, resolve_slide_ids
from wsitool.slides.dicom import resolve_series
from wsitool.slides.identity import ContentHash, Region, compute_checksum, compute_fingerprint

STDIN = "-"
IGNORED_SUFFIXES = CONFIG_SUFFIX, MANIFEST_NAME  # not inputs, but a shell glob or `find` lists them


@dataclass(frozen=True)
class SlideFiles:
    """The input paths of one slide, or of one region of a slide, by kind."""

    id: str
    paths: dict[Kind, list[Path]] = field(default_factory=dict)
    earlier_failure: Failure | None = None  # set if an earlier step left no usable artifact
    missing_directories: Sequence[Path] = ()  # they have features of other slides, but not of this
    region: Region | None = None  # if set, the SLIDE and MASK paths are those of the whole slide
    layout: RegionLayout | None = None  # set if this run has split the slide
    split_error: str | None = None  # set if this run could not split the slide; its step then fails
    failure_records: dict[Kind, Failure] = field(default_factory=dict)  # of all earlier steps

    def with_path(self, kind: Kind, path: Path) -> SlideFiles:
        known_paths = self.paths.get(kind, [])
        if any(path.resolve() == other.resolve() for other in known_paths):
            return self
        if known_paths and kind is Kind.SLIDE:
            raise UsageError(
                f"{known_paths[0]} and {path} share the id {self.id!r}; rename one, or give the "
                "directory above both, so that each id includes its subdirectory's name"
            )
        return replace(self, paths=self.paths | {kind: [*known_paths, path]})

    def drop_artifacts_from(self, kind: Kind) -> SlideFiles:
        """Return a copy without the paths of `kind` and of later kinds in pipeline order.

        If that would remove every path, all the paths are kept.
        """
        earlier_paths = {other: paths for other, paths in self.paths.items() if other < kind}
        return replace(self, paths=earlier_paths or self.paths)

    def make_failure(self, cause: str, code: FailureCode) -> Failure:
        is_overwrite_refused = code in (FailureCode.OVERWRITE_REFUSED, FailureCode.ID_COLLISION)
        return Failure(self.id, str(self.primary_path), cause, is_overwrite_refused, code)

    @property
    def whole_slide_id(self) -> str:
        return self.region.parse_slide_id(self.id) if self.region else self.id

    @property
    def slide_path(self) -> Path | None:
        return next(iter(self.paths.get(Kind.SLIDE, [])), None)

    @property
    def external_paths(self) -> list[Path]:
        return list(filter(is_external, self.paths.get(Kind.FEATURES, [])))

    @property
    def primary_path(self) -> Path:
        """The input from the latest step. Messages and failure records refer to this path."""
        if self.earlier_failure:
            return Path(self.earlier_failure.input)
        return self.paths[max(self.paths)][0]


def find_slides(
    inputs: InputPaths, output_kind: Kind, output_directory: Path | None = None
) -> Iterable[SlideFiles]:
    """Return the slides in `inputs`, with their artifacts of the kinds before `output_kind`.

    The result is a list. If `inputs` contains `-`, it is an iterator that yields each slide as its
    path arrives on standard input. A slide that has an artifact in `output_directory` keeps that
    artifact's id.
    """
    locations, existing_outputs = _to_locations(inputs), index_outputs(output_directory)
    if STDIN in locations:
        return _stream_slides(locations, output_kind, existing_outputs)
    slides = _collect_slides(iterate_paths(locations), output_kind, existing_outputs)
    if all(files.earlier_failure for files in slides):
        raise _make_no_inputs_error(", ".join(map(str, locations)), output_kind)
    return slides


def collect_slides_by_id(inputs: InputPaths, output_kind: Kind) -> dict[str, SlideFiles]:
    """Return the slides that have inputs, by id, merging paths that arrive separately."""
    merged: dict[str, SlideFiles] = {}
    for files in find_slides(inputs, output_kind):
        for kind, paths in files.paths.items():
            for path in paths:
                merged[files.id] = merged.get(files.id, files).with_path(kind, path)
    return _add_missing_directories(_attach_whole_slides(merged))


def index_input_slides(slides: Mapping[str, SlideFiles]) -> InputSlides:
    """Return what is needed to match a table's ids to `slides`, which are keyed by id."""
    regions = {slide_id: files.region for slide_id, files in slides.items() if files.region}
    return InputSlides(
        slides, regions, lambda slide_id: find_slide_path(slides[slide_id].primary_path)
    )


def find_slide_path(path: Path) -> Path | None:
    """Return the slide's path that the artifact at `path` records, or `path` for other files."""
    if parse_file_name(path)[1] is Kind.SLIDE or is_external(path):
        return path
    with suppress(InputError, OSError):
        return read_header(path).slide.path
    return None


def iterate_paths(inputs: InputPaths) -> Iterator[Path]:
    """Yield each input as a path, and each line of standard input in place of `-`."""
    for location in _to_locations(inputs):
        if location == STDIN:
            lines = (os.fsdecode(line.rstrip(b"\r\n")) for line in sys.stdin.buffer)
            names = (line for line in lines if line and not line.endswith(IGNORED_SUFFIXES))
            for path in map(Path, names):
                if isinstance(location, StdinArgument):
                    location.received_paths.append(path)
                yield path
        elif not os.fspath(location).endswith(IGNORED_SUFFIXES):
            check_option(os.path.lexists(location), f"{location} does not exist")
            yield Path(location)


def get_content_hash(path: Path, with_checksum: bool = True) -> ContentHash:
    """Return the content hash of the slide at `path`, or of the artifact's source slide.

    Without `with_checksum`, only a few blocks of a slide file are read.
    """
    if parse_file_name(path)[1] is Kind.SLIDE or is_external(path):
        checksum = compute_checksum(path) if with_checksum else None
        return ContentHash(compute_fingerprint(path), checksum)
    return read_header(path).slide.content_hash


def describe_id_collision(first: SlideFiles, second: SlideFiles) -> str | None:
    """Return an error message if two inputs with one id are different slides, else None."""
    first_path, second_path = first.primary_path, second.primary_path
    try:
        if get_content_hash(first_path).matches(get_content_hash(second_path)):
            return None
    except (InputError, OSError) as error:
        return format_error(error)
    return f"{second_path} was left out because it shares its id with {first_path}; rename one"


def _to_locations(inputs: InputPaths) -> list[PathArgument]:
    return [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)


def _stream_slides(
    locations: list[PathArgument], output_kind: Kind, existing_outputs: PathsById
) -> Iterator[SlideFiles]:
    paths = iterate_paths([location for location in locations if location != STDIN])
    yield from (slides := _collect_slides(paths, output_kind, existing_outputs))
    has_slides = bool(slides)
    for path in iterate_paths([location for location in locations if location == STDIN]):
        yield from (slides := _collect_slides([path], output_kind, existing_outputs))
        has_slides |= bool(slides)
    if not has_slides:
        raise _make_no_inputs_error("standard input", output_kind)


def _make_no_inputs_error(source_name: str, output_kind: Kind) -> SetupError:
    names = ["slides", *(f"{kind} files" for kind in Kind if Kind.SLIDE < kind < output_kind)]
    alternatives = " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
    return SetupError(f"found no {alternatives} in {source_name}")


def _collect_slides(
    paths: Iterable[Path], output_kind: Kind, existing_outputs: PathsById
) -> list[SlideFiles]:
    entries: list[tuple[str, Kind, Path]] = []
    failure_paths = []
    for path in paths:
        files = [path]
        if path.is_dir():
            files, directory_failures = search_directory(path)
            failure_paths += directory_failures
        elif (kind := parse_file_name(path)[1]) >= output_kind:
            raise UsageError(
                f"{path} is a {kind} file, which this command cannot start from; give a slide or "
                "the output of an earlier step"
            )
        entries += _identify_files(files, output_kind)
    slides = _group_by_slide(entries, existing_outputs)
    for path in failure_paths:
        kind, failure = parse_failure_kind(path) or output_kind, read_failure(path)
        if kind < output_kind and failure and not failure.is_overwrite_refused:
            slide = slides.get(failure.slide_id)
            # An attention table is stale if a later prediction of its slide has failed.
            if slide is None or slide.paths.keys() == {kind} == {Kind.ATTENTION}:
                slide = SlideFiles(failure.slide_id, {}, failure)
            records = slide.failure_records | {kind: failure}
            slides[failure.slide_id] = replace(slide, failure_records=records)
    return list(_add_missing_directories(slides).values())


def _add_missing_directories(slides: dict[str, SlideFiles]) -> dict[str, SlideFiles]:
    paths_by_id = {key: files.paths.get(Kind.FEATURES, []) for key, files in slides.items()}
    return slides | {
        key: replace(slides[key], missing_directories=directories)
        for key, directories in find_missing_directories(paths_by_id).items()
        if directories
    }


def _group_by_slide(
    entries: list[tuple[str, Kind, Path]], existing_outputs: PathsById
) -> dict[str, SlideFiles]:
    """Group `(id from file name, kind, path)` entries by the id from `resolve_slide_ids`."""
    paths_by_id: dict[str, list[Path]] = {}
    for name, _, path in entries:
        paths_by_id.setdefault(name, []).append(path)
    slide_ids = resolve_slide_ids(paths_by_id, existing_outputs)
    slides: dict[str, SlideFiles] = {}
    for name, kind, path in entries:
        slide_id = slide_ids[name]
        files = slides.get(slide_id, SlideFiles(slide_id)).with_path(kind, path)
        if not files.region and (region := read_region(path)):
            files = replace(files, region=region)
        slides[slide_id] = files
    return _attach_whole_slides(slides)


def _attach_whole_slides(slides: dict[str, SlideFiles]) -> dict[str, SlideFiles]:
    """Add a slide's file and mask to the artifacts of its regions.

    The whole slide then remains an input only if it has artifacts of later steps.
    """
    attached = dict(slides)
    for files in slides.values():
        if files.region and (whole_slide := slides.get(files.whole_slide_id)):
            paths = {kind: paths for kind, paths in whole_slide.paths.items() if kind <= Kind.MASK}
            attached[files.id] = replace(files, paths=paths | files.paths)
            if paths == whole_slide.paths and not whole_slide.region:
                attached.pop(whole_slide.id, None)
    return attached


def _identify_files(files: Iterable[Path], output_kind: Kind) -> Iterator[tuple[str, Kind, Path]]:
    """Yield `(id, kind, path)` for each of `files` whose kind precedes `output_kind`.

    If different slides have the same file name, their ids are prefixed with their subdirectories.
    """
    files_by_name: dict[str, dict[Path, Kind]] = {}
    for path in files:
        name, kind = parse_file_name(path)
        if path.suffix.lower() == ".dcm":
            name, path = resolve_series(path)
        if kind < output_kind:
            files_by_name.setdefault(decode_file_name(name), {})[path] = kind
    for name, kind_by_path in files_by_name.items():
        names = [name] * len(kind_by_path)
        if len(kind_by_path) > 1 and _are_different_slides(kind_by_path):
            names = disambiguate_ids(name, [path.parent.parts for path in kind_by_path])
        yield from zip(names, kind_by_path.values(), kind_by_path, strict=True)


def _are_different_slides(kind_by_path: dict[Path, Kind]) -> bool:
    """Return whether files with the same name are different slides in separate directories."""
    paths, kind = list(kind_by_path), max(kind_by_path.values())
    directories = {path.resolve().parent for path in paths}
    if len(set(kind_by_path.values())) > 1 or len(directories) < len(paths):
        return False
    if kind is Kind.SLIDE:
        return True
    if any(map(is_external, paths)):
        return all(map(is_external, paths)) and not is_single_slide(paths)
    try:
        first, *others = map(get_content_hash, paths)
    except InputError:
        return False
    return not all(map(first.matches, others))
