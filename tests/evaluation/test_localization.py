"""`evaluate --annotations`, compared with scikit-learn and shapely."""

import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import shapely
import tifffile
from sklearn.metrics import f1_score, roc_auc_score

from tests.conftest import create_once
from tests.planted import BENIGN, LESION, TILE_SIZE, write_box_annotations, write_lesion_prediction

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_figures")]

EVALUATE_ARGUMENTS = (
    "evaluate",
    "predictions",
    "--labels",
    "labels.csv",
    "--annotations",
    "annotations",
)
REGION_OFFSET = 700, 300  # the origin of the scanned region, in level-0 pixels


def write_slide_labels(**labels):
    pl.DataFrame({"slide_id": [*labels], "label": [*labels.values()]}).write_csv("labels.csv")


def copy_shared_files(directory, write_files):
    """Call `write_files` in `directory` once per session, and copy the files to the cwd."""

    def create_files(_):
        with chdir(directory):
            write_files()

    shutil.copytree(create_once(directory, create_files), ".", dirs_exist_ok=True)


@pytest.fixture
def offset_slide(shared_directory):
    """Predict the cancer slide "a", whose scanned region starts at `REGION_OFFSET`."""
    copy_shared_files(
        shared_directory / "offset_lesion", lambda: write_lesion_prediction(offset=REGION_OFFSET)
    )
    write_slide_labels(a="cancer")
    Path("annotations").mkdir()


@pytest.fixture
def four_slides(shared_directory):
    """Predict "a" (annotated), "b" (not annotated), "c" (benign) and "d" (a tiny lesion)."""

    def write_predictions():
        for name in "abcd":
            write_lesion_prediction(name, **{"prediction": BENIGN} if name in "cd" else {})

    copy_shared_files(shared_directory / "four_lesions", write_predictions)
    write_slide_labels(a="cancer", b="cancer", c="benign", d="cancer")
    write_box_annotations("annotations/a.geojson", Tumor=LESION)
    write_box_annotations("annotations/d.geojson", Tumor=(400, 800, 20, 20))


def read_map_metrics(slide_id):
    maps = pl.read_parquet("evaluation/maps.parquet").filter(slide_id=slide_id)
    return maps["tile_auc", "dice", "top_tile_hit"].row(0)


def compute_expected_metrics(lesion):
    """Score slide "a" against the polygon `lesion`, which is relative to `REGION_OFFSET`."""
    tiles = pl.read_parquet("predictions/a.attention.parquet")
    (x, y), attention = (
        (tiles["x", "y"].to_numpy() - REGION_OFFSET).T,
        tiles["attention"].to_numpy(),
    )
    tile_boxes = shapely.box(x, y, x + TILE_SIZE, y + TILE_SIZE)
    coverage = shapely.area(shapely.intersection(tile_boxes, lesion)) / TILE_SIZE**2
    is_lesion, is_above_threshold = (
        coverage >= 0.5,
        attention >= (attention.min() + attention.max()) / 2,
    )
    top_tile_hit = float(coverage[attention.argmax()] > 0)
    return (
        roc_auc_score(is_lesion, attention),
        f1_score(is_lesion, is_above_threshold),
        top_tile_hit,
    )


@pytest.mark.usefixtures("offset_slide")
@pytest.mark.parametrize("file_format", ["geojson", "xml", "tiff"])
def test_map_metrics_match_polygon_geometry(cli, file_format):
    outer_box, hole_box = (860, 290, 500, 480), (960, 570, 200, 200)
    boxes = [
        shapely.box(x, y, x + width, y + height) for x, y, width, height in (outer_box, hole_box)
    ]
    options = "--lesion", "3", "--cut-out", "2"
    if file_format == "geojson":
        box_by_class = {"3": outer_box, "2": hole_box, "1": (200, 200, 300, 300)}
        write_box_annotations("annotations/a.geojson", **box_by_class)
    elif file_format == "xml":
        polygons = "".join(
            f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>'
            + "".join(
                f'<Coordinate X="{x}" Y="{y}"/>'
                for x, y in np.add(box.exterior.coords, REGION_OFFSET)
            )
            + "</Coordinates></Annotation>"
            for group, box in zip("32", boxes, strict=True)
        )
        Path("annotations/a.xml").write_text(f"<ASAP_Annotations>{polygons}</ASAP_Annotations>")
    else:
        mask, options = np.ones((3000, 4000), np.uint8), ("--lesion", "3,4,5")
        scanned_region = mask[REGION_OFFSET[1] :, REGION_OFFSET[0] :]
        for value, (x, y, width, height) in ((4, outer_box), (2, hole_box)):
            scanned_region[y : y + height, x : x + width] = value
        tifffile.imwrite("annotations/a_mask.tiff", mask, compression="zlib")
    assert "several classes" in cli(*EVALUATE_ARGUMENTS, status=1).stderr
    cli(*EVALUATE_ARGUMENTS, *options)
    assert read_map_metrics("a") == pytest.approx(compute_expected_metrics(boxes[0] - boxes[1]))
    assert 0.5 < read_map_metrics("a")[0] < 1


@pytest.mark.usefixtures("four_slides")
def test_only_annotated_cancer_slides_are_scored(cli):
    assert "no annotation, so their maps are not scored: b\n" in cli(*EVALUATE_ARGUMENTS).stderr
    assert read_map_metrics("a") == (1, 1, 1)
    assert read_map_metrics("b") == (None, None, None)
    assert read_map_metrics("d")[0] is not None  # a lesion far smaller than a tile still counts
    assert read_map_metrics("d")[1:] == (0, 0)
    means = pl.read_parquet("evaluation/metrics.parquet").filter(unit="maps", metric="dice")
    expected = pytest.approx((2, 0.5, 0.0945, 0.9055), abs=1e-4)  # Wilson's limits for 1 of 2
    assert means["count", "value", "low", "high"].rows() == [expected]


@pytest.mark.usefixtures("four_slides")
def test_unmatched_lesion_class_is_rejected(cli):
    assert "marks no lesion" in cli(*EVALUATE_ARGUMENTS, "--lesion", "Tumour", status=2).stderr


@pytest.mark.usefixtures("four_slides")
def test_different_classes_across_files_are_rejected(cli):
    write_box_annotations("annotations/b.geojson", Stroma=LESION)
    assert "several classes ('Stroma', 'Tumor')" in cli(*EVALUATE_ARGUMENTS, status=1).stderr


@pytest.mark.usefixtures("four_slides")
def test_missing_attention_table_is_reported(cli):
    Path("predictions/a.attention.parquet").unlink()
    assert "a: attention table" in cli(*EVALUATE_ARGUMENTS, status=1).stderr
