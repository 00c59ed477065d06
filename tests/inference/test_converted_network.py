"""Which runs of `predict` convert the slide model, and which then run without torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import wsitool
from tests.bags import write_cohort, write_labels
from wsitool.inference import converted_network, network_export
from wsitool.inference.network import LoadedNetwork

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with `features/`, and an ensemble that pools two slides per patient."""
    directory = tmp_path_factory.mktemp("converted")
    features = write_cohort(directory / "features", suffix=".h5")
    labels = write_labels(directory / "labels.csv", patient_id=lambda index: f"p{index % 12}")
    options = {"arch": "abmil", "set": {"epochs": 1, "width": 8}, "work_dir": directory / "work"}
    wsitool.train(features, labels, directory / "model", per="patient", folds=2, **options)
    return directory


@pytest.fixture
def cache_directory(monkeypatch):
    monkeypatch.setenv("WSITOOL_CACHE", str(path := Path("cache").absolute()))
    return path / "slide-models"


@pytest.fixture
def predict_cold(directory, cache_directory, monkeypatch):
    """Return a function that predicts as a new process would, and returns call counts.

    "torch" counts the networks loaded with torch, and "convert" counts the conversions.
    """
    monkeypatch.setattr(converted_network, "is_torch_imported", lambda: False)
    mocks = {
        "torch": Mock(wraps=LoadedNetwork),
        "convert": Mock(wraps=network_export.convert_network),
    }
    monkeypatch.setattr("wsitool.inference.network.LoadedNetwork", mocks["torch"])
    monkeypatch.setattr(network_export, "convert_network", mocks["convert"])

    def run(**options):
        converted_network._read_guards.cache_clear()
        converted_network._load_graph.cache_clear()
        for mock in mocks.values():
            mock.reset_mock()
        predict_cohort(directory, **options)
        return {name: mock.call_count for name, mock in mocks.items() if mock.called}

    return run


def predict_cohort(directory, out="predictions", **options):
    options |= {"model": directory / "model", "clinical": directory / "labels.csv"}
    wsitool.predict(directory / "features", out, force=True, device="cpu", **options)


def test_second_run_converts_and_third_gives_the_same_tables_without_torch(
    directory, predict_cold, monkeypatch
):
    assert predict_cold(out="expected") == {"torch": 2}
    assert predict_cold() == {"torch": 1, "convert": 1}  # the members share a graph
    script = "import sys, wsitool; wsitool.predict(sys.argv[1] + '/features', 'actual', "
    script += "model=sys.argv[1] + '/model', clinical=sys.argv[1] + '/labels.csv', device='cpu'); "
    script += "assert 'torch' not in sys.modules"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", script, directory], env=environment, check=True)
    paths = list(Path("expected").glob("*.parquet"))
    assert len(paths) == 25
    for path in paths:
        actual = pl.read_parquet(Path("actual", path.name))
        assert_frame_equal(actual, pl.read_parquet(path), rel_tol=1e-4, abs_tol=1e-6)

    assert predict_cold() == {}
    assert predict_cold(effects=True) == {"torch": 2}
    monkeypatch.setattr(converted_network, "MAX_SQUARED_TILE_COUNT", 3 * 24**2)  # three bags
    assert predict_cold() == {}
    monkeypatch.setattr(converted_network, "MAX_SMALL_BAG_SIZE", 0)
    assert [predict_cold(), predict_cold()] == [{"torch": 2}] * 2


def test_damaged_graph_is_deleted_and_torch_is_used(predict_cold, cache_directory, caplog):
    predict_cold(), predict_cold()
    (blob_path,) = cache_directory.glob("*/*/graph.blob")
    blob_path.write_bytes(blob_path.read_bytes()[:-10])
    assert "torch" in predict_cold()
    assert "is damaged" in caplog.text
    predict_cold()
    assert predict_cold() == {}


def test_failed_conversion_is_not_repeated(predict_cold, monkeypatch):
    monkeypatch.setattr("torch.export.export", Mock(side_effect=RuntimeError))
    torch_only = {"torch": 2}
    assert [predict_cold() for _ in range(4)] == [
        torch_only,
        torch_only | {"convert": 1},
        torch_only,
        torch_only,
    ]


def test_unwritable_cache_never_converts(predict_cold, cache_directory):
    shutil.rmtree(cache_directory.parent, ignore_errors=True)
    cache_directory.parent.write_text("not a directory")
    assert [predict_cold(), predict_cold()] == [{"torch": 2}] * 2


def test_process_that_has_imported_torch_writes_no_cache(directory, cache_directory):
    predict_cohort(directory)
    assert not cache_directory.exists()
