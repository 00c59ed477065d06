"""The step that writes a slide's heatmaps, from an attention table or from a new prediction."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from wsitool.artifacts.class_maps import align_class_map, read_class_map
from wsitool.artifacts.failures import Failure
from wsitool.artifacts.files import write_atomically
from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import HEATMAP_SUFFIXES, Kind
from wsitool.artifacts.ownership import delete_output, is_replaceable
from wsitool.artifacts.privacy import strip_patient_data
from wsitool.artifacts.tables import EFFECT_COLUMN, read_attention
from wsitool.artifacts.versions import find_outdated_steps
from wsitool.errors import InputError, check_option
from wsitool.heatmaps.ground_truth import TRUTH_SETTING, GroundTruthReader, load_lesions
from wsitool.heatmaps.tissue_map import select_map
from wsitool.inference.model import Model, get_default_model_location
from wsitool.inference.slide_predictor import SlidePredictor, open_model_for_prediction
from wsitool.options.groups import CLASS_MAP, DEFAULT_CMAP, MapChoice
from wsitool.pipeline import staleness
from wsitool.pipeline.external import align_to_slide
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.source import SourceArtifact
from wsitool.pipeline.step import Step
from wsitool.slides.orientation import RESET_TAG_HINT, TOP_LEFT
from wsitool.slides.qupath_frame import get_qupath_frame
from wsitool.tissue.class_map import ClassMap
from wsitool.utils.cache import hash_files
from wsitool.utils.parallel import locked_cached_property

if TYPE_CHECKING:
    from wsitool.artifacts.lesions import LesionReader

log = logging.getLogger(__name__)


@dataclass
class HeatmapStep(Step):
    name, kind = "heatmap", Kind.HEATMAP

    model_path: Path | None
    formats: Sequence[str]
    choice: MapChoice
    cmap: str
    tiff_mpp: float | None
    lesion_reader: LesionReader | None

    def __post_init__(self) -> None:
        check_option(
            self.choice.map != CLASS_MAP or bool(self.choice.of_class) or self.cmap == DEFAULT_CMAP,
            "--map class has fixed colors; remove --cmap, or draw one class with --class",
        )
        self._default_model = get_default_model_location()  # workers may lack $WSITOOL_MODEL
        self._model_index, self._label_reader = staleness.CurrentModelIndex(), GroundTruthReader()

    @locked_cached_property
    def _predictor(self) -> SlidePredictor:
        model = open_model_for_prediction(self.model_path or self._default_model)
        message = "this model needs --clinical; run `wsitool predict` first, and draw its output"
        check_option(not model.info.covariates and model.info.per == "slide", message)
        check_option(
            self.choice.map != CLASS_MAP or model.info.tile_classifier is not None,
            "the model has no --map class; train it with --tile-labels",
        )
        pipeline = self.pipeline.with_model_recipe(model.info.recipe)
        return SlidePredictor(model, pipeline, effects=self.choice.map == EFFECT_COLUMN)

    def get_output_path(self, files: SlideFiles) -> Path:
        return self._get_path(files.id, self.formats[0])

    def list_outputs(self, files: SlideFiles) -> list[Path]:
        return [self._get_path(files.id, format) for format in self.formats]

    def list_inputs(self, files: SlideFiles) -> list[Path | None]:
        return [*super().list_inputs(files), self._find_annotation_file(files.whole_slide_id)]

    def validate_inputs(self, files: SlideFiles) -> None:
        if Kind.ATTENTION not in files.paths and files.external_paths:
            self._predictor.pipeline.validate_inputs(files)
        else:
            super().validate_inputs(replace(files, paths={}))
        if self.lesion_reader:
            self.lesion_reader.files.register_slide(files.whole_slide_id)

    def should_use_gpu(self, files: SlideFiles) -> bool:
        return Kind.ATTENTION not in files.paths

    def get_pipeline(self, files: SlideFiles) -> Pipeline:
        paths = [] if self.model_path else files.paths.get(Kind.TILES, [])
        is_selection = any(
            header and header.recipe.has_selection for header in map(_try_read_header, paths)
        )
        has_attention = is_selection or Kind.ATTENTION in files.paths
        return self.pipeline if has_attention else self._predictor.pipeline

    def open_slide(self, files: SlideFiles, existing: Header | None) -> SlideData:
        """Open the slide's attention table if one is given, and otherwise an input to predict."""
        if Kind.ATTENTION in files.paths or (Kind.TILES in files.paths and not self.model_path):
            slide = self.pipeline.open_slide(files)
            if slide.source.kind is Kind.ATTENTION:
                self._check_model_id(slide.source)
            if self._has_attention(slide.source):
                return slide
        files = files.drop_artifacts_from(Kind.ATTENTION)
        return self._predictor.pipeline.open_slide(files, existing)

    def make_header(self, slide: SlideData) -> Header:
        source, reader, pipeline = slide.source, self.lesion_reader, self.pipeline
        settings = strip_patient_data(source.header).settings
        if not self._has_attention(source):
            pipeline, settings = self._predictor.pipeline, {"model": self._predictor.model.info.id}
        annotation_file = self._find_annotation_file(slide.info.whole_slide_id)
        settings = {"model": None, **settings, **asdict(self.choice)} | {
            "cmap": self.cmap,
            "tiff_mpp": self.tiff_mpp,
            "annotations": annotation_file and hash_files([annotation_file], "sha256")[:12],
            "lesion": reader and reader.lesion_classes,
            "cut_out": reader and reader.cut_out_classes,
            "origin": None if get_qupath_frame(slide.info) == slide.info.bounds else "level 0",
        }
        if source.kind is Kind.ATTENTION:
            settings[TRUTH_SETTING] = self._label_reader.read_labels(source.path, source.header)
        return pipeline.make_header(slide, self.kind, **settings)

    def find_missing_outputs(self, path: Path, existing: Header) -> str | None:
        for other_path in self.finalize_outputs(path, existing)[1:]:
            if not staleness.is_output_current(other_path, existing):
                return f"{other_path.name} is missing or was made with different settings"
        return None

    def finalize_outputs(self, path: Path, header: Header) -> list[Path]:
        return [self._get_path(header.slide.id, format) for format in self._list_formats(header)]

    def redact_failure(self, failure: Failure, files: SlideFiles) -> Failure:
        """Remove directory names from `failure`, which appears in the shareable `index.html`."""
        paths = list(chain(*files.paths.values()))
        paths += [header.slide.path for header in map(_try_read_header, paths) if header]
        annotation_path = self.lesion_reader.files.path if self.lesion_reader else None
        directories = filter(None, [self.output_directory, self.model_path, annotation_path])
        return failure.strip_directories([*paths, *(Path(name, "_") for name in directories)])

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        from wsitool.heatmaps import figure, geojson, ome_tiff, static_page
        from wsitool.heatmaps.tissue_renderer import create_renderer

        formats = self._list_formats(header)
        if "geojson" in self.formats and (tag := header.slide.orientation) != TOP_LEFT:
            message = f"no GeoJSON is written for a slide with the Orientation tag {tag}"
            if self.formats[0] == "geojson":
                raise InputError(f"{message}; {RESET_TAG_HINT}")
            log.warning("%s: %s; %s", header.slide.id, message, RESET_TAG_HINT)
        if (format := self.formats[0]) not in formats:
            raise InputError(f"--as {format} needs the slide; add it to the inputs")
        image = slide.image if header.has_slide else None  # open first, to fail before predicting
        header, table, class_map = self._load_attention(slide, header)
        attention_map = select_map(table, header, self.choice, class_map)
        lesions = load_lesions(self.lesion_reader, header)
        renderer = create_renderer(image, header, attention_map, self.cmap, lesions)
        workers, progress, mpp = self.pipeline.worker_count, self.pipeline.progress, self.tiff_mpp
        writers: dict[str, Callable[..., None]] = {
            "png": figure.write_figure,
            "geojson": geojson.write_geojson,
            "tiff": partial(ome_tiff.write_ome_tiff, mpp=mpp, workers=workers, progress=progress),
            "html": partial(static_page.write_static_page, workers=workers),
        }
        for format in formats:
            with write_atomically(path := self._get_path(header.slide.id, format)) as temp_path:
                writers[format](renderer, temp_path, header.to_metadata(path))
        self._remove_outdated_formats(header)

    def _has_attention(self, source: SourceArtifact) -> bool:
        """Return whether `source` provides the attention values, so that no prediction is needed.

        An attention table provides them. A tile selection does too, unless `--model` is given.
        """
        if source.kind is Kind.TILES:
            return source.is_selection and not self.model_path
        return source.kind is Kind.ATTENTION

    def _check_model_id(self, source: SourceArtifact) -> None:
        """Raise InputError if the attention table's model was replaced or is not `--model`."""
        actual_id = self._model_index.resolve_model_id(source.path, source.header)
        if self.model_path and actual_id != (expected_id := Model.open(self.model_path).info.id):
            raise InputError(
                f"{source.path} was made by model {actual_id}, not {expected_id}; "
                "leave --model out, or give the slide or its features as the input"
            )

    def _load_attention(
        self, slide: SlideData, header: Header
    ) -> tuple[Header, pl.DataFrame, ClassMap | None]:
        """Read or predict the attention. Return the updated `header`, table and class map."""
        if self._has_attention(slide.source):
            table_header, table = slide.source.header, read_attention(slide.source.path)
            class_map = read_class_map(slide.source.path)
            if {"import", "predict"} & set(find_outdated_steps(table_header.algorithms)):
                log.warning(
                    "%s: its attention table was made by an earlier version of predict, so the map "
                    "may be wrong; run `wsitool predict` again",
                    header.slide.id,
                )
        else:
            table_header, table, class_map = self._predictor.predict(slide, header)
        class_map = align_class_map(class_map, table_header.slide, header.slide)
        table_header, table = align_to_slide(header.slide, table_header, table)
        if "selected" not in table.columns and header.recipe.has_selection:
            table = table.with_columns(selected=True)
        prediction = strip_patient_data(table_header).prediction
        return replace(header, slide=table_header.slide, prediction=prediction), table, class_map

    def _remove_outdated_formats(self, header: Header) -> None:
        """Delete the slide's files in unrequested formats if they show a different prediction."""
        for format in HEATMAP_SUFFIXES.keys() - self.formats:
            existing = _try_read_header(path := self._get_path(header.slide.id, format))
            if existing and existing.prediction != header.prediction and is_replaceable(path):
                log.info("%s: deleting it, because it shows an earlier prediction", path)
                delete_output(path)

    def _list_formats(self, header: Header) -> list[str]:
        """Return the requested formats that can be written.

        TIFF needs the slide file for its pixels. GeoJSON needs the slide file if the tile
        coordinates are in µm, to convert them to pixels. With an Orientation tag, the frame in
        which another program would read the GeoJSON is unknown.
        """
        slide_formats = ("tiff", "geojson") if header.slide.mpp else ("tiff",)
        omitted_formats = [*(() if header.has_slide else slide_formats)]
        omitted_formats += ["geojson"] if header.slide.orientation != TOP_LEFT else []
        return [format for format in self.formats if format not in omitted_formats]

    def _find_annotation_file(self, slide_id: str) -> Path | None:
        return self.lesion_reader.files.find_file(slide_id) if self.lesion_reader else None

    def _get_path(self, slide_id: str, format: str) -> Path:
        return self.output_directory / f"{slide_id}{HEATMAP_SUFFIXES[format]}"


def _try_read_header(path: Path) -> Header | None:
    """Return the header at `path`, or None if the file is unreadable or has a newer format."""
    try:
        return staleness.try_read_header(path)
    except InputError, OSError:
        return None
