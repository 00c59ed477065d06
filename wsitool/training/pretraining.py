"""Pretraining of a backbone on labeled tile images (Li et al. 2019, Sec. 4.2)."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import nn

from wsitool.cohort.labels import SlideRecord
from wsitool.cohort.splits import assign_splits
from wsitool.errors import InputError, UsageError
from wsitool.models.base import Bag, Examples, ModelOutput, Network, TrainingExample
from wsitool.models.two_stage.backbone import Backbone
from wsitool.recipes import StainRecipe, is_plausible_mpp
from wsitool.slides.identity import compute_checksum
from wsitool.slides.image import IMAGE_SUFFIXES, open_image
from wsitool.slides.level import Pixels
from wsitool.tissue import stain
from wsitool.training.loop import Phase, Schedule
from wsitool.training.stage_schedule import PixelTrainingSettings

log = logging.getLogger(__name__)

VAL_FRACTION = 0.2
MIN_TILE_SIZE = 32  # pixels; a CNN downsamples its input by this factor
COLOR_SAMPLE_TILE_COUNT = 200


class _Crop(NamedTuple):
    path: Path
    box: tuple[float, float, float, float]  # left, top, right, bottom, in the image's pixels
    class_index: int


@dataclass(frozen=True)
class TileImageDataset:
    """A directory with a subdirectory of images for each class, at `mpp` µm per pixel."""

    path: Path
    mpp: float

    def __post_init__(self) -> None:
        if not is_plausible_mpp(self.mpp):
            raise UsageError(f"--pretrain-mpp must be the images' µm per pixel, got {self.mpp:g}")
        if not self.path.is_dir():
            raise UsageError(f"--pretrain takes a directory, and {self.path} is not one")
        if len(self.classes) < 2:
            raise UsageError(
                "--pretrain needs a subdirectory of images for each class, and at least two; "
                f"{self.path} has {len(self.classes)}"
            )

    @cached_property
    def image_rows(self) -> list[SlideRecord]:
        """A record for each image, with its relative path as `slide` and its class as `stratum`."""
        paths = (path.relative_to(self.path) for path in self.path.glob("*/**/*"))
        return [
            SlideRecord(path.as_posix(), path.as_posix(), None, {}, stratum=path.parts[0])
            for path in sorted(paths)
            if path.suffix.lower() in IMAGE_SUFFIXES and "/." not in f"/{path.as_posix()}"
        ]

    @cached_property
    def classes(self) -> list[str]:
        return sorted({row.stratum for row in self.image_rows})

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The dataset's summary for `model.json`, which must not contain file names."""
        rows = self.image_rows
        contents = [(row.stratum, compute_checksum(self.path / row.slide)) for row in rows]
        digest = hashlib.sha256(repr(contents).encode()).hexdigest()
        return {"mpp": self.mpp, "images": len(contents), "sha256": digest}

    def build_examples(
        self, tile_size: int, mpp: float, stain_recipe: StainRecipe, seed: int
    ) -> tuple[Examples, Examples]:
        """Return training and validation crops at `mpp`, at most `tile_size` pixels wide.

        The crops are narrower than `tile_size` if the smallest image is narrower at `mpp`.
        """
        sizes = {}
        for row in self.image_rows:
            with open_image(self.path / row.slide, decode=False) as image:
                sizes[row.slide] = image.size
        smallest_name = min(sizes, key=lambda name: min(sizes[name]))
        tile_size = min(tile_size, math.floor(min(sizes[smallest_name]) * self.mpp / mpp))
        if tile_size < MIN_TILE_SIZE:
            raise InputError(
                f"{self.path / smallest_name} is {tile_size} px wide at {mpp:g} mpp, and "
                f"pretraining needs {MIN_TILE_SIZE}; check --pretrain-mpp, or remove the image"
            )
        crop_size = tile_size * mpp / self.mpp  # in the images' pixels
        crops: dict[str | None, list[_Crop]] = {"train": [], "val": []}
        for row in assign_splits(self.image_rows, VAL_FRACTION, 0, seed):
            path, class_index = self.path / row.slide, self.classes.index(row.stratum)
            intervals = (_compute_tile_intervals(length, crop_size) for length in sizes[row.slide])
            for (left, right), (top, bottom) in product(*intervals):
                crops[row.split].append(_Crop(path, (left, top, right, bottom), class_index))
        normalize_stain = None
        if stain_recipe.method != "none":
            # Pool the stain statistics: normalizing each tile would erase class color differences.
            sample = crops["train"][:: len(crops["train"]) // COLOR_SAMPLE_TILE_COUNT + 1]
            pixels = np.stack([_read_crop(crop, tile_size) for crop in sample])
            statistics = stain.compute_stain_statistics(stain_recipe.method, pixels)
            normalize_stain = stain.build_stain_transform(statistics, stain_recipe)

        def load_bags(crop: _Crop) -> list[Bag]:
            tile = _read_crop(crop, tile_size)
            tile = normalize_stain(tile) if normalize_stain else tile
            return [Bag(torch.tensor(tile)[None], torch.zeros(1, 2))]

        def to_example(crop: _Crop) -> TrainingExample:
            return TrainingExample.from_class_index(partial(load_bags, crop), crop.class_index)

        train, val = list(map(to_example, crops["train"])), list(map(to_example, crops["val"]))
        log.info("pretraining on %d tiles of %d px at %g mpp", len(train), tile_size, mpp)
        return train, val


def _compute_tile_intervals(length: int, size: float) -> list[tuple[float, float]]:
    """Return (start, end) of each adjacent tile of `size` pixels that fits in `length` pixels.

    The row of tiles is centered, and has at least one tile.
    """
    count = max(1, int(length / size))
    starts = (max(0, (length - count * size) / 2) + index * size for index in range(count))
    return [(start, min(start + size, length)) for start in starts]


def _read_crop(crop: _Crop, tile_size: int) -> Pixels:
    with open_image(crop.path) as image:
        return np.asarray(image.resize((tile_size, tile_size), Image.Resampling.BILINEAR, crop.box))


class TileClassifier(Network):
    """A backbone with global average pooling and a linear head, for bags of one tile."""

    def __init__(self, backbone: Backbone, class_count: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(backbone.channel_count, class_count)

    def forward_batch(self, slides: Sequence[Sequence[Bag]]) -> ModelOutput:
        tiles = torch.cat([bag.features for (bag,) in slides])
        if self.training:  # augment with rotations and flips, because tissue has no orientation
            rotation_count, is_flipped = divmod(int(torch.randint(8, ())), 2)
            tiles = tiles.rot90(rotation_count, (1, 2))
            tiles = (tiles.flip(1) if is_flipped else tiles).contiguous()
        maps = self.backbone.forward_late(self.backbone.forward_early(tiles))
        return ModelOutput(self.head(maps.mean((2, 3))), [])

    def build_schedule(self, settings: PixelTrainingSettings) -> Schedule:
        groups = [
            {"params": list(self.backbone.parameters()), "lr": settings.backbone_rate},
            {"params": list(self.head.parameters()), "lr": settings.learning_rate},
        ]
        phase = Phase("pretraining", settings.pretrain_epochs, lambda: groups)
        return Schedule([phase], settings.pretrain_patience, batch_size=settings.pretrain_batch)
