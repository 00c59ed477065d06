"""Finding the recipes of a cohort's earlier results, for `Pipeline.with_earlier_recipes`.

Only a sample of the headers is read. Unreadable files are skipped, because the step that needs such
a file reports the error.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from wsitool.artifacts.header import Header, read_header
from wsitool.artifacts.kinds import ARTIFACT_SUFFIXES, Kind, is_external, parse_file_name
from wsitool.artifacts.model import read_model_info
from wsitool.errors import InputError
from wsitool.pipeline.inputs import SlideFiles
from wsitool.recipes import Recipe, TilingRecipe

SAMPLE_SIZE = 16  # headers
FEATURES_PATTERN = f"*{ARTIFACT_SUFFIXES[Kind.FEATURES]}"


def read_headers(paths: Iterable[Path]) -> Iterator[Header]:
    """Yield the headers of the readable artifacts among `paths`."""
    for path in paths:
        with suppress(InputError, OSError):
            yield read_header(path)


def sample_feature_paths(directory: Path) -> Sequence[Path]:
    """Return up to SAMPLE_SIZE evenly spaced feature files of `directory`."""
    return _sample_paths(sorted(directory.glob(FEATURES_PATTERN)))


def read_output_recipes(directory: Path) -> list[Recipe]:
    """Return the recipes of a sample of the features in `directory`."""
    return _read_recipes(sample_feature_paths(directory))


def read_input_recipes(slides: Collection[SlideFiles]) -> list[Recipe]:
    """Return the recipes of a sample of the features of `slides`, and then of their tile tables."""
    recipes = []
    for kind in Kind.FEATURES, Kind.TILES:
        paths = [path for files in slides for path in files.paths.get(kind, ())]
        recipes += _read_recipes(_sample_paths([path for path in paths if not is_external(path)]))
    return recipes


def read_cached_recipes(work_directory: Path, slide_ids: Collection[str]) -> list[Recipe]:
    """Return each recipe with which `work_directory` has features of any of `slide_ids`."""
    paths: list[Path] = []
    for directory in sorted(work_directory.glob(f"{Kind.FEATURES}-*")):
        candidates = directory.rglob(FEATURES_PATTERN)
        paths += islice((path for path in candidates if parse_file_name(path)[0] in slide_ids), 1)
    return _read_recipes(paths)


def read_model_recipes(directories: Iterable[Path]) -> list[Recipe]:
    """Return the recipes of the models in those `directories` that have one."""
    recipes = []
    for directory in directories:
        with suppress(InputError, OSError):
            recipes.append(read_model_info(directory).recipe)
    return recipes


def _sample_paths(paths: Sequence[Path]) -> Sequence[Path]:
    return paths[:: len(paths) // SAMPLE_SIZE + 1]


def _read_recipes(paths: Iterable[Path]) -> list[Recipe]:
    """Return the recipes of `paths`, those with the preset's tile size last.

    If both sizes occur, the user has already begun to replace the preset's size.
    """
    return sorted(
        (header.recipe for header in read_headers(paths)),
        key=lambda recipe: (recipe.tiling or TilingRecipe()).size == TilingRecipe.size,
    )
