"""The HTML page of `qc`, with one sortable card per slide."""

import polars as pl

from wsitool.heatmaps.slide_list import GENERATOR_TAG, quote_filename
from wsitool.quality.concerns import CONCERN_KINDS
from wsitool.quality.overlay import LEGEND_COLORS
from wsitool.quality.record import OVERLAY_SUFFIX
from wsitool.utils.templating import render_page

SORT_KEYS = {
    "score": "concern",
    "slide_id": "name",
    "scanner": "scanner",
    "mpp": "µm per pixel",
    "tissue_mm2": "tissue area",
    "fragments": "fragments",
    "ink": "ink",
    "blurred": "blur",
    "sharpness": "sharpness",
    "folded": "folds",
    "stain_strength": "stain strength",
    "mask_doubt": "mask doubt",
}


def render_quality_page(table: pl.DataFrame) -> bytes:
    slides = [(row, quote_filename(row["slide_id"] + OVERLAY_SUFFIX)) for row in table.to_dicts()]
    serious_kinds = [name for name, kind in CONCERN_KINDS.items() if kind.is_serious]
    is_serious = table["concern_kinds"].list.eval(pl.element().is_in(serious_kinds)).list.any()
    return render_page(
        "qc.html",
        generator_tag=GENERATOR_TAG,
        slides=slides,
        serious_count=is_serious.sum(),
        minor_count=(~is_serious & (table["score"] > 0)).sum(),
        concern_kinds=CONCERN_KINDS,
        keys=SORT_KEYS,
        legend=LEGEND_COLORS,
    )
