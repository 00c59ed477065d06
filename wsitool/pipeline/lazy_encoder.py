"""A run's encoder, which is resolved and loaded when a slide first needs it."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from wsitool.encoders.backend import FeatureArray, TileEncoder
from wsitool.errors import DownloadError, SetupError
from wsitool.options.groups import DEFAULT_ENCODER, Execution
from wsitool.pipeline import reader_processes
from wsitool.pipeline.reader_processes import ReaderProcessPool
from wsitool.pipeline.tile_reader import TileReader
from wsitool.recipes import EncoderRecipe, Recipe, TilingRecipe
from wsitool.utils.hardware import is_cpu_device
from wsitool.utils.parallel import DropCacheOnPickle, count_usable_cores, locked_cached_property
from wsitool.utils.progress import ProgressCallback

if TYPE_CHECKING:
    from wsitool.encoders.checkpoint import EncoderCheckpoint
    from wsitool.encoders.torch_backend import TorchEncoder

log = logging.getLogger(__name__)

UNGATED_ENCODERS = "ctranspath", "phikon"  # downloadable without a Hugging Face login


@dataclass
class LazyEncoder(DropCacheOnPickle):
    name: str | Path | None  # --encoder; a Path is a local model directory
    weights_path: Path | None  # --encoder-weights
    required_recipe: EncoderRecipe | None  # the encoder recipe that a trained model stores
    execution: Execution
    is_legacy: bool = False  # resolve `name` with `resolve_legacy_checkpoint`

    @locked_cached_property
    def checkpoint(self) -> EncoderCheckpoint:
        from wsitool.encoders.checkpoint import (
            find_model_directory,
            resolve_checkpoint,
            resolve_legacy_checkpoint,
            resolve_recipe_checkpoint,
        )

        if self.name or self.required_recipe is None:
            name = str(self.name or DEFAULT_ENCODER)
            resolve = resolve_legacy_checkpoint if self.is_legacy else resolve_checkpoint
            try:
                checkpoint = resolve(name, self.weights_path)
            except DownloadError as error:
                alternative_options = [
                    f"--encoder {key}" for key in UNGATED_ENCODERS if key != name.lower()
                ]
                hint = f"Or use an encoder that needs no access: {' or '.join(alternative_options)}"
                raise DownloadError(f"{error}. {hint}") from error
            if directory := find_model_directory(name):
                self.name = directory.absolute()  # workers may have another working directory
            return checkpoint
        checkpoint = resolve_recipe_checkpoint(self.required_recipe, self.weights_path)
        expected = Recipe(encoder=self.required_recipe)
        if differences := Recipe(encoder=checkpoint.recipe).find_differences(expected):
            raise SetupError(
                f"{checkpoint.weights[0]} is not the encoder in the recipe "
                f"({'; '.join(differences)}); point --encoder-weights at the right copy"
            )
        return checkpoint

    @property
    def tile_size(self) -> int | None:
        """The tile size in pixels that `--encoder` is meant for, if the registry states one."""
        return self.checkpoint.spec.tile_size if self.name else None

    def match_earlier_recipes(self, recipes: Sequence[Recipe]) -> LazyEncoder:
        """Return this encoder, or its legacy variant if that computed the earlier results.

        The first of `recipes` that has this encoder's weights decides.
        """
        current = self.checkpoint.recipe
        encoders = (recipe.encoder for recipe in recipes if recipe.encoder)
        earlier = next((e for e in encoders if e.weights_sha256 == current.weights_sha256), current)
        if earlier != current:
            with suppress(SetupError):  # the files need not be readable as a generic model
                if (legacy_encoder := replace(self, is_legacy=True)).checkpoint.recipe == earlier:
                    log.info("keeping the resizing and pooling of the earlier %s", earlier.name)
                    return legacy_encoder
        return self

    def choose_tile_size(self, recipes: Sequence[Recipe]) -> int | None:
        """Return the default tile size in pixels, or None for that of the preset.

        It is `tile_size`, unless earlier results have the preset's size: tile tables have it by
        default, and so do the features of earlier releases. The first of `recipes` that has either
        size, and no other encoder, decides.
        """
        for recipe in recipes if self.tile_size else ():
            is_relevant = recipe.encoder in (None, self.checkpoint.recipe)
            size = recipe.tiling.size if recipe.tiling and is_relevant else None
            if size in (self.tile_size, TilingRecipe.size):
                return size
        return self.tile_size

    def warn_about_tile_size(self, size: int) -> None:
        """Warn if `size`, which comes from an input or an earlier result, is not `tile_size`."""
        if self.tile_size not in (None, size):
            message = (
                "%s is meant for tiles of %d pixels, but this run keeps the %d of its inputs or of "
                "earlier results; to confirm that, give --size %d, or start from the slides with "
                "--size %d and another -o"
            )
            sizes = self.tile_size, size, size, self.tile_size
            log.warning(message, self.checkpoint.spec.name, *sizes)

    @locked_cached_property
    def backend(self) -> TileEncoder:
        from wsitool.encoders.loading import load_encoder

        options = self.execution
        return load_encoder(
            self.checkpoint, options.device, options.precision, options.workers, options.batch_size
        )

    def encode_tiles(self, reader: TileReader, advance: ProgressCallback) -> FeatureArray:
        """Return the features [n, d] of every tile of `reader`, in grid order."""
        tile_count = len(reader.grid.coordinates)
        if not reader_processes.should_use_reader_processes(reader) or self._reader_pool is None:
            return self.backend.encode_tiles(reader, tile_count, advance)
        encoder = cast("TorchEncoder", self.backend)
        order = reader_processes.get_read_order(reader.grid)
        with closing(self._reader_pool.read_tiles(reader, order)) as tiles:
            return encoder.encode_stream(tiles, tile_count, advance)[order.argsort()]

    @locked_cached_property
    def _reader_pool(self) -> ReaderProcessPool | None:
        """The pool of tile-reading processes, which start while the encoder loads.

        It is None on a CPU device, on a non-POSIX system, or with fewer than MIN_PROCESSES workers.
        """
        process_count = self.execution.workers or min(
            count_usable_cores(), reader_processes.MAX_PROCESSES
        )
        are_processes_supported = (
            process_count >= reader_processes.MIN_PROCESSES and os.name == "posix"
        )
        should_use_processes = are_processes_supported and not is_cpu_device(self.execution.device)
        return ReaderProcessPool(process_count) if should_use_processes else None
