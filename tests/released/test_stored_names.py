"""The JSON keys, tensor names and `work/` hashes that users' files depend on.

Renaming a dataclass field or a module attribute changes them, and a renamed field with a default
makes old files load that default silently. `stored_names.json` lists the expected names: add new
ones to it, and never change or remove one.
"""

import json
import re
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import pytest
from safetensors import safe_open

import wsitool
from tests.networks import FEATURE_ARCHITECTURES, build_small_network
from tests.released.write_archive import (
    GRADER_SETTINGS,
    STUDY_OPTIONS,
    extract_archive,
    write_cohort,
)
from wsitool.artifacts.header import read_header
from wsitool.artifacts.model import read_model_info
from wsitool.artifacts.prediction_table import read_table_metadata
from wsitool.artifacts.records import compute_digest, to_json
from wsitool.models.registry import ARCHITECTURES
from wsitool.targets.registry import Targets

EXPECTED_NAMES = json.loads(Path(__file__).with_name("stored_names.json").read_text())


def list_key_paths(content, prefix=""):
    """Return the dotted path of every key. The elements of a list share the list's path."""
    if isinstance(content, list):
        return {path for element in content for path in list_key_paths(element, prefix)}
    if not isinstance(content, dict):
        return set()
    paths = set()
    for key, value in content.items():
        paths |= {prefix + key} | list_key_paths(value, f"{prefix}{key}.")
    return paths


def list_architecture_names(architecture):
    """Return the setting names and the tensor names of `architecture`.

    The tensor names cover the default settings, and each boolean setting inverted in turn.
    """
    settings = fields(ARCHITECTURES[architecture].settings_class)
    variants = [{}] + [
        {setting.name: not setting.default}
        for setting in settings
        if isinstance(setting.default, bool)
    ]
    networks = [build_small_network(architecture, **variant) for variant in variants]
    tensor_names = {name for network in networks for name in network.state_dict()}
    return {
        "settings": sorted(setting.name for setting in settings),
        "tensors": sorted(tensor_names),
    }


def hash_archive_recipes():
    """Return the hash of each recipe in the extracted archive, serialized as for `work/`."""
    recipes = {path.parent.name: read_header(path).recipe for path in Path().glob("[fmt]*/s2.*")}
    recipes |= {str(path): read_model_info(path).recipe for path in Path("models").iterdir()}
    return {name: compute_digest(to_json(recipe), 8) for name, recipe in sorted(recipes.items())}


def write_every_record():
    """Run commands that together write every kind of record and every part of a model."""
    write_cohort()
    labels = pl.read_csv("labels.csv")
    labels.with_columns(site=pl.format("site{}", pl.int_range(12) // 6)).write_csv("labels.csv")
    settings = {"width": 4, "attention_width": 4, "epochs": 1}

    def train(name, inputs, settings=settings, **options):
        options = {"arch": "abmil", "set": settings, "precision": "fp32"} | options
        wsitool.train(inputs, "labels.csv", f"models/{name}", **options)

    train("study", "features", folds=2, site_column="site", **STUDY_OPTIONS)
    train("search", "slides", encoder="encoder", mpp=[2], size=64, search="tile_dropout=0,0.1")
    pixel_options = {"backbone": "encoder", "mpp": [2], "size": 64, "overlap": 0}
    pixel_options["method"] = "cluster"  # the only method that fills the `cluster` column
    train("two-stage", "slides", settings | GRADER_SETTINGS, arch="two-stage", **pixel_options)
    paper_settings = settings | GRADER_SETTINGS | {"embedding": "flattened"}
    train("flattened", "slides", paper_settings, arch="two-stage", **pixel_options)
    Path("external").mkdir()
    for index, slide_id in enumerate(labels["slide_id"]):
        with h5py.File(f"external/{slide_id}.h5", "w") as file:
            file["features"] = np.random.default_rng(index).random((4, 3))
            file["coords"] = np.arange(8).reshape(4, 2) * 64
    train("external", "external")
    wsitool.explore("slides", encoder="encoder", mpp=[4], size=64, precision="fp32")
    wsitool.select("slides/s2.tiff", model="models/two-stage")
    wsitool.predict("slides/s2.tiff", model="models/two-stage")
    wsitool.heatmap("predictions", as_=["geojson"])
    Path("empty.tiff").touch()
    wsitool.qc(["slides/s2.tiff", "empty.tiff"], allow_failures=True)


def list_stored_names():
    """Return the keys, tensor names and columns of every file written, by kind of file."""
    names = defaultdict(set)
    for path in Path().glob("*/**/*.*"):
        kind = re.sub(r"^(s\d+|member\d+|empty)\.|-[0-9a-f]{16}", "", path.name)
        metadata = {}
        if path.parts[0] == "encoder":
            continue
        if path.suffix in (".json", ".geojson"):
            names[f"{kind} keys"] |= list_key_paths(json.loads(path.read_bytes()))
        elif path.suffix == ".safetensors":
            with safe_open(path, "numpy") as file:
                names[f"{kind} tensors"] |= set(file.keys())
                metadata = file.metadata() or {}
        elif path.suffix == ".parquet":
            names[f"{kind} columns"] |= set(pl.read_parquet_schema(path))
            metadata = pl.read_parquet_metadata(path)
        if "wsitool" in metadata:
            content = json.loads(metadata["wsitool"])
            names["header keys" if "slide" in content else "table keys"] |= list_key_paths(content)
    # A nested model has the same keys as a top-level model, so the prefix is removed.
    nested_prefix = re.compile(r"^((members|screen|fold_calibration)\.)+")
    return {
        kind: sorted({nested_prefix.sub("", name) if "keys" in kind else name for name in paths})
        for kind, paths in sorted(names.items())
    }


@pytest.mark.parametrize("architecture", FEATURE_ARCHITECTURES)
def test_architecture_keeps_tensor_and_setting_names(architecture):
    assert list_architecture_names(architecture) == EXPECTED_NAMES["architectures"][architecture]


@pytest.mark.parametrize("format_version", EXPECTED_NAMES["recipe_hashes"])
def test_released_recipes_keep_their_hashes(format_version):
    extract_archive(format_version)
    assert hash_archive_recipes() == EXPECTED_NAMES["recipe_hashes"][format_version]


def test_released_records_keep_every_stored_key():
    extract_archive(3)
    record_pairs = []
    for path in Path().glob("models/*/model.json"):
        stored, info = json.loads(path.read_bytes()), read_model_info(path.parent)
        record_pairs.append((stored, info.to_json() | {"wsitool": stored["wsitool"]}))
        record_pairs += zip(
            stored["targets"], Targets.from_json(info.targets).to_json(), strict=True
        )
    for path in Path().rglob("predictions.parquet"):
        stored = json.loads(pl.read_parquet_metadata(path)["wsitool"])
        record_pairs.append((stored, to_json(read_table_metadata(path))))
    for path in Path().rglob("s2.*.parquet"):
        stored = json.loads(pl.read_parquet_metadata(path)["wsitool"])
        record_pairs.append((stored, json.loads(read_header(path).to_metadata(path)["wsitool"])))
    for stored, serialized in record_pairs:
        assert list_key_paths(stored) <= list_key_paths(json.loads(json.dumps(serialized)))


@pytest.mark.slow
@pytest.mark.usefixtures("disable_cohort_repetition")
def test_commands_write_pinned_names():
    write_every_record()
    assert list_stored_names() == EXPECTED_NAMES["files"]
    # The second stage's directory is not pinned: its hash includes the first stage's weights.
    assert {path.name for path in Path("work").iterdir()} >= set(EXPECTED_NAMES["work_directories"])
