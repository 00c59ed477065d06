"""The HTML page of `explore`: the cohort map, probes, outliers and tile clusters."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wsitool.artifacts.index_page import write_index_page
from wsitool.artifacts.records import Json
from wsitool.exploration.analysis import CohortAnalysis
from wsitool.exploration.clusters import TileClusters
from wsitool.exploration.geometry import OUTLIER_NEIGHBOR_COUNT
from wsitool.exploration.probe import FOLD_COUNT, MIN_PATIENT_COUNT
from wsitool.heatmaps.deep_zoom import encode_jpeg

OUTLIER_COUNT = 10
TOP_SLIDE_COUNT = 3  # slides listed per cluster: those with the largest fraction of tiles in it


def write_exploration_page(
    directory: Path, analysis: CohortAnalysis, model_id: str | None, failures: Mapping[str, str]
) -> None:
    """Write `directory/index.html`. `model_id` is None if no model pooled the tile features."""
    outlier_scores, fractions = analysis.neighbors.outlier_scores, analysis.clusters.fractions
    is_slide_level = max(analysis.cohort.tile_counts) == 1
    cluster_names = [f"cluster {index + 1}" for index in fractions.argmax(1)]
    coloring_columns: list[tuple[str, Sequence[Any]]] = [
        *analysis.columns.values.items(),
        ("cluster" if is_slide_level else "commonest tile cluster", cluster_names),
        ("outlier score", outlier_scores.astype(float).round(2).tolist()),
    ]
    if not is_slide_level:
        coloring_columns.append(("tiles", list(map(float, analysis.cohort.tile_counts))))
    write_index_page(
        directory,
        "explore.html",
        analysis=analysis,
        is_slide_level=is_slide_level,
        model_id=model_id,
        failures=failures,
        patient_count=len(set(analysis.columns.patient_ids)),
        fold_count=FOLD_COUNT,
        min_patient_count=MIN_PATIENT_COUNT,
        neighbor_count=min(OUTLIER_NEIGHBOR_COUNT, len(outlier_scores) - 1),
        outlier_indices=np.argsort(-outlier_scores, kind="stable")[:OUTLIER_COUNT].tolist(),
        clusters=[_describe_cluster(analysis.clusters, i) for i in range(fractions.shape[1])],
        plot_data={
            "slideIds": analysis.cohort.slide_ids,
            "patientIds": analysis.columns.patient_ids,
            "coordinates": _scale_to_unit_square(analysis.coordinates).round(4).tolist(),
            "neighborIndices": analysis.neighbors.indices.tolist(),
            "colorings": [_build_coloring(name, values) for name, values in coloring_columns],
        },
    )


def _build_coloring(name: str, values: Sequence[Any]) -> Json:
    """Return the data with which the page colors the slides by `values`.

    Numeric `values` come with their 1st and 99th percentiles as the color range. Other `values` are
    replaced by indices into `groups`, the (value, count) pairs in descending order of count.
    """
    if numbers := [value for value in values if isinstance(value, float)]:
        return {"name": name, "values": values, "range": np.percentile(numbers, [1, 99]).tolist()}
    groups = Counter(filter(None, values)).most_common()
    group_indices = {group: index for index, (group, _) in enumerate(groups)}
    return {"name": name, "values": list(map(group_indices.get, values)), "groups": groups}


def _scale_to_unit_square(coordinates: np.ndarray) -> np.ndarray:
    centered = coordinates.astype(float) - (coordinates.min(0) + coordinates.max(0)) / 2
    return np.asarray(0.5 + centered / np.ptp(coordinates, axis=0).max())


def _describe_cluster(clusters: TileClusters, cluster_index: int) -> Json:
    fractions = clusters.fractions[:, cluster_index]
    top_indices = np.argsort(-fractions, kind="stable")[:TOP_SLIDE_COUNT].tolist()
    return {
        "mean_fraction": fractions.mean(),
        "slide_count": np.count_nonzero(fractions),
        "top_slides": [(index, fractions[index]) for index in top_indices if fractions[index]],
        "examples": [
            (slide_id, base64.b64encode(encode_jpeg(np.ascontiguousarray(pixels), 80)).decode())
            for slide_id, pixels in clusters.examples[cluster_index]
        ],
    }
