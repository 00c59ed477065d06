"""Serialize, calibrate and score `FitResult`: a trained, uncalibrated network and its outputs."""

import io
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import safetensors.numpy

from wsitool.artifacts.checkpoints import CHECKSUM_METADATA
from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.records import from_json, to_json
from wsitool.artifacts.training_set import TRAINING_SPLITS
from wsitool.cohort.splits import OUT_OF_FOLD, Cohort, MemberId
from wsitool.inference.calibration import CalibrationSplit, MemberOutputs, calibrate_members
from wsitool.inference.covariates import CovariateModel
from wsitool.inference.model import Model
from wsitool.targets.base import Floats, WeightedOutputs
from wsitool.targets.registry import has_all_labels

CALIBRATION_SPLITS = (*TRAINING_SPLITS, OUT_OF_FOLD)


class FitResult(NamedTuple):
    model: Model
    history: pl.DataFrame
    outputs: Floats  # uncalibrated [bags, outputs], for the bags in CALIBRATION_SPLITS
    weight_priors: Floats  # per target, a prior for the image's weight against any covariates

    def to_bytes(self) -> bytes:
        """Serialize all fields to the content of one file, which can be written atomically."""
        model, history = self.model, io.BytesIO()
        self.history.write_parquet(history)
        networks = model.info.networks.values()
        blobs = {network.weights_sha256: model.load_weights(network) for network in networks}
        blobs |= {"info": json.dumps(to_json(model.info)).encode(), "history": history.getvalue()}
        byte_arrays = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
        float_arrays = {"outputs": self.outputs, "weight_priors": self.weight_priors}
        return safetensors.numpy.save({**byte_arrays, **float_arrays}, CHECKSUM_METADATA)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = safetensors.numpy.load(content)
        outputs, weight_priors = arrays.pop("outputs"), arrays.pop("weight_priors")
        blobs = {name: array.tobytes() for name, array in arrays.items()}
        info = from_json(json.loads(blobs.pop("info")), ModelInfo)
        history = pl.read_parquet(blobs.pop("history"))
        return cls(Model(Path(), info, blobs), history, outputs, weight_priors)


FitResults = dict[MemberId, FitResult]


def group_rows_by_bag(
    cohort: Cohort, info: ModelInfo, splits: Collection[str | None] = CALIBRATION_SPLITS
) -> list[Cohort]:
    """Return the rows of each bag in `splits`: one slide, or with `--per patient` one patient."""
    rows_by_bag: dict[str, Cohort] = {}
    for row in cohort:
        if row.split in splits:
            bag_id = row.patient if info.per == "patient" else row.slide
            rows_by_bag.setdefault(bag_id, []).append(row)
    return list(rows_by_bag.values())


def calibrate_models(
    results: Sequence[tuple[FitResult, Cohort]], split: CalibrationSplit
) -> list[Model]:
    """Return the models of `results`, calibrated together on the rows of `split`."""
    models, members = [], []
    for (model, _, outputs, weight_priors), cohort in results:
        first_rows = [rows[0] for rows in group_rows_by_bag(cohort, model.info)]
        members.append(MemberOutputs(model.targets, first_rows, outputs, weight_priors))
        models.append(model)
    calibrations = calibrate_members(members, CovariateModel.get_names(models[0].info), split)
    return [
        replace(model, info=calibration.apply_to(model.info, split))
        for model, calibration in zip(models, calibrations, strict=True)
    ]


def compute_validation_loss(result: FitResult, cohort: Cohort) -> float:
    """Return the uncalibrated log loss per validation bag, without class weights."""
    first_rows = [rows[0] for rows in group_rows_by_bag(cohort, result.model.info)]
    is_val = np.array([row.split == "val" for row in first_rows])
    labels, losses = np.array([row.y_true for row in first_rows]), []
    for target, output_slice, label_slice in result.model.targets.iter_slices():
        mask = is_val & has_all_labels(labels[:, label_slice])
        if bag_count := mask.sum():
            outputs, weights = result.outputs[mask, output_slice], np.ones(bag_count)
            data = WeightedOutputs(outputs, labels[mask, label_slice], weights)
            losses.append(target.compute_log_loss(data)[0] / bag_count)
    return float(np.mean(losses))
