"""Features with one vector per slide, as slide encoders write them."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import wsitool
from tests.bags import (
    make_features,
    read_prediction_table,
    run_train,
    run_train_to_convergence,
    write_bag,
    write_labels,
)
from wsitool.artifacts.external_features import read_external_features
from wsitool.pipeline.concatenation import join_external_features

VECTOR = make_features(0)[0]


def write_trident_vector(path, vector, patch_size=512):
    """Write `vector` beside the coordinates of 12 tiles."""
    with h5py.File(write_bag(path, make_features(0)), "r+") as file:
        del file["features"]
        file["features"] = vector
        file["coords"].attrs.update(patch_size=patch_size, target_magnification=20)
    return Path(path)


@pytest.mark.parametrize(
    ("write", "name", "values"),
    [
        (write_bag, "s.npy", VECTOR),
        (write_trident_vector, "s.h5", VECTOR),
        (write_trident_vector, "s.h5", VECTOR[None]),
    ],
)
def test_vector_is_read_as_bag_of_one(write, name, values):
    header, ((grid, actual),) = read_external_features("s", [write(name, values)], None, 1)
    assert header.to_json()["recipe"]["imported"]["is_slide_level"] is True  # a stored key
    assert not grid.has_coordinates
    assert actual.tolist() == [VECTOR.tolist()]


def test_single_tile_is_not_a_slide_vector():
    header, _ = read_external_features("s", [write_bag("s.h5", VECTOR[None])], None, 1)
    assert not header.recipe.imported.is_slide_level


def test_vectors_from_different_tile_sizes_can_be_concatenated():
    paths = (
        write_trident_vector("a/s.h5", VECTOR[:3], 224),
        write_trident_vector("b/s.h5", VECTOR[3:]),
    )
    ((_, actual),) = join_external_features("s", paths, None, 1)[2]
    assert actual.tolist() == [VECTOR.tolist()]


@pytest.mark.slow
def test_commands_accept_vectors_and_heatmap_explains_why_it_cannot(cli):
    for index in range(24):
        write_trident_vector(f"features/s{index}.h5", make_features(index, 3 * (index % 2))[0])
    write_labels()
    assert "one vector per slide" in run_train(cli, settings=["--arch=gtp"], status=1).stderr
    run_train_to_convergence(cli, arch="abmil")
    cli("predict", "features")
    predictions = dict(read_prediction_table()["slide_id", "prediction"].rows())
    assert [predictions[f"s{index}"] for index in range(24)] == ["normal", "tumour"] * 12
    cli("evaluate", "model", "--labels=labels.csv")
    nearest_id = wsitool.explore("features", like="s1").table["slide_id"][0]
    assert predictions[nearest_id] == "tumour"
    for path in ("predictions/s0.attention.parquet", "features/s0.h5"):
        assert "one vector for the whole slide" in cli("heatmap", path, status=1).stderr
    np.save("tiles.npy", make_features(0))
    message = cli("predict", "tiles.npy", status=1).stderr
    assert "one vector per tile, not per slide" in message
    assert "(1, d) is one tile's" in message
