import numpy as np
import pytest
import torch
from sksurv import metrics as reference
from sksurv.compare import compare_survival
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.linear_model.coxph import BreslowEstimator
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

from wsitool.errors import WsitoolError
from wsitool.options.groups import LabelTable
from wsitool.targets import survival_metrics
from wsitool.targets.base import WeightedOutputs
from wsitool.targets.cox import estimate_baseline_hazard
from wsitool.targets.survival import SurvivalTarget

TIMES = [6.0, 12.5]  # the times at which the time-dependent metrics are evaluated


def make_cohort(seed, count=80):
    """Return labels [count, 2] and risks [count], both rounded so that they have ties."""
    rng = np.random.default_rng(seed)
    risks = rng.normal(size=count).round(1)
    event_times, censoring_times = rng.exponential(15 * np.exp(-risks)), rng.uniform(1, 40, count)
    return np.column_stack(
        [np.ceil(np.minimum(event_times, censoring_times)), event_times < censoring_times]
    ), risks


def to_structured_array(y_true):
    return Surv.from_arrays(y_true[:, 1] > 0, y_true[:, 0])


@pytest.mark.parametrize("seed", range(4))
def test_resampled_metrics_match_sksurv(seed):
    y_true, risks = make_cohort(seed)
    survival = {time: np.exp(-time / 15 * np.exp(risks)) for time in TIMES}
    indices = np.random.default_rng(seed).integers(80, size=80)
    weights = np.bincount(indices, minlength=80)[None].astype(float)
    metrics = survival_metrics.SurvivalMetrics(y_true, risks)
    values = metrics.compute_metrics(weights, survival, risks > 0)
    actual = {name: samples[0] for name, samples in values.items()}
    hazard_ratio = actual.pop("hazard_ratio")

    y, risk = to_structured_array(y_true[indices]), risks[indices]
    aucs, _ = reference.cumulative_dynamic_auc(y, y, risk, TIMES)
    _, briers = reference.brier_score(y, y, np.column_stack([*survival.values()])[indices], TIMES)
    assert actual == pytest.approx(
        {
            "c_index": reference.concordance_index_censored(y["event"], y["time"], risk)[0],
            "uno_c_index": reference.concordance_index_ipcw(y, y, risk, tau=TIMES[-1])[0],
            "time_auc": aucs.mean(),
            "brier": briers.mean(),
            **{f"time_auc_{time:g}": value for time, value in zip(TIMES, aucs, strict=True)},
            **{f"brier_{time:g}": value for time, value in zip(TIMES, briers, strict=True)},
        },
        abs=1e-6,
    )
    (slope,) = CoxPHSurvivalAnalysis().fit((risk > 0)[:, None].astype(float), y).coef_
    assert hazard_ratio == pytest.approx(np.exp(slope), rel=1e-4)


def test_logrank_p_matches_sksurv():
    y_true, risks = make_cohort(0)
    p_value = survival_metrics.compute_logrank_p(y_true[risks > 0], y_true[risks <= 0])
    assert p_value == pytest.approx(compare_survival(to_structured_array(y_true), risks > 0)[1])


def test_kaplan_meier_curve_matches_sksurv():
    y_true, _ = make_cohort(0)
    times, expected = kaplan_meier_estimator(y_true[:, 1] > 0, y_true[:, 0])
    life_table = survival_metrics.build_life_table(y_true, times.tolist())
    assert life_table["survival"] == pytest.approx(expected)


def test_baseline_hazard_matches_sksurv():
    y_true, risks = make_cohort(0)
    hazard = BreslowEstimator().fit(risks, y_true[:, 1] > 0, y_true[:, 0]).cum_baseline_hazard_
    outputs = WeightedOutputs(risks[:, None], y_true, np.ones(len(risks)))
    assert estimate_baseline_hazard(outputs, TIMES) == pytest.approx(hazard(TIMES))


@pytest.mark.slow
def test_logrank_false_positive_rate_is_nominal_with_twelve_patients():
    """The asymptotic variance would reject about 6.6% of true null hypotheses."""
    rng = np.random.default_rng(0)
    cohorts = np.stack([rng.random((4000, 12)), rng.random((4000, 12)) < 0.7], axis=2)
    p_values = np.array(
        [survival_metrics.compute_logrank_p(y_true[:5], y_true[5:]) or 1 for y_true in cohorts]
    )
    assert 0.03 < np.mean(p_values < 0.05) < 0.055


def test_loss_is_cox_partial_likelihood_of_labeled_patients():
    y_true, risks = make_cohort(1, 20)
    is_labeled = np.arange(20) % 5 > 0
    expected = sum(
        np.log(np.exp(risks[is_labeled & (y_true[:, 0] >= time)]).sum()) - risk
        for (time, event), risk in zip(y_true[is_labeled], risks[is_labeled], strict=True)
        if event
    )
    arrays = risks[:, None], y_true * is_labeled[:, None], is_labeled.astype(float)
    loss = SurvivalTarget("time", "event").compute_loss(*map(torch.tensor, arrays))
    assert loss.item() == pytest.approx(expected / is_labeled.sum())


@pytest.mark.parametrize(
    "words",
    [("1", "0"), ("1.0", "0.0"), ("Dead", "Alive"), ("1:DECEASED", "0:LIVING"), ("TRUE", "FALSE")],
)
def test_event_notations_parse_to_same_labels(words):
    table = LabelTable("labels.csv", event_column="status")
    columns = [["3", "4,5", "7"], [*words, None]]
    y_true = SurvivalTarget("time", "status").parse_labels(columns, table)
    np.testing.assert_array_equal(y_true, [[3, 1], [4.5, 0], [7, np.nan]])


@pytest.mark.parametrize(
    ("header", "time", "event", "message"),
    [
        ("censorship", "3", "1", "1 means censored"),
        ("is_alive", "3", "1", "1 means censored"),
        ("status", "3", "2", "write 1 for an event"),
        ("status", "3", "1:LIVING", "disagree"),
        ("status", "-3", "1", "has the time -3"),
    ],
)
def test_ambiguous_outcome_is_rejected(header, time, event, message):
    with pytest.raises(WsitoolError, match=message):
        SurvivalTarget("time", header).parse_labels(
            [[time], [event]], LabelTable("labels.csv", event_column=header)
        )
