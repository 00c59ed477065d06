"""Tile labels from a directory with a subdirectory of images for each class."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import batched, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsitool.errors import InputError, UsageError, check_option, format_truncated_list
from wsitool.inference.tile_classifier import TILES_PER_READ, TileVectorizer
from wsitool.recipes import Interpolation, StainRecipe, is_plausible_mpp
from wsitool.slides.image import open_image
from wsitool.slides.level import Pixels
from wsitool.tissue import stain
from wsitool.training.pretraining import TileImageDataset

MIN_IMAGE_FRACTION = 0.4  # minimum image width ÷ tile width; mirror padding fills the remainder
# A dataset with fewer than MIN_TILE_COUNT tiles is augmented with rotated and flipped copies.
MIN_TILE_COUNT, ORIENTATION_COUNT = 500, 8
STAIN_SAMPLE_SIZE = 200  # tiles
CACHED_IMAGE_COUNT = 4  # an image's tiles are read consecutively, by several threads


class _TileView(NamedTuple):
    image_index: int
    box: tuple[float, float, float, float]  # left, top, right, bottom, in the image's pixels
    orientation: int


class TileImages(TileImageDataset):
    def __post_init__(self) -> None:
        check_option(
            is_plausible_mpp(self.mpp),
            f"--tile-mpp must be the images' µm per pixel, got {self.mpp:g}",
        )
        if len(self.classes) < 2:
            raise UsageError(
                "with --tile-mpp, --tile-labels needs a subdirectory of images for each class, and "
                f"at least two; {self.path} has {len(self.classes)}"
            )
        strata = [row.stratum for row in self.image_rows]
        if names := [name for name in self.classes if strata.count(name) < 2]:
            raise UsageError(
                f"--tile-labels needs at least two images of {format_truncated_list(names)}"
            )

    def list_views(self, tile_um: float) -> list[_TileView]:
        """Cover each image with as many adjacent tiles of `tile_um` µm as fit, and at least one."""
        size, boxes = tile_um / self.mpp, []
        for index, row in enumerate(self.image_rows):
            with open_image(path := self.path / row.slide, decode=False) as image:
                if min(image.size) < MIN_IMAGE_FRACTION * size:
                    raise InputError(
                        f"{path} is {min(image.size) * self.mpp:.0f} µm wide, too small for the "
                        f"model's tiles of {tile_um:.0f} µm; check --tile-mpp, or lower --size"
                    )
                starts = [_list_tile_starts(length, size) for length in image.size]
            boxes += [(index, (x, y, x + size, y + size)) for x, y in product(*starts)]
        orientation_count = min(ORIENTATION_COUNT, math.ceil(MIN_TILE_COUNT / len(boxes)))
        return [
            _TileView(*box, orientation)
            for box in boxes
            for orientation in range(orientation_count)
        ]

    def compute_vectors(self, vectorizer: TileVectorizer) -> list[NDArray[np.float32]]:
        """Return each image's vectors [n, d], with the scale and colors of the model's tiles."""
        info, pipeline = vectorizer.model.info, vectorizer.pipeline
        assert info.recipe.tiling is not None
        views = self.list_views(info.recipe.tiling.size * info.scales[0])
        encoders = [] if vectorizer.reads_pixels else [pipeline.encoder, *pipeline.extra_encoders]
        tile_count, vector_blocks = len(views) * max(1, len(encoders)), []
        with pipeline.progress.task("tile images", tile_count, "tiles") as advance:
            for encoder in encoders:
                recipe = encoder.checkpoint.recipe
                read_tile = self._make_reader(
                    views, recipe.resize, recipe.interpolation, info.recipe.stain
                )
                vector_blocks.append(encoder.backend.encode_tiles(read_tile, len(views), advance))
            if vectorizer.reads_pixels:
                read_tile = self._make_reader(views, info.features, "bilinear", info.recipe.stain)
                for indices in batched(range(len(views)), TILES_PER_READ, strict=False):
                    vector_blocks.append(
                        vectorizer.vectorize_pixels(np.stack(list(map(read_tile, indices))))
                    )
                    advance(len(indices))
        vectors = np.hstack(vector_blocks) if encoders else np.concatenate(vector_blocks)
        return np.split(vectors, np.bincount([view.image_index for view in views]).cumsum()[:-1])

    def _make_reader(
        self,
        views: Sequence[_TileView],
        size: int,
        interpolation: Interpolation,
        recipe: StainRecipe | None,
    ) -> Callable[[int], Pixels]:
        """Return a function from an index of `views` to a normalized tile [size, size, 3]."""
        read_image = lru_cache(CACHED_IMAGE_COUNT)(_read_padded_image)

        def read_tile(index: int) -> Pixels:
            image_index, box, orientation = views[index]
            path = self.path / self.image_rows[image_index].slide
            image, padding = read_image(path, round(box[2] - box[0]))
            left, top, right, bottom = (edge + padding for edge in box)
            tile = image.resize(
                (size, size), Image.Resampling[interpolation.upper()], (left, top, right, bottom)
            )
            pixels = np.rot90(np.asarray(tile), orientation)
            return np.ascontiguousarray(pixels[::-1] if orientation >= 4 else pixels)

        if recipe is None or recipe.method == "none":
            return read_tile
        # Pool the stain statistics: normalizing each tile would erase class color differences.
        indices = range(0, len(views), len(views) // STAIN_SAMPLE_SIZE + 1)
        statistics = stain.compute_stain_statistics(
            recipe.method, np.stack(list(map(read_tile, indices)))
        )
        normalize_stain = stain.build_stain_transform(statistics, recipe)
        return lambda index: normalize_stain(read_tile(index))


def _list_tile_starts(length: int, size: float) -> list[float]:
    count = max(1, int(length / size))
    return [(length - count * size) / 2 + index * size for index in range(count)]


def _read_padded_image(path: Path, min_size: int) -> tuple[Image.Image, int]:
    """Return the image, mirror-padded to exceed `min_size` pixels, and the padding on each side."""
    with open_image(path) as image:
        padding = max(0, min_size - min(image.size)) // 2 + 2
        pixels = np.pad(np.asarray(image), [(padding, padding)] * 2 + [(0, 0)], "symmetric")
    return Image.fromarray(pixels), padding
