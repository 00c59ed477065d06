from types import SimpleNamespace

import pytest

from wsitool.cohort.labels import SlideRecord
from wsitool.errors import InputError
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.training.fitting import check_cohorts


def test_error_for_untrained_class_names_its_slides():
    rows = [("train", 0), ("train", 1), ("val", 1), ("test", 2), ("test", float("nan"))]
    cohort = [SlideRecord(f"s{i}", f"p{i}", split, {}, (y,)) for i, (split, y) in enumerate(rows)]
    info = SimpleNamespace(targets=Targets((ClassTarget("label", ["a", "b", "n"]),)).to_json())
    with pytest.raises(InputError, match=r"class 'n' of label .* has the class of s3$"):
        check_cohorts(SimpleNamespace(members={0: (info, cohort)}))
