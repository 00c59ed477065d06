"""Feature files in the layouts of CLAM, TRIDENT and STAMP."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import torch
from PIL import Image

import wsitool
from tests.bags import run_train, write_labels
from tests.conftest import create_once
from tests.markers import mark_benchmarks
from wsitool.artifacts.external_features import read_external_features, read_scales

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")

QUICK_OPTIONS = "--set", "epochs=2", "--set", "width=32"


def write_clam(path, values, coords, mpp):
    with h5py.File(f"{path}.h5", "w") as file:
        file["features"], file["coords"] = values, coords.astype(np.int32)
    torch.save(torch.tensor(values), f"{path}.pt")


def write_trident(path, values, coords, mpp):
    with h5py.File(f"{path}.h5", "w") as file:
        file.create_dataset("features", data=values).attrs["encoder"] = "tiny"
        attributes = {"target_magnification": 10 / mpp, "patch_size_level0": 598 * mpp}
        file.create_dataset("coords", data=coords).attrs.update(attributes)


def write_stamp(path, values, coords, mpp):
    with h5py.File(f"{path}.h5", "w") as file:
        file["feats"], file["coords"] = (
            values[::-1].astype(np.float16),
            np.float32(coords[::-1] / 2),
        )
        file.attrs.update(extractor="tiny", unit="um", tile_size_um=299 * mpp, tile_size_px=299)


def write_npy(path, values, coords, mpp):
    np.save(f"{path}.npy", values)


def export_features(cohort, write):
    for path in (cohort / "features").glob("*.safetensors"):
        tensors = safetensors.numpy.load_file(path)
        for directory, mpp in (("fine", 0.5), ("coarse", 2)):
            Path(directory).mkdir(exist_ok=True)
            write(
                Path(directory, path.name.split(".")[0]),
                tensors[f"features@{mpp}"],
                tensors[f"coords@{mpp}"],
                mpp,
            )


@pytest.fixture
def native_model(cli, cohort, shared_directory, disable_cohort_repetition):
    """Return a model trained on `cohort`'s features. Its predictions are in `../predictions/`."""

    def train_model(directory):
        options = "--labels", cohort / "labels.csv", *QUICK_OPTIONS, "-o", directory / "model"
        cli("train", cohort / "features", *options)
        wsitool.predict(cohort / "features", directory / "predictions", model=directory / "model")

    return create_once(shared_directory / "native-model", train_model) / "model"


@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    mark_benchmarks(
        [write_clam, write_trident, write_stamp, write_npy], [write_clam, write_trident]
    ),
)
def test_two_scale_directories_reproduce_native_predictions(cli, cohort, native_model, write):
    export_features(cohort, write)
    cli("train", "coarse", "fine", "--labels", cohort / "labels.csv", *QUICK_OPTIONS)
    actual = wsitool.predict(["fine", "coarse"]).table
    expected = pl.read_parquet(native_model.parent / "predictions/predictions.parquet")
    tolerance = 0.01 if write is write_stamp else 1e-6  # STAMP stores float16
    np.testing.assert_allclose(actual["p_low"], expected["p_low"], atol=tolerance)


@pytest.mark.slow
def test_model_rejects_features_of_another_origin_or_scale_count(cli, cohort, native_model):
    export_features(cohort, write_npy)
    options = "--labels", cohort / "labels.csv", "--arch", "ms-max", "--set", "epochs=1"
    cli("train", "coarse", "fine", *options)
    assert "another tool" in cli("predict", cohort / "features", status=1).stderr
    assert "another tool" in cli("predict", "fine", "--model", native_model, status=1).stderr
    assert "features at one scale" in cli("predict", "fine", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "write", mark_benchmarks([write_clam, write_trident, write_stamp], [write_stamp])
)
def test_coordinates_are_converted_to_pixels_of_the_slide(cli, cohort, write):
    export_features(cohort, write)
    cli("train", "fine", "--labels", cohort / "labels.csv", "--arch", "gtp", *QUICK_OPTIONS)
    inputs = "fine/sample-001.h5", cohort / "slides/sample-001.tiff"
    cli("predict", *inputs)
    tiles = pl.read_parquet("predictions/sample-001.attention.parquet")
    tensors = safetensors.numpy.load_file(cohort / "features/sample-001.features.safetensors")
    assert tiles["x", "y"].to_numpy().tolist() == tensors["coords@0.5"].tolist()
    assert (tiles["size"] == 299).all()
    for path, min_width in (("predictions", 1000), ("fine/sample-002.h5", 500)):
        assert Image.open(cli("heatmap", path, "--as", "png").stdout.strip()).width > min_width


COORDINATES = 256 * np.array([[0, 0], [1, 0], [2, 0], [0, 1], [2, 1]])
VALUES = np.arange(20, dtype=np.float32).reshape(5, 4)


@pytest.mark.parametrize(
    ("datasets", "attributes"),
    [
        ({"feats": VALUES, "coords": COORDINATES * 224 // 256}, {}),
        ({"feats": VALUES, "coords": COORDINATES}, {"unit": "um", "tile_size": 256}),
        ({"features": VALUES[None], "coords": COORDINATES[None]}, {}),
        ({"features": VALUES, "coords": np.column_stack([COORDINATES, [0] * 5])}, {}),
    ],
    ids=["STAMP 1", "STAMP 2.0", "a leading axis", "a scene column"],
)
def test_known_layouts_give_correct_coordinates(datasets, attributes):
    with h5py.File("a.h5", "w") as file:
        file.update(datasets)
        file.attrs.update(attributes)
    _, ((grid, values),) = read_external_features("a", [Path("a.h5")], None, 1)
    assert (grid.size, grid.coordinates.tolist()) == (256, COORDINATES.tolist())
    assert values.tolist() == VALUES.tolist()


def test_pt_file_may_hold_a_numpy_array():
    torch.save(VALUES, "a.pt")
    assert read_scales([Path("a.pt")], 1)[0].values.tolist() == VALUES.tolist()


@pytest.mark.slow
def test_real_stamp_1_file_works_in_train_predict_and_heatmap(cli, real_data):
    (real_path,) = real_data.glob("features/*.h5")
    with h5py.File(real_path) as file:
        values, coords, attributes = file["feats"][()], file["coords"][()], dict(file.attrs)
    Path("parts").mkdir()
    for index, rows in enumerate(np.array_split(range(len(values)), 12)):
        with h5py.File(f"parts/s{index}.h5", "w") as file:
            file.update(feats=values[rows], coords=coords[rows])
            file.attrs.update(attributes)
    run_train(cli, inputs=["parts"], labels=write_labels(count=12))
    cli("predict", real_path)
    tiles = pl.read_parquet(f"predictions/{real_path.stem}.attention.parquet")
    assert set(tiles["size"]) == {256}
    # STAMP extracted this file from a cached JPEG, so its coordinates are in (y, x) order.
    assert sorted(tiles["x", "y"].rows()) == sorted(map(tuple, coords[:, ::-1] // 224 * 256))
    assert Image.open(cli("heatmap", "predictions").stdout.split()[0]).width > 500


def test_train_reports_what_the_features_lack(cli, cohort):
    export_features(cohort, write_npy)
    command = "train", "fine", "--labels", cohort / "labels.csv"
    assert "use --arch abmil" in cli(*command, status=2).stderr
    assert "needs the tiles' coordinates" in cli(*command, "--arch", "gtp", status=1).stderr
    shutil.copytree("fine", "other")
    for path in Path("other").iterdir():
        np.save(path, np.load(path) + 1)
    assert "neither is a coarser scale" in cli(*command, "other", status=1).stderr


class NotATensor:
    pass


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.zeros(0, 8), r"shape \(0, 8\)"),
        (torch.zeros(2, 3, 8), r"shape \(2, 3, 8\)"),
        (torch.full((2, 8), torch.nan), "not finite"),
        (NotATensor(), "not a plain array"),
    ],
)
def test_invalid_feature_file_is_rejected_by_name(content, message):
    torch.save(content, "a.pt")
    with pytest.raises(wsitool.InputError, match=rf"a\.pt .*{message}"):
        read_scales([Path("a.pt")], 1)


def test_h5_export_has_clam_and_trident_layout(cli, cohort, encoder):
    command = "embed", cohort / "slides/sample-001.tiff", "--encoder", encoder
    tensors = safetensors.numpy.load_file(cli(*command).stdout.strip())
    assert "1 up to date" in cli(*command, "--export", "h5").stderr
    with h5py.File("features/h5/2mpp/sample-001.h5") as file:
        np.testing.assert_array_equal(file["features"], tensors["features@2"])
        np.testing.assert_array_equal(file["coords"], tensors["coords@2"])
        attributes = file["coords"].attrs
        assert (attributes["patch_size_level0"], attributes["target_magnification"]) == (1196, 5)
    (entry,) = json.loads(cli("info", "features", "--format", "json").stdout)
    assert entry["kind"] == "features"
    cli(*command, "--size", 256, "--force")
    assert not list(Path("features").rglob("*.h5"))
