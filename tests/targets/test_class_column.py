"""Classes that a label column defines."""

import pytest

from tests.bags import write_labels
from tests.tables import read_target
from wsitool.options.groups import LabelTable
from wsitool.targets.classes import ClassTarget


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["0", "1", "0.0", "1.0"], {}, ["0", "1"]),
        (["group_0", "group_1", "group_2"], {}, ["group_0", "group_1", "group_2"]),
        (["Grade group 1", "ISUP 4", "negative"], {}, ["benign", "low", "high"]),
        (["COAD", "READ", "STAD"], {"merge": "read=COAD"}, ["COAD", "STAD"]),
        (["-", "+", "++"], {}, ["+", "++", "-"]),  # the dash is not a missing value
    ],
)
def test_labels_are_normalized_to_classes(labels, options, expected):
    assert read_target(LabelTable(write_labels(label=labels), **options)).classes == expected


@pytest.mark.parametrize(
    ("labels", "options", "benign"),
    [
        (["negative", "positive"], {}, None),
        (["negative", "positive"], {"classes": "names"}, None),
        (["Normal", "LumA", "Basal"], {}, None),
        (["normal", "tumour"], {}, "normal"),
        (["negative", "positive"], {"benign": "negative"}, "negative"),
    ],
)
def test_benign_class_needs_lesion_class_or_option(labels, options, benign):
    assert read_target(LabelTable(write_labels(label=labels), **options)).benign == benign


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("HER2 negative", "HER2 amplified"),
        ("HER2-", "HER2+"),
        ("no recurrence", "recurrence"),
        ("Alive", "Dead"),
    ],
)
def test_minority_class_with_negative_name_is_not_positive(negative, positive):
    for names in ([negative, positive], [positive, negative]):
        target = ClassTarget("label", names, minority_class_index=names.index(negative))
        assert names[target.positive_class_index] == positive
