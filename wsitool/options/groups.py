"""The option groups: frozen dataclasses that a Python caller may pass as one keyword.

Artifacts do not store these groups. They store a recipe, which `pipeline/recipe_resolution.py`
derives from a `Request`.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from wsitool import recipes
from wsitool.errors import check_option
from wsitool.options.spec import InMemoryTable, OptionSpec
from wsitool.recipes import MaskRecipe, SelectionRecipe, StainMethod, TilingRecipe

DEFAULT_ENCODER = "ctranspath"
DEFAULT_BACKBONE = "vgg11_bn.tv_in1k"
DEFAULT_SCREEN_MPP = 2.0
DEFAULT_FORMATS = ("png", "geojson", "html")
DEFAULT_CMAP = "viridis"
CLASS_MAP = "class"  # the value of --map for the tissue classes
DEFAULT_TEST_FRACTION = 0.2
MODEL_ENV_VAR = "WSITOOL_MODEL"  # the environment variable that sets the default for --model
CONFIG_SUFFIX = ".config.toml"  # a run saves its options as COMMAND.config.toml
SCHEDULER_ADDRESS_PATTERN = r"((tcp|tls)://)?[\w.:\[\]-]+:\d+"

PathArgument = str | os.PathLike[str]
InputPaths = PathArgument | Iterable[PathArgument]
RecipeOverrides = Mapping[str, Any]  # a subset of a recipe's fields, by name
ClassScheme = Literal["names", "grade3", "isup"]
Stage = Literal["both", "screen", "grade"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
PatientIds = Literal["same", "other"]  # whether equal ids in two tables are the same patient
StringOrSequence = str | Sequence[str]  # the value of a repeatable option

label_option = partial(OptionSpec, panel="Labels")
stage_option = partial(OptionSpec, panel="Two-stage")
map_option = partial(OptionSpec, panel="Map")
execution_option = partial(OptionSpec, panel="Running")


@dataclass(frozen=True)
class Request:
    """The requested recipe. An unset field comes from the model, the input or the default."""

    mask: MaskRecipe | RecipeOverrides | None = None
    tiling: TilingRecipe | RecipeOverrides | str | None = None  # a string names a preset
    encoder: str | None = None
    encoder_weights: Path | str | None = None
    slide_mpp: float | Path | str | InMemoryTable | None = None  # a number or a per-slide table
    selection: SelectionRecipe | RecipeOverrides | None = None
    stain: StainMethod | None = None
    stain_reference: Path | str | None = None  # the image whose colors slides are normalized to
    regions: Path | str | None = None  # an annotation file or directory that restricts the tissue
    region_class: StringOrSequence = ()  # the annotation classes of `regions` to keep; default: all
    exclude_class: StringOrSequence = ()  # the annotation classes of `regions` to subtract
    concatenate: bool = False  # join each slide's feature files from several encoders
    screen_weights: Path | None = None  # a local copy of the encoder of a model's screen

    def __post_init__(self) -> None:
        if isinstance(self.tiling, str):
            object.__setattr__(self, "tiling", recipes.get_preset(self.tiling))
        recipe_types = {"mask": MaskRecipe, "tiling": TilingRecipe, "selection": SelectionRecipe}
        for step, recipe_type in recipe_types.items():
            check_option(
                isinstance(value := getattr(self, step), recipe_type | Mapping | None),
                f"{step} takes a {recipe_type.__name__} or a dict of its settings, not {value!r}",
            )
        check_option(self.stain in (None, *get_args(StainMethod)), f"unknown stain {self.stain!r}")
        check_option(
            self.stain_reference is None or self.stain not in (None, "none"),
            "--stain-reference needs --stain reinhard or --stain macenko",
        )
        check_option(
            self.regions is not None or not (self.region_class or self.exclude_class),
            "--region-class and --exclude-class need --regions",
        )


@dataclass(frozen=True)
class LabelTable:
    """A label table and the options for reading it. An unset column has its default name."""

    path: Path | str | InMemoryTable  # a table, or a directory with one subdirectory per class
    slide_column: Annotated[
        str | None, label_option("The column of slide ids.", "COLUMN", "slide_id")
    ] = None
    label_column: Annotated[
        StringOrSequence, label_option("A column of classes to predict.", "COLUMN", "label")
    ] = ()
    patient_column: Annotated[
        str | None, label_option("The column of patient ids.", "COLUMN", "patient_id")
    ] = None
    classes: Annotated[
        ClassScheme | None,
        label_option("Use the labels as they are (names), or group Gleason scores into benign, "
                     "low and high grade (grade3) or into ISUP grade groups (isup).",
                     default_text="grade3 for Gleason scores, else names"),
    ] = None  # fmt: skip
    benign: Annotated[
        str | None, label_option("The label that means benign, if it is not named so.", "NAME")
    ] = None
    slide_table: Annotated[
        Path | str | InMemoryTable | None,
        label_option("A second table that gives each slide's patient, for when the first has one "
                     "row per patient.", "TABLE"),
    ] = None  # fmt: skip
    value_column: Annotated[
        StringOrSequence, label_option("A column of numbers to predict (regression).", "COLUMN")
    ] = ()
    time_column: Annotated[
        StringOrSequence,
        label_option("A column of follow-up times, to predict survival.", "COLUMN"),
    ] = ()
    event_column: Annotated[
        StringOrSequence,
        label_option("For each --time-column, the column of event (1) or censored (0).", "COLUMN"),
    ] = ()
    survival_at: Annotated[
        Sequence[float],
        label_option(
            "A time at which to predict the chance of survival.", "TIME", "three round times"
        ),
    ] = ()
    where: Annotated[
        StringOrSequence,
        label_option(
            "Use only the rows that have one of these values; with !=, only the other rows.",
            "COLUMN=A,B",
        ),
    ] = ()
    test_where: Annotated[
        StringOrSequence,
        label_option("Hold out the rows that have these values as the test set.", "COLUMN=A,B"),
    ] = ()
    merge: Annotated[
        StringOrSequence, label_option("Rename a class, or merge it into another.", "OLD=NEW")
    ] = ()
    site_column: Annotated[
        str | None,
        label_option("The column of sites or hospitals, to check whether they explain the result.",
                     "COLUMN"),
    ] = None  # fmt: skip
    sheet: Annotated[
        str | None,
        label_option("The worksheet of an xlsx table.", "NAME", "the one with the named columns"),
    ] = None
    patient_pattern: Annotated[
        str | None,
        label_option("A regular expression whose first group finds the patient id in a slide id; "
                     "or none, if each patient has one slide.", "REGEX|none"),
    ] = None  # fmt: skip
    missing_value: Annotated[
        StringOrSequence,
        label_option("A code, such as 999, that means no value. COLUMN=CODE limits it to one "
                     "column, and COLUMN=none states that the column has no such code.", "CODE"),
    ] = ()  # fmt: skip
    event_value: Annotated[
        StringOrSequence,
        label_option("A value of --event-column that means an event; the other values are "
                     "censored. COLUMN=VALUE limits it to one column.", "VALUE"),
    ] = ()  # fmt: skip
    censored_column: Annotated[
        StringOrSequence,
        label_option(
            "In place of --event-column, a column of censored (1) or event (0).", "COLUMN"
        ),
    ] = ()
    time_unit: Annotated[
        str | None,
        label_option("The unit of --time-column: days, weeks, months or years. For a model that "
                     "records no unit, evaluate takes MODEL=TABLE, such as months=days.", "UNIT",
                     "the unit in the column's name"),
    ] = None  # fmt: skip
    ordered: Annotated[
        StringOrSequence,
        label_option("The classes of a grade or stage, lowest first. With several label columns, "
                     "write COLUMN=A,B,C.", "A,B,C"),
    ] = ()  # fmt: skip


def to_list(values: str | Iterable[str] | None) -> list[str]:
    """Return the values of a repeatable option as a list."""
    return [values] if isinstance(values, str) else list(values or ())


@dataclass(frozen=True)
class Stages:
    """The options of `train` for architectures that read pixels or selected tiles."""

    stage: Annotated[
        Stage, stage_option("Train both stages, or only the screening or the grading model.")
    ] = "both"
    screen_model: Annotated[
        Path | str | None, stage_option("A trained model that selects the tiles to grade.", "MODEL")
    ] = None
    backbone: Annotated[
        str | None,
        stage_option(
            "The CNN to fine-tune: a timm name, hub id or directory.", "NAME", DEFAULT_BACKBONE
        ),
    ] = None
    pretrain: Annotated[
        Path | str | None,
        stage_option(
            "Pretrain the backbone on these tile images, one subdirectory per class.", "DIR"
        ),
    ] = None
    pretrain_mpp: Annotated[
        float | None,
        stage_option("The resolution of the --pretrain images, in µm per pixel.", "MPP"),
    ] = None
    cache_gb: Annotated[
        float, stage_option("Memory for caching features or the frozen layers' output.", "GB")
    ] = 4.0
    screen_encoder: Annotated[
        str | None,
        OptionSpec("Train a screen on this small encoder's features, so that --encoder encodes "
                   "only the --budget tiles that the screen selects.", "NAME", panel="Selection"),
    ] = None  # fmt: skip
    screen_mpp: Annotated[
        float | None,
        OptionSpec("The resolution of the tiles that --screen-encoder encodes, in µm per pixel.",
                   "MPP", DEFAULT_SCREEN_MPP, panel="Selection"),
    ] = None  # fmt: skip

    def __post_init__(self) -> None:
        check_option(
            self.screen_mpp is None or bool(self.screen_encoder),
            "--screen-mpp needs --screen-encoder",
        )
        check_option(self.stage in get_args(Stage), f"unknown stage {self.stage!r}")
        check_option(
            (self.pretrain is None) == (self.pretrain_mpp is None),
            "--pretrain and --pretrain-mpp go together: images do not state their resolution",
        )
        check_option(
            self.stage != "screen" or not self.screen_model,
            "--screen-model cannot be combined with --stage screen",
        )
        check_option(self.cache_gb >= 0, f"--cache-gb must be at least 0, got {self.cache_gb}")


@dataclass(frozen=True)
class MapChoice:
    """The options that select which of a model's per-tile score maps is drawn or evaluated."""

    scale: Annotated[
        float | None,
        map_option("Use the map at this resolution, in µm per pixel.", "MPP", "the finest"),
    ] = None
    map: Annotated[
        str,
        map_option("Which map to use: default (the form of attention that suits the model), "
                   "attention (its raw weights), effect (how each tile raises or lowers the "
                   "prediction) or class (the tissue classes of --tile-labels).", "NAME"),
    ] = "default"  # fmt: skip
    of_class: Annotated[
        str | None,
        map_option("Use this class's map, if the model has one per class.", "NAME", flag="--class"),
    ] = None
    target: Annotated[
        str | None,
        map_option("For a model with several targets, whose effect map to use.", "COLUMN"),
    ] = None

    def __post_init__(self) -> None:
        if self.scale is not None:
            object.__setattr__(self, "scale", recipes.normalize_scales([self.scale])[0])
        if self.of_class is not None:
            check_option(self.map in ("default", CLASS_MAP), "give --map or --class, not both")
        check_option(self.map != CLASS_MAP or not self.target, "--map class has no --target")


@dataclass(frozen=True)
class Annotations:
    """Lesion annotations, and the classes or mask values that mark lesions and normal tissue."""

    path: Path | str  # a directory of files named after the slides, or one slide's file
    lesion: Annotated[
        Sequence[str],
        map_option(
            "An annotation class or mask value that marks a lesion.", "CLASS", "the only class"
        ),
    ] = ()
    cut_out: Annotated[
        Sequence[str],
        map_option(
            "An annotation class or mask value that marks normal tissue in a lesion.", "CLASS"
        ),
    ] = ()


@dataclass(frozen=True)
class Execution:
    """The options for hardware and parallelism. None of them is part of a recipe."""

    device: Annotated[
        str,
        execution_option("Where to compute: auto, cpu, cuda (every GPU), cuda:N or mps.", "NAME"),
    ] = "auto"
    precision: Annotated[
        Precision,
        execution_option("The precision of the arithmetic; auto uses 16 bits where faster."),
    ] = "auto"
    workers: Annotated[
        int | None, execution_option("How many threads to use.", "N", "one per core")
    ] = None
    batch_size: Annotated[
        int | None, execution_option("How many tiles a GPU encodes at once.", "N", 64)
    ] = None
    allow_failures: Annotated[
        bool, execution_option("Exit with status 0 even if some slides fail.")
    ] = False
    shard: Annotated[
        str | None,
        execution_option(
            "Do only part I of N parts, for job arrays. I may count from 0 or from 1.", "I/N"
        ),
    ] = None
    scheduler: Annotated[
        str | None,
        execution_option("Run on a Dask cluster, whose scheduler is at this address.", "ADDRESS"),
    ] = None

    def __post_init__(self) -> None:
        check_option(
            re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device) is not None,
            f"--device takes auto, cpu, cuda, cuda:N or mps, not {self.device!r}",
        )
        check_option(self.precision in get_args(Precision), f"unknown precision {self.precision!r}")
        for flag, count in ("--workers", self.workers), ("--batch-size", self.batch_size):
            check_option(count is None or count >= 1, f"{flag} must be at least 1, got {count}")
        check_option(
            self.shard is None or re.fullmatch(r"\d{1,9}/[1-9]\d{0,8}", self.shard) is not None,
            f"--shard takes I/N, such as 3/10, not {self.shard!r}",
        )
        shard_index, shard_count = self.shard_index_and_count
        check_option(shard_index <= shard_count, f"--shard {self.shard}: I must be at most N")
        check_option(
            self.scheduler is None or bool(re.fullmatch(SCHEDULER_ADDRESS_PATTERN, self.scheduler)),
            "--scheduler takes an address, such as tcp://127.0.0.1:8786 or tls://node:8786, "
            f"not {self.scheduler!r}",
        )

    @property
    def shard_index_and_count(self) -> tuple[int, int]:
        index, count = (self.shard or "1/1").split("/")
        return int(index), int(count)

    def is_in_shard(self, key: str | int) -> bool:
        """Return whether `key`, a slide id or a job number, belongs to this shard.

        Shard 0 equals shard N, so a job array may count from 0 or from 1.
        """
        if isinstance(key, str):
            key = int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:8])
        index, count = self.shard_index_and_count
        return (key + 1 - index) % count == 0
