"""`--tile-labels` through `train` and `predict`."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import scipy.special
import shapely
from PIL import Image

import wsitool
from tests.bags import read_prediction_table, run_train, write_bag, write_labels
from tests.released.write_archive import GRADER_SETTINGS
from tests.tissue_classes import QUICK_OPTIONS, SEPARABLE_SLIDES, read_lesion, read_tissue_mm2
from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide

pytestmark = [pytest.mark.usefixtures("disable_cohort_repetition"), pytest.mark.slow]

TILE_COUNT = 80


def count_lesion_tiles(index):
    return index % 2 * (8 + index)


def write_mixed_bags(suffix=".npy", **attributes):
    """Write 24 bags, and shift the features of the first `count_lesion_tiles(index)` tiles."""
    for index in range(24):
        values = np.random.default_rng(index).normal(size=(TILE_COUNT, 8)).astype(np.float32)
        values[: count_lesion_tiles(index), :4] += 2.5
        write_bag(f"features/s{index}{suffix}", values, **attributes)


def test_slide_labels_recover_fractions_of_mixtures(cli):
    write_mixed_bags()
    write_labels()
    run_train(cli, "--tile-labels", "slide", "--folds", 3, "--val-fraction", 0.3)
    table = read_prediction_table("model/run")
    expected = [count_lesion_tiles(int(name[1:])) / TILE_COUNT for name in table["slide_id"]]
    assert table["area_fraction_tumour"].to_list() == pytest.approx(expected, abs=0.06)
    assert table["area_mm2_tumour"].null_count() == 24  # the features have no coordinates


def test_patient_bag_sums_the_areas_of_its_slides(cli):
    write_mixed_bags(".h5", tile_size_um=256)
    write_labels(patient_id=lambda index: f"p{index // 4}{index % 2}")
    run_train(cli, "--tile-labels", "slide", "--per", "patient", "--val-fraction", 0.3)
    cli("predict", "features/s1.h5", "features/s3.h5", "--clinical", "labels.csv")
    (row,) = read_prediction_table().to_dicts()
    assert row["area_mm2_other"] + row["area_mm2_tumour"] == pytest.approx(160 * 0.256**2)
    assert row["area_fraction_tumour"] == pytest.approx(20 / 160, abs=0.04)


def test_held_out_fold_does_not_affect_its_classifier(cli):
    write_mixed_bags()
    write_labels(fold=lambda index: index // 8)
    options = "--tile-labels", "slide", "--folds", "fold", "--val-fraction", 0.3
    run_train(cli, *options)
    write_bag("features/s1.npy", np.load("features/s1.npy") + 3)
    run_train(cli, *options, "-o", "changed")

    def read_probabilities(name, slide_id):
        return pl.read_parquet(f"{name}/run/{slide_id}.attention.parquet")["tile_p_tumour"]

    assert read_probabilities("model", "s3").equals(read_probabilities("changed", "s3"))
    assert not read_probabilities("model", "s9").equals(read_probabilities("changed", "s9"))


def test_rerun_compares_tile_labels_with_existing_model(cli):
    write_mixed_bags()
    write_labels()
    options = "--val-fraction", 0.3, "--tile-labels", "slide"
    run_train(cli, *options)
    assert "up to date" in cli("train", "--config", "model/run/train.config.toml").stderr
    assert "trained with --tile-labels" in run_train(cli, *options[:2], status=1).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tile-labels", "absent"], "takes a directory or `slide`"),
        (["--tile-mpp", 0.5], "--tile-mpp needs --tile-labels DIR"),
        (["--tile-labels", "slide", "--tile-class", "a=b"], "--tile-class renames"),
        (["--tile-labels", "lesions", "--tile-class", "a"], "takes OLD=NEW"),
        (["--tile-labels", "lesions", "--tile-mpp", 0.5], "a subdirectory of images"),
        (["--tile-labels", "slide", "--label-column", "subtype"], "with a benign class"),
        (["--tile-labels", "lesions"], "needs the slide s"),
    ],
)
def test_unusable_tile_labels_are_rejected_before_training(cli, options, message):
    write_mixed_bags()
    write_labels(subtype=["a", "b"])
    Path("lesions").mkdir()
    for index in range(24):
        Path(f"lesions/s{index}.geojson").write_text("[]")
    stderr = run_train(cli, *options, status=2).stderr
    assert message in " ".join(stderr.split())
    assert not Path("model/model.json").exists()


def test_annotations_give_the_lesion_area(cohort, tissue_model):
    for row in read_prediction_table(tissue_model / "run").to_dicts():
        tissue_mm2, lesion_mm2 = read_tissue_mm2(cohort, row["slide_id"])
        assert row["area_mm2_other"] + row["area_mm2_Gleason4"] == pytest.approx(tissue_mm2, 0.02)
        assert row["area_mm2_Gleason4"] == pytest.approx(lesion_mm2, abs=0.05 * tissue_mm2)
        assert (row["tumor_length_mm"] > 0.1) == (lesion_mm2 > 0)


def test_predict_agrees_with_held_out_prediction(cohort, tissue_model, encoder):
    expected = read_prediction_table(tissue_model / "run").sort("area_mm2_Gleason4")[-1]
    slide = cohort / "slides" / f"{expected['slide_id'][0]}.tiff"
    actual = wsitool.predict(slide, model=tissue_model, encoder_weights=encoder).table
    assert actual.equals(expected.select(actual.columns))


def test_features_without_their_slide_give_estimated_areas(cli, cohort, tissue_model):
    expected = read_prediction_table(tissue_model / "run").sort("area_mm2_Gleason4")[-1]
    slide_id = expected["slide_id"][0]
    content = (cohort / "features" / f"{slide_id}.features.safetensors").read_bytes()
    Path(f"{slide_id}.features.safetensors").write_bytes(content.replace(b".tiff", b".gone"))
    result = cli("predict", f"{slide_id}.features.safetensors", "--model", tissue_model)
    assert "estimated from its tiles alone" in result.stderr
    actual = read_prediction_table()
    assert actual["classified_fraction"][0] is None
    assert actual["area_mm2_other"][0] == pytest.approx(expected["area_mm2_other"][0], 0.15)


def test_slide_without_annotation_file_is_unlabeled(cli, cohort, tissue_model):
    """If unannotated slides counted as tumor-free, half of the lesion tiles would be `other`."""
    held_out = read_prediction_table(tissue_model / "run")
    shutil.copytree(cohort / "lesions", "lesions")
    paths = sorted(Path("lesions").iterdir())
    high_grade_paths = [path for path in paths if int(path.stem[-3:]) % 3 == 2]
    for path in [path for path in high_grade_paths if path.stem not in held_out["slide_id"]][2:]:
        path.unlink()
    options = "--labels", cohort / "labels.csv", *QUICK_OPTIONS, "--tile-labels", "lesions"
    assert "have no file in --tile-labels" in cli("train", cohort / "features", *options).stderr
    actual = read_prediction_table("model/run")["area_mm2_Tumor"].sum()
    assert actual == pytest.approx(held_out["area_mm2_Gleason4"].sum(), 0.3)


def write_tile_images(cohort):
    """Crop images of 100 µm, at 1 mpp, from inside and outside the lesions of two slides."""
    for slide_id in ("sample-002", "sample-005"):
        lesion = read_lesion(cohort / "lesions" / f"{slide_id}.geojson")
        tiles = wsitool.tile(
            cohort / "slides" / f"{slide_id}.tiff", "tiles", size=200, min_tissue=1
        )
        rows = pl.read_parquet(tiles.artifacts[slide_id]).filter(mpp=0.5)["x", "y", "size"].rows()
        with Slide(cohort / "slides" / f"{slide_id}.tiff") as slide:
            for x, y, size in rows:
                overlap = lesion.intersection(shapely.box(x, y, x + size, y + size)).area / size**2
                if overlap > 0.9 or (overlap == 0 and (x + y) // size % 4 == 0):
                    directory = Path("images", "Gleason 4" if overlap else "Benign")
                    directory.mkdir(parents=True, exist_ok=True)
                    pixels = slide.read_overview(Box(x, y, size, size), (100, 100))
                    Image.fromarray(pixels).save(directory / f"{slide_id}-{x}-{y}.png")


def test_tile_images_train_a_classifier_for_slides(cli, cohort, encoder, monkeypatch):
    monkeypatch.setattr("wsitool.training.tile_images.MIN_TILE_COUNT", 100)
    write_tile_images(cohort)
    options = "--tile-labels", "images", "--tile-mpp", 1, "--encoder-weights", encoder
    cli("train", cohort / "features", "--labels", cohort / "labels.csv", *QUICK_OPTIONS, *options)
    for row in read_prediction_table("model/run").to_dicts():
        tissue_mm2, lesion_mm2 = read_tissue_mm2(cohort, row["slide_id"])
        assert row["area_mm2_Gleason 4"] == pytest.approx(lesion_mm2, abs=0.1 * tissue_mm2)


def test_grader_classifies_tiles_that_it_did_not_select(cohort, encoder):
    options = {"arch": "two-stage", "backbone": encoder, "mpp": [4], "size": 64, "overlap": 0}
    options |= {"method": "blue-ratio", "budget": 2, "where": SEPARABLE_SLIDES}
    options["set"] = GRADER_SETTINGS | {"epochs": 1, "width": 4, "attention_width": 4}
    wsitool.train(
        cohort / "slides", cohort / "labels.csv", tile_labels=cohort / "lesions", **options
    )
    for row in read_prediction_table("model/run").to_dicts():
        tiles = pl.read_parquet(f"model/run/{row['slide_id']}.attention.parquet")
        assert tiles["selected"].sum() == 2 < tiles["tile_p_Tumor"].count() == len(tiles)
        tissue_mm2, lesion_mm2 = read_tissue_mm2(cohort, row["slide_id"])
        # The tolerance is one tile, which covers a fifth of the biopsy core's length.
        assert row["area_mm2_Tumor"] == pytest.approx(lesion_mm2, abs=0.2 * tissue_mm2)


def test_ensemble_averages_tile_probabilities(cli):
    write_mixed_bags()
    write_labels()
    run_train(cli, "--tile-labels", "slide", "--folds", 2, "--val-fraction", 0.3)
    cli("predict", "features/s1.npy")
    values, expected = np.load("features/s1.npy"), 0
    for path in Path("model").glob("member*.safetensors"):
        tensors = safetensors.numpy.load_file(path)
        logits = values @ tensors["tile_classifier.weight"] + tensors["tile_classifier.bias"]
        expected += scipy.special.softmax(logits, axis=1)[:, 1] / 2
    actual = pl.read_parquet("predictions/s1.attention.parquet")["tile_p_tumour"]
    assert actual.to_numpy() == pytest.approx(expected, abs=1e-5)
