"""Warn about a cohort whose features were computed in different ways."""

import logging
from collections.abc import Iterable

from wsitool.artifacts.header import Header
from wsitool.errors import format_truncated_list

log = logging.getLogger(__name__)


def warn_about_mixed_features(headers: Iterable[Header]) -> None:
    """Warn if the features with these `headers` differ in tile size, algorithms or precision."""
    ids_by_versions, ids_by_precision = dict[str, list[str]](), dict[str, list[str]]()
    ids_by_size = dict[str, list[str]]()
    for header in headers:
        if tiling := header.recipe.tiling:
            ids_by_size.setdefault(f"{tiling.size} px", []).append(header.slide.id)
        if versions := ", ".join(f"{step} {number}" for step, number in header.algorithms.items()):
            ids_by_versions.setdefault(versions, []).append(header.slide.id)
        if precision := header.provenance.get("precision"):
            ids_by_precision.setdefault(precision, []).append(header.slide.id)
    for difference, groups, options in (
        ("tile sizes", ids_by_size, "--force and one --size"),
        ("algorithm versions", ids_by_versions, "--force"),
        ("precisions", ids_by_precision, "--force and one --precision"),
    ):
        if len(groups) > 1:
            details = (f"{key} for {format_truncated_list(groups[key], 3)}" for key in groups)
            warning = f"the cohort's features mix {difference}, which may act as a batch effect"
            hint = f"To make them uniform, run `wsitool embed` on the slides with {options}"
            log.warning("%s: %s. %s", warning, "; ".join(details), hint)
