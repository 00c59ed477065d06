"""The signatures that type checkers and editors see for the functions of `wsitool`.

Generated from `wsitool/options/` by `python -m tests.signatures`. Do not edit.
"""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict, Unpack

import polars as pl

from wsitool.api.evaluate import EvaluationResult
from wsitool.api.explore import Exploration
from wsitool.api.info import DescriptionList
from wsitool.api.predict import PredictionRun
from wsitool.api.qc import QualityReport
from wsitool.api.train import TrainingResult
from wsitool.options.groups import Annotations, Execution, LabelTable, MapChoice, Request, Stages
from wsitool.pipeline.runner import Run
from wsitool.utils.progress import Progress
from wsitool.viewer.server import Viewer

class _PandasTable(Protocol):
    def itertuples(self) -> Any: ...

type _Path = str | PathLike[str]
type _Text = _Path | float  # a number is converted to text, as in `positive=1`
type _Table = pl.DataFrame | pl.LazyFrame | _PandasTable
type _OneOrMore[T] = T | Iterable[T]
type _Inputs = _Path | Iterable[_Path | Iterable[_Path]]  # a result iterates over its paths

class _HeatmapAnnotations(TypedDict, total=False):
    lesion: _OneOrMore[_Text]
    cut_out: _OneOrMore[_Text]

class _MaskExecution(TypedDict, total=False):
    workers: int | None
    allow_failures: bool
    shard: _Text | None
    scheduler: _Text | None

class _HeatmapChoice(TypedDict, total=False):
    scale: float | None
    map: _Text
    class_: _Text | None
    target: _Text | None

class _Command(TypedDict, total=False):
    config: _Path | None
    verbose: bool
    quiet: bool
    debug: bool
    progress: Progress

class _ExploreExecution(TypedDict, total=False):
    device: _Text
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    workers: int | None
    batch_size: int | None
    allow_failures: bool
    scheduler: _Text | None

class _PredictClinical(TypedDict, total=False):
    slide_column: _Text | None
    patient_column: _Text | None
    slide_table: _Path | _Table | None
    sheet: _Text | None
    patient_pattern: _Text | None
    missing_value: _OneOrMore[_Text]

class _EmbeddingExecution(_ExploreExecution, total=False):
    shard: _Text | None

class _ExploreLabels(_PredictClinical, total=False):
    where: _OneOrMore[_Text]

class _MaskOptions(_Command, total=False):
    slide_mpp: float | _Path | _Table | None
    regions: _Path | None
    region_class: _OneOrMore[_Text]
    exclude_class: _OneOrMore[_Text]
    mask_method: Literal["glass", "hue", "none"] | None
    mask_mpp: float | None
    min_stain: float | None
    min_area: float | None
    max_hole: float | None
    keep_ink: bool
    request: Request
    execution: Execution

class _SplittingOptions(_MaskOptions, total=False):
    split_regions: bool

class _EvaluateLabels(_ExploreLabels, total=False):
    label_column: _OneOrMore[_Text]
    classes: Literal["names", "grade3", "isup"] | None
    benign: _Text | None
    value_column: _OneOrMore[_Text]
    time_column: _OneOrMore[_Text]
    event_column: _OneOrMore[_Text]
    merge: _OneOrMore[_Text]
    site_column: _Text | None
    event_value: _OneOrMore[_Text]
    censored_column: _OneOrMore[_Text]
    time_unit: _Text | None
    ordered: _OneOrMore[_Text]

class _TilingOptions(_SplittingOptions, total=False):
    preset: _Text | None
    mpp: _OneOrMore[float]
    mag: _OneOrMore[float]
    size: int | None
    overlap: float | None
    min_tissue: float | None
    skip_blurred: bool

class _EmbeddingOptions(_TilingOptions, total=False):
    encoder: _Text | None
    encoder_weights: _Path | None
    stain: Literal["none", "reinhard", "macenko"] | None
    stain_reference: _Path | None

class _ScreenOptions(_EmbeddingOptions, total=False):
    screen_weights: _Path | None

class _SelectionOptions(_ScreenOptions, total=False):
    method: Literal["cluster", "attention", "blue-ratio"] | None
    budget: _Text | None
    clusters: int | None
    map: Literal["default", "attention"] | None

class _InfoKeywords(_Command, total=False): ...

def info(
    inputs: _Inputs = ...,
    slide_mpp: float | _Path | _Table | None = ...,
    **keywords: Unpack[_InfoKeywords],
) -> dict[str, Any] | DescriptionList:
    """Describe slides, models or any file that wsitool wrote, and how each was made."""

class _QcKeywords(_MaskOptions, _MaskExecution, total=False):
    no_summary: bool
    force: bool

def qc(inputs: _Inputs = ..., out: _Path = ..., **keywords: Unpack[_QcKeywords]) -> QualityReport:
    """Check slides for blur, pen marks, folds, unusual staining, damage and duplicates."""

class _MaskKeywords(_SplittingOptions, _MaskExecution, total=False):
    force: bool

def mask(inputs: _Inputs = ..., out: _Path = ..., **keywords: Unpack[_MaskKeywords]) -> Run:
    """Find the tissue on each slide, leaving out glass and pen marks, and draw a preview."""

class _TileKeywords(_TilingOptions, _MaskExecution, total=False):
    images: bool
    force: bool

def tile(inputs: _Inputs = ..., out: _Path = ..., **keywords: Unpack[_TileKeywords]) -> Run:
    """Divide the tissue into tiles (patches), at one resolution or several."""

class _EmbedKeywords(_EmbeddingOptions, _EmbeddingExecution, total=False):
    force: bool
    export: Literal["h5"] | None

def embed(inputs: _Inputs = ..., out: _Path = ..., **keywords: Unpack[_EmbedKeywords]) -> Run:
    """Extract a feature vector from each tile with a pretrained encoder."""

class _ExploreKeywords(_EmbeddingOptions, _ExploreLabels, _ExploreExecution, total=False):
    labels: _Path | _Table | LabelTable | None
    by: _OneOrMore[_Text]
    like: _Path | None
    model: _Path | None
    scale: float | None
    neighbours: int
    clusters: int
    seed: int
    work_dir: _Path

def explore(
    inputs: _Inputs = ..., out: _Path = ..., **keywords: Unpack[_ExploreKeywords]
) -> Exploration:
    """Map a cohort by its features, and find similar slides, outliers and batch effects."""

class _SelectKeywords(_SelectionOptions, _EmbeddingExecution, total=False):
    model: _Path | None
    force: bool

def select(inputs: _Inputs = ..., out: _Path = ..., **keywords: Unpack[_SelectKeywords]) -> Run:
    """Select the most informative tiles, by a model's attention or by blue ratio."""

class _TrainKeywords(_SelectionOptions, _EvaluateLabels, _EmbeddingExecution, total=False):
    survival_at: _OneOrMore[float]
    test_where: _OneOrMore[_Text]
    arch: _OneOrMore[_Text]
    set: Mapping[str, object] | _OneOrMore[str]
    paper: bool
    search: _OneOrMore[_Text]
    scale: _OneOrMore[float]
    concatenate: bool
    val_fraction: float | None
    test_fraction: float | None
    folds: int | _Text | None
    group_column: _Text | None
    repeats: int
    train_fraction: _OneOrMore[_Text]
    splits_from: _Path | None
    ensemble: int
    covariate: _OneOrMore[_Text]
    per: Literal["slide", "patient"]
    init: _Path | None
    patient_ids: Literal["same", "other"] | None
    positive: _Text | None
    sensitivity: float | None
    name: _Text | None
    seed: int
    work_dir: _Path
    allow_missing: bool
    force: bool
    stage: Literal["both", "screen", "grade"]
    screen_model: _Path | None
    backbone: _Text | None
    pretrain: _Path | None
    pretrain_mpp: float | None
    cache_gb: float
    screen_encoder: _Text | None
    screen_mpp: float | None
    tile_labels: _Text | None
    tile_mpp: float | None
    tile_class: _OneOrMore[_Text]
    stages: Stages

def train(
    inputs: _Inputs = ...,
    labels: _Path | _Table | LabelTable = ...,
    out: _Path = ...,
    **keywords: Unpack[_TrainKeywords],
) -> TrainingResult:
    """Train a model to predict classes, numbers or survival, and score it on held-out patients."""

class _PredictKeywords(_ScreenOptions, _EmbeddingExecution, _PredictClinical, total=False):
    model: _Path | None
    no_summary: bool
    force: bool
    clinical: _Path | _Table | LabelTable | None
    effects: bool

def predict(
    inputs: _Inputs = ..., out: _Path = ..., **keywords: Unpack[_PredictKeywords]
) -> PredictionRun:
    """Predict with a trained model. It masks, tiles and embeds slides as it did in training."""

class _HeatmapKeywords(
    _ScreenOptions, _EmbeddingExecution, _HeatmapChoice, _HeatmapAnnotations, total=False
):
    model: _Path | None
    as_: _OneOrMore[_Text]
    cmap: _Text
    tiff_mpp: float | None
    no_summary: bool
    force: bool
    annotations: _Path | Annotations | None
    choice: MapChoice

def heatmap(inputs: _Inputs = ..., out: _Path = ..., **keywords: Unpack[_HeatmapKeywords]) -> Run:
    """Draw a model's attention over each slide. The output of `predict` needs no --model."""

class _ViewKeywords(_Command, _HeatmapChoice, _HeatmapAnnotations, total=False):
    port: int | None
    no_browser: bool
    review: _Path | None
    labels: _Path | None
    slide_mpp: float | _Path | _Table | None
    cmap: _Text
    annotations: _Path | Annotations | None
    choice: MapChoice

def view(inputs: _Inputs = ..., **keywords: Unpack[_ViewKeywords]) -> Viewer:
    """Open slides, masks, selections and predictions in the browser, at full resolution."""

class _EvaluateKeywords(
    _EvaluateLabels, _Command, _HeatmapChoice, _HeatmapAnnotations, total=False
):
    by: _OneOrMore[_Text]
    describe: _OneOrMore[_Text]
    positive: _Text | None
    seed: int
    allow_missing: bool
    allow_trained: bool
    patient_ids: Literal["same", "other"] | None
    annotations: _Path | Annotations | None
    tile_class: _OneOrMore[_Text]
    heatmaps: _OneOrMore[_Path]
    choice: MapChoice

def evaluate(
    inputs: _Inputs = ...,
    labels: _Path | _Table | LabelTable = ...,
    out: _Path = ...,
    **keywords: Unpack[_EvaluateKeywords],
) -> EvaluationResult:
    """Score predictions against labels and write a report. Several are compared with the first."""

class _SampleKeywords(_Command, total=False):
    slides: int
    seed: int

def sample(out: _Path = ..., **keywords: Unpack[_SampleKeywords]) -> list[Path]:
    """Generate a small labelled cohort of synthetic slides, to try the commands on."""
