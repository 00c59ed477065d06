"""The table of `view --review`, through the viewer's HTTP interface."""

import csv
import json
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.slide_files import write_slide
from tests.viewer_client import fetch_body, fetch_embedded_json, send_request, start_viewer
from wsitool.cohort.input_slides import InputSlides
from wsitool.cohort.labels import open_table, read_labels
from wsitool.errors import InputError
from wsitool.options.groups import LabelTable
from wsitool.slides.identity import Region
from wsitool.utils.formulas import escape_formula, unescape_formula
from wsitool.viewer.review_file import ReviewFile
from wsitool.viewer.review_table import CellEdit, ReviewedSlide, ReviewTable

REVIEW_PATH = Path("review.csv")
SLIDE_IDS = ["=cmd()", "a", "b"]  # in the viewer's order


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    directory = tmp_path_factory.mktemp("review")
    for slide_id in SLIDE_IDS:
        write_slide(directory / f"{slide_id}.tif", np.zeros((64, 64, 3), np.uint8))
    return directory


def post_edits(url, index, headers=None, **edits):
    """Send each column's `(old, new)` or new value. Return the status and the response body."""
    pairs = {name: edit if isinstance(edit, tuple) else ("", edit) for name, edit in edits.items()}
    body = json.dumps({name: {"old": old, "new": new} for name, (old, new) in pairs.items()})
    response, content = send_request(url, f"{index}/review", headers, body.encode())
    return response.status, json.loads(content) if response.status == 200 else content.decode()


def read_rows(path=REVIEW_PATH, separator=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=separator))


@pytest.mark.slow
def test_corrected_labels_retrain_model(cli, cohort, disable_cohort_repetition):
    def train_model(labels_path, name):
        options = "--arch", "mean", "--set", "epochs=1", "-o", name
        cli("train", cohort / "features", "--labels", labels_path, *options)
        return pl.read_parquet(f"{name}/run/splits.parquet")

    splits = train_model(cohort / "labels.csv", "model")
    labels = dict(splits["slide_id", "label"].rows())
    with start_viewer("model/run", review=REVIEW_PATH, labels=cohort / "labels.csv") as viewer:
        slide_id = fetch_embedded_json(viewer.url, "0/", "metadata")["id"]
        classes = fetch_embedded_json(viewer.url, "0/", "review-form")["classes"]["label"]
        new_label = next(name for name in classes if name != labels[slide_id])
        post_edits(viewer.url, 0, review_verdict="disagree", label=(labels[slide_id], new_label))
    new_splits = train_model(REVIEW_PATH, "retrained")
    assert dict(new_splits["slide_id", "label"].rows()) == labels | {slide_id: new_label}

    # A table that starts empty records the patient, so that `train` keeps their slides together.
    with start_viewer("model/run", review="empty.csv") as viewer:
        post_edits(viewer.url, 0, review_verdict="agree")
    (row,) = read_rows(Path("empty.csv"))
    expected = pl.read_parquet("model/run/predictions.parquet").filter(slide_id=slide_id)
    actual = tuple(row[name] for name in ("patient_id", "review_prediction", "review_model"))
    assert actual == expected["patient_id", "prediction", "model"].row(0)


def test_text_is_escaped_for_spreadsheets_and_read_back_unchanged(slides):
    values = {"label": "+ve", "review_note": '@SUM(1;2), "é"\n-second line'}
    with start_viewer(slides, review=REVIEW_PATH) as viewer:
        assert post_edits(viewer.url, 0, **values)[1]["values"].items() >= values.items()
    assert not any(value.startswith(tuple("=+-@")) for value in read_rows()[0].values())
    options = LabelTable(REVIEW_PATH)
    labels = read_labels(options, open_table(options), {"label": ""}, {"review_note": ""})
    assert [(row.slide, row.values) for row in labels.rows] == [("=cmd()", values)]
    assert list(Path().iterdir()) == [REVIEW_PATH]


@given(st.text("'=+-@1.a\t"))
@example("'=1")
def test_formula_escaping_is_reversible(text):
    assert unescape_formula(escape_formula(text)) == text


def test_edit_keeps_other_rows_columns_and_file_mode(slides):
    REVIEW_PATH.write_text(
        "Slide ID;age;label;review_verdict;total\n"
        'scans/A.svs;-1,5;x;;=B2*2\nother;007;"y;z";agree\n'
    )
    REVIEW_PATH.chmod(0o640)
    Path("link.csv").symlink_to(REVIEW_PATH)
    with start_viewer(slides, review="link.csv") as viewer:
        with REVIEW_PATH.open("a") as file:
            file.write("added later;3\n")
        post_edits(viewer.url, 1, label=("x", "y"))
        post_edits(viewer.url, 1, label=("y", "z"))
    rows = [list(row.values()) for row in read_rows(separator=";")]
    assert [row[:6] for row in rows] == [
        ["scans/A.svs", "-1,5", "z", "", "=B2*2", "x"],  # the last is label_before_review
        ["other", "007", "y;z", "agree", "", ""],
        ["added later", "3", "", "", "", ""],
    ]
    assert stat.S_IMODE(REVIEW_PATH.stat().st_mode) == 0o640


def test_existing_review_is_continued_despite_labels_option(slides):
    Path("labels.csv").write_text("slide_id,label,site\na,x,NA\nb,x,=north\n")
    with start_viewer(slides, review=REVIEW_PATH, labels="labels.csv") as viewer:
        post_edits(viewer.url, 1, label=("x", "y"), review_verdict="unsure")
    with start_viewer(slides, review=REVIEW_PATH, labels="labels.csv") as viewer:
        rows = fetch_embedded_json(viewer.url, "index.html", "cohort")["slides"]
    assert [row["verdict"] for row in rows] == ["not reviewed", "unsure", "not reviewed"]
    assert [(row["label"], row["site"]) for row in read_rows()] == [("y", "NA"), ("x", "'=north")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"slide_id,label\na,x\n", "is not a review table"),
        (b"", "is not a review table"),
        (b"slide_id,review_verdict\n\xe9,\n", "is not UTF-8"),
        (b"slide_id,review_verdict\na,,extra\n", "more values than the header"),
        (b'slide_id,review_verdict\na,"\nb,\n', "cannot read"),
    ],
)
def test_file_that_is_not_a_valid_review_table_is_kept(cli, slides, content, message):
    REVIEW_PATH.write_bytes(content)
    assert message in cli("view", slides, "--review", REVIEW_PATH, status=1).stderr
    assert REVIEW_PATH.read_bytes() == content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--review review.xlsx", "--review takes a .csv file"),
        ("--review absent/review.csv", "is not a writable directory"),
        ("--labels labels.csv", "--labels needs --review"),
    ],
)
def test_invalid_review_option_is_rejected(cli, slides, options, message):
    assert message in cli("view", slides, *options.split(), status=2).stderr
    assert list(Path().iterdir()) == []


def test_rejected_requests_leave_table_unchanged(slides):
    with start_viewer(slides, review=REVIEW_PATH) as viewer:
        url = viewer.url
        assert post_edits(url, 1, {"Origin": url[: url.index("/", 7)]}, label="x")[0] == 200
        content = REVIEW_PATH.read_bytes()
        for headers, status in [
            ({"Origin": "http://example.invalid"}, 403),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Site": "cross-site"}, 403),
            ({"Host": "example.invalid", "Origin": "http://example.invalid"}, 400),
        ]:
            assert post_edits(url, 2, headers, label="x")[0] == status, headers
            assert send_request(url, "1/review", headers)[0].status == status, headers
        assert send_request(url, "/token/2/review", body=b"{}")[0].status == 403
        for edits in (
            {"slide_id": "x"},
            {"review_verdict": "x"},
            {"label": "\0"},
            {"label": 1},
            {},
        ):
            assert post_edits(url, 2, **edits)[0] == 400, edits
        assert post_edits(url, 1, label="stale", review_note="x")[1]["isConflict"]
        assert REVIEW_PATH.read_bytes() == content

        REVIEW_PATH.write_text("another file")
        assert post_edits(url, 2, label="x")[0] == 422
        assert b"is not a review table" in fetch_body(url, "index.html")
    assert REVIEW_PATH.read_text() == "another file"


def test_concurrent_servers_lose_no_edit(slides):
    def append_character(task):
        url, index, character = task
        note = ""
        while (result := post_edits(url, index, review_note=(note, note + character))[1])[
            "isConflict"
        ]:
            note = result["values"]["review_note"]

    with (
        start_viewer(slides, review=REVIEW_PATH) as first,
        start_viewer(slides, review=REVIEW_PATH) as second,
        ThreadPoolExecutor(6) as pool,
    ):
        urls = dict(zip("wxyz", [first.url, second.url] * 2, strict=True))
        tasks = [(url, index, character) for character, url in urls.items() for index in range(3)]
        list(pool.map(append_character, tasks))
    assert [sorted(row["review_note"]) for row in read_rows()] == [list("wxyz")] * 3


def test_change_by_another_program_during_save_is_kept(monkeypatch):
    def change_file(_):
        REVIEW_PATH.write_text("saved by a spreadsheet")
        return b""

    table = ReviewTable(REVIEW_PATH, InputSlides(["a"]), None)
    monkeypatch.setattr(ReviewFile, "encode", change_file)
    with pytest.raises(InputError, match="another program changed"):
        table.save_edits(ReviewedSlide("a"), {"label": CellEdit("", "x")}, ["label"])
    assert [path.read_text() for path in Path().iterdir()] == ["saved by a spreadsheet"]


def test_new_row_of_region_inherits_values_of_its_slide():
    REVIEW_PATH.write_text("slide_id,patient_id,label,review_verdict\na,p1,cancer,\n")
    region = Region("1", 1, "digest", "1")
    table = ReviewTable(REVIEW_PATH, InputSlides(["a__1"], {"a__1": region}), None)
    assert table.read_values("a__1", ["label"]) == {"label": "cancer"}
    table.save_edits(ReviewedSlide("a__1"), {"review_note": CellEdit("", "fold")}, ["label"])
    rows = [(row["slide_id"], row["patient_id"], row["label"]) for row in read_rows()]
    assert rows == [("a", "p1", "cancer"), ("a__1", "p1", "cancer")]


def test_original_value_of_each_label_is_kept_once():
    REVIEW_PATH.write_text("slide_id,label,grade,review_verdict\na,,high,\n")
    table = ReviewTable(REVIEW_PATH, InputSlides(["a"]), None)
    for column, old, new in [("label", "", "x"), ("label", "x", "y"), ("grade", "high", "low")]:
        table.save_edits(ReviewedSlide("a"), {column: CellEdit(old, new)}, [column])
    (row,) = read_rows()
    assert (row["label_before_review"], row["grade_before_review"]) == ("(none)", "high")
