"""The base classes of the commands. Each pipeline step inherits the earlier steps' options."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

from wsitool import recipes
from wsitool.errors import TRACEBACK_LOG_LEVEL, check_option
from wsitool.options.groups import DEFAULT_ENCODER, Execution, Request
from wsitool.options.spec import InMemoryTable, OptionGroup, OptionSpec
from wsitool.recipes import DEFAULT_PRESET, PRESETS, MaskRecipe, SelectionRecipe, TilingRecipe
from wsitool.utils.progress import SILENT_PROGRESS, Progress

general_option = partial(OptionSpec, panel="General")
mask_option = partial(OptionSpec, panel="Mask")
tile_option = partial(OptionSpec, panel="Tiles")
encoder_option = partial(OptionSpec, panel="Encoder")
color_option = partial(OptionSpec, panel="Colour")
selection_option = partial(OptionSpec, panel="Selection")

SlideMppOption = Annotated[
    float | str | Path | InMemoryTable | None,
    OptionSpec("The slides' true resolution in µm per pixel, where the files lack it or state it "
               "wrongly: one number, or a table of slide_id and mpp.", "MPP|TABLE"),
]  # fmt: skip


@dataclass(kw_only=True)
class Command:
    """The options of every command. A subclass's name, in lower case, is the command's name."""

    example: ClassVar[str]
    # True if users send the outputs to other people. The saved config file then omits all paths.
    omits_paths_from_config: ClassVar[bool] = False

    config: Annotated[
        Path | None,
        general_option("Read options from this TOML file. The command line overrides it.", "FILE"),
    ] = None
    verbose: Annotated[
        bool, general_option("Show every message, every epoch and complete lists.")
    ] = False
    quiet: Annotated[bool, general_option("Show only warnings and errors, and no progress.")] = (
        False
    )
    debug: Annotated[bool, general_option("Like --verbose, and also show tracebacks.")] = False
    progress: Progress = SILENT_PROGRESS

    def __post_init__(self) -> None:
        check_option(not (self.quiet and self.verbose), "give --quiet or --verbose, not both")

    @classmethod
    def get_name(cls) -> str:
        return cls.__name__.lower()

    def get_log_level(self, default_level: int) -> int:
        """Return the minimum level of the log messages to show."""
        if self.debug:
            return TRACEBACK_LOG_LEVEL
        return logging.DEBUG if self.verbose else logging.WARNING if self.quiet else default_level

    def get_saved_config_directory(self) -> Path | None:
        """Return the directory for `COMMAND.config.toml`, or None if the run saves none."""
        return getattr(self, "out", None)


@dataclass(kw_only=True)
class MaskOptions(Command):
    request: Request = Request()  # Python only: the recipe options as one object
    execution: Annotated[Execution, OptionGroup(exclude=("device", "precision", "batch_size"))] = (
        Execution()
    )
    slide_mpp: SlideMppOption = None
    regions: Annotated[
        Path | None,
        mask_option("Use only the tissue inside these annotations (GeoJSON, XML, .ndpa or mask "
                    "images), named after the slides.", "DIR|FILE"),
    ] = None  # fmt: skip
    region_class: Annotated[
        Sequence[str],
        mask_option("An annotation class or mask value of --regions to keep.", "NAME",
                    "all classes that are not subtracted"),
    ] = ()  # fmt: skip
    exclude_class: Annotated[
        Sequence[str],
        mask_option("An annotation class or mask value of --regions to subtract. The classes "
                    "'Exclusion' and '_2', and those whose name ends in '*', are subtracted by "
                    "default.", "NAME"),
    ] = ()  # fmt: skip
    mask_method: Annotated[
        recipes.MaskMethod | None,
        mask_option("How to find tissue: by its contrast with the background (glass), by its "
                    "colour (hue), or by keeping the whole image (none).",
                    default_text=MaskRecipe.method),
    ] = None  # fmt: skip
    mask_mpp: Annotated[
        float | None, mask_option("The mask's resolution, in µm per pixel.", "MPP", MaskRecipe.mpp)
    ] = None
    min_stain: Annotated[
        float | None,
        mask_option("The faintest staining that counts as tissue, as optical density.", "OD",
                    MaskRecipe.min_stain),
    ] = None  # fmt: skip
    min_area: Annotated[
        float | None,
        mask_option(
            "Remove tissue fragments up to this area, in mm².", "AREA", MaskRecipe.min_area
        ),
    ] = None
    max_hole: Annotated[
        float | None,
        mask_option("Fill holes up to this area, in mm².", "AREA", MaskRecipe.max_hole),
    ] = None
    keep_ink: Annotated[bool, mask_option("Keep pen marks and the tissue under them.")] = False

    def build_request(self) -> Request:
        """Return `request`, overridden by the individual options that are set."""
        mask = _merge_overrides(
            self.request.mask,
            method=self.mask_method,
            mpp=self.mask_mpp,
            min_stain=self.min_stain,
            min_area=self.min_area,
            max_hole=self.max_hole,
            keep_ink=self.keep_ink or None,
        )
        return replace(
            self.request,
            mask=mask,
            region_class=self.region_class or self.request.region_class,
            exclude_class=self.exclude_class or self.request.exclude_class,
            **self._get_non_null_options("slide_mpp", "regions"),
        )

    def _get_non_null_options(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(kw_only=True)
class SplittingOptions(MaskOptions):
    split_regions: Annotated[
        bool,
        mask_option("Treat each annotation of --regions, or else each tissue fragment or core, as "
                    "a slide with the id SLIDE__NAME."),
    ] = False  # fmt: skip

    def build_request(self) -> Request:
        request = super().build_request()
        mask = _merge_overrides(request.mask, split_regions=self.split_regions or None)
        return replace(request, mask=mask)


@dataclass(kw_only=True)
class TilingOptions(SplittingOptions):
    preset: Annotated[
        str | None,
        tile_option("A published set of tile settings, which the options below can change.",
                    "|".join(PRESETS), DEFAULT_PRESET),
    ] = None  # fmt: skip
    mpp: Annotated[
        Sequence[float],
        tile_option("A resolution to tile at, in µm per pixel.", "MPP", "0.5 and 2"),
    ] = ()
    mag: Annotated[
        Sequence[float], tile_option("A magnification to tile at; 20 is 0.5 µm per pixel.", "MAG")
    ] = ()
    size: Annotated[
        int | None,
        tile_option(
            "The width of a tile, in pixels.", "N", f"the encoder's, or {TilingRecipe.size}"
        ),
    ] = None
    overlap: Annotated[
        float | None,
        tile_option(
            "The fraction by which neighbouring tiles overlap.", "0-0.9", TilingRecipe.overlap
        ),
    ] = None
    min_tissue: Annotated[
        float | None,
        tile_option("Keep the tiles with at least this fraction of tissue.", "0-1",
                    TilingRecipe.min_tissue),
    ] = None  # fmt: skip
    skip_blurred: Annotated[bool, tile_option("Leave out tiles that are out of focus.")] = False

    def build_request(self) -> Request:
        tiling = _merge_overrides(
            recipes.get_preset(self.preset) if self.preset else self.request.tiling,
            scales=(*self.mpp, *map(recipes.convert_magnification, self.mag)) or None,
            skip_blurred=self.skip_blurred or None,
            **self._get_non_null_options("size", "overlap", "min_tissue"),
        )
        return replace(super().build_request(), tiling=tiling)


@dataclass(kw_only=True)
class EmbeddingOptions(TilingOptions):
    execution: Annotated[Execution, OptionGroup()] = Execution()
    encoder: Annotated[
        str | None,
        encoder_option("The pretrained network that turns tiles into features: a name from "
                       "`wsitool encoders`, a timm name, a Hugging Face id or a directory.",
                       "NAME", DEFAULT_ENCODER),
    ] = None  # fmt: skip
    encoder_weights: Annotated[
        Path | None,
        encoder_option("A local copy of the encoder: its directory or weights file.", "PATH"),
    ] = None
    stain: Annotated[
        recipes.StainMethod | None,
        color_option(
            "The method of stain normalisation.",
            default_text="none; reinhard with --arch two-stage",
        ),
    ] = None
    stain_reference: Annotated[
        Path | None,
        color_option("An image whose colours the slides are normalised to.", "IMAGE",
                     "built in; the training slides with --arch two-stage"),
    ] = None  # fmt: skip

    def build_request(self) -> Request:
        overrides = self._get_non_null_options(
            "encoder", "encoder_weights", "stain", "stain_reference"
        )
        return replace(super().build_request(), **overrides)


@dataclass(kw_only=True)
class ScreenOptions(EmbeddingOptions):
    screen_weights: Annotated[
        Path | None,
        encoder_option("Like --encoder-weights, for the encoder of --screen-encoder.", "PATH"),
    ] = None

    def build_request(self) -> Request:
        return replace(super().build_request(), **self._get_non_null_options("screen_weights"))


@dataclass(kw_only=True)
class SelectionOptions(ScreenOptions):
    method: Annotated[
        recipes.SelectionMethod | None,
        selection_option("Select the tiles with the highest attention in each cluster of similar "
                         "tiles (cluster) or overall (attention), or those richest in nuclei "
                         "(blue-ratio).", default_text=SelectionRecipe.method),
    ] = None  # fmt: skip
    budget: Annotated[
        str | None,
        selection_option("How many tiles to select: a count, or a percentage (but at least 8 "
                         "tiles).", "N|P%", SelectionRecipe.budget),
    ] = None  # fmt: skip
    clusters: Annotated[
        int | None,
        selection_option(
            "How many clusters of similar tiles to form; implies --method cluster.",
            "N",
            SelectionRecipe.clusters,
        ),
    ] = None
    map: Annotated[
        recipes.MapName | None,
        selection_option("Rank tiles by the heatmap's default scores, or by raw attention.",
                         default_text=SelectionRecipe.map),
    ] = None  # fmt: skip

    def build_request(self) -> Request:
        overrides = self._get_non_null_options("method", "budget", "clusters", "map")
        selection = _merge_overrides(self.request.selection, **overrides)
        if "clusters" in selection:
            selection.setdefault("method", "cluster")
        return replace(super().build_request(), selection=selection)


def _merge_overrides(recipe: object, **overrides: object) -> dict[str, Any]:
    """Return the settings of `recipe` (a dataclass, a mapping or None) with `overrides` applied."""
    settings = recipe if isinstance(recipe, Mapping) else vars(recipe) if recipe else {}
    return {**settings, **{name: value for name, value in overrides.items() if value is not None}}
