import pytest

from wsitool.artifacts.prediction import TargetPrediction


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"p_a": 0.34, "p_b": 0.66, "threshold_b": 0.682}, "b above 68.2%"),
        ({"p_risk": 0.4, "p_safe": 0.6, "threshold_risk": 0.3}, "risk above 30.0%"),
        ({"risk": 0.4, "threshold_risk": -0.05}, "high risk above -0.050"),
        (
            {"p_a": 0.3, "p_b": 0.7, "threshold_a": 0.2, "threshold_b": 0.8},
            "b 80.0%, a 20.0% (the largest probability ÷ threshold wins)",
        ),
        ({"p_a": 0.3, "p_b": 0.7}, None),
        ({"value": 3.0}, None),
    ],
)
def test_decision_rule_names_the_thresholds(values, expected):
    assert TargetPrediction("label", "a", values).decision_rule == expected
