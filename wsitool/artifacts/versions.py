"""The version of each step's algorithm, which every artifact stores in its header."""

from collections.abc import Mapping

from wsitool.artifacts.kinds import Kind
from wsitool.recipes import Recipe

# Increment a step's version when a change invalidates its results and those of later steps.
# If an artifact stores no versions, its format version (1 or 2) is used as every step's version.
ALGORITHM_VERSIONS = {
    "mask": 3,
    "qc": 3,
    "tile": 2,
    "select": 2,
    "embed": 2,
    "import": 3,  # reading another tool's features
    "predict": 3,
    "heatmap": 3,
}
LAST_UNVERSIONED_FORMAT = 2


def list_steps(kind: Kind, recipe: Recipe) -> list[str]:
    """Return the steps that determine an artifact of `kind` that is made with `recipe`."""
    if kind is Kind.QC:
        return ["mask", "qc"]
    is_applied = {
        "mask": not recipe.imported,
        "tile": not recipe.imported and kind >= Kind.TILES,
        "select": recipe.has_selection,
        "embed": not recipe.imported and kind >= Kind.FEATURES,
        "import": bool(recipe.imported),
        "predict": kind in (Kind.ATTENTION, Kind.HEATMAP),
        "heatmap": kind is Kind.HEATMAP,
    }
    return [step for step in is_applied if is_applied[step]]


def get_versions(kind: Kind, recipe: Recipe, source_versions: Mapping[str, int]) -> dict[str, int]:
    """Return the algorithm version of each step of a new artifact.

    A step in `source_versions`, the versions of the input artifact, keeps that version. The other
    steps get their current version.
    """
    steps = list_steps(kind, recipe)
    return {step: source_versions.get(step, ALGORITHM_VERSIONS[step]) for step in steps}


def find_outdated_steps(
    versions: Mapping[str, int], expected: Mapping[str, int] = ALGORITHM_VERSIONS
) -> list[str]:
    """Return the steps whose version in `versions` is lower than in `expected`."""
    return [step for step, version in versions.items() if version < expected.get(step, 0)]
