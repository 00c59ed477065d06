"""`predictions.parquet`: a row for each slide of a directory, built from the attention tables."""

import copy
import json
import os
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import polars as pl

from wsitool.artifacts import migrations, records
from wsitool.artifacts.files import wrap_read_errors
from wsitool.artifacts.header import METADATA_KEY, Header
from wsitool.artifacts.kinds import Kind, parse_file_name
from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.ownership import delete_output
from wsitool.artifacts.prediction import TargetPrediction, format_column_name
from wsitool.artifacts.tables import read_table, write_table
from wsitool.artifacts.tissue_areas import build_area_columns, is_numeric_area_column
from wsitool.artifacts.training_set import TrainingOverlap, read_training_set
from wsitool.slides.identity import Region
from wsitool.utils.cache import get_cache_directory

PREDICTIONS_FILE = "predictions.parquet"
SLIDE_IDS_COLUMN = "slide_ids"  # lists the slides of a row that pools a patient's slides
# Keys of `Header.settings`.
PATIENT_KEY = "patient"
BAG_DIGEST_KEY = "slides of the patient"  # a digest of the pooled slides' ids and contents
COVARIATES_KEY = "covariates"  # a keyed digest of the covariate values
POOLED_SLIDES_KEY = "pooled_slides"  # in `Header.provenance`: the pooled slides' ids
# A model's submodels are called parts: two if it has covariates, and one if it was trained with
# --screen-encoder. This maps their names to display text.
SCREEN_PART = "screen"
PART_DESCRIPTIONS = {
    "image": "image alone",
    "covariates": "covariates alone",
    SCREEN_PART: "screen alone",
}


class PredictionTableMetadata(msgspec.Struct, frozen=True):
    """The model's properties that `evaluate` needs, even after the model directory has moved."""

    migrations: ClassVar[records.Migrations] = {
        1: migrations.migrate_table_metadata_1,
        2: migrations.migrate_table_metadata_2,
    }

    model: str
    # Relative to the table's directory; empty if the model is located by `get_model_link`.
    model_directory: str = msgspec.field(name="model_folder")
    targets: list[records.Json]
    overlap: TrainingOverlap | None = None  # None if the model's training set was unavailable
    where: list[str] = []  # the `--where` conditions of `train`
    per: str = "slide"
    format_version: int = records.FORMAT_VERSION
    regions: dict[str, Region] | msgspec.UnsetType = msgspec.UNSET  # by id, if any row is a region


def get_part_path(directory: Path, part: str) -> Path:
    return directory / f"predictions.{part}.parquet"


def group_into_bags(headers: Sequence[Header]) -> list[list[Header]]:
    """Group the headers of the slides that were predicted together, in the order of their ids."""
    bags: dict[object, list[Header]] = {}
    for header in sorted(headers, key=lambda header: header.slide.id):
        patient = header.settings.get(PATIENT_KEY)
        key = (patient, header.settings[BAG_DIGEST_KEY]) if patient else header.slide.id
        bags.setdefault(key, []).append(header)
    return list(bags.values())


def get_slide_ids(table: pl.DataFrame) -> list[list[str]]:
    """Return the slides of each row. `slide_id` is never split: an id may contain `;`."""
    if SLIDE_IDS_COLUMN in table.columns:
        return table[SLIDE_IDS_COLUMN].to_list()
    return [[slide_id] for slide_id in table["slide_id"]]


def read_predictions(path: Path) -> pl.DataFrame:
    """Read a predictions table that any wsitool version or another program wrote.

    The result has `SLIDE_IDS_COLUMN` only if the model predicts per patient, as `get_slide_ids`
    requires.
    """
    table, metadata = read_table(path), read_table_metadata(path)
    if metadata is None or metadata.per != "patient":
        return table.drop(SLIDE_IDS_COLUMN, strict=False)
    if SLIDE_IDS_COLUMN in table.columns:
        return table
    # Format 2 stores only the ids joined by `;`. An id may itself contain `;`, so the file names of
    # the attention tables are used to find the boundaries.
    pattern = Kind.ATTENTION.get_path(Path(), "*").name
    attention_ids = {parse_file_name(attention)[0] for attention in path.parent.glob(pattern)}
    slide_ids = [_split_joined_ids(text, attention_ids) for text in table["slide_id"]]
    return table.with_columns(pl.Series(SLIDE_IDS_COLUMN, slide_ids, pl.List(pl.String)))


def _split_joined_ids(text: str, slide_ids: Container[str]) -> list[str]:
    """Split `text` at each `;` that is not inside one of `slide_ids`."""
    parts, result = text.split(";"), []
    while parts:
        lengths = (n for n in range(len(parts), 0, -1) if ";".join(parts[:n]) in slide_ids)
        length = next(lengths, 1)
        result.append(";".join(parts[:length]))
        del parts[:length]
    return result


def build_target_columns(targets: Sequence[TargetPrediction]) -> dict[str, Any]:
    """Return the values of `targets`, by their column in a prediction table."""
    return {
        format_column_name(target.target, name, len(targets) > 1): value
        for target in targets
        for name, value in target.values.items()
    }


def build_prediction_table(headers: Sequence[Header], part: str | None = None) -> pl.DataFrame:
    """Return a row for each slide or pooled bag. `part` is a key of `PART_DESCRIPTIONS`."""
    rows = []
    for bag in group_into_bags(headers):
        header, slide_ids = bag[0], [member.slide.id for member in bag]
        prediction, patient = header.prediction, header.settings.get(PATIENT_KEY)
        assert prediction is not None
        row: dict[str, Any] = {"slide_id": ";".join(slide_ids)}
        if patient:
            row["patient_id"] = patient
        row |= build_target_columns(
            prediction.parts[part] if part else prediction.target_predictions
        )
        if prediction.cancer_probability is not None:
            row["cancer_probability"] = prediction.cancer_probability
        predictions = (member.prediction for member in bag if member.prediction and not part)
        row |= build_area_columns([member.tissue for member in predictions if member.tissue])
        row |= {"flags": ";".join(prediction.flags), "model": header.settings["model"]}
        rows.append((row | {SLIDE_IDS_COLUMN: slide_ids}) if patient else row)
    if not rows:
        return pl.DataFrame(schema=dict.fromkeys(("slide_id", "flags", "model"), pl.String))
    # Set the type of the area columns explicitly: it cannot be inferred if all values are null.
    area_types = dict.fromkeys(filter(is_numeric_area_column, rows[0]), pl.Float64)
    return pl.DataFrame(rows, schema_overrides=area_types, infer_schema_length=None)


def build_table_metadata(
    directory: Path, headers: Sequence[Header], model: ModelInfo, model_directory: Path
) -> PredictionTableMetadata:
    """Return the metadata of a predictions table in `directory`.

    If the relative path to `model_directory` has more than two components, it is not stored. A
    symlink to the model is created in the user's cache instead (see `get_model_link`).
    """
    overlap = None
    if (training_set := read_training_set(model_directory)) is not None:
        overlap = TrainingOverlap.from_headers(training_set, headers)
    model_path = os.path.relpath(model_directory, directory)
    if len(Path(model_path).parts) > 2:  # a longer path than `../model` may reveal user names
        with suppress(OSError):
            (link := get_model_link(model.id)).parent.mkdir(0o700, parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(model_directory.absolute())
        model_path = ""
    return PredictionTableMetadata(model.id, model_path, model.targets, overlap, per=model.per)


def get_model_link(model_id: str) -> Path:
    """Return the path in the cache that links to the directory of a model that `predict` used."""
    return get_cache_directory() / "models" / records.compute_digest(model_id)


def write_predictions(
    directory: Path,
    headers: Sequence[Header],
    metadata: PredictionTableMetadata,
    extra_columns: pl.DataFrame | None = None,
) -> pl.DataFrame:
    """Write `predictions.parquet` and a table for each submodel, and return the main table.

    `extra_columns` is joined to each table on `slide_id`.
    """
    if regions := {
        header.slide.id: header.slide.region for header in headers if header.slide.region
    }:
        metadata = copy.replace(metadata, regions=regions)

    def write_part(path: Path, part: str | None) -> pl.DataFrame:
        rows = build_prediction_table(headers, part)
        if extra_columns is not None:
            first_ids = pl.Series(
                [slide_ids[0] for slide_ids in get_slide_ids(rows)], dtype=pl.String
            )
            new_columns = extra_columns.rename({"slide_id": "key"}).drop(rows.columns, strict=False)
            rows = rows.with_columns(key=first_ids)
            rows = rows.join(new_columns, "key", maintain_order="left").drop("key")
        write_table(path, rows, metadata)
        return rows

    for part in PART_DESCRIPTIONS:
        if any(header.prediction and part in header.prediction.parts for header in headers):
            write_part(get_part_path(directory, part), part)
        else:
            delete_output(get_part_path(directory, part))
    return write_part(directory / PREDICTIONS_FILE, None)


def read_table_metadata(path: Path) -> PredictionTableMetadata | None:
    """Return the metadata of the table at `path`, or None if another program wrote the table."""
    with wrap_read_errors(path), path.open("rb") as file:
        if not (text := pl.read_parquet_metadata(file).get(METADATA_KEY)):
            return None
        return records.from_versioned_json(json.loads(text), PredictionTableMetadata, path)


def read_model_ids(directory: Path) -> list[str] | None:
    """Return the model id in the table's metadata, then the distinct ids in its `model` column.

    Out-of-fold rows have the id of their fold's model. Return None if `directory` has no
    predictions table that wsitool wrote.
    """
    path = directory / PREDICTIONS_FILE
    metadata = read_table_metadata(path) if path.exists() else None
    return [metadata.model, *read_table(path)["model"].unique()] if metadata else None
