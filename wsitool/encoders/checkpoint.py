"""Resolving an encoder's name to its files and recipe, without building the network."""

import difflib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from wsitool.encoders import hub
from wsitool.encoders.registry import ENCODER_SPECS, EncoderSpec, PreprocessingConfig
from wsitool.errors import SetupError, UsageError
from wsitool.recipes import EncoderRecipe, Interpolation
from wsitool.utils.cache import get_entry_path, get_or_compute, hash_files

BICUBIC_VALUES = "bicubic", 3  # timm's `interpolation`, and transformers' `resample` (Pillow's)


@dataclass(frozen=True)
class EncoderCheckpoint:
    spec: EncoderSpec
    config: dict[str, Any]
    weights: list[Path]
    recipe: EncoderRecipe

    @property
    def is_timm(self) -> bool:
        return "architecture" in self.config

    @property
    def license(self) -> str:
        hub_id = self.spec.hub_id or ""
        license_name = self.spec.license or self.config.get("pretrained_cfg", {}).get("license")
        if not license_name and hub_id.startswith("timm/"):
            license_name = _query_timm(_get_timm_license, hub_id.removeprefix("timm/"))
        return license_name or (f"see https://huggingface.co/{hub_id}" if hub_id else "not stated")


def resolve_checkpoint(name: str, weights: Path | None = None) -> EncoderCheckpoint:
    """Resolve `--encoder`: a registry name, a model directory, a hub id or a timm name."""
    if directory := find_model_directory(name):
        spec = _identify_copy(directory) or EncoderSpec(directory.resolve().name, None)
        return _open_checkpoint(spec, weights or directory)
    return _open_checkpoint(_resolve_spec(name), weights)


def resolve_legacy_checkpoint(name: str, weights: Path | None = None) -> EncoderCheckpoint:
    """Resolve `--encoder` as the releases of formats 1 and 2 did, to continue their results.

    They used bilinear interpolation for every model outside their registry, which includes the
    directories that are copies of named encoders.
    """
    checkpoint = resolve_checkpoint(name, weights)
    if name.lower() in ENCODER_SPECS:
        return checkpoint
    if directory := find_model_directory(name):
        spec = EncoderSpec(directory.resolve().name, None)
        checkpoint = _open_checkpoint(spec, weights or directory)
    elif checkpoint.spec.preprocessing:  # the hub id of a named encoder
        spec = EncoderSpec(hub_id := _remove_hub_prefix(name), hub_id)
        path = weights or checkpoint.weights[0].parent
        checkpoint = _open_checkpoint(spec, path, checkpoint.recipe.revision)
    return replace(checkpoint, recipe=replace(checkpoint.recipe, interpolation="bilinear"))


def find_model_directory(name: str) -> Path | None:
    """Return the local directory that the `--encoder` value `name` refers to, if there is one."""
    directory = Path(name).expanduser()
    if name.lower() in ENCODER_SPECS or not directory.is_dir():
        return None
    is_model = (directory / hub.CONFIG_FILE).is_file() or _identify_copy(directory)
    return directory if is_model else None


def _identify_copy(directory: Path) -> EncoderSpec | None:
    """Return the named encoder that `directory` is a copy of, by its name and its architecture."""
    path = directory.resolve()
    # The hub's cache stores a repository in models--OWNER--NAME/snapshots/COMMIT.
    name = path.parent.parent.name if path.parent.name == "snapshots" else path.name
    directory_key = _normalize_name(name.rpartition("--")[2])
    for spec in ENCODER_SPECS.values():
        names = spec.name, _get_unique_hub_id(spec).rpartition("/")[2]
        if directory_key in map(_normalize_name, names) and _find_weights(spec, directory):
            with suppress(OSError, ValueError):
                config = _read_config(spec, directory)
                if config.get("architecture", config.get("model_type")) == spec.architecture:
                    return spec
    return None


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _get_unique_hub_id(spec: EncoderSpec) -> str:
    """Return the hub id that selects `spec`, or else its name.

    A timm/ hub id selects the unmodified model, and not a registry entry with other pooling.
    """
    return spec.hub_id if spec.hub_id and not spec.hub_id.startswith("timm/") else spec.name


def _remove_hub_prefix(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:")


def resolve_recipe_checkpoint(
    recipe: EncoderRecipe, weights: Path | None = None
) -> EncoderCheckpoint:
    """Resolve the encoder that `recipe` was made with, at the same revision."""
    spec = ENCODER_SPECS.get(recipe.name)
    if spec is None or spec.hub_id != recipe.hub_id:
        values = (getattr(recipe, name) for name in PreprocessingConfig._fields)
        spec = EncoderSpec(recipe.name, recipe.hub_id, preprocessing=PreprocessingConfig(*values))
    return _open_checkpoint(spec, weights, recipe.revision)


def _resolve_spec(name: str) -> EncoderSpec:
    name = _remove_hub_prefix(name)
    for spec in ENCODER_SPECS.values():
        if name.lower() in (spec.name, _get_unique_hub_id(spec).lower()):
            return spec
    if "/" in name:
        return EncoderSpec(name, name)
    if "." in name:  # a timm name of the form ARCHITECTURE.WEIGHTS_TAG
        return EncoderSpec(name, f"timm/{name}")
    return EncoderSpec(*_query_timm(_get_timm_default, name))


def _query_timm(query: Callable[[str], Any], name: str) -> Any:
    """Return `query(name)`, cached on disk because importing timm takes seconds."""
    entry_path = get_entry_path("timm", [query.__name__, name, version("timm")])
    return get_or_compute(entry_path, lambda: json.dumps(query(name)), json.loads)


def _get_timm_license(name: str) -> str | None:
    import timm

    with suppress(RuntimeError):  # raised for weights that the installed timm does not know
        return getattr(timm.get_pretrained_cfg(name), "license", None)
    return None


def _get_timm_default(name: str) -> tuple[str, str]:
    """Return the full name and the hub id of an architecture's default weights."""
    import timm

    defaults = timm.is_model(name) and timm.get_pretrained_cfg(name)
    if not defaults or not defaults.hf_hub_id:
        matches = difflib.get_close_matches(name, [*ENCODER_SPECS, *timm.list_models()], 1)
        hint = f"did you mean {matches[0]}? " if matches and matches != [name] else ""
        raise UsageError(f"no pretrained encoder is named {name!r}; {hint}see `wsitool encoders`")
    return f"{name}.{defaults.tag}" if defaults.tag else name, defaults.hf_hub_id


def _open_checkpoint(
    spec: EncoderSpec, path: Path | None, revision: str | None = None
) -> EncoderCheckpoint:
    """Read the checkpoint at `path`, a weights file or directory; download it if `path` is None."""
    if path is None:
        if spec.hub_id is None:
            raise SetupError(
                f"encoder {spec.name} is a local model; give it with --encoder-weights"
            )
        layout = hub.WEIGHTS_LAYOUT if spec.preprocessing else hub.ENCODER_LAYOUT
        if spec.weights_file:
            layout = hub.make_file_layout(spec.weights_file)
        path = hub.fetch_snapshot(spec.hub_id, revision, layout)
        revision = path.name
    directory = path.parent if path.is_file() else path
    if not (weights := _find_weights(spec, path)):
        file_names = spec.weights_file or "model.safetensors or pytorch_model.bin"
        raise SetupError(f"no {file_names} at {path}")
    try:
        config = _read_config(spec, path)
        preprocessing = spec.preprocessing or _read_preprocessing(config, directory)
    except (OSError, ValueError, KeyError) as error:
        raise SetupError(
            f"cannot determine the architecture and preprocessing of the encoder at {path} "
            f"({error!r}); the directory needs the model's {hub.CONFIG_FILE}, and for a "
            f"transformers model also its {hub.PREPROCESSOR_FILE}"
        ) from error
    model_args = json.dumps(config.get("model_args", {}), sort_keys=True)
    recipe = EncoderRecipe(
        name=spec.name,
        hub_id=spec.hub_id,
        revision=revision,
        weights_sha256=hash_files(weights, "sha256"),  # for one file, equal to the hub's SHA-256
        pooling=spec.pooling,
        model_args=None if spec.name in ENCODER_SPECS else model_args,
        **preprocessing._asdict(),
    )
    return EncoderCheckpoint(spec, config, weights, recipe)


def _find_weights(spec: EncoderSpec, path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    return list(path.glob(spec.weights_file)) if spec.weights_file else hub.find_weight_files(path)


def _read_config(spec: EncoderSpec, path: Path) -> dict[str, Any]:
    """Return the configuration of the model at `path`, a weights file or a directory."""
    has_config = (path / hub.CONFIG_FILE).is_file() and not spec.weights_file
    if spec.needs_config or has_config:
        return hub.read_json((path.parent if path.is_file() else path) / hub.CONFIG_FILE)
    return {"architecture": spec.architecture}


def _read_preprocessing(config: dict[str, Any], directory: Path) -> PreprocessingConfig:
    """Read the normalization and resizing. Skip the center crop, which would discard tissue."""
    if "architecture" in config:
        values = config["pretrained_cfg"]
        mean, std, input_size = values["mean"], values["std"], values["input_size"][-1]
    else:
        values = hub.read_json(directory / hub.PREPROCESSOR_FILE)
        mean, std = [0] * 3, [1] * 3
        if values.get("do_normalize", True):
            mean, std = values["image_mean"], values["image_std"]
        size = values["crop_size"] if values.get("do_center_crop") else values["size"]
        input_size = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
    is_bicubic = values.get("interpolation", values.get("resample")) in BICUBIC_VALUES
    interpolation: Interpolation = "bicubic" if is_bicubic else "bilinear"
    return PreprocessingConfig(tuple(mean), tuple(std), interpolation, input_size, input_size)
