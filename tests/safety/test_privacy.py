"""Shared files, process arguments and cached logs contain no patient information."""

import json
import os
import queue
import re
import stat
import time
import webbrowser
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import polars as pl
import pytest

import wsitool
from tests.bags import run_train, write_cohort, write_labels
from tests.privacy import find_secrets, read_searchable_text
from tests.slide_files import write_slide

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")


def read_metadata(path):
    return json.loads(pl.read_parquet_metadata(path)["wsitool"])


@pytest.mark.slow
def test_shared_files_prevent_guessing_record_numbers_and_covariates(cli, monkeypatch):
    record_numbers = [f"mrn{7_000_100 + index}" for index in range(16)]
    labels = write_labels(count=16, patient_id=record_numbers, age=range(40, 56))
    write_cohort(count=16, suffix=".h5")
    run_train(cli, "--covariate", "age", "--per", "patient", labels=labels)
    assert find_secrets(["model/run/splits.parquet"], record_numbers) == set(record_numbers)
    directory = str(Path(write_cohort("MRN9000001", 1, ".h5", seed=1)).resolve())

    def run_predict(age, *options):
        clinical = write_labels("new.csv", 1, patient_id=["MRN9000001"], age=[age])
        return cli("predict", directory, "--clinical", clinical, *options).stderr

    def run_heatmap():
        return cli("heatmap", "predictions", "--as", "geojson,html").stderr

    run_predict("61.25")
    run_heatmap()
    shared_files = [*Path("predictions").iterdir(), *Path("model").glob("*.*")]
    assert not find_secrets(shared_files, [*record_numbers, "61.25"])
    heatmaps = list(Path("heatmaps").glob("*.heatmap.*"))
    assert not find_secrets(heatmaps, ["MRN9000001", directory, "61.25"])
    assert not wsitool.info("heatmaps/s0.heatmap.geojson")["prediction"]["parts"]
    with wsitool.view("predictions", no_browser=True) as viewer, urlopen(viewer.url + "0/") as page:
        assert b"MRN9000001" not in page.read()

    assert "1 up to date" in run_predict("61.25")
    assert "1 up to date" in run_heatmap()
    assert "1 done" in run_predict(45)
    assert "1 done" in run_heatmap()

    # Another user's cache must give other digests. Otherwise, that user could confirm a guessed
    # value by reproducing its digest, even a salted one.
    monkeypatch.setenv("WSITOOL_CACHE", str(Path("cache").absolute()))
    run_predict(45, "-o", "other")
    directories = "predictions", "other"
    metadata, other_key_metadata = (
        read_metadata(f"{name}/predictions.parquet") for name in directories
    )
    for name in ("pairs", "patients"):
        assert set(metadata["overlap"][name]).isdisjoint(other_key_metadata["overlap"][name])
    headers = [read_metadata(f"{name}/s0.attention.parquet") for name in directories]
    assert len({header["settings"]["covariates"] for header in headers}) == 2
    (key_path,) = Path("cache/keys").iterdir()
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
    for path in Path("other").iterdir():
        assert key_path.read_bytes().hex() not in read_searchable_text(path)


def test_browser_argument_is_private_file_without_token(cli, monkeypatch):
    browser_arguments, captured = queue.Queue(), {}

    def capture_redirect(_viewer):
        if not captured:
            argument = captured["argument"] = browser_arguments.get(timeout=30)
            if argument.startswith("file:"):
                path = Path.from_uri(argument)
                captured["page"] = path.read_text()
                captured["modes"] = [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)]

    monkeypatch.setattr(webbrowser, "open", browser_arguments.put)
    monkeypatch.setattr("wsitool.viewer.server.Viewer.wait", capture_redirect)
    url = cli("view", write_slide(Path("a.tif"))).stdout.strip()
    assert urlsplit(url).path.strip("/") not in captured["argument"]
    assert re.search(r'"refresh" content="0;url=(.*?)"', captured["page"])[1] == url
    assert captured["modes"] == [0o600, 0o700]
    assert not Path.from_uri(captured["argument"]).parent.exists()


def test_cached_logs_are_private_and_expire_after_seven_days(cli, monkeypatch):
    monkeypatch.setenv("WSITOOL_CACHE", str(Path("cache").absolute()))
    Path("slides").mkdir()
    for index in range(4):
        Path(f"slides/case{index}.isyntax").write_text("x")
    cli("mask", "slides", status=1)
    (log_path,) = Path("cache/logs").iterdir()
    assert "case3" in log_path.read_text()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (log_path, log_path.parent)]
    assert modes == [0o600, 0o700]
    for age_days, is_kept in ((6, True), (8, False)):
        os.utime(log_path, (time.time() - age_days * 86_400,) * 2)
        cli("encoders")
        assert log_path.exists() == is_kept
