"""The options of each command, declared once for the command line, Python and `--config` files.

A command is a dataclass: its docstring is its help text, and each field is an option. This module
imports no heavy library, so that `--help` is instant. `api` runs a command, and `cli` prints its
result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from wsitool.errors import check_option
from wsitool.models.registry import ARCHITECTURES, DEFAULT_ARCHITECTURE
from wsitool.options import base, groups
from wsitool.options.groups import LabelTable, MapChoice, PathArgument, label_option, map_option
from wsitool.options.spec import OptionGroup, OptionSpec

split_option = partial(OptionSpec, panel="Splits")
tissue_option = partial(OptionSpec, panel="Tissue")

InputsOption = Annotated[
    Sequence[PathArgument],
    OptionSpec("Slides, or the output of an earlier command: files, directories, or - to read "
               "paths from standard input."),
]  # fmt: skip
OutOption = Annotated[Path, OptionSpec("The directory to write to.", "DIR")]
ModelOption = Annotated[
    Path | None,
    OptionSpec("A trained model: its directory, or hf-hub:OWNER/NAME.", "MODEL",
               "$WSITOOL_MODEL, then ./model"),
]  # fmt: skip
OutputFormat = Literal["table", "csv", "json"]
FormatOption = Annotated[
    OutputFormat, OptionSpec("How to print the result.", is_python_keyword=False)
]
SeedOption = Annotated[
    int, OptionSpec("The random seed. The same seed gives the same result.", "N")
]
ForceOption = Annotated[bool, OptionSpec("Recompute every slide, even those that are up to date.")]
SummaryOption = Annotated[
    bool, OptionSpec("Do not rebuild the output directory's summary table or index page.")
]
CmapOption = Annotated[str, OptionSpec("A matplotlib colour map; jet is blue to red.", "NAME")]
PositiveOption = Annotated[
    str | None,
    OptionSpec(
        "With two classes, the positive one. Sensitivity, recall and F1 refer to it.", "CLASS"
    ),
]
AllowMissingOption = Annotated[
    bool, OptionSpec("Continue even if some labelled slides are missing or fail.")
]
TileClassOption = Annotated[
    Sequence[str],
    tissue_option("Rename an annotation class or mask value to a tissue class.", "OLD=NEW"),
]
MapChoiceGroup = Annotated[MapChoice, OptionGroup()]
AnnotationsGroup = Annotated[
    groups.Annotations | None,
    OptionGroup(
        map_option(
            "Lesion annotations (GeoJSON, XML, .ndpa or masks), named after the slides.", "DIR"
        )
    ),
]
LABELS_SPEC = label_option(
    "A CSV, xlsx or parquet table with the columns slide_id, label and optionally patient_id and "
    "split; or a directory with one subdirectory of slides per class.",
    "TABLE",
)
# The fields of `LabelTable` that apply to a table without targets.
TABLE_FORMAT_FIELDS = (
    "slide_column",
    "patient_column",
    "patient_pattern",
    "slide_table",
    "sheet",
    "missing_value",
)


@dataclass
class Info(base.Command):
    """Describe slides, models or any file that wsitool wrote, and how each was made."""

    example = "wsitool info slide.svs features/ model/"

    inputs: InputsOption
    slide_mpp: base.SlideMppOption = None
    _: KW_ONLY
    format: FormatOption = "table"


@dataclass
class Qc(base.MaskOptions):
    """Check slides for blur, pen marks, folds, unusual staining, damage and duplicates."""

    example = "wsitool qc slides/"

    inputs: InputsOption
    out: OutOption = Path("qc")
    _: KW_ONLY
    summary: SummaryOption = True
    force: ForceOption = False


@dataclass
class Mask(base.SplittingOptions):
    """Find the tissue on each slide, leaving out glass and pen marks, and draw a preview."""

    example = "wsitool mask slides/ -o masks/"

    inputs: InputsOption
    out: OutOption = Path("masks")
    _: KW_ONLY
    force: ForceOption = False


@dataclass
class Tile(base.TilingOptions):
    """Divide the tissue into tiles (patches), at one resolution or several."""

    example = "wsitool tile masks/ --mag 20 --mag 5 --size 256"

    inputs: InputsOption
    out: OutOption = Path("tiles")
    _: KW_ONLY
    images: Annotated[bool, OptionSpec("Also save each tile as a PNG image.")] = False
    force: ForceOption = False


@dataclass
class Embed(base.EmbeddingOptions):
    """Extract a feature vector from each tile with a pretrained encoder."""

    example = "wsitool embed tiles/ --encoder ctranspath"

    inputs: InputsOption
    out: OutOption = Path("features")
    _: KW_ONLY
    force: Annotated[
        bool, OptionSpec("Recompute every slide, and replace features made with other settings.")
    ] = False
    export: Annotated[
        Literal["h5"] | None,
        OptionSpec("Also save the features in CLAM's and TRIDENT's HDF5 format. The inputs may "
                   "then be feature files."),
    ] = None  # fmt: skip


@dataclass
class Explore(base.EmbeddingOptions):
    """Map a cohort by its features, and find similar slides, outliers and batch effects."""

    example = "wsitool explore features/ --labels clinical.csv --by site"

    inputs: InputsOption
    out: OutOption = Path("explore")
    _: KW_ONLY
    labels: Annotated[
        LabelTable | None,
        OptionGroup(
            label_option("A CSV, xlsx or parquet table with a row for each slide.", "TABLE"),
            include=(*TABLE_FORMAT_FIELDS, "where"),
        ),
    ] = None
    by: Annotated[
        Sequence[str],
        label_option("A column to colour the map by, and to try to predict from the features.",
                     "COLUMN", "label, site, institution, hospital and scanner"),
    ] = ()  # fmt: skip
    like: Annotated[
        str | Path | None,
        OptionSpec("Only print the slides that are most similar to this one.", "SLIDE"),
    ] = None
    model: Annotated[
        Path | None,
        OptionSpec(
            "Use this trained model's representation of each slide.",
            "MODEL",
            "the mean of its features",
        ),
    ] = None
    scale: Annotated[
        float | None,
        OptionSpec("Use the features at this resolution, in µm per pixel.", "MPP", "the finest"),
    ] = None
    neighbours: Annotated[int, OptionSpec("How many similar slides to list for a slide.", "N")] = 10
    clusters: Annotated[int, OptionSpec("How many clusters of similar tiles to form.", "N")] = 12
    seed: SeedOption = 0
    format: FormatOption = "table"
    work_dir: Annotated[
        Path, OptionSpec("The directory for features that have to be computed first.", "DIR")
    ] = Path("work")
    execution: Annotated[groups.Execution, OptionGroup(exclude=("shard",))] = groups.Execution()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_option(
            self.neighbours >= 1, f"--neighbours must be at least 1, got {self.neighbours}"
        )
        check_option(
            1 <= self.clusters <= 100, f"--clusters must be between 1 and 100, got {self.clusters}"
        )
        check_option(0 <= self.seed < 2**32, f"--seed must be in [0, 2**32), got {self.seed}")
        check_option(self.like is not None or self.format == "table", "--format needs --like")

    def get_saved_config_directory(self) -> Path | None:
        return self.out if self.like is None else None


@dataclass
class Select(base.SelectionOptions):
    """Select the most informative tiles, by a model's attention or by blue ratio."""

    example = "wsitool select biopsy.svs --model model/ --method cluster --budget 25%"

    inputs: InputsOption
    out: OutOption = Path("selected")
    _: KW_ONLY
    model: ModelOption = None
    force: ForceOption = False


@dataclass
class Train(base.SelectionOptions):
    """Train a model to predict classes, numbers or survival, and score it on held-out patients."""

    example = "wsitool train features/ --labels labels.csv --arch megt --set epochs=50"

    inputs: InputsOption
    labels: Annotated[LabelTable, OptionGroup(LABELS_SPEC)]
    out: OutOption = Path("model")
    _: KW_ONLY
    arch: Annotated[
        Sequence[str],
        OptionSpec(
            f"The architecture, or several to compare: {', '.join(ARCHITECTURES)}.", "NAME,…"
        ),
    ] = (DEFAULT_ARCHITECTURE,)
    settings: Annotated[
        Mapping[str, object],
        OptionSpec("Change a hyperparameter, such as epochs=20.", "KEY=VALUE", flag="--set"),
    ] = field(default_factory=dict)
    paper: Annotated[
        bool,
        OptionSpec("Build and train the model as published, without wsitool's improvements. --set "
                   "still overrides a value."),
    ] = False  # fmt: skip
    search: Annotated[
        Sequence[str],
        OptionSpec("Try each value of a hyperparameter, and keep the best on each fold's "
                   "validation slides.", "KEY=A,B"),
    ] = ()  # fmt: skip
    scales: Annotated[
        Sequence[float],
        OptionSpec("Which of the tiles' resolutions the model reads, in µm per pixel.", "MPP",
                   "the finest; two-scale models add the coarsest", flag="--scale"),
    ] = ()  # fmt: skip
    concatenate: Annotated[
        bool,
        base.encoder_option("Join the features of the same tiles from several encoders, each given "
                            "as a directory."),
    ] = False  # fmt: skip
    val_fraction: Annotated[
        float | None,
        split_option("The fraction of training patients used for validation, unless the table has "
                     "val rows.", "0-1", "0.1; 0.2 for two-stage"),
    ] = None  # fmt: skip
    test_fraction: Annotated[
        float | None,
        split_option("The fraction of patients held out for testing, unless the table has a split "
                     "column.", "0-1", f"{groups.DEFAULT_TEST_FRACTION}; 0 with --folds"),
    ] = None  # fmt: skip
    folds: Annotated[
        int | str | None,
        split_option("Cross-validate with N folds, or with the folds in a column. The saved model "
                     "averages the folds' networks.", "N|COLUMN"),
    ] = None  # fmt: skip
    group_column: Annotated[
        str | None,
        split_option(
            "Keep the rows that share a value, such as a site, in the same fold.", "COLUMN"
        ),
    ] = None
    repeats: Annotated[
        int, split_option("Repeat the whole training with new splits, as one model for each.", "N")
    ] = 1
    train_fraction: Annotated[
        Sequence[str],
        split_option("Train on this fraction of the training patients. Several give a learning "
                     "curve.", "0-1,…", "1"),
    ] = ()  # fmt: skip
    splits_from: Annotated[
        Path | None, split_option("Reuse the splits and folds of this earlier model.", "MODEL")
    ] = None
    ensemble: Annotated[
        int, OptionSpec("Train this many networks per fold, and average them.", "N")
    ] = 1
    covariate: Annotated[
        Sequence[str],
        OptionSpec("A column, such as age, to give the model beside the image.", "COLUMN"),
    ] = ()
    per: Annotated[
        Literal["slide", "patient"],
        OptionSpec("Predict for each slide, or for each patient from all of their slides."),
    ] = "slide"
    init: Annotated[
        Path | None, OptionSpec("Fine-tune: start from this model's weights.", "MODEL")
    ] = None
    patient_ids: Annotated[
        groups.PatientIds | None,
        OptionSpec("When ids also occur in the training table of --init or --screen-model, "
                   "whether they name the same people."),
    ] = None  # fmt: skip
    positive: PositiveOption = None
    sensitivity: Annotated[
        float | None,
        OptionSpec("For two classes, set the threshold to reach this sensitivity.", "0-1",
                   "where sensitivity equals specificity"),
    ] = None  # fmt: skip
    run_name: Annotated[
        str | None,
        OptionSpec(
            "The name that `evaluate` shows for this run.", "NAME", "its directory", flag="--name"
        ),
    ] = None
    seed: SeedOption = 0
    work_dir: Annotated[
        Path,
        OptionSpec("The directory for computed features, cached tiles and checkpoints.", "DIR"),
    ] = Path("work")
    allow_missing: AllowMissingOption = False
    force: Annotated[
        bool, OptionSpec("Replace a model that is already in the output directory.")
    ] = False
    stages: Annotated[groups.Stages, OptionGroup()] = groups.Stages()
    tile_labels: Annotated[
        str | None,
        tissue_option("Also train a tile classifier, for areas and class maps: from a directory "
                      "of annotations, from one with a subdirectory of tile images per class, or "
                      "from the slide labels.", "DIR|slide"),
    ] = None  # fmt: skip
    tile_mpp: Annotated[
        float | None,
        tissue_option("The resolution of the --tile-labels images, in µm per pixel.", "MPP"),
    ] = None
    tile_class: TileClassOption = ()

    @property
    def architectures(self) -> list[str]:
        """The names in `arch`, whose values may be comma-separated lists."""
        return ",".join(self.arch).replace(" ", "").split(",")

    def build_request(self) -> groups.Request:
        request = super().build_request()
        return replace(request, concatenate=self.concatenate or request.concatenate)

    def get_saved_config_directory(self) -> Path | None:
        """Return `run/`, which model uploads exclude, or None for a shard (it writes no model)."""
        return None if self.execution.shard else self.out / "run"


@dataclass
class Predict(base.ScreenOptions):
    """Predict with a trained model. It masks, tiles and embeds slides as it did in training."""

    example = "wsitool predict slide.svs --model model/"

    inputs: InputsOption
    out: OutOption = Path("predictions")
    _: KW_ONLY
    model: ModelOption = None
    format: FormatOption = "table"
    summary: SummaryOption = True
    force: ForceOption = False
    clinical: Annotated[
        LabelTable | None,
        OptionGroup(
            OptionSpec(
                "A table of the slides' covariates and patients, if the model uses them.", "TABLE"
            ),
            include=TABLE_FORMAT_FIELDS,
        ),
    ] = None
    effects: Annotated[
        bool,
        OptionSpec("For a classifier, also compute the map that `heatmap --map effect` draws."),
    ] = False


@dataclass
class Heatmap(base.ScreenOptions):
    """Draw a model's attention over each slide. The output of `predict` needs no --model."""

    example = "wsitool heatmap predictions/ --as png,html,tiff"
    omits_paths_from_config = True

    inputs: InputsOption
    out: OutOption = Path("heatmaps")
    _: KW_ONLY
    model: ModelOption = None
    formats: Annotated[
        Sequence[str],
        OptionSpec(
            "The files to write: png, geojson (for QuPath), tiff, html.", "FORMAT,…", flag="--as"
        ),
    ] = groups.DEFAULT_FORMATS
    cmap: CmapOption = groups.DEFAULT_CMAP
    tiff_mpp: Annotated[
        float | None, OptionSpec("The TIFF's resolution, in µm per pixel.", "MPP", "the slide's")
    ] = None
    summary: SummaryOption = True
    force: ForceOption = False
    choice: MapChoiceGroup = MapChoice()
    annotations: AnnotationsGroup = None


@dataclass
class View(base.Command):
    """Open slides, masks, selections and predictions in the browser, at full resolution."""

    example = "wsitool view predictions/ masks/"

    inputs: InputsOption
    _: KW_ONLY
    port: Annotated[int | None, OptionSpec("The port on 127.0.0.1.", "N", "any free one")] = None
    browser: Annotated[bool, OptionSpec("Print the address, and do not open it.")] = True
    review: Annotated[
        Path | None,
        OptionSpec("Save each slide's verdict, corrected label and note in this CSV table, which "
                   "train reads as --labels.", "FILE"),
    ] = None  # fmt: skip
    labels: Annotated[
        Path | None,
        OptionSpec("A label table whose rows and columns are copied into a new --review table.",
                   "TABLE"),
    ] = None  # fmt: skip
    slide_mpp: base.SlideMppOption = None
    cmap: CmapOption = groups.DEFAULT_CMAP
    choice: MapChoiceGroup = MapChoice()
    annotations: AnnotationsGroup = None


@dataclass
class Evaluate(base.Command):
    """Score predictions against labels and write a report. Several are compared with the first."""

    example = "wsitool evaluate predictions/ --labels labels.csv --by site"

    inputs: Annotated[
        Sequence[PathArgument],
        OptionSpec("Directories of predictions, or models, whose held-out slides are scored."),
    ]
    labels: Annotated[LabelTable, OptionGroup(LABELS_SPEC, exclude=("test_where", "survival_at"))]
    out: OutOption = Path("evaluation")
    _: KW_ONLY
    by: Annotated[
        Sequence[str],
        OptionSpec("Also score and compare the subgroups in this column. Numbers are cut at their "
                   "tertiles, or as in age=50,65.", "COLUMN"),
    ] = ()  # fmt: skip
    describe: Annotated[
        Sequence[str],
        OptionSpec("A column for the report's table of the patients' characteristics.", "COLUMN",
                   "the covariates, age, sex, race, stage, grade and site"),
    ] = ()  # fmt: skip
    positive: PositiveOption = None
    seed: SeedOption = 0
    allow_missing: AllowMissingOption = False
    allow_trained: Annotated[
        bool, OptionSpec("Also score the patients that the model was trained on.")
    ] = False
    patient_ids: Annotated[
        groups.PatientIds | None,
        OptionSpec(
            "When slide or patient ids also occur in the training table, whether they name the "
            "same people."
        ),
    ] = None
    format: FormatOption = "table"
    choice: MapChoiceGroup = MapChoice()
    annotations: AnnotationsGroup = None
    tile_class: TileClassOption = ()
    heatmaps: Annotated[
        Sequence[Path],
        OptionSpec("A directory of these predictions' heatmaps, for the report to link to.", "DIR",
                   "heatmaps"),
    ] = (Path("heatmaps"),)  # fmt: skip


@dataclass(kw_only=True)
class Encoders(base.Command):
    """List the encoders that can be chosen by name, with their licences."""

    example = "wsitool encoders --format csv"

    format: FormatOption = "table"


class Doctor(base.Command):
    """Check this machine's libraries, and that its CPU and GPUs compute correctly."""

    example = "wsitool doctor"


@dataclass
class Sample(base.Command):
    """Generate a small labelled cohort of synthetic slides, to try the commands on."""

    example = "wsitool sample demo/ && wsitool mask demo/slides/"

    out: Annotated[Path, OptionSpec("The directory to write slides/, lesions/ and labels.csv to.")]
    _: KW_ONLY
    slides: Annotated[
        int, OptionSpec("How many slides: a third each benign, low grade and high grade.", "N")
    ] = 24
    seed: SeedOption = 0


# In the order of `wsitool --help`.
ALL: tuple[type[base.Command], ...] = (
    Info,
    Qc,
    Mask,
    Tile,
    Embed,
    Explore,
    Select,
    Train,
    Predict,
    Heatmap,
    View,
    Evaluate,
    Encoders,
    Doctor,
    Sample,
)
