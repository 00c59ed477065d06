"""Cross-validation and ensembles, and their results in `evaluate`."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from sklearn import metrics

import wsitool
from wsitool.artifacts.header import read_header
from wsitool.artifacts.tensors import read_features
from wsitool.inference.model import Model
from wsitool.inference.network import LoadedNetwork, to_bags
from wsitool.models.base import Bag, run_inference

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("disable_cohort_repetition")]


@pytest.fixture(scope="module")
def study(tmp_path_factory, cli):
    """Train two architectures on 90 slides of 45 patients, in three folds grouped by site."""
    directory, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    (directory / "features").mkdir()
    rows = []
    for index in range(90):
        patient, is_tumor = index // 2, index // 2 % 3 == 0
        np.save(directory / f"features/s{index}.npy", rng.normal(0.5 * is_tumor, 1, (6, 8)))
        label, split = "tumour" if is_tumor else "normal", "test" if patient >= 36 else "train"
        rows.append((f"s{index}", f"p{patient}", label, f"site{patient // 4}", patient % 2, split))
    columns = ["slide_id", "patient_id", "label", "site", "patient_parity", "split"]
    pl.DataFrame(rows, columns, orient="row").write_csv(directory / "labels.csv")
    options = (
        "--arch",
        "mean,abmil",
        "--folds",
        3,
        "--group-column",
        "site",
        "-o",
        directory / "model",
    )
    stderr = run_train(cli, directory, *options, "--set", "attention_width=8").stderr
    assert "folds, mean±SD" in stderr
    assert "Results on 18 test slides" in stderr
    return directory


def compute_probabilities(model, logits):
    (target,) = model.targets
    return (logits / target.temperature + torch.tensor(target.offsets)).softmax(0)


def run_member(model, bags):
    network = LoadedNetwork(model.info, model.load_weights(model.info), "cpu")
    return run_inference(network.module, bags)


def run_train(cli, directory, *options, **cli_keywords):
    settings = "--set", "epochs=4", "--set", "width=16", "--set", "learning_rate=3e-3"
    common_options = (
        "--labels",
        directory / "labels.csv",
        "--work-dir",
        directory / "work",
        *settings,
    )
    return cli("train", directory / "features", *common_options, *options, **cli_keywords)


def test_architectures_share_folds(study):
    mean_splits = pl.read_parquet(study / "model/mean/run/splits.parquet")
    assert mean_splits.equals(pl.read_parquet(study / "model/abmil/run/splits.parquet"))


def test_folds_keep_sites_and_patients_together(study):
    splits = pl.read_parquet(study / "model/mean/run/splits.parquet")
    splits = splits.join(pl.read_csv(study / "labels.csv")["slide_id", "site"], "slide_id")
    oof_rows = splits.filter(split="oof")
    assert sorted(oof_rows["slide_id"]) == sorted(f"s{index}" for index in range(72))
    assert oof_rows["site", "fold"].n_unique() == 9
    assert splits["patient_id", "fold", "split"].n_unique() == 45 * 3
    test_rows = splits.filter(split="test")
    assert test_rows["slide_id"].n_unique() * 3 == len(test_rows) == 54
    assert set(splits.filter(split="val")["fold"]) == {"0", "1", "2"}


def test_out_of_fold_slides_are_scored_by_their_fold(study):
    model, run_directory = Model.open(study / "model/abmil"), study / "model/abmil/run"
    rows = pl.read_parquet(run_directory / "predictions.parquet")
    for fold_index, fold in enumerate(model.members):
        assert set(rows.filter(fold=str(fold_index))["model"]) == {
            fold.restore_fold_calibration().info.id
        }
    oof_rows, report = (
        rows.filter(split="oof"),
        json.loads((run_directory / "metrics.json").read_text()),
    )
    assert report["auc"] == pytest.approx(
        metrics.roc_auc_score(oof_rows["label"], oof_rows["p_tumour"])
    )
    assert report["auc"] > 0.8


def test_new_slide_is_scored_by_mean_of_folds(study):
    model = Model.open(study / "model/abmil")
    bags = [Bag(torch.from_numpy(np.load(study / "features/s80.npy")).float(), torch.zeros(6, 2))]
    outputs = [run_member(fold, bags) for fold in model.members]
    probabilities = [
        compute_probabilities(fold, output.logits)[1]
        for output, fold in zip(outputs, model.members, strict=True)
    ]
    run = wsitool.predict(study / "features/s80.npy", model=model.directory)
    assert run.table["p_tumour"][0] == pytest.approx(np.mean(probabilities), abs=1e-6)
    mean_map = np.mean([output.maps[0]["attention"] for output in outputs], axis=0)
    np.testing.assert_allclose(
        pl.read_parquet(run.artifacts["s80"])["raw_attention"], mean_map, atol=1e-6
    )


def test_fold_column_model_is_reused_until_forced(cli, study):
    options = "--arch", "max", "--where", "site=site0,site1,site2,site3,site4"
    run_train(cli, study, *options, "--folds", "patient_parity")
    oof_rows = pl.read_parquet("model/run/predictions.parquet").filter(split="oof")
    assert len(oof_rows) == 40
    pairs = oof_rows["patient_id", "fold"].rows()
    assert all(int(patient[1:]) % 2 == int(fold) for patient, fold in pairs)
    assert (
        "model is up to date" in run_train(cli, study, *options, "--folds", "patient_parity").stderr
    )
    assert "as 2 networks, not 3" in run_train(cli, study, *options, "--folds", 3, status=1).stderr
    run_train(cli, study, *options, "--force")
    assert [path.name for path in Path("model").glob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--folds", "slide_id"], 1, "patients in more than one fold"),
        (["--folds", "absent"], 1, "no column 'absent'"),
        (["--folds", 1], 2, "between 2 and 20"),
        (["--folds", 10, "--group-column", "site"], 1, "too few patients or groups"),
        (["--group-column", "site"], 2, "needs a number of folds"),
    ],
)
def test_invalid_folds_are_rejected(cli, study, options, status, message):
    assert message in run_train(cli, study, "--arch", "mean", *options, status=status).stderr


def test_evaluate_compares_cross_validated_models(cli, study):
    options = "--labels", study / "labels.csv", "--by", "patient_parity", "--positive", "tumour"
    table = pl.DataFrame(
        json.loads(cli("evaluate", study / "model", *options, "--format", "json").stdout),
        infer_schema_length=None,
    )
    assert (table["low"] <= table["high"]).all()
    assert set(table.filter(group="all", unit="slides")["count"]) == {72, 18}
    table = table.filter(~pl.col("predictions").str.contains("(test)", literal=True))
    recalls = table.filter(metric="recall", group="all", unit="slides")
    abmil_recall, mean_recall, difference = recalls["value"]
    rows = pl.read_parquet(study / "model/abmil/run/predictions.parquet").filter(split="oof")
    assert abmil_recall == pytest.approx(
        metrics.recall_score(rows["label"], rows["prediction"], pos_label="tumour")
    )
    assert difference == pytest.approx(mean_recall - abmil_recall)
    assert table.filter(metric="auc")["count"].to_list() == [72, 36, 36, 36] * 2 + [72]
    patients = pl.read_parquet("evaluation/patients.parquet").filter(patient_id="p0")
    assert patients["p_tumour"][0] == pytest.approx(rows.filter(patient_id="p0")["p_tumour"].mean())
    for name in ("roc", "confusion", "reliability", "training"):
        assert Image.open(f"evaluation/{name}.png").width > 1000


@pytest.mark.usefixtures("skip_report")
def test_evaluate_prints_differences_between_models(cli, study):
    assert "minus" in cli("evaluate", study / "model", "--labels", study / "labels.csv").stdout


@pytest.mark.usefixtures("skip_figures")
def test_evaluate_excludes_training_patients_by_default(cli, study):
    cli("predict", study / "features", "--model", study / "model/mean")
    arguments = "evaluate", "predictions", "--labels", study / "labels.csv"
    result = cli(*arguments)
    assert "all: 18 slides" in result.stdout
    assert "trained on their patients" in result.stderr
    assert "all: 90 slides" in cli(*arguments, "--allow-trained").stdout
    Path("predictions/s80.attention.parquet").unlink()
    cli("predict", study / "features/s81.npy", "--model", study / "model/mean")
    assert "no prediction in predictions: s80" in cli(*arguments, status=1).stderr
    assert "all: 17 slides" in cli(*arguments, "--allow-missing").stdout


@pytest.mark.parametrize("folds", [pytest.param(None, marks=pytest.mark.benchmark), 2])
@pytest.mark.usefixtures("skip_figures")
def test_ensemble_members_share_only_held_out_slides(cohort, folds):
    options = {"arch": "mean", "set": {"epochs": 1}, "folds": folds, "ensemble": 3}
    report = wsitool.train(cohort / "features", cohort / "labels.csv", **options).report
    model, splits = Model.open("model"), pl.read_parquet("model/run/splits.parquet")
    assert [member.info.seed for member in model.members] == [0, 1, 2] * (folds or 1)
    first_fold = splits.filter(pl.col("fold").is_null() | (pl.col("fold") == "0"))
    held_out_ids, val_ids = (
        first_fold.filter(split=split).group_by("member").agg(pl.col("slide_id").sort())["slide_id"]
        for split in (report.split, "val")
    )
    assert (held_out_ids.n_unique(), val_ids.n_unique() > 1) == (1, True)

    row = pl.read_parquet("model/run/predictions.parquet").filter(slide_id=held_out_ids[0][0])
    features = cohort / f"features/{held_out_ids[0][0]}.features.safetensors"
    bags = to_bags(read_features(features, read_header(features), [0.5]))
    probabilities = [
        compute_probabilities(member.restore_fold_calibration(), run_member(member, bags).logits)[0]
        for member in model.members[:3]
    ]
    assert row["p_benign"].to_list() == pytest.approx([np.mean(probabilities)], abs=1e-6)
    wsitool.evaluate("model", cohort / "labels.csv")
