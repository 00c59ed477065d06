"""`train --concatenate`, and prediction with the resulting model."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
from polars.testing import assert_frame_equal

import wsitool
from tests.bags import (
    make_features,
    read_prediction_table,
    run_train,
    write_bag,
    write_cohort,
    write_labels,
)
from tests.slide_files import make_tissue_image, write_slide
from wsitool.artifacts.header import read_header
from wsitool.artifacts.model import read_model_info
from wsitool.errors import InputError, UsageError
from wsitool.pipeline import concatenation
from wsitool.recipes import ImportRecipe, Recipe

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")

SLIDE_COUNT = 10
TILE_OPTIONS = {"mpp": [2], "size": 64, "precision": "fp32"}


def get_message(result):
    return " ".join(result.stderr.split())


def load_features(path):
    return safetensors.numpy.load_file(path)["features@2"]


def read_headers(*paths):
    return {Path(path): read_header(Path(path)) for path in paths}


@pytest.fixture(scope="module")
def study(tmp_path_factory, encoder, make_encoder):
    """Return a directory with `slides`, two `encoders`, and each one's features in `a` or `b`."""
    directory = tmp_path_factory.mktemp("concatenate")
    for index in range(SLIDE_COUNT):
        pixels = make_tissue_image(900, 700, (50, 50, 600 + 20 * index, 560))
        write_slide(directory / f"slides/s{index}.tif", pixels)
    for name, source in ("a", encoder), ("b", make_encoder(1)):
        copy = shutil.copytree(source, directory / "encoders" / name)
        wsitool.embed(directory / "slides", directory / name, encoder=copy, **TILE_OPTIONS)
    write_labels(directory / "labels.csv", SLIDE_COUNT)
    return directory


def train_on_study(cli, study, *inputs, options=("--concatenate",), **keywords):
    paths = [study / name for name in inputs]
    return run_train(cli, *options, inputs=paths, labels=study / "labels.csv", **keywords)


@pytest.mark.slow
def test_slide_and_feature_directories_give_same_prediction(cli, study):
    train_on_study(cli, study, "a", "b", options=["--concatenate", "--folds=2"])
    info = read_model_info(Path("model"))
    assert {encoder.name for encoder in info.recipe.encoder.encoders} == {"a", "b"}
    assert Path("model/README.md").read_text().count("It needs the encoder") == 2
    assert "recipe.encoder.concatenated" in cli("info", "model", "--format=csv").stdout
    paths = [study / name / "s0.features.safetensors" for name in "ba"]
    assert info.members[0].features == sum(load_features(path).shape[1] for path in paths)
    cli("predict", "-", "-o", "from-features", stdin="\n".join(map(str, paths)))
    options = "--encoder-weights", study / "encoders", "--precision=fp32"
    cli("predict", study / "slides/s0.tif", *options)
    assert_frame_equal(read_prediction_table(), read_prediction_table("from-features"))
    for name, inputs in ("features", paths), ("slide", [study / "slides/s0.tif", *options]):
        cli("heatmap", *inputs, "--as=geojson", "-o", name)
        header = read_header(Path(name, "s0.heatmap.geojson"))
        expected = read_prediction_table()["p_tumour"].item()
        assert header.prediction.first_target.values["p_tumour"] == pytest.approx(expected)
    message = get_message(cli("predict", study / "a", "-o", "refused", status=1))
    assert "encoder is a, not a + b" in message or "encoder is a, not b + a" in message


@pytest.mark.slow
def test_slide_without_features_is_embedded_by_every_encoder(cli, study):
    for name in "ab":
        shutil.copytree(study / name, name, ignore=shutil.ignore_patterns("s3.*"))
    options = "--concatenate", "--encoder-weights", study / "encoders", "--precision=fp32"
    run_train(cli, *options, inputs=["b", "a", study / "slides"], labels=study / "labels.csv")
    (path,) = Path("work").rglob("*.features.safetensors")
    names = [encoder.name for encoder in read_header(path).recipe.encoder.encoders]
    expected = np.hstack([load_features(study / name / path.name) for name in names])
    np.testing.assert_allclose(load_features(path), expected, atol=1e-5)
    model_id = read_model_info(Path("model")).id
    train_on_study(cli, study, "a", "b")  # the input order is swapped, but the model is up to date
    assert read_model_info(Path("model")).id == model_id


@pytest.mark.parametrize(
    ("inputs", "options", "status", "message"),
    [
        (["a", "b"], [], 1, "or train with --concatenate"),
        (["a"], ["--concatenate"], 2, "two or more encoders"),
        (["slides"], ["--concatenate"], 2, "two or more encoders"),
        (["a", "b"], ["--concatenate", "--encoder=resnet18"], 2, "cannot be combined"),
        (["a", "b"], ["--concatenate", "--encoder-weights=."], 2, "subdirectory for each"),
    ],
)
def test_wrong_inputs_are_rejected(cli, study, inputs, options, status, message):
    result = train_on_study(cli, study, *inputs, options=options, status=status)
    assert message in get_message(result)


@pytest.mark.parametrize("is_external", [False, True])
def test_error_names_directory_that_lacks_slide(cli, study, is_external):
    for name, width in ("a", 3), ("b", 8):
        if not is_external:
            shutil.copytree(study / name, name)
        for index in range(SLIDE_COUNT if is_external else 0):
            write_bag(f"{name}/s{index}.npy", make_features(index)[:, :width])
    next(Path("b").glob("s3.*")).unlink()
    result = run_train(cli, "--concatenate", inputs="ab", labels=study / "labels.csv", status=1)
    assert "s3: it has no features in b to concatenate with a/s3" in get_message(result)


def test_other_tile_size_is_rejected(study):
    options = TILE_OPTIONS | {"size": 96, "encoder": study / "encoders/b"}
    path = wsitool.embed(study / "slides/s0.tif", "b", **options).artifacts["s0"]
    with pytest.raises(InputError, match=r"tiling size is (96, not 64|64, not 96)"):
        concatenation.join_artifacts(read_headers(study / "a" / path.name, path))


def test_single_external_file_is_reported_as_incomplete():
    single_recipe = ImportRecipe("", 64, (None,), False)
    joined_recipe = copy.replace(single_recipe, features=128, concatenated=(64, 64))
    (reason,) = Recipe(imported=single_recipe).find_incompatibilities(
        Recipe(imported=joined_recipe)
    )
    assert "the other directories lack this slide" in reason


def test_other_slide_with_same_id_is_rejected(study):
    headers = read_headers(*(study / f"{stem}.features.safetensors" for stem in ("a/s0", "b/s1")))
    with pytest.raises(InputError, match="slide's contents"):
        concatenation.join_artifacts(headers)


def test_weights_path_goes_to_only_local_encoder(study):
    local_recipe = read_header(study / "a/s0.features.safetensors").recipe.encoder
    hub_recipe = replace(local_recipe, name="owner/uni", hub_id="owner/uni")
    assert concatenation.assign_weights([hub_recipe, local_recipe], Path("x")) == [None, Path("x")]
    with pytest.raises(UsageError, match="x/uni"):
        concatenation.assign_weights([hub_recipe, hub_recipe], Path("x"))


@pytest.mark.slow
def test_external_model_equals_model_of_features_joined_beforehand(cli):
    write_cohort("wide", suffix=".h5", encoder="uni")
    for index in range(24):
        narrow_features = make_features(index)[:, :3]
        write_bag(f"narrow/s{index}.h5", narrow_features, encoder="conch")
        wide_features = make_features([0, index], index % 2)
        write_bag(f"features/s{index}.h5", np.hstack([narrow_features, wide_features]))
    write_labels()
    run_train(cli, "-o", "expected")
    run_train(cli, "--concatenate", inputs=["wide", "narrow"])
    assert read_model_info(Path("model")).recipe.imported.encoder == "conch + uni"
    cli("predict", "features", "--model", "expected", "-o", "expected-predictions")
    cli("predict", "narrow", "wide")
    actual, expected = read_prediction_table(), read_prediction_table("expected-predictions")
    assert_frame_equal(actual.drop("model"), expected.drop("model"))
    inputs = "predictions/s0.attention.parquet", "wide/s0.h5", "narrow/s0.h5"
    cli("heatmap", *inputs, "--as=geojson")
    assert "1 of 2 files to concatenate" in get_message(cli("predict", "wide", "-o", "x", status=1))


def test_external_rows_are_matched_by_coordinates():
    values = make_features(0)
    paths = write_bag("a/s.h5", values[:, :3]), write_bag("b/s.h5", values[::-1, 3:])
    with h5py.File(paths[1], "r+") as file:
        file["coords"][...] = file["coords"][()][::-1]
    ((_, joined),) = concatenation.join_external_features("s", paths, None, 1)[2]
    assert sorted(joined.tolist()) == sorted(values.tolist())


def write_two_scale_files(first_width):
    """Write one slide's .npy files for two encoders at two scales, including one duplicate file.

    The encoders have `first_width` and `8 - first_width` features. Return the paths, and the
    expected concatenated features of each scale.
    """
    fine, coarse = (np.hsplit(make_features(n, tiles=n), [first_width]) for n in (12, 4))
    arrays = fine[0], fine[0], fine[1], coarse[1], coarse[0]
    paths = [write_bag(f"{index}/s.npy", values) for index, values in enumerate(arrays)]
    return paths, [np.hstack(fine), np.hstack(coarse)]


def test_external_scales_and_copies_are_grouped_by_encoder():
    paths, expected = write_two_scale_files(3)
    features = concatenation.join_external_features("s", paths, None, 2)[2]
    np.testing.assert_equal([scale.values for scale in features], expected)


def test_scales_of_indistinguishable_encoders_are_rejected():
    with pytest.raises(InputError, match="cannot be paired"):
        concatenation.join_external_features("s", write_two_scale_files(4)[0], None, 2)


def test_indistinguishable_encoders_are_identified_by_directory_name(caplog):
    def join_directories(cohort, **seeds):
        paths = [write_bag(f"{cohort}/{n}/pt/s.npy", make_features(seeds[n])) for n in seeds]
        header, _, ((_, values),) = concatenation.join_external_features("s", paths, None, 1)
        return header.recipe, values

    recipe, expected = join_directories("train", uni=0, resnet=1)
    swapped_recipe, actual = join_directories("test", resnet=1, uni=0)
    assert swapped_recipe == recipe
    np.testing.assert_equal(actual, expected)
    assert join_directories("test", first=0, second=1)[0].find_incompatibilities(recipe)
    assert "directory names resnet and uni" in caplog.text


@pytest.mark.parametrize(
    ("name", "tile_count", "attributes", "message"),
    [
        ("s.h5", 11, {}, "11 tiles, not 12"),
        ("s.npy", 12, {}, "only one has coordinates"),
        ("s.h5", 12, {"tile_size_um": 128}, "128 µm wide, not 256"),
    ],
)
def test_different_external_tiles_are_rejected(name, tile_count, attributes, message):
    first = write_bag("a/s.h5", make_features(0)[:, :3], tile_size_um=256)
    second = write_bag(f"b/{name}", make_features(1, tiles=tile_count), **attributes)
    with pytest.raises(InputError, match=message):
        concatenation.join_external_features("s", [first, second], None, 1)


def test_shifted_external_tiles_are_rejected():
    paths = [write_bag(f"{seed}/s.h5", make_features(seed), encoder=str(seed)) for seed in (0, 1)]
    with h5py.File(paths[1], "r+") as file:
        file["coords"][...] += 7
    with pytest.raises(InputError, match=r"a tile is at \(7, 7\), not \(0, 0\)"):
        concatenation.join_external_features("s", paths, None, 1)
