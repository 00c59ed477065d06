import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import shapely

import wsitool
from tests.slide_files import write_slide


@pytest.fixture(autouse=True)
def _set_model_variable(model, monkeypatch, _use_temporary_directory):
    monkeypatch.setenv("WSITOOL_MODEL", str(model))


def get_features_path(cohort, index):
    return cohort / f"features/sample-{index:03}.features.safetensors"


def test_predictions_agree_from_slides_features_and_training(cohort, encoder, model):
    held_out_table = pl.read_parquet(model / "run/predictions.parquet")
    slides = [cohort / f"slides/{name}.tiff" for name in held_out_table["slide_id"]]
    from_slides = wsitool.predict(slides, encoder_weights=encoder).table
    from_features = wsitool.predict(cohort / "features", "other").table
    for table in (from_slides, from_features.join(held_out_table, "slide_id", "semi")):
        np.testing.assert_allclose(
            table.select("^p_.*$"), held_out_table.select("^p_.*$"), atol=1e-5
        )


def test_attention_table_covers_pruned_tiles_and_peaks_in_the_lesion(cohort):
    (path,) = wsitool.predict(get_features_path(cohort, 2)).artifacts.values()
    rows = pl.read_parquet(path)
    columns = ["mpp", "x", "y", "size", "tissue", "attention", "kept", "raw_attention"]
    assert rows.columns == columns
    fine_rows = rows.filter(mpp=0.5)
    assert fine_rows["kept"].sum() == 8 < len(fine_rows)
    assert fine_rows["attention"].min() > 0
    assert rows.group_by("mpp").sum()["attention"].to_list() == pytest.approx([1, 1])
    lesion = shapely.from_geojson((cohort / "lesions/sample-002.geojson").read_text())
    x, y, size = fine_rows.sort("attention")["x", "y", "size"].row(-1)
    assert lesion.intersects(shapely.box(x, y, x + size, y + size))


def test_synthetic_model_warns_on_every_run(cli, cohort):
    for _ in range(2):
        result = cli("predict", get_features_path(cohort, 0))
        assert "trained on synthetic slides" in result.stderr
        assert "synthetic-model" in result.stdout
    result = cli("heatmap", get_features_path(cohort, 0), "--as", "geojson")
    assert "trained on synthetic slides" in result.stderr


def test_summary_accumulates_runs_of_one_model(cli, cohort, disable_cohort_repetition):
    def read_summary():
        return pl.read_parquet("predictions/predictions.parquet")

    cli("predict", get_features_path(cohort, 0), "--no-summary")
    assert not Path("predictions/predictions.parquet").exists()
    (printed_row,) = json.loads(
        cli("predict", get_features_path(cohort, 1), "--format", "json").stdout
    )
    assert read_summary()["slide_id"].to_list() == ["sample-000", "sample-001"]
    assert read_summary().row(1, named=True) == printed_row
    columns = ["slide_id", "prediction", "p_benign", "p_low", "p_high", "flags", "model"]
    assert list(printed_row) == columns

    wsitool.train(cohort / "features", cohort / "labels.csv", arch="abmil", set={"epochs": 1})
    result = cli("predict", get_features_path(cohort, 1), "--model", "model")
    assert "another model predicted: sample-000" in result.stderr
    assert read_summary()["model"].str.starts_with("abmil-").to_list() == [True]
    result = cli("heatmap", "predictions", "--model", "model", "--as", "geojson", status=1)
    assert "was predicted by model megt-" in result.stderr


def test_failed_slide_loses_its_earlier_row(cli, encoder):
    slide = write_slide(Path("a.tif"))
    cli("predict", slide, "--encoder-weights", encoder)
    slide.write_bytes(b"")
    cli("predict", slide, "--encoder-weights", encoder, status=1)
    assert pl.read_parquet("predictions/predictions.parquet").is_empty()


def test_inputs_that_contradict_the_model_recipe_are_rejected(cli, encoder, make_encoder):
    slide = write_slide(Path("a.tif"))
    cli("embed", slide, "--encoder", encoder, "--mpp", 0.5)
    assert "tiling scales is 0.5, not 0.5 + 2" in cli("predict", "features", status=1).stderr
    assert "contradict the model's settings" in cli("predict", slide, "--size", 64, status=2).stderr
    assert "--encoder-weights" in cli("predict", slide, status=1).stderr
    result = cli("predict", slide, "--encoder-weights", make_encoder(1), status=1)
    assert "is not the encoder in the recipe" in result.stderr


def test_missing_or_damaged_model_is_reported(cli, cohort, model, monkeypatch):
    monkeypatch.delenv("WSITOOL_MODEL")
    assert "wsitool train" in cli("predict", get_features_path(cohort, 0), status=1).stderr
    weights = shutil.copytree(model, Path("model")) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    assert "is missing, damaged" in cli("predict", cohort / "features", status=1).stderr


@pytest.mark.usefixtures("small_figures")
def test_markup_in_slide_id_is_treated_as_text(cli, encoder):
    name = r"=[bold]$\frac$:smile:"
    slide = write_slide(Path(f"{name}.tif"))
    assert name in cli("predict", slide, "--encoder-weights", encoder).stdout
    assert f"\n'{name}," in cli("predict", slide, "--format", "csv").stdout
    assert cli("heatmap", "predictions", "--as", "png").stdout == f"heatmaps/{name}.heatmap.png\n"


def test_heatmap_is_recomputed_for_another_scale_or_map(cli, cohort):
    command = "heatmap", get_features_path(cohort, 1), "--as", "geojson"
    cli(*command)
    assert "making heatmaps/" in cli(*command, "--scale", 2).stderr
    assert "map is default, not attention" in cli(*command, "--map", "attention").stderr


def test_heatmap_rejects_scale_or_map_that_the_model_lacks(cli, cohort):
    command = "heatmap", get_features_path(cohort, 1)
    assert "only default, attention" in cli(*command, "--map", "x", status=1).stderr
    assert "0.5 + 2 mpp" in cli(*command, "--scale", 1, status=1).stderr
