"""A slide has one stable id, and a patient has one row that lists the slides' ids."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

from tests.bags import make_features, read_prediction_table, run_train, write_bag, write_labels
from tests.slide_files import make_tissue_image, write_slide
from wsitool.artifacts.prediction_table import get_slide_ids, read_predictions

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")


def write_slides(*names):
    for name in names:
        pixels = make_tissue_image(320, 320, (20, 20, 276, 276), seed=sum(name.encode()))
        write_slide(Path(f"in/{name}.tiff"), pixels)


def read_printed_ids(result):
    return sorted(Path(line).name.split(".")[0] for line in result.stdout.splitlines())


def list_mask_ids():
    return sorted(path.name.split(".")[0] for path in Path("masks").glob("*.safetensors"))


def test_slide_keeps_its_id_when_same_name_is_added_or_removed(cli):
    write_slides("a/1")
    cli("mask", "in")
    write_slides("b/1")
    assert "1 done, 1 up to date" in cli("mask", "in").stderr
    assert list_mask_ids() == ["1", "b__1"]
    assert read_printed_ids(cli("tile", "in", "masks")) == ["1", "b__1"]
    assert read_printed_ids(cli("mask", "-", stdin="in/b/1.tiff\n")) == ["b__1"]
    shutil.rmtree("in/a")
    shutil.move("in", "moved")
    assert "0 done, 1 up to date" in cli("mask", "moved").stderr
    assert list_mask_ids() == ["1", "b__1"]


def test_new_slide_does_not_take_the_id_that_another_slide_keeps(cli):
    write_slides("a/1")
    cli("mask", "in")
    write_slides("1")
    assert "1 done, 1 up to date" in cli("mask", "in").stderr
    assert list_mask_ids() == ["1", "in__1"]


def test_copy_of_a_slide_does_not_take_the_id_of_the_original(cli):
    write_slides("b/1")
    cli("mask", "in")
    shutil.copytree("in/b", "in/a")
    cli("mask", "in")
    assert list_mask_ids() == ["1", "a__1"]


def format_slide_id(index):
    return f"S21-{index % 12};A{index // 12};HE"


@pytest.fixture
def patient_model(cli):
    """Train on 12 patients with two slides each, all with `;` in their ids."""
    for index in range(24):
        write_bag(f"features/{format_slide_id(index)}.npy", make_features(index, index % 2))
    write_labels(slide_id=format_slide_id, patient_id=lambda index: f"P{index % 12}")
    run_train(cli, "--per", "patient", "--folds", 2)


@pytest.mark.slow
@pytest.mark.usefixtures("patient_model", "skip_figures")
def test_ids_with_semicolons_keep_every_patient_in_the_scores(cli):
    path = Path("model/run/predictions.parquet")
    table = pl.read_parquet(path)
    expected = sorted([format_slide_id(index), format_slide_id(index + 12)] for index in range(12))
    assert sorted(table["slide_ids"].to_list()) == expected
    assert table["slide_id"].equals(table["slide_ids"].list.join(";"))
    assert json.loads(Path("model/run/metrics.json").read_text())["patients"] == 12
    cli("evaluate", "model", "--labels", "labels.csv")
    assert set(pl.read_parquet("evaluation/metrics.parquet")["count"]) == {12}

    metadata = {"wsitool": pl.read_parquet_metadata(path)["wsitool"]}
    table.drop("slide_ids").write_parquet(path, metadata=metadata)  # the columns of format 2
    assert sorted(get_slide_ids(read_predictions(path))) == expected


def test_patient_has_one_current_row_after_the_slides_change(cli):
    for index in range(12):
        write_bag(f"features/s{index}.npy", make_features(index, index % 2))
    run_train(cli, "--per", "patient", labels=write_labels(count=12))
    for index in range(7):
        write_bag(f"new/s{index}.npy", make_features(50 + index, index - 3))
    clinical_options = "--clinical", write_labels("new.csv", 7, patient_id="AAAAABB")
    cli("predict", "new", *clinical_options)
    for name in ("s0", "s4"):
        Path(f"new/{name}.npy").unlink()
    cli("predict", "new", *clinical_options)
    cli("predict", "new", *clinical_options, "-o", "expected")
    assert read_prediction_table()["slide_id"].to_list() == ["s1;s2;s3", "s5;s6"]
    assert read_prediction_table().equals(read_prediction_table("expected"))
    assert len(list(Path("predictions").glob("*.attention.parquet"))) == 5

    # Slide s6 moves from patient B to C, which invalidates B's pooled prediction.
    write_labels("new.csv", 7, patient_id="AAAAABC")
    cli("predict", "new/s6.npy", *clinical_options)
    assert read_prediction_table()["patient_id", "slide_id"].rows() == [
        ("A", "s1;s2;s3"),
        ("C", "s6"),
    ]
