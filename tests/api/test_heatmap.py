"""The files of `wsitool heatmap`, for a synthetic slide with a lesion at known coordinates."""

import base64
import io
import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import shapely
import tifffile
from PIL import Image
from scipy import ndimage

import wsitool
from tests.planted import (
    BENIGN,
    LESION,
    LESION_CENTER,
    TILE_SIZE,
    compute_centroid,
    find_yellow_pixels,
    write_box_annotations,
    write_lesion_prediction,
)
from wsitool.artifacts.header import read_header
from wsitool.artifacts.tables import write_table
from wsitool.heatmaps import static_page

ALL_FORMATS = "--as", "png,geojson,tiff,html"
PNG_PATH, TIFF_PATH = "heatmaps/a.heatmap.png", "heatmaps/a.heatmap.ome.tif"
MPP = 0.5


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("lesion")):
        write_lesion_prediction()
    return directory


@pytest.fixture
def attention_path(source_directory):
    """A writable copy of the attention table of slide `a`, in `predictions/`."""
    shutil.copytree(source_directory / "predictions", "predictions")
    return Path("predictions/a.attention.parquet")


def locate_lesion_in_png(tile_coordinates):
    """Return the centroid of the PNG's yellow pixels, in level-0 pixels.

    The largest tinted region is the heatmap, which covers the bounding box of the tiles.
    """
    pixels = np.asarray(Image.open(PNG_PATH).convert("RGB"), np.int16)
    is_tinted = (np.ptp(pixels, axis=2) > 15) & (pixels[..., 0] < pixels[..., 1:].max(2) + 20)
    components, _ = ndimage.label(is_tinted)
    largest_label = np.bincount(components[is_tinted]).argmax()
    is_yellow = find_yellow_pixels(pixels[ndimage.find_objects(components)[largest_label - 1]])
    start, end = tile_coordinates.min(0), tile_coordinates.max(0) + TILE_SIZE
    return start + compute_centroid(is_yellow) / is_yellow.shape[::-1] * (end - start)


def locate_lesion_in_tiff(level):
    """Return the yellow pixels' centroid in level-0 pixels, using the OME size and position."""
    with tifffile.TiffFile(TIFF_PATH) as tiff:
        ome = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        pixels = tiff.series[0].levels[level].asarray()
        assert tiff.pages[0].is_tiled
    extent_um = np.array([ome[f"PhysicalSize{axis}"] * ome[f"Size{axis}"] for axis in "XY"])
    position_um = [ome["Plane"][f"Position{axis}"] for axis in "XY"]
    centroid = compute_centroid(find_yellow_pixels(pixels))
    return (position_um + centroid / pixels.shape[1::-1] * extent_um) / MPP


def locate_lesion_in_page():
    resources = read_embedded_resources()
    layer, box = Image.open(resources["map/0/layer"]), json.load(resources["map/0"])["box"]
    centroid = compute_centroid(find_yellow_pixels(layer.convert("RGB")))
    return box[:2] + centroid / layer.size * box[2:]


def read_embedded_resources(slide_id="a"):
    """Return the static page's resources by name, as binary streams."""
    html = Path(f"heatmaps/{slide_id}.heatmap.html").read_text()
    data_uris = json.loads(re.search(r'id="resources">(.*)</script>', html)[1])
    return {
        name: io.BytesIO(base64.b64decode(uri.split(",")[1])) for name, uri in data_uris.items()
    }


def read_geojson_objects(object_type):
    """Return the properties of each feature of `object_type`, with its geometry as `polygon`."""
    features = json.loads(Path("heatmaps/a.heatmap.geojson").read_text())["features"]
    return [
        feature["properties"] | {"polygon": shapely.geometry.shape(feature["geometry"])}
        for feature in features
        if feature["properties"]["objectType"] == object_type
    ]


def read_pixels(path):
    return tifffile.imread(path).astype(np.int16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "downsamples", "overlap"),
    [
        pytest.param((0, 0), (1, 3.37, 9.1), 0.3, marks=pytest.mark.benchmark),
        ((1234, 567), (1, 2.9), 0.5),
        pytest.param((700, 1300), (1,), 0, marks=pytest.mark.benchmark),
    ],
)
def test_lesion_coordinates_are_correct_in_all_formats(cli, offset, downsamples, overlap):
    table = pl.read_parquet(write_lesion_prediction("a", offset, downsamples, overlap))
    assert len(cli("heatmap", "predictions", *ALL_FORMATS).stdout.split()) == 4
    expected = pytest.approx(LESION_CENTER + offset, abs=TILE_SIZE / 2)
    assert locate_lesion_in_png(table["x", "y"].to_numpy()) == expected
    assert locate_lesion_in_tiff(0) == expected
    assert locate_lesion_in_tiff(1) == expected
    assert locate_lesion_in_page() == expected
    (region,) = read_geojson_objects("annotation")
    assert np.add(region["polygon"].centroid.coords[0], offset) == expected
    top_tile = max(read_geojson_objects("detection"), key=lambda tile: tile["measurements"]["heat"])
    assert top_tile["polygon"].centroid.coords[0] == pytest.approx(LESION_CENTER, abs=TILE_SIZE)

    cli("heatmap", "predictions", "--as", "tiff", "--tiff-mpp", 1.7)
    assert locate_lesion_in_tiff(0) == expected
    assert tifffile.imread(TIFF_PATH).shape[1] == 500


@pytest.fixture
def random_attention(cli, attention_path):
    """Write random attention and a partly null column, export GeoJSON, and return the table."""
    table = pl.read_parquet(attention_path)
    table = table.with_columns(
        attention=np.random.default_rng(0).random(len(table)),
        grade_attention=pl.when(pl.col("x") > 800).then(0.5),
    )
    write_table(attention_path, table, read_header(attention_path))
    cli("heatmap", "predictions", "--as", "geojson")
    return table


def test_geojson_detections_have_non_null_measurements(random_attention):
    rows = [tile["measurements"] for tile in read_geojson_objects("detection")]
    expected = random_attention["attention"]
    assert [row["attention"] for row in rows] == pytest.approx(expected, rel=1e-4)
    assert ["grade_attention" in row for row in rows] == (random_attention["x"] > 800).to_list()


def test_geojson_annotations_are_classified_union_of_hot_tiles(random_attention):
    detections, regions = read_geojson_objects("detection"), read_geojson_objects("annotation")
    hot_tile_count = sum(tile["measurements"]["heat"] >= 0.5 for tile in detections)
    polygons = [region["polygon"] for region in regions]
    assert shapely.is_valid(polygons).all()
    assert sum(shapely.area(polygons)) == hot_tile_count * TILE_SIZE**2
    assert {region["classification"]["name"] for region in regions} == {"cancer"}


@pytest.mark.slow
def test_benign_slide_is_only_tinted(cli, small_figures):
    write_lesion_prediction(prediction=BENIGN)
    cli("heatmap", "predictions", *ALL_FORMATS)
    assert not read_geojson_objects("annotation")
    png = np.asarray(Image.open(PNG_PATH))
    assert not (find_yellow_pixels(png) & (png[..., 0] > 150)).any()
    difference = read_pixels(TIFF_PATH) - read_pixels("slides/a.tif")
    assert np.abs(difference)[700:900, 300:1400].mean() < 5
    assert difference[LESION_CENTER[1], LESION_CENTER[0]].argmax() == 1  # green
    assert "Predicted benign" in json.load(read_embedded_resources()["map/0"])["notes"][0]


def test_tiff_applies_colormap_only_within_tiles(cli, attention_path):
    cli("heatmap", "predictions", "--as", "tiff", "--cmap", "JET")
    heatmap, slide = read_pixels(TIFF_PATH), read_pixels(read_header(attention_path).slide.path)
    assert np.abs(heatmap - slide)[:180].mean() < 1
    assert heatmap[LESION_CENTER[1], LESION_CENTER[0]].argmax() == 0  # red
    assert heatmap[800, 500].argmax() == 2  # blue


@pytest.mark.slow
def test_rerun_checks_every_format(cli, attention_path, small_figures):
    command = "heatmap", "predictions", *ALL_FORMATS, "--tiff-mpp", 4
    paths = list(map(Path, cli(*command).stdout.split()))
    rerun = cli("heatmap", "predictions", "--as", "HTML", "--as", "tif", "--tiff-mpp", 4)
    assert "1 up to date" in rerun.stderr
    for path in paths[1:]:
        assert wsitool.info(path)["prediction"]["label"] == "cancer"
        path.unlink()
        assert f"{path.name} is missing" in cli(*command).stderr


def test_rerun_detects_changed_settings_in_secondary_format(cli, attention_path):
    cli("heatmap", "predictions", "--as", "geojson,html")
    cli("heatmap", "predictions", "--as", "html", "--cmap", "magma")
    assert "1 done" in cli("heatmap", "predictions", "--as", "geojson,html").stderr


def test_heatmap_images_are_not_input_slides(cli, attention_path, small_figures):
    cli("heatmap", "predictions", "--as", "png,tiff", "--tiff-mpp", 4)
    assert "found no slides" in cli("mask", "heatmaps", status=1).stderr


@pytest.mark.slow
def test_outputs_omit_associated_images_and_directory_names(
    cli, tmp_path, source_directory, small_figures
):
    label_color = 0, 255, 255
    (slide_path := Path("Jane Doe/b.svs")).parent.mkdir()
    with tifffile.TiffWriter(slide_path) as tiff:
        description = "Aperio Image Library\n|MPP = 0.5|Patient = Jane Doe"
        pixels = tifffile.imread(source_directory / "slides/a.tif")
        tiff.write(pixels, tile=(256, 256), description=description, metadata=None)
        for name in ("thumbnail", "label", "macro"):
            image = np.full((400, 400, 3), label_color, np.uint8)
            tiff.write(image, description=f"Aperio\n{name} 400x400", metadata=None)
    cli("select", slide_path, "--method", "blue-ratio", "--size", TILE_SIZE, "-o", "selected")
    paths = list(map(Path, cli("heatmap", "selected", *ALL_FORMATS).stdout.split()))
    for path in [*paths, Path("heatmaps/index.html")]:
        assert not re.search(b"Jane|" + re.escape(bytes(tmp_path)), path.read_bytes())
    resources = read_embedded_resources("b")
    embedded_images = [resources[name] for name in resources if re.search("tile|top", name)]
    assert len(embedded_images) > 40
    for source in [paths[0], paths[2], *embedded_images]:
        pixels = np.asarray(Image.open(source).convert("RGB"), np.int16)
        assert np.abs(pixels - np.int16(label_color)).sum(2).min() > 60


@pytest.mark.slow
def test_annotation_contours_are_drawn_at_their_coordinates(cli, small_figures):
    write_lesion_prediction(offset=(700, 300))
    write_box_annotations("outlines/a.geojson", Tumor=(300, 600, 400, 300), Stroma=LESION)
    cli("heatmap", "predictions", *ALL_FORMATS, "--annotations", "outlines", "--lesion", "tumor")
    rows, columns = (tifffile.imread(TIFF_PATH).max(2) < 40).nonzero()
    edges = columns.min(), rows.min(), columns.max(), rows.max()
    assert edges == pytest.approx((300, 600, 700, 900), abs=8)


def test_annotations_with_several_classes_require_lesion_option(cli, attention_path):
    write_box_annotations("outlines/a.geojson", Tumor=(300, 600, 400, 300), Stroma=LESION)
    result = cli("heatmap", "predictions", "--annotations", "outlines", status=1)
    assert "several classes ('Stroma', 'Tumor')" in result.stderr


def test_changed_annotations_make_heatmap_stale(cli, attention_path):
    command = "heatmap", "predictions", "--as", "geojson", "--annotations", "outlines"
    write_box_annotations("outlines/a.geojson", Tumor=(300, 600, 400, 300))
    cli(*command)
    write_box_annotations("outlines/a.geojson", Tumor=LESION)
    assert "annotations is" in cli(*command).stderr


def test_foreign_index_file_is_not_overwritten(cli, attention_path):
    Path("index.html").write_text("user content")
    command = "heatmap", "predictions", "-o", "."
    assert "not written by wsitool" in cli(*command, status=1).stderr
    assert "not written by wsitool" in cli(*command, "--as", "geojson").stderr
    assert Path("index.html").read_text() == "user content"


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--as pdf", 2, "--as takes one or more of png, geojson, tiff, html"),
        ("--cmap rouge", 2, "--cmap takes a matplotlib colormap"),
        ("--tiff-mpp 2", 2, "needs --as tiff"),
        ("--lesion Tumor", 2, "needs --annotations"),
        ("--class cancer", 1, "one map for all its classes"),
        ("--class cancer --map attention", 2, "not both"),
        ("--scale 3", 1, "no map at --scale 3, only at 0.5 mpp"),
    ],
)
def test_invalid_option_is_rejected(cli, attention_path, options, status, message):
    assert message in cli("heatmap", attention_path, *options.split(), status=status).stderr


@pytest.fixture
def class_attention(attention_path):
    """A table with one map per class, in which `benign` is highest at the left edge."""
    table = pl.read_parquet(attention_path)
    table = table.with_columns(attention_benign=9999.0 - pl.col("x"), attention_cancer="attention")
    write_table(attention_path, table, read_header(attention_path))
    return table


def test_class_option_selects_class_map(cli, class_attention):
    cli("heatmap", "predictions", "--class", "Benign", "--as", "geojson")
    (region,) = read_geojson_objects("annotation")
    assert region["classification"]["name"] == "benign"
    assert region["polygon"].bounds[0] == class_attention["x"].min()


def test_unknown_class_error_lists_classes(cli, class_attention):
    assert "only benign, cancer" in cli("heatmap", "predictions", "--class", "x", status=1).stderr


def test_size_limited_page_embeds_hottest_tiles_first(cli, monkeypatch):
    monkeypatch.setattr(static_page, "MAX_EMBEDDED_BYTES", 90_000)
    monkeypatch.setattr(static_page, "MAX_TISSUE_OVERVIEW_PIXELS", 300_000)
    write_lesion_prediction(offset=(700, 300))
    cli("heatmap", "predictions", "--as", "html")
    resources = read_embedded_resources()
    base64_size = sum(len(stream.getvalue()) for stream in resources.values()) * 4 / 3
    assert 80_000 < base64_size < 90_000
    names = [name for name in resources if name.startswith("tile/0/")]
    assert names[0] == "tile/0/{}/{}".format(*LESION_CENTER // static_page.TILE_SIZE)
    assert len(names) < 30  # level 0 has 42 tiles
    assert all(np.asarray(Image.open(resources[name]))[..., 1].min() < 150 for name in names)
