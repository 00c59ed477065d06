"""Restricting a slide to its annotations with `--regions`."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import wsitool
from tests.slide_files import make_tissue_image, write_bounded_slide, write_slide
from wsitool.artifacts.annotations import read_annotations
from wsitool.slides.identity import Box, SlideInfo

TILING_OPTIONS = "--mpp", 0.5, "--size", 200, "--min-tissue", 0.5
BOUNDS_ORIGIN = np.array([400, 200])
# A ring of eight tiles around a hole, in pixels from the origin of the slide's bounds.
FRAME_AREA = shapely.box(200, 200, 800, 800) - shapely.box(400, 400, 600, 600)


def write_geojson(path, area=FRAME_AREA):
    feature = {"type": "Feature", "geometry": shapely.geometry.mapping(area), "properties": None}
    path.write_text(json.dumps([feature]))


def write_asap(path):
    strips = (200, 200, 800, 400), (200, 600, 800, 800), (200, 200, 400, 800), (600, 200, 800, 800)
    shapes = "".join(
        '<Annotation Type="Rectangle"><Coordinates>'
        + "".join(
            f'<Coordinate X="{x:.0f},0" Y="{y}"/>'
            for x, y in BOUNDS_ORIGIN + shapely.box(*box).exterior.coords
        )
        + "</Coordinates></Annotation>"
        for box in strips
    )
    path.write_text(f"<ASAP_Annotations><Annotations>{shapes}</Annotations></ASAP_Annotations>")


def write_image(path):
    y, x = np.mgrid[5:1400:10, 5:2000:10]
    Image.fromarray(shapely.contains_xy(FRAME_AREA, x - 400, y - 200).astype(np.uint8)).save(path)


@pytest.mark.parametrize(
    ("name", "write_annotations"),
    [
        ("a.geojson", write_geojson),
        ("A.xml", write_asap),
        ("a.png", write_image),
        ("a_mask.tiff", write_image),
    ],
)
def test_tiles_are_restricted_to_annotations(cli, name, write_annotations):
    write_bounded_slide(
        Path("a.scn"), make_tissue_image(box=(0, 120, 1200, 720)), BOUNDS_ORIGIN, (2000, 1400)
    )
    Path("annotations").mkdir()
    write_annotations(Path("annotations", name))
    tiles = pl.read_parquet(
        cli("tile", "a.scn", "--regions", "annotations", *TILING_OPTIONS).stdout.strip()
    )
    expected = [[x, y] for y in (200, 400, 600) for x in (200, 400, 600) if (x, y) != (400, 400)]
    assert (tiles["x", "y"].to_numpy() - BOUNDS_ORIGIN).tolist() == expected


def test_adding_regions_recomputes_mask_once(cli):
    write_geojson(Path("a.geojson"))
    cli("mask", write_slide(Path("a.tif")))
    command = "mask", "a.tif", "--regions", "a.geojson"
    assert "regions is unset, not" in cli(*command).stderr
    assert "1 up to date" in cli(*command).stderr


@pytest.fixture
def moved_cohort(cli):
    write_slide(Path("cohort/a.tif"))
    write_geojson(Path("cohort/a.geojson"))
    cli("mask", "cohort/a.tif", "-o", "cohort/masks", "--regions", "cohort/a.geojson")
    shutil.move("cohort", "moved")


def test_annotations_are_found_after_cohort_moves(cli, moved_cohort):
    cli("select", "moved/masks", "--method", "blue-ratio", "--budget", 99, *TILING_OPTIONS)
    assert len(pl.read_parquet("selected/a.tiles.parquet")) == 8
    assert wsitool.info("selected/a.tiles.parquet")["slide"]["regions"].endswith("moved/a.geojson")


def test_changed_annotations_conflict_with_existing_mask(cli, moved_cohort):
    write_geojson(Path("moved/a.geojson"), shapely.box(0, 0, 500, 500))
    stderr = cli("tile", "moved/masks", "--regions", "moved", status=1).stderr
    assert "a.mask.safetensors is stale" in stderr
    assert "(regions is " in stderr


@pytest.mark.parametrize(
    ("name", "write_annotations", "cause"),
    [
        ("b.geojson", write_geojson, "has no annotation file"),
        ("a.geojson", lambda path: path.write_text("{"), "cannot read"),
        ("a.xml", lambda path: path.write_text("<Shapes/>"), "not from ASAP"),
        (
            "a.geojson",
            lambda path: write_geojson(path, shapely.box(0, 0, 99, 99)),
            "no tissue lies",
        ),
        (
            "a.json",
            lambda path: write_geojson(path, shapely.box(2e3, 0, 3e3, 9)),
            "outside the slide",
        ),
        ("a.png", lambda path: Image.new("L", (90, 90)).save(path), "not the shape of the slide"),
    ],
)
def test_invalid_annotations_fail_the_slide(cli, name, write_annotations, cause):
    Path("annotations").mkdir()
    write_annotations(Path("annotations", name))
    result = cli("mask", write_slide(Path("a.tif")), "--regions", "annotations", status=1)
    assert cause in result.stderr


def test_single_annotation_file_is_rejected_for_several_slides(cli):
    write_geojson(Path("a.geojson"))
    slides = write_slide(Path("a.tif")), write_slide(Path("b.tif"))
    assert "takes a directory" in cli("mask", *slides, "--regions", "a.geojson", status=2).stderr


def test_published_annotations_rasterize_to_their_area(real_data):
    directory = real_data / "annotations"

    def measure_area(name, width, height, is_included=None):
        slide = SlideInfo("s", Path(), "", 0.25, width, height, Box(0, 0, width, height), False)
        shape = height // 16, width // 16
        mask, classes = read_annotations(directory / name, slide, shape, is_included)
        return mask.sum() * 256, classes

    expected_area = shapely.from_geojson((directory / "qupath.geojson").read_text()).area
    area, _ = measure_area("qupath.geojson", 16_000, 16_000)
    assert area == pytest.approx(expected_area, rel=0.05)
    assert measure_area("camelyon16-asap.xml", 96_000, 96_000)[1] == {"metastasis"}
    name = "panda-biopsy-gleason-4+3-labels.tiff"
    labels = np.asarray(Image.open(directory / name))
    area, _ = measure_area(name, 2048, 7680, "345".__contains__)
    assert area == pytest.approx((labels[..., 0] >= 3).sum(), rel=0.03)


@given(st.integers(0, 10_000))
def test_rasterization_includes_pixels_by_their_centers(seed):
    points = np.random.default_rng(seed).uniform(-100, 1100, (9, 2))
    write_geojson(Path("a.json"), shapely.Polygon(points))  # self-intersecting
    slide = SlideInfo("s", Path("s"), "", 0.25, 1000, 900, Box(0, 0, 1000, 900), False)
    y, x = np.mgrid[10:900:20, 12.5:1000:25]
    expected = shapely.contains_xy(shapely.make_valid(shapely.Polygon(points)), x, y)
    np.testing.assert_array_equal(read_annotations(Path("a.json"), slide, (45, 40))[0], expected)
