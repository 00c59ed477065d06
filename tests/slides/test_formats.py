"""Every storage format of the same tissue must give the same pixels."""

import re
from functools import cache, partial
from pathlib import Path

import numpy as np
import openslide
import polars as pl
import pytest
import safetensors.numpy
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

import wsitool
from tests.markers import mark_benchmarks
from tests.slide_files import corrupt_tiles, make_tissue_image, write_ome, write_slide
from wsitool.errors import InputError
from wsitool.slides import openslide_reader
from wsitool.slides.identity import Box
from wsitool.slides.level import Level
from wsitool.slides.slide import Slide

TISSUE_PIXELS = make_tissue_image(1200, 900, (200, 200, 800, 600))  # at 0.5 mpp
APERIO_DESCRIPTION = "Aperio Image Library v12\r\n|MPP = {}"
JPEG_OPTIONS = {"compression": "jpeg", "compressionargs": {"level": 95}}
ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()


def resample_tissue(mpp):
    size = [round(length * 0.5 / mpp) for length in (1200, 900)]
    return np.asarray(Image.fromarray(TISSUE_PIXELS).resize(size, Image.Resampling.BICUBIC))


def make_writer(mpp, **options):
    return partial(write_slide, pixels=resample_tissue(mpp), mpp=mpp, **options)


def write_plain_image(path):
    Image.fromarray(TISSUE_PIXELS).save(path, quality=95, dpi=(72, 72))
    return path


WRITERS = {
    "40x.tif": make_writer(0.25),
    "0.265.tif": make_writer(0.265, downsamples=(1, 1.87, 7.3)),
    "one level.tif": make_writer(0.25, downsamples=(1,)),
    "inches.TIFF": make_writer(0.5, resolutionunit="INCH"),
    "jpeg.tif": make_writer(0.5, **JPEG_OPTIONS),
    "rgb jpeg.svs": make_writer(0.5, compression="jpeg",
                                description=APERIO_DESCRIPTION.format(0.5026),
                                compressionargs={"level": 95, "outcolorspace": "rgb"}),
    "jpeg2000.svs": make_writer(0.25, compression=33005, compressionargs={"codecformat": "j2k"},
                                description=APERIO_DESCRIPTION.format(0.25)),
    "sparse.tif": lambda path: corrupt_tiles(make_writer(0.5)(path), [0, 1, 10], missing=True),
    "profile.tif": make_writer(0.5, iccprofile=ICC_PROFILE),
    "strips.tif": make_writer(0.5, downsamples=(1,), tile=None, rowsperstrip=7),
    "pyramid.ome.tif": partial(write_ome, pixels=resample_tissue(0.25), mpp=250, unit="nm",
                               **JPEG_OPTIONS),
    "flat.ome.tiff": partial(write_ome, pixels=TISSUE_PIXELS, downsamples=(1,), tile=None),
    "planes.ome.tif": partial(write_ome, pixels=TISSUE_PIXELS, planarconfig="separate"),
    "é [1].v2.png": write_plain_image,
    "picture.JPG": write_plain_image,
}  # fmt: skip


@pytest.fixture(scope="module")
def get_slide_path(tmp_path_factory):
    """Return a function that writes each file of WRITERS once. The files are read-only."""
    directory = tmp_path_factory.mktemp("formats")
    return cache(lambda name: WRITERS[name](directory / name))


@pytest.mark.parametrize("name", WRITERS)
def test_tiles_are_independent_of_format(cli, get_slide_path, name):
    mpp_options = ["--slide-mpp", 0.5] * (WRITERS[name] is write_plain_image)
    options = "--mpp", 0.5, "--size", 200, "--min-tissue", 0.5, "--images", *mpp_options
    table = Path(cli("tile", get_slide_path(name), *options).stdout.strip())
    tiles = pl.read_parquet(table, glob=False)
    corners = (tiles["x", "y"].to_numpy() / tiles["size"][0] * 200).round().astype(int).tolist()
    assert corners == [[x, y] for y in (200, 400, 600) for x in (200, 400, 600, 800)]
    for (x, y), row in zip(corners, tiles["x", "y"].rows(), strict=True):
        actual = np.asarray(Image.open(table.with_suffix("") / "0.5mpp/x{}_y{}.png".format(*row)))
        # A tile's level-0 size is rounded, so at 0.265 mpp the grid is offset by up to one pixel.
        assert np.abs(actual.astype(int) - TISSUE_PIXELS[y : y + 200, x : x + 200]).mean() < 3


def assert_reads_like_openslide(path):
    rng, reference = np.random.default_rng(0), openslide.OpenSlide(path)
    with Slide(path) as slide:
        assert slide.pyramid.reader == "tifffile"
        for index, level in enumerate(slide.pyramid.levels):
            downsample = reference.level_downsamples[index]
            # OpenSlide interpolates between a level's pixels, so random corners need an integer
            # downsample.
            corners = rng.integers(-50, level.size, (6, 2)) if downsample % 1 == 0 else []
            for x, y in [(0, 0), *np.array(corners).tolist()]:
                corner = round(x * downsample), round(y * downsample)
                region = reference.read_region(corner, index, (300, 300))
                expected = Image.alpha_composite(Image.new("RGBA", (300, 300), "white"), region)
                actual = level.read_region(x, y, 300, 300).astype(int)
                assert np.abs(actual - np.asarray(expected)[..., :3]).max() <= 1


@pytest.mark.parametrize("name", [name for name in WRITERS if "ome" not in name][:9])
def test_direct_reader_matches_openslide(get_slide_path, name):
    assert_reads_like_openslide(get_slide_path(name))


@pytest.mark.parametrize(
    "name",
    [
        *("CMU-1-Small-Region.svs", "faint-ihc-jpeg2000.svs", "tcga-jpeg2000-no-mpp.svs"),
        *("panda-biopsy-gleason-4+3.tiff", "bracs-placeholder-mpp.tiff"),
    ],
)
def test_direct_reader_matches_openslide_on_real_slides(real_data, name):
    assert_reads_like_openslide(real_data / "slides" / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mpp"),
    mark_benchmarks(
        [
            ("CMU-1-Small-Region.svs", 1),
            ("panda-biopsy-gleason-4+3.tiff", 2.5),
            ("faint-ihc-jpeg2000.svs", 4),
        ],
        [("panda-biopsy-gleason-4+3.tiff", 2.5)],
    ),
)
def test_features_of_resized_tiles_match_openslide(real_data, monkeypatch, name, mpp):
    def compute_unit_features(reader):
        tiling = wsitool.TilingRecipe((mpp,), 224, min_tissue=0.05)
        request = wsitool.Request(tiling=tiling, encoder="resnet18.a1_in1k")
        run = wsitool.embed(real_data / "slides" / name, reader, request=request)
        (path,) = run.artifacts.values()
        assert wsitool.info(path)["provenance"]["reader"] == reader
        features = safetensors.numpy.load_file(path)[f"features@{mpp}"]
        return features / np.linalg.norm(features, axis=1, keepdims=True)

    direct_features = compute_unit_features("tifffile")
    monkeypatch.setattr(openslide_reader, "PLAIN_TIFF_VENDORS", ())
    assert (direct_features * compute_unit_features("openslide")).sum(1).min() >= 0.99


@given(st.integers(-40, 70), st.integers(-40, 50), st.integers(1, 60), st.integers(1, 60))
def test_level_reads_region_by_decoding_each_overlapping_block_once(x, y, width, height):
    image = np.random.default_rng(0).integers(255, size=(45, 61, 3), dtype=np.uint8)
    decoded_blocks = []

    def decode_block(column, row):
        decoded_blocks.append((column, row))
        return image[row * 7 : row * 7 + 7, column * 16 : column * 16 + 16]

    level = Level((61, 45), (16, 7), decode_block)
    padded_image = np.pad(image, [(40, 99)] * 2 + [(0, 0)], constant_values=255)
    expected = padded_image[y + 40 :, x + 40 :][:height, :width]
    for _ in range(2):
        np.testing.assert_array_equal(level.read_region(x, y, width, height), expected)
    xs, ys = range(max(x, 0), min(x + width, 61)), range(max(y, 0), min(y + height, 45))
    assert sorted(decoded_blocks) == sorted({(x // 16, y // 7) for x in xs for y in ys})


def test_transparent_pixels_are_read_as_background():
    rgba = np.dstack([TISSUE_PIXELS, np.full(TISSUE_PIXELS.shape[:2], 255, np.uint8)])
    rgba[:100] = 0
    Image.fromarray(rgba).save("a.png")
    for path in (
        Path("a.png"),
        write_slide(Path("a.tif"), rgba),
        write_ome(Path("a.ome.tif"), rgba),
    ):
        actual = Slide(path).read_region(Box(0, 0, 400, 400), 0, (400, 400))
        assert (actual[:100] == 255).all()
        np.testing.assert_array_equal(actual[100:], TISSUE_PIXELS[100:400, :400])


@pytest.mark.parametrize("fraction", [0.001, 0.3, 0.7, 0.99])
@pytest.mark.parametrize("name", ["jpeg.tif", "pyramid.ome.tif", "strips.tif", "jpeg2000.svs"])
def test_truncation_is_detected_at_any_offset(get_slide_path, name, fraction):
    path, content = Path(name), get_slide_path(name).read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(InputError, match="truncated"):
        Slide(path)


def test_fluorescence_channels_and_stacks_are_rejected():
    channels = np.zeros((3, 64, 64), np.uint16)
    tifffile.imwrite("if.ome.tif", channels, metadata={"axes": "CYX"}, photometric="minisblack")
    tifffile.imwrite("stack.ome.tif", np.stack([TISSUE_PIXELS] * 2), metadata={"axes": "ZYXS"})
    for name in ("if.ome.tif", "stack.ome.tif"):
        with pytest.raises(InputError, match="not one plane of 8-bit RGB"):
            Slide(Path(name))


def test_multiple_scenes_are_rejected():
    with tifffile.TiffWriter("two.ome.tif") as tiff:
        tiff.write(TISSUE_PIXELS)
        tiff.write(TISSUE_PIXELS[:700])
    with pytest.raises(InputError, match="several scenes"):
        Slide(Path("two.ome.tif"))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("CMU-1-Small-Region.svs", [], 299),
        ("panda-biopsy-gleason-4+3.tiff", [], 307),
        ("faint-ihc-jpeg2000.svs", [], 299),
        ("he-crop.ome.tif", [], 658),
        ("tcga-jpeg2000-no-mpp.svs", [], "states no resolution; give .* --slide-mpp"),
        ("tcga-jpeg2000-no-mpp.svs", ["--slide-mpp", 0.25], 598),
        ("bracs-placeholder-mpp.tiff", [], "states 1000 mpp, .* --slide-mpp"),
        ("bracs-placeholder-mpp.tiff", ["--slide-mpp", 0.25], 598),
        ("lymph-node-overview.dcm", [], r"29 mpp, too coarse for tiles at 0\.5"),
        ("lymph-node-overview.dcm", ["--mpp", 29, "--size", 32], 32),
        ("fluorescence.ndpi", [], "fluorescence"),
    ],
)
def test_real_slide_gives_expected_footprint_or_error(cli, real_data, name, options, expected):
    should_fail = isinstance(expected, str)
    result = cli("tile", real_data / "slides" / name, *options, status=int(should_fail))
    if should_fail:
        assert re.search(expected, result.stderr)
    else:
        assert pl.read_parquet(result.stdout.strip())["size"].min() == expected
