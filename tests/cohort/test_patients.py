"""Grouping of slides into patients. All slide ids are constructed."""

import re
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tests.bags import write_labels
from tests.tables import read_slide_records
from wsitool.errors import InputError, UsageError
from wsitool.options.groups import LabelTable

RNG = np.random.default_rng(0)


def read_rows(slides, **options):
    labels = ["ab"[index % 2] for index in range(len(slides))]
    pl.DataFrame({"slide_id": slides, "label": labels}).write_csv("labels.csv")
    return read_slide_records(LabelTable("labels.csv", **options))


def count_patients(rows):
    return len({row.patient for row in rows})


@pytest.mark.parametrize(
    ("template", "patient_count", "slide_count"),
    [
        ("patient_{patient:03}_node_{slide}", 40, 5),
        ("patient_{patient:03}_node_{slide}", 3, 5),
        ("SOB_B_A-14-22{patient:03}AB-{magnification}-{slide:03}", 8, 30),
        ("C3L-{patient:05}-2{slide}", 12, 2),
        ("S21-{patient};A{slide};HE", 12, 3),
        ("S{year}-1{patient:03}{letter}", 30, 2),
        ("P{patient}_{serial}", 20, 2),
        ("scan{serial}_case{patient}", 6, 2),
        ("north_patient{patient}_{letter}", 6, 2),
        ("{patient}_{slide}", 12, 3),
        ("{name}_{slide}", 12, 3),
    ],
)
def test_proposed_pattern_recovers_patients(template, patient_count, slide_count):
    patient_by_slide = {
        template.format(
            patient=patient,
            slide=slide,
            serial=1000 + patient * slide_count + slide,
            letter=chr(65 + slide % 26),
            magnification=(40, 100)[slide % 2],
            year=18 + patient % 4,
            name=f"x{chr(97 + patient % 26)}",
        ): patient
        for patient in range(patient_count)
        for slide in range(slide_count)
    }
    with pytest.raises(InputError, match="--patient-pattern") as error:
        read_rows(list(patient_by_slide))
    pattern = shlex.split(re.search(r"--patient-pattern (\S+)", str(error.value))[1])[0]
    rows = read_rows(list(patient_by_slide), patient_pattern=pattern)
    pairs = {(row.patient, patient_by_slide[row.slide]) for row in rows}
    assert len(pairs) == count_patients(rows) == patient_count


@pytest.mark.parametrize(
    "slides",
    [
        [f"{name}_{index:03}" for name in ("tumor", "normal", "test") for index in range(50)],
        [f"site{site}_{index:03}" for site in range(12) for index in range(8)],
        [f"h{site}_{index:03}" for site in range(4) for index in range(30)],
        [f"G{grade}_{index:03}" for grade in (3, 4, 5) for index in range(20)],
        [f"S{10 + index % 14}-{7 * index:05}" for index in range(100)],
        [f"{year}_{index:03}" for year in range(2008, 2022) for index in range(5)],
        [f"2021-03-{day:02} 10.{minute}.00" for day in range(1, 20) for minute in (11, 25)],
        [f"{name}_case{index}" for name in ("tumor", "normal") for index in range(20)],
        [f"case_{index}_HE" for index in range(40)],
        [f"sample-{index:03}" for index in range(40)],
        [RNG.bytes(16).hex() for _ in range(2000)],
        [RNG.bytes(4).hex() for _ in range(2000)],
    ],
    ids=lambda slides: slides[0],
)
def test_ids_without_patient_stems_are_accepted(slides):
    rows = read_rows(slides)
    assert count_patients(rows) == len(slides)
    assert not any(row.is_patient_known for row in rows)


def test_patient_column_that_repeats_slide_ids_is_not_trusted():
    slides = [f"patient_{index // 2}_{index % 2}" for index in range(24)]
    path = write_labels(slide_id=slides, patient_id=slides)
    with pytest.raises(InputError, match="--patient-pattern"):
        read_slide_records(LabelTable(path))


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("s[", UsageError, "not a regular expression"),
        (r"s\d", UsageError, "needs parentheses"),
        ("(s1)", InputError, "no match of --patient-pattern, so s0"),
    ],
)
def test_unusable_pattern_is_rejected(pattern, error, message):
    with pytest.raises(error, match=message):
        read_slide_records(LabelTable(write_labels(patient_id=None), patient_pattern=pattern))


@pytest.mark.parametrize(
    "columns",
    [
        {"case": ["case", "control"]},
        {"case": [0, 1], "patient_id": None},
        {"case": ["LUAD", "LUSC", "normal"], "patient_id": None},
        {"case_id": [1, 2, 3]},
        {"patient": ["yes", "no"]},
        {"subject": ["patient", "control"], "patient_id": None, "case_id": "c{}".format},
    ],
)
def test_category_column_does_not_group_patients(columns):
    assert count_patients(read_slide_records(LabelTable(write_labels(**columns)))) == 24


def test_patient_column_option_resolves_conflicting_id_columns():
    path = write_labels(subject=["lung", "colon"])
    with pytest.raises(InputError, match="--patient-column patient_id"):
        read_slide_records(LabelTable(path))
    assert count_patients(read_slide_records(LabelTable(path, patient_column="patient_id"))) == 24


def test_spellings_of_one_patient_are_grouped():
    Path("labels.csv").write_text("slide_id,patient_id,label\na,p1,x\nb,P1,x\nc,p2,y\n")
    rows = read_slide_records(LabelTable("labels.csv"))
    assert [row.patient for row in rows] == ["P1", "P1", "p2"]


@pytest.mark.parametrize(
    "columns",
    [
        {"patient_id": None, "case_id": "c{}".format, "subject_id": lambda index: f"u{index % 12}"},
        {"patient_id": lambda index: ("{}", "{}.0")[index // 12].format(index % 12)},
        {"patient_id": lambda index: ("{}", "{:03}")[index // 12].format(index % 12)},
        {"patient_id": "p{}".format, "case_id": lambda index: index % 12},
    ],
)
def test_slides_that_share_any_id_are_grouped(columns):
    rows = read_slide_records(LabelTable(write_labels(**columns)))
    assert len({(row.patient, int(row.slide[1:]) % 12) for row in rows}) == 12
    assert count_patients(rows) == 12


def test_camelyon17_table_groups_five_nodes_per_patient(real_data):
    path = real_data / "tables/camelyon17-stage-labels.csv"
    options = {
        "where": "stage!=pN0,pN0(i+),pN1mi,pN1,pN2",
        "slide_column": "patient",
        "label_column": "stage",
    }
    with pytest.raises(InputError, match="500 slides into 100 patients"):
        read_slide_records(LabelTable(path, **options))
