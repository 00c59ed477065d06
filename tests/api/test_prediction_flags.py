"""The flags `unfamiliar` (out of distribution) and `uncertain`."""

from pathlib import Path

import polars as pl
import pytest

import wsitool
from tests.planted import TARGET
from tests.slide_files import make_tissue_image, write_slide
from wsitool.inference.predictors import FULL_MODEL, PredictorOutput
from wsitool.inference.slide_predictor import aggregate_predictions
from wsitool.targets.registry import Targets


def test_only_out_of_distribution_slide_is_flagged_unfamiliar(cli, model, encoder):
    write_slide(Path("other.tif"), make_tissue_image()[..., ::-1].copy())
    wsitool.sample("new", slides=3, seed=5)
    inputs = "other.tif", "new/slides"
    result = cli("predict", *inputs, "--model", model, "--encoder-weights", encoder)
    flags = pl.read_parquet("predictions/predictions.parquet")["flags"]
    assert flags.str.contains("unfamiliar").to_list() == [True, False, False, False]
    assert "other: Unfamiliar" in result.stderr


@pytest.mark.parametrize(
    ("member_probabilities", "screen_probability", "expected_flags"),
    [
        ([0.9, 0.8], None, []),
        ([0.6], None, ["uncertain"]),
        ([1, 1, 0.4], None, ["uncertain"]),
        ([0.1], 0.9, ["uncertain"]),
        ([0.1], 0.2, []),
    ],
)
def test_low_confidence_or_disagreement_is_flagged_uncertain(
    member_probabilities, screen_probability, expected_flags
):
    scores = [{FULL_MODEL: [{"p_benign": 1 - p, "p_cancer": p}]} for p in member_probabilities]
    output = PredictorOutput(scores, 0, [], [], None, {}, screen_probability)
    assert aggregate_predictions(output, Targets((TARGET,)), {}).flags == expected_flags
