"""The sortable, filterable list of slides, used by both `heatmap` and the viewer."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from wsitool.artifacts.failures import Failure
from wsitool.artifacts.files import write_bytes
from wsitool.artifacts.header import Header
from wsitool.artifacts.index_page import INDEX_FILE
from wsitool.artifacts.ownership import is_replaceable
from wsitool.artifacts.prediction import TargetPrediction
from wsitool.artifacts.records import Json
from wsitool.heatmaps.ground_truth import TRUTH_SETTING
from wsitool.heatmaps.prediction_heading import is_patient_prediction
from wsitool.utils.templating import render_page

log = logging.getLogger(__name__)

GENERATOR_TAG = '<meta name="generator" content="wsitool">'
FAILED_FLAG, NO_VERDICT = "failed", "not reviewed"


class SlideListEntry(NamedTuple):
    id: str
    link: str  # URL relative to the list
    header: Header | None  # None for a slide without artifacts


def quote_filename(filename: str) -> str:
    """Percent-encode `filename`, which may contain bytes that are not valid UTF-8."""
    return quote(os.fsencode(filename))


def write_slide_list(directory: Path, content: bytes) -> None:
    """Write `directory/index.html`. If that file exists and is not a slide list, only warn."""
    path, tag = directory / INDEX_FILE, GENERATOR_TAG.encode()
    if is_replaceable(path) and (not path.exists() or tag in path.read_bytes()):
        write_bytes(path, content)
    else:
        log.warning("%s was not written by wsitool as a slide list; move it to get an index", path)


def render_slide_list(
    title: str,
    entries: Sequence[SlideListEntry],
    failures: Sequence[Failure],
    verdicts: Mapping[str, str] | None = None,
) -> bytes:
    """Render the list's HTML. `verdicts` is keyed by slide id, and is None without a review."""
    rows, links = list(map(_build_row, entries)), {entry.id: entry.link for entry in entries}
    failed_ids = {failure.slide_id for failure in failures}
    for row in rows:
        if row["id"] in failed_ids:
            row["flags"] = [FAILED_FLAG, *row["flags"]]
        if verdicts is not None:
            row["verdict"] = verdicts.get(row["id"]) or NO_VERDICT
    data = {
        "slides": rows,
        "slideCount": len(links.keys() | failed_ids),
        "failureCount": len(failed_ids),
        "targets": list(dict.fromkeys(target for row in rows for target in row["predictions"])),
        "flags": sorted({flag for row in rows for flag in row["flags"]}),
        "models": sorted({row["model"] for row in rows} - {None}),
        "verdicts": [],
    }
    if verdicts is not None:
        data["verdicts"] = sorted({NO_VERDICT, *(row["verdict"] for row in rows)})
    content = {"title": title, "data": data, "failures": failures, "links": links}
    return render_page("index.html", generator_tag=GENERATOR_TAG, **content)


def _build_row(entry: SlideListEntry) -> Json:
    header = entry.header
    settings, prediction = (header.settings, header.prediction) if header else ({}, None)
    true_labels = settings.get(TRUTH_SETTING) or {}
    results = prediction.target_predictions if prediction else []
    return {
        "id": entry.id,
        "link": entry.link,
        "predictions": {result.target: _build_fields(result, true_labels) for result in results},
        "flags": prediction.flags if prediction else [],
        "model": settings.get("model"),
        "isPatient": header is not None and is_patient_prediction(header),
    }


def _build_fields(result: TargetPrediction, true_labels: dict[str, str]) -> Json:
    """Return the non-null fields that the slide list shows for one target.

    `confidence` is rounded as it is displayed, so that the page's filters agree with the text.
    """
    probability, true_label = result.probabilities.get(result.label), true_labels.get(result.target)
    fields = {
        "label": result.label,
        "group": None if "value" in result.values else result.label,
        "sortValue": result.values.get("value", result.values.get("risk")),
        "confidence": None if probability is None else round(100 * probability, 1),
        "threshold": result.decision_rule,
        "trueLabel": true_label,
        "isWrong": None
        if probability is None or true_label is None
        else true_label != result.label,
    }
    return {name: value for name, value in fields.items() if value is not None}
