"""Consistency of the terminal, report, model card and heatmaps, for trained models."""

import html
import json
import re
import shutil
from contextlib import chdir
from pathlib import Path
from urllib.parse import unquote

import polars as pl
import pytest

import wsitool
from tests.bags import run_train, write_cohort, write_labels
from tests.conftest import create_once
from wsitool.heatmaps import figure

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("disable_cohort_repetition", "skip_figures"),
]


def read_page(path="evaluation/index.html"):
    return html.unescape(Path(path).read_text())


def test_caveat_appears_once_in_terminal_card_report_and_result(cli):
    write_cohort()
    stderr = run_train(cli, labels=write_labels(patient_id=None)).stderr
    caveats = json.loads(Path("model/run/metrics.json").read_text())["caveats"]
    flags = pl.read_parquet("model/run/predictions.parquet")["flags"]
    assert [(caveat["code"], caveat["count"]) for caveat in caveats] == [
        ("unknown-patients", None),
        ("flagged-predictions", flags.str.contains("uncertain").sum()),
    ]
    messages = [caveat["message"] for caveat in caveats]
    result = wsitool.evaluate("model", "labels.csv")
    assert [caveat.message for caveat in result.caveats] == messages
    evaluate_stderr = cli("evaluate", "model", "--labels", "labels.csv").stderr
    for text in (stderr, evaluate_stderr, read_page("model/README.md"), read_page()):
        assert [" ".join(text.split()).count(message) for message in messages] == [1, 1]
    assert "shared no patient" not in read_page()


def test_missing_run_directory_causes_caveats_in_derived_results(cli):
    write_cohort(), write_labels()
    run_train(cli, "-o", "original")
    shutil.copytree("original", "copy", ignore=shutil.ignore_patterns("run"))
    wsitool.predict("features", model="copy")
    codes = [caveat.code for caveat in wsitool.evaluate("predictions", "labels.csv").caveats]
    assert "unknown-training-set" in codes
    assert "training set is unknown, and may include these patients" in read_page()

    options = {"arch": "mean", "set": {"epochs": 1, "width": 8}}
    for name, parent in (("child", "copy"), ("grandchild", "child")):
        report = wsitool.train("features", "labels.csv", name, init=parent, **options).report
        assert report.caveats[0].code == "unknown-inherited-training-set"


def test_methods_match_options_of_gtp_run(cli):
    write_cohort(suffix=".h5")
    write_labels(label=["MSS", "MSI-H", "MSI-L", "MSI-H"])
    run_train(cli, "--merge", "MSI-L=MSS", settings=("--arch", "gtp", "--set", "epochs=2"))
    wsitool.evaluate("model", "labels.csv")
    assert "labels were renamed or merged: MSI-L=MSS" in read_page()
    assert "used a sample" not in read_page()


@pytest.fixture
def patient_threshold(cli, disable_cohort_repetition, shared_directory):
    """Copy `features/`, `labels.csv` and a `--per patient` model, and return its threshold."""

    def create_model(directory):
        with chdir(directory):
            write_cohort(suffix=".h5")
            write_labels(label=["normal"] * 2 + ["tumour"] * 2, patient_id=get_patient_id)
            run_train(cli, "--per", "patient")

    source = create_once(shared_directory / "patient_model", create_model)
    shutil.copytree(source, ".", dirs_exist_ok=True)
    return json.loads(Path("model/model.json").read_text())["targets"][0]["threshold"]


def get_patient_id(slide_index):
    return f"p{slide_index // 2}"


def test_predict_prints_threshold_of_patient_prediction(cli, patient_threshold):
    result = cli("predict", "features/s0.h5", "features/s1.h5", "--clinical", "labels.csv")
    heading, _, line = result.stdout.splitlines()
    row = dict(zip(heading.split(), line.split(), strict=True))
    assert row["threshold_tumour"] == f"{patient_threshold:.3f}"
    assert "a patient's prediction" in result.stderr


def test_heatmap_shows_threshold_of_patient_prediction(patient_threshold, monkeypatch):
    table = pl.read_parquet("model/run/predictions.parquet")
    slide_id, lines = table["slide_ids"][0][0], []
    monkeypatch.setattr(
        figure._VerticalLayout, "add_text", lambda _, text, *__, **___: lines.append(text)
    )
    wsitool.heatmap(f"model/run/{slide_id}.attention.parquet", as_=["png", "html"])
    threshold_text = f"Threshold: tumour above {patient_threshold:.1%}"
    assert {f"Patient's prediction: {table['prediction'][0]}", threshold_text} <= set(lines)
    page = read_page(f"heatmaps/{slide_id}.heatmap.html")
    assert threshold_text in page
    assert "Patient's prediction: " in page


@pytest.mark.usefixtures("patient_threshold")
def test_report_links_only_heatmaps_of_same_prediction(monkeypatch):
    table = pl.read_parquet("model/run/predictions.parquet")
    slide_id = table["slide_ids"][0][0]
    wsitool.heatmap(f"model/run/{slide_id}.attention.parquet", as_=["html"])
    # A heatmap with a matching file name but another prediction must not be linked.
    other_slide_id = table["slide_ids"][1][0]
    shutil.copy(f"heatmaps/{slide_id}.heatmap.html", f"heatmaps/{other_slide_id}.heatmap.html")
    monkeypatch.setattr("wsitool.evaluation.report.heatmap_links.SCORE_TOLERANCE", 1e-9)
    opposite_class = {"normal": "tumour", "tumour": "normal"}
    labels = {
        slide: opposite_class[prediction]
        for slides, prediction in table["slide_ids", "prediction"].iter_rows()
        for slide in slides
    }
    write_labels(label=lambda index: labels.get(f"s{index}", "normal"), patient_id=get_patient_id)
    wsitool.evaluate("model", "labels.csv")
    (url,) = re.findall(r'href="([^"#]*heatmap[^"]*)"', read_page())
    assert Path("evaluation", unquote(url)).samefile(f"heatmaps/{slide_id}.heatmap.html")


def test_repeats_share_one_summary_row_and_run_name(cli):
    write_cohort(), write_labels()
    lines = run_train(cli, "--repeats", "2", "--name", "baseline").stderr.splitlines()
    (row,) = pl.read_parquet("model/run/summary.parquet").iter_rows(named=True)
    (line,) = [line for line in lines if "AUC (test)" in line]
    assert f" {row['value']:.3f} " in line
    assert line.endswith(" 2")
    wsitool.evaluate("model/repeat-2", "labels.csv")
    assert "The settings of baseline/repeat-2." in read_page()
    assert "This is repeat 2 of the run" in read_page()
