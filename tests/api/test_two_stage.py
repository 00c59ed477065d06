"""The two-stage model through the command line: training, selection, prediction and heatmaps."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from PIL import Image

import wsitool
from tests.privacy import find_secrets, read_cohort_ids
from tests.slide_files import make_tissue_image, write_slide
from wsitool.artifacts.kinds import Kind
from wsitool.heatmaps.viewport import BOX_COLOR
from wsitool.pipeline.inputs import find_slides
from wsitool.pipeline.pipeline import Pipeline
from wsitool.slides.slide import Slide

pytestmark = pytest.mark.slow

SETTINGS = {"screen_frozen_epochs": 2, "grade_frozen_epochs": 1, "epochs": 1, "width": 32}


@pytest.fixture(scope="module")
def directory(tmp_path_factory, cli, cohort):
    """A directory with `gleason.csv` for nine slides, and their `tiles/` and `coarse-tiles/`."""
    directory = tmp_path_factory.mktemp("prostate")
    scores = {"benign": "negative", "low": "3 + 4 = 7", "high": "4+3"}
    labels = (
        pl.read_csv(cohort / "labels.csv").head(9).with_columns(pl.col("label").replace(scores))
    )
    labels.write_csv(directory / "gleason.csv")
    slides = sorted((cohort / "slides").iterdir())[:9]
    cli("tile", *slides, "--preset", "prostate", "-o", directory / "tiles")
    coarse_options = "--mpp", 4, "--size", 64, "--overlap", 0, "-o", directory / "coarse-tiles"
    cli("tile", *slides, "--preset", "prostate", *coarse_options)
    return directory


@pytest.fixture(scope="module")
def train(cli, directory, encoder):
    """Run `wsitool train` with SETTINGS, by default on the coarse tiles, which are much faster."""

    def run_train(*options, inputs=directory / "coarse-tiles", **cli_keywords):
        overridden_keys = {str(option).partition("=")[0] for option in options}
        settings = [
            f"--set={key}={value}" for key, value in SETTINGS.items() if key not in overridden_keys
        ]
        base_options = "--labels", directory / "gleason.csv", "--backbone", encoder
        base_options += () if "--arch" in options else ("--arch", "two-stage")
        return cli("train", inputs, *base_options, *settings, *options, **cli_keywords)

    return run_train


@pytest.fixture(scope="module")
def grader(train, directory):
    """A two-stage model on the tiles of the prostate preset."""
    outputs = "-o", directory / "model", "--work-dir", directory / "work"
    stderr = train("--budget", 4, *outputs, inputs=directory / "tiles").stderr
    assert "class low has the labels 3 + 4 = 7" in stderr
    assert "Kappa: quadratic" in stderr
    return directory / "model"


@pytest.fixture
def slide(cohort):
    return cohort / "slides/sample-010.tiff"


def read_model_json(directory):
    return json.loads(Path(directory, "model.json").read_text())


@pytest.fixture(scope="module")
def coarse_grader(train, directory):
    train("--budget", 4, "-o", directory / "coarse-model", "--work-dir", directory / "coarse-work")
    return directory / "coarse-model"


def test_separately_trained_stages_equal_two_stage_model(cli, train, directory, coarse_grader):
    train("--stage", "screen", "-o", "screen")
    assert read_model_json("screen")["classes"] == ["benign", "cancer"]
    paths = cli("select", directory / "coarse-tiles", "--model", "screen", "--budget", 4).stdout
    train("--stage", "grade", "--screen-model", "screen", inputs="-", stdin=paths)
    assert read_model_json("model") == read_model_json(coarse_grader)
    assert "up to date" in train("--budget", 4).stderr
    assert "selection budget is 4, not 5" in train("--budget", 5, status=1).stderr


def test_model_files_contain_no_ids_or_paths(grader, cohort, encoder):
    files = {path.name: path for path in grader.iterdir() if path.is_file()}
    assert files.keys() > {"model.json", "model.safetensors", "screen.safetensors", "README.md"}
    ids = read_cohort_ids(cohort / "labels.csv")
    assert "patient-000" in find_secrets([grader / "run/splits.parquet"], ids)
    assert not find_secrets(files.values(), [*ids, str(cohort.parent), encoder.parent.name])


def test_history_lists_phases_of_both_stages(grader):
    history = pl.read_parquet(grader / "run/history.parquet")
    assert history["part", "phase"].rows() == [
        *[("screen", "frozen")] * 2,
        ("screen", "fine-tuning"),
        ("model", "frozen"),
        ("model", "fine-tuning"),
    ]


def test_stain_reference_is_mean_of_training_slides(grader, directory):
    stain = read_model_json(grader)["recipe"]["stain"]
    pipeline = Pipeline(wsitool.Request(), wsitool.Execution(), wsitool.Progress())
    train_ids = pl.read_parquet(grader / "run/splits.parquet").filter(split="train")["slide_id"]
    sources = find_slides(
        [directory / f"tiles/{name}.tiles.parquet" for name in train_ids], Kind.FEATURES
    )
    statistics = [
        pipeline.open_slide(source).compute_stain_statistics("reinhard", 1) for source in sources
    ]
    assert stain["method"] == "reinhard"
    assert stain["reference"] == pytest.approx(np.mean(statistics, 0), abs=1e-4)


def test_predict_grades_only_tiles_that_select_chooses(cli, grader, slide, monkeypatch):
    levels, read_region = [], Slide.read_region

    def record_level(self, box, level, *arguments):
        levels.append(level)
        return read_region(self, box, level, *arguments)

    monkeypatch.setattr(Slide, "read_region", record_level)
    (row,) = json.loads(cli("predict", slide, "--model", grader, "--format", "json").stdout)
    assert list(row)[2:6] == ["p_benign", "p_low", "p_high", "cancer_probability"]
    assert levels.count(0) == 4

    tiles = pl.read_parquet("predictions/sample-010.attention.parquet")
    assert tiles["attention"].sum() == pytest.approx(1)
    assert len(tiles) > tiles["selected"].sum() == tiles["attention_high"].count() == 4
    table = cli("select", slide, "--model", grader, "--budget", 4).stdout.strip()
    selected = pl.read_parquet(table)
    assert selected.columns[4:] == ["tissue", "attention", "raw_attention", "cluster"]
    assert selected.equals(tiles.filter("selected")[selected.columns])
    screen_probability = wsitool.info(table)["prediction"]["probabilities"]["cancer"]
    assert row["cancer_probability"] == pytest.approx(screen_probability)
    for name, column in (("default", "attention"), ("attention", "raw_attention")):
        options = "--method", "attention", "--budget", 4, "--map", name, "-o", name
        top_tiles = pl.read_parquet(
            cli("select", slide, "--model", grader, *options).stdout.strip()
        )
        assert sorted(top_tiles[column]) == sorted(tiles[column])[-4:]
    second_output = cli(
        "predict", table, "--model", grader, "--format", "json", "-o", "again"
    ).stdout
    assert json.loads(second_output) == [row]


def has_tile_outlines(path):
    return (np.asarray(Image.open(path).convert("RGB")) == BOX_COLOR).all(2).sum() > 500


def test_heatmaps_outline_selected_tiles(cli, grader, slide):
    cli("heatmap", slide, "--model", grader)
    assert has_tile_outlines("heatmaps/sample-010.heatmap.png")
    cli("select", slide, "--preset", "prostate", "--method", "blue-ratio", "--budget", 3)
    assert has_tile_outlines("selected/sample-010.tiles.png")
    cli("heatmap", "selected", "-o", "plain")
    assert has_tile_outlines("plain/sample-010.heatmap.png")


def test_blue_ratio_selects_tiles_with_nuclei(cli):
    pixels = make_tissue_image(1200, 900, (0, 0, 1200, 600))
    pixels[300:600:2, 600:900] = (70, 40, 140)
    write_slide(Path("a.tiff"), pixels)
    cli("select", "a.tiff", "--method", "blue-ratio", "--budget", 1, "--size", 300)
    rows = pl.read_parquet("selected/a.tiles.parquet")
    assert rows["mpp", "x", "y"].rows() == [(0.5, 600, 300), (2, 0, 0)]


def test_core_narrower_than_tile_fails_without_prediction(cli, grader):
    write_slide(Path("thin.tiff"), make_tissue_image(2400, 900, (100, 300, 2200, 240)))
    stderr = cli("predict", "thin.tiff", "--model", grader, status=1).stderr
    assert "thin: no tile at 1 mpp is 80%" in stderr
    assert pl.read_parquet("predictions/predictions.parquet").is_empty()


@pytest.mark.parametrize("options", [["--arch", "one-stage"], ["--method", "blue-ratio"]])
@pytest.mark.usefixtures("small_figures")
def test_ablation_without_screen_runs_through_heatmap(cli, train, slide, options):
    train(*options, "--stain", "none")
    assert not Path("model/screen.safetensors").exists()
    assert "cancer_probability" not in cli("predict", slide).stdout
    cli("heatmap", "predictions", "--map", "attention_high")
    assert Path("heatmaps/sample-010.heatmap.png").exists()


def test_paper_selects_by_clusters_of_raw_attention(train):
    train("--paper", "--budget", 4, "--set", "epochs=0")
    info = read_model_json("model")
    selection = info["recipe"]["selection"]
    assert (selection["method"], selection["map"]) == ("cluster", "attention")
    assert info["settings"]["embedding"] == info["screen"]["settings"]["embedding"] == "flattened"


def test_clusters_option_implies_cluster_method(cli, directory, coarse_grader):
    tiles = directory / "coarse-tiles/sample-000.tiles.parquet"
    path = cli("select", tiles, "--model", coarse_grader, "--budget", 4, "--clusters", 2).stdout
    assert pl.read_parquet(path.strip())["cluster"].is_in([0, 1]).sum() == 4


def test_pretraining_changes_frozen_layers_reproducibly(train, coarse_grader):
    for index, name in enumerate(["benign", "tumour"]):
        Path("images", name).mkdir(parents=True)
        for seed in range(3):
            pixels = make_tissue_image(96, 96, (0, 0, 96, 96), seed) - 40 * index
            Image.fromarray(pixels).save(f"images/{name}/{seed}.png")
    pretraining_options = "--pretrain", "images", "--pretrain-mpp", 4, "--set", "pretrain_epochs=1"
    stderr = train("--stage", "screen", *pretraining_options).stderr
    assert "pretraining on 4 tiles of 32 px at 8 mpp" in stderr
    assert read_model_json("model")["pretraining"]["images"] == 6
    pretrained, original = (
        safetensors.numpy.load_file(path)["backbone.network.conv1.0.weight"]
        for path in ("model/model.safetensors", coarse_grader / "screen.safetensors")
    )
    assert 0 < np.abs(pretrained - original).max() < 1e-4

    # Without the screen's checkpoint, this run resumes only the finished pretraining.
    for path in Path("work/checkpoints").glob("one-stage-*"):
        path.unlink()
    stderr = train("--stage", "screen", *pretraining_options, "-o", "resumed", "--verbose").stderr
    assert stderr.count("resuming after epoch") == 1
    assert (
        Path("resumed/model.safetensors").read_bytes()
        == Path("model/model.safetensors").read_bytes()
    )


@pytest.mark.usefixtures("disable_cohort_repetition")
def test_model_trained_on_selection_embeds_its_screen(cli, cohort, model, encoder, slide):
    screen = shutil.copytree(model, Path("screen"))
    cli("select", cohort / "features", "--model", screen, "--budget", 5)
    tiles = pl.read_parquet("selected/sample-010.tiles.parquet")
    cli("embed", "selected", "--encoder", encoder)
    tensors = safetensors.numpy.load_file("features/sample-010.features.safetensors")
    assert tensors["coords@0.5"].tolist() == tiles.filter(mpp=0.5)["x", "y"].to_numpy().tolist()
    assert len(tensors["coords@0.5"]) == 5 >= len(tensors["coords@2"]) >= 1

    stderr = cli("predict", "features", "--model", screen, status=1).stderr
    assert "selection is attention, not all" in stderr
    arguments = "train", "features", "--labels", cohort / "labels.csv", "--arch", "abmil"
    assert "--screen-model" in cli(*arguments, status=2).stderr
    cli(*arguments, "--set", "epochs=1", "--screen-model", screen)
    shutil.rmtree(screen)
    from_features, from_slide = (
        wsitool.predict(source, out, request=wsitool.Request(encoder_weights=encoder)).table
        for source, out in (("features/sample-010.features.safetensors", "a"), (slide, "b"))
    )
    assert from_slide["p_low"][0] == pytest.approx(from_features["p_low"][0], abs=1e-5)


def test_tile_table_is_stale_when_selection_differs(cli, slide):
    cli("tile", slide, "-o", "both")
    assert "selection is all" in cli("select", slide, "--method", "blue-ratio", "-o", "both").stderr
    assert "1 up to date" in cli("select", slide, "--method", "blue-ratio", "-o", "both").stderr
    assert "selection is blue-ratio" in cli("tile", slide, "-o", "both").stderr


def test_screen_trained_on_held_out_slides_is_rejected(train, coarse_grader):
    options = "--stage", "grade", "--screen-model", coarse_grader, "--seed", 1
    stderr = train(*options, status=1).stderr
    assert "patients of these held-out slides" in stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stage", "grade"], "name that model with --screen-model"),
        (["--classes", "names", "--benign", "4+4"], "not among the labels"),
        (["--pretrain", "."], "go together"),
        (["--encoder", "resnet18"], "give --backbone"),
        (["--arch", "one-stage", "--stage", "screen"], "is for --arch two-stage"),
    ],
)
def test_usage_error_leaves_no_files(train, options, message):
    assert message in train(*options, status=2).stderr
    assert not list(Path().iterdir())


@pytest.mark.benchmark
def test_real_biopsy_runs_through_select_predict_and_heatmap(cli, grader, real_data):
    biopsy = real_data / "slides/panda-biopsy-gleason-4+3.tiff"
    selected = pl.read_parquet(cli("select", biopsy, "--model", grader).stdout.strip())
    assert (selected["size"] == 527).all()
    assert selected["tissue"].min() >= 0.8
    cli("predict", biopsy, "--model", grader)
    assert has_tile_outlines(cli("heatmap", "predictions").stdout.split()[0])


def test_each_fold_has_separate_screen_and_stain_reference(cli, train, slide):
    train("--folds", 3, "--set", "epochs=0", "--budget", 4)
    folds = read_model_json("model")["members"]
    assert len({str(fold["recipe"]["stain"]) for fold in folds}) == 3
    assert len({fold["screen"]["weights_sha256"] for fold in folds}) == 3
    tiles = pl.read_parquet(wsitool.predict(slide).artifacts["sample-010"])
    assert tiles["attention"].sum() == pytest.approx(1) == tiles["grade_attention"].sum()
    assert tiles["selected"].sum() == tiles["grade_attention"].count() >= 4


def test_loaded_grader_matches_predict(grader, slide):
    row, model = wsitool.predict(slide, model=grader).table, wsitool.load_model(grader)
    prediction = model(model.preprocess(slide)).prediction
    assert prediction == pytest.approx(row[list(prediction)].row(0, named=True), abs=1e-5)
