from pathlib import Path

import polars as pl
import pytest

from wsitool.cohort.filters import parse_filters
from wsitool.cohort.input_slides import InputSlides
from wsitool.cohort.labels import open_table, read_labels
from wsitool.cohort.splits import SplitConfig
from wsitool.errors import InputError
from wsitool.options.groups import LabelTable
from wsitool.slides.identity import Region


def make_inputs(names_by_slide, last_position=None, count=None):
    regions = {
        f"{slide}__{name}": Region(name, count or len(names), "digest", last_position)
        for slide, names in names_by_slide.items()
        for name in names
    }
    return InputSlides(list(regions), regions)


def read_table(rows, inputs, allow_missing=False, header="slide_id,label", **options):
    Path("labels.csv").write_text("\n".join([header, *rows]))
    table, available = LabelTable("labels.csv", **options), inputs.ids if allow_missing else None
    columns = {"label": "--label-column"}
    return read_labels(table, open_table(table), columns, {}, available=available, inputs=inputs)


def test_slide_row_labels_each_region_without_row():
    inputs = make_inputs({"s": "123", "t": "12"})
    labels = read_table(["s,a", "s__2,b", "s__3,", "t,c"], inputs, where="label!=c")
    assert [(row.slide, row.values["label"]) for row in labels.rows] == [
        ("s__1", "a"),
        ("s__2", "b"),
    ]
    assert labels.exclusion_reasons.keys() == {"s__3", "t__1", "t__2"}


def test_directory_prefix_does_not_link_slides():
    regions = make_inputs({"s": "12"}).regions
    inputs = InputSlides([*regions, "a__1", "a__2"], regions)
    rows = read_table(["a__1,x", "a__2,y", "s__1,x", "s__2,y"], inputs).rows
    assert [row.sampling_unit for row in rows] == ["a__1", "a__2", "s__1", "s__1"]


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize("seed", range(3))
def test_splits_divide_neither_slide_nor_patient(folds, seed):
    inputs = make_inputs({f"tma{index}": "1234" for index in range(9)})
    # The last core of every third slide belongs to the first patient of the next slide.
    rows = [f"{key},{'ab'[i % 2]},p{i + (i % 12 == 3)}" for i, key in enumerate(inputs.ids)]
    records = read_table(rows, inputs, header="slide_id,label,patient_id").rows
    records = [row._replace(stratum=row.values["label"]) for row in records]
    for cohort in SplitConfig(0.2, None, folds, None, 1, seed).split_cohort(records).values():
        assert len({row.split for row in cohort}) == 3
        assert len({(row.slide[:4], row.split) for row in cohort}) == 9
        assert len({(row.patient, row.split) for row in cohort}) == 33


def test_split_column_that_divides_slide_is_rejected():
    inputs = make_inputs({"s": "12"})
    rows = read_table(["s__1,a,train", "s__2,b,test"], inputs, header="slide_id,label,split").rows
    with pytest.raises(InputError, match="s__1 and s__2 are not in the same split"):
        SplitConfig(0.2, None, None, None, 1, 0).split_cohort(rows)


def test_single_slide_cohort_error_names_cause():
    inputs = make_inputs({"s": "123456"})
    rows = read_table([f"{key},a" for key in inputs.ids], inputs).rows
    with pytest.raises(InputError, match="regions of a slide stay in one split"):
        SplitConfig(0.2, None, None, None, 1, 0).split_cohort(rows)


@pytest.mark.parametrize(
    ("names", "last_position", "listed"),
    [(["A1", "B9"], "B9", "C1"), (["A1", "B9"], "B9", "A10"), (["1", "2"], "2", "3")],
)
def test_row_beyond_last_position_is_rejected(names, last_position, listed):
    inputs = make_inputs({"s": names}, last_position)
    with pytest.raises(InputError, match=f"lists s__{listed}, but the regions of s end at"):
        read_table([f"s__{name},a" for name in (*names, listed)], inputs, allow_missing=True)


@pytest.mark.parametrize(("row", "where"), [("s__C1,", None), ("s.tif__C01,control", "label=a")])
def test_excluded_row_beyond_last_position_is_rejected(row, where):
    inputs = make_inputs({"s": ["A1", "B2"]}, "B2")
    with pytest.raises(InputError, match="lists s__C1, but the regions of s end at B2"):
        read_table(["s__A1,a", "s__B2,a", row], inputs, where=where)


def test_region_id_may_have_suffix_and_leading_zero():
    rows = read_table(["s.tif__A1,a", "s__b02,b"], make_inputs({"s": ["A1", "B2"]}, "B2")).rows
    assert [(row.slide, row.values["label"]) for row in rows] == [("s__A1", "a"), ("s__B2", "b")]


def test_annotation_name_keeps_leading_zero():
    rows = read_table(["s.tif__01,a"], make_inputs({"s": ["01", "1"]})).rows
    assert [row.slide for row in rows] == ["s__01"]


def test_error_for_repeated_slide_suggests_region_id():
    with pytest.raises(InputError, match=r"again with another label; .* such as s__1"):
        read_table(["s,a", "s,b"], make_inputs({"s": "12"}))


@pytest.mark.parametrize("table_id", ["tma1_A2", "TMA1-a02", "tma1A2", "tma1__A-2", "tma1__2A"])
def test_misspelled_override_of_slide_row_is_rejected(table_id):
    inputs = make_inputs({"tma1": ["A1", "A2"]}, "A2")
    with pytest.raises(InputError, match=f"lists {table_id}, which matches no .* tma1__A2, or"):
        read_table(["tma1,a", f"{table_id},b"], inputs, allow_missing=True)


def test_misspelled_annotation_name_is_rejected():
    with pytest.raises(InputError, match="Write one of s__left, s__right"):
        read_table(["s,a", "s__lfet,b"], make_inputs({"s": ["left", "right"]}), allow_missing=True)


def test_lost_core_and_absent_slide_are_not_misspellings(caplog):
    inputs = make_inputs({"s1": ["A1", "A3"]}, "A3")
    assert len(read_table(["s1,a", "s1__A2,b", "s11,b"], inputs, allow_missing=True).rows) == 2
    assert "these rows match no region: s1__A2." in caplog.text


def test_splits_from_gives_new_region_its_slides_split():
    splits = {"r": "train", "s": "val", "t": "test"}
    ids = [f"{slide}__1" for slide in splits]
    Path("model/run").mkdir(parents=True)
    table = pl.DataFrame({"slide_id": ids, "patient_id": ids, "split": list(splits.values())})
    table.write_parquet("model/run/splits.parquet")
    inputs = make_inputs(dict.fromkeys(splits, "12"))
    rows = read_table([f"{key},a" for key in inputs.ids], inputs).rows
    config = SplitConfig(0.2, None, None, None, 1, 0, splits_from="model")
    (cohort,) = config.split_cohort(rows).values()
    assert [row.split for row in cohort] == ["train", "train", "val", "val", "test", "test"]


def test_slide_that_lacks_regions_needs_allow_missing():
    inputs = make_inputs({"s": "12"}, count=3)
    with pytest.raises(InputError, match=r"s \(2 of 3\).*--allow-missing"):
        read_table(["s,a"], inputs)
    assert len(read_table(["s,a"], inputs, allow_missing=True).rows) == 2


def test_whole_slide_beside_its_regions_is_rejected():
    regions = make_inputs({"s": "12"}).regions
    with pytest.raises(InputError, match="both the whole slide s and its regions"):
        read_table(["s,a"], InputSlides(["s", *regions], regions))


def test_regions_of_different_layouts_are_rejected():
    regions = {"s__1": Region("1", 2, "old", "2"), "s__A1": Region("A1", 2, "new", "A2")}
    with pytest.raises(InputError, match="split it differently"):
        read_table(["s,a"], InputSlides(list(regions), regions))


@pytest.mark.parametrize(("directory", "label"), [("x", "a"), ("y", "b"), ("xy", None)])
def test_slide_keeps_label_when_same_named_slide_is_absent(directory, label):
    inputs = InputSlides(["1", "2"], {}, lambda name: Path("slides", directory, f"{name}.svs"))
    rows = read_table(["x/1,a", "y/1,b", "x/2,c"], inputs, allow_missing=True).rows
    assert {row.slide: row.values["label"] for row in rows}.get("1") == label


@pytest.mark.parametrize("other_id", ["y__1", "1"])
def test_only_listed_slide_of_its_name_matches_id_with_directory(other_id):
    rows = read_table(
        ["data/x/1.svs,a", "data/y/2.svs,b"], InputSlides(["x__1", other_id, "2"])
    ).rows
    assert {row.slide: row.values["label"] for row in rows} == {"x__1": "a", "2": "b"}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("slide_id!=S21-7,S21-8", "slide_id!=(2 ids)"),
        ("Patient ID=P7", "Patient ID=(1 id)"),
        ("accession_number=77", "accession_number=(1 id)"),
        ("who=P7", "who=(1 id)"),
        ("sample_type=Primary", "sample_type=Primary"),
        ("project_id=KIRC", "project_id=KIRC"),
    ],
)
def test_report_text_of_filter_omits_ids(condition, expected):
    (row_filter,) = parse_filters(condition, "--where")
    assert row_filter.redact_ids({"patient_column": "who"}) == expected
