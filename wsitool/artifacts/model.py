"""A model directory's `model.json` and weights, which contain no patient id, slide id or path."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from wsitool.artifacts import records
from wsitool.artifacts.files import wrap_read_errors, write_json
from wsitool.artifacts.migrations import migrate_model_1
from wsitool.artifacts.records import Json, Migrations
from wsitool.errors import InputError
from wsitool.recipes import Recipe
from wsitool.utils.cache import hash_files
from wsitool.version import __version__

MODEL_INFO_FILE = "model.json"
WEIGHTS_FILE_PATTERN = re.compile(r"(member\d+\.)?(model|screen)\.safetensors")
RUN_DIRECTORY = "run"  # the subdirectory for every file that identifies the cohort
HISTORY_FILE, METRICS_FILE = "history.parquet", "metrics.json"  # in `RUN_DIRECTORY`
TILE_TENSOR_PREFIX = "tile_classifier."  # key prefix of the tile classifier in a weights file


@dataclass(frozen=True)
class TileClassifierInfo:
    source: Literal["annotations", "images", "slide"]  # where the tile labels came from
    classes: list[str]
    background: str | None  # the class that means no lesion, if there is one
    labels_sha256: str = ""  # hash of the annotations or images


@dataclass(frozen=True)
class ModelInfo:
    migrations: ClassVar[Migrations] = {1: migrate_model_1}

    architecture: str
    settings: dict[str, Any]
    targets: list[Json]  # each target, in the JSON form that `targets.registry` defines
    scales: list[float]  # the input scales in mpp, finest first; empty for external features
    recipe: Recipe
    training: dict[str, Any]
    seed: int
    per: Literal["slide", "patient"] = "slide"  # whether a bag is one slide or one patient
    covariates: Json | None = None  # the covariates' `names` and, after fitting, a linear `model`
    init: str | None = None  # the id of the model that provided the initial weights
    # With --search: the key `values` has each setting's candidate values. Unless the model is an
    # ensemble, `selected` has the chosen values and `losses` has each candidate's validation loss.
    search: Json | None = None
    # With --paper: the paper's `citation`, and in `changed` the settings that differ from the
    # paper.
    paper: Json | None = None
    # The names of the settings that were computed from the cohort; None in formats 1 and 2.
    derived: list[str] | None = None
    backbone: dict[str, Any] | None = None  # set only if the model reads pixels
    pretraining: dict[str, Any] | None = None
    screen: ModelInfo | None = None  # the model whose attention selects this model's input tiles
    # With --screen-encoder: the number of inner folds in which the training slides' tiles were
    # selected. Nonzero means that `screen` was trained with this model, for the same targets.
    screen_folds: int = 0
    members: list[ModelInfo] = field(default_factory=list)  # set only for an ensemble
    # The remaining fields are set during and after training.
    features: int = 0  # the feature count per tile, or the tile size of a model that reads pixels
    synthetic: bool = False  # trained on slides from `wsitool sample`
    regions: bool = False  # trained on slides restricted by --regions
    cohort_sha256: str = ""  # hash of the slide contents, labels and splits
    weights_sha256: str = ""
    tile_classifier: TileClassifierInfo | None = None  # set by --tile-labels
    # The split on which `targets` and `covariates` were calibrated: validation or out-of-fold. None
    # in formats 1 and 2.
    calibration_split: Literal["val", "oof"] | None = None
    # If that split is "oof": the calibrated `targets` and `covariates` that are used instead when
    # this ensemble member predicts its own held-out fold.
    fold_calibration: Json | None = None
    id: str = ""  # computed once by `with_id`, and then stored

    def with_id(self) -> ModelInfo:
        """Return a copy whose id is a digest of everything that affects a prediction."""
        content = records.to_json(replace(self, id=""))
        return replace(self, id=f"{self.architecture}-{records.compute_digest(content)}")

    @property
    def scale_count(self) -> int:
        return len(self.recipe.imported.scales if self.recipe.imported else self.scales)

    @property
    def networks(self) -> dict[str, ModelInfo]:
        """Each of the model's networks, by the name of its weights file."""
        if self.members:
            return {
                f"member{index}.{name}": network
                for index, member in enumerate(self.members)
                for name, network in member.networks.items()
            }
        if self.screen:
            return {"model.safetensors": self, "screen.safetensors": self.screen}
        return {"model.safetensors": self}

    def to_json(self) -> Json:
        """Serialize, repeating the first target's `classes` for users' scripts."""
        return records.to_versioned_json(self) | {"classes": self.targets[0].get("classes", [])}


def write_model_info(directory: Path, info: ModelInfo) -> None:
    write_json(directory / MODEL_INFO_FILE, info.to_json() | {"wsitool": __version__})


def read_model_info(directory: Path) -> ModelInfo:
    path = directory / MODEL_INFO_FILE
    with wrap_read_errors(path):
        return records.from_versioned_json(json.loads(path.read_bytes()), ModelInfo, path)


def read_weights(path: Path, info: ModelInfo) -> bytes:
    with wrap_read_errors(path):
        weights = path.read_bytes() if path.is_file() else b""
        digest = weights and hash_files([path], "sha256")  # cached until the file changes
    if digest != info.weights_sha256:
        hint = "copy or train the model again"
        raise InputError(f"{path} is missing, damaged or from another model; {hint}")
    return weights


def read_split_config(metrics_path: Path) -> Json:
    """Return the options that generated a run's splits; empty for a model of format 1."""
    with wrap_read_errors(metrics_path):
        return dict(json.loads(metrics_path.read_bytes()).get("design", {}))
