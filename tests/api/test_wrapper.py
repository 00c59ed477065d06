"""The Python functions as a notebook uses them: keywords, in-memory tables, results as inputs."""

import re
from pathlib import Path

import polars as pl
import pytest

import wsitool
from tests.bags import write_cohort, write_labels
from tests.slide_files import write_slide

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")

QUICK_TRAINING_KEYWORDS = {"arch": "mean", "set": {"epochs": 2, "width": 8}}


def test_flags_keywords_and_request_give_same_tiles(cli):
    slide = write_slide(Path("a.tif"))
    cli("tile", slide, "--preset", "prostate", "--min-tissue", 0.1, "--mask-mpp", 4)
    assert wsitool.tile(slide, preset="prostate", min_tissue=0.1, mask_mpp=4).skipped == {"a"}
    request = wsitool.Request(mask=wsitool.MaskRecipe(mpp=4), tiling="prostate")
    assert wsitool.tile(slide, request=request, min_tissue=0.1).skipped == {"a"}
    assert not wsitool.tile(slide, request=request, min_tissue=0.2).skipped


@pytest.mark.slow
@pytest.mark.usefixtures("skip_figures")
def test_results_are_valid_inputs_with_table_repr(cohort, encoder):
    slides = sorted((cohort / "slides").glob("*.tiff"))[:2]
    labels = pl.read_csv(cohort / "labels.csv")
    training = wsitool.train(cohort / "features", labels, **QUICK_TRAINING_KEYWORDS)
    features = wsitool.embed(wsitool.mask(slides), encoder=encoder, mpp=0.5)
    predictions = wsitool.predict(features, model=training)
    assert predictions.table["slide_id"].to_list() == [path.stem for path in slides]
    heatmaps = wsitool.heatmap([predictions], as_="geojson", no_summary=True)
    assert [path.name for path in heatmaps] == [f"{path.stem}.heatmap.geojson" for path in slides]
    accuracy = training.report.metrics.accuracy
    assert training.table["accuracy"].to_list() == [accuracy]
    expected_texts = (features, "features/sample-000"), (predictions, "p_low"), (training, "auc")
    for result, text in expected_texts:
        assert text in result._repr_html_()
        assert len(repr(result).splitlines()) < 20
    evaluation = wsitool.evaluate(training, labels)
    assert evaluation.metrics.filter(metric="accuracy")["value"][0] == accuracy
    assert "accuracy" in evaluation._repr_html_()
    assert "2 done, 0 up to date, 0 failed" in repr(features)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_figures")
def test_evaluate_accepts_predictions_only_as_whole_directory():
    labels, features = pl.read_csv(write_labels(count=12)), write_cohort(count=12)
    training = wsitool.train(features, labels, **QUICK_TRAINING_KEYWORDS)
    predictions = wsitool.predict(features, model=training)
    joined = predictions.table.join(labels, "slide_id")
    metrics = wsitool.evaluate(predictions, labels, allow_trained=True).metrics
    accuracy = metrics.filter(metric="accuracy", unit="slides")["value"].item()
    assert accuracy == pytest.approx((joined["prediction"] == joined["label"]).mean())
    with pytest.raises(wsitool.UsageError, match="scores a whole directory"):
        wsitool.evaluate(list(predictions)[:6], labels, allow_missing=True)


def test_html_repr_escapes_names():
    run = wsitool.Run({"<b>a": Path("<i>a")}, {"b": "<script>"})
    assert not re.search("<b>a|<i>|<script>", run._repr_html_())


@pytest.mark.parametrize("table_kind", ["polars", "lazy", "pandas", "pandas with index"])
def test_in_memory_table_trains_same_model_as_file(table_kind):
    path = write_labels(count=12, label=[0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, ""])
    if "pandas" in table_kind:
        index_column = 0 if "index" in table_kind else None
        table = pytest.importorskip("pandas").read_csv(path, index_col=index_column)
    else:
        table = pl.scan_csv(path) if table_kind == "lazy" else pl.read_csv(path)
    features = write_cohort(count=12)
    models = [
        wsitool.train(features, labels, directory, positive=1, **QUICK_TRAINING_KEYWORDS)
        for labels, directory in ((path, "file"), (table, "table"))
    ]
    assert len({wsitool.info(model)["id"] for model in models}) == 1
    assert "give them again: --labels" in Path("table/run/train.config.toml").read_text()


def test_slide_mpp_accepts_in_memory_table():
    table = pl.DataFrame({"slide_id": ["a"], "mpp": [0.4]})
    assert wsitool.info(write_slide(Path("a.tif"), mpp=None), slide_mpp=table)["mpp"] == 0.4


def test_info_describes_each_file_of_directory():
    run = wsitool.mask([write_slide(Path(f"{name}.tif")) for name in "ab"])
    assert wsitool.info("masks") == [wsitool.info(path) for path in sorted(run)]
    assert len(wsitool.info(run)) == 2
    Path("masks/c.mask.safetensors").write_bytes(b"broken")
    descriptions = wsitool.info("masks")
    assert descriptions.table["slide.id"].to_list() == ["a", "b"]
    assert list(descriptions.failures) == [Path("masks/c.mask.safetensors")]
    with pytest.raises(wsitool.InputError):
        wsitool.info("masks/c.mask.safetensors")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wsitool.embed("a.tif", encodr="x"), "no option 'encodr'; did you mean encoder?"),
        (lambda: wsitool.mask("a.tif", device="cpu"), "mask has no option 'device'"),
        (lambda: wsitool.train("a.tif", settings={}), "train has no option 'settings'"),
        (lambda: wsitool.predict("a.tif", summary=False), "did you mean no_summary?"),
        (lambda: wsitool.tile("a.tif", size="big"), "size takes a whole number, not 'big'"),
        (lambda: wsitool.tile("a.tif", size=True), "size takes a whole number, not True"),
        (lambda: wsitool.tile("a.tif", force="no"), "force takes true or false"),
        (lambda: wsitool.tile("a.tif", mask_method="otsu"), "takes glass or hue or none"),
        (lambda: wsitool.tile("a.tif", request="prostate"), "request takes a Request"),
        (lambda: wsitool.tile("a.tif", "b.tif", "c.tif"), "put several inputs in a list"),
        (lambda: wsitool.tile("a.tif", "tiles", out="other"), "each once"),
        (lambda: wsitool.tile([]), "inputs is empty"),
        (lambda: wsitool.tile(pl.DataFrame({"path": ["a.tif"]})), "not a DataFrame"),
        (lambda: wsitool.train("a.tif"), "train needs --labels"),
        (lambda: wsitool.train("a.tif", {"a": 1}), "a path or a polars or pandas table"),
        (lambda: wsitool.predict("a.tif", model=3), "model takes a path, not 3"),
        (lambda: wsitool.Request(tiling="lung"), "unknown preset 'lung'"),
        (lambda: wsitool.Request(mask="hue"), "mask takes a MaskRecipe"),
    ],
)
def test_invalid_argument_raises_usage_error_before_writing(call, message):
    with pytest.raises(wsitool.UsageError, match=re.escape(message)):
        call()
    assert not list(Path().iterdir())


@pytest.fixture
def group_training():
    """Return the result of a training whose options are passed as group objects."""
    labels = wsitool.LabelTable(write_labels(count=12, grade=["a", "b"]), None, "grade")
    groups = {"execution": wsitool.Execution(workers=1), "stages": wsitool.Stages()}
    return wsitool.train(write_cohort(count=12), labels, **groups, **QUICK_TRAINING_KEYWORDS)


def test_saved_config_includes_members_of_group_objects(group_training):
    assert group_training.report.target.classes == ["a", "b"]
    assert wsitool.train(config="model/run/train.config.toml").report == group_training.report


def test_no_summary_skips_prediction_table(group_training):
    wsitool.predict("features", model=group_training, no_summary=True)
    assert not Path("predictions/predictions.parquet").exists()
