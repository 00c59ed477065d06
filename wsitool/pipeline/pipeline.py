"""A run's resolved options, and the conversion of a slide's tiles to pixels or features."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.tensors import Features
from wsitool.cohort.resolutions import MppOverrides
from wsitool.errors import InputError, UsageError
from wsitool.options.groups import Execution, Request
from wsitool.pipeline.concatenation import assign_weights
from wsitool.pipeline.external import check_distinct_scales
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.lazy_encoder import LazyEncoder
from wsitool.pipeline.recipe_resolution import collect_overrides, get_default_recipe, merge_recipes
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.source import SourceResolver
from wsitool.pipeline.stored_features import open_with_stored_features
from wsitool.recipes import DEFAULT_PRESET, Recipe
from wsitool.tissue.grid import TileGrid
from wsitool.tissue.stain import StainTransform, build_stain_transform
from wsitool.utils.parallel import count_usable_cores, map_with_prefetch
from wsitool.utils.progress import Progress

if TYPE_CHECKING:
    from wsitool.artifacts.annotations import RegionFiles


class Pipeline:
    """The settings and the encoder that all the slides of a run share."""

    def __init__(
        self,
        request: Request,
        execution: Execution,
        progress: Progress,
        preset: str = DEFAULT_PRESET,
    ) -> None:
        self.execution, self.progress = execution, progress
        self.overrides = collect_overrides(request)
        self._preset = preset
        self.splits_regions = bool(self.overrides.get("mask", {}).get("split_regions"))
        self.required_recipe = Recipe()  # a model's recipe, which the options must not contradict
        self.external_scale_count = 1  # the number of scales in a slide's external feature files
        self.resolutions = MppOverrides(request.slide_mpp)
        slide_mpp = getattr(request.slide_mpp, "rows", request.slide_mpp)
        # The per-slide options, which are part of the hash that names a directory in `work/`.
        self.cache_key: tuple[object, ...] = str(slide_mpp), str(request.regions)
        self._regions: RegionFiles | None = None
        if request.regions is not None:
            from wsitool.artifacts import annotations

            classes = request.region_class, request.exclude_class
            self._regions = annotations.RegionFiles(request.regions, *classes)
            self.cache_key += self._regions.cache_key
        weights = None if request.encoder_weights is None else Path(request.encoder_weights)
        self.encoder = LazyEncoder(request.encoder, weights, None, execution)
        self.screen_weights = request.screen_weights  # a local copy of a screen's encoder
        self.is_concatenating = request.concatenate
        self.extra_encoders: list[LazyEncoder] = []  # concatenated after `encoder`, in order
        self.default_recipe = get_default_recipe(preset, self.encoder.tile_size)
        encoder_recipe = self.encoder.checkpoint.recipe if request.encoder else None
        self._encoder_option = Recipe(encoder=encoder_recipe)
        self.resolve_recipe(Recipe())  # raises UsageError for a setting that is out of range

    def with_earlier_recipes(self, recipes: Sequence[Recipe]) -> Pipeline:
        """Return a copy whose defaults for `--encoder` continue the results with `recipes`."""
        pipeline = copy.copy(self)
        if self._encoder_option.encoder:
            pipeline.encoder = encoder = self.encoder.match_earlier_recipes(recipes)
            pipeline._encoder_option = Recipe(encoder=encoder.checkpoint.recipe)
            tile_size = encoder.choose_tile_size(recipes)
            pipeline.default_recipe = get_default_recipe(self._preset, tile_size)
        return pipeline

    def with_model_recipe(self, recipe: Recipe) -> Pipeline:
        """Return a copy that uses a model's `recipe`. Raise UsageError if the options conflict."""
        if self._encoder_option.encoder and recipe.encoder is None:
            raise UsageError("this model does not use one of wsitool's encoders; remove --encoder")
        if recipe.imported and self.overrides:
            raise UsageError(
                "this model reads another tool's features; remove the options for masks, tiles "
                "and color"
            )
        pipeline = self.with_earlier_recipes([recipe])
        requested = merge_recipes(self.overrides, pipeline._encoder_option, recipe)
        if details := "; ".join(requested.find_incompatibilities(recipe)):
            raise UsageError(
                f"the options contradict the model's settings ({details}); remove them"
            )
        return pipeline.with_recipe(recipe)

    def with_recipe(self, recipe: Recipe) -> Pipeline:
        """Return a copy that uses `recipe` and ignores the command's recipe options.

        Each network of a composite model, such as a screen, runs with its own recipe in this way.
        """
        pipeline = copy.copy(self)
        pipeline.required_recipe = recipe
        pipeline.splits_regions |= bool(recipe.mask and recipe.mask.split_regions)
        pipeline.overrides, pipeline._encoder_option = {}, Recipe()
        scale_count = len(recipe.imported.scales) if recipe.imported else 1
        pipeline.external_scale_count = max(scale_count, self.external_scale_count)
        current_encoder = self.required_recipe.encoder or self._encoder_option.encoder
        if recipe.encoder and recipe.encoder != current_encoder:
            weights_path = None if current_encoder else self.encoder.weights_path
            encoders = recipe.encoder.encoders
            pipeline.encoder, *pipeline.extra_encoders = (
                LazyEncoder(None, path, encoder, self.execution)
                for encoder, path in zip(
                    encoders, assign_weights(encoders, weights_path), strict=True
                )
            )
        pipeline.is_concatenating = recipe.is_concatenated
        return pipeline

    @property
    def worker_count(self) -> int:
        return self.execution.workers or count_usable_cores()

    def resolve_recipe(self, inherited: Recipe) -> Recipe:
        """Merge the options, the model's recipe, an input's `inherited` recipe and the defaults."""
        recipes = self.required_recipe, self._encoder_option, inherited
        if inherited.imported and not self.required_recipe.tiling and not self.overrides:
            return merge_recipes({}, *recipes)  # the default mask and tiling do not apply
        return merge_recipes(self.overrides, *recipes, self.default_recipe)

    def get_output_recipe(self, kind: Kind, inherited: Recipe) -> Recipe:
        """Return the recipe of an artifact of `kind` whose source has the `inherited` recipe."""
        recipe = self.resolve_recipe(inherited)
        if kind < Kind.FEATURES:
            return Recipe(recipe.mask, recipe.tiling if kind is Kind.TILES else None)
        if self.required_recipe != Recipe():
            return self.required_recipe
        if (
            recipe.tiling
            and not inherited.encoder
            and "size" not in self.overrides.get("tiling", {})
        ):
            self.encoder.warn_about_tile_size(recipe.tiling.size)
        if kind is Kind.FEATURES and not (recipe.encoder or recipe.imported):
            return replace(recipe, encoder=self.encoder.checkpoint.recipe)
        return recipe

    def make_header(self, slide: SlideData, kind: Kind, **settings: Any) -> Header:
        """Return the expected header of the slide's artifact of `kind`."""
        if digest := slide.source.header.settings.get("features"):  # set for external features
            settings["features"] = digest
        recipe = self.get_output_recipe(kind, slide.source.inherited_recipe)
        header = Header(slide.info, recipe, settings)
        return replace(header, damage=slide.damage, mask_doubts=slide.mask_doubts)

    def validate_inputs(self, files: SlideFiles) -> None:
        """Raise UsageError if `files` is ambiguous or conflicts with another slide's inputs.

        This runs on all inputs before sharding, because a shard or worker sees only some slides.
        """
        if self._regions:
            self._regions.register_slide(files.whole_slide_id)
        if not self.is_concatenating:
            check_distinct_scales(files.external_paths, self.external_scale_count)

    def validate_slide_ids(self, slide_ids: Collection[str]) -> None:
        """Raise if the `--slide-mpp` table matches none of `slide_ids`."""
        self.resolutions.check_any_match(slide_ids)

    def find_regions_file(self, slide_id: str) -> Path | None:
        """Return the slide's annotation file under `--regions`, if it has one."""
        return self._regions.find_file(slide_id) if self._regions else None

    def open_slide(self, files: SlideFiles, existing: Header | None = None) -> SlideData:
        """Resolve the slide's source and recipe. `existing` is the header of an earlier output."""
        if files.split_error:
            raise InputError(files.split_error)
        mpp = self.resolutions.get_mpp(files.whole_slide_id)
        overrides: dict[str, Any] = {"mpp": mpp, "mpp_given": True} if mpp else {}
        if files.region:
            overrides["region"] = files.region
        if self._regions:
            overrides |= self._regions.get_slide_fields(files.whole_slide_id)
        resolver = SourceResolver(
            files, overrides, self._find_conflicts, self.external_scale_count, self.is_concatenating
        )
        if self.required_recipe.is_screened and Kind.FEATURES in files.paths:
            return open_with_stored_features(resolver, self.required_recipe, existing)
        source = resolver.resolve_source(existing)
        slide = SlideData(source, self.resolve_recipe(source.inherited_recipe), files.layout)
        if files.slide_path and not source.header.has_slide:  # the source has no slide metadata
            slide.info = resolver.read_slide_info(files.slide_path)
        return slide

    def read_tiles(
        self, slide: SlideData, grids: Sequence[TileGrid], tile_size: int
    ) -> list[Features]:
        """Return each grid's stain-normalized tiles, as uint8 [n, tile_size, tile_size, 3]."""
        scales, normalizer = [], self.make_stain_normalizer(slide)
        for grid in grids:
            reader = slide.make_tile_reader(grid, tile_size, tile_size, normalizer=normalizer)
            indices = range(len(grid.coordinates))
            tiles = np.empty((len(indices), tile_size, tile_size, 3), np.uint8)
            for index, tile in enumerate(map_with_prefetch(reader, indices, self.worker_count)):
                tiles[index] = tile
            scales.append(slide.drop_damaged_tiles(grid, reader, tiles))
        return scales

    def encode_tiles(self, slide: SlideData, grids: Sequence[TileGrid]) -> list[Features]:
        """Return each grid's encoder features, as float32 [n, d]."""
        _ = slide.image  # fail on a missing slide before the encoder is loaded
        encoders = [(item, item.checkpoint.recipe) for item in (self.encoder, *self.extra_encoders)]
        total, scales = len(encoders) * sum(len(grid.coordinates) for grid in grids), []
        with self.progress.task(slide.info.id, total, "tiles") as advance:
            normalizer = self.make_stain_normalizer(slide)
            for grid in grids:
                parts = []
                # All encoders read the same level, so their readers find the same damaged tiles.
                for encoder, recipe in encoders:
                    sizes = recipe.resize, slide.tiling.size
                    reader = slide.make_tile_reader(grid, *sizes, recipe.interpolation, normalizer)
                    parts.append(encoder.encode_tiles(reader, advance))
                features = np.hstack(parts) if self.extra_encoders else parts[0]
                scales.append(slide.drop_damaged_tiles(grid, reader, features))
        return scales

    def get_provenance(self, slide: SlideData) -> dict[str, Any]:
        """Return the device, precision and reader that computed the slide's features."""
        if slide.source.kind >= Kind.FEATURES:
            return slide.source.header.provenance
        return self.encoder.backend.provenance | {"reader": slide.image.pyramid.reader}

    def _find_conflicts(self, recipe: Recipe) -> list[str]:
        return recipe.find_incompatibilities(self.resolve_recipe(recipe))

    def make_stain_normalizer(self, slide: SlideData) -> StainTransform | None:
        stain = self.resolve_recipe(slide.source.inherited_recipe).stain
        if stain is None or stain.method == "none":
            return None
        statistics = slide.compute_stain_statistics(stain.method, self.worker_count)
        return build_stain_transform(statistics, stain)
