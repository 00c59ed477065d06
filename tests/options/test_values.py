"""The conversion of Python values to the declared types of the options."""

from pathlib import Path

import numpy as np
import pytest

import wsitool
from wsitool.options.commands import Train
from wsitool.options.config import build_options


def build_train_options(**keywords):
    return build_options(Train, {"inputs": "features", "labels": "labels.csv", **keywords})


@pytest.mark.parametrize(
    ("keyword", "value", "expected"),
    [
        ("seed", np.int64(3), 3),
        ("overlap", np.float32(0.5), 0.5),
        ("overlap", 0, 0.0),
        ("mpp", np.array([0.5, 2]), (0.5, 2.0)),
        ("mpp", 1, (1.0,)),
        ("folds", 5, 5),
        ("folds", "fold", "fold"),
        ("positive", 1, "1"),
        ("encoder", Path("weights"), "weights"),
        ("work_dir", "work", Path("work")),
        ("slide_mpp", Path("mpp.csv"), "mpp.csv"),
        ("slide_mpp", 1, 1.0),
    ],
)
def test_value_is_converted_to_declared_type(keyword, value, expected):
    actual = getattr(build_train_options(**{keyword: value}), keyword)
    assert (actual, type(actual)) == (expected, type(expected))


def test_keyword_overrides_group_member_in_either_order():
    execution = wsitool.Execution(device="cpu", workers=1)
    expected = wsitool.Execution(device="cpu", workers=2)
    assert build_train_options(execution=execution, workers=2).execution == expected
    assert build_train_options(workers=2, execution=execution).execution == expected


def test_set_rejects_conflicting_values():
    with pytest.raises(wsitool.UsageError, match="gives tile_share twice"):
        build_train_options(set=["tile-share=1", "tile_share=0.5"])
