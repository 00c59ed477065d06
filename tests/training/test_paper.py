"""`train --paper`."""

import json
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

from wsitool.models.megt.settings import MegtSettings
from wsitool.models.papers import PAPERS, get_paper
from wsitool.models.registry import ARCHITECTURES
from wsitool.training.overrides import apply_overrides
from wsitool.training.plan import get_default_settings


def get_paper_settings(arch):
    return apply_overrides(get_paper(arch).settings, *get_default_settings(ARCHITECTURES[arch]))


def write_feature_cohort(slide_count=12):
    """Write `features/` and `labels.csv`, with 5 tiles of 6 features for each slide."""
    Path("features").mkdir()
    rng = np.random.default_rng(0)
    for index in range(slide_count):
        np.save(f"features/s{index}.npy", rng.normal(index % 2, size=(5, 6)).astype(np.float32))
    rows = "".join(f"s{index},{'ab'[index % 2]}\n" for index in range(slide_count))
    Path("labels.csv").write_text(f"slide_id,label\n{rows}")


@pytest.mark.parametrize("arch", PAPERS)
def test_paper_table_holds_valid_settings(arch):
    network, training = get_paper_settings(arch)
    assert PAPERS[arch].settings.items() <= (vars(network) | vars(training)).items()


@pytest.mark.parametrize("arch", ["megt", "egt", "abmil", "h2-mil"])
def test_paper_training_matches_megt_section_iv_c(arch):
    training = get_paper_settings(arch)[1]
    assert (training.learning_rate, training.weight_decay, training.batch) == (1e-4, 1e-5, 1)
    assert (training.epochs, training.patience) == (150, 30)
    assert (training.tile_share, training.opening_share) == (1, 1)
    extensions = "class_weights", "standardize", "averaging", "label_smoothing", "feature_dropout"
    assert not any(getattr(training, name) for name in extensions)


@pytest.mark.parametrize("arch", ["two-stage", "one-stage"])
def test_paper_grader_matches_prostate_section_4_2(arch):
    network, training = get_paper_settings(arch)
    assert astuple(network) == ("flattened", 64, 1024, 512, 0.5, 0)
    assert (training.screen_frozen_epochs, training.grade_frozen_epochs) == (10, 5)
    assert (training.epochs, training.plateau, training.pretrain_batch) == (90, 10, 50)
    assert (training.learning_rate, training.backbone_rate) == (1e-4, 1e-5)
    extensions = (
        "class_weights",
        "ordinal_loss",
        "median_class",
        "averaging",
        "channel_dropout",
        "shuffle_maps",
    )
    assert not any(getattr(training, name) for name in extensions)
    assert training.best_epoch == "accuracy"


def test_paper_megt_disables_every_extension():
    assert get_paper_settings("megt")[0] == MegtSettings(
        class_row="nystrom",
        exact_ratio=1,
        residual_gain=1,
        query_gain=1,
        branch_loss=0,
        alignment_loss=0,
    )


@pytest.mark.slow
def test_model_records_paper_and_overridden_settings(cli):
    write_feature_cohort()
    settings = "--set=epochs=1", "--set=width=16", "--set=graph_width=8", "--set=batch=1"
    cli("train", "features", "--labels=labels.csv", "--arch=egt", "--paper", *settings)
    info = json.loads(Path("model/model.json").read_text())
    changed_names = ["width", "graph_width", "epochs"]
    assert info["paper"] == {"citation": "Ding et al. (2023)", "changed": changed_names}
    assert (info["settings"]["width"], info["settings"]["class_row"]) == (16, "nystrom")
    assert (info["training"]["epochs"], info["training"]["class_weights"]) == (1, False)
    result = cli("train", "features", "--labels=labels.csv", "--arch=egt", *settings, status=1)
    assert "class_row is nystrom, not exact" in " ".join(result.stderr.split())
