"""Patch size and coordinate order in external feature files. All the files are synthetic."""

import hashlib
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import pytest

from tests.bags import make_features, run_train, write_labels
from wsitool.artifacts.external_features import read_external_features

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")

GRID_INDICES = np.array([(x, y) for y in range(3) for x in range(1, 5)])  # row by row


def write_h5(path, seed=0, dataset="features", coords=256 * GRID_INDICES, **attributes):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file[dataset], file["coords"] = make_features(seed), coords
        (file if dataset == "feats" else file["coords"]).attrs.update(attributes)
    return Path(path)


def read_recipe(**attributes):
    return read_external_features("a", [write_h5("a.h5", **attributes)], None, 1)[0].recipe


def test_model_rejects_another_patch_size(cli):
    for index in range(12):
        write_h5(f"features/s{index}.h5", index, patch_size=256, target_magnification=20)
    run_train(cli, labels=write_labels(count=12))
    other_size = write_h5("new/a.h5", 99, patch_size=512, target_magnification=20)
    assert "patch_size is 512, not 256" in cli("predict", other_size, status=1).stderr

    write_h5("features/s0.h5", patch_size=512, target_magnification=20)
    assert "patch_size is 512, not 256" in run_train(cli, "-o", "mixed", status=1).stderr


def test_other_tile_spacing_without_a_stated_size_is_reported(cli):
    for index in range(12):
        write_h5(f"features/s{index}.h5", index)
    run_train(cli, labels=write_labels(count=12))
    assert "pixels apart" not in cli("predict", write_h5("new/a.h5", 98)).stderr
    assert (
        "512 pixels apart"
        in cli("predict", write_h5("new/b.h5", 99, coords=512 * GRID_INDICES)).stderr
    )


STAMP_2_ATTRIBUTES = {"dataset": "feats", "unit": "um"}


@pytest.mark.parametrize(
    ("actual", "expected", "difference"),
    [
        ({"patch_size": 512}, {"patch_size": 256}, "patch_size is 512, not 256"),
        ({"patch_size": [512, 512]}, {"patch_size": 256}, "patch_size is 512, not 256"),
        (
            STAMP_2_ATTRIBUTES | {"tile_size": 128},
            STAMP_2_ATTRIBUTES | {"tile_size": 256},
            "um is 128, not 256",
        ),
        (
            STAMP_2_ATTRIBUTES | {"tile_size_um": 256, "tile_size_px": 448},
            STAMP_2_ATTRIBUTES | {"tile_size_um": 128, "tile_size_px": 224},
            "patch_size is 448, not 224",
        ),
    ],
    ids=["CLAM", "pair", "STAMP 2.0", "STAMP 2 at equal mpp"],
)
def test_stated_patch_sizes_are_compared(actual, expected, difference):
    conflicts = read_recipe(**actual).find_incompatibilities(read_recipe(**expected))
    assert difference in "; ".join(conflicts)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"patch_size": 256}, {}),
        ({"patch_size": 256, "patch_size_level0": 512}, {"patch_size": 256}),
    ],
    ids=["unstated", "scanned at 40x"],
)
def test_compatible_patch_sizes_are_accepted(first, second):
    first, second = read_recipe(**first), read_recipe(**second)
    assert first.find_differences(second) == second.find_differences(first) == []


def test_stamp_1_maps_do_not_depend_on_the_coordinate_order(cli):
    for index in range(12):
        write_h5(f"features/s{index}.h5", index, "feats", 224 * GRID_INDICES)
    run_train(cli, labels=write_labels(count=12))
    write_h5("new/direct.h5", 99, "feats", 224 * GRID_INDICES)
    write_h5("new/cached.h5", 99, "feats", 224 * GRID_INDICES[:, ::-1])
    cli("predict", "new")
    for name in ("direct", "cached"):
        tiles = pl.read_parquet(f"predictions/{name}.attention.parquet")
        assert tiles["x", "y"].to_numpy().tolist() == (256 * GRID_INDICES).tolist()


def test_transposing_keeps_the_hash_that_models_store():
    coords = 224 * GRID_INDICES[:, ::-1]
    header, _ = read_external_features("a", [write_h5("a.h5", 0, "feats", coords)], None, 1)
    format_2_hash = hashlib.sha256(make_features(0)[np.lexsort(coords.T)]).hexdigest()[:32]
    assert header.settings["features"] == format_2_hash


def test_clam_files_in_column_order_are_not_transposed():
    coords = 224 * GRID_INDICES[np.lexsort(GRID_INDICES.T[::-1])]
    _, ((grid, _),) = read_external_features("a", [write_h5("a.h5", coords=coords)], None, 1)
    assert grid.coordinates.tolist() == (224 * GRID_INDICES).tolist()
