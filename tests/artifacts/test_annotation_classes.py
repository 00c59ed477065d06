"""The classes of constructed annotations, for --regions and for --annotations."""

import json
from pathlib import Path

import numpy as np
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
    format_ndpa,
    format_region,
    list_corners,
    make_freehand,
)
from tests.planted import write_lesion_prediction
from tests.slide_files import write_slide
from wsitool.artifacts.annotation_classes import parse_class_keys
from wsitool.artifacts.annotations import read_annotations, read_regions
from wsitool.artifacts.header import read_header
from wsitool.artifacts.lesions import LesionReader
from wsitool.slides.slide import Slide

RED, GREEN, BLACK, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 0), (255, 255, 255)
MASK_SHAPE = 60, 80


def format_named_geojson(*annotations):
    features = [
        {"geometry": shapely.geometry.mapping(area), "properties": {"name": name}}
        for name, area in annotations
    ]
    return json.dumps(features)


def format_ungrouped_asap(*annotations):
    return format_asap(*annotations).replace("PartOfGroup=", 'PartOfGroup="None" Name=')


def format_imagescope_layers(*annotations):
    layers = [(name, [format_region(list_corners(area))]) for name, area in annotations]
    return format_imagescope(*layers)


def format_imagescope_texts(*annotations):
    regions = [format_region(list_corners(area), text=name) for name, area in annotations]
    return format_imagescope(("Layer 1", regions))


def format_ndpa_titles(*annotations):
    return format_ndpa(*((name, make_freehand(area)) for name, area in annotations))


FORMATTER_BY_FILE_NAME = {
    "classified.geojson": format_geojson,
    "named.geojson": format_named_geojson,
    "grouped.xml": format_asap,
    "ungrouped.xml": format_ungrouped_asap,
    "layers.xml": format_imagescope_layers,
    "texts.xml": format_imagescope_texts,
    "titles.ndpa": format_ndpa_titles,
}


@pytest.fixture
def slide():
    with Slide(write_slide(Path("a.tif"), TISSUE, extratags=NDPI_TAGS)) as reader:
        return reader.info


def rasterize_area(area, step=16):
    y, x = np.mgrid[step // 2 : 960 : step, step // 2 : 1280 : step]
    return shapely.contains_xy(area, x, y)


def write_annotations(name, *annotations):
    Path(name).write_text(FORMATTER_BY_FILE_NAME[name](*annotations))
    return Path(name)


def paint_mask(background, *annotations):
    pixels = np.full((*MASK_SHAPE, len(background)), background, np.uint8)
    for color, area in annotations:
        pixels[rasterize_area(area)] = color
    return pixels


def assert_mask_covers(cli, area, *options):
    path = cli("mask", "a.tif", "--regions", *options).stdout.strip()
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["mask"], rasterize_area(area))


@pytest.mark.parametrize("name", FORMATTER_BY_FILE_NAME)
def test_regions_subtract_exclusions_by_default(cli, slide, name):
    path = write_annotations(name, ("Exclusion", HOLE), ("Tumor", LEFT), ("Stroma", RIGHT))
    assert_mask_covers(cli, (LEFT - HOLE) | RIGHT, path)


@pytest.mark.parametrize("name", FORMATTER_BY_FILE_NAME)
def test_lesions_subtract_exclusions_by_default(slide, name):
    path = write_annotations(name, ("Tumor", LEFT), ("Ignore*", HOLE))
    mask, _ = LesionReader(wsitool.Annotations(path)).read_mask(path, slide)
    np.testing.assert_array_equal(mask, rasterize_area(LEFT - HOLE, step=4))


@pytest.mark.parametrize(
    ("name", "annotations", "expected"),
    [
        ("grouped.xml", [("_0", LEFT), ("_1", RIGHT), ("_2", HOLE)], (LEFT - HOLE) | RIGHT),
        ("ungrouped.xml", [("_1", LEFT), ("_2", RIGHT)], LEFT | RIGHT),
        ("classified.geojson", [("Tumor", HOLE), ("Region*", LEFT)], HOLE),
        ("classified.geojson", [("Tumor", LEFT), ("Region*", HOLE)], LEFT - HOLE),
    ],
    ids=["group _2", "generated name _2", "enclosing Region*", "enclosed Region*"],
)
def test_camelyon_and_qupath_exclusion_classes(slide, name, annotations, expected):
    mask, _ = read_annotations(write_annotations(name, *annotations), slide, MASK_SHAPE)
    np.testing.assert_array_equal(mask, rasterize_area(expected))


def test_changed_class_options_recompute_the_mask(cli, slide):
    path = write_annotations("grouped.xml", ("Tumor", LEFT), ("Stroma", RIGHT), ("Fold", HOLE))
    assert_mask_covers(cli, LEFT | RIGHT, path)
    assert_mask_covers(cli, LEFT, path, "--region-class", "tumor")
    assert_mask_covers(cli, LEFT - HOLE, path, "--region-class=Tumor", "--exclude-class=Fold")
    stored_slide = read_header(Path("masks/a.mask.safetensors")).slide
    np.testing.assert_array_equal(
        read_regions(stored_slide, MASK_SHAPE), rasterize_area(LEFT - HOLE)
    )
    assert_mask_covers(cli, (LEFT - HOLE) | RIGHT, path, "--exclude-class", "Fold")
    assert not wsitool.info(cli("mask", "a.tif").stdout.strip())["slide"]["excluded_classes"]


def test_file_with_only_exclusions_needs_a_class_option(cli, slide):
    path = write_annotations("classified.geojson", ("Ignore*", LEFT))
    assert "--exclude-class" in cli("mask", "a.tif", "--regions", path, status=1).stderr
    assert_mask_covers(cli, LEFT, path, "--region-class", "Ignore*")
    whole_slide = shapely.box(0, 0, 1280, 960)
    options = "--exclude-class", "Ignore*", "--mask-method", "none"
    assert_mask_covers(cli, whole_slide - LEFT, path, *options)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--regions grouped.xml --region-class Tumour", 1, "its classes are 'Tumor'"),
        ("--regions grouped.xml --region-class a --exclude-class A", 2, "in both"),
        ("--region-class Tumor", 2, "need --regions"),
    ],
)
def test_invalid_class_options_are_rejected(cli, slide, options, status, message):
    write_annotations("grouped.xml", ("Tumor", LEFT))
    assert message in cli("mask", "a.tif", *options.split(), status=status).stderr


def test_heatmap_requires_lesion_option_for_several_classes(cli):
    write_lesion_prediction()
    path = write_annotations("named.geojson", ("Tumor", LEFT), ("Stroma", RIGHT))
    image = Image.fromarray(paint_mask(BLACK, (RED, LEFT), (GREEN, RIGHT)))
    image.resize((170, 130), Image.Resampling.NEAREST).save("colors.png")
    for name, classes in ((path, "'Stroma', 'Tumor'"), ("colors.png", "'#00ff00', '#ff0000'")):
        message = cli("heatmap", "predictions", "--annotations", name, status=1).stderr
        assert f"several classes ({classes})" in message


@pytest.mark.parametrize("background", [BLACK, WHITE])
@pytest.mark.parametrize("name", ["rgb.png", "palette.png", "rgb.tif"])
def test_mask_colors_are_separate_classes(slide, background, name):
    image = Image.fromarray(paint_mask(background, (RED, LEFT), (GREEN, RIGHT)))
    if name == "palette.png":
        (palette := Image.new("P", (1, 1))).putpalette([*RED, *GREEN, *background])
        image = image.quantize(palette=palette, dither=Image.Dither.NONE)
    image.save(name)
    mask, classes = read_annotations(Path(name), slide, MASK_SHAPE)
    assert classes == {"#ff0000", "#00ff00"}
    np.testing.assert_array_equal(mask, rasterize_area(LEFT | RIGHT))


def test_regions_select_a_color_on_a_white_background(cli, slide):
    Image.fromarray(paint_mask(WHITE, (RED, LEFT), (BLACK, RIGHT))).save("m.png")
    assert_mask_covers(cli, LEFT | RIGHT, "m.png")
    assert_mask_covers(cli, LEFT, "m.png", "--region-class", "#FF0000")


def test_mask_image_without_background_needs_a_class_option(cli, slide):
    Image.fromarray(paint_mask(GREEN, (RED, LEFT))).save("m.png")
    assert "no background" in cli("mask", "a.tif", "--regions", "m.png", status=1).stderr


def test_mask_image_with_one_plane_per_class_is_rejected(cli, slide):
    planes = np.uint8([rasterize_area(LEFT), rasterize_area(RIGHT)])
    tifffile.imwrite("m.tif", planes, photometric="minisblack")
    assert "several planes" in cli("mask", "a.tif", "--regions", "m.tif", status=1).stderr


def test_mask_image_follows_its_orientation_tag(slide):
    rotated_mask = np.rot90(rasterize_area(LEFT)).astype(np.uint8)
    orientation_tag = 274, "H", 1, 6, False  # displayed after a clockwise rotation by 90°
    tifffile.imwrite("m.tif", rotated_mask, extratags=[orientation_tag])
    mask, _ = read_annotations(Path("m.tif"), slide, MASK_SHAPE)
    np.testing.assert_array_equal(mask, rasterize_area(LEFT))


@pytest.mark.parametrize(
    ("value", "expected"),
    [("3,4,5", ["3", "4", "5"]), ("0,1,2", ["0", "1", "2"]), ("255, 0, 0", ["#ff0000"])],
)
def test_comma_separated_numbers_are_values_or_a_color(value, expected):
    assert parse_class_keys(value) == expected
