from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsitool.cohort.labels import SlideRecord
from wsitool.cohort.splits import MemberId, SplitConfig, assign_splits
from wsitool.errors import InputError


def make_cohort(patients_by_class, slides_per_patient=1):
    return [
        SlideRecord(f"{label}{patient}-{slide}", f"{label}{patient}", None, {}, stratum=label)
        for label, patient_count in patients_by_class.items()
        for patient in range(patient_count)
        for slide in range(slides_per_patient)
    ]


@given(
    sizes=st.lists(st.integers(3, 40), min_size=2, max_size=4),
    slides_per_patient=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_splits_are_stratified_and_grouped_by_patient(sizes, slides_per_patient, seed):
    slides = assign_splits(
        make_cohort(dict(zip("abcd", sizes, strict=False)), slides_per_patient), 0.1, 0.2, seed
    )
    assert len({(slide.stratum, slide.split) for slide in slides}) == 3 * len(sizes)
    assert len({(slide.patient, slide.split) for slide in slides}) == sum(sizes)


def test_split_fractions_hold_within_each_class():
    slides = make_cohort({"a": 100, "b": 50})
    assigned_slides = assign_splits(slides, 0.1, 0.2, 0)
    assert Counter(slide.stratum + slide.split for slide in assigned_slides) == {
        **{"atrain": 72, "aval": 8, "atest": 20},
        **{"btrain": 36, "bval": 4, "btest": 10},
    }


def test_seed_determines_splits():
    slides = make_cohort({"a": 100, "b": 50})
    splits, same_seed_splits, other_seed_splits = (
        assign_splits(slides, 0.1, 0.2, seed) for seed in (0, 0, 1)
    )
    assert splits == same_seed_splits != other_seed_splits


def test_patient_with_two_classes_stays_in_one_split():
    slides = [slide._replace(patient=slide.patient[1:]) for slide in make_cohort({"a": 20, "b": 5})]
    assigned_slides = assign_splits(slides, 0.1, 0.2, 0)
    assert len({(slide.patient, slide.split) for slide in assigned_slides}) == 20
    assert len({(slide.stratum, slide.split) for slide in assigned_slides}) == 6


def test_table_splits_are_kept_when_validation_is_drawn():
    slides = make_cohort({"a": 12, "b": 12})
    preassigned_slides = [
        slide._replace(split="test" if index % 6 == 0 else "train")
        for index, slide in enumerate(slides)
    ]
    assigned_slides = assign_splits(preassigned_slides, 0.2, 0.5, 0)
    assert [slide for slide in assigned_slides if slide.split == "test"] == preassigned_slides[::6]
    assert Counter(slide.split for slide in assigned_slides) == {"train": 16, "val": 4, "test": 4}
    assert assign_splits(assigned_slides, 0.5, 0.5, 7) == assigned_slides


def test_patient_in_two_table_splits_is_rejected():
    with pytest.raises(InputError, match="more than one split: P"):
        assign_splits(
            [SlideRecord("1", "P", "train", {}), SlideRecord("2", "P", "test", {})], 0.1, 0.2, 0
        )


def get_patients(rows, split):
    return {row.patient for row in rows if row.split == split}


@given(seed=st.integers(0, 999), removed=st.sets(st.integers(0, 51), min_size=2, max_size=2))
def test_removing_two_patients_replaces_at_most_two_test_patients(seed, removed):
    rows = make_cohort({"a": 26, "b": 26})
    remaining_rows = [row for index, row in enumerate(rows) if index not in removed]
    test_patients, new_test_patients = (
        get_patients(assign_splits(cohort, 0.1, 0.2, seed), "test")
        for cohort in (rows, remaining_rows)
    )
    assert len(test_patients) == 10
    assert len(test_patients - new_test_patients) <= 2


def assign_folds(rows, config):
    cohorts = config.split_cohort(rows).items()
    return {name: member.fold for member, rows in cohorts for name in get_patients(rows, "oof")}


@given(seed=st.integers(0, 999), removed=st.integers(0, 99))
def test_removing_a_patient_moves_fewer_patients_than_there_are_folds(seed, removed):
    rows, config = make_cohort({"a": 70, "b": 30}), SplitConfig(0.1, None, 5, None, 1, seed)
    folds, new_folds = (
        assign_folds(rows, config),
        assign_folds(rows[:removed] + rows[removed + 1 :], config),
    )
    assert sum(folds[patient] != fold for patient, fold in new_folds.items()) < 5


@given(sizes=st.lists(st.integers(5, 40), min_size=2, max_size=4), seed=st.integers(0, 99))
def test_folds_divide_each_class_evenly(sizes, seed):
    patients_by_class = dict(zip("abcd", sizes, strict=False))
    folds = assign_folds(
        make_cohort(patients_by_class, 2), SplitConfig(0.1, None, 5, None, 1, seed)
    )
    counts = Counter((patient[0], fold) for patient, fold in folds.items())
    assert len(folds) == sum(sizes)
    for label, size in patients_by_class.items():
        assert {counts[label, fold] for fold in "01234"} <= {size // 5, -(-size // 5)}


def test_folds_and_members_validate_on_different_patients():
    cohorts = (
        SplitConfig(0.1, None, 3, None, 2, 0).split_cohort(make_cohort({"a": 60, "b": 60})).values()
    )
    assert not set.intersection(*(get_patients(rows, "val") for rows in cohorts))
    assert len({frozenset(get_patients(rows, "val")) for rows in cohorts}) == 6


def test_train_fractions_are_nested_with_one_test_set():
    rows, config = make_cohort({"a": 100, "b": 50}), SplitConfig(0.1, None, None, None, 1, 0)
    quarter_cohort, half_cohort = (
        config._replace(train_fraction=fraction).split_cohort(rows)[MemberId("")]
        for fraction in (0.25, 0.5)
    )
    assert [len(get_patients(rows, "unused")) for rows in (quarter_cohort, half_cohort)] == [90, 60]
    assert get_patients(half_cohort, "unused") < get_patients(quarter_cohort, "unused")
    assert get_patients(quarter_cohort, "test") == get_patients(half_cohort, "test")


def test_repeats_redraw_only_folds():
    rows, config = make_cohort({"a": 30, "b": 30}), SplitConfig(0.1, 0.2, 3, None, 1, 0)
    folds, other_folds = assign_folds(rows, config), assign_folds(rows, config._replace(repeat=1))
    assert folds.keys() == other_folds.keys()
    assert folds != other_folds
