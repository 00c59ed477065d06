"""Links from a case in the report to the heatmaps that show the same prediction."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import HEATMAP_SUFFIXES
from wsitool.artifacts.prediction_table import build_prediction_table
from wsitool.errors import InputError
from wsitool.evaluation.prediction_sets import PredictionSet
from wsitool.evaluation.report.formatting import HeatmapLink
from wsitool.heatmaps.slide_list import quote_filename

LINKED_FORMATS = "html", "png"  # in order of preference
SCORE_TOLERANCE = 0.01  # a heatmap's scores may have been computed on another device


@dataclass(frozen=True)
class HeatmapFinder:
    heatmap_directories: Sequence[Path]
    report_directory: Path

    def find_links(self, source: PredictionSet, slide_ids: Sequence[str]) -> list[HeatmapLink]:
        """Return a link for each slide that is in a bag with one of `slide_ids`.

        Skip the slides that have no heatmap of the prediction in `source`.
        """
        return [
            HeatmapLink(slide_id, quote_filename(os.path.relpath(path, self.report_directory)))
            for index in dict.fromkeys(source.row_index_by_slide[key] for key in slide_ids)
            for slide_id in source.bag_slide_ids[index]
            if (path := self._find_path(slide_id, source.table.row(index, named=True)))
        ]

    def _find_path(self, slide_id: str, row: dict[str, Any]) -> Path | None:
        names = [slide_id + HEATMAP_SUFFIXES[name] for name in LINKED_FORMATS]
        paths = (directory / name for name in names for directory in self.heatmap_directories)
        return next((path for path in paths if _matches_prediction(path, row)), None)


def _matches_prediction(path: Path, row: dict[str, Any]) -> bool:
    """Return whether the heatmap at `path` has the model and scores of the table's `row`.

    A matching file name is not enough, since the heatmap may come from another model or cohort.
    """
    with suppress(InputError, OSError):
        if path.is_file() and (header := read_header(path)).prediction:
            heatmap_row = build_prediction_table([header]).row(0, named=True)
            return heatmap_row["model"] == row.get("model") and all(
                math.isclose(value, row[column], rel_tol=SCORE_TOLERANCE, abs_tol=SCORE_TOLERANCE)
                for column, value in heatmap_row.items()
                if isinstance(value, float) and isinstance(row.get(column), float)
            )
    return False
