"""Finding and reading tables of predictions, with the metadata of the models that wrote them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import polars as pl

from wsitool.artifacts import model as model_files
from wsitool.artifacts import prediction_table, training_set
from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import Kind, parse_file_name
from wsitool.artifacts.model import METRICS_FILE, MODEL_INFO_FILE, RUN_DIRECTORY, ModelInfo
from wsitool.artifacts.prediction import PROBABILITY_PREFIX
from wsitool.artifacts.prediction_table import PREDICTIONS_FILE, PredictionTableMetadata
from wsitool.artifacts.records import Json
from wsitool.artifacts.tables import read_table
from wsitool.artifacts.training_set import TrainingOverlap
from wsitool.cohort.input_slides import InputSlides
from wsitool.errors import InputError, UsageError, check_option, format_truncated_list
from wsitool.inference.model import get_default_model_location
from wsitool.options.groups import InputPaths
from wsitool.pipeline.inputs import find_slide_path, iterate_paths
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets


@dataclass(frozen=True)
class PredictionSet:
    """One table of predictions, with the metadata of the model that wrote it."""

    name: str
    path: Path
    table: pl.DataFrame
    targets: Targets
    metadata: PredictionTableMetadata | None  # None if another program wrote the table

    @cached_property
    def model_directory(self) -> Path | None:
        """The directory of the model that wrote the table, or None if the model is not found.

        The search order is the path in `metadata`, the model's link in the cache, and then
        `$WSITOOL_MODEL` or `./model`.
        """
        if self.metadata is None:
            return None
        recorded_path = self.path.parent / self.metadata.model_directory
        cached_path = prediction_table.get_model_link(self.metadata.model).resolve()
        for directory in (recorded_path, cached_path, Path(get_default_model_location())):
            is_model = (directory / MODEL_INFO_FILE).is_file()
            if is_model and model_files.read_model_info(directory).id == self.metadata.model:
                return directory
        return None

    @property
    def is_held_out(self) -> bool:
        """Whether the table holds the held-out predictions that `train` wrote."""
        return self.metadata is not None and "split" in self.table.columns

    @cached_property
    def model(self) -> ModelInfo | None:
        return model_files.read_model_info(self.model_directory) if self.model_directory else None

    @cached_property
    def run_config(self) -> Json:
        """The split and label options that `train` recorded; empty without the model's `run/`."""
        path = self._find_run_file(METRICS_FILE)
        return model_files.read_split_config(path) if path else {}

    def read_run_table(self, name: str) -> pl.DataFrame | None:
        """Read the file `name` of the model's `run/`, or return None if it is unavailable."""
        return read_table(path) if (path := self._find_run_file(name)) else None

    def _find_run_file(self, name: str) -> Path | None:
        path = self.model_directory and self.model_directory / RUN_DIRECTORY / name
        return path if path and path.exists() else None

    @cached_property
    def bag_slide_ids(self) -> list[list[str]]:
        """The slide ids of each row of `table`; several if a patient's slides formed one bag."""
        return prediction_table.get_slide_ids(self.table)

    @cached_property
    def row_index_by_slide(self) -> dict[str, int]:
        bags = enumerate(self.bag_slide_ids)
        return {slide_id: index for index, bag in bags for slide_id in bag}

    @cached_property
    def input_slides(self) -> InputSlides:
        """The predicted slides and regions."""
        return InputSlides(
            self.row_index_by_slide,
            (self.metadata and self.metadata.regions) or {},
            lambda slide_id: find_slide_path(Kind.ATTENTION.get_path(self.path.parent, slide_id)),
        )

    @cached_property
    def row_splits(self) -> list[str | None]:
        """The `split` of each row of `table`, or None if there is no such column."""
        return self.table["split"].to_list() if "split" in self.table else [None] * len(self.table)

    @cached_property
    def overlap(self) -> TrainingOverlap | None:
        """The overlap of the predicted slides with the model's training set; None if unknown."""
        stored_overlap = self.metadata.overlap if self.metadata else None
        if (stored_overlap and stored_overlap.has_current_key) or not self.model_directory:
            return stored_overlap
        if (training_data := training_set.read_training_set(self.model_directory)) is None:
            return stored_overlap
        if stored_overlap:
            return stored_overlap.with_digests(training_data)
        paths = (Kind.ATTENTION.get_path(self.path.parent, id_) for id_ in self.row_index_by_slide)
        headers = map(read_header, filter(Path.exists, paths))
        return TrainingOverlap.from_headers(training_data, headers)

    def read_part_tables(self) -> dict[str, pl.DataFrame]:
        """Read the predictions of the image-only and covariates-only submodels, if they exist."""
        parts = prediction_table.PART_DESCRIPTIONS if self.path.name == PREDICTIONS_FILE else ()
        paths = {part: prediction_table.get_part_path(self.path.parent, part) for part in parts}
        return {part: read_table(path) for part, path in paths.items() if path.exists()}


def find_prediction_sets(inputs: InputPaths) -> list[PredictionSet]:
    """Read each `predictions.parquet` in `inputs`, and name it after its directory.

    An input may also be an attention table, as returned by `predict`. It selects the
    `predictions.parquet` in its directory, and `inputs` must then contain the attention tables of
    exactly the slides in that file.
    """
    paths: dict[Path, Path] = {}  # keyed by the resolved path, to remove duplicates
    requested_ids: dict[Path, set[str]] = {}
    for path in iterate_paths(inputs):
        slide_id, kind = parse_file_name(path)
        if kind is Kind.ATTENTION:
            path = path.parent
            matches = list(path.glob(PREDICTIONS_FILE))
            requested_ids.setdefault((path / PREDICTIONS_FILE).resolve(), set()).add(slide_id)
        else:
            matches = sorted(path.rglob(PREDICTIONS_FILE)) if path.is_dir() else [path]
        matches = [m for m in matches if m == path or not m.parent.name.endswith(".partial")]
        message = f"there is no {PREDICTIONS_FILE} in {path}; run `wsitool predict` first"
        check_option(bool(matches), message)
        check_option(
            all(match.suffix.lower() == ".parquet" for match in matches),
            f"evaluate reads predictions as parquet, got {path}",
        )
        paths |= {match.resolve(): match for match in matches}
    sets = {key: _read_prediction_set(path) for key, path in paths.items()}
    for key, slide_ids in requested_ids.items():
        if mismatched_ids := slide_ids ^ sets[key].row_index_by_slide.keys():
            raise UsageError(
                f"evaluate scores a whole directory, and {sets[key].path} differs from the input "
                f"slides in {format_truncated_list(mismatched_ids)}; give the directory, or "
                "predict these slides into a new one"
            )
    return _apply_run_names(list(sets.values()))


def _apply_run_names(sets: Sequence[PredictionSet]) -> list[PredictionSet]:
    """Rename each held-out set to its `train --name` value, unless that name is not unique."""
    directory_names = [source.name for source in sets]
    names = [
        (source.is_held_out and source.run_config.get("name")) or source.name for source in sets
    ]
    name_counts = Counter(names + directory_names)
    return [
        replace(source, name=name) if name_counts[name] == 1 else source
        for source, name in zip(sets, names, strict=True)
    ]


def _read_prediction_set(path: Path) -> PredictionSet:
    table = prediction_table.read_predictions(path)
    metadata = prediction_table.read_table_metadata(path)
    bag_column = prediction_table.SLIDE_IDS_COLUMN
    id_column = bag_column if bag_column in table else "slide_id"
    if "slide_id" not in table or table.is_empty() or table[id_column].is_duplicated().any():
        raise InputError(f"{path} needs a column slide_id, with one row per slide")
    targets = Targets.from_json(metadata.targets) if metadata else Targets((ClassTarget("label"),))
    if isinstance(target := targets.items[0], ClassTarget) and not target.classes:
        columns = [table[name] for name in table.columns if name.startswith(PROBABILITY_PREFIX)]
        if (
            len(columns) < 2
            or not pl.DataFrame(columns).sum_horizontal().is_between(0.99, 1.01).all()
        ):
            raise InputError(
                f"{path} needs a column p_CLASS for each class, and each row's probabilities must "
                "sum to 1"
            )
        classes = [column.name.removeprefix(PROBABILITY_PREFIX) for column in columns]
        targets = Targets((target.with_classes(classes),))
    name_path = path.parent if path.name == PREDICTIONS_FILE else path
    name_path = name_path.parent if name_path.name == RUN_DIRECTORY else name_path
    return PredictionSet(
        str(name_path), path, table.cast({"slide_id": pl.String}), targets, metadata
    )
