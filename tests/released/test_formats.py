"""The files of each released format version still open, and its models predict the same values.

An archive is never regenerated. It holds a synthetic slide, its artifacts, and tiny models that use
an encoder with random weights. The archive of format 1 has a model of each architecture.
"""

import json
from pathlib import Path

import polars as pl
import pytest

import wsitool
from tests.released.write_archive import EMBED_OPTIONS, PREDICT_OPTIONS, extract_archive
from wsitool.artifacts.records import FORMAT_VERSION

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, params=range(1, FORMAT_VERSION + 1))
def format_version(request):
    extract_archive(request.param)
    return request.param


def test_models_keep_their_ids_and_predictions():
    execution = wsitool.Execution("cpu", "fp32")
    for name, expected in json.loads(Path("expected.json").read_text()).items():
        inputs = "slides" if name.endswith(("stage", "screened")) else "features"
        options = {"model": f"models/{name}", **PREDICT_OPTIONS.get(name, {})}
        table = wsitool.predict(inputs, name, execution=execution, **options).table
        assert table["model"][0] == expected["id"]
        if "values" in expected:
            actual = table.select(*expected["values"]).row(0, named=True)
            assert actual == pytest.approx(expected["values"], abs=2e-3), name
        else:
            actual = table.select(pl.col("^p_.*$")).row(0)
            assert actual == pytest.approx(expected["probabilities"], abs=2e-3), name


def test_features_are_not_recomputed():
    assert wsitool.embed("tiles", request=wsitool.Request(encoder="encoder")).skipped == {"s2"}


def test_predictions_are_recomputed_only_if_outdated(format_version):
    skipped = wsitool.predict("features", model="models/megt").skipped
    assert skipped == (set() if format_version < 3 else {"s2"})


@pytest.mark.parametrize("directory", ["predictions", "selected"])
def test_heatmap_reads_stored_attention(directory):
    assert wsitool.heatmap(directory, as_=["geojson"]).artifacts.keys() == {"s2"}


def test_stored_masks_give_the_stored_tiles():
    request = wsitool.Request(tiling=wsitool.TilingRecipe((2, 4), 64))
    (path,) = wsitool.tile("masks", "new-tiles", request=request).artifacts.values()
    actual, expected = map(pl.read_parquet, (path, "tiles/s2.tiles.parquet"))
    # An outdated mask is computed again, which may change each tile's tissue fraction.
    assert actual.drop("tissue").equals(expected.drop("tissue"))


@pytest.mark.usefixtures("skip_figures")
def test_evaluate_reads_stored_run():
    assert set(wsitool.evaluate("models/ensemble", "labels.csv").metrics["count"]) == {12}


@pytest.mark.parametrize("format_version", range(3, FORMAT_VERSION + 1), indirect=True)
def test_region_features_are_not_recomputed():
    run = wsitool.embed("slides", "regions", split_regions=True, **EMBED_OPTIONS)
    assert run.skipped == {"s2__1"}
