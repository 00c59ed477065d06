"""The report's files, and its page in a browser."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from PIL import Image

import wsitool
from tests.bags import write_cohort, write_labels
from tests.conftest import create_once
from tests.documents import HTML_INJECTION, check_layouts, read_table_rows
from tests.documents import browser as browser
from tests.documents import page as page
from tests.evaluation.factories import make_noisy_predictions, write_prediction_table

pytestmark = pytest.mark.slow

# Has characters that are special in matplotlib's legend (_), in HTML, and in mathtext ($).
POSITIVE_CLASS = f"_{HTML_INJECTION} $x^$"
EVALUATE_ARGUMENTS = "evaluate", "secret0", "secret1", "--labels", "labels.csv"


@pytest.fixture(autouse=True)
def _reduce_resample_count(monkeypatch):
    monkeypatch.setattr("wsitool.evaluation.resampling.RESAMPLE_COUNT", 20)


@pytest.fixture
def two_models():
    for seed in (0, 1):
        write_prediction_table(f"secret{seed}", make_noisy_predictions(2, 24, seed))
    write_labels(label=["class 00", "class 01"])
    Path("evaluation").mkdir()


def evaluate_study(directory):
    """Cross-validate three targets with a covariate in `directory`, and evaluate the model."""
    columns = {
        "label": ["normal", POSITIVE_CLASS],
        "patient_id": lambda index: f"p{index}{HTML_INJECTION}",
        "score": lambda index: "" if index == 1 else index % 2 + index / 100,
        "time": lambda index: "" if index == 1 else 60 - 25 * (index % 2) - index / 3,
        "event": [1, 1, 0],
        "age": lambda index: 40 + index,
        "hospital": ["north", "north", "south", "south", HTML_INJECTION, HTML_INJECTION],
        "arm": lambda index: "b" if index >= 50 else "a",
        "consent": lambda index: "no" if index in (49, 53) else "yes",
    }
    options = {"label_column": "label", "value_column": "score", "positive": POSITIVE_CLASS}
    options |= {"time_column": "time", "event_column": "event", "covariate": "age"}
    options |= {"where": ["consent=yes", "arm=a"], "allow_missing": True}
    options |= {"folds": 3, "group_column": "hospital", "site_column": "hospital"}
    with chdir(directory):
        features, labels = write_cohort(count=48), write_labels(count=54, **columns)
        settings = {"epochs": 2, "width": 8}
        wsitool.train(features, labels, "secret", arch="mean", set=settings, **options)
        evaluation = wsitool.evaluate(directory / "secret", directory / labels, allow_missing=True)
    verdicts = [check.verdict for check in evaluation.checks.values()]
    (directory / "verdicts.json").write_text(json.dumps(verdicts))


@pytest.fixture
def study_directory(shared_directory, disable_cohort_repetition):
    return create_once(shared_directory / "report_study", evaluate_study)


@pytest.mark.usefixtures("two_models", "skip_figures")
def test_user_index_page_is_not_overwritten(cli):
    Path("evaluation/index.html").write_text("user content")
    assert "was not written by wsitool" in cli(*EVALUATE_ARGUMENTS, status=1).stderr
    assert Path("evaluation/index.html").read_text() == "user content"


@pytest.mark.usefixtures("two_models")
def test_unknown_described_column_is_rejected(cli):
    assert "no column 'height'" in cli(*EVALUATE_ARGUMENTS, "--describe", "height", status=1).stderr


@pytest.mark.usefixtures("two_models")
def test_comparison_keeps_user_figures_and_omits_directory_names(cli, monkeypatch):
    monkeypatch.setattr("wsitool.evaluation.report.plotting.DPI", 30)
    for name in ("survival-2.svg", "user.svg"):
        Path("evaluation", name).write_text("user content")
    result = cli(*EVALUATE_ARGUMENTS)
    assert "secret0 is model 1 and secret1 is model 2" in result.stderr
    assert result.stdout.splitlines()[1].split() == ["secret0", "secret1"]
    stems = {path.stem for path in Path("evaluation").glob("*.svg")}
    assert stems == {"user", "survival-2", "roc", "reliability", "confusion", "comparison"}
    text = Path("evaluation/index.html").read_text()
    assert "Paired differences from model 1" in text
    assert "model 1 and model 2: The model&#39;s training set is unknown" in text
    assert "secret" not in text + Path("evaluation/roc.svg").read_text()


def test_figures_are_saved_as_svg_and_300_dpi_png(study_directory):
    directory = study_directory / "evaluation"
    for name in ("roc", "confusion", "agreement-2", "survival-3", "calibration-3", "training"):
        assert Image.open(directory / f"{name}.png").info["dpi"] == pytest.approx((300, 300), 1e-3)
        assert ElementTree.parse(directory / f"{name}.svg").getroot().tag.endswith("svg")
    roc_text = "".join(ElementTree.parse(directory / "roc.svg").getroot().itertext())
    assert POSITIVE_CLASS[:10] in roc_text


def test_page_contains_no_local_path(study_directory):
    text = (study_directory / "evaluation/index.html").read_text()
    assert not re.search(f"secret|{study_directory.name}", text)


def check_cohort_tables(page):
    assert read_table_rows(page, "Who was included") == {
        "All slides": ["54", ""],
        "Excluded: does not meet consent=yes": ["−2", "52"],
        "Excluded: does not meet arm=a": ["−3", "49"],
        "Excluded: no slide or features were given": ["−1", "48"],
        "Scored, from 48 patients": ["48", ""],
    }
    rows = read_table_rows(page, "The patients of each split")
    assert rows["Patients"] == ["16", "16", "16", "48"]
    assert sorted(rows[HTML_INJECTION]) == ["0 (0%)", "0 (0%)", "16 (100%)", "16 (33%)"]
    # For a repeated label, `rows` keeps the last row, which here describes the column `age`.
    assert (rows["median"][-1], rows["quartiles"][-1]) == ("63.5", "51.8–75.2")


def check_result_tables(page, study_directory):
    metrics = pl.read_parquet(study_directory / "evaluation/metrics.parquet")
    interval = metrics.filter(metric="c_index", group="all")["value", "low", "high"].row(0)
    rows = read_table_rows(page.locator("#summary"), "Harrell's c-index would be 0.5")
    assert rows["Scored on"] == ["47 patients (cross-validation)"]
    assert rows["Harrell's c-index"] == ["{:.3f} ({:.3f} to {:.3f})".format(*interval)]
    assert re.search(r"Brier score at time = \d+\t", page.inner_text("#result-3"))
    assert "missing for 1 slide more" in page.inner_text("#result-2")
    predictions = pl.read_parquet(study_directory / "secret/run/predictions.parquet")
    rows = read_table_rows(page, "Pearson's r in each fold")
    for (fold,), table in predictions.drop_nulls("score.true_value").group_by("fold"):
        r = np.corrcoef(table["score.value"], table["score.true_value"])[0, 1]
        assert rows[f"Fold {fold}"] == [f"{r:.3f}".replace("-", "−")]
    patient_ids = read_table_rows(page.locator("#result-3"), "The worst errors")
    assert all(HTML_INJECTION in patient_id for patient_id in patient_ids)


def check_verdicts_and_methods(page, study_directory):
    summary, methods = page.inner_text("#summary"), page.inner_text("#methods")
    verdicts = json.loads((study_directory / "verdicts.json").read_text())
    assert len(verdicts) == 6
    assert all(verdict in summary for verdict in verdicts)
    assert summary.count("As covariates, the model reads age.") == 3
    metrics = pl.read_parquet(study_directory / "evaluation/metrics.parquet")
    interval = metrics.filter(metric="c_index", group="within sites")["value", "low", "high"].row(0)
    assert "{:.3f} ({:.3f} to {:.3f}) within sites".format(*interval) in summary
    assert "is a test on new sites: none of its 3 sites (hospital)" in summary
    assert "extracted 8 features" in methods
    assert "up to 2 epochs" in methods
    assert "Each hospital was kept within one fold" in methods
    assert "(age)" in methods


def test_page_renders_study_without_figure_files(study_directory, page):
    """One test makes all the browser checks, because opening the page takes seconds."""
    path = Path(shutil.copy(study_directory / "evaluation/index.html", "attachment.html"))
    page.goto(path.absolute().as_uri())
    check_cohort_tables(page)
    check_result_tables(page, study_directory)
    check_verdicts_and_methods(page, study_directory)
    check_layouts(page)
