"""The division of one slide's tissue into named regions, and of its tiles among them."""

import logging
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.records import compute_digest, to_json
from wsitool.artifacts.versions import ALGORITHM_VERSIONS
from wsitool.errors import InputError, format_truncated_list
from wsitool.recipes import MaskRecipe, TilingRecipe
from wsitool.slides.identity import Region, SlideInfo
from wsitool.tissue.fragments import LabelImage, label_fragments
from wsitool.tissue.grid import TileGrid, build_tile_grids, find_related_tiles
from wsitool.tissue.microarray import IrregularGridError, fit_microarray
from wsitool.tissue.morphology import BinaryImage
from wsitool.tissue.round_cores import find_round_cores
from wsitool.utils.cache import get_entry_path, get_or_compute

log = logging.getLogger(__name__)

LAYOUT_VERSION = 3  # increment it if a change gives other regions, to invalidate the cache
DIGEST_PRECISION_UM = 250  # a smaller shift of a region does not change the layout's digest
MAX_NEIGHBOR_FRACTION = 0.1  # of the tissue in a region's finest tiles; more gives a warning


class RegionLayout(msgspec.Struct, frozen=True):
    """A slide's regions. Together they cover its tissue mask, and they do not overlap."""

    names: tuple[str, ...]
    shape: tuple[int, int]  # of the mask
    compressed_labels: bytes
    digest: str
    last_position: str | None
    notes: tuple[str, ...]  # what the user must check in the overview
    # The mask's recipe, and what its computation adds to a header.
    mask_recipe: MaskRecipe = MaskRecipe()
    damaged_block_count: int = 0
    mask_doubts: tuple[str, ...] = ()

    @property
    def regions(self) -> list[Region]:
        count = len(self.names)
        return [Region(name, count, self.digest, self.last_position) for name in self.names]

    def decode_labels(self) -> LabelImage:
        """Return labels [rows, columns] that span level 0. `names[i]` has the label `i + 1`."""
        return np.frombuffer(zlib.decompress(self.compressed_labels), np.int32).reshape(self.shape)

    def get_label(self, region: Region | None) -> int:
        """Return the label of `region`. Raise InputError if it belongs to another layout."""
        if region is None or region.layout_digest != self.digest:
            raise InputError(
                "the slide now has other regions than when this one was made; give only the slide "
                "as the input, with --split-regions"
            )
        return self.names.index(region.name) + 1

    def build_grids(self, slide: SlideInfo, tiling: TilingRecipe) -> list[TileGrid]:
        """Return the tiles of `slide.region` at each scale, finest first.

        Each finest tile of the whole slide belongs to the one region that covers the most of it.
        A coarser tile belongs to every region that has a finest tile in it.
        """
        label = self.get_label(slide.region)
        grids, tile_labels, neighbor_areas, tissue_areas = _label_tiles(
            self, replace(slide, id="", region=None), tiling
        )
        if not (is_in_region := tile_labels == label).any():
            raise InputError(
                f"no tile at {grids[0].mpp:g} mpp that is {tiling.min_tissue:.0%} tissue lies in "
                "this region; lower --min-tissue or use smaller tiles"
            )
        fraction = neighbor_areas[is_in_region].sum() / max(tissue_areas[is_in_region].sum(), 1)
        if fraction > MAX_NEIGHBOR_FRACTION:
            log.warning(
                "%s: %.0f%% of the tissue in its tiles at %g mpp belongs to other regions; use "
                "smaller tiles (--size, --mpp)",
                slide.id, 100 * fraction, grids[0].mpp,
            )  # fmt: skip
        finest_grid = grids[0].select_tiles(is_in_region)
        return [
            grid.select_tiles(find_related_tiles(grid, finest_grid, slide, tiling))
            for grid in grids
        ]


class _LabeledTiles(NamedTuple):
    grids: list[TileGrid]  # of the whole slide, finest first
    labels: NDArray[np.int64]  # [n]: the most frequent label in each finest tile
    neighbor_areas: NDArray[np.int64]  # [n]: the mask pixels in it that have another label
    tissue_areas: NDArray[np.int64]  # [n]: the mask pixels in it that have any label


@lru_cache(8)  # a slide's regions are processed consecutively
def _label_tiles(layout: RegionLayout, slide: SlideInfo, tiling: TilingRecipe) -> _LabeledTiles:
    labels = layout.decode_labels()
    grids = build_tile_grids(labels > 0, slide, tiling)
    scale = np.divide(layout.shape[::-1], (slide.width, slide.height))
    starts = np.floor(grids[0].coordinates * scale).astype(int)
    ends = np.ceil((grids[0].coordinates + grids[0].size) * scale).astype(int)
    rows = []
    for left, top, right, bottom in np.hstack([starts, ends]).tolist():
        areas = np.bincount(labels[top:bottom, left:right].ravel(), minlength=2)[1:]
        rows.append((areas.argmax() + 1, areas.sum() - areas.max(), areas.sum()))
    return _LabeledTiles(grids, *np.array(rows).T)


def compute_layout(mask: BinaryImage, slide: SlideInfo) -> RegionLayout:
    """Divide `mask`, which spans level 0, by annotation, by grid position or by fragment."""
    from scipy import ndimage

    mpp, names, last_position = slide.mpp * slide.width / mask.shape[1], list[str](), None
    if slide.regions:
        labels, names, notes = _divide_by_annotations(mask, slide)
    if not names:  # also if the annotations only mark exclusions
        labels, names, last_position, notes = _divide_by_position(mask, mpp)
    centers = [
        [round((part.start + part.stop) / 2 * mpp / DIGEST_PRECISION_UM) for part in window]
        for window in ndimage.find_objects(labels)
    ]
    content, digest = zlib.compress(labels.tobytes(), 3), compute_digest([names, centers], 8)
    shape = mask.shape[0], mask.shape[1]
    return RegionLayout(tuple(names), shape, content, digest, last_position, tuple(notes))


def load_layout(
    slide: SlideInfo, recipe: MaskRecipe, compute: Callable[[], RegionLayout]
) -> RegionLayout:
    """Return the slide's layout from the user's cache, or else from `compute`.

    Without the cache, a rerun would have to compute the mask to learn its outputs' names.
    """
    versions = LAYOUT_VERSION, ALGORITHM_VERSIONS["mask"]
    settings = to_json(replace(recipe, split_regions=True))
    key = slide.content_hash, slide.mpp, slide.regions_sha256, settings, versions
    layout: RegionLayout = get_or_compute(
        get_entry_path("regions", key),
        lambda: msgspec.json.encode(compute()).decode(),
        partial(msgspec.json.decode, type=RegionLayout),
    )
    return layout


def _divide_by_annotations(
    mask: BinaryImage, slide: SlideInfo
) -> tuple[LabelImage, list[str], list[str]]:
    """Return the labels and names of the annotations that contain tissue, and the notes."""
    from wsitool.artifacts.annotation_regions import label_annotations

    labels, all_names = label_annotations(slide, (mask.shape[0], mask.shape[1]))
    labels *= mask
    has_tissue = np.bincount(labels[mask], minlength=len(all_names) + 1)[1:] > 0
    names = [name for name, is_kept in zip(all_names, has_tissue, strict=True) if is_kept]
    empty_names = format_truncated_list(set(all_names) - set(names))
    notes = [f"these annotations contain no tissue: {empty_names}"] if empty_names else []
    return np.append(0, has_tissue.cumsum()).astype(np.int32)[labels], names, notes


def _divide_by_position(
    mask: BinaryImage, mpp: float
) -> tuple[LabelImage, list[str], str, list[str]]:
    """Return the labels, names, last position and notes of the array's cores or the fragments."""
    if cores := find_round_cores(mask, mpp):
        try:
            return fit_microarray(cores)
        except IrregularGridError as error:
            labels = cores.label_cores()
            notes = [
                f"its {labels.max()} cores are numbered, and have no grid positions, because "
                f"{error}. To name them, annotate them and give --regions"
            ]
    else:
        labels, notes = label_fragments(mask, mpp), []
    names = [str(number + 1) for number in range(labels.max())]
    return labels, names, names[-1], notes
