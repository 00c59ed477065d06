"""The report's figures, compared with scikit-learn, scikit-survival and hand calculation."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.stats import chi2
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score, roc_curve
from sksurv.nonparametric import kaplan_meier_estimator

from tests.evaluation.factories import make_noisy_predictions
from tests.evaluation.report.studies import make_censored_cohort, make_small_survival_cohort
from wsitool.evaluation.report import class_figures, plotting, survival_figures
from wsitool.evaluation.report.formatting import format_metric_name
from wsitool.evaluation.report.learning_curve import draw_learning_curve


def test_binary_roc_has_one_curve_per_model():
    models = {f"model {seed}": make_noisy_predictions(2, 120, seed) for seed in (0, 1)}
    (axes,) = class_figures.draw_roc(models, seed=0).figure.axes
    curves = [line for line in axes.lines if len(line.get_xdata()) > 2]
    assert len(curves) == len(axes.collections) == 2
    for curve, text, scored in zip(curves, axes.legend_.texts, models.values(), strict=True):
        y_true, scores = scored.labels[:, 0], scored.table["p_class 01"]
        fpr, tpr, _ = roc_curve(y_true, scores, drop_intermediate=False)
        assert curve.get_xydata() == pytest.approx(np.column_stack([fpr, tpr]))
        assert f"AUC {roc_auc_score(y_true, scores):.3f} (" in text.get_text()


def test_roc_band_contains_curve():
    curves = class_figures.bootstrap_roc_curves(make_noisy_predictions(2, 120), [1], 0)
    low, high = plotting.compute_band(curves)
    assert (low <= curves[0]).all()
    assert (curves[0] <= high).all()
    assert 0.15 < (high - low)[60] < 0.5


def test_binary_reliability_curve_matches_sklearn():
    scored = make_noisy_predictions(2, 400)
    (axes,) = class_figures.draw_reliability({"model": scored}, seed=0).figure.axes
    y, x = calibration_curve(scored.labels[:, 0], scored.table["p_class 01"], n_bins=10)
    assert axes.lines[-1].get_xydata() == pytest.approx(np.column_stack([x, y]))


@pytest.mark.slow
def test_confusion_matrix_of_44_classes_is_legible():
    with plotting.use_report_style():
        figure = class_figures.draw_confusion({"model": make_noisy_predictions(44, 220)}).figure
        figure.draw_without_rendering()
    (axes,) = figure.axes
    assert figure.get_figwidth() < 8.3  # inches: an A4 page
    for texts in (axes.get_xticklabels(), axes.get_yticklabels(), axes.texts):
        boxes = [text.get_window_extent() for text in texts]
        assert len(boxes) >= 44
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
        assert min(text.get_size() for text in texts) >= 6


def test_survival_figure_matches_hand_calculation():
    axes, table_axes = survival_figures.draw_survival_curves(
        {"model": make_small_survival_cohort()}
    ).figure.axes
    low_risk_curve, high_risk_curve = (
        line.get_xydata() for line in axes.lines if line.get_drawstyle() == "steps-post"
    )
    assert low_risk_curve == pytest.approx(
        np.array([[0, 1], [2, 0.75], [4, 0.75], [6, 0.375], [12, 0.375]])
    )
    assert high_risk_curve == pytest.approx(np.array([[0, 1], [1, 0.75], [3, 0.5], [8, 0]]))
    assert axes.get_xticks().tolist() == [0, 2, 4, 6, 8, 10, 12]
    assert "".join(text.get_text() for text in table_axes.texts) == "4432111" + "4311100"
    # The high-risk group has 3 observed events. `expected` is its expected count per event time.
    expected = np.array([4 / 8, 3 / 7, 3 / 6, 1 / 3, 1 / 2])
    p_value = chi2.sf((3 - expected.sum()) ** 2 / (expected * (1 - expected)).sum(), 1)
    assert axes.legend_.texts[-1].get_text() == f"Log-rank p = {p_value:.3f}"


def test_survival_calibration_points_are_kaplan_meier_estimates():
    scored = make_censored_cohort()
    (times, events), predictions = scored.labels.T, scored.table["survival_12"].to_numpy()
    (axes,) = survival_figures.draw_calibration({"model": scored}, [12.0]).figure.axes
    for point, group in zip(axes.lines[0].get_xydata(), np.split(np.arange(80), 4), strict=True):
        step_times, survival = kaplan_meier_estimator(events[group] == 1, times[group])
        assert point == pytest.approx([predictions[group].mean(), survival[step_times <= 12][-1]])


@pytest.mark.parametrize(
    ("column", "unit", "expected_label", "expected_title"),
    [
        ("time_months", None, "Time (months)", "At 12 months"),
        ("os", "weeks", "Time (weeks)", "At 12 weeks"),
        ("os", None, "Time (in the unit of os)", "At os = 12"),
    ],
)
def test_survival_figures_and_metrics_name_time_unit(column, unit, expected_label, expected_title):
    def rename_time_column(scored):
        target = replace(scored.target, name=column, declared_unit=unit)
        return {"model": replace(scored, target=target)}

    curves = survival_figures.draw_survival_curves(rename_time_column(make_small_survival_cohort()))
    calibration = survival_figures.draw_calibration(
        rename_time_column(make_censored_cohort()), [12]
    )
    assert curves.figure.axes[0].get_xlabel() == expected_label
    assert calibration.figure.axes[0].get_title() == expected_title
    target = rename_time_column(make_censored_cohort())["model"].target
    assert format_metric_name("brier_12", target) == f"Brier score {expected_title.lower()}"


@pytest.mark.parametrize("patient_counts", [(9.0, 12.0), (9.5, 10.5), (40.0, 400.0)])
def test_learning_curve_has_integer_ticks_and_metric_label(patient_counts):
    columns = {"train_patients": patient_counts, "value": 0.7, "low": 0.6, "high": 0.8}
    summary = pl.DataFrame(columns | {"target": "time", "arch": "mean", "metric": "c_index"})
    (axes,) = draw_learning_curve(summary, "learning-curve").figure.axes
    assert all(tick.is_integer() for tick in axes.get_xticks())
    assert axes.get_ylabel() == "Harrell's c-index\n(held out, 95% interval)"
