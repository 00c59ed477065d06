import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.metrics import mean_absolute_error, r2_score

from wsitool.targets.base import CalibrationData, WeightedOutputs
from wsitool.targets.value import ValueTarget


@pytest.mark.parametrize("seed", range(3))
def test_resampled_metrics_match_scipy_and_sklearn(seed):
    rng = np.random.default_rng(seed)
    y_true = rng.integers(12, size=50).astype(float)
    y_pred, indices = (y_true + rng.normal(0, 3, 50)).round(), rng.integers(50, size=50)
    rows = pl.DataFrame({"value": y_pred, "value_low": y_pred - 2, "value_high": y_pred + 2})
    compute_metrics = ValueTarget("score").build_metric_function(rows, y_true[:, None])
    actual = compute_metrics(np.bincount(indices, minlength=50)[None].astype(float))
    true_and_predicted = y_true[indices], y_pred[indices]
    assert {name: samples[0] for name, samples in actual.items()} == pytest.approx(
        {
            "r": stats.pearsonr(*true_and_predicted)[0],
            "spearman": stats.spearmanr(*true_and_predicted)[0],
            "r2": r2_score(*true_and_predicted),
            "mae": mean_absolute_error(*true_and_predicted),
            "coverage": np.mean(np.abs(true_and_predicted[0] - true_and_predicted[1]) <= 2),
        }
    )


def test_prediction_interval_covers_90_percent_of_new_values():
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(4000, 1))
    y_true = 500 + 40 * outputs + 10 * rng.standard_t(3, (4000, 1))
    target = ValueTarget("score", mean=500, std=40)
    held_out = WeightedOutputs(outputs[:1000], y_true[:1000], np.ones(1000))
    (target,) = target.calibrate_members([target], [CalibrationData(None, held_out, None, [])])
    rows = pl.DataFrame([target.compute_slide_scores(output) for output in outputs[1000:]])
    is_covered = rows.select(pl.lit(y_true[1000:, 0]).is_between("value_low", "value_high"))
    assert is_covered.to_series().mean() == pytest.approx(0.9, abs=0.02)
