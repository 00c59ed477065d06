import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from wsitool.targets.class_metrics import compute_auc
from wsitool.targets.roc import RocCurve


def test_auc_matches_sklearn_with_ties_and_weights():
    rng = np.random.default_rng(0)
    is_case, scores, weights = rng.random(40) < 0.3, rng.random(40).round(1), rng.random((3, 40))
    expected = [roc_auc_score(is_case, scores, sample_weight=row) for row in weights]
    assert RocCurve(is_case, scores).compute_auc(weights) == pytest.approx(expected)
    assert compute_auc(is_case, scores) == pytest.approx(roc_auc_score(is_case, scores))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_case", [False, True])
def test_auc_of_single_class_is_nan(is_case):
    assert np.isnan(compute_auc(np.full(4, is_case), np.arange(4.0)))
