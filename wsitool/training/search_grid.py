"""`--search KEY=A,B`: the combinations of settings from which each fold selects the best."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import product
from typing import Any

from wsitool.errors import check_option
from wsitool.training.overrides import apply_overrides

MAX_CANDIDATE_COUNT = 64

SearchGrid = Mapping[str, list[Any]]  # each setting's candidate values


def parse_search(entries: Sequence[str], fixed_keys: Collection[str]) -> SearchGrid:
    """Parse the `--search` `entries` into lists of strings by key.

    `fixed_keys` are the keys of `--set`, which `entries` must not repeat.
    """
    grid = {}
    for entry in entries:
        name, _, text = entry.partition("=")
        key, values = name.strip().replace("-", "_"), [part.strip() for part in text.split(",")]
        check_option(
            len(values) > 1 and all(values),
            f"--search takes KEY=A,B, such as learning_rate=0.001,0.0001, got {entry!r}",
        )
        check_option(
            key not in grid and key not in fixed_keys,
            f"{key} is given twice among --search and --set; keep one",
        )
        grid[key] = values
    count = math.prod(map(len, grid.values()))
    check_option(
        count <= MAX_CANDIDATE_COUNT,
        f"--search has {count} combinations, over the limit of {MAX_CANDIDATE_COUNT}",
    )
    return grid


def convert_grid(grid: SearchGrid, *defaults: Any) -> SearchGrid:
    """Return `grid` with its values converted to their settings' types, and without duplicates.

    A key is omitted unless it is a field of one of the settings dataclasses in `defaults`.
    """
    return {
        key: list(
            dict.fromkeys(
                getattr(apply_overrides({key: text}, settings)[0], key) for text in values
            )
        )
        for key, values in grid.items()
        for settings in defaults
        if key in asdict(settings)
    }


def list_candidates(grid: SearchGrid) -> list[dict[str, Any]]:
    """Return every combination of the grid's values; one empty combination for an empty grid."""
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
