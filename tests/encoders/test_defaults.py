"""The defaults that `--encoder` implies, and the continuation of results with earlier defaults."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.bags import run_train, write_labels
from tests.slide_files import make_tissue_image, write_slide
from wsitool.artifacts.header import read_header
from wsitool.artifacts.model import read_model_info
from wsitool.encoders.backend import TileEncoder
from wsitool.encoders.registry import ENCODER_SPECS, IMAGENET, EncoderSpec

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition", "cohort_files")

SLIDE_COUNT = 8
EARLIER_SIZE = "--size=299"  # what earlier releases used by default


class MeanColorEncoder(TileEncoder):
    def _compute_features(self, read_tile, tile_count, advance):
        return np.float32([read_tile(index).mean((0, 1)) for index in range(tile_count)])


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    for index in range(SLIDE_COUNT):
        pixels = make_tissue_image(700, 400, (20, 20, 400 + 30 * index, 360))
        write_slide(directory / f"s{index}.tif", pixels)
    return directory


@pytest.fixture
def cohort_files(slides, encoder, monkeypatch):
    """Provide slides/, labels.csv, and weights/ for the registered encoder `named` (224 px)."""
    spec = EncoderSpec(
        "named", "lab/Named", "MIT", 3, "cls", IMAGENET, 224, architecture="test_resnet"
    )
    monkeypatch.setitem(ENCODER_SPECS, spec.name, spec)
    monkeypatch.setattr(
        "wsitool.encoders.loading.load_encoder",
        lambda checkpoint, *_: MeanColorEncoder(checkpoint.recipe, "cpu", "fp32", "mock"),
    )
    Path("slides").symlink_to(slides)
    shutil.copytree(encoder, "weights")
    write_labels(count=SLIDE_COUNT)


NAMED = "--encoder=named", "--encoder-weights=weights", "--mpp=0.5"


def read_recipes(directory="features"):
    return {read_header(path).recipe for path in Path(directory).rglob("*.features.safetensors")}


def read_sizes(directory="features"):
    return {recipe.tiling.size for recipe in read_recipes(directory)}


def train_on_slides(cli, *options):
    return run_train(cli, *options, inputs=["slides"])


@pytest.mark.parametrize(
    ("options", "expected"), [([], 224), (["--size=128"], 128), (["--preset=megt"], 299)]
)
def test_encoder_tile_size_applies_unless_an_option_sets_one(cli, options, expected):
    assert "is meant for" not in cli("embed", "slides/s0.tif", *NAMED, *options).stderr
    assert read_sizes() == {expected}


@pytest.mark.parametrize("options", [[], ["--force"], ["--shard=1/2"]])
def test_half_finished_cohort_keeps_earlier_tile_size(cli, options):
    cli("embed", "slides/s0.tif", *NAMED, EARLIER_SIZE)
    stderr = cli("embed", "slides", *NAMED, *options).stderr
    assert stderr.count("meant for tiles of 224 pixels, but this run keeps the 299") == 1
    assert read_sizes() == {299}
    assert options or "7 done, 1 up to date" in stderr


def test_size_option_with_force_replaces_earlier_tile_size(cli):
    cli("embed", "slides/s0.tif", *NAMED, EARLIER_SIZE)
    assert "warning" not in cli("embed", "slides/s0.tif", *NAMED, "--size=224", "--force").stderr
    assert read_sizes() == {224}


def test_slides_without_tile_table_get_size_of_other_tables(cli):
    cli("tile", "slides/s0.tif", "--mpp=0.5")
    assert "keeps the 299" in cli("embed", "tiles", "slides/s1.tif", *NAMED).stderr
    assert read_sizes() == {299}


def test_piped_tiles_of_second_size_are_reported(cli):
    cli("embed", "slides/s0.tif", *NAMED)
    tile_paths = cli("tile", "slides/s1.tif", "--mpp=0.5").stdout
    stderr = cli("embed", "-", *NAMED, stdin=tile_paths).stderr
    assert "224 px for s0; 299 px for s1" in " ".join(stderr.split())


@pytest.mark.slow
def test_model_trained_on_slides_has_encoder_tile_size(cli):
    train_on_slides(cli, *NAMED)
    assert read_model_info(Path("model")).recipe.tiling.size == 224


@pytest.mark.slow
def test_train_reuses_model_and_features_of_earlier_tile_size(cli):
    train_on_slides(cli, *NAMED, EARLIER_SIZE)
    train_on_slides(cli, *NAMED, "-o", "second")
    cli("explore", "slides", *NAMED, "--like=s0")
    assert read_sizes("work") == {299}
    train_on_slides(cli, *NAMED, "-o", "third", "--size=224")
    assert "model is up to date" in train_on_slides(cli, *NAMED).stderr


def add_bicubic_interpolation():
    """Make the features of weights/ those of an earlier release, which ignored this setting."""
    config = json.loads(Path("weights/config.json").read_text())
    config["pretrained_cfg"]["interpolation"] = "bicubic"
    Path("weights/config.json").write_text(json.dumps(config))


@pytest.mark.slow
def test_earlier_results_keep_bilinear_interpolation(cli):
    options = "--encoder=weights", "--mpp=0.5"
    cli("embed", "slides/s0.tif", *options)
    add_bicubic_interpolation()
    assert "7 done, 1 up to date" in cli("embed", "slides", *options).stderr
    run_train(cli, *options)
    cli("predict", "slides/s0.tif", *options)
    assert {recipe.encoder.interpolation for recipe in read_recipes()} == {"bilinear"}
    cli("embed", "slides/s0.tif", *options, "-o", "new")
    assert {recipe.encoder.interpolation for recipe in read_recipes("new")} == {"bicubic"}


def test_copy_that_was_embedded_as_generic_model_stays_generic(cli):
    shutil.copytree("weights", "models/Named")
    cli("embed", "slides/s0.tif", "--encoder=weights", "--mpp=0.5")
    for directory in ("features", "new"):
        cli("embed", "slides/s1.tif", "--encoder=models/Named", "--mpp=0.5", "-o", directory)
    (earlier,), (new,) = read_recipes(), read_recipes("new")
    assert (earlier.encoder.pooling, earlier.tiling.size) == ("model", 299)
    assert (new.encoder.pooling, new.tiling.size) == ("cls", 224)
