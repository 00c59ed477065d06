"""Recipes: the settings that determine a result, and are stored with it."""

import math
import re
from collections.abc import Iterable
from copy import replace
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any, Literal, get_args

import msgspec
from msgspec import UNSET, UnsetType

from wsitool.errors import check_option

MPP_AT_1X = 10.0  # 20× is 0.5 µm per pixel
# An mpp outside this range is a placeholder in the file's metadata, such as 72 dpi.
PLAUSIBLE_MPP_RANGE = (0.05, 50.0)
MIN_SELECTED_TILES = 8  # the minimum for a percentage budget, so a small biopsy can be graded

MaskMethod = Literal["glass", "hue", "none"]
SelectionMethod = Literal["cluster", "attention", "blue-ratio"]
MapName = Literal["default", "attention"]  # "attention" is unsmoothed, as in the papers
StainMethod = Literal["none", "reinhard", "macenko"]
Interpolation = Literal["bilinear", "bicubic"]
Pooling = Literal["model", "cls", "cls+mean", "stage3-mean"]


def convert_magnification(magnification: float) -> float:
    """Return the µm per pixel of an objective magnification."""
    check_option(magnification > 0, f"--mag must be above 0, got {magnification:g}")
    return MPP_AT_1X / magnification


def is_plausible_mpp(mpp: float) -> bool:
    return PLAUSIBLE_MPP_RANGE[0] <= mpp <= PLAUSIBLE_MPP_RANGE[1]


def normalize_scales(scales: Iterable[float]) -> tuple[float, ...]:
    """Return the distinct `scales` (mpp), finest first, rounded to six significant digits.

    Tensor names contain `f"{scale:g}"`, and a rounded scale can be parsed back from them exactly.
    """
    return tuple(sorted({float(f"{scale:g}") for scale in scales}))


def format_value(value: object) -> str:
    """Format a setting's value for a message."""
    if isinstance(value, tuple | list):
        return " + ".join(map(format_value, value)) or "none"
    if value is None or value is UNSET or value == "":
        return "unset"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _check_range(flag: str, value: float, minimum: float, maximum: float = math.inf) -> None:
    limits = f"between {minimum} and {maximum}" if maximum < math.inf else f"at least {minimum}"
    is_valid = minimum <= value <= maximum and value != math.inf
    check_option(is_valid, f"{flag} must be {limits}, got {value}")


@dataclass(frozen=True)
class MaskRecipe:
    method: MaskMethod = "glass"
    mpp: float = 8.0
    min_stain: float = 0.04  # optical density relative to the background
    min_area: float = 0.01  # mm²; smaller connected tissue regions are removed
    max_hole: float = 0.02  # mm²; smaller holes, such as lumens and fat cells, are filled
    keep_ink: bool = False
    # Whether each region is a bag. Equality ignores this field, which changes no tile's features,
    # so that any model can predict regions. msgspec omits it from the JSON if it is UNSET.
    split_regions: bool | UnsetType = field(default=UNSET, compare=False)

    def __post_init__(self) -> None:
        check_option(self.method in get_args(MaskMethod), f"unknown mask method {self.method!r}")
        _check_range("--mask-mpp", self.mpp, 2, 64)
        message = f"--min-stain must be between 0 and 1, exclusive, got {self.min_stain}"
        check_option(0 < self.min_stain < 1, message)
        _check_range("--min-area", self.min_area, 0)
        _check_range("--max-hole", self.max_hole, 0)
        glass_options = ("min_stain", "min_area", "max_hole", "keep_ink")
        is_default = all(getattr(self, name) == getattr(MaskRecipe, name) for name in glass_options)
        message = f"--mask-method {self.method} takes no mask option other than --mask-mpp"
        check_option(self.method == "glass" or is_default, message)


@dataclass(frozen=True)
class TilingRecipe:
    """The settings of the tile grids. The defaults are the `megt` preset."""

    scales: tuple[float, ...] = (0.5, 2.0)  # µm per pixel
    size: int = 299  # tile width and height in pixels, at every scale
    overlap: float = 0.0
    min_tissue: float = 0.25
    skip_blurred: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "scales", normalize_scales(self.scales))
        message = "scales must be between {:g} and {:g} mpp".format(*PLAUSIBLE_MPP_RANGE)
        is_plausible = bool(self.scales) and all(map(is_plausible_mpp, self.scales))
        check_option(is_plausible, f"{message}, got {format_value(self.scales)}")
        for scale in self.scales:
            check_option(
                math.isclose(scale, self.get_scale_factor(scale) * self.scales[0], rel_tol=1e-3),
                f"{scale:g} mpp is not a whole multiple of the finest scale, {self.scales[0]:g}, "
                "so their grids cannot align; tile them in separate runs",
            )
        _check_range("--size", self.size, 16, 4096)
        _check_range("--overlap (a fraction of the tile)", self.overlap, 0, 0.9)
        _check_range("--min-tissue (a fraction of the tile)", self.min_tissue, 0, 1)

    def get_scale_factor(self, scale: float) -> int:
        """Return the width of a tile at `scale`, in tiles of the finest scale."""
        return round(scale / self.scales[0])

    def restrict_scales(self, scales: Iterable[float]) -> TilingRecipe:
        """Return a copy with only `scales` and the finest scale, which determines every grid."""
        return replace(self, scales=(self.scales[0], *set(scales).intersection(self.scales)))


PRESETS = {
    "megt": TilingRecipe(),
    "prostate": TilingRecipe(scales=(1.0,), size=256, overlap=0.125, min_tissue=0.8),
}
DEFAULT_PRESET = "megt"


def get_preset(name: str) -> TilingRecipe:
    check_option(name in PRESETS, f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]


@dataclass(frozen=True)
class SelectionRecipe:
    method: SelectionMethod | Literal["all"] = "attention"
    budget: str = "25%"  # a percentage or a count of tiles
    clusters: int = 4
    components: int = 32
    map: MapName = "default"
    model: str | None = None  # the id of the model that ranks the tiles; set by the pipeline
    # With --screen-encoder: the scale of the tiles that are ranked, and that `budget` counts.
    # Otherwise that is the screen's finest scale, and msgspec omits the field from the JSON.
    mpp: float | UnsetType = UNSET

    def __post_init__(self) -> None:
        methods = (*get_args(SelectionMethod), "all")
        check_option(self.method in methods, f"unknown selection method {self.method!r}")
        budget = str(self.budget).replace(" ", "")
        if re.fullmatch(r"\d+(\.\d+)?%", budget) and 0 < float(budget[:-1]) <= 100:
            budget = f"{float(budget[:-1]):g}%"
        else:
            check_option(
                re.fullmatch(r"[1-9]\d*", budget) is not None,
                f"--budget takes a count such as 32 or a percentage such as 25%, not {budget!r}",
            )
        object.__setattr__(self, "budget", budget)
        _check_range("--clusters", self.clusters, 1)
        _check_range("components", self.components, 1)
        message = f"tiles are selected by --map default or attention, not {self.map!r}"
        check_option(self.map in get_args(MapName), message)
        message = f"--method {self.method} has no --map"
        check_option(self.needs_model or self.map == "default", message)

    @property
    def needs_model(self) -> bool:
        return self.method in ("cluster", "attention")

    def resolve_budget(self, tile_count: int) -> int:
        """Return the number of tiles to select out of `tile_count`."""
        if not self.budget.endswith("%"):
            return min(tile_count, int(self.budget))
        selected_count = math.ceil(Fraction(self.budget[:-1]) * tile_count / 100)
        return min(tile_count, max(MIN_SELECTED_TILES, selected_count))


ALL_TILES = SelectionRecipe("all", "100%")


@dataclass(frozen=True)
class StainRecipe:
    method: StainMethod = "none"
    reference: tuple[float, ...] = ()  # the target statistics that each slide is normalized to
    # The published encoders were trained on pixels as scanners store them, without ICC correction.
    icc_profiles: Literal["ignored"] = "ignored"


@dataclass(frozen=True, kw_only=True)
class EncoderRecipe:
    """An encoder's weights and preprocessing. Equality ignores its name and source."""

    name: str = field(compare=False)
    hub_id: str | None = field(compare=False)
    revision: str | None = field(compare=False)
    weights_sha256: str
    resize: int  # the width and height in pixels that each tile is resized to
    crop: int  # the size of the center crop of the resized tile, which the network receives
    interpolation: Interpolation
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pooling: Pooling
    # The arguments with which a timm config overrides its architecture's defaults, as JSON. None in
    # files of format version 1.
    model_args: str | None = field(default=None, compare=False)
    # With --concatenate: the encoders whose features are appended to this encoder's features.
    # msgspec omits the field from the JSON if it is UNSET.
    concatenated: tuple[EncoderRecipe, ...] | UnsetType = UNSET

    @property
    def encoders(self) -> list[EncoderRecipe]:
        """A recipe for each encoder: this one without `concatenated`, then the appended ones."""
        return [replace(self, concatenated=UNSET), *(self.concatenated or ())]

    def get_sort_key(self) -> str:
        """Return a key that is equal for equal recipes, and depends on neither name nor source."""
        return str(_get_settings(self))


class ImportRecipe(msgspec.Struct, frozen=True, eq=False):
    """The metadata of an external tool's features, stored instead of the other steps' recipes."""

    encoder: str  # as named in the files; empty if unknown
    features: int  # the length of a tile's feature vector
    scales: tuple[float | None, ...]  # finest first; None where unknown
    has_coordinates: bool = msgspec.field(name="places")
    # A tile's width at each scale, in the encoder's pixels and in µm; None where unknown.
    patch_size: tuple[int | None, ...] = ()
    patch_size_um: tuple[float | None, ...] = ()
    # The stride of the finest tiles in level-0 pixels, set only if their size in µm is unknown. It
    # varies by scanner, so equality ignores it.
    tile_spacing: int | None = None
    concatenated: tuple[int, ...] | UnsetType = UNSET  # --concatenate: each encoder's feature count
    is_slide_level: bool | UnsetType = UNSET  # True if a file has one vector for the whole slide

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImportRecipe) and _get_settings(self) == _get_settings(other)

    def __hash__(self) -> int:
        return hash(tuple(_get_settings(self).values()))

    def drop_sizes_unknown_to(self, other: ImportRecipe) -> ImportRecipe:
        """Return a copy with only the patch sizes that are known in both `self` and `other`."""
        sizes: dict[str, Any] = {}
        for name in ("patch_size", "patch_size_um"):
            pairs = zip(getattr(self, name), getattr(other, name), strict=False)
            sizes[name] = tuple(size for size, other_size in pairs if size and other_size)
        return replace(self, **sizes)


@dataclass(frozen=True)
class Recipe:
    """The recipe of each step that produced an artifact; None for steps that were not applied."""

    mask: MaskRecipe | None = None
    tiling: TilingRecipe | None = None
    selection: SelectionRecipe | None = None
    stain: StainRecipe | None = None
    encoder: EncoderRecipe | None = None
    imported: ImportRecipe | None = None

    @property
    def has_selection(self) -> bool:
        """Whether only some of the tiles are used."""
        return self.selection not in (None, ALL_TILES)

    @property
    def is_screened(self) -> bool:
        """Whether a screen with a separate encoder and scale selects the tiles to encode."""
        return self.selection is not None and self.selection.mpp is not UNSET

    @property
    def is_concatenated(self) -> bool:
        """Whether the features come from several encoders."""
        return any(source and source.concatenated for source in (self.encoder, self.imported))

    def find_differences(self, expected: Recipe) -> list[str]:
        """Return a message for each setting that differs from `expected`.

        An example is `tiling size is 256, not 299`. Only steps that both recipes have are compared.
        """
        if self.imported and expected != Recipe(imported=expected.imported):
            return ["features are from another tool, not wsitool"]
        if expected.imported and not self.imported:
            return ["features are from wsitool, not another tool"]
        if self.imported and expected.imported:
            units = [
                "slide" if i.is_slide_level else "tile" for i in (self.imported, expected.imported)
            ]
            if len(set(units)) > 1:
                shapes = "an array of shape (d,) is a slide's vector, and (1, d) is one tile's"
                return [f"features are one vector per {units[0]}, not per {units[1]}; {shapes}"]
        differences = []
        model_args = [recipe.encoder and recipe.encoder.model_args for recipe in (self, expected)]
        if None not in model_args and len(set(model_args)) > 1:
            differences.append("the encoder's model_args are {}, not {}".format(*model_args))
        for step, actual in vars(self).items():
            if actual and (other := getattr(expected, step)) and actual != other:
                differences += _describe_mismatches(step, actual, other)
        return differences

    def find_incompatibilities(self, expected: Recipe) -> list[str]:
        """Describe why an artifact with this recipe cannot be used where `expected` is required.

        This recipe may have additional coarse scales. Imported features may have any mpp at a scale
        whose mpp is None in `expected`.
        """
        actual = self
        if self.imported and expected.imported:
            pairs = zip(self.imported.scales, expected.imported.scales, strict=False)
            scales = tuple(None if required is None else scale for scale, required in pairs)
            actual = replace(self, imported=replace(self.imported, scales=scales))
        if self.tiling and expected.tiling:
            actual = replace(self, tiling=self.tiling.restrict_scales(expected.tiling.scales))
        return actual.find_differences(expected)


def _get_settings(recipe: Any) -> dict[str, Any]:
    """Return the fields of one step's recipe that take part in comparisons."""
    if isinstance(recipe, ImportRecipe):
        names = ["encoder", "features", "scales", "patch_size", "patch_size_um", "concatenated"]
        names.append("is_slide_level")
    else:
        names = [setting.name for setting in fields(recipe) if setting.compare]
    return {name: getattr(recipe, name) for name in names}


def _describe_mismatches(step: str, actual: Any, expected: Any) -> list[str]:
    if step == "encoder":
        names = [format_value([e.name for e in recipe.encoders]) for recipe in (actual, expected)]
        if names[0] != names[1]:
            return ["encoder is {}, not {}".format(*names)]
        if actual.concatenated:
            pairs = zip(actual.encoders, expected.encoders, strict=False)
            return [text for pair in pairs for text in _describe_mismatches(step, *pair)]
    if step == "imported" and expected.concatenated and not actual.concatenated:
        count = len(expected.concatenated)
        return [f"it is 1 of {count} files to concatenate; the other directories lack this slide"]
    if step in ("selection", "stain") and actual.method != expected.method:
        return [f"{step} is {actual.method}, not {expected.method}"]
    if step == "imported":
        actual, expected = (
            actual.drop_sizes_unknown_to(expected),
            expected.drop_sizes_unknown_to(actual),
        )
    return [
        f"{step} {name} is {format_value(value)}, not {format_value(getattr(expected, name))}"
        for name, value in _get_settings(actual).items()
        if value != getattr(expected, name)
    ]
