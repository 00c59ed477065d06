"""`qc`, `--skip-blurred` and the `doubtful-mask` flag, on synthetic slides."""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import tifffile
from PIL import Image, ImageFilter

import wsitool
from tests.slide_files import write_slide
from wsitool.synthetic.tissue import draw_biopsy

pytestmark = pytest.mark.slow

CLEAN_IDS = [f"clean{index}" for index in range(5)]


@cache
def draw_cached_biopsy(seed):
    return draw_biopsy("low", np.random.default_rng(seed))[0]


def make_biopsy(seed):
    return np.array(draw_cached_biopsy(seed))


def blur_columns(pixels, columns=slice(None)):
    pixels[:, columns] = Image.fromarray(pixels[:, columns]).filter(ImageFilter.GaussianBlur(4))
    return pixels


def write_jpeg_slide(name, pixels, **options):
    return write_slide(Path(name), pixels, downsamples=(1, 4, 16), compression="jpeg", **options)


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qc") / "slides"
    names = [*CLEAN_IDS, "blurred", "inked", "twin"]
    pixels = {name: make_biopsy(seed) for seed, name in enumerate(names)}
    pixels["blurred"] = blur_columns(pixels["blurred"], slice(1408, None))
    pixels["inked"][:, 1000:1700] = pixels["inked"][:, 1000:1700] * np.array((0.15, 0.3, 0.8))
    pixels["pale"] = (242 * (np.arange(256) / 242) ** 0.4).astype(np.uint8)[make_biopsy(9)]
    pixels["void"] = np.full((600, 600, 3), 240, np.uint8)
    for name, image in pixels.items():
        write_jpeg_slide(directory / f"{name}.tif", image)
    write_slide(directory / "twin again.tif", np.rot90(pixels["twin"]).copy(), compression=None)
    return directory


def test_simulated_defects_are_measured_and_ranked_first(cli, slides):
    result = cli("qc", slides, status=1)
    assert "6 of 11 slides need a look" in result.stderr
    table = pl.read_parquet("qc/qc.parquet")
    rows = table.rows_by_key("slide_id", named=True, unique=True)
    assert list(rows) == ["void", "twin", "twin again", "blurred", "inked", "pale", *CLEAN_IDS]
    assert "no tissue" in rows["void"]["failure"]
    # "twin again" is "twin" rotated by 90°.
    assert rows["twin"]["duplicates"] == ["twin again"]
    assert rows["blurred"]["blurred"] == pytest.approx(0.5, abs=0.12)
    assert "out of focus" in rows["blurred"]["concerns"][0]
    assert rows["inked"]["ink"] == pytest.approx(700 / 2496, abs=0.05)
    assert rows["inked"]["fragments"] == 2
    assert "a paler stain than the other slides" in rows["pale"]["concerns"]
    for name in CLEAN_IDS:
        row = rows[name]
        assert (row["concerns"], row["ink"], row["blurred"], row["mpp"]) == ([], 0, 0, 0.5)
        assert row["tissue_mm2"] == pytest.approx(2496 * 880 * 0.0005**2, rel=0.1)


def test_reruns_update_table_incrementally():
    write_jpeg_slide("a.tif", make_biopsy(0)[:, :1000])
    assert wsitool.qc("a.tif").table["duplicates"].to_list() == [[]]
    shutil.copy("a.tif", "b.tif")
    report = wsitool.qc(".")  # the overlays in qc/ must not be treated as slides
    assert (report.skipped, report.table["duplicates"].to_list()) == ({"a"}, [["b"], ["a"]])
    Path("qc/a.qc.jpg").unlink()
    assert wsitool.qc(".").skipped == {"b"}
    assert not wsitool.qc(".", force=True).skipped
    Path("b.tif").unlink()
    assert wsitool.qc(".").table["duplicates"].to_list() == [[], []]
    assert wsitool.info("qc/a.qc.safetensors")["provenance"]["quality"]["fragments"] == 1

    Path("b.tif").write_bytes(b"")
    with pytest.raises(wsitool.SlidesFailedError) as error:
        wsitool.qc(".")
    assert error.value.run.table["failure"].is_null().to_list() == [False, True]
    assert error.value.run.table["duplicates"].to_list() == [[], []]


def test_table_is_written_when_every_slide_fails(cli, slides):
    cli("qc", slides / "void.tif", "--allow-failures")
    assert pl.read_parquet("qc/qc.parquet")["slide_id"].to_list() == ["void"]


def test_damaged_tile_under_intact_overview_is_counted(slides):
    shutil.copy(slides / "clean0.tif", "damaged.tif")
    with tifffile.TiffFile("damaged.tif") as tiff:
        offset = tiff.pages[0].dataoffsets[4 * 22 + 10]
    with Path("damaged.tif").open("r+b") as file:
        file.seek(offset)
        file.write(bytes(200))
    (row,) = wsitool.qc(".").table.to_dicts()
    assert (row["damaged_tiles"], row["concerns"][0][:7]) == (1, "damaged")


def test_focus_is_not_measured_on_coarse_scan():
    write_jpeg_slide("coarse.tif", np.asarray(draw_cached_biopsy(1).reduce(8)), mpp=4)
    (row,) = wsitool.qc(".").table.to_dicts()
    assert (row["blurred"], row["concerns"]) == (None, [])


def test_skip_blurred_drops_blurred_tiles_and_childless_parents(cli, slides):
    def compute_tiles(*options):
        return pl.read_parquet(cli("tile", slides / "blurred.tif", *options).stdout.strip())

    all_tiles, sharp_tiles = (
        compute_tiles("--size", 128),
        compute_tiles("--size", 128, "--skip-blurred"),
    )
    assert sharp_tiles.equals(all_tiles.filter(pl.col("x") < 1408))
    assert sharp_tiles["mpp"].n_unique() == 2


def test_skip_blurred_fails_when_every_tile_is_blurred(cli):
    write_jpeg_slide("all.tif", blur_columns(make_biopsy(0)))
    assert "every tile is out of focus" in cli("tile", "all.tif", "--skip-blurred", status=1).stderr


def test_mask_warning_propagates_to_prediction_flags(cli, model, encoder):
    """Most of `film.tif` has no texture, but its color keeps it in the mask."""
    pixels = make_biopsy(0)
    pixels[100:900, 900:2600] = (215, 160, 205)
    write_jpeg_slide("slides/film.tif", pixels)
    write_jpeg_slide("slides/core.tif", make_biopsy(1)[:, :900])
    assert "film: the tissue mask may be wrong" in cli("mask", "slides").stderr
    cli("tile", "masks")
    cli("embed", "tiles", "--encoder", encoder)
    for source in ("slides", "features"):
        request = wsitool.Request(encoder_weights=encoder)
        table = wsitool.predict(source, f"from-{source}", model=model, request=request).table
        is_flagged = ["doubtful-mask" in flags for flags in table.sort("slide_id")["flags"]]
        assert is_flagged == [False, True]


def test_qc_and_tile_import_neither_torch_nor_matplotlib(slides):
    code = (
        "import sys, wsitool; wsitool.qc(sys.argv[1]); wsitool.mask(sys.argv[1]);"
        "wsitool.tile('masks'); print(*{'torch', 'matplotlib'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, slides / "clean0.tif"], capture_output=True
    )
    assert (process.returncode, process.stdout.strip()) == (0, b"")
