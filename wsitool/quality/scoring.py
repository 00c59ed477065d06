"""The cohort's quality table: each slide's concerns and score, sorted worst first."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.artifacts.failures import Failure
from wsitool.artifacts.header import Header
from wsitool.errors import format_truncated_list
from wsitool.quality.concerns import Concern
from wsitool.quality.record import SlideQuality
from wsitool.quality.signature import find_duplicates

TABLE_SCHEMA = {
    "slide_id": pl.String(),
    "score": pl.Float64(),
    "concerns": pl.List(pl.String()),
    "concern_kinds": pl.List(pl.String()),
    "failure": pl.String(),
    "scanner": pl.String(),
    "mpp": pl.Float64(),
    "width": pl.Int64(),
    "height": pl.Int64(),
    "tissue_mm2": pl.Float64(),
    "fragments": pl.Int64(),
    **dict.fromkeys(("ink", "ink_mm2", "blurred", "sharpness", "folded"), pl.Float64()),
    "stain_colour": pl.String(),
    "stain_strength": pl.Float64(),
    "mask_doubt": pl.Float64(),
    "damaged_tiles": pl.Int64(),
    **dict.fromkeys(("coverslip_edge_mm", "second_stain_mm2"), pl.Float64()),
    "duplicates": pl.List(pl.String()),
    "path": pl.String(),
}
MAX_INK_FRACTION, MAX_BLURRED_FRACTION, MAX_FOLDED_FRACTION = 0.01, 0.1, 0.02  # of the tissue
MAX_INK_MM2 = 0.1
MAX_DUPLICATE_AREA_RATIO = 1.1  # larger / smaller tissue area
MIN_COHORT_SIZE = 5
OUTLIER_Z_SCORE = 3.5  # robust standard deviations from the cohort's median
MAD_TO_STD = 1.4826  # converts a normal distribution's median absolute deviation to its std

QualityRow = dict[str, Any]


def build_quality_table(
    headers: Sequence[Header], signatures: NDArray[np.int8], failures: Sequence[Failure]
) -> pl.DataFrame:
    """Build one row per header and per failure. `signatures[i]` [32, 32] is for `headers[i]`."""
    rows = list(map(_build_row, headers))
    for first, second in sorted(set(find_duplicates(signatures))):
        if any(_is_deleted(headers[index].slide.path) for index in (first, second)):
            continue
        area_ratio = rows[first]["tissue_mm2"] / rows[second]["tissue_mm2"]
        if 1 / MAX_DUPLICATE_AREA_RATIO < area_ratio < MAX_DUPLICATE_AREA_RATIO:
            rows[first]["duplicates"].append(rows[second]["slide_id"])
    concerns_by_row = [list(_find_defects(*pair)) for pair in zip(rows, headers, strict=True)]
    for index, reason in _find_outliers(rows):
        concerns_by_row[index].append(Concern("outlier", reason))
    for row, concerns in zip(rows, concerns_by_row, strict=True):
        row |= _summarize_concerns(concerns)
    rows += map(_build_failure_row, failures)
    return pl.DataFrame(rows, TABLE_SCHEMA).sort("score", "slide_id", descending=[True, False])


def _summarize_concerns(concerns: Sequence[Concern]) -> QualityRow:
    concerns = sorted(concerns, key=lambda concern: -concern.weight)
    return {
        "score": round(sum(concern.weight for concern in concerns), 3),
        "concerns": [concern.reason for concern in concerns],
        "concern_kinds": [concern.kind for concern in concerns],
    }


def _is_deleted(path: Path) -> bool:
    """Return whether `path` is missing from a directory that exists.

    If the directory is missing too, return False, since its file system may only be unmounted.
    """
    return path.parent.is_dir() and not path.exists()


def _build_row(header: Header) -> QualityRow:
    slide, metrics = header.slide, asdict(SlideQuality.from_header(header))
    row = {"slide_id": slide.id, "mpp": slide.mpp, "width": slide.width, "height": slide.height}
    return row | metrics | {"duplicates": [], "path": _to_valid_text(slide.path)}


def _build_failure_row(failure: Failure) -> QualityRow:
    cause = _to_valid_text(failure.cause)
    row = {"slide_id": failure.slide_id, "path": _to_valid_text(failure.input), "failure": cause}
    return row | _summarize_concerns([Concern("failure", f"failed: {cause}")]) | {"duplicates": []}


def _to_valid_text(value: object) -> str:
    return str(value).encode(errors="replace").decode()  # a path may not be valid UTF-8


def _find_defects(row: QualityRow, header: Header) -> Iterator[Concern]:
    if slide_ids := row["duplicates"]:
        yield Concern("duplicate", f"the same section as {format_truncated_list(slide_ids)}")
    if row["damaged_tiles"]:
        yield Concern("damage", f"damaged: {row['damaged_tiles']} tiles cannot be decoded")
    if (fraction := row["blurred"] or 0) >= MAX_BLURRED_FRACTION:
        yield Concern("blur", f"{fraction:.0%} of the tissue is out of focus", fraction)
    if row["ink"] >= MAX_INK_FRACTION:
        yield Concern("ink", f"{row['ink']:.0%} of the tissue is under ink", row["ink"])
    elif row["ink_mm2"] >= MAX_INK_MM2:
        yield Concern("ink", f"{row['ink_mm2']:.1f} mm² of ink beside the tissue")
    if length := row["coverslip_edge_mm"]:
        yield Concern("coverslip", f"a coverslip edge crosses {length:.1f} mm of the tissue")
    if area := row["second_stain_mm2"]:
        reason = f"a separate section of {area:,.1f} mm² has another stain, and may be a control"
        yield Concern("second-stain", reason)
    if row["folded"] >= MAX_FOLDED_FRACTION:
        yield Concern("fold", f"{row['folded']:.0%} of the tissue is folded", row["folded"])
    for reason in header.mask_doubts:
        yield Concern("mask", f"the tissue mask may be wrong: {reason}", row["mask_doubt"])


def _find_outliers(rows: Sequence[QualityRow]) -> Iterator[tuple[int, str]]:
    """Yield (row index, reason) for each metric that is far from the cohort's median."""

    def get_column(name: str) -> NDArray[np.float64]:
        return np.array([row[name] for row in rows], float)

    densities = np.array([_to_optical_densities(row["stain_colour"]) for row in rows])
    red, green, blue = densities.reshape(-1, 3).T
    total = red + green + blue
    # Each entry: the values, the lower bound of their std, and the wording for low and high values.
    metrics = [
        (np.log(get_column("mpp")), 0.1, "a finer scan", "a coarser scan"),
        (np.log(get_column("tissue_mm2")), 0.3, "much less tissue", None),
        (get_column("sharpness"), 0.03, "less sharp", None),
        (np.log(get_column("stain_strength")), 0.1, "a paler stain", "a darker stain"),
        (red / total, 0.02, "a redder stain", "a bluer stain"),
        (blue / total, 0.02, "a more violet stain", "a browner stain"),
    ]
    for values, min_std, low_text, high_text in metrics:
        if np.isfinite(values).sum() < MIN_COHORT_SIZE:
            continue
        deviations = values - np.nanmedian(values)
        std = max(min_std, MAD_TO_STD * np.nanmedian(np.abs(deviations)))
        for index in np.flatnonzero(np.abs(deviations) > OUTLIER_Z_SCORE * std).tolist():
            if text := high_text if deviations[index] > 0 else low_text:
                yield index, f"{text} than the other slides"


def _to_optical_densities(hex_color: str | None) -> NDArray[np.float64]:
    if hex_color is None:
        return np.full(3, np.nan)
    return np.asarray(np.log(256 / (np.array(list(bytes.fromhex(hex_color[1:]))) + 0.5)))
