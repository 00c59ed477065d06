"""A kind of target and an architecture, each added with one class and one registry line."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import wsitool
from tests.bags import write_cohort, write_labels
from wsitool.artifacts.prediction import TargetPrediction
from wsitool.models.base import BagClassifier, ModelOutput, is_batched, normalize_weights
from wsitool.models.registry import ARCHITECTURES, ArchitectureSpec
from wsitool.models.settings import WidthSettings
from wsitool.targets.base import Target
from wsitool.targets.numbers import parse_numbers
from wsitool.targets.registry import TARGET_KINDS


@dataclass(frozen=True)
class CountTarget(Target):
    kind, flags = "count", ("--count-column",)
    primary_metric, chance_level, printed_metrics = "closeness", 0.0, ("closeness",)

    def parse_labels(self, columns, table):
        return parse_numbers(columns[0], self.name)[:, None]

    def assign_strata(self, y_true):
        return ["all"] * len(y_true)

    def compute_loss(self, outputs, y_true, is_labeled, **_):
        return ((outputs.exp() - y_true * outputs)[:, 0] * is_labeled).mean()

    def compute_slide_scores(self, outputs):
        return {"count": float(np.exp(outputs[0]))}

    def build_prediction(self, scores):
        return TargetPrediction(self.name, f"about {scores['count']:.0f}", dict(scores))

    def build_label_columns(self, y_true):
        return {"true_count": y_true[:, 0].tolist()}

    def recover_outputs(self, rows):
        return np.log(rows["count"].to_numpy())[:, None]

    def build_primary_metric_function(self, outputs, y_true):
        return lambda weights: (
            weights @ (np.abs(np.exp(outputs) - y_true)[:, 0] < 4) / weights.sum(1)
        )

    def build_metric_function(self, rows, y_true):
        compute_closeness = self.build_primary_metric_function(self.recover_outputs(rows), y_true)
        return lambda weights: {"closeness": compute_closeness(weights)}


@dataclass(frozen=True)
class CountTable(wsitool.LabelTable):
    count_column: str = "mitoses"


class MedianPooling(BagClassifier):
    def __init__(self, shape, settings: WidthSettings):
        super().__init__(shape)
        self.head = torch.nn.Linear(shape.input_size, shape.output_count)

    def classify_bags(self, bags):
        logits = self.head(bags[0].features)
        maps = [] if is_batched(bags) else [{"attention": normalize_weights(logits[:, 0])}]
        return ModelOutput(logits.quantile(0.5, dim=-2), maps)


@pytest.mark.slow
def test_custom_target_and_architecture_work_end_to_end(monkeypatch):
    monkeypatch.setattr("wsitool.training.feature_trainer.MIN_STEPS_PER_EPOCH", 10)
    monkeypatch.setitem(TARGET_KINDS, "count", CountTarget)
    monkeypatch.setitem(ARCHITECTURES, "median", ArchitectureSpec(f"{__name__}:MedianPooling"))
    labels = CountTable(write_labels(count=40, mitoses=[1, 10]))
    settings = {"epochs": 30, "learning_rate": 0.1, "feature_dropout": 0, "tile_share": 1}
    result = wsitool.train(write_cohort(count=40, tiles=64), labels, arch="median", set=settings)
    assert result.report.metrics.closeness >= 0.75
    assert json.loads(Path("model/model.json").read_text())["targets"] == [
        {"kind": "count", "name": "mitoses", "missing_values": []}
        | dict.fromkeys(("patient_column", "patient_pattern"))
    ]
    counts = wsitool.predict(write_cohort("new", 40, seed=1, tiles=64)).table.sort("count")
    assert all(int(slide[1:]) % 2 for slide in counts["slide_id"][-15:])
    (row,) = wsitool.evaluate("predictions", labels, patient_ids="other").metrics.to_dicts()
    assert (row["metric"], row["count"]) == ("closeness", 40)
    assert row["value"] == pytest.approx(0.9, abs=0.15)
