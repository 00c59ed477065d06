import re
from pathlib import Path

import openpyxl
import polars as pl
import pytest

from tests.bags import write_labels
from tests.tables import read_labels, read_slide_records
from wsitool.cohort.labels import match_slides
from wsitool.errors import InputError
from wsitool.options.groups import LabelTable

CSV_TEXT = (
    "slide_id,patient_id,label,split\n007,P1,tumor,train\na.b,P2,normal,val\nc,P3,tumor,test\n"
)
EXPECTED_ROWS = [
    ("007", "tumor", "P1", "train"),
    ("a.b", "normal", "P2", "val"),
    ("c", "tumor", "P3", "test"),
]


def read_text_table(text, encoding="utf-8", **columns):
    Path("labels.csv").write_bytes(text.encode(encoding))
    return read_labels(LabelTable("labels.csv", **columns))


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT,
        *(CSV_TEXT.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
        CSV_TEXT.replace("\n", "\r"),
        re.sub(r"[\w.]+", r'"\g<0>"', CSV_TEXT).replace(",", ";"),
        "Cohort 3, second reading\n\n" + CSV_TEXT.replace("\n", "\n,,,\n\n"),
        CSV_TEXT.replace("slide_id,patient_id,label,split", "Slide ID,case_id,LABEL,Split"),
        CSV_TEXT.replace("a.b", "scans/a.b.SVS").replace("val", "Validation"),
        CSV_TEXT + "d,P4,,train\ne,P5,NA,train\n",
        CSV_TEXT + CSV_TEXT,
        *(CSV_TEXT + f"c,P3,{label},test\n" for label in ("Tumor ", "tumor.", "ｔｕｍｏｒ")),
    ],
)
def test_csv_dialects_parse_to_same_rows(text):
    assert read_text_table(text) == EXPECTED_ROWS


def test_parquet_parses_to_same_rows_as_csv():
    pl.read_csv(CSV_TEXT.encode(), infer_schema=False).write_parquet("labels.parquet")
    assert read_labels(LabelTable("labels.parquet")) == EXPECTED_ROWS


def test_column_options_select_other_headers():
    text = CSV_TEXT.replace("slide_id,patient_id,label", "image,donor,dx")
    assert (
        read_text_table(text, slide_column="image", label_column="dx", patient_column="donor")
        == EXPECTED_ROWS
    )


def test_only_tcga_barcodes_group_slides_without_patient_column():
    slides = read_text_table(
        "slide_id,label\nTCGA-AB-1234-01Z.X1,a\nTCGA-AB-1234-01Z.X2,a\nother,b\n"
    )
    assert [slide.patient for slide in slides] == ["TCGA-AB-1234", "TCGA-AB-1234", "other"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("slide_id,label\n", "gives no slide a label"),
        (CSV_TEXT.replace("label", "dx"), "no column 'label', only dx, .*--label-column"),
        (CSV_TEXT.replace("slide_id", "image"), "no column 'slide_id'.*--slide-column"),
        (CSV_TEXT.replace("split", "Label"), "2 columns named label"),
        (CSV_TEXT + "c,P3,normal,test\n", "row 5 lists c again"),
        (CSV_TEXT + "d,,normal,test\n", "row 5 has no patient"),
        (CSV_TEXT + ",P4,normal,test\n", "row 5 has a label but no slide"),
        (CSV_TEXT + "d,P4,normal,holdout\n", "row 5 has the split 'holdout'"),
        (CSV_TEXT + "d,P4,tumor, small,test\n", "row 5 has more cells"),
        (CSV_TEXT + 'd,P4,"tumor,test\ne,P5,tumor,test\n', "cannot read"),
    ],
)
def test_invalid_table_error_states_cause(text, message):
    with pytest.raises(InputError, match=message):
        read_text_table(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_excel_encodings_parse_to_same_rows_as_utf8(encoding):
    text = CSV_TEXT.replace("tumor", "bénin – “x”").replace(",", "\t")
    assert read_text_table(text, encoding) == read_text_table(text)
    assert read_text_table(text, encoding)[0].label == "bénin – “x”"


@pytest.mark.slow
def test_panda_table_parses_unmodified(real_data):
    panda_rows = read_labels(
        LabelTable(real_data / "tables/panda-train.csv", "image_id", "isup_grade")
    )
    assert (len(panda_rows), {slide.label for slide in panda_rows}) == (10616, set("012345"))


def test_last_row_of_totals_is_skipped():
    path = write_labels(count=3, slide_id=["a", "b", "Total"], age=[50, 60, 110])
    rows = read_slide_records(LabelTable(path, value_column="age"))
    assert [row.slide for row in rows] == ["a", "b"]


@pytest.fixture
def workbook():
    """A sheet of notes, then the labels below a title, with 007 stored as a formatted number."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the cohort"])
    sheet = workbook.create_sheet("labels")
    for row in (["Cohort 3"], [], *(line.split(",") for line in CSV_TEXT.split())):
        sheet.append(row)
    sheet["A4"], sheet["A4"].number_format = 7, "000"
    return workbook


def test_workbook_cells_parse_as_displayed(workbook):
    workbook.save("labels.XLSX")
    assert read_labels(LabelTable("labels.XLSX")) == EXPECTED_ROWS


def test_workbook_with_two_matching_sheets_is_rejected(workbook):
    workbook.copy_worksheet(workbook["labels"])
    workbook.save("labels.xlsx")
    with pytest.raises(InputError, match="several sheets"):
        read_labels(LabelTable("labels.xlsx"))


def test_error_lists_every_conflicting_row():
    with pytest.raises(InputError, match=r"(?s)row 5 lists c again.*row 6 lists 007 again"):
        read_text_table(CSV_TEXT + "c,P3,normal,test\n007,P9,tumor,train\n")


def test_slide_matching_ignores_only_case_normalization_and_missing_uuid():
    barcode, uuid_suffix, other_uuid_suffix = (
        "TCGA-AB-1234-01Z-00-DX1",
        f".{'a' * 36}",
        f".{'B' * 36}",
    )
    read_text_table(
        f"slide_id,label\n{barcode},x\ncafé,x\nCASE,x\n7,x\n{barcode[:-1]}2{uuid_suffix},y\n"
    )
    rows = read_slide_records(LabelTable("labels.csv"))
    ids = [
        barcode + uuid_suffix,
        f"{barcode[:-1]}2{other_uuid_suffix}",
        "cafe\u0301",
        "Case",
        "007",
    ]
    matched_ids = {slide.slide for slide in match_slides(rows, ids)}
    assert matched_ids.intersection(ids) == {barcode + uuid_suffix, "cafe\u0301", "Case"}


def test_slide_table_joins_patient_rows_to_slides():
    Path("slides.csv").write_text("FILENAME,PATIENT\na.svs,p1\nb.svs,P1\nc.svs,P2\nd.svs,P4\n")
    patient_csv = "Patient,label\nP1,x\nP2,y\nP3,y\n"
    rows = read_text_table(patient_csv, slide_table="slides.csv")
    assert rows == [("a", "x", "P1", None), ("b", "x", "P1", None), ("c", "y", "P2", None)]
    with pytest.raises(InputError, match="--slide-table"):
        read_text_table(patient_csv)


def test_sicap_workbook_parses_unmodified(real_data):
    tables = real_data / "tables"
    sicap_rows = read_labels(
        LabelTable(tables / "sicapv2-wsi-labels.xlsx", None, "Gleason_primary")
    )
    assert (len(sicap_rows), sicap_rows[0]) == (155, ("16B0001851", "4", "667360", None))


def test_tcga_workbook_joins_to_slide_table(real_data):
    tables = real_data / "tables"
    slides = pl.read_csv(tables / "TCGA-PRAD-DX_SLIDE.csv")
    label_table = LabelTable(
        tables / "TCGA-PRAD-DX_CLINI.xlsx",
        None,
        "APC_driver",
        slide_table=tables / "TCGA-PRAD-DX_SLIDE.csv",
    )
    files = [f"{name}.{'0' * 36}" for name in slides["FILENAME"]]
    rows = match_slides(read_slide_records(label_table), files)
    assert len(rows) > 400
    assert all(slide.slide in files and slide.slide.startswith(slide.patient) for slide in rows)


@pytest.mark.parametrize(
    ("name", "header", "column", "class_count", "slide_count"),
    [
        ("cbioportal-tcga-paad-patient.txt", "PATIENT_ID", "DFS_STATUS", 2, None),
        ("gdc-tcga-lihc-clinical.tsv", "cases.submitter_id", "diagnoses.tumor_grade", 4, 372),
    ],
)
def test_portal_exports_parse_unmodified(real_data, name, header, column, class_count, slide_count):
    path = real_data / "tables" / name
    table = pl.read_csv(
        path, separator="\t", comment_prefix="#", infer_schema=False, quote_char=None
    )
    ids = table[header].unique().sort()
    pl.DataFrame({"slide_id": ids + "-DX1", "patient_id": ids}).write_csv("slides.csv")
    slides = read_labels(LabelTable(path, None, column, header, slide_table="slides.csv"))
    labeled_count = table.filter(pl.col(column).str.contains(r"^(G|\d)"))[header].n_unique()
    assert len({slide.label for slide in slides}) == class_count
    assert len(slides) == (slide_count or labeled_count)
