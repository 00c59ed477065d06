"""Calibrate an ensemble's members from their outputs and labels, without loading a network."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.records import to_json
from wsitool.artifacts.training_set import TRAINING_SPLITS
from wsitool.cohort.labels import SlideRecord
from wsitool.inference.covariates import CovariateModel, encode_covariates, fit_covariates
from wsitool.inference.image_weight import ImageWeightData, fit_image_weight
from wsitool.targets.base import CalibrationData, Floats, Target, WeightedOutputs
from wsitool.targets.linear import append_bias_column, fit_linear_model
from wsitool.targets.registry import Targets, has_all_labels

CalibrationSplit = Literal["val", "oof"]


class MemberOutputs(NamedTuple):
    """One network's raw outputs for a cohort."""

    targets: Targets  # as fitted to this network's training rows
    rows: Sequence[SlideRecord]  # `split` is specific to this network; test rows are ignored
    values: Floats  # [rows, targets.output_count]
    weight_priors: Floats | float = 0.0  # each target's prior image weight, if there are covariates


@dataclass(frozen=True)
class Calibration:
    """The mapping from one network's outputs to its scores."""

    targets: Targets
    covariates: CovariateModel | None

    def apply_to(self, info: ModelInfo, split: CalibrationSplit) -> ModelInfo:
        """Return `info` with this calibration, which was fitted on `split`, and a new id."""
        covariates = info.covariates and info.covariates | {"model": to_json(self.covariates)}
        info = replace(info, targets=self.targets.to_json(), covariates=covariates)
        return replace(info, calibration_split=split).with_id()


def calibrate_members(
    members: Sequence[MemberOutputs], covariate_names: Sequence[str], split: CalibrationSplit
) -> list[Calibration]:
    """Fit one calibration to the pooled rows of `split`, and return a copy for each of `members`.

    `split` is "val" (validation) or "oof" (out-of-fold). With "val", the labels and outputs of the
    out-of-fold rows do not affect the result.
    """
    pool = _CalibrationPool(members, split)
    image_outputs = [member.values for member in members]
    if not covariate_names:
        return [Calibration(targets, None) for targets in pool.calibrate(image_outputs)]

    fits = [_fit_covariates(member, covariate_names, split) for member in members]
    models, covariate_outputs = zip(*fits, strict=True)
    centered_outputs = [
        values - model.image_mean for values, model in zip(image_outputs, models, strict=True)
    ]
    priors = np.zeros(len(members[0].targets.items))
    priors += np.mean([member.weight_priors for member in members], axis=0)
    image_weights = pool.fit_image_weights(covariate_outputs, centered_outputs, priors)
    combined_outputs = [
        covariate_term + image_weights * image_term
        for covariate_term, image_term in zip(covariate_outputs, centered_outputs, strict=True)
    ]
    part_targets = map(pool.calibrate, (combined_outputs, image_outputs, covariate_outputs))
    calibrations = []
    for model, targets, image_only, covariates_only in zip(models, *part_targets, strict=True):
        parts = {"image": image_only.to_json(), "covariates": covariates_only.to_json()}
        model = replace(model, image_weights=image_weights.tolist(), parts=parts)
        calibrations.append(Calibration(targets, model))
    return calibrations


def _fit_covariates(
    member: MemberOutputs, names: Sequence[str], split: CalibrationSplit
) -> tuple[CovariateModel, Floats]:
    """Fit a linear model of the covariates `names` to the training and validation patients.

    Return the model, and outputs [rows, output_count] for `member.rows`. The outputs come from a
    fit that excludes the rows of `split`, so that those rows can be used for calibration.
    """
    rows = member.rows
    index_by_patient = {
        row.patient: i for i, row in enumerate(rows) if row.split in TRAINING_SPLITS
    }
    indices = list(index_by_patient.values())
    covariates = fit_covariates(names, [rows[i].values for i in indices])
    features = encode_covariates(covariates, [row.values for row in rows])
    labels = np.array([row.y_true for row in rows])
    weights = fit_linear_model(member.targets, features[indices], labels[indices])
    held_out_weights = weights
    if split in TRAINING_SPLITS:
        indices = [i for i in indices if rows[i].split != split]
        held_out_weights = fit_linear_model(member.targets, features[indices], labels[indices])
    image_mean = member.values[[row.split == "train" for row in rows]].mean(0).round(6)
    model = CovariateModel(covariates, weights.round(6).tolist(), image_mean.tolist(), [], {})
    return model, append_bias_column(features) @ held_out_weights


class _RowSubset(NamedTuple):
    """A subset of one member's rows, with their labels for one target and their weights."""

    indices: NDArray[np.intp]
    labels: Floats
    weights: Floats
    patients: list[str]

    def select_outputs(self, values: Floats) -> WeightedOutputs:
        return WeightedOutputs(values[self.indices], self.labels, self.weights)


class _TargetRows(NamedTuple):
    """Each member's fitted copy of one target, with that member's calibration rows."""

    members: Sequence[Target]
    outputs: slice  # this target's columns in the network's outputs
    held_out: list[_RowSubset]  # the rows of the calibration split
    in_sample: list[_RowSubset]  # the training rows of the patients who are not in that split


class _CalibrationPool:
    """The calibration rows of all the members, which are reused for several sets of outputs."""

    def __init__(self, members: Sequence[MemberOutputs], split: CalibrationSplit) -> None:
        self._is_train = [np.array([row.split == "train" for row in m.rows]) for m in members]
        labels = [np.array([row.y_true for row in member.rows]) for member in members]
        held_out_patients = {row.patient for m in members for row in m.rows if row.split == split}
        is_held_out = [np.array([row.split == split for row in m.rows]) for m in members]
        is_in_sample = [
            is_train & np.array([row.patient not in held_out_patients for row in member.rows])
            for member, is_train in zip(members, self._is_train, strict=True)
        ]

        def select_rows(masks: Sequence[NDArray[np.bool_]], columns: slice) -> list[_RowSubset]:
            """Select each member's labeled rows. Each patient's row weights sum to 1 overall."""
            subsets = []
            for member, mask, y_true in zip(members, masks, labels, strict=True):
                indices = np.flatnonzero(mask & has_all_labels(y_true[:, columns]))
                patients = [member.rows[i].patient for i in indices.tolist()]
                subsets.append((indices, y_true[indices, columns], patients))
            counts = Counter(patient for *_, patients in subsets for patient in patients)
            return [
                _RowSubset(indices, y_true, 1 / np.array([counts[p] for p in patients]), patients)
                for indices, y_true, patients in subsets
            ]

        self._targets = []
        for index, (_, outputs, columns) in enumerate(members[0].targets.iter_slices()):
            targets = [member.targets.items[index] for member in members]
            subsets = select_rows(is_held_out, columns), select_rows(is_in_sample, columns)
            self._targets.append(_TargetRows(targets, outputs, *subsets))

    def calibrate(self, values: Sequence[Floats]) -> list[Targets]:
        """Return each member's targets, calibrated for its `values` [rows, output_count]."""
        by_target = []
        for members, outputs, held_out, in_sample in self._targets:
            data = [
                CalibrationData(
                    member_values[self._is_train[index], outputs],
                    held_out[index].select_outputs(member_values[:, outputs]),
                    in_sample[index].select_outputs(member_values[:, outputs]),
                    held_out[index].patients,
                )
                for index, member_values in enumerate(values)
            ]
            by_target.append(members[0].calibrate_members(members, data))
        return list(map(Targets, zip(*by_target, strict=True)))

    def fit_image_weights(
        self, covariate_outputs: Sequence[Floats], image_outputs: Sequence[Floats], priors: Floats
    ) -> Floats:
        """Return the image weights [output_count]; all outputs of one target share one weight."""
        weights = []
        for (members, outputs, held_out, _), prior in zip(self._targets, priors, strict=True):
            data = []
            for target, rows, covariate_term, image_term in zip(
                members, held_out, covariate_outputs, image_outputs, strict=True
            ):
                baseline = rows.select_outputs(covariate_term[:, outputs])
                data.append(ImageWeightData(target, baseline, image_term[rows.indices, outputs]))
            weights += [fit_image_weight(data, prior)] * members[0].output_count
        return np.array(weights)
