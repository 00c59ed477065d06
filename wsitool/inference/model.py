"""A trained model: its metadata, and weights that are read when a slide first needs them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wsitool.artifacts.model import MODEL_INFO_FILE, ModelInfo, read_model_info, read_weights
from wsitool.errors import SetupError
from wsitool.options.groups import MODEL_ENV_VAR, PathArgument
from wsitool.recipes import ALL_TILES
from wsitool.targets.registry import Targets

HUB_PREFIX = "hf-hub:"  # a hub model is named hf-hub:OWNER/NAME or hf-hub:OWNER/NAME@REVISION


@dataclass(frozen=True)
class Model:
    directory: Path
    info: ModelInfo
    weight_sources: Mapping[str, Path | bytes]  # each network's weights, by SHA-256

    @classmethod
    def open(cls, location: PathArgument | None) -> Model:
        """Open the model at `location`, which defaults to `$WSITOOL_MODEL`, then `./model`."""
        directory = Path(resolve_model_path(location or get_default_model_location()))
        if not (directory / MODEL_INFO_FILE).is_file():
            raise SetupError(
                f"no model in {directory}. Give one with --model or ${MODEL_ENV_VAR}, or train "
                "one: wsitool train slides/ --labels labels.csv"
            )
        info = read_model_info(directory)
        paths = {part.weights_sha256: directory / name for name, part in info.networks.items()}
        return cls(directory, info, paths)

    @classmethod
    def from_members(cls, members: Sequence[Model]) -> Model:
        """Return the ensemble that averages `members`, or the only member."""
        first, infos = members[0], [member.info for member in members]
        if len(members) == 1:
            return first
        targets = Targets.from_ensemble([member.targets for member in members]).to_json()
        info = replace(first.info, members=infos, targets=targets, weights_sha256="").with_id()
        sources = dict(item for member in members for item in member.weight_sources.items())
        return cls(first.directory, info, sources)

    @property
    def targets(self) -> Targets:
        return Targets.from_json(self.info.targets)

    @property
    def members(self) -> list[Model]:
        """The members of an ensemble; for a single network, `[self]`."""
        return [replace(self, info=info) for info in self.info.members] or [self]

    def with_fold_calibration(self, fold_model: Model) -> Model:
        """Return a copy that stores the calibration of `fold_model` as its `fold_calibration`.

        `fold_model` has the same network, calibrated without the labels of its held-out fold.
        """
        fields = {"targets": fold_model.info.targets, "covariates": fold_model.info.covariates}
        return replace(self, info=replace(self.info, fold_calibration=fields).with_id())

    def restore_fold_calibration(self) -> Model:
        """Return this member with its `fold_calibration` applied, if it has one.

        That calibration was fitted without the member's held-out fold, so it can score that fold.
        """
        if not (fields := self.info.fold_calibration):
            return self
        info = replace(self.info, **fields, calibration_split="val", fold_calibration=None)
        return replace(self, info=info.with_id())

    @property
    def screen(self) -> Model | None:
        return replace(self, info=self.info.screen) if self.info.screen else None

    def to_screen(self) -> Model:
        """Return a model that ranks all tiles for selection.

        This is the screen of the first member or, if there is no screen, the first member itself.
        """
        first = self.members[0]
        recipe = replace(first.info.recipe, selection=ALL_TILES)
        return first.screen or replace(first, info=replace(first.info, recipe=recipe))

    def load_weights(self, network: ModelInfo) -> bytes:
        source = self.weight_sources[network.weights_sha256]
        return source if isinstance(source, bytes) else read_weights(source, network)


def get_default_model_location() -> PathArgument:
    name = os.environ.get(MODEL_ENV_VAR) or "model"
    return name if name.startswith(HUB_PREFIX) else Path(name)


def resolve_model_path(location: PathArgument) -> PathArgument:
    """Download an `hf-hub:` model and return its directory. Return any other path unchanged."""
    if not (name := os.fspath(location)).startswith(HUB_PREFIX):
        return location
    from wsitool.encoders.hub import RepositoryLayout, fetch_snapshot

    def is_complete(directory: Path) -> bool:
        if not (directory / MODEL_INFO_FILE).is_file():
            return False
        return all((directory / name).is_file() for name in read_model_info(directory).networks)

    hub_id, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
    patterns = [MODEL_INFO_FILE, "*model.safetensors", "*screen.safetensors"]
    description = f"{MODEL_INFO_FILE} with wsitool's weights"
    layout = RepositoryLayout([patterns], is_complete, description, "--model")
    return fetch_snapshot(hub_id, revision or None, layout)
