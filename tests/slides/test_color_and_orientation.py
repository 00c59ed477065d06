"""Color spaces, orientation tags, and intact but nonstandard files."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import openslide
import polars as pl
import pytest
import tifffile
from PIL import Image, ImageOps

from tests import dicom_files
from tests.dicom_files import encode_jpeg, encode_jpeg2000, split_frames, write_dicom_level
from tests.slide_files import make_tissue_image, write_ome, write_slide
from wsitool.errors import InputError
from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide

PIXELS = make_tissue_image(700, 500, (200, 200, 400, 200))  # at 0.5 mpp
IMAGE_SIZE = PIXELS.shape[1::-1]
TILING_OPTIONS = "--mpp", 0.5, "--size", 200, "--min-tissue", 0.5, "--images"
RESOLUTION_TAGS = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "metadata": None}
encode_ycbcr_jpeg2000 = partial(encode_jpeg2000, is_ycbcr=True)


def assert_tiles_match(cli, path, *options):
    table = Path(cli("tile", path, *TILING_OPTIONS, *options).stdout.strip())
    assert pl.read_parquet(table)["x", "y"].rows() == [(200, 200), (400, 200)]
    tile = np.asarray(Image.open(table.with_suffix("") / "0.5mpp/x400_y200.png"), int)
    assert np.abs(tile - PIXELS[200:400, 400:600]).mean() < 3


def write_dicom(encode, photometric, **attributes):
    frames = list(map(encode, split_frames(PIXELS)))
    return write_dicom_level(Path("slide/a.dcm"), frames, IMAGE_SIZE, photometric, **attributes)


def write_encoded_tiff(name, encode, **tags):
    """Write tiles that `encode` compresses, and then overwrite `tags`."""
    tiles = map(encode, split_frames(PIXELS))
    layout = {"shape": PIXELS.shape, "dtype": np.uint8, "tile": (dicom_files.FRAME_SIZE,) * 2}
    description = "Aperio Image Library\r\n|MPP = 0.5" if name.endswith(".svs") else None
    tifffile.imwrite(
        name, tiles, compression="zlib", description=description, **layout, **RESOLUTION_TAGS
    )
    with tifffile.TiffFile(name, mode="r+b") as tiff:
        for tag, value in tags.items():
            tiff.pages.first.tags[tag].overwrite(value)
    return Path(name)


@pytest.mark.parametrize(
    ("encode", "photometric"),
    [
        (encode_ycbcr_jpeg2000, "YBR_ICT"),
        (encode_ycbcr_jpeg2000, "YBR_RCT"),
        (partial(encode_jpeg2000, mct=1, irreversible=True), "YBR_ICT"),
        (partial(encode_jpeg2000, mct=1), "RGB"),
        (encode_jpeg2000, "RGB"),
        (encode_jpeg, "RGB"),
        (encode_jpeg, "YBR_FULL_422"),
        (partial(encode_jpeg, keep_rgb=True, subsampling=0), "RGB"),
    ],
)
def test_dicom_is_decoded_to_rgb(cli, encode, photometric):
    assert_tiles_match(cli, write_dicom(encode, photometric))


def test_color_space_is_detected_per_dicom_level():
    path = write_dicom(encode_ycbcr_jpeg2000, "YBR_ICT")
    reduced_pixels = np.asarray(Image.fromarray(PIXELS).reduce(4))
    frames = list(map(encode_jpeg, split_frames(reduced_pixels)))
    write_dicom_level(
        Path("slide/b.dcm"), frames, reduced_pixels.shape[1::-1], "YBR_FULL_422", mpp=2
    )
    with Slide(path) as slide:
        for level in (0, 1):
            actual = slide.read_region(Box(0, 0, *IMAGE_SIZE), level, reduced_pixels.shape[1::-1])
            assert np.abs(actual.astype(int) - reduced_pixels).mean() < 3


def test_real_aperio_tiles_in_dicom_match_the_svs(real_data):
    source = real_data / "slides/faint-ihc-jpeg2000.svs"
    with tifffile.TiffFile(source) as tiff:
        page = tiff.pages.first
        tiff.filehandle.seek(page.dataoffsets[0])
        frame, size = tiff.filehandle.read(page.databytecounts[0]), page.tilewidth
    path = write_dicom_level(
        Path("a/a.dcm"), [frame], (size, size), "YBR_ICT", Rows=size, Columns=size
    )
    expected = openslide.OpenSlide(source).read_region((0, 0), 0, (size, size)).convert("RGB")
    actual = Slide(path).read_region(Box(0, 0, size, size), 0, (size, size))
    assert np.abs(actual.astype(int) - expected).max() <= 2


def encode_jpeg_without_jfif(pixels):
    stream = encode_jpeg(pixels)
    return stream[:2] + stream[20:]


@pytest.mark.parametrize(
    ("name", "encode", "compression", "photometric"),
    [
        ("a.tif", encode_ycbcr_jpeg2000, 33003, 2),
        ("a.tif", encode_ycbcr_jpeg2000, 34712, 6),
        ("a.svs", encode_ycbcr_jpeg2000, 33003, 6),
        ("a.tif", partial(encode_jpeg2000, mct=1), 33003, 2),
        ("a.svs", encode_jpeg_without_jfif, 7, 2),
        ("a.tif", partial(encode_jpeg, keep_rgb=True, subsampling=0), 7, 6),
    ],
)
def test_tiff_is_decoded_to_rgb(cli, name, encode, compression, photometric):
    tags = {"Compression": compression, "PhotometricInterpretation": photometric}
    assert_tiles_match(cli, write_encoded_tiff(name, encode, **tags))


def test_unspecified_extra_sample_is_not_alpha(cli):
    pixels = np.dstack([PIXELS, np.zeros_like(PIXELS[..., 0])])
    tifffile.imwrite("a.tif", pixels, photometric="rgb", extrasamples=[0], **RESOLUTION_TAGS)
    assert_tiles_match(cli, "a.tif")


@pytest.mark.parametrize(
    ("encode", "photometric"),
    [(encode_ycbcr_jpeg2000, "RGB"), (encode_jpeg2000, "YBR_ICT")],
)
def test_undetectable_wrong_color_space_is_rejected(cli, encode, photometric):
    assert "wrong color space" in cli("mask", write_dicom(encode, photometric), status=1).stderr


def get_stored_pixels(orientation):
    """Return the pixels that Pillow displays as PIXELS under the tag value `orientation`."""
    image = Image.fromarray(PIXELS)
    image.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse transform
    return np.asarray(ImageOps.exif_transpose(image))


def write_oriented_slide(name, orientation):
    path, pixels = Path(name), get_stored_pixels(orientation)
    tags = {"extratags": [(274, "H", 1, orientation, False)]}
    if path.suffix in (".png", ".jpg"):
        (exif := Image.Exif())[274] = orientation
        Image.fromarray(pixels).save(path, exif=exif, quality=95)
    elif name == "a.ome.tif":
        write_ome(path, pixels, **tags)
    elif name == "a.svs":
        write_slide(path, pixels, description="Aperio Image Library\r\n|MPP = 0.5", **tags)
    else:
        write_slide(path, pixels, tile=None if name == "strips.tif" else (128, 128), **tags)
    return path


@pytest.mark.parametrize("name", ["a.tif", "strips.tif", "a.svs", "a.ome.tif", "a.png", "a.jpg"])
def test_tiles_follow_the_orientation_tag(cli, name):
    assert_tiles_match(cli, write_oriented_slide(name, 6), "--slide-mpp", 0.5)


def test_large_jpeg_follows_the_orientation_tag(cli, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)
    assert_tiles_match(cli, write_oriented_slide("a.jpg", 8), "--slide-mpp", 0.5)


def test_tiles_in_stored_orientation_are_not_read_from_the_rotated_slide(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("wsitool.slides.image.orient_pyramid", lambda pyramid, _: pyramid)
        cli("mask", write_oriented_slide("a.png", 3), "--slide-mpp", 0.5)
    assert "Orientation tag (3)" in cli("tile", "masks", *TILING_OPTIONS, status=1).stderr


@pytest.mark.parametrize("name", ["m.geojson", "m.png"])
def test_annotation_of_a_slide_with_orientation_tag_is_rejected(cli, name):
    ring = [[0, 0], [400, 0], [400, 500], [0, 500], [0, 0]]
    Path("m.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    Image.new("L", IMAGE_SIZE, 1).save("m.png")
    path = write_oriented_slide("a.tif", 3)
    assert "are ambiguous" in cli("mask", path, "--regions", name, status=1).stderr


def test_mask_image_with_the_slides_orientation_tag_is_applied(cli):
    stored_mask = np.zeros(IMAGE_SIZE[::-1], np.uint8)
    stored_mask[:, :300] = 1  # displayed right of x = 400
    tifffile.imwrite("m.tif", stored_mask, extratags=[(274, "H", 1, 3, False)])
    cli("tile", write_oriented_slide("a.tif", 3), *TILING_OPTIONS, "--regions", "m.tif")
    assert pl.read_parquet("tiles/a.tiles.parquet")["x", "y"].rows() == [(400, 200)]


@pytest.mark.slow
def test_slide_with_orientation_tag_gets_no_geojson_heatmap(cli):
    cli("select", write_oriented_slide("a.tif", 3), "--method", "blue-ratio", "--size", 200)
    assert "no GeoJSON" in cli("heatmap", "selected", "--as", "png,geojson").stderr
    assert [path.name for path in Path("heatmaps").glob("a.*")] == ["a.heatmap.png"]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_matches_pillow(orientation):
    expected = np.pad(PIXELS, ((9, 0), (0, 40), (0, 0)), constant_values=255)[:300, 333:]
    with Slide(write_oriented_slide("a.tif", orientation)) as slide:
        np.testing.assert_array_equal(
            slide.read_region(Box(333, -9, 407, 300), 0, (407, 300)), expected
        )
        reduced_pixels = slide.read_region(Box(0, 0, *IMAGE_SIZE), 1, (175, 125))
    assert np.abs(reduced_pixels.astype(int) - Image.fromarray(PIXELS).reduce(4)).max() <= 2


@pytest.mark.parametrize(
    "attributes",
    [
        {"BitsAllocated": 16},
        {"SamplesPerPixel": 1},
        {"TotalPixelMatrixFocalPlanes": 3},
        {"ImageType": ["ORIGINAL", "PRIMARY", "LABEL", "NONE"]},
        {"ImageType": ["DERIVED", "SECONDARY"]},
    ],
)
def test_intact_dicom_variant_is_unsupported(cli, attributes):
    message = cli("mask", write_dicom(encode_jpeg, "YBR_FULL_422", **attributes), status=1).stderr
    assert "unsupported" in message
    assert "damaged" not in message


def test_dicom_with_jp2_frames_is_unsupported(cli):
    path = write_dicom(partial(encode_jpeg2000, no_jp2=False), "RGB")
    assert "unsupported" in cli("mask", path, status=1).stderr


@pytest.mark.parametrize("fraction", [0.005, 0.02, 0.5])
def test_truncated_dicom_is_reported_as_damaged(fraction):
    path = write_dicom(encode_jpeg, "YBR_FULL_422")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size) + 300])
    with pytest.raises(InputError, match=r"damaged|truncated"):
        Slide(path).read_region(Box(0, 0, *IMAGE_SIZE), 0, IMAGE_SIZE)


def encode_jpeg_with_header_padding(pixels):
    return encode_jpeg(pixels).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)


def encode_jpeg_with_unknown_revision(pixels):
    return encode_jpeg(pixels).replace(b"JFIF\0\1", b"JFIF\0\3", 1)


@pytest.mark.parametrize(
    "encode", [encode_jpeg_with_header_padding, encode_jpeg_with_unknown_revision]
)
def test_jpeg_tiles_with_an_unusual_header_are_read(cli, encode):
    path = write_encoded_tiff("a.tif", encode, Compression=7, PhotometricInterpretation=6)
    assert_tiles_match(cli, path)


def test_tag_of_unknown_type_is_not_truncation(cli):
    tifffile.imwrite("a.tif", PIXELS, extratags=[(65000, "H", 1, 1, False)], **RESOLUTION_TAGS)
    with tifffile.TiffFile("a.tif", mode="r+b") as tiff:
        tiff.filehandle.seek(tiff.pages.first.tags[65000].offset + 2)
        tiff.filehandle.write(b"\x63\0")
    assert_tiles_match(cli, "a.tif")
