from dataclasses import asdict

import pytest

from wsitool.errors import UsageError
from wsitool.models.megt.settings import MegtSettings
from wsitool.models.registry import ARCHITECTURES
from wsitool.training.feature_trainer import FeatureTrainingSettings
from wsitool.training.overrides import apply_overrides
from wsitool.training.plan import get_default_settings


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_setting_can_be_set_from_text(arch):
    defaults = [ARCHITECTURES[arch].settings_class(), FeatureTrainingSettings()]
    texts = {name: str(value) for settings in defaults for name, value in asdict(settings).items()}
    assert len(texts) == sum(len(asdict(settings)) for settings in defaults)
    assert apply_overrides(texts, *defaults) == defaults


def test_overrides_are_parsed_into_matching_dataclass():
    overrides = {"k": "32", "prune": "False", "class_row": "Nystrom", "learning_rate": "2e-4"}
    assert apply_overrides(overrides, MegtSettings(), FeatureTrainingSettings()) == [
        MegtSettings(k=32, prune=False, class_row="nystrom"),
        FeatureTrainingSettings(learning_rate=2e-4),
    ]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("epoch", "3", "did you mean epochs"),
        ("k", "1.5", "k takes a whole number"),
        ("k", "0", "k must be at least 1, got 0"),
        ("prune", "maybe", "true or false"),
        ("class_row", "row", "exact or nystrom"),
        ("heads", "7", "multiple of heads"),
        ("learning_rate", "nan", "learning_rate must be above 0, got nan"),
    ],
)
def test_invalid_setting_raises_usage_error(name, value, message):
    with pytest.raises(UsageError, match=message):
        apply_overrides({name: value}, MegtSettings(), FeatureTrainingSettings())


@pytest.mark.parametrize(
    ("arch", "overrides", "learning_rate", "tile_fraction"),
    [
        ("egt", {}, 1e-3, 0.25),
        ("megt", {}, 3e-4, 1),
        ("megt", {"schedule": "batched", "tile_share": 0.5}, 3e-4, 0.5),
        ("megt", {"schedule": "paper"}, 1e-4, 1),
    ],
)
def test_training_defaults_depend_on_architecture_and_schedule(
    arch, overrides, learning_rate, tile_fraction
):
    _, training = apply_overrides(overrides, *get_default_settings(ARCHITECTURES[arch]))
    assert (training.learning_rate, training.tile_share) == (learning_rate, tile_fraction)
