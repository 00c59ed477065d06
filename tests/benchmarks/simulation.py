"""Simulated studies for validity.py: synthetic cohorts, with a linear model as the network.

The splits, the calibration and the covariate model are wsitool's implementations.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, logit

from wsitool.cohort.labels import SlideRecord
from wsitool.cohort.splits import OUT_OF_FOLD, SplitConfig
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.inference.calibration import MemberOutputs, calibrate_members
from wsitool.inference.image_weight import estimate_weight_priors
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.targets.survival import SurvivalTarget
from wsitool.targets.value import ValueTarget

FEATURE_COUNT, SITE_COUNT, FOLD_COUNT, VAL_FRACTION = 16, 3, 5, 0.1
POPULATION_SIZE = 4000
MARKER_LEVELS = "a", "b", "c", "d"
TARGETS = {
    "classes": ClassTarget("label", ["negative", "positive"]),
    "number": ValueTarget("score"),
    "survival": SurvivalTarget("time", "event", times=[12.0]),
}
# Multiplies `Effects` for each target kind, so that the statistical tests have comparable power.
EFFECT_SCALES = {"classes": 2.0, "number": 1.0, "survival": 1.0}


class Effects(NamedTuple):
    """The simulation's coefficients.

    `tissue`, `marker` and `site` are coefficients of the outcome's linear predictor.
    `site_in_image` is the effect of the site on the image features.
    """

    tissue: float = 0
    marker: float = 0
    site: float = 0
    site_in_image: float = 0


class SimulatedCohort(NamedTuple):
    patients: np.ndarray  # like the other fields, one entry per slide
    features: np.ndarray
    labels: np.ndarray
    columns: dict[str, np.ndarray]

    def make_rows(self, targets):
        strata, rows = targets.assign_strata(self.labels), []
        for index, (patient, stratum) in enumerate(zip(self.patients, strata, strict=True)):
            values = {name: str(column[index]) for name, column in self.columns.items()}
            labels = tuple(self.labels[index].tolist())
            rows.append(SlideRecord(f"s{index}", f"p{patient}", None, values, labels, stratum))
        return rows


def draw_cohort(kind, effects, patient_count, rng, has_second_slides=True):
    """Sample a cohort with about 30% positive labels or, for survival, 60% observed events.

    If `has_second_slides`, a third of the patients have two similar slides (except for survival).
    """
    tissue = rng.normal(size=(patient_count, FEATURE_COUNT))
    marker, site = rng.integers([[len(MARKER_LEVELS)], [SITE_COUNT]], size=(2, patient_count))
    predictor = EFFECT_SCALES[kind] * (
        effects.tissue * tissue[:, 0] + effects.marker * (marker - 1.5) + effects.site * (site - 1)
    )
    if kind == "classes":
        labels = (rng.random(patient_count) < expit(predictor - 1.2))[:, None].astype(float)
    elif kind == "number":
        labels = (predictor + rng.normal(size=patient_count))[:, None]
    else:
        times = rng.exponential(20 * np.exp(-predictor))
        follow_up = rng.uniform(5, 45, patient_count)
        labels = np.column_stack([np.minimum(times, follow_up), times < follow_up])
    patients = np.arange(patient_count)
    if has_second_slides and kind != "survival":  # survival is scored by patient
        patients = np.append(patients, patients[: patient_count // 3])
    features = tissue[patients] + 0.4 * rng.normal(size=(len(patients), FEATURE_COUNT))
    features[:, 1] += effects.site_in_image * (site[patients] - 1)
    columns = {
        "marker": np.array(MARKER_LEVELS)[marker],
        "site": site,
        "sex": rng.integers(2, size=patient_count),
        "age": rng.integers(40, 85, patient_count),
    }
    columns = {name: values[patients] for name, values in columns.items()}
    return SimulatedCohort(patients, features, labels[patients], columns)


def fit_learner(target, features, labels):
    """Fit a ridge regression, and return the function from features to network-like outputs."""
    response = labels[:, 0]
    if isinstance(target, SurvivalTarget):  # regress on the martingale residuals
        is_at_risk = response >= response[:, None]
        response = labels[:, 1] - (labels[:, 1] / is_at_risk.sum(1)) @ is_at_risk
    mean = features.mean(0)
    centered = features - mean
    weights = np.linalg.solve(
        centered.T @ centered + 30 * np.eye(FEATURE_COUNT), centered.T @ response
    )
    if isinstance(target, ClassTarget):
        slopes, bias = weights / response.var(), logit(response.mean())
        return lambda inputs: np.outer((inputs - mean) @ slopes + bias, [-0.5, 0.5])
    return lambda inputs: (inputs - mean) @ weights[:, None] / response.std()


def make_predictions(target, outputs):
    """Build the columns that `predict` would write, for many rows at once."""
    columns = target.compute_scores(outputs)
    if isinstance(target, ClassTarget):
        is_positive = columns["p_positive"] > target.threshold
        columns["prediction"] = np.array(target.classes)[is_positive.astype(int)]
    elif isinstance(target, SurvivalTarget):
        columns["risk_group"] = np.where(columns["risk"] > target.median, "high", "low")
    return pl.DataFrame(columns)


class FittedModel:
    """One fold's learner, calibrated on its validation patients."""

    def __init__(self, targets, rows, cohort, covariate_names):
        is_training = np.array([row.split == "train" for row in rows])
        targets = targets.fit_label_statistics(cohort.labels[is_training])
        self.learner = fit_learner(
            targets.items[0], cohort.features[is_training], cohort.labels[is_training]
        )
        values, priors = self.learner(cohort.features), {}
        if covariate_names:
            arguments = targets, rows, covariate_names, cohort.features, values
            priors = {"weight_priors": estimate_weight_priors(*arguments)}
        outputs = MemberOutputs(targets, rows, values, **priors)
        (self.calibration,) = calibrate_members([outputs], covariate_names, "val")

    def predict(self, cohort, indices):
        """Return {submodel: (target, predictions)} for the slides at `indices`.

        The key "" is the full model. A model with covariates also has "image" and "covariates".
        """
        outputs = {"": self.learner(cohort.features[indices])}
        targets = {"": self.calibration.targets}
        if covariates := self.calibration.covariates:
            # Encode each distinct marker value once, instead of once per patient.
            levels, inverse = np.unique(cohort.columns["marker"][indices], return_inverse=True)
            rows = [{"marker": level} for level in levels.tolist()]
            zeros = np.zeros(targets[""].output_count)
            combined_outputs, parts = covariates.compute_outputs(zeros, rows)
            combined_outputs = combined_outputs[inverse] + covariates.image_weights * outputs[""]
            parts = {"image": outputs[""], "covariates": parts["covariates"][inverse]}
            outputs, targets = {"": combined_outputs, **parts}, targets | covariates.targets
        return {
            part: (target := targets[part].items[0], make_predictions(target, values))
            for part, values in outputs.items()
        }


class SimulatedStudy:
    """A cohort with its splits."""

    def __init__(self, kind, effects, patient_count, is_cross_validated, seed):
        self.kind, self.effects, self.seed = kind, effects, seed
        self.rng = np.random.default_rng([seed, patient_count, is_cross_validated, *kind.encode()])
        self.cohort = draw_cohort(kind, effects, patient_count, self.rng)
        self.targets = Targets((TARGETS[kind],))
        fold_count = FOLD_COUNT if is_cross_validated else None
        config = SplitConfig(VAL_FRACTION, None, fold_count, None, 1, seed)
        self.splits = config.split_cohort(self.cohort.make_rows(self.targets))

    def fit_models(self, cohort, covariate_names):
        return {
            member: FittedModel(self.targets, rows, cohort, covariate_names)
            for member, rows in self.splits.items()
        }

    def predict_held_out(self, models, cohort):
        """Return the scored test or out-of-fold predictions, keyed as in `FittedModel.predict`."""
        rows, folds, results = [], [], []
        for member, split_rows in self.splits.items():
            indices = [n for n, row in enumerate(split_rows) if row.split in ("test", OUT_OF_FOLD)]
            rows += [split_rows[n] for n in indices]
            folds += [member.fold or None] * len(indices)
            results.append(models[member].predict(cohort, indices))
        fold_column = pl.Series("fold", folds, pl.String)
        return {
            part: ScoredPredictions.split_by_target(
                Targets((target,)), table.with_columns(fold_column), rows, "slides"
            )[0].to_scoring_unit()
            for part, (target, table) in pool_predictions(results).items()
        }

    def compute_true_metrics(self, models):
        """Score `models` on a new population, which is divided equally among the models."""
        population = draw_cohort(self.kind, self.effects, POPULATION_SIZE, self.rng, False)
        parts = np.array_split(np.arange(POPULATION_SIZE), len(models))
        pairs = zip(models.values(), parts, strict=True)
        pooled = pool_predictions([model.predict(population, indices) for model, indices in pairs])
        weights = np.ones((1, POPULATION_SIZE))
        target, table = pooled["image"]
        compute_metrics = target.build_metric_function(table, population.labels)
        metrics = {name: values[0] for name, values in compute_metrics(weights).items()}
        combined_metric, covariates_metric = (
            target.build_primary_metric_function(
                target.recover_outputs(pooled[part][1]), population.labels
            )(weights)[0]
            for part in ("", "covariates")
        )
        return metrics | {"gain": combined_metric - covariates_metric}


def pool_predictions(results):
    return {
        part: (target, pl.concat(result[part][1] for result in results))
        for part, (target, _) in results[0].items()
    }
