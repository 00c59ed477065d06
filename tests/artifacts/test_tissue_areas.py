import pytest

from wsitool.artifacts.tissue_areas import (
    Core,
    TissueAreas,
    build_area_columns,
    find_gleason_classes,
)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (
            ["Benign", "Gleason3", "gleason_pattern_4", "GP5"],
            ["Gleason3", "gleason_pattern_4", "GP5"],
        ),
        (["NC", "G3", "G4", "Gleason 4 cribriform"], ["G3", "G4", "Gleason 4 cribriform"]),
        (["G1", "G2", "G3", "G4"], []),
        (["3", "Tumor", "Gleason 3+4", "Gleason 34", "Grade 3"], []),
    ],
)
def test_gleason_patterns_are_recognized_by_name(classes, expected):
    assert find_gleason_classes(classes) == expected


def test_patient_columns_weight_slides_by_area():
    first = TissueAreas({"other": 0.5, "GP3": 0.5, "GP4": 0}, "other", 9, 2, 1, [Core(4, 2, 0, 0)])
    second = TissueAreas(
        {"other": 0.5, "GP3": 0, "GP4": 0.5}, "other", 9, 6, 0.75, [Core(9, 5, 0, 0)]
    )
    assert build_area_columns([first, second]) == {
        **{"area_mm2_other": 4, "area_mm2_GP3": 1, "area_mm2_GP4": 3},
        **{"area_fraction_other": 0.5, "area_fraction_GP3": 0.125, "area_fraction_GP4": 0.375},
        **{"classified_fraction": 0.8, "tumor_percent_GP3": 25, "tumor_percent_GP4": 75},
        **{
            "tumor_length_mm": 7,
            "core_tumor_lengths_mm": "2.00;5.00",
            "core_lengths_mm": "4.00;9.00",
        },
    }
