"""The class map in `heatmap`, `view` and `evaluate`, which must agree with the prediction."""

import io
import json
import shutil
from pathlib import Path
from urllib.request import urlopen

import h5py
import numpy as np
import polars as pl
import pytest
import shapely
from PIL import Image

import wsitool
from tests.bags import (
    make_features,
    read_prediction_table,
    run_train,
    write_bag,
    write_cohort,
    write_labels,
)
from tests.tissue_classes import read_lesion, read_tissue_mm2
from wsitool.heatmaps.class_legend import GLEASON_COLORS

PIXEL_MM2 = (0.5 / 1000) ** 2


@pytest.fixture
def lesion_row(tissue_model):
    """The held-out prediction of a slide with a lesion, and the `path` of its attention table."""
    lesion_row = read_prediction_table(tissue_model / "run").row(
        by_predicate=pl.col("label") == "high", named=True
    )
    return lesion_row | {
        "path": tissue_model / "run" / f"{lesion_row['slide_id']}.attention.parquet"
    }


def read_class_polygons(slide_id):
    features = json.loads(Path(f"heatmaps/{slide_id}.heatmap.geojson").read_text())["features"]
    return {
        feature["properties"]["classification"]["name"]: shapely.geometry.shape(feature["geometry"])
        for feature in features
        if feature["properties"]["objectType"] == "annotation"
    }


def test_qupath_polygons_have_the_predicted_areas(cli, lesion_row):
    cli(
        "heatmap", lesion_row["path"], "--map", "class", "--as", "geojson,png,tiff", "--tiff-mpp", 8
    )
    polygons = read_class_polygons(lesion_row["slide_id"])
    assert list(polygons) == ["other", "Gleason4"]
    for name, polygon in polygons.items():
        assert polygon.is_valid
        assert polygon.area * PIXEL_MM2 == pytest.approx(lesion_row[f"area_mm2_{name}"], 1e-3)
    pixels = np.asarray(Image.open(f"heatmaps/{lesion_row['slide_id']}.heatmap.png").convert("RGB"))
    assert (pixels == GLEASON_COLORS["4"]).all(2).sum() > 100  # the legend


def test_viewer_layer_has_the_predicted_area(lesion_row):
    with wsitool.view(lesion_row["path"], map="class", no_browser=True) as viewer:
        description = json.load(urlopen(f"{viewer.url}0/map/0"))
        layers = [urlopen(f"{viewer.url}0/map/{index}/layer").read() for index in (0, 2)]
    class_layer, probability_layer = (
        np.asarray(Image.open(io.BytesIO(layer)).convert("RGBA")) for layer in layers
    )
    is_lesion = (class_layer == (*GLEASON_COLORS["4"], 255)).all(2)
    area = is_lesion.mean() * np.prod(description["box"][2:]) * PIXEL_MM2
    assert area == pytest.approx(lesion_row["area_mm2_Gleason4"])
    assert description["classes"][1]["caption"].startswith(f"Gleason4: {area:.2f} mm²")
    assert not probability_layer[class_layer[..., 3] == 0, 3].any()  # both are clipped to tissue


def test_probability_map_of_benign_slide_is_not_stretched(cli, tissue_model):
    slide_id = read_prediction_table(tissue_model / "run").filter(label="benign")["slide_id"][0]
    path = tissue_model / "run" / f"{slide_id}.attention.parquet"
    cli("heatmap", path, "--map", "class", "--class", "gleason4", "--as", "geojson")
    features = json.loads(Path(f"heatmaps/{slide_id}.heatmap.geojson").read_text())["features"]
    heat = [feature["properties"]["measurements"]["heat"] for feature in features]
    assert heat == pytest.approx(pl.read_parquet(path)["tile_p_Gleason4"].to_list(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--class", "stroma"], 1, "only other, Gleason4"),
        (["--scale", 2], 1, "remove --scale 2"),
        (["--cmap", "jet"], 2, "has fixed colors"),
    ],
)
def test_class_map_rejects_inapplicable_options(cli, lesion_row, options, status, message):
    assert (
        message
        in cli("heatmap", lesion_row["path"], "--map", "class", *options, status=status).stderr
    )


def test_class_map_needs_a_tile_classifier(cli, disable_cohort_repetition):
    write_cohort(suffix=".h5")
    write_labels()
    run_train(cli)
    assert "--tile-labels" in cli("heatmap", "model/run", "--map", "class", status=1).stderr


@pytest.fixture
def run_evaluate(cohort, tissue_model):
    def run(annotations=cohort / "lesions", **options):
        labels = cohort / "labels.csv"
        return wsitool.evaluate(tissue_model, labels, annotations=annotations, **options)

    return run


def test_evaluate_matches_polygon_overlap(cli, cohort, lesion_row, run_evaluate):
    cli("heatmap", lesion_row["path"], "--map", "class", "--as", "geojson")
    polygons = read_class_polygons(lesion_row["slide_id"])
    lesion = read_lesion(cohort / "lesions" / f"{lesion_row['slide_id']}.geojson")
    lesion, predicted = lesion & shapely.union_all(list(polygons.values())), polygons["Gleason4"]
    result = run_evaluate(tile_class="Tumor=Gleason4")
    benign_areas, lesion_areas = result.areas.sort("true_area_mm2").to_dicts()
    assert lesion_areas["dice"] == pytest.approx(
        2 * (lesion & predicted).area / (lesion.area + predicted.area), abs=0.01
    )
    assert lesion_areas["area_mm2"] == pytest.approx(lesion_row["area_mm2_Gleason4"])
    tissue_mm2, lesion_mm2 = read_tissue_mm2(cohort, lesion_row["slide_id"])
    assert lesion_areas["true_area_fraction"] == pytest.approx(lesion_mm2 / tissue_mm2, abs=0.01)
    assert (benign_areas["dice"], benign_areas["area_error"]) == (None, 0)
    metrics = dict(result.metrics["metric", "value"].iter_rows())
    assert metrics["dice_Gleason4"] == pytest.approx(lesion_areas["dice"])
    assert metrics["area_error_Gleason4"] == pytest.approx(lesion_areas["area_error"] / 2)
    assert "Area error: Gleason4" in Path("evaluation/index.html").read_text()


def test_single_unmatched_annotation_class_is_any_lesion(cohort, lesion_row, run_evaluate):
    Path("lesions").mkdir()
    shutil.copy(cohort / "lesions" / f"{lesion_row['slide_id']}.geojson", "lesions")
    result = run_evaluate("lesions", map="class")
    assert result.maps is None
    (actual,) = result.areas.to_dicts()  # the slide without a file is not scored
    assert actual["class"] == "any lesion"
    assert actual["dice"] > 0.85


def test_several_unmatched_annotation_classes_are_rejected(run_evaluate):
    with pytest.raises(wsitool.UsageError, match="match them with --tile-class"):
        run_evaluate(map="class", tile_class="1=stroma")


def test_class_map_in_microns_is_aligned_with_the_slide(cli, cohort, disable_cohort_repetition):
    """Features with µm coordinates are predicted without their slide, which has 0.5 mpp."""
    for index in range(12):
        values = make_features(index, tiles=8)
        values[:2] += 6 * (index % 2)  # the two tiles at x = 0 and y < 2 × 256 µm
        write_bag(f"features/s{index}.h5", values, tile_size_um=256)
        with h5py.File(f"features/s{index}.h5", "a") as file:
            file["coords"][...] = 256 * np.array([[x, y] for x in range(4) for y in range(2)])
    run_train(cli, "--tile-labels", "slide", labels=write_labels(count=12))
    cli("predict", "features/s1.h5")
    shutil.copy(cohort / "slides/sample-000.tiff", "s1.tiff")
    cli("heatmap", "predictions", "s1.tiff", "--map", "class", "--as", "geojson")
    assert read_class_polygons("s1")["tumour"].bounds == pytest.approx((0, 0, 512, 1024), abs=128)
