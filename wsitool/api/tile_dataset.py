"""`wsitool.TileDataset`: one slide's tiles, as a PyTorch dataset."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from wsitool.api.wrapper import build_pipeline
from wsitool.artifacts.kinds import Kind
from wsitool.errors import DamagedPixelsError, check_option
from wsitool.options import commands
from wsitool.options.config import build_options
from wsitool.options.groups import InputPaths
from wsitool.pipeline.inputs import collect_slides_by_id
from wsitool.pipeline.region_splitting import check_already_split
from wsitool.recipes import format_value, normalize_scales
from wsitool.slides.slide_pool import get_pooled_slide

if TYPE_CHECKING:
    from wsitool.api.signatures import _TileKeywords


class TileDataset(Dataset[tuple[Any, Tensor]]):
    """The tiles of one slide at one scale, in raster order. Each worker process opens the slide.

    An item is `(pixels, coordinates)`: RGB as uint8 [3, size, size], and the tile's top left corner
    as int64 [2], (x, y) in level-0 pixels. Reading a damaged tile raises InputError.
    """

    slide_id: str
    mpp: float  # the tiles' resolution
    footprint: int  # a tile's width in level-0 pixels
    coordinates: Tensor  # int64 [n, 2], of every item

    def __init__(
        self,
        inputs: InputPaths,
        *,
        scale: float | None = None,
        transform: Callable[[Tensor], Any] | None = None,
        **keywords: Unpack[_TileKeywords],
    ) -> None:
        """Find the tiles of `inputs`: one slide, or its mask or tile table. Nothing is written.

        `scale` (mpp) selects one of the tiles' resolutions, by default the finest. `transform` is
        applied to each tile's pixels. `keywords` are the options of `wsitool.tile`.
        """
        options = build_options(commands.Tile, {"inputs": inputs, **keywords})
        pipeline = build_pipeline(options)
        slides = list(collect_slides_by_id(options.inputs, Kind.FEATURES).values())
        hint = "join a dataset for each with torch.utils.data.ConcatDataset"
        check_option(len(slides) == 1, f"TileDataset takes one slide, got {len(slides)}; {hint}")
        check_already_split(slides, pipeline)
        with pipeline.open_slide(slides[0]) as slide:
            scales, size = slide.tiling.scales, slide.tiling.size
            (self.mpp,) = scales[:1] if scale is None else normalize_scales([scale])
            message = f"scale must be among the tiles' scales, {format_value(scales)} mpp"
            check_option(self.mpp in scales, f"{message}, got {self.mpp:g}")
            (grid,) = slide.get_input_grids([self.mpp])
            normalizer = pipeline.make_stain_normalizer(slide)
            self._spec = slide.make_tile_reader(grid, size, size, normalizer=normalizer).spec
            slide.warn_about_problems()
        self.slide_id, self.footprint, self.transform = slide.info.id, grid.size, transform
        self.coordinates, self._slide_info = torch.tensor(grid.coordinates), slide.info

    def __len__(self) -> int:
        return len(self.coordinates)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        x, y = (coordinates := self.coordinates[index].clone()).tolist()
        try:
            pixels = self._spec.read_tile(get_pooled_slide(self._slide_info), x, y)
        except DamagedPixelsError as error:
            message = f"{self.slide_id}: tile {index} at ({x}, {y}) cannot be read: {error}"
            raise DamagedPixelsError(message) from error
        planes = np.stack(np.unstack(pixels, axis=2))  # faster than a transposed copy
        tile = torch.from_numpy(planes)
        return self.transform(tile) if self.transform else tile, coordinates
