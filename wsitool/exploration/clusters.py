"""k-means clusters of a cohort's tiles: fitted on a sample, then assigned slide by slide."""

import logging
from collections import defaultdict
from itertools import chain
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans

from wsitool.errors import InputError, format_error
from wsitool.exploration.bags import BagReader
from wsitool.exploration.geometry import Standardizer, fit_pca
from wsitool.exploration.vectors import CohortVectors, Vectors
from wsitool.models.kmeans import RESTART_COUNT, count_distinct_rows
from wsitool.slides.level import Pixels

log = logging.getLogger(__name__)

COMPONENT_COUNT = 32
EXAMPLE_COUNT, EXAMPLE_SIZE = 8, 224  # example tiles per cluster, and their width in pixels


class TileClusters(NamedTuple):
    """Clusters in descending order of their mean fraction of a slide's tiles."""

    fractions: Vectors  # [slides, clusters]
    examples: list[list[tuple[str, Pixels]]]  # for each cluster, slide IDs and tile images


class _ExampleCandidate(NamedTuple):
    rank: int  # by distance within the slide; sorting by it first spreads examples over slides
    squared_distance: float
    slide_id: str
    tile_index: int


def cluster_tiles(
    bags: BagReader, cohort: CohortVectors, cluster_count: int, seed: int
) -> TileClusters:
    """Fit up to `cluster_count` clusters on `cohort.tile_sample`; assign every tile of `bags`."""
    standardizer = Standardizer.fit(cohort.tile_sample)
    z_scores = standardizer.transform(cohort.tile_sample)
    cluster_count = min(cluster_count, count_distinct_rows(cohort.tile_sample))
    principal_axes = np.ascontiguousarray(fit_pca(z_scores, COMPONENT_COUNT, seed).components_.T)
    kmeans = KMeans(cluster_count, n_init=RESTART_COUNT, random_state=seed).fit(
        z_scores @ principal_axes
    )
    centers, fractions = (
        kmeans.cluster_centers_,
        np.zeros((len(cohort.vectors), cluster_count), np.float32),
    )
    candidates: list[list[_ExampleCandidate]] = [[] for _ in centers]
    with bags.pipeline.progress.task("cluster", len(fractions), "slides") as advance:
        for index, (slide_id, scales, has_pixels) in enumerate(bags.reread_bags(cohort.slide_ids)):
            points = standardizer.transform(scales[0].values) @ principal_axes
            squared_distances = (points**2).sum(1)[:, None] - 2 * points @ centers.T
            squared_distances += (centers**2).sum(1)
            clusters = squared_distances.argmin(1)
            fractions[index] = np.bincount(clusters, minlength=cluster_count) / len(clusters)
            for cluster in np.unique(clusters) if has_pixels else ():
                distances = np.where(clusters == cluster, squared_distances[:, cluster], np.inf)
                nearest = _list_nearest_tiles(slide_id, distances)
                candidates[cluster] = sorted(candidates[cluster] + nearest)[:EXAMPLE_COUNT]
            advance(1)
    order = np.argsort(-fractions.mean(0), kind="stable")
    examples = _read_examples(bags, [candidates[cluster] for cluster in order])
    return TileClusters(fractions[:, order], examples)


def _list_nearest_tiles(slide_id: str, squared_distances: Vectors) -> list[_ExampleCandidate]:
    return [
        _ExampleCandidate(rank, squared_distances[index], slide_id, index)
        for rank, index in enumerate(np.argsort(squared_distances)[:EXAMPLE_COUNT].tolist())
        if squared_distances[index] < np.inf
    ]


def _read_examples(
    bags: BagReader, clusters: list[list[_ExampleCandidate]]
) -> list[list[tuple[str, Pixels]]]:
    """Read the candidates' images, opening each slide once. Skip slides that cannot be read."""
    candidates_by_slide = defaultdict(list)
    for candidate in chain(*clusters):
        candidates_by_slide[candidate.slide_id].append(candidate)
    images: dict[_ExampleCandidate, Pixels] = {}
    for slide_id, candidates in candidates_by_slide.items():
        indices = [candidate.tile_index for candidate in candidates]
        try:
            tiles = bags.read_tile_images(slide_id, indices, EXAMPLE_SIZE)
            images.update(zip(candidates, tiles, strict=True))
        except (InputError, OSError) as error:
            log.warning("%s: cannot read example tiles: %s", slide_id, format_error(error))
    return [[(key.slide_id, images[key]) for key in keys if key in images] for keys in clusters]
