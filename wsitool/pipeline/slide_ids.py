"""Keep a slide's id stable when slides with the same file name are added or removed.

The id derived from a path depends on the other inputs: `a/1.tiff` has the id `1`, but `a__1` if
`b/1.tiff` is also an input. A slide that already has an artifact therefore keeps the artifact's id.
"""

import logging
import os
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path

from wsitool.artifacts.failures import parse_failure_kind, read_failure
from wsitool.artifacts.header import anonymize_path, read_header
from wsitool.artifacts.kinds import ARTIFACT_SUFFIXES, HEATMAP_SUFFIXES, parse_file_name
from wsitool.artifacts.names import DIRECTORY_SEPARATOR, decode_file_name
from wsitool.errors import InputError
from wsitool.slides.identity import REGION_SEPARATOR, Region, compute_fingerprint

log = logging.getLogger(__name__)

PathsById = dict[str, list[Path]]
OUTPUT_SUFFIXES = *ARTIFACT_SUFFIXES.values(), *HEATMAP_SUFFIXES.values()


def index_outputs(output_directory: Path | None) -> PathsById:
    """List the artifacts and failure records in `output_directory`, by slide id.

    One artifact of a split slide's regions is also listed under the id of the whole slide.
    """
    outputs: PathsById = {}
    if output_directory is not None and output_directory.is_dir():
        for path in output_directory.iterdir():
            if _is_artifact(path):
                outputs.setdefault(parse_file_name(path)[0], []).append(path)
            elif parse_failure_kind(path) and (failure := read_failure(path)):
                outputs.setdefault(failure.slide_id, []).append(path)
    paths_by_prefix = {
        key.rpartition(REGION_SEPARATOR)[0]: outputs[key]
        for key in outputs
        if REGION_SEPARATOR in key
    }
    return {key: paths for key, paths in paths_by_prefix.items() if read_region(paths[0])} | outputs


def read_region(path: Path) -> Region | None:
    """Return the region that the file at `path` is an artifact of, if it is one."""
    if REGION_SEPARATOR in path.name and _is_artifact(path):
        with suppress(InputError, OSError):  # the step reports an unreadable file
            return read_header(path).slide.region
    return None


def resolve_slide_ids(inputs: PathsById, outputs: PathsById) -> dict[str, str]:
    """Map each id in `inputs` to the id that its slide has in `outputs` or in another input."""
    artifacts = {name: paths for name, paths in inputs.items() if any(map(_is_artifact, paths))}
    sources = {name: paths for name, paths in inputs.items() if name not in artifacts}
    slide_ids = _assign_ids(artifacts, outputs)
    input_artifacts = {
        slide_ids[name]: list(filter(_is_artifact, paths)) for name, paths in artifacts.items()
    }
    return slide_ids | _assign_ids(sources, ChainMap(input_artifacts, outputs))


def _assign_ids(inputs: PathsById, artifacts: Mapping[str, list[Path]]) -> dict[str, str]:
    """Map each id in `inputs` to a unique id, reusing the slide's id in `artifacts` if possible."""
    if not artifacts:
        return {name: name for name in inputs}
    existing_ids = {
        name: [key for key in _list_candidate_ids(name, paths[0]) if key in artifacts]
        for name, paths in inputs.items()
    }
    ambiguous_ids = {key for name in inputs for key in existing_ids[name] if key != name}
    ambiguous_names = [name for name in inputs if ambiguous_ids.intersection(existing_ids[name])]
    id_by_name: dict[str, str] = {}
    used_ids: set[str] = set()
    # Paths are compared first, because two inputs may be copies with the same contents.
    for by_contents, name in product((False, True), ambiguous_names):
        for slide_id in existing_ids[name]:
            if name in id_by_name or slide_id in used_ids:
                continue
            pairs = product(artifacts[slide_id], inputs[name])
            if any(_is_made_from(artifact, path, by_contents) for artifact, path in pairs):
                id_by_name[name] = slide_id
                used_ids.add(slide_id)
                if slide_id != name:
                    log.info("%s: keeping the id %r of its earlier outputs", name, slide_id)
    for name in inputs:
        if name in used_ids and name not in id_by_name:  # an existing slide already has this id
            candidates = _list_candidate_ids(name, inputs[name][0])
            new_ids = (key for key in candidates if not (key in inputs or key in artifacts))
            id_by_name[name] = next((key for key in new_ids if key not in used_ids), name)
            used_ids.add(id_by_name[name])
    return {name: id_by_name.get(name, name) for name in inputs}


def _list_candidate_ids(current_id: str, path: Path) -> list[str]:
    """List every id that `path` can have, depending on the other inputs; `current_id` is first."""
    directories = list(map(decode_file_name, Path(os.path.abspath(path)).parts[1:-1]))  # noqa: PTH100
    # A DICOM series that is alone in its directory has the name of that directory.
    stems = [parse_file_name(path)[0], *(directories[-1:] if path.suffix.lower() == ".dcm" else ())]
    slide_ids = (
        DIRECTORY_SEPARATOR.join([*directories[start:], stem])
        for start in range(len(directories), -1, -1)
        for stem in stems
    )
    return list(dict.fromkeys([current_id, *slide_ids]))


def _is_artifact(path: Path) -> bool:
    return path.name.lower().endswith(OUTPUT_SUFFIXES)


def _is_made_from(output: Path, input_path: Path, by_contents: bool) -> bool:
    """Return whether `output` (an artifact or failure record) belongs to `input_path`'s slide.

    An artifact is matched by the slide's fingerprint if `by_contents`, and otherwise by its path.
    """
    with suppress(InputError, OSError):  # the step reports an unreadable file
        if parse_failure_kind(output):
            failure = read_failure(output)
            return failure is not None and input_path.samefile(failure.input)
        recorded_slide = read_header(output).slide
        source = read_header(input_path).slide if _is_artifact(input_path) else None
        if by_contents:
            fingerprint = source.fingerprint if source else compute_fingerprint(input_path)
            return recorded_slide.fingerprint == fingerprint
        source_path = source.path if source else input_path
        return recorded_slide.path == anonymize_path(source_path) or source_path.samefile(
            recorded_slide.path
        )
    return False
