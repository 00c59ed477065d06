"""TIFFs that OpenSlide rejects or misreads: other codecs, bit depths and page layouts."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import tifffile
from PIL import Image

from tests.slide_files import corrupt_tiles, make_tissue_image, write_slide
from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide

TISSUE = make_tissue_image(803, 601, (200, 200, 400, 200))  # at 0.5 mpp
TILING_OPTIONS = "--mpp", 0.5, "--size", 200, "--min-tissue", 0.5
OME_MPP = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
MPP_TAGS = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
GRAY_OPTIONS = {"photometric": "minisblack"}
MOTIC_DESCRIPTION = "Motic V1.0.0 803x601 [128x128]|AppMag = 20|MPP = {}"


def to_channels_first(pixels):
    return np.moveaxis(pixels, 2, 0)


def make_depth_converter(bits):
    return lambda pixels: np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


def add_hot_pixel(pixels):
    (pixels_12_bit := make_depth_converter(12)(pixels))[0, 0] = 65535
    return pixels_12_bit


def write_pages(
    path, factors=(1, 4), convert=np.asarray, base_options=None, reduced_options=None, **options
):
    """Write one level per factor. `base_options` apply to level 0, `reduced_options` to others."""
    options = {"tile": (128, 128), "photometric": "rgb", "metadata": None} | options
    with tifffile.TiffWriter(path, ome=".ome." in path.name) as tiff:
        for factor in factors:
            page_options = (
                (MPP_TAGS if base_options is None else base_options)
                if factor == 1
                else reduced_options or {}
            )
            tiff.write(
                convert(np.asarray(Image.fromarray(TISSUE).reduce(factor))),
                **options | page_options,
            )
    return path


def make_ome_channel_writer(order=(0, 1, 2), bits=None, **metadata):
    def convert(pixels):
        planes = to_channels_first(pixels)[list(order)]
        return make_depth_converter(bits)(planes) if bits else planes

    base_options = {"subifds": 1, "metadata": OME_MPP | {"axes": "CYX"} | metadata}
    return partial(
        write_pages,
        convert=convert,
        base_options=base_options,
        reduced_options={"subfiletype": 1},
        **GRAY_OPTIONS,
    )


def write_motic(path, mpp="0.500000", **options):
    write_pages(
        path, (1, 4), description=MOTIC_DESCRIPTION.format(mpp), **{"base_options": {}} | options
    )
    thumbnail = np.asarray(Image.fromarray(TISSUE).reduce(8))
    tifffile.imwrite(path, thumbnail, append="force", metadata=None)
    return path


def write_imagej(path, pixels=TISSUE, unit="micron", per_unit=2, **metadata):
    metadata |= {"unit": unit}
    tifffile.imwrite(path, pixels, imagej=True, resolution=(per_unit, per_unit), metadata=metadata)
    return path


REDUCED_OPTIONS = {"reduced_options": {"subfiletype": 1}}
OME_BASE_OPTIONS = {"base_options": {"metadata": OME_MPP}}


def make_writer(**options):
    return partial(write_pages, **options)


# File name → (writer, expected level count)
LAYOUTS = {
    **{
        f"{codec}.tif": (make_writer(compression=codec, **REDUCED_OPTIONS), 2)
        for codec in ("jpeg2000", "webp", "jpegxl", "lzma", "png")
    },
    "webp.svs": (
        make_writer(compression="webp", base_options={}, description="Aperio x|MPP = 0.5"), 2
    ),
    "subifds.tif": (
        make_writer(factors=(1, 2, 9), base_options=MPP_TAGS | {"subifds": 2}, **REDUCED_OPTIONS), 3
    ),
    "untagged subifds.tif": (make_writer(base_options=MPP_TAGS | {"subifds": 1}, metadata={}), 2),
    "untagged levels.tif": (make_writer(factors=(1, 2, 8), metadata={}), 3),
    "motic.svs": (write_motic, 2),
    "motic at 72 dpi.svs": (
        partial(write_motic, mpp="0,5", base_options={"resolution": (72, 72)}), 2
    ),
    "flat.ome.tif": (make_writer(factors=(1, 2, 4), **OME_BASE_OPTIONS, metadata={}), 3),
    "flat with scales.ome.tif": (
        make_writer(factors=(1, 2), **OME_BASE_OPTIONS, metadata=dict.fromkeys(OME_MPP, 1)), 2
    ),
    "flat channels.ome.tif": (
        make_writer(factors=(1, 2), convert=to_channels_first, metadata={"axes": "CYX"},
                    base_options={"metadata": OME_MPP | {"axes": "CYX"}}, **GRAY_OPTIONS), 2
    ),
    "channels.ome.tif": (make_ome_channel_writer(), 2),
    "16-bit channels.ome.tif": (make_ome_channel_writer(bits=16), 2),
    "named.ome.tif": (
        make_ome_channel_writer((2, 1, 0), Channel={"Name": ["Blue", "Green", "Red"]}), 2
    ),
    "colored.ome.tif": (
        make_ome_channel_writer((1, 2, 0), Channel={"Color": [16711935, 65535, -16776961]}), 2
    ),
    "16-bit.ome.tif": (
        make_writer(factors=(1,), convert=make_depth_converter(16), **OME_BASE_OPTIONS), 1
    ),
    "16-bit strips.tif": (make_writer(convert=make_depth_converter(16), tile=None), 2),
    "12 bits in 16.tif": (make_writer(convert=make_depth_converter(12), **REDUCED_OPTIONS), 2),
    "15 bits in 16.tif": (make_writer(convert=make_depth_converter(15), **REDUCED_OPTIONS), 2),
    "hot pixel.tif": (make_writer(convert=add_hot_pixel, **REDUCED_OPTIONS), 2),
    "imagej.tif": (write_imagej, 1),
    "imagej µm.tif": (partial(write_imagej, unit=r"\u00B5m"), 1),
    "imagej composite.tif": (
        partial(write_imagej, pixels=make_depth_converter(16)(to_channels_first(TISSUE)),
                unit="mm", per_unit=2000, axes="CYX"), 1
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_read_with_all_levels(cli, name):
    writer, level_count = LAYOUTS[name]
    path = writer(Path(name))
    table = Path(cli("tile", path, *TILING_OPTIONS, "--images").stdout.strip())
    assert pl.read_parquet(table)["x", "y"].rows() == [(200, 200), (400, 200)]
    tile = np.asarray(Image.open(table.with_suffix("") / "0.5mpp/x400_y200.png"), int)
    assert np.abs(tile - TISSUE[200:400, 400:600]).mean() < 2
    (metadata,) = json.loads(cli("info", path, "--format", "json").stdout)
    assert (metadata["mpp"], len(metadata["downsamples"])) == (pytest.approx(0.5), level_count)
    with Slide(path) as slide:
        finest, coarsest = (
            slide.read_region(Box(0, 0, 800, 600), level, (20, 15))
            for level in (0, level_count - 1)
        )
    assert np.abs(finest.astype(int) - coarsest).mean() < 2


def test_half_size_scene_is_not_treated_as_level(cli):
    path = write_pages(
        Path("a.ome.tif"), (1, 2), base_options={"metadata": OME_MPP}, metadata=OME_MPP
    )
    assert "several scenes" in cli("tile", path, status=1).stderr


def test_page_with_different_content_is_not_treated_as_level(cli):
    other_pixels = make_tissue_image(402, 301, (0, 0, 402, 96))
    for name in ("a.tif", "b.ome.tif"):
        with tifffile.TiffWriter(name) as tiff:
            for pixels in (TISSUE, other_pixels):
                tiff.write(pixels, tile=(128, 128), **MPP_TAGS)
    assert Slide(Path("a.tif")).pyramid.downsamples == [1]
    assert "several scenes" in cli("tile", "b.ome.tif", status=1).stderr


def test_truncation_within_subifds_is_detected(cli):
    path = LAYOUTS["subifds.tif"][0](Path("a.tif"))
    path.write_bytes(path.read_bytes()[:-2000])
    assert "truncated" in cli("tile", path, status=1).stderr


def test_sparse_tiff_with_untagged_levels_keeps_its_bounds(cli):
    path = corrupt_tiles(write_pages(Path("a.tif"), metadata={}), range(7), missing=True)
    (metadata,) = json.loads(cli("info", path, "--format", "json").stdout)
    assert (metadata["bounds"], len(metadata["downsamples"])) == ([0, 128, 803, 473], 2)


@pytest.mark.parametrize(
    ("name", "count", "dtype", "options"),
    [
        ("a.qptiff", 4, np.uint16, {"software": "PerkinElmer-QPI"}),
        ("a.qptiff", 3, np.uint8, {"software": "PerkinElmer-QPI"}),
        ("a.qptiff", 4, np.uint16, {"metadata": {}}),
        ("a.tif", 5, np.uint8, {}),
        ("a.tif", 1, np.uint16, {}),
    ],
)
def test_error_identifies_fluorescence(cli, name, count, dtype, options):
    intensity = (243 - TISSUE[..., 1]).astype(dtype) * (np.iinfo(dtype).max // 255)
    options = {"tile": (128, 128), "metadata": None} | MPP_TAGS | options
    with tifffile.TiffWriter(name) as tiff:
        for _ in range(count):
            tiff.write(intensity, **options)
    assert "fluorescence" in cli("tile", name, status=1).stderr


def write_ventana(path):
    """Write a Ventana BIF whose tile joints have a direction that OpenSlide does not support."""
    xml = (
        '<EncodeInfo><SlideStitchInfo><ImageInfo AOIScanned="1" NumRows="5" NumCols="7" '
        'Width="128" Height="128" Pos-X="0" Pos-Y="0"><TileJointInfo Direction="LEFT" Tile1="1" '
        'Tile2="2" OverlapX="0" OverlapY="0" Confidence="99"/></ImageInfo></SlideStitchInfo>'
        '<AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>'
    )
    pages = {"Label_Image": '<iScan Magnification="20" ScanRes="0.5"/>', "level=0 mag=20": xml}
    with tifffile.TiffWriter(path) as tiff:
        for text, xmp in pages.items():
            tags = [(700, "B", len(xmp), xmp.encode(), False)]
            tiff.write(TISSUE, tile=(128, 128), description=text, metadata=None, extratags=tags)


def write_unknown_codec(path):
    with tifffile.TiffFile(write_slide(path, TISSUE), mode="r+b") as tiff:
        for page in tiff.pages:
            page.tags["Compression"].overwrite(60123)


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("a.bif", write_ventana),
        ("a.tif", write_unknown_codec),
        ("a.tif", make_writer(convert=np.float32)),
        (
            "a.tif",
            partial(tifffile.imwrite, data=to_channels_first(TISSUE), imagej=True, truncate=True),
        ),
        ("a.svs", lambda path: Image.fromarray(TISSUE).save(path, "BMP")),
        ("a.kfb", lambda path: path.write_bytes(b"KFB and its pixels")),
    ],
)
def test_intact_unreadable_file_is_reported_as_unsupported(cli, name, writer):
    writer(Path(name))
    message = cli("tile", name, status=1).stderr
    assert "convert this unsupported file to OME-TIFF" in message
    assert not any(phrase in message for phrase in ("damaged", "truncated", "copy it again"))


def test_error_names_missing_mirax_data_directory(cli):
    Path("scans").mkdir()
    Image.fromarray(TISSUE).save("scans/case 1.mrxs", "JPEG")
    assert "directory scans/case 1 is missing" in cli("tile", "scans", status=1).stderr


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_image_may_exceed_pillow_pixel_limit(cli, monkeypatch, name):
    Image.fromarray(TISSUE).save(name)
    expected = np.asarray(Image.open(name))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)
    table = cli("tile", name, "--slide-mpp", 0.5, *TILING_OPTIONS).stdout.strip()
    assert len(pl.read_parquet(table)) == 2
    actual = Slide(Path(name)).read_region(Box(0, 0, 803, 601), 0, (803, 601))
    np.testing.assert_array_equal(actual, expected)
    monkeypatch.setattr("wsitool.slides.image.MAX_DECODED_PIXELS", 400_000)
    assert "limit of 400,000 pixels" in cli("info", name, status=1).stderr


GLOBAL_SETTINGS_SCRIPT = """
import warnings, tifffile
from PIL import Image

def get_settings():
    log = tifffile.logger()
    pillow_filters = [entry for entry in warnings.filters if entry[2].__module__.startswith("PIL")]
    return Image.MAX_IMAGE_PIXELS, pillow_filters, log.disabled, log.level, list(log.filters)

expected = get_settings()
from wsitool.cli.app import app
app(["info", "."], standalone_mode=False)
assert get_settings() == expected, get_settings()
print("unchanged")
"""


@pytest.mark.slow
def test_tifffile_is_silenced_without_changing_global_settings():
    content = write_pages(Path("a.tif")).read_bytes()
    Path("b.tif").write_bytes(content[: len(content) // 2])
    process = subprocess.run(
        [sys.executable, "-c", GLOBAL_SETTINGS_SCRIPT], capture_output=True, text=True
    )
    assert process.stdout.endswith("unchanged\n"), process.stderr
    assert "truncated" in process.stderr
    assert "tifffile" not in process.stderr


def write_tagged_pages(path, *pages):
    """Write `pages`, each a pair of its pixels and whether it is tagged as reduced."""
    with tifffile.TiffWriter(path) as tiff:
        for pixels, is_reduced in pages:
            options = {"tile": (128, 128), "metadata": None, "subfiletype": int(is_reduced)}
            tiff.write(pixels, photometric="rgb", **options, **MPP_TAGS)
    return Path(path)


@pytest.mark.parametrize("layout", ["photograph", "padded", "thumbnail first"])
def test_tagged_page_that_is_not_a_reduced_copy_is_ignored(layout):
    reduced_pixels = np.asarray(Image.fromarray(TISSUE).reduce(4))
    padded = np.pad(
        reduced_pixels,
        [(0, -length % 128) for length in reduced_pixels.shape[:2]] + [(0, 0)],
        "edge",
    )
    pages = {
        "photograph": [(TISSUE, False), (reduced_pixels, True), (TISSUE[:40, :100], True)],
        "padded": [(TISSUE, False), (padded, True)],
        "thumbnail first": [(reduced_pixels, True), (TISSUE, False)],
    }
    bounds = Box(0, 0, *TISSUE.shape[1::-1])
    with Slide(write_tagged_pages("a.tif", *pages[layout])) as slide:
        assert slide.info.bounds == bounds
        expected = np.asarray(Image.fromarray(TISSUE).resize((40, 30), Image.Resampling.BOX))
        assert np.abs(slide.read_overview(bounds, (40, 30)).astype(int) - expected).mean() < 4


def test_tiled_stack_is_rejected(cli):
    path = write_tagged_pages("a.tif", *[(TISSUE, False)] * 3)
    assert "stacks" in cli("tile", path, status=1).stderr


def test_tissue_missing_only_from_level_0_counts_as_damage(cli):
    path = write_tagged_pages(
        "a.tif", (TISSUE, False), (np.asarray(Image.fromarray(TISSUE).reduce(2)), True)
    )
    corrupt_tiles(path, range(14, 21), missing=True)
    assert "over 5%" in cli("tile", path, *TILING_OPTIONS, "--images", status=1).stderr
