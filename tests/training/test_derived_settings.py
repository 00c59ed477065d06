"""The settings that EGT derives from its training cohort."""

from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from tests.evaluation.report.studies import make_model
from tests.networks import make_examples
from tests.training.test_paper import write_feature_cohort
from wsitool.artifacts.model import read_model_info
from wsitool.models.megt.settings import EgtSettings
from wsitool.training import derived_settings
from wsitool.training.derived_settings import derive_settings, list_derived_names
from wsitool.training.sampling import RARE_FRACTION, SubBagSampler


def make_egt_info(fixed_names=(), **training):
    info = replace(
        make_model(training=training, architecture="egt"), settings=asdict(EgtSettings())
    )
    return replace(info, derived=list_derived_names(info, fixed_names))


@pytest.mark.parametrize(
    ("bag_count", "tile_count", "expected"),
    [(200, 64, (256, 4)), (199, 64, (512, 16)), (200, 65, (512, 16))],
)
def test_only_many_small_bags_change_defaults(bag_count, tile_count, expected):
    info = derive_settings(make_egt_info(), make_examples("egt", range(bag_count), tile_count))
    assert (info.settings["width"], info.training["min_sub_bag"]) == expected


def test_fixed_setting_is_not_derived():
    info = derive_settings(make_egt_info(["width"]), make_examples("egt", range(200), 8))
    assert (info.settings["width"], info.settings["heads"]) == (512, 4)


def test_paper_schedule_derives_no_setting():
    assert make_egt_info(schedule="paper").derived == []


def test_no_tile_is_in_every_tiny_sub_bag():
    examples = make_examples("egt", [1], tile_count=40)
    (example,) = SubBagSampler(examples, torch.ones(1, 12), 4).build_examples(1 / 64, RARE_FRACTION)
    samples = []
    for seed in range(8):
        torch.manual_seed(seed)
        samples.append(set(example.load_bags()[0].features[:, 0].tolist()))
    assert {len(sample) for sample in samples} == {4}
    assert not set.intersection(*samples)


@pytest.mark.slow
@pytest.mark.usefixtures("disable_cohort_repetition")
def test_rerun_distinguishes_derived_from_explicit_setting(cli, monkeypatch):
    monkeypatch.setattr(derived_settings, "MIN_BAG_COUNT", 4)
    write_feature_cohort()
    command = "train", "features", "--labels=labels.csv", "--arch=egt", "--set=epochs=1"
    cli(*command)
    assert read_model_info(Path("model")).settings["width"] == 256
    assert "up to date" in cli(*command).stderr
    message = " ".join(cli(*command, "--set=width=512", status=1).stderr.split())
    assert "width is derived from the cohort, not 512" in message
    cli(*command, "--init=model", "-o", "tuned")
    assert read_model_info(Path("tuned")).settings["width"] == 256
