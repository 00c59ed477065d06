"""Checks of whether a model improves on its submodels, and whether the site explains a result.

A site is the source of a slide, such as a hospital, as given by --site-column.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.prediction_table import SCREEN_PART
from wsitool.evaluation.estimates import (
    Estimate,
    Interval,
    Jackknife,
    compute_variance_factor,
    subtract_estimates,
)
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.targets.base import Floats
from wsitool.targets.linear import append_bias_column, fit_linear_model
from wsitool.targets.registry import Targets

MAX_SITE_FOLDS = 5
MIN_FOLD_SIZE = 10  # patients; a smaller cohort gets fewer folds, down to two
MIN_SITE_SIZE = 4  # slides or patients; the metric of a smaller site is too noisy to average
SITE_METHOD = (
    f"A linear model with the site as its only input was cross-validated in up to {MAX_SITE_FOLDS} "
    "folds of the scored patients; its metric was averaged over the folds, and set to the chance "
    "level if it was lower. The main metric was also computed within each site and averaged, with "
    "the sites' sizes as weights."
)
VERDICTS = {
    "image-adds": "The image adds to the covariates.",
    "image-harms": "The covariates do better without the image.",
    "gain-unclear": (
        "The image is not shown to add to the covariates: the gain's interval includes 0."
    ),
    "gain-undefined": "The outcomes are too few to tell whether the image adds to the covariates.",
    "selection-adds": "The model on the selected tiles does better than the screen alone.",
    "selection-harms": "The screen alone does better than the model on the selected tiles.",
    "selection-unclear": (
        "The model on the selected tiles is not shown to differ from the screen alone."
    ),
    "one-site": "All the scored slides come from one site.",
    "site-determines-target": (
        "The site explains this result: the target does not vary within any site of "
        f"{MIN_SITE_SIZE} or more scored cases."
    ),
    "site-explains-model": (
        "The site explains this result: within sites, the model is clearly worse than overall, and "
        "not clearly better than chance."
    ),
    "site-explains-image": (
        "The site may explain what the image predicts: within sites, the image alone is clearly "
        "worse than overall, and not clearly better than chance."
    ),
    "site-uninformative": "The site alone does not predict this target clearly better than chance.",
    "holds-within-sites": (
        "The site predicts this target, but the model beats chance within sites too."
    ),
    "site-unclear": (
        "The site predicts this target, and there are too few patients to tell whether the model "
        "beats chance within sites."
    ),
    "model-at-chance": (
        "The site predicts this target, and the model is not clearly better than chance."
    ),
}
WARNING_VERDICTS = "site-determines-target", "site-explains-model", "site-explains-image"
NOTES = {
    "sites-used": (
        "The mean within sites rests on {used_sites} of the {site_count} sites, which hold "
        "{used_rows:,} of the {row_count:,} {unit}."
    ),
    "sites-omitted": (
        f"The others have fewer than {MIN_SITE_SIZE}, or no outcomes that can be compared."
    ),
}

Indices = NDArray[np.intp]  # row indices into a `ScoredPredictions`
# The predictions of the model's submodels, by their keys in `PART_DESCRIPTIONS`.
PredictionsBySubmodel = Mapping[str, ScoredPredictions]


class CheckResult(NamedTuple):
    """A check's verdict, with the estimates of the target's primary metric that it compared."""

    metric: str
    intervals: dict[str, Interval]
    verdict: str
    is_warning: bool = False
    note: str = ""  # how many sites and rows the estimates used
    p_values: Mapping[str, float] = {}  # for the `intervals` that are differences

    def to_json(self) -> dict[str, Any]:
        """Return the record for metrics.json, which stores `intervals` under the key `figures`."""

        def replace_nan(values: Mapping[str, float]) -> dict[str, float | None]:
            return {name: None if np.isnan(value) else value for name, value in values.items()}

        intervals = {name: replace_nan(values._asdict()) for name, values in self.intervals.items()}
        content = self._asdict() | {"figures": intervals, "p_values": replace_nan(self.p_values)}
        del content["intervals"]
        return content


def run_target_checks(
    scored: ScoredPredictions,
    submodel_predictions: PredictionsBySubmodel,
    site_column: str | None,
    seed: int,
) -> dict[str, CheckResult]:
    """Run the covariate, screen and site checks, where their inputs are available.

    The first two need their submodel in `submodel_predictions`, and the last needs `site_column`.
    """
    checks = {}
    if "covariates" in submodel_predictions:
        checks["covariates"] = check_covariates(scored, submodel_predictions, seed)
    if screen := submodel_predictions.get(SCREEN_PART):
        checks["screen"] = check_screen(submodel_predictions.get("image", scored), screen, seed)
    if site_column:
        checks["site"] = check_site(scored, submodel_predictions, site_column, seed)
    return checks


def check_covariates(
    combined: ScoredPredictions, submodel_predictions: PredictionsBySubmodel, seed: int
) -> CheckResult:
    """Compare the `combined` model with its image-only and covariates-only submodels."""
    jackknife = combined.create_jackknife(seed)
    submodels = {name: submodel_predictions[name] for name in ("covariates", "image")}
    estimates = {name: part.estimate_primary_metric(jackknife) for name, part in submodels.items()}
    combined_estimate = combined.estimate_primary_metric(jackknife)
    gains = {
        f"both minus {name}": subtract_estimates(
            combined_estimate, estimates[name], combined.has_same_outputs(part)
        )
        for name, part in submodels.items()
    }
    intervals = {
        "image alone": estimates["image"].interval,
        "covariates alone": estimates["covariates"].interval,
        "both": combined_estimate.interval,
        **{name: gain.interval for name, gain in gains.items()},
    }
    _, low, high = intervals["both minus covariates"]
    verdict = "gain-undefined" if np.isnan(low) else "gain-unclear"
    if low > 0 or high < 0:
        verdict = "image-adds" if low > 0 else "image-harms"
    metric = combined.target.primary_metric
    p_values = {name: gain.p_value for name, gain in gains.items()}
    return CheckResult(metric, intervals, VERDICTS[verdict], p_values=p_values)


def check_screen(both: ScoredPredictions, screen: ScoredPredictions, seed: int) -> CheckResult:
    """Compare the predictions of `both` stages, without covariates, with those of the `screen`."""
    jackknife = both.create_jackknife(seed)
    both_estimate = both.estimate_primary_metric(jackknife)
    screen_estimate = screen.estimate_primary_metric(jackknife)
    gain = subtract_estimates(both_estimate, screen_estimate, both.has_same_outputs(screen))
    gain_name = "both minus screen"
    intervals = {
        "screen alone": screen_estimate.interval,
        "both": both_estimate.interval,
        gain_name: gain.interval,
    }
    _, low, high = gain.interval
    verdict = "adds" if low > 0 else "harms" if high < 0 else "unclear"
    metric, p_values = both.target.primary_metric, {gain_name: gain.p_value}
    return CheckResult(metric, intervals, VERDICTS[f"selection-{verdict}"], p_values=p_values)


def check_site(
    scored: ScoredPredictions,
    submodel_predictions: PredictionsBySubmodel,
    site_column: str,
    seed: int,
) -> CheckResult:
    """Compare the primary metric overall, within sites, and for a model that reads only the site.

    The image-only submodel is checked too. Covariates remain predictive within each site, so the
    combined model could pass the check even if its image submodel has learned only the site.
    """
    target, jackknife = scored.target, scored.create_jackknife(seed)
    site_keys = [normalize_key(record.values[site_column] or "") for record in scored.records]
    site_names, site_indices = np.unique(site_keys, return_inverse=True)
    if len(site_names) == 1:
        return CheckResult(target.primary_metric, {}, VERDICTS["one-site"])
    site_rows = (np.flatnonzero(site_indices == site) for site in range(len(site_names)))
    large_sites = [indices for indices in site_rows if len(indices) >= MIN_SITE_SIZE]

    def compare_within_sites(scored: ScoredPredictions) -> _SiteComparison:
        outputs = target.recover_outputs(scored.table)
        within_sites, used_sites = _estimate_stratified(scored, outputs, large_sites, jackknife)
        overall = scored.estimate_primary_metric(jackknife)
        metric_decrease = subtract_estimates(overall, within_sites)
        return _SiteComparison(
            overall.interval, within_sites.interval, *metric_decrease, used_sites
        )

    model = compare_within_sites(scored)
    image_predictions = submodel_predictions.get("image")
    image = compare_within_sites(image_predictions) if image_predictions else None
    site_alone = _estimate_site_alone(scored, site_indices, jackknife, seed).interval
    intervals = {
        "model": model.overall,
        "site alone": site_alone,
        "within sites": model.within_sites,
        "model minus within sites": model.metric_decrease,
        **({"image alone within sites": image.within_sites} if image else {}),
    }
    site_labels = [np.unique(scored.labels[indices], axis=0) for indices in large_sites]
    is_constant = all(len(labels) == 1 for labels in site_labels)
    if is_constant and len({labels.tobytes() for labels in site_labels}) > 1:
        verdict = "site-determines-target"
    else:
        verdict = _choose_site_verdict(model, image, site_alone, target.chance_level)
    note = NOTES["sites-used"].format(
        used_sites=len(model.used_sites),
        site_count=len(site_names),
        used_rows=sum(map(len, model.used_sites)),
        row_count=len(scored),
        unit=scored.unit,
    )
    if len(model.used_sites) < len(site_names):
        note += f" {NOTES['sites-omitted']}"
    p_values = {"model minus within sites": model.p_value}
    metric, is_warning = target.primary_metric, verdict in WARNING_VERDICTS
    return CheckResult(metric, intervals, VERDICTS[verdict], is_warning, note, p_values)


class _SiteComparison(NamedTuple):
    overall: Interval
    within_sites: Interval
    metric_decrease: Interval  # `overall` minus `within_sites`
    p_value: float  # for `metric_decrease`
    used_sites: list[Indices]

    def is_explained_by_site(self, chance: float) -> bool:
        """Return whether the metric is above `chance` overall, but not within sites.

        `metric_decrease` must also be significant, because the `within_sites` interval may include
        `chance` merely for lack of statistical power.
        """
        return (
            self.overall.low > chance
            and self.metric_decrease.low > 0
            and not self.within_sites.low > chance
        )


def _choose_site_verdict(
    model: _SiteComparison, image: _SiteComparison | None, site_alone: Interval, chance: float
) -> str:
    if model.is_explained_by_site(chance):
        return "site-explains-model"
    if image and image.is_explained_by_site(chance):
        return "site-explains-image"
    if not site_alone.low > chance:
        return "site-uninformative"
    if model.within_sites.low > chance:
        return "holds-within-sites"
    return "site-unclear" if model.overall.low > chance else "model-at-chance"


def _estimate_stratified(
    scored: ScoredPredictions, outputs: Floats, strata: Sequence[Indices], jackknife: Jackknife
) -> tuple[Estimate, list[Indices]]:
    """Average the primary metric over `strata`, weighted by size.

    Skip the strata in which the metric is undefined. Return the estimate and the strata used.
    """
    target, functions, coefficients = scored.target, [], np.zeros(len(scored))
    for indices in strata:
        function = target.build_primary_metric_function(outputs[indices], scored.labels[indices])
        if np.isfinite(function(np.ones((1, len(indices))))[0]):
            functions.append((indices, function))
    used_strata = [indices for indices, _ in functions]
    used_count = sum(map(len, used_strata))

    def compute_mean(weights: Floats) -> Floats:
        weighted_sum, total_size = np.zeros((2, len(weights)))
        for indices, metric_function in functions:
            values = metric_function(stratum_weights := weights[:, indices])
            size = np.isfinite(values) * stratum_weights.sum(1)
            weighted_sum += np.where(size > 0, values, 0) * size
            total_size += size
        return np.asarray(weighted_sum / total_size)

    spec = target.build_primary_interval_spec(scored.labels)
    if spec.coefficients is not None:
        for indices in used_strata:
            stratum_spec = target.build_primary_interval_spec(scored.labels[indices])
            coefficients[indices] = stratum_spec.coefficients
            coefficients[indices] *= len(indices) / used_count
        spec = spec._replace(coefficients=coefficients)
    return jackknife.estimate_metric(compute_mean, spec), used_strata


def _estimate_site_alone(
    scored: ScoredPredictions, site_indices: Indices, jackknife: Jackknife, seed: int
) -> Estimate:
    """Cross-validate a linear model whose only input is the site, and average the folds' metrics.

    Each fold's model learns the per-site label rates without that fold's labels, so its predictions
    correlate negatively with those labels. A metric over the pooled folds would therefore be below
    chance. A per-fold metric is also below chance if all sites have the same label rates. A
    constant prediction scores the chance level, so a lower estimate is raised to that level.
    """
    patients, target = jackknife.patient_indices, scored.target
    first_rows = np.unique(patients, return_index=True)[1]
    fold_count = min(MAX_SITE_FOLDS, max(2, len(first_rows) // MIN_FOLD_SIZE))
    random_ranks = np.random.default_rng(seed).permutation(len(first_rows))
    order = np.lexsort((random_ranks, np.array(target.assign_strata(scored.labels[first_rows]))))
    folds = (order.argsort() % fold_count)[patients]
    features = 2 * np.eye(site_indices.max() + 1)[site_indices]
    outputs = np.zeros((len(site_indices), target.output_count))
    strata = [np.flatnonzero(folds == fold) for fold in np.unique(folds)] if folds.any() else []
    for indices in strata:
        training_data = np.delete(features, indices, 0), np.delete(scored.labels, indices, 0)
        weights = fit_linear_model(Targets((target,)), *training_data)
        outputs[indices] = append_bias_column(features[indices]) @ weights
    jackknife = replace(jackknife, variance_factor=compute_variance_factor(fold_count))
    estimate, _ = _estimate_stratified(scored, outputs, strata, jackknife)
    # With a NaN as its first argument, `max` returns NaN, so an undefined metric stays undefined.
    return replace(estimate, value=max(estimate.value, target.chance_level))
