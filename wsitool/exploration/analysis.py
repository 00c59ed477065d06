"""The complete analysis of a cohort, and its output tables."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import polars as pl

from wsitool.artifacts.kinds import parse_file_name
from wsitool.artifacts.names import SlideIdIndex
from wsitool.errors import UsageError, format_truncated_list
from wsitool.exploration import geometry
from wsitool.exploration.bags import BagReader
from wsitool.exploration.clusters import TileClusters, cluster_tiles
from wsitool.exploration.metadata import MetadataColumns
from wsitool.exploration.probe import MAX_COMPONENT_COUNT, ProbeResult, probe_column
from wsitool.exploration.vectors import CohortVectors, Vectors
from wsitool.options import commands

PROBE_SCHEMA = {  # the fields of ProbeResult in order, and then its verdict
    "column": pl.String,
    **dict.fromkeys(("slides", "patients", "classes", "left_out"), pl.Int64),
    "metric": pl.String,
    **dict.fromkeys(("value", "low", "high", "chance"), pl.Float64),
    "verdict": pl.String,
}


class CohortAnalysis(NamedTuple):
    cohort: CohortVectors
    columns: MetadataColumns
    neighbors: geometry.SlideNeighbors
    projection_method: str
    coordinates: Vectors  # [slides, 2]
    probes: list[ProbeResult]
    clusters: TileClusters

    def to_slide_table(self) -> pl.DataFrame:
        slide_ids = self.cohort.slide_ids
        columns = {
            "slide_id": slide_ids,
            "patient_id": self.columns.patient_ids,
            "tiles": self.cohort.tile_counts,
            "vector": self.cohort.vectors,
            "x": self.coordinates[:, 0],
            "y": self.coordinates[:, 1],
            "nearest": [[slide_ids[index] for index in row] for row in self.neighbors.indices],
            "nearest_distance": self.neighbors.distances,
            "outlier_score": self.neighbors.outlier_scores,
            "cluster_shares": self.clusters.fractions,
        }
        return pl.DataFrame(columns)

    def to_column_table(self) -> pl.DataFrame:
        rows = [(*probe, probe.verdict) for probe in self.probes]
        return pl.DataFrame(rows, PROBE_SCHEMA, orient="row")


def analyze_cohort(
    bags: BagReader, cohort: CohortVectors, columns: MetadataColumns, options: commands.Explore
) -> CohortAnalysis:
    """Cluster the tiles, project the slides to 2-D, and find each slide's nearest neighbors.

    Also measure how well a linear probe predicts each of `columns` from the slide vectors.
    """
    z_scores, seed = geometry.standardize_vectors(cohort.vectors), options.seed
    components = geometry.fit_pca(z_scores, MAX_COMPONENT_COUNT, seed).transform(z_scores)
    clusters, probes = cluster_tiles(bags, cohort, options.clusters, seed), []
    step_count = 1 + len(columns.values)
    with bags.pipeline.progress.task("map and columns", step_count, "steps") as advance:
        method, coordinates = geometry.project_to_2d(components, seed)
        advance(1)
        for name, values in columns.values.items():
            probes.append(probe_column(name, values, components, columns.sampling_units, seed))
            advance(1)
    neighbors = geometry.find_neighbors(z_scores, options.neighbours)
    return CohortAnalysis(cohort, columns, neighbors, method, coordinates, probes, clusters)


def resolve_slide_id(query: str, slide_ids: Collection[str]) -> str:
    """Return the one ID that matches `query`, which is an ID or the name of a slide's file."""
    index = SlideIdIndex(slide_ids)
    matches = index.find_matches(query) or index.find_matches(parse_file_name(Path(query))[0])
    if len(matches) != 1:
        raise UsageError(
            f"--like {query} names {len(matches) or 'none'} of the slides; "
            f"their ids look like {format_truncated_list(matches or slide_ids, 3)}"
        )
    return matches[0]


def find_similar_slides(
    slide_id: str, cohort: CohortVectors, columns: MetadataColumns, count: int
) -> pl.DataFrame:
    """Return the `count` nearest neighbors of `slide_id`, with their distances and metadata."""
    neighbors = geometry.find_neighbors(geometry.standardize_vectors(cohort.vectors), count)
    indices = neighbors.indices[row := cohort.slide_ids.index(slide_id)]
    table = {
        "slide_id": [cohort.slide_ids[index] for index in indices],
        "distance": neighbors.distances[row].tolist(),
        "patient_id": [columns.patient_ids[index] for index in indices],
    }
    for name, values in columns.values.items():
        table.setdefault(name, [values[index] for index in indices])
    return pl.DataFrame(table)
