"""Slide identity: an output is never attributed to another slide or to changed contents."""

import json
import os
import shutil
from pathlib import Path

import polars as pl
import pytest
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
from tests.slide_files import corrupt_tiles, make_tissue_image, write_slide

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")


@pytest.fixture
def trained_model(cli):
    write_cohort()
    run_train(cli, labels=write_labels())


@pytest.mark.usefixtures("trained_model")
def test_same_file_name_from_two_sites_gives_two_slides(cli):
    write_bag("new/siteA/001.npy", make_features(1, 3, tiles=10))
    write_bag("new/siteB/001.npy", make_features(2, -3, tiles=40))
    cli("predict", "new")
    assert read_prediction_table()["slide_id"].to_list() == ["siteA__001", "siteB__001"]
    assert read_prediction_table()["p_tumour"].n_unique() == 2
    assert "give only one directory" in cli("predict", "new/siteA", "new/siteB", status=2).stderr


@pytest.mark.slow
def test_slide_without_fine_scale_features_counts_as_missing(cli):
    write_cohort("f20", tiles=40)
    write_cohort("f5", seed=1, tiles=10)
    Path("f20/s3.npy").unlink()
    arguments = {"inputs": ["f20", "f5"], "labels": write_labels()}
    assert (
        "give only one directory" in run_train(cli, "--allow-missing", **arguments, status=2).stderr
    )
    command = (
        "train",
        "f20",
        "f5",
        "--labels",
        "labels.csv",
        "--arch",
        "ms-max,mean",
        "--set=epochs=1",
    )
    assert "no usable features: s3" in cli(*command, status=1).stderr
    cli(*command, "--allow-missing")
    for arch in ("ms-max", "mean"):
        assert "s3" not in pl.read_parquet(f"model/{arch}/run/splits.parquet")["slide_id"]


@pytest.mark.parametrize("step", ["mask", "tile", "select", "embed", "predict", "heatmap"])
def test_output_of_slide_with_same_id_is_replaced_only_with_force(cli, step, encoder, model):
    first_slide, second_slide = (
        write_slide(Path(f"{site}/001.tif"), make_tissue_image(seed=ord(site))) for site in "AB"
    )
    step_options = {
        "mask": [],
        "tile": [],
        "select": ["--method=blue-ratio"],
        "embed": ["--encoder", encoder],
    }
    options = step_options.get(step, ["--model", model, "--encoder-weights", encoder])
    options += ["--as", "geojson"] if step == "heatmap" else []
    cli(step, first_slide, "-o", "out", *options)
    original_contents = {path: path.read_bytes() for path in Path("out").glob("001.*")}
    assert (
        "another slide with this id"
        in cli(step, second_slide, "-o", "out", *options, status=1).stderr
    )
    assert all(path.read_bytes() == content for path, content in original_contents.items())
    assert step != "predict" or len(read_prediction_table("out")) == 1
    for _ in range(2):
        assert "1 done" in cli(step, second_slide, "-o", "out", *options, "--force").stderr


@pytest.mark.slow
def test_cohorts_with_same_ids_share_a_work_directory(cli, encoder):
    for seed, cohort in enumerate("AB"):
        for index in range(8):
            pixels = make_tissue_image(320, 320, (20, 20, 276, 276), seed=8 * seed + index)
            write_slide(Path(f"{cohort}/s{index}.tif"), pixels)
        options = "--encoder", encoder, "-o", f"model-{cohort}"
        run_train(cli, *options, inputs=[cohort], labels=write_labels(count=8))
    assert len(list(Path("work").rglob("*.features.safetensors"))) == 16


@pytest.mark.slow
def test_checksum_detects_change_that_fingerprint_misses(cli, encoder, monkeypatch):
    def write_tissue(seed):
        pixels = make_tissue_image(2048, 2048, (1200, 130, 360, 240), seed, glass=(255, 255, 255))
        write_slide(path, pixels, downsamples=(1,), compression=None)
        os.utime(path, (0, 0))

    monkeypatch.setattr("wsitool.utils.cache.MIN_FILE_AGE_SECONDS", 0)
    path, options = Path("slides/a.tif"), ("--encoder", encoder)
    write_tissue(0)
    original_fingerprint = wsitool.info(cli("embed", path, *options).stdout.strip())["slide"][
        "fingerprint"
    ]
    write_tissue(1)
    assert "contents have changed" in cli("embed", path, *options).stderr
    assert (
        wsitool.info("features/a.features.safetensors")["slide"]["fingerprint"]
        == original_fingerprint
    )


def test_copied_or_moved_slide_stays_up_to_date(cli, encoder):
    options = "--encoder", encoder
    cli("embed", write_slide(Path("slides/a.tif")), *options)
    shutil.copytree("slides", "copy")
    shutil.move("slides", "moved")
    for directory in ("copy", "moved"):
        assert "1 up to date" in cli("embed", directory, *options).stderr


@pytest.mark.slow
def test_intact_copy_of_damaged_slide_is_recomputed(cli):
    path = write_slide(
        Path("a.tif"), make_tissue_image(2048, 1024, (0, 0, 2040, 1020)), downsamples=(1,)
    )
    intact_content = path.read_bytes()
    corrupt_tiles(path, [70])
    assert wsitool.info(cli("mask", path).stdout.strip())["damage"]
    path.write_bytes(intact_content)
    assert not wsitool.info(cli("mask", path).stdout.strip())["damage"]


def test_plain_images_remain_slides_after_one_is_processed(cli):
    for index in range(3):
        Image.fromarray(make_tissue_image(seed=index)).save(f"case{index}.jpg")
    cli("mask", "case0.jpg", "--slide-mpp", 0.5)
    assert "3 done" in cli("tile", ".", "--slide-mpp", 0.5).stderr


@pytest.mark.usefixtures("trained_model")
def test_overlong_or_non_utf8_file_name_fails_no_other_slide(cli):
    directory = os.fsdecode(b"r\xe9s")
    for name in (os.fsdecode(b"caf\xe9"), "x" * 235, "y" * 251, "z"):
        write_bag(f"{directory}/{name}.npy", make_features(len(name)))
    for _ in range(2):
        assert "name is too long" in cli("predict", directory, status=1).stderr
        assert read_prediction_table()["slide_id"].to_list() == ["café", "x" * 235, "z"]
    (record,) = Path("predictions").glob("*.failed.json")
    assert json.loads(record.read_text())["slide_id"] == "y" * 251


def test_train_accepts_repeated_names_in_class_directories(cli):
    names = [(label, index) for label in ("carcinoma", "luteal") for index in range(8)]
    for seed, (label, index) in enumerate(names):
        write_bag(f"fields/{label}/{index}.npy", make_features(seed, label == "luteal"))
    rows = "".join(f"fields\\{label}\\{index}.npy,{label}\n" for label, index in names)
    Path("labels.csv").write_text("slide_id,label\n" + rows)
    for labels in ("fields", "labels.csv"):
        run_train(cli, inputs=["fields"], labels=labels)  # the second run reuses the model
        splits = pl.read_parquet("model/run/splits.parquet")
        assert splits["slide_id", "label"].rows() == [
            (f"{label}__{index}", label) for label, index in names
        ]
