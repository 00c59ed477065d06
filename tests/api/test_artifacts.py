"""The files that each step writes, read with third-party libraries only."""

import json
import shutil
from pathlib import Path

import numpy as np
import openslide
import polars as pl
import pytest
import safetensors.numpy
from PIL import Image

import wsitool
from tests.slide_files import make_tissue_image, write_bounded_slide, write_slide

FEATURES_PATH = "features/a.features.safetensors"


@pytest.mark.slow
def test_embed_from_slide_matches_three_separate_steps(cli, encoder):
    slide = write_slide(Path("a.tif"), mpp=0.46)
    cli("mask", slide, "--max-hole", 0.1)
    cli("tile", "masks", "--mag", 20, "--mpp", 1, "--size", 100, "--overlap", 0.25)
    cli("embed", "tiles", "--encoder", encoder)
    flags = "--max-hole 0.1 --mpp 1 --mpp 0.5 --size 100 --overlap 0.25 --workers 3"
    cli("embed", slide, "--encoder", encoder, "-o", "direct", *flags.split())
    assert Path(FEATURES_PATH).read_bytes() == Path("direct/a.features.safetensors").read_bytes()

    tiles, tensors = (
        pl.read_parquet("tiles/a.tiles.parquet"),
        safetensors.numpy.load_file(FEATURES_PATH),
    )
    assert tiles.columns == ["mpp", "x", "y", "size", "tissue"]
    for mpp, size in ((0.5, 109), (1, 218)):
        rows = tiles.filter(mpp=mpp)
        assert rows["size"].unique().to_list() == [size]
        np.testing.assert_array_equal(tensors[f"coords@{mpp}"], rows["x", "y"])
        assert tensors[f"features@{mpp}"].shape == (len(rows), 96)


def test_mask_and_tiles_use_level_0_coordinates_of_bounded_slide(cli):
    cli("mask", write_bounded_slide(Path("a.scn"), make_tissue_image(), (710, 330), (2400, 1600)))
    mask = safetensors.numpy.load_file("masks/a.mask.safetensors")["mask"]
    rows, columns = mask.nonzero()
    assert (mask.dtype, mask.shape) == (bool, (100, 150))
    edges = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) * 16
    np.testing.assert_allclose(edges, [860, 480, 1760, 1080], atol=32)
    cli("tile", "masks", "--mpp", 0.5, "--size", 150, "--min-tissue", 0.5)
    tiles = pl.read_parquet("tiles/a.tiles.parquet")
    assert tiles["x", "y"].rows() == [
        (x, y) for y in range(480, 1080, 150) for x in range(860, 1760, 150)
    ]


def test_tile_images_match_openslide_pixels(cli):
    slide = write_slide(Path("a.tif"))
    cli("tile", slide, "--images", "--size", 128)
    tiles, reader = pl.read_parquet("tiles/a.tiles.parquet"), openslide.OpenSlide(slide)
    assert len(list(Path("tiles/a.tiles").rglob("*.png"))) == len(tiles)
    for mpp, x, y in tiles.filter(pl.col("x") < 1000)["mpp", "x", "y"].gather([0, -1]).rows():
        region = reader.read_region((x, y), int(mpp == 2), (128, 128))
        expected = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region)
        actual = Image.open(f"tiles/a.tiles/{mpp:g}mpp/x{x}_y{y}.png")
        np.testing.assert_array_equal(actual, expected.convert("RGB"))


@pytest.mark.slow
def test_non_finite_features_are_not_stored(cli, encoder):
    nan_encoder = shutil.copytree(encoder, Path("broken"))
    weights = safetensors.numpy.load_file(nan_encoder / "model.safetensors")
    weights["conv1.0.weight"] = weights["conv1.0.weight"] * np.float32("nan")
    safetensors.numpy.save_file(weights, nan_encoder / "model.safetensors")
    result = cli("embed", write_slide(Path("a.tif")), "--encoder", nan_encoder, status=1)
    assert "not finite" in result.stderr
    assert not Path(FEATURES_PATH).exists()


def test_api_raises_for_failures_after_processing_other_slides():
    write_slide(Path("slides/good.tif"))
    write_slide(Path("slides/blank.tif"), np.full((600, 600, 3), 240, np.uint8))
    with pytest.raises(wsitool.SlidesFailedError, match="blank") as error:
        wsitool.tile("slides")
    assert error.value.run.artifacts == {"good": Path("tiles/good.tiles.parquet")}
    run = wsitool.tile("slides", allow_failures=True)
    assert (run.skipped, list(run.failures)) == ({"good"}, ["blank"])


@pytest.mark.usefixtures("small_figures")
def test_info_describes_every_kind_of_file(cli, encoder, model):
    slide = write_slide(Path("a.tif"))
    cli("mask", slide)
    cli("tile", slide)
    cli("embed", slide, "--encoder", encoder)
    cli("predict", "features", "--model", model)
    cli("heatmap", "predictions", "--as", "png")
    entries = json.loads(cli("info", ".", model, "--format", "json").stdout)
    info_by_kind = {entry["kind"]: entry for entry in entries}
    assert len(info_by_kind) == len(entries) == 8
    assert (info_by_kind["slide"]["mpp"], info_by_kind["slide"]["width"]) == (0.5, 1200)
    assert info_by_kind["mask"]["tissue_mm2"] == pytest.approx(0.45 * 0.3, rel=0.15)
    assert info_by_kind["features"]["shapes"]["features@0.5"] == [
        info_by_kind["tiles"]["tiles"]["0.5 mpp"],
        96,
    ]
    assert info_by_kind["features"]["recipe"] == info_by_kind["model"]["recipe"]
    assert info_by_kind["heatmap"]["prediction"] == info_by_kind["attention"]["prediction"]
    assert info_by_kind["predictions"]["predicted"] == {
        info_by_kind["attention"]["prediction"]["label"]: 1
    }
    assert len(pl.read_csv(cli("info", ".", "--format", "csv").stdout.encode())) == 7
    assert "states no resolution" in cli("info", write_slide(Path("b.tif"), mpp=None)).stdout
    assert "recipe.tiling.size" in cli("info", model).stdout


@pytest.mark.slow
def test_sample_is_reproducible_and_never_overwrites_changed_files(cli, cohort):
    cli("sample", "demo", "--slides", 3)
    labels = pl.read_csv("demo/labels.csv")
    assert labels["label"].to_list() == ["benign", "low", "high"]
    for name, label in labels["slide_id", "label"].rows():
        slide = Path(f"slides/{name}.tiff")
        assert ("demo" / slide).read_bytes() == (cohort / slide).read_bytes()
        assert openslide.OpenSlide("demo" / slide).level_count == 3
        lesions = json.loads(Path(f"demo/lesions/{name}.geojson").read_text())["features"]
        assert len(lesions) == (label != "benign")
    write_slide(Path("demo/slides/sample-001.tiff"))
    assert ".tiff was changed" in cli("sample", "demo", status=1).stderr
    Path("demo/labels.csv").write_text("slide_id,label\nmine,tumour\n")
    assert "labels.csv was changed" in cli("sample", "demo", status=1).stderr
