"""`wsitool train` on the sample cohort."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from sklearn import metrics

from tests.markers import mark_benchmarks
from tests.networks import FEATURE_ARCHITECTURES
from tests.privacy import find_secrets, read_cohort_ids
from wsitool.models.registry import ARCHITECTURES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("disable_cohort_repetition")]


@pytest.fixture
def run_train(cli, cohort):
    """Return a function that trains for two epochs, by default on the sample's features."""

    def run(*options, inputs=(cohort / "features",), labels=cohort / "labels.csv", **keywords):
        default_options = ["--set", "epochs=2"] + (
            [] if "--arch" in options else ["--arch", "abmil"]
        )
        return cli("train", *inputs, "--labels", labels, *default_options, *options, **keywords)

    return run


def read_model_json(directory="model"):
    return json.loads(Path(directory, "model.json").read_text())


def test_run_directory_contains_held_out_results(model):
    splits = pl.read_parquet(model / "run/splits.parquet")
    predictions = pl.read_parquet(model / "run/predictions.parquet")
    saved_metrics = json.loads((model / "run/metrics.json").read_text())
    assert predictions["slide_id"].to_list() == splits.filter(split="test")["slide_id"].to_list()
    assert len(list(model.glob("run/*.attention.parquet"))) == len(predictions) == 3
    assert len(pl.read_parquet(model / "run/history.parquet")) == 12
    y_true, y_pred = predictions["label"], predictions["prediction"]
    assert saved_metrics["accuracy"] == metrics.accuracy_score(y_true, y_pred) == 1
    assert saved_metrics["confusion"] == metrics.confusion_matrix(y_true, y_pred).tolist()


def test_model_files_contain_no_ids_or_paths(model, cohort, encoder):
    shared_names = "model.json", "model.safetensors", "README.md", ".gitignore"
    assert {path.name for path in model.iterdir()} == {*shared_names, "run"}
    ids = read_cohort_ids(cohort / "labels.csv")
    assert find_secrets([model / "run/splits.parquet"], ids) == ids
    secrets = [*ids, str(cohort.parent), encoder.parent.name]
    assert not find_secrets([model / name for name in shared_names], secrets)


@pytest.mark.parametrize(
    "arch", mark_benchmarks(FEATURE_ARCHITECTURES, ["megt", "clam-mb", "h2-mil"])
)
@pytest.mark.usefixtures("small_figures")
def test_architecture_runs_from_training_to_heatmap(cli, cohort, run_train, arch):
    result = run_train(
        "--arch", arch, *["--set", "width=32"] * (arch not in ("dsmil", "dsmil-lc", "remix"))
    )
    assert result.stdout == "model\n"
    assert all(word in result.stderr for word in ("accuracy", "recall", "F1", "AUC", "predicted"))
    assert read_model_json()["scales"] == [0.5, 2][: ARCHITECTURES[arch].scale_count]
    cli("heatmap", cohort / "features/sample-001.features.safetensors", "--as", "png")
    assert Path("heatmaps/sample-001.heatmap.png").exists()


def test_training_from_slides_embeds_into_work_directory(run_train, cohort, encoder):
    paths = "".join(f"{path}\n" for path in (cohort / "slides").iterdir())
    assert run_train("--encoder", encoder, inputs=["-"], stdin=paths).stdout == "model\n"
    assert len(list(Path("work").rglob("*.features.safetensors"))) == 15
    run_train("-o", "from-features")
    assert read_model_json() == read_model_json("from-features")
    assert read_model_json()["recipe"]["tiling"]["scales"] == [0.5]


def test_existing_model_is_replaced_only_with_force(run_train, cohort):
    run_train()
    original_model_json = read_model_json()
    assert "up to date" in run_train().stderr
    assert "seed is 0, not 1" in run_train("--seed", 1, status=1).stderr
    assert "architecture is abmil, not egt" in run_train("--arch", "egt", status=1).stderr
    changed_labels = (cohort / "labels.csv").read_text().replace(",low,", ",high,", 1)
    Path("changed.csv").write_text(changed_labels)
    assert "other slides, labels or splits" in run_train(labels="changed.csv", status=1).stderr
    assert read_model_json() == original_model_json
    run_train("--force")
    assert read_model_json() == original_model_json
    run_train("--seed", 1, "--force")
    assert read_model_json()["weights_sha256"] != original_model_json["weights_sha256"]
    assert len(list(Path("model/run").glob("*.attention.parquet"))) == 3


def test_missing_slide_requires_allow_missing(run_train, cohort):
    features = shutil.copytree(cohort / "features", Path("features"))
    (features / "sample-003.features.safetensors").unlink()
    assert "not among the inputs: sample-003" in run_train(inputs=[features], status=1).stderr
    (features / "sample-003.features.safetensors").write_bytes(b"junk")
    assert "no usable features: sample-003" in run_train(inputs=[features], status=1).stderr
    assert not Path("model").exists()
    run_train("--allow-missing", inputs=[features])
    assert len(pl.read_parquet("model/run/splits.parquet")) == 14


def test_duplicate_scan_across_patients_is_rejected(run_train, cohort):
    features = shutil.copytree(cohort / "features", Path("features"))
    shutil.copy(*(features / f"sample-00{index}.features.safetensors" for index in (0, 3)))
    assert "sample-003 are the same scan" in run_train(inputs=[features], status=1).stderr


def test_mixed_encoders_are_rejected(cli, run_train, cohort, make_encoder):
    features = shutil.copytree(cohort / "features", Path("features"))
    cli("embed", cohort / "slides/sample-000.tiff", "--encoder", make_encoder(1), "--force")
    stderr = run_train(inputs=[features], status=1).stderr
    assert (
        "sample-000.features.safetensors was made with different settings (encoder weights"
        in stderr
    )


def test_scale_option_selects_available_scale(run_train):
    run_train("--scale", 2)
    assert read_model_json()["scales"] == [2]
    assert "among the tiles' scales: 0.5 + 2" in run_train("--scale", 1, status=2).stderr
    assert "reads two scales" in run_train("--arch", "megt", "--scale", 2, status=2).stderr


def test_split_column_determines_splits(run_train, cohort):
    labels = pl.read_csv(cohort / "labels.csv").with_columns(
        label=pl.col("label").replace({"low": "cancer", "high": "cancer"}),
        split=pl.Series(["train"] * 9 + ["val"] * 6),
    )
    labels.write_csv("labels.csv")
    stderr = run_train("--positive", "cancer", labels="labels.csv").stderr
    assert "6 validation slides" in stderr
    assert "results are on the validation set" in stderr
    assert "recall: class cancer" in stderr
    assert pl.read_parquet("model/run/splits.parquet")["split"].equals(labels["split"])


def test_positive_option_requires_two_classes(run_train):
    assert "exactly two classes" in run_train("--positive", "low", status=2).stderr
