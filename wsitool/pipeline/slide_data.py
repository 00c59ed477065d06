"""One slide's image, mask, tile grids and stain statistics, each read or computed once."""

import copy
import logging
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.tables import read_grids
from wsitool.artifacts.tensors import Features, read_feature_grids, read_mask
from wsitool.errors import InputError
from wsitool.pipeline.external import check_image_available
from wsitool.pipeline.region_layout import RegionLayout, compute_layout, load_layout
from wsitool.pipeline.source import SourceArtifact
from wsitool.pipeline.tile_reader import TileReader, TileReadSpec, check_damaged_fraction
from wsitool.recipes import Interpolation, MaskRecipe, Recipe, StainMethod, TilingRecipe
from wsitool.slides.identity import Box
from wsitool.slides.level import Pixels
from wsitool.slides.slide import Slide
from wsitool.tissue import stain
from wsitool.tissue.empty_mask import explain_empty_mask
from wsitool.tissue.grid import TileGrid, build_tile_grids, find_related_tiles
from wsitool.tissue.ink import PATCH_MPP, PATCH_SIZE
from wsitool.tissue.mask import TissueDetection, find_tissue
from wsitool.tissue.padding import warn_about_padding
from wsitool.tissue.sharpness import SHARPNESS_MPP, is_blurred
from wsitool.utils.parallel import locked_cached_property, map_with_prefetch

log = logging.getLogger(__name__)

MAX_MASK_PIXELS = 200_000_000  # 110 × 110 mm at the default 8 mpp
LOW_RESOLUTION_MPP = 2.0  # 5×; color statistics use this scale, to avoid reading a finer level
STAIN_SAMPLE_SIZE = 100  # tiles


class SlideData:
    """One slide's data for a step, computed on demand from `source` with `recipe`.

    If `info.region` is set, the mask and the tile grids are those of that region.
    """

    def __init__(
        self, source: SourceArtifact, recipe: Recipe, layout: RegionLayout | None = None
    ) -> None:
        self.source, self.recipe, self.info = source, recipe, source.header.slide
        self._mask_recipe = recipe.mask or MaskRecipe()
        self._layout = layout if layout and layout.mask_recipe == self._mask_recipe else None
        self.tiling = recipe.tiling or TilingRecipe()
        # The output header references this dict and this list, so they must be updated in place.
        self.damage, self.mask_doubts = dict(source.header.damage), list(source.header.mask_doubts)
        self.cache: dict[Hashable, Any] = {}  # results that an ensemble's members share
        # For a screened model: feature files of any encoder, from which tiles' rows can be taken.
        self.stored_features: Sequence[SourceArtifact] = ()
        # (mpp, x, y) of each damaged tile; a set, because several models may read one tile.
        self._damaged_tiles: set[tuple[float, int, int]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A slide in a patient's bag is exited several times, and OpenSlide cannot close twice.
        if image := vars(self).pop("image", None):
            image.close()

    @locked_cached_property
    def image(self) -> Slide:
        check_image_available(self.info)
        if not self.info.path.exists():
            raise InputError(
                f"the slide is no longer at {self.info.path}; add its new location to the inputs"
            )
        slide = Slide(self.info.path, self.info.mpp)
        if (orientation := slide.pyramid.orientation) != self.info.orientation:
            slide.close()
            raise InputError(
                f"the stored coordinates ignore the slide's Orientation tag ({orientation}); give "
                "only the slide as the input, with --force"
            )
        return slide

    @locked_cached_property
    def mask_frame(self) -> tuple[tuple[int, int], tuple[slice, slice]]:
        """The mask's shape, and the (row, column) slices of the mask inside the slide's bounds.

        The mask covers all of level 0, including any area outside `info.bounds`.
        """
        info = self.info
        factor = min(1, info.mpp / self._mask_recipe.mpp)
        rows, columns = (max(1, round(size * factor)) for size in (info.height, info.width))
        if rows * columns > MAX_MASK_PIXELS:
            raise InputError(
                f"at {info.mpp:g} mpp the mask would have {rows * columns:,} pixels, over the "
                f"limit of {MAX_MASK_PIXELS:,}; check the slide's resolution, or raise --mask-mpp"
            )

        def to_slice(start: float, length: float, count: int, extent: int) -> slice:
            first = max(0, math.ceil(start * count / extent))
            return slice(first, max(first + 1, int(min(start + length, extent) * count / extent)))

        x, y, width, height = info.bounds
        window = to_slice(y, height, rows, info.height), to_slice(x, width, columns, info.width)
        return (rows, columns), window

    @locked_cached_property
    def overview(self) -> Pixels:
        """The image inside the slide's bounds, uint8 [rows, columns, 3] at the mask's mpp."""
        (rows, columns), (y_slice, x_slice) = self.mask_frame
        step_x, step_y = self.info.width / columns, self.info.height / rows
        width, height = x_slice.stop - x_slice.start, y_slice.stop - y_slice.start
        box = Box(x_slice.start * step_x, y_slice.start * step_y, width * step_x, height * step_y)
        return self.image.read_overview(box, (width, height))

    def compute_mask(self) -> NDArray[np.bool_]:
        """Return the tissue mask, bool [rows, columns], which spans level 0."""
        if self.info.region:
            return np.asarray(
                self.layout.decode_labels() == self.layout.get_label(self.info.region)
            )
        return self._compute_whole_mask()

    @locked_cached_property
    def layout(self) -> RegionLayout:
        """The regions of the whole slide."""
        if self.source.kind is Kind.MASK:
            return self._layout or self._compute_layout()
        layout = self._layout or load_layout(self.info, self._mask_recipe, self._compute_layout)
        if layout.damaged_block_count:
            self.damage["stored_tiles"] = layout.damaged_block_count
        self.mask_doubts[:] = layout.mask_doubts
        return layout

    def _compute_layout(self) -> RegionLayout:
        return copy.replace(
            compute_layout(self._compute_whole_mask(), self.info),
            mask_recipe=self._mask_recipe,
            damaged_block_count=self.damage.get("stored_tiles", 0),
            mask_doubts=tuple(self.mask_doubts),
        )

    def _compute_whole_mask(self) -> NDArray[np.bool_]:
        if self.source.kind is Kind.MASK:
            return read_mask(self.source.path)
        (shape, window), recipe = self.mask_frame, self._mask_recipe
        mask = np.zeros(shape, bool)
        mask[window] = self.tissue.mask
        if block_count := len(self.image.damaged_blocks):
            self.damage["stored_tiles"] = block_count
            damaged_area = block_count * math.prod(self.image.pyramid.levels[0].block_size)
            total_area = damaged_area + mask.mean() * self.info.width * self.info.height
            cause = f"{block_count} stored tiles are damaged"
            check_damaged_fraction(damaged_area / total_area, cause)
        if self.regions is not None and not mask.any():
            raise InputError(f"no tissue lies inside the annotations in {self.info.regions}")
        if not mask.any():
            hint = explain_empty_mask(self.overview, self._overview_mpp, recipe, self.tissue.ink)
            raise InputError(f"no tissue found; {hint}")
        if self.tissue.warning.is_significant:
            self.mask_doubts[:] = [self.tissue.warning.reason]
        return mask

    @locked_cached_property
    def tissue(self) -> TissueDetection:
        """The tissue detected in `overview`, in the overview's pixels."""
        recipe, window = self._mask_recipe, self.mask_frame[1]
        regions = None if self.regions is None else self.regions[window]
        read_detail = self._read_detail if self.info.mpp <= PATCH_MPP else None
        return find_tissue(self.overview, self._overview_mpp, recipe, read_detail, regions)

    @property
    def _overview_mpp(self) -> float:
        return max(self._mask_recipe.mpp, self.info.mpp)

    def _read_detail(self, row: int, column: int) -> Pixels:
        """Read a high-resolution patch centered on pixel (`row`, `column`) of the overview."""
        (rows, columns), (y_slice, x_slice) = self.mask_frame
        size = PATCH_SIZE * PATCH_MPP / self.info.mpp
        x = (x_slice.start + column + 0.5) * self.info.width / columns - size / 2
        y = (y_slice.start + row + 0.5) * self.info.height / rows - size / 2
        return self.image.read_overview(Box(x, y, size, size), (PATCH_SIZE, PATCH_SIZE))

    @locked_cached_property
    def regions(self) -> NDArray[np.bool_] | None:
        """The `--regions` annotations, bool [rows, columns] like the mask, if there are any."""
        if self.info.regions is None:
            return None
        from wsitool.artifacts.annotations import read_regions

        return read_regions(self.info, self.mask_frame[0])

    @locked_cached_property
    def grids(self) -> list[TileGrid]:
        """All the tiles at each scale, even if the source has only selected tiles."""
        source = self.source
        if source.kind is Kind.TILES and not source.is_selection:
            return read_grids(source.path, self.tiling.scales)
        if source.kind is Kind.FEATURES and not source.is_selection:
            return read_feature_grids(source.path, source.header, self.tiling.scales)
        if self.info.region:
            grids = self.layout.build_grids(self.info, self.tiling)
        else:
            grids = build_tile_grids(self.compute_mask(), self.info, self.tiling)
        return self._drop_blurred_tiles(grids) if self.tiling.skip_blurred else grids

    def _drop_blurred_tiles(self, grids: list[TileGrid]) -> list[TileGrid]:
        """Keep the sharp tiles of the finest grid, and their parent tiles in the coarser grids.

        Sharpness is measured at the tiles' own scale, but no finer than SHARPNESS_MPP.
        """
        finest_grid, info, tiling = grids[0], self.info, self.tiling
        size = round(tiling.size * min(1, finest_grid.mpp / max(SHARPNESS_MPP, info.mpp)))
        tiles = map(
            self.make_tile_reader(finest_grid, size, size), range(len(finest_grid.coordinates))
        )
        sharp_grid = finest_grid.select_tiles(np.array([not is_blurred(tile) for tile in tiles]))
        if not len(sharp_grid.coordinates):
            hint = "scan the slide again, or remove --skip-blurred"
            raise InputError(f"every tile is out of focus; {hint}")
        return [
            grid.select_tiles(find_related_tiles(grid, sharp_grid, info, tiling)) for grid in grids
        ]

    def get_input_grids(self, scales: Sequence[float]) -> list[TileGrid]:
        """Return the grids at `scales` (mpp). If the source is a selection, return its tiles."""
        if self.source.kind is Kind.TILES and self.source.is_selection:
            return read_grids(self.source.path, scales)
        return [grid for grid in self.grids if grid.mpp in scales]

    def make_tile_reader(
        self,
        grid: TileGrid,
        output_size: int,
        min_read_size: int,
        interpolation: Interpolation = "bilinear",
        normalizer: stain.StainTransform | None = None,
    ) -> TileReader:
        """Return a reader of tiles that are `output_size` pixels wide.

        Each tile is resized once, from the level where it is at least `min_read_size` pixels wide.
        """
        level = self.image.select_level(grid.size / min_read_size)
        spec = TileReadSpec(grid.size, output_size, level, interpolation, normalizer)
        # One damaged block invalidates a whole coarse tile, so only the finest grid limits damage.
        if grid.mpp == self.tiling.scales[0]:
            return TileReader(self.image, grid, spec)
        return TileReader(self.image, grid, spec, max_damaged_fraction=1)

    def make_low_resolution_reader(self, grid: TileGrid) -> TileReader:
        """Return a reader of tiles at 5×, or at their own scale if that is coarser."""
        size = max(1, round(self.tiling.size * min(1, grid.mpp / LOW_RESOLUTION_MPP)))
        return self.make_tile_reader(grid, size, size)

    def drop_damaged_tiles(
        self, grid: TileGrid, reader: TileReader, values: NDArray[Any]
    ) -> Features:
        """Remove the damaged tiles from `grid` and `values` [n, ...]; count them in `damage`."""
        if reader.is_intact.all():
            return Features(grid, values)
        damaged_coordinates = grid.coordinates[~reader.is_intact].tolist()
        self._damaged_tiles.update((grid.mpp, x, y) for x, y in damaged_coordinates)
        source_count = self.source.header.damage.get("tiles", 0)
        self.damage["tiles"] = max(len(self._damaged_tiles), source_count)
        return Features(grid.select_tiles(reader.is_intact), values[reader.is_intact])

    def compute_stain_statistics(self, method: StainMethod, worker_count: int) -> tuple[float, ...]:
        """Return the slide's stain statistics, from an evenly spaced sample of its finest tiles."""
        if method not in self.cache:
            count = len(self.grids[0].coordinates)
            indices = range(0, count, math.ceil(count / STAIN_SAMPLE_SIZE))
            reader = self.make_low_resolution_reader(self.grids[0])
            # Damaged tiles are black, which the statistics ignore.
            tiles = np.stack(list(map_with_prefetch(reader, indices, worker_count)))
            self.cache[method] = stain.compute_stain_statistics(method, tiles)
        return tuple(self.cache[method])

    def warn_about_problems(self) -> None:
        """Log the damage, the mask's warnings and the padded tiles that were found so far."""
        slide_id = self.info.id
        counts = (f"{count} {unit.replace('_', ' ')}" for unit, count in self.damage.items())
        if summary := " and ".join(counts):
            log.warning("%s: the slide is damaged, so these were left out: %s", slide_id, summary)
        for reason in self.mask_doubts if self.source.kind is Kind.SLIDE else ():
            log.warning("%s: the tissue mask may be wrong: %s", slide_id, reason)
        if self.source.kind < Kind.TILES and "grids" in vars(self):
            warn_about_padding(self.grids, self.info)
