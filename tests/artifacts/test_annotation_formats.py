"""Each program's annotation format, and the origin of QuPath's coordinates."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import shapely
import tifffile
from PIL import Image

import wsitool
from tests.artifacts.annotation_files import (
    HOLE,
    LEFT,
    NDPI_TAGS,
    RIGHT,
    TISSUE,
    format_asap,
    format_geojson,
    format_imagescope,
    format_nanometers,
    format_ndpa,
    format_region,
    list_corners,
    make_freehand,
)
from tests.planted import write_lesion_prediction
from tests.slide_files import corrupt_tiles, write_bounded_slide, write_slide
from wsitool.artifacts.header import read_header
from wsitool.artifacts.lesions import LesionReader
from wsitool.slides.slide import Slide

POLYGON_INSIDE_HOLE = LEFT.buffer(-112)
CIRCLE = RIGHT.centroid.buffer(160, quad_segs=64)
ANNOTATION_CASES = {  # (file name, content, expected region)
    "class 0": (
        "a.geojson",
        format_geojson(({"name": "0"}, LEFT), ({"name": 1}, RIGHT)),
        LEFT | RIGHT,
    ),
    "group 0": ("a.xml", format_asap(("0", LEFT), ("1", RIGHT)), LEFT | RIGHT),
    "points out of order": ("a.xml", format_asap(("x", LEFT), order=(0, 2, 1, 3)), LEFT),
    "imagescope": (
        "a.xml",
        format_imagescope(
            (
                "0",
                [
                    format_region(list_corners(LEFT)),
                    format_region(list_corners(HOLE), negative=1),
                    format_region(list_corners(POLYGON_INSIDE_HOLE), kind=1),
                ],
            ),
            (
                "b",
                [
                    format_region([(1120, 320), (800, 640)], kind=2),
                    format_region([(0, 0), (99, 99)], kind=4),
                ],
            ),
        ),
        (LEFT - HOLE) | POLYGON_INSIDE_HOLE | CIRCLE,
    ),
    "ndp.view": (
        "a.ndpi.ndpa",
        format_ndpa(
            ("0", make_freehand(LEFT)),
            ("", ("circle", format_nanometers(960, 480) + "<radius>80000</radius>")),
            ("a line", make_freehand(RIGHT, closed=0)),
            ("a pin", ("pin", format_nanometers(200, 200))),
        ),
        LEFT | CIRCLE,
    ),
}


def assert_mask_covers(cli, slide, annotations, expected_region):
    path = cli("mask", slide, "--regions", annotations).stdout.strip()
    mask = safetensors.numpy.load_file(path)["mask"]
    y, x = np.mgrid[8:960:16, 8:1280:16]
    np.testing.assert_array_equal(mask, shapely.contains_xy(expected_region, x, y))


@pytest.mark.parametrize("case", ANNOTATION_CASES)
def test_mask_matches_annotated_area(cli, case):
    name, content, expected_region = ANNOTATION_CASES[case]
    Path("annotations").mkdir()
    Path("annotations", name).write_text(content)
    assert_mask_covers(
        cli, write_slide(Path("a.tif"), TISSUE, extratags=NDPI_TAGS), "annotations", expected_region
    )


def test_ndpa_requires_slide_with_ndpi_offsets(cli):
    Path("a.ndpa").write_text(format_ndpa(("x", make_freehand(LEFT))))
    stderr = cli("mask", write_slide(Path("a.tif")), "--regions", "a.ndpa", status=1).stderr
    assert "only the .ndpi file" in stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", format_geojson(({"name": 0}, LEFT), ("1", RIGHT))),
        ("a.xml", format_asap(("0", LEFT), ("1", RIGHT))),
        (
            "a.xml",
            format_imagescope(
                (
                    "",
                    [
                        format_region(list_corners(LEFT), text="0"),
                        format_region(list_corners(RIGHT)),
                    ],
                )
            ),
        ),
    ],
    ids=["geojson", "asap", "imagescope"],
)
def test_shape_class_0_is_not_background(cli, name, content):
    slide = read_header(write_lesion_prediction()).slide
    Path(name).write_text(content)
    stderr = cli("heatmap", "predictions", "--annotations", name, status=1).stderr
    assert "several classes ('0', '1')" in stderr
    mask, _ = LesionReader(wsitool.Annotations(name, ("0",))).read_mask(Path(name), slide)
    assert mask.mean() * slide.width * slide.height == pytest.approx(LEFT.area, rel=0.02)


def test_value_0_is_background_only_in_mask_images():
    slide = Slide(write_slide(Path("slide.tif"), TISSUE)).info
    Path("a.xml").write_text(format_asap(("0", LEFT)))
    values = np.zeros((960, 1280), np.uint8)
    values[320:640, 320:640] = 3
    Image.fromarray(values).save("a.png")
    reader = LesionReader(wsitool.Annotations("."))
    shape_mask, shape_classes = reader.read_mask(Path("a.xml"), slide)
    image_mask, image_classes = reader.read_mask(Path("a.png"), slide)
    np.testing.assert_array_equal(shape_mask, image_mask)
    assert (shape_classes, image_classes) == ({"0"}, {"3"})


def write_sparse_slide():
    """Write a TIFF without its first row and column of tiles, so OpenSlide 4.0.1 reports bounds."""
    path = write_slide(Path("a.tif"), TISSUE, downsamples=(1,))
    return corrupt_tiles(path, [*range(10), *range(0, 80, 10)], missing=True)


def test_sparse_tiff_annotations_use_level_0_origin(cli):
    Path("a.geojson").write_text(format_geojson(("x", LEFT)))
    assert_mask_covers(cli, write_sparse_slide(), "a.geojson", LEFT)


def test_sparse_tiff_heatmaps_use_level_0_origin(cli):
    options = "--method", "blue-ratio", "--budget", "100%", "--mpp", 0.5, "--size", 200
    table = Path(cli("select", write_sparse_slide(), *options).stdout.strip())
    tiles = pl.read_parquet(table)
    header = read_header(table)
    assert header.slide.bounds[:2] == tiles["x", "y"].row(0) == (128, 128)
    cli("heatmap", table, "--as", "geojson,tiff")
    features = json.loads(Path("heatmaps/a.heatmap.geojson").read_text())["features"]
    detections = [
        feature for feature in features if feature["properties"]["objectType"] == "detection"
    ]
    corners = [tuple(feature["geometry"]["coordinates"][0][0]) for feature in detections]
    assert sorted(corners) == sorted(tiles["x", "y"].rows())
    with tifffile.TiffFile("heatmaps/a.heatmap.ome.tif") as tiff:
        plane = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]["Plane"]
        assert (tiff.pages[0].shape, plane["PositionX"], plane["PositionY"]) == (TISSUE.shape, 0, 0)


@pytest.mark.parametrize(("name", "is_deleted"), [("a.tif", False), ("a.scn", True)])
def test_leica_annotations_use_bounds_origin_for_renamed_or_deleted_slide(name, is_deleted):
    slide = Slide(write_bounded_slide(Path(name), TISSUE, (400, 200), (2000, 1400))).info
    if is_deleted:
        slide.path.unlink()
    Path("a.json").write_text(format_geojson(("x", LEFT)))
    mask, _ = LesionReader(wsitool.Annotations("a.json")).read_mask(Path("a.json"), slide)
    assert (np.argwhere(mask).min(0) * 4).tolist() == [520, 720]
