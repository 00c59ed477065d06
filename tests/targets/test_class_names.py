from collections import Counter

import polars as pl
import pytest

from tests.tables import read_labels
from wsitool.errors import InputError, UsageError
from wsitool.options.groups import LabelTable
from wsitool.targets.class_names import GRADE3, ISUP, find_classes

LABELS_BY_GRADE_GROUP = [
    ["0+0", "negative", "Benign", "ISUP 0", "no cancer"],
    ["3+3", "3 + 3 = 6", "2+3", "6", "GG1", "Gleason 6"],
    ["3+4", "3 + 4 = 7", "7 (3+4)", "7a", "Grade Group 2", "Gleason score 3+4=7 (Grade Group 2)"],
    ["4+3", "GS 4+3", "G4 + G3", "7b", "isup_3", "４＋３"],
    ["4+4", "3+5", "5+3", "8", "8.0", "ISUP grade 4"],
    ["4+5", "5+4", "5+5=10", "9", "ISUP grade group 5"],
]


@pytest.mark.parametrize(("scheme", "names"), [(None, GRADE3), ("grade3", GRADE3), ("isup", ISUP)])
def test_gleason_notations_map_through_grade_groups(scheme, names):
    expected = {
        label: names[group]
        for group, labels in enumerate(LABELS_BY_GRADE_GROUP)
        for label in labels
    }
    classes = find_classes(expected, scheme, None)
    assert classes == (expected, tuple(dict.fromkeys(names)), "benign", True)


def test_bare_numbers_are_grades_only_with_explicit_scheme():
    assert find_classes("013", None, None) == ({n: n for n in "013"}, ("0", "1", "3"), None, False)
    expected = {"0": "benign", "1": "low", "3": "high"}
    assert find_classes("013", "grade3", None).class_by_label == expected


@pytest.mark.parametrize(
    ("labels", "scheme", "message"),
    [
        (["3+3", "7"], None, "'7' is ambiguous"),
        (["6", "Gleason 7", "8"], "grade3", "'Gleason 7' is ambiguous"),
        (["3+3", "4"], None, "'4' could be a grade group"),
        (["5", "6", "8"], "grade3", "'5' could be a grade group"),
        (["3+4=8"], None, "contradicts itself"),
        (["3+4 (GG 3)"], None, "contradicts itself"),
        (["3+3", "3+0"], None, "contradicts itself"),
        (["3+3", "HGPIN"], None, "'HGPIN' is not a Gleason score"),
        (["low", "3+3"], "isup", "'low' is not a Gleason score"),
    ],
)
def test_invalid_grade_error_names_label(labels, scheme, message):
    with pytest.raises(InputError, match=message):
        find_classes(labels, scheme, None)


def test_plain_names_are_ordered_with_benign_first():
    assert find_classes(["3+4", "0+0"], "names", "0+0").order == ("0+0", "3+4")
    assert find_classes(["2+", "3+", "x"], None, "X")[1:] == (("x", "2+", "3+"), "x", False)


def test_low_and_high_grade_names_are_ordinal():
    mapping = find_classes(["High grade", "Low grade", "Normal"], None, None)
    assert mapping[1:] == (("Normal", "Low grade", "High grade"), "Normal", True)


def test_benign_option_maps_non_gleason_label_to_benign_class():
    assert find_classes(["3+3", "BPH"], None, "bph").class_by_label["BPH"] == "benign"


def test_benign_option_must_match_label():
    with pytest.raises(UsageError, match="not among the labels: a, b"):
        find_classes("ab", None, "c")


@pytest.mark.slow
def test_panda_gleason_scores_match_isup_grades_except_one_known_error(real_data):
    path = real_data / "tables/panda-train.csv"
    labels_by_column = []
    for column in ("gleason_score", "isup_grade"):
        slides = read_labels(LabelTable(path, "image_id", column, classes="isup"))
        labels_by_column.append([slide.label for slide in slides])
    assert len(labels_by_column[0]) == len(pl.read_csv(path))
    mismatches = Counter(pair for pair in zip(*labels_by_column, strict=True) if pair[0] != pair[1])
    assert mismatches == {("isup3", "isup2"): 1}
