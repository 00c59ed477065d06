"""A linear model of the covariates, whose outputs are added to the network's.

The network does not receive the covariates, so each of the two submodels can also be scored alone.
These submodels are called *parts*: "image" is the network, and "covariates" is the linear model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.records import Json, from_json
from wsitool.cohort.covariates import Covariate
from wsitool.cohort.filters import RowValues
from wsitool.targets.base import Floats, Scores
from wsitool.targets.linear import append_bias_column
from wsitool.targets.registry import Targets

MAX_Z_SCORE = 6  # a larger |z-score| of a numeric covariate marks the slide out of distribution


@dataclass(frozen=True)
class CovariateModel:
    """outputs = linear(covariates) + image_weights * (network outputs - image_mean)"""

    covariates: list[Covariate]
    weights: list[list[float]]
    image_mean: list[float]
    image_weights: list[float]
    parts: dict[str, list[Json]]  # by part name, the targets calibrated for that part alone

    @classmethod
    def from_model_info(cls, info: ModelInfo) -> Self | None:
        return from_json(info.covariates["model"], cls) if info.covariates else None

    @staticmethod
    def get_names(info: ModelInfo) -> list[str]:
        return list(info.covariates["names"]) if info.covariates else []

    @cached_property
    def targets(self) -> dict[str, Targets]:
        return {name: Targets.from_json(stored) for name, stored in self.parts.items()}

    def compute_outputs(
        self, image_outputs: Floats, rows: Sequence[RowValues]
    ) -> tuple[Floats, dict[str, Floats]]:
        """Return the combined outputs [rows, output_count], and each part's outputs by name."""
        covariate_outputs = (
            append_bias_column(encode_covariates(self.covariates, rows)) @ self.weights
        )
        combined = covariate_outputs + self.image_weights * (image_outputs - self.image_mean)
        return combined, {"image": image_outputs, "covariates": covariate_outputs}

    def predict(
        self, image_outputs: Floats, values: RowValues
    ) -> tuple[Floats, dict[str, list[Scores]]]:
        """Return one slide's combined outputs [output_count], and the scores of each of `parts`."""
        combined, parts = self.compute_outputs(image_outputs[None], [values])
        scores = {name: self.targets[name].compute_slide_scores(parts[name][0]) for name in parts}
        return combined[0], scores

    def has_missing_value(self, row_values: RowValues) -> bool:
        return not all(column.can_encode(row_values[column.name]) for column in self.covariates)

    def has_outlier(self, row_values: RowValues) -> bool:
        """Return whether a value is far outside the training range, such as an age in days."""
        numeric_covariates = (column for column in self.covariates if column.levels is None)
        z_scores = (
            column.encode([row_values[column.name]]).item() for column in numeric_covariates
        )
        return any(abs(z_score) > MAX_Z_SCORE for z_score in z_scores)


def encode_covariates(covariates: Sequence[Covariate], rows: Sequence[RowValues]) -> Floats:
    """Return the design matrix [rows, encoded columns], without a bias column."""
    return np.hstack([column.encode([row[column.name] for row in rows]) for column in covariates])


def fit_covariates(names: Sequence[str], rows: Sequence[RowValues]) -> list[Covariate]:
    return [Covariate.fit(name, [row[name] for row in rows]) for name in names]
