"""Each verdict of the covariate, screen and site checks, on constructed predictions."""

import numpy as np
import pytest

from tests.evaluation.factories import make_class_predictions, make_scored_predictions
from wsitool.evaluation.checks import NOTES, VERDICTS, check_covariates, check_screen, check_site
from wsitool.targets.value import ValueTarget

INDICES = np.arange(200)
SITES = INDICES // 100
NOISE = np.random.default_rng(0).normal(size=(2, 200))
BALANCED_LABELS = INDICES % 2  # the same positive rate at both sites
# Positive rates of 0.2 and 0.8 at the two sites.
CONFOUNDED_LABELS = (np.array([2, 8])[SITES] > INDICES % 10).astype(int)


def run_covariate_check(labels, combined, covariates):
    scores = {"image": NOISE[1], "covariates": covariates}
    parts = {name: make_class_predictions(labels, values) for name, values in scores.items()}
    return check_covariates(make_class_predictions(labels, combined), parts, 0)


def run_screen_check(*scores):
    return check_screen(*(make_class_predictions(BALANCED_LABELS, row) for row in scores), 0)


def run_site_check(labels, scores, sites=SITES, image=None):
    parts = {} if image is None else {"image": make_class_predictions(labels, image)}
    return check_site(make_class_predictions(labels, scores, site=sites), parts, "site", 0)


CHECK_BY_VERDICT = {
    "image-adds": lambda: run_covariate_check(
        BALANCED_LABELS, 2 * BALANCED_LABELS + NOISE[0], NOISE[0]
    ),
    "image-harms": lambda: run_covariate_check(
        BALANCED_LABELS, NOISE[0], 2 * BALANCED_LABELS + NOISE[0]
    ),
    "gain-unclear": lambda: run_covariate_check(BALANCED_LABELS, NOISE[0] + NOISE[1] / 9, NOISE[0]),
    "gain-undefined": lambda: run_covariate_check(INDICES == 0, *NOISE),
    "selection-adds": lambda: run_screen_check(2 * BALANCED_LABELS + NOISE[0], NOISE[0]),
    "selection-harms": lambda: run_screen_check(NOISE[0], 2 * BALANCED_LABELS + NOISE[0]),
    "selection-unclear": lambda: run_screen_check(NOISE[0] + NOISE[1] / 9, NOISE[0]),
    "one-site": lambda: run_site_check(BALANCED_LABELS, NOISE[0], 0 * SITES),
    "site-determines-target": lambda: run_site_check(SITES, SITES + NOISE[0]),
    "site-explains-model": lambda: run_site_check(CONFOUNDED_LABELS, 4 * SITES + NOISE[0]),
    "site-explains-image": lambda: run_site_check(
        CONFOUNDED_LABELS, 2 * CONFOUNDED_LABELS + NOISE[1], image=4 * SITES + NOISE[0]
    ),
    "site-uninformative": lambda: run_site_check(BALANCED_LABELS, BALANCED_LABELS + NOISE[0]),
    "holds-within-sites": lambda: run_site_check(
        CONFOUNDED_LABELS, 2 * CONFOUNDED_LABELS + NOISE[0]
    ),
    # Nearly all sites are too small to be scored.
    "site-unclear": lambda: run_site_check(
        SITES, 2 * SITES + NOISE[0], np.where(SITES, INDICES // 3, 0)
    ),
    "model-at-chance": lambda: run_site_check(CONFOUNDED_LABELS, NOISE[0]),
}


@pytest.mark.parametrize("key", VERDICTS)
def test_each_verdict_is_reached(key):
    """A check has one verdict, so each case also shows that the other verdicts are absent."""
    check = CHECK_BY_VERDICT[key]()
    assert check.verdict == VERDICTS[key]
    assert check.is_warning == ("explain" in check.verdict)


@pytest.mark.parametrize("has_small_site", [False, True])
def test_note_mentions_omitted_sites_only_if_there_are_any(has_small_site):
    note = run_site_check(
        BALANCED_LABELS, NOISE[0], SITES + 2 * (has_small_site * INDICES == 1)
    ).note
    assert f"which hold {200 - has_small_site} of the 200 slides" in note
    assert (NOTES["sites-omitted"] in note) == has_small_site


@pytest.mark.parametrize("seed", range(3))
def test_site_alone_is_at_chance_for_equal_rates(seed):
    labels, sites = np.append(np.arange(48) < 7, np.arange(41) < 5), np.arange(89) >= 48
    scored = make_class_predictions(labels, NOISE[0, :89], site=sites)
    value, low, high = check_site(scored, {}, "site", seed).intervals["site alone"]
    assert value == pytest.approx(0.5, abs=0.03)
    assert low < 0.5 < high


def test_site_alone_recovers_auc_of_unequal_rates():
    value, _, _ = run_site_check(CONFOUNDED_LABELS, NOISE[0]).intervals["site alone"]
    assert value == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("is_site_only", [False, True])
def test_covariates_do_not_hide_image_that_predicts_only_site(is_site_only):
    site, (age, tissue, noise) = np.arange(120) % 2, np.random.default_rng(1).normal(size=(3, 120))
    image = 2 * site + (noise if is_site_only else tissue) / 2
    labels, site_names = (2 * site + age + tissue)[:, None], ["too small", *site[1:]]
    combined, image_alone = (
        make_scored_predictions(ValueTarget("score"), {"value": values}, labels, site=site_names)
        for values in (image + age, image)
    )
    check = check_site(combined, {"image": image_alone}, "site", seed=0)
    assert check.intervals["within sites"].low > 0.3
    assert check.is_warning == is_site_only
    correlations = [np.corrcoef(image[start::2], labels[start::2, 0])[0, 1] for start in (1, 2)]
    expected = np.average(correlations, weights=[60, 59])
    assert check.intervals["image alone within sites"].value == pytest.approx(expected)
    assert "2 of the 3 sites, which hold 119 of the 120 slides" in check.note


def test_model_that_equals_its_screen_has_gain_of_exactly_zero():
    check = run_screen_check(*[BALANCED_LABELS + NOISE[0]] * 2)
    assert check.intervals["both minus screen"] == (0, 0, 0)
