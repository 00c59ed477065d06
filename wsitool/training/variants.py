"""The models of one `train` command: one for each architecture, training fraction and repeat."""

import logging
from collections.abc import Collection, Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from wsitool.artifacts.model import MODEL_INFO_FILE
from wsitool.errors import UsageError, check_option, format_truncated_list
from wsitool.models.registry import ARCHITECTURES

log = logging.getLogger(__name__)

MAX_REPEAT_COUNT = MAX_FRACTION_COUNT = 20


class Variant(NamedTuple):
    arch: str
    train_fraction: float
    repeat: int  # zero-based index
    path_parts: tuple[str, ...]  # the subdirectory: one component per field that varies

    @property
    def name(self) -> str:
        return "/".join(dict.fromkeys((self.arch, *self.path_parts)))

    def get_directory(self, output_directory: Path) -> Path:
        return output_directory.joinpath(*self.path_parts)


def list_variants(
    architectures: Sequence[str], fraction_texts: Iterable[str], repeat_count: int
) -> list[Variant]:
    """Return a `Variant` for every combination of architecture, training fraction and repeat.

    Each of `fraction_texts` is a comma-separated list of `--train-fraction` values.
    """
    texts = [part for text in fraction_texts for part in text.split(",")]
    try:
        fractions = sorted(set(map(float, texts))) or [1.0]
    except ValueError:
        raise UsageError(
            f"--train-fraction takes numbers such as 0.25,0.5,1, got {','.join(texts)!r}"
        ) from None
    check_option(
        len(fractions) <= MAX_FRACTION_COUNT,
        f"--train-fraction takes at most {MAX_FRACTION_COUNT} values, got {len(fractions)}",
    )
    check_option(
        1 <= repeat_count <= MAX_REPEAT_COUNT,
        f"--repeats must be between 1 and {MAX_REPEAT_COUNT}, got {repeat_count}",
    )
    counts, variants = (len(architectures), len(fractions), repeat_count), []
    for arch, fraction, repeat in product(architectures, fractions, range(repeat_count)):
        names = arch, f"fraction-{fraction:.12g}", f"repeat-{repeat + 1}"
        parts = tuple(name for name, count in zip(names, counts, strict=True) if count > 1)
        variants.append(Variant(arch, fraction, repeat, parts))
    return variants


def find_model_directories(output_directory: Path) -> set[Path]:
    """Return the directories of the models in or under `output_directory`."""
    directories = [output_directory]
    for patterns in (ARCHITECTURES, ["fraction-*"], ["repeat-*"]):
        pairs = list(product(directories, patterns))
        directories += sorted(path for parent, pattern in pairs for path in parent.glob(pattern))
    return {path for path in directories if (path / MODEL_INFO_FILE).is_file()}


def warn_about_other_models(output_directory: Path, written_directories: Collection[Path]) -> None:
    """Warn about models that an earlier command left in or under `output_directory`."""
    model_directories = find_model_directories(output_directory)
    if stale_directories := model_directories.difference(written_directories):
        log.warning(
            "the models of an earlier run are still in %s, where predict and evaluate will find "
            "them; delete them if you no longer want them",
            format_truncated_list(map(str, stale_directories)),
        )
