"""Reruns skip current outputs, recompute stale ones, and never overwrite expensive ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

from tests.slide_files import make_tissue_image, write_slide
from wsitool.artifacts.failures import FailureCode, read_failure


@pytest.fixture
def slide():
    return write_slide(Path("slides/a.tif"))


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*")}


def change_pixels(slide):
    write_slide(slide, make_tissue_image(seed=1))


@pytest.mark.parametrize("step", ["mask", "tile", "embed", "predict", "heatmap"])
def test_rerun_recomputes_only_after_slide_change_or_output_damage(
    cli, slide, encoder, model, step
):
    model_options = ["--model", model, "--encoder-weights", encoder]
    options = {
        "embed": ["--encoder", encoder],
        "predict": model_options,
        "heatmap": [*model_options, "--as", "geojson,html"],
    }
    command = [step, slide, "-o", "out", *options.get(step, [])]
    first_result, initial_mtimes = cli(*command), read_modification_times("out")
    second_result = cli(*command)
    assert second_result.stdout == first_result.stdout
    assert "0 done, 1 up to date" in second_result.stderr
    summary_files = {Path("out/predictions.parquet"): 0, Path("out/index.html"): 0}
    assert read_modification_times("out") | summary_files == initial_mtimes | summary_files

    change_pixels(slide)
    assert "the slide's contents have changed" in cli(*command).stderr
    for path in Path("out").glob("a.*"):
        path.write_bytes(path.read_bytes()[:40])
    assert "it is damaged" in cli(*command).stderr
    assert "1 up to date" in cli(*command).stderr


def test_recipe_change_recomputes_tiles_and_logs_reason(cli, slide):
    cli("tile", slide)
    assert "tiling size is 299, not 128" in cli("tile", slide, "--size", 128).stderr
    result = cli("tile", slide, "--size", 128, "--min-area", 0)
    assert "mask min_area is 0.01, not 0" in result.stderr
    result = cli("tile", slide, "--size", 128, "--min-area", 0, "--slide-mpp", 0.25)
    assert "slide mpp is 0.5, not 0.25" in result.stderr
    assert "--slide-mpp 0.25 replaces the stated 0.5" in result.stderr
    assert pl.read_parquet("tiles/a.tiles.parquet")["size"][0] == 256


@pytest.mark.slow
def test_features_of_another_recipe_are_replaced_only_with_force(cli, slide, encoder, make_encoder):
    cli("embed", slide, "--encoder", encoder)
    features, other_encoder = Path("features/a.features.safetensors"), make_encoder(1)
    original_content = features.read_bytes()
    assert "1 up to date" in cli("embed", slide, "--encoder", encoder, "--precision", "bf16").stderr
    result = cli("embed", slide, "--encoder", other_encoder, status=1)
    assert "encoder weights_sha256 is" in result.stderr
    assert "--force" in result.stderr
    failure = read_failure(Path("features/a.features.failed.json"))
    assert failure.code is FailureCode.OVERWRITE_REFUSED
    assert features.read_bytes() == original_content
    cli("embed", slide, "--encoder", other_encoder, "--force")
    assert features.read_bytes() != original_content


def test_input_with_another_recipe_is_rejected(cli, slide, encoder):
    cli("tile", slide)
    result = cli("embed", "tiles", "--encoder", encoder, "--size", 128, status=1)
    assert "tiling size is 299, not 128" in result.stderr


def test_input_of_a_changed_slide_is_not_used(cli, slide):
    cli("mask", slide)
    change_pixels(slide)
    stderr = cli("tile", "masks", status=1).stderr
    assert f"is stale for {slide.absolute()} (the slide's contents have changed)" in stderr
    assert "starting from the slide" in cli("tile", ".").stderr


def test_missing_preview_is_recomputed(cli, slide):
    cli("mask", slide)
    Path("masks/a.mask.png").unlink()
    assert "preview is missing" in cli("mask", slide).stderr


def test_tile_images_follow_the_tile_table(cli, slide):
    cli("tile", slide)
    assert "images are missing" in cli("tile", slide, "--images").stderr
    assert "1 up to date" in cli("tile", slide, "--images").stderr
    Path("tiles/a.tiles/notes.txt").write_text("a user's file")
    cli("tile", slide, "--size", 200)
    names = {path.name for path in Path("tiles/a.tiles").rglob("*") if path.is_file()}
    assert names == {"notes.txt", ".wsitool-manifest"}


def test_newer_format_is_neither_read_nor_replaced(cli, slide):
    path = Path("masks/a.mask.safetensors")
    path.parent.mkdir()
    metadata = {"wsitool": json.dumps({"format_version": 99})}
    safetensors.numpy.save_file({"mask": np.ones((2, 2), bool)}, path, metadata)
    original_content = path.read_bytes()
    for command in (["mask", slide], ["tile", path]):
        assert "upgrade wsitool" in cli(*command, status=1).stderr
    assert path.read_bytes() == original_content


def test_slides_are_located_after_a_move(cli, slide):
    cli("mask", slide)
    Path("moved").mkdir()
    for directory in ("slides", "masks"):
        shutil.move(directory, "moved")
    cli("tile", "moved/masks", "--images", "-o", "together")
    shutil.move("moved/slides", "elsewhere")
    assert "no longer at" in cli("tile", "moved/masks", "--images", status=1).stderr
    cli("tile", "moved/masks", "elsewhere", "--images")


def test_failed_write_leaves_only_the_old_file(cli, slide, encoder, monkeypatch):
    cli("embed", slide, "--encoder", encoder)
    original_content = Path("features/a.features.safetensors").read_bytes()
    change_pixels(slide)

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    assert "No space left" in cli("embed", slide, "--encoder", encoder, status=1).stderr
    assert [path.read_bytes() for path in Path("features").glob("*a.*")] == [original_content]
