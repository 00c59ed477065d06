"""Stored tiles that are missing or truncated, which the decoders do not report."""

from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import polars as pl
import pytest
import tifffile
from PIL import Image

from tests.slide_files import corrupt_tiles, make_tissue_image, write_slide
from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide

TISSUE = make_tissue_image(1280, 1024, (0, 128, 1280, 768))  # ten stored tiles per row
APERIO_OPTIONS = {"description": "Aperio Image Library v12\r\n|MPP = 0.5"}
RAW_CODESTREAM_OPTIONS = {"compressionargs": {"codecformat": "j2k"}}


def zero_tile_end(path, index, level=0):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        page = tiff.pages[level]
        length = page.databytecounts[index]
        tiff.filehandle.seek(page.dataoffsets[index] + length // 3)
        tiff.filehandle.write(bytes(length - length // 3))
    return path


def read_tiles_at_2_mpp(cli, path):
    cli("tile", path, "--mpp", 2, "--size", 64, "--images")
    files = sorted(Path(f"tiles/{path.stem}.tiles/2mpp").iterdir())
    return np.array([np.asarray(Image.open(file), int) for file in files])


@pytest.mark.parametrize("options", [APERIO_OPTIONS, {}], ids=["aperio", "generic"])
def test_tile_missing_from_reduced_level_is_read_from_finer_level(cli, options):
    intact_path, damaged_path = (
        write_slide(Path(name), TISSUE, **options) for name in ("a.svs", "b.svs")
    )
    corrupt_tiles(damaged_path, [1], level=1, missing=True)
    assert (
        np.abs(
            read_tiles_at_2_mpp(cli, damaged_path) - read_tiles_at_2_mpp(cli, intact_path)
        ).mean()
        < 1
    )


def test_aperio_tile_covering_missing_tile_matches_openslide():
    with tifffile.TiffWriter("a.svs") as tiff:
        for factor in (1, 2, 4):
            level = np.array(Image.fromarray(TISSUE).reduce(factor))
            if factor == 4:
                level[64:128, 64:128] = 0
            tiff.write(level, tile=(128, 128), metadata=None, **APERIO_OPTIONS)
    path = corrupt_tiles(Path("a.svs"), [6], level=1, missing=True)
    expected = openslide.OpenSlide(path).read_region((256, 256), 2, (64, 64)).convert("RGB")
    actual = Slide(path).read_region(Box(256, 256, 256, 256), 2, (64, 64))
    assert np.abs(actual.astype(int) - expected).mean() < 4


def test_unscanned_area_is_background_in_reduced_level():
    path = write_slide(Path("a.tif"), TISSUE, downsamples=(1, 2))
    corrupt_tiles(corrupt_tiles(path, [0, 1, 10, 11], missing=True), [0], level=1, missing=True)
    assert (Slide(path).pyramid.levels[1].read_region(0, 0, 128, 128) == 255).all()


@pytest.mark.parametrize(
    "options",
    [
        {"compression": 33005, **RAW_CODESTREAM_OPTIONS, **APERIO_OPTIONS},
        {"compression": 33003, **RAW_CODESTREAM_OPTIONS, **APERIO_OPTIONS},
        {"compression": "jpeg2000", "compressionargs": {"level": 45}},
        {"compression": "jpeg"},
    ],
    ids=["aperio rgb", "aperio ycbcr", "boxed", "jpeg"],
)
def test_tile_with_zeroed_end_is_dropped(cli, options):
    image = Image.fromarray(TISSUE[256:768, :768])  # 24 tiles, so one damaged tile is under 5%
    pixels = np.asarray(image.convert("YCbCr") if options["compression"] == 33003 else image)
    path = zero_tile_end(write_slide(Path("a.svs"), pixels, **options), 9)
    result = cli("tile", path, "--mpp", 0.5, "--size", 128, "--images")
    assert "left out: 1 tiles" in result.stderr
    assert (384, 128) not in pl.read_parquet(result.stdout.strip())["x", "y"].rows()


def test_padded_ycbcr_codestream_matches_openslide():
    ycbcr = np.asarray(Image.fromarray(TISSUE[:256, :256]).convert("YCbCr"))
    stream = imagecodecs.jpeg2k_encode(ycbcr, codecformat="j2k") + bytes(7)
    tifffile.imwrite(
        "a.svs", iter([stream]), shape=ycbcr.shape, dtype=np.uint8, tile=(256, 256),
        compression=33003, photometric="rgb", metadata=None, **APERIO_OPTIONS,
    )  # fmt: skip
    expected = openslide.OpenSlide("a.svs").read_region((0, 0), 0, (256, 256)).convert("RGB")
    actual = Slide(Path("a.svs")).read_region(Box(0, 0, 256, 256), 0, (256, 256))
    assert np.abs(actual.astype(int) - expected).max() <= 1
