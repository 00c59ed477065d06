"""Reuse of a finished run: its splits, its held-out attention tables, and its directory."""

import shutil
from pathlib import Path

import polars as pl
import pytest

import wsitool
from tests.bags import read_prediction_table, run_train, write_cohort, write_labels
from tests.slide_files import make_tissue_image, write_slide

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")


def test_splits_from_rejects_new_patients_of_grouped_folds(cli):
    write_cohort(), write_labels(site=lambda index: index // 6)
    pl.read_csv("labels.csv").head(22).write_csv("fewer.csv")
    run_train(cli, "--folds=2", "--group-column=site", "-o", "earlier", labels="fewer.csv")
    assert "held-out site" in run_train(cli, "--splits-from=earlier", status=1).stderr


@pytest.mark.slow
def test_heatmap_reuses_out_of_fold_prediction(cli):
    write_cohort(suffix=".h5"), write_labels()
    run_train(cli, "--folds", 2)
    slide = write_slide(Path("s1.tif"), make_tissue_image(800, 1100, (0, 0, 768, 1020)))
    inputs = "model/run/s1.attention.parquet", "features/s1.h5", slide
    info = wsitool.info(cli("heatmap", *inputs, "--model", "model", "--as=geojson").stdout.strip())
    expected = read_prediction_table("model/run").filter(slide_id="s1")["p_tumour"][0]
    assert info["prediction"]["probabilities"]["tumour"] == expected
    assert info["slide"]["width"] == 800


def test_retraining_keeps_user_copies_of_outputs(cli):
    write_cohort(), write_labels()
    run_train(cli)
    copies = Path("model/run/backup.attention.parquet"), Path("model/member1.model.safetensors")
    shutil.copy2(next(Path("model/run").glob("*.attention.parquet")), copies[0])
    shutil.copy2("model/model.safetensors", copies[1])
    run_train(cli, "--force", "--seed=1")
    assert all(path.exists() for path in copies)
