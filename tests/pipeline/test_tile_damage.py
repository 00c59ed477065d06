"""Stored tiles that cannot be decoded are dropped and reported, never treated as background."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

import wsitool
from tests.markers import mark_benchmarks
from tests.slide_files import corrupt_tiles, make_tissue_image, write_slide
from wsitool.slides import openslide_reader
from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide

pytestmark = pytest.mark.slow

COLUMN_COUNT = 32  # stored tiles per row; each is 128 pixels wide


@pytest.fixture(params=["tifffile", "openslide"])
def reader_backend(request, monkeypatch):
    if request.param == "openslide":
        monkeypatch.setattr(openslide_reader, "PLAIN_TIFF_VENDORS", ())
        monkeypatch.setattr(openslide_reader, "BLOCK_SIZE", 128)


@cache
def encode_slide(compression, downsamples):
    pixels = make_tissue_image(128 * COLUMN_COUNT, 1536, (0, 256, 128 * COLUMN_COUNT, 1020))
    path = write_slide(Path("template.tif"), pixels, 0.5, downsamples, compression=compression)
    content = path.read_bytes()
    path.unlink()
    return content


def write_wide_slide(name="a.tif", compression="jpeg", downsamples=(1, 4)):
    Path(name).write_bytes(encode_slide(compression, downsamples))
    return Path(name)


@pytest.mark.parametrize("compression", mark_benchmarks(["jpeg", "zlib"], ["jpeg"]))
def test_embed_drops_only_tiles_that_overlap_damage(cli, encoder, compression, reader_backend):
    write_wide_slide("intact.tif", compression)
    corrupt_tiles(write_wide_slide("a.tif", compression), [5 * COLUMN_COUNT + 4])  # at (512, 640)
    result = cli("embed", ".", "--encoder", encoder, "--mpp", 0.5, "--size", 300, "--workers", 2)
    assert "a: the slide is damaged, so these were left out: 2 tiles" in result.stderr
    assert wsitool.info("features/a.features.safetensors")["damage"] == {"tiles": 2}
    damaged_tensors, intact_tensors = map(
        safetensors.numpy.load_file, sorted(result.stdout.split())
    )
    is_kept = [xy not in ([300, 600], [600, 600]) for xy in intact_tensors["coords@0.5"].tolist()]
    np.testing.assert_array_equal(
        damaged_tensors["coords@0.5"], intact_tensors["coords@0.5"][is_kept]
    )
    np.testing.assert_allclose(
        damaged_tensors["features@0.5"], intact_tensors["features@0.5"][is_kept], atol=1e-5
    )


def test_prediction_of_damaged_slide_is_flagged(cli, model, encoder):
    path = corrupt_tiles(write_wide_slide(), [5 * COLUMN_COUNT + 3])
    result = cli(
        "predict", path, "--model", model, "--encoder-weights", encoder, "--format", "json"
    )
    (row,) = json.loads(result.stdout)
    assert "damaged" in row["flags"].split(";")


def test_tile_images_and_selection_omit_damaged_tile(cli, model, encoder):
    path = corrupt_tiles(write_wide_slide(), [5 * COLUMN_COUNT + 3])
    cli("tile", path, "--images")
    cli("select", path, "--model", model, "--encoder-weights", encoder, "--budget", "100%")
    for table in ("tiles/a.tiles.parquet", "selected/a.tiles.parquet"):
        coordinates = pl.read_parquet(table).filter(mpp=0.5)["x", "y"].rows()
        assert (299, 598) not in coordinates
        assert len(coordinates) == len(list(Path("tiles/a.tiles/0.5mpp").iterdir()))


def test_damaged_coarse_level_is_read_from_finer_level(reader_backend):
    box, size = Box(0, 0, 1536, 1536), (128, 128)
    intact_slide = Slide(write_wide_slide("b.tif"))
    damaged_slide = Slide(corrupt_tiles(write_wide_slide(), [9], level=1))
    for actual, expected in (
        (damaged_slide.read_region(box, 1, size), intact_slide.read_region(box, 1, size)),
        (damaged_slide.read_overview(box, size), intact_slide.read_overview(box, size)),
    ):
        assert np.abs(actual.astype(int) - expected).mean() < 2
    assert not damaged_slide.damaged_blocks


def test_damage_found_while_masking_is_recorded_in_later_artifacts(cli, reader_backend):
    corrupt_tiles(write_wide_slide(downsamples=(1,)), [5 * COLUMN_COUNT + 4])
    assert "left out: 1 stored tiles" in cli("mask", "a.tif").stderr
    assert wsitool.info(cli("tile", "masks").stdout.strip())["damage"] == {"stored_tiles": 1}


@pytest.mark.parametrize("downsamples", [(1,), (1, 4)], ids=["while masking", "while embedding"])
def test_damage_over_limit_fails_the_slide(cli, encoder, downsamples, reader_backend):
    row_tile_indices = range(5 * COLUMN_COUNT, 6 * COLUMN_COUNT)
    path = corrupt_tiles(write_wide_slide(downsamples=downsamples), row_tile_indices)
    stderr = cli("embed", path, "--encoder", encoder, status=1).stderr
    assert "over 5% of the tissue cannot be decoded" in stderr
