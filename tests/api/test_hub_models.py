"""Published models, loaded offline from the cache of huggingface_hub."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from tests.bags import write_cohort, write_labels
from tests.slide_files import write_slide
from wsitool.encoders.network import build_timm_model
from wsitool.errors import SetupError

COMMIT = "1234567890" * 4


@pytest.fixture
def hub_snapshot(model, monkeypatch):
    """Return the cached snapshot of lab/grader, which consists of symlinks to blobs."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = Path("hub/models--lab--grader")
    shutil.copytree(model, repository / "blobs", ignore=shutil.ignore_patterns("run"))
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    for blob in (repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    return snapshot


def test_hub_model_predicts_same_as_local_directory(cli, hub_snapshot, model, encoder, monkeypatch):
    command = "predict", write_slide(Path("a.tif")), "--encoder-weights", encoder, "--format", "csv"
    expected = cli(*command, "--model", model, "-o", "local").stdout
    assert cli(*command, "--model", "hf-hub:lab/grader").stdout == expected
    monkeypatch.setenv("WSITOOL_MODEL", f"hf-hub:lab/grader@{COMMIT}")
    assert cli(*command).stdout == expected
    assert "megt" in cli("info", "hf-hub:lab/grader").stdout


def test_missing_or_incomplete_model_error_gives_remedy(cli, hub_snapshot):
    command = "predict", write_slide(Path("a.tif")), "--model"
    assert "point --model at a local copy" in cli(*command, "hf-hub:lab/other", status=1).stderr
    assert "is not a branch" in cli(*command, "hf-hub:lab/grader@../x", status=1).stderr
    (hub_snapshot / "model.safetensors").unlink()
    assert "with wsitool's weights" in cli(*command, "hf-hub:lab/grader", status=1).stderr


@pytest.mark.parametrize("field", ["hub_id", "revision"])
def test_hub_model_cannot_name_local_path_as_encoder(cli, hub_snapshot, encoder, field):
    description = json.loads((hub_snapshot / "model.json").read_text())
    description["recipe"]["encoder"] |= {"hub_id": "lab/grader", field: str(encoder)}
    (hub_snapshot / "model.json").write_text(json.dumps(description))
    command = "predict", write_slide(Path("a.tif")), "--model", "hf-hub:lab/grader"
    stderr = cli(*command, status=2 if field == "hub_id" else 1).stderr
    assert ("nor a hub id" if field == "hub_id" else "is not a branch") in stderr


@pytest.mark.parametrize(
    "config",
    [
        {"architecture": "local-dir:elsewhere"},
        {"architecture": "hf-hub:lab/other"},
        {"architecture": "resnet18", "model_args": {"checkpoint_path": "elsewhere.pth"}},
        {"architecture": "resnet18", "model_args": {"pretrained": True}},
        {"architecture": "resnet18", "model_args": {"pretrained_cfg": {"file": "elsewhere.pth"}}},
    ],
)
def test_backbone_config_cannot_make_timm_load_files(config):
    with pytest.raises(SetupError, match="may name a timm architecture and its sizes"):
        build_timm_model(config, {})


def test_drop_path_rate_is_not_treated_as_path():
    config = {"architecture": "test_resnet", "model_args": {"drop_path_rate": 0.1}}
    assert build_timm_model(config, {}).num_classes == 0


@pytest.mark.slow
@pytest.mark.usefixtures("disable_cohort_repetition")
def test_model_card_has_results_without_identifiers(cli, cohort):
    labels = (cohort / "labels.csv").read_text().replace("low", "<b>[x](y)")
    Path("labels.csv").write_text(labels)
    command = "train", cohort / "features", "--labels", "labels.csv", "--arch", "mean"
    cli(*command, "--set", "epochs=1")
    card, metrics = Path("model/README.md"), json.loads(Path("model/run/metrics.json").read_text())
    assert huggingface_hub.ModelCard.load(card).data.library_name == "wsitool"
    assert f"| accuracy | {metrics['accuracy']:.3f} |" in card.read_text()
    assert not any(text in card.read_text() for text in ("sample-0", str(cohort), "<b>", "[x]"))
    assert Path("model/.gitignore").read_text() == "run/\n"


@pytest.mark.usefixtures("disable_cohort_repetition")
def test_retraining_preserves_user_text_in_model_card(cli):
    command = "train", write_cohort(count=12), "--labels", write_labels(count=12), "--arch", "mean"
    cli(*command, "--set", "epochs=1")
    card, metrics = Path("model/README.md"), json.loads(Path("model/run/metrics.json").read_text())
    assert metrics["model"] in card.read_text()
    card.write_text(card.read_text() + "Scanned in 2026.")
    cli(*command, "--set", "epochs=2", "--force")
    assert card.read_text().endswith("Scanned in 2026.")
    assert metrics["model"] not in card.read_text()
    card.write_text("Custom text")
    assert "move it to get a new model card" in cli(*command, "--set", "epochs=2").stderr
    assert card.read_text() == "Custom text"
