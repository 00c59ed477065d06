"""Decide whether an artifact is stale, and whether it may be overwritten.

`get_stale_reason` is the only function that compares two headers. The checks of outputs, inputs and
duplicate inputs all call it, and differ only in how they build the expected header.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from wsitool.artifacts.header import Header, anonymize_path, read_header
from wsitool.artifacts.kinds import Kind, parse_file_name
from wsitool.artifacts.prediction_table import read_model_ids
from wsitool.artifacts.truncation import is_truncated
from wsitool.artifacts.versions import find_outdated_steps
from wsitool.errors import InputError, NewerFormatError
from wsitool.recipes import ALL_TILES, Recipe, format_value
from wsitool.slides.identity import SlideInfo, compute_checksum, compute_fingerprint

log = logging.getLogger(__name__)

DAMAGED_REASON = "it is damaged"


class OverwriteRefusedError(InputError):
    """The output path contains a valid artifact that only `--force` may replace."""


def try_read_header(path: Path) -> Header | None:
    """Return the artifact's header, or None if the file is missing or damaged."""
    try:
        return read_header(path) if path.exists() else None
    except NewerFormatError:
        raise
    except InputError:
        return None


def is_complete_file(path: Path) -> bool:
    """Return whether `path` is a file that is not truncated."""
    return path.is_file() and not is_truncated(path)


def get_stale_reason(existing: Header, expected: Header) -> str | None:
    """Return how `existing` differs from `expected` in slide contents or settings, or None."""
    if not existing.slide.content_hash.matches(expected.slide.content_hash):
        return "the slide's contents have changed"
    # A fingerprint samples the file, so it may not distinguish an intact copy from a damaged one.
    if existing.damage and not existing.slide.checksum and expected.slide.checksum:
        return "the slide was damaged, and may have been copied again"
    return "; ".join(_find_setting_differences(existing, expected)) or None


def get_output_stale_reason(path: Path, existing: Header, expected: Header) -> str | None:
    """Return why the output at `path` must be recomputed, or None if it is up to date."""
    if reason := get_stale_reason(existing, expected):
        return reason
    if is_truncated(path):
        return DAMAGED_REASON
    if not (steps := find_outdated_steps(existing.algorithms, expected.algorithms)):
        return None
    reason = f"it was made by an earlier version of {', '.join(steps)}"
    if parse_file_name(path)[1] is Kind.FEATURES:  # slow to compute, so only --force replaces them
        log.info("%s: keeping its features, although %s", existing.slide.id, reason)
        return None
    return reason


def is_output_current(path: Path, expected: Header) -> bool:
    """Return whether `path` is a readable artifact that is up to date for `expected`."""
    existing = try_read_header(path)
    return existing is not None and not get_output_stale_reason(path, existing, expected)


def get_input_stale_reason(existing: Header, slide: SlideInfo, is_slide_input: bool) -> str | None:
    """Return why the artifact with the header `existing` does not match the slide file, or None.

    `slide` is `existing.slide` with the current path and options. Its hashes are recomputed from
    the slide file. If `existing` records damage but no checksum, the file's checksum is computed
    only if `is_slide_input`, which means that the slide file is one of the command's inputs.
    """
    if slide.path.exists():
        if not slide.checksum:  # format 1 has only a fingerprint
            slide = replace(slide, fingerprint=compute_fingerprint(slide.path))
        if slide.checksum or (is_slide_input and existing.damage):
            slide = replace(slide, checksum=compute_checksum(slide.path))
    return get_stale_reason(existing, replace(existing, slide=slide))


def check_copies_agree(headers: Mapping[Path, Header]) -> None:
    """Raise InputError unless these artifacts, of one slide and one kind, are equivalent."""
    first_path, *other_paths = headers
    for path in other_paths:
        if reason := get_stale_reason(headers[path], headers[first_path]):
            hint = "give only one of them"
            if headers[path].recipe.encoder != headers[first_path].recipe.encoder:
                hint += ", or train with --concatenate"
            raise InputError(f"{path} and {first_path} differ ({reason}); {hint}")


def check_overwrite(path: Path, existing: Header, expected: Header, is_expensive: bool) -> None:
    """Raise OverwriteRefusedError if replacing the artifact at `path` requires `--force`.

    That is the case if the artifact belongs to another slide with the same id, or if `is_expensive`
    is true and the artifact was made with other settings than `expected`.
    """
    if _is_id_collision(existing, expected):
        conflict = f"belongs to another slide with this id, {existing.slide.path}"
    elif is_expensive and (differences := _find_setting_differences(existing, expected)):
        conflict = f"was made with different settings ({'; '.join(differences)})"
    else:
        return
    raise OverwriteRefusedError(f"{path} {conflict}; choose another -o, or replace it with --force")


class CurrentModelIndex:
    """A cache of the model ids in each directory's predictions table."""

    def __init__(self) -> None:
        self._model_ids: dict[Path, list[str] | None] = {}

    def resolve_model_id(self, table_path: Path, header: Header) -> str:
        """Return the id of the model that predicted the attention table at `table_path`.

        If a cross-validation fold's model predicted the table, return the id of the whole model.
        Raise InputError if another model has since replaced the directory's predictions.
        """
        directory, model_id = table_path.parent, str(header.settings["model"])
        if directory not in self._model_ids:
            self._model_ids[directory] = read_model_ids(directory)
        current_ids = self._model_ids[directory] or [model_id]
        if model_id not in current_ids:
            raise InputError(
                f"it was predicted by model {model_id}, but {directory} now holds the "
                f"predictions of {current_ids[0]}; predict it again"
            )
        return current_ids[0]


def _find_setting_differences(existing: Header, expected: Header) -> list[str]:
    """Describe each difference in recipe or settings, as `NAME is EXISTING, not EXPECTED`."""
    existing_recipe, expected_recipe = map(_fill_selection, (existing.recipe, expected.recipe))
    existing_settings, expected_settings = dict(existing.settings), dict(expected.settings)
    if existing.slide.content_hash.matches(expected.slide.content_hash):
        existing_settings |= _get_slide_settings(existing.slide)
        expected_settings |= _get_slide_settings(expected.slide)
    return existing_recipe.find_differences(expected_recipe) + [
        f"{name} is {format_value(existing_settings.get(name))}, not {format_value(value)}"
        for name, value in expected_settings.items()
        if existing_settings.get(name) != value
    ]


def _is_id_collision(existing: Header, expected: Header) -> bool:
    """Return whether `existing` is of another slide with the same id, and not of a changed file."""
    if existing.settings.get("model") != expected.settings.get("model"):
        return False  # a new model replaces all of the previous model's outputs
    if existing.input_hash.matches(expected.input_hash):
        return False
    if existing.has_slide and existing.slide.content_hash.matches(expected.slide.content_hash):
        return False
    path, stored_path = expected.slide.path, existing.slide.path
    is_same_file = os.path.realpath(stored_path) == os.path.realpath(path)
    return not is_same_file and stored_path not in (anonymize_path(path), Path(path.name))


def _fill_selection(recipe: Recipe) -> Recipe:
    """Return `recipe` with a missing selection set to ALL_TILES.

    A comparison then reports a difference between no selection and a selection of some tiles.
    """
    return replace(recipe, selection=recipe.selection or ALL_TILES) if recipe.tiling else recipe


def _get_slide_settings(slide: SlideInfo) -> dict[str, object]:
    regions = slide.regions_sha256 and slide.regions_sha256[:12]
    return {
        "slide mpp": slide.mpp,
        "regions": regions,
        "slide width": slide.width,
        "region": slide.region,
    }
