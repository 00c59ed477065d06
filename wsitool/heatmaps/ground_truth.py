"""The ground truth that is shown with a heatmap: true labels and annotated lesions."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.header import Header
from wsitool.artifacts.prediction import format_column_name
from wsitool.artifacts.prediction_table import PREDICTIONS_FILE, get_slide_ids, read_predictions
from wsitool.errors import InputError, format_truncated_list

if TYPE_CHECKING:
    from wsitool.artifacts.lesions import LesionReader

log = logging.getLogger(__name__)

TRUTH_SETTING = "truth"  # key in a heatmap's header settings; maps each target to its true label
TRUTH_COLUMNS = "label", "true_value", "time", "event"


class LesionAnnotation(NamedTuple):
    mask: NDArray[np.bool_] | None  # spans level 0; None if there is no lesion to outline
    note: str | None  # the reason why `mask` is None, if annotations were requested


NO_ANNOTATION = LesionAnnotation(None, None)


class GroundTruthReader:
    """Reads the true labels that `train` stores for held-out slides, once per directory."""

    def __init__(self) -> None:
        self._rows_by_directory: dict[Path, dict[str, dict[str, Any]]] = {}

    def read_labels(self, attention_path: Path, header: Header) -> dict[str, str] | None:
        """Return the slide's true label for each target as text, or None if it has none."""
        row = self._read_row(attention_path, header.slide.id)
        results, labels = header.prediction.target_predictions if header.prediction else [], {}
        for target in (result.target for result in results):
            columns = (format_column_name(target, name, len(results) > 1) for name in TRUTH_COLUMNS)
            if label := _format_label(*map(row.get, columns)):
                labels[target] = label
        return labels or None

    def read_patient_id(self, attention_path: Path, slide_id: str) -> str:
        """Return the patient id of a held-out slide, or "" for any other slide."""
        return self._read_row(attention_path, slide_id).get("patient_id") or ""

    def _read_row(self, attention_path: Path, slide_id: str) -> dict[str, Any]:
        if (directory := attention_path.parent) not in self._rows_by_directory:
            self._rows_by_directory[directory] = _read_rows_by_slide(directory / PREDICTIONS_FILE)
        return self._rows_by_directory[directory].get(slide_id, {})


def _read_rows_by_slide(path: Path) -> dict[str, dict[str, Any]]:
    if not path.exists() or "split" not in (table := read_predictions(path)).columns:
        return {}
    bags = zip(get_slide_ids(table), table.iter_rows(named=True), strict=True)
    return {slide_id: row for slide_ids, row in bags for slide_id in slide_ids}


def _format_label(
    label: str | None, value: float | None, time: float | None, event: bool | None
) -> str | None:
    if value is not None:
        return f"{value:g}"
    return label if time is None else f"{'event' if event else 'censored'} at {time:g}"


def load_lesions(reader: LesionReader | None, header: Header) -> LesionAnnotation:
    """Read the slide's annotated lesions. `reader` is None without `--annotations`."""
    if reader is None:
        return NO_ANNOTATION
    if not header.has_slide:
        raise InputError("--annotations needs the slide; give both it and its features as inputs")
    slide_id, files = header.slide.whole_slide_id, reader.files
    if (path := files.find_file(slide_id)) is None:
        log.info("%s: %s has no annotation file named after this slide", slide_id, files.path)
        return LesionAnnotation(None, "Not annotated: this slide has no annotation file.")
    mask, classes = reader.read_mask(path, header.slide)
    if mask.any():
        return LesionAnnotation(mask, None)
    if classes:
        class_list = format_truncated_list(map(repr, classes))
        log.info("%s: none of its annotation classes is a lesion: %s", slide_id, class_list)
    return LesionAnnotation(None, "Annotated: its annotation file marks no lesion.")
