"""The areas of a slide's tissue classes, and their columns in `predictions.parquet`."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

AREA_PREFIX, FRACTION_PREFIX, PERCENT_PREFIX = "area_mm2_", "area_fraction_", "tumor_percent_"
CLASSIFIED_COLUMN = "classified_fraction"
LENGTH_COLUMNS = "tumor_length_mm", "core_tumor_lengths_mm", "core_lengths_mm"
GLEASON_CLASS_PATTERN = re.compile(
    r"(gleason[ _-]*(pattern|grade)?|pattern|gp)[ _-]*[345]([\W_]*[a-z]+)*|g[345]", re.IGNORECASE
)


class Core(msgspec.Struct, frozen=True):
    """A needle biopsy core. `row` and `column` index its leftmost cell in the class map."""

    length_mm: float
    tumor_length_mm: float
    row: int
    column: int


class TissueAreas(msgspec.Struct, frozen=True):
    """The result of a tile classifier for one slide."""

    fractions: dict[str, float]  # each class's fraction of the classified area, in class order
    background: str | None  # the class that means no lesion, if there is one
    tile_count: int
    total_mm2: float | None = None  # the classified area; None if the scale is unknown
    classified_fraction: float | None = None  # classified area ÷ tissue area; None without a mask
    cores: list[Core] | None = None  # None without Gleason classes, or if the scale is unknown

    @property
    def areas_mm2(self) -> dict[str, float | None]:
        total = self.total_mm2
        return {name: total and total * fraction for name, fraction in self.fractions.items()}

    @property
    def tumor_percentages(self) -> dict[str, float | None]:
        """Each Gleason class's percentage of the tumor area; None if there is no tumor."""
        fractions = {name: self.fractions[name] for name in find_gleason_classes(self.fractions)}
        total = sum(fractions.values())
        return {name: 100 * value / total if total else None for name, value in fractions.items()}


def find_gleason_classes(classes: Iterable[str]) -> list[str]:
    """Return the `classes` that name a Gleason pattern, such as `Gleason3` or `GP4 cribriform`.

    A name such as `G3` can also mean a tumor grade. Such names count as patterns only if `classes`
    has at least two of them, and has neither `G1` nor `G2`.
    """
    names = list(classes)
    short_names = {name.upper() for name in names if re.fullmatch(r"[Gg]\d", name)}
    has_patterns = short_names.isdisjoint({"G1", "G2"}) and len(short_names) > 1
    patterns = filter(GLEASON_CLASS_PATTERN.fullmatch, names)
    return [name for name in patterns if has_patterns or name.upper() not in short_names]


def is_numeric_area_column(name: str) -> bool:
    has_prefix = name.startswith((AREA_PREFIX, FRACTION_PREFIX, PERCENT_PREFIX))
    return has_prefix or name in (CLASSIFIED_COLUMN, LENGTH_COLUMNS[0])


def build_area_columns(slides: Sequence[TissueAreas]) -> dict[str, Any]:
    """Return the columns for one slide, or for the total of a patient's `slides`."""
    if not slides:
        return {}
    areas = _sum_areas(slides)
    columns: dict[str, Any] = {AREA_PREFIX + name: area for name, area in areas.areas_mm2.items()}
    columns |= {FRACTION_PREFIX + name: fraction for name, fraction in areas.fractions.items()}
    columns[CLASSIFIED_COLUMN] = areas.classified_fraction
    if percentages := areas.tumor_percentages:
        columns |= {PERCENT_PREFIX + name: value for name, value in percentages.items()}
        columns |= dict.fromkeys(LENGTH_COLUMNS)
    if (cores := areas.cores) is not None:
        lengths = (
            sum((core.tumor_length_mm for core in cores), 0.0),
            ";".join(f"{core.tumor_length_mm:.2f}" for core in cores),
            ";".join(f"{core.length_mm:.2f}" for core in cores),
        )
        columns.update(zip(LENGTH_COLUMNS, lengths, strict=True))
    return columns


def split_area_columns(rows: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], ...]:
    """Split prediction `rows` into three tables, each a list of rows.

    The tables have the columns unrelated to area, the areas with one row per slide and class, and
    the `LENGTH_COLUMNS`.
    """
    prediction_rows, class_rows, length_rows = [], [], []
    prefixes = AREA_PREFIX, FRACTION_PREFIX, PERCENT_PREFIX
    for row in rows:
        key = {"slide_id": row["slide_id"]}
        names = [
            name for name in row if not (is_numeric_area_column(name) or name in LENGTH_COLUMNS)
        ]
        prediction_rows.append({name: row[name] for name in names})
        used_prefixes = [
            prefix for prefix in prefixes if any(name.startswith(prefix) for name in row)
        ]
        for name in (
            name.removeprefix(AREA_PREFIX) for name in row if name.startswith(AREA_PREFIX)
        ):
            values = {prefix.rstrip("_"): row.get(prefix + name) for prefix in used_prefixes}
            class_rows.append(key | {"class": name} | values)
        if LENGTH_COLUMNS[0] in row:
            length_rows.append(key | {name: row[name] for name in LENGTH_COLUMNS})
    return prediction_rows, class_rows, length_rows


def _sum_areas(slides: Sequence[TissueAreas]) -> TissueAreas:
    """Combine the areas of `slides`, with a weighted mean of their class fractions.

    Each slide's weight is its area, or its tile count if any slide's scale is unknown.
    """
    if len(slides) == 1:
        return slides[0]
    has_scale = all(slide.total_mm2 for slide in slides)
    weights = [(has_scale and slide.total_mm2) or slide.tile_count for slide in slides]
    pairs, total = list(zip(slides, weights, strict=True)), sum(weights)
    fractions = {
        name: sum(slide.fractions[name] * weight for slide, weight in pairs) / total
        for name in slides[0].fractions
    }
    mask_areas = [
        weight / fraction for slide, weight in pairs if (fraction := slide.classified_fraction)
    ]
    has_cores = all(slide.cores is not None for slide in slides)
    return TissueAreas(
        fractions,
        slides[0].background,
        sum(slide.tile_count for slide in slides),
        total if has_scale else None,
        total / sum(mask_areas) if len(mask_areas) == len(slides) else None,
        [core for slide in slides for core in slide.cores or ()] if has_cores else None,
    )
