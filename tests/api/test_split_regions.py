import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import polars as pl
import pytest
import shapely
from PIL import Image
from scipy.stats import binomtest

import wsitool
from tests.conftest import create_once
from tests.microarrays import MPP, TILING, draw_disks, write_microarray, write_tissue
from wsitool.artifacts.header import read_header
from wsitool.cohort.labels import SlideRecord
from wsitool.errors import UsageError
from wsitool.pipeline import slide_data
from wsitool.training.tile_labels import AnnotationSource

SMALL_ARRAY = {"shape": (2, 4), "missing": ()}
TRAINING = {"arch": "mean", "set": {"epochs": 1, "width": 8}}
TILE_FLAGS = "--mpp", MPP, "--size", 16


def read_tiles(run, mpp=MPP):
    """Return the (x, y) of each tile at `mpp`, by id."""
    tables = {key: pl.read_parquet(path).filter(mpp=mpp) for key, path in run.artifacts.items()}
    return {key: table["x", "y"].rows() for key, table in tables.items()}


def write_annotations(path, boxes):
    """Write GeoJSON rectangles. `boxes` has pairs of properties and (left, top, right, bottom)."""
    features = [
        {"properties": properties, "geometry": shapely.box(*box).__geo_interface__}
        for properties, box in boxes
    ]
    Path(path).write_text(json.dumps(features))


@pytest.fixture
def slide():
    """Return a slide with three fragments in a row."""
    return write_tissue(
        Path("slides/s.tiff"), draw_disks((140, 420), [(x, 70) for x in (70, 210, 350)], 45)
    )


@pytest.fixture
def mask_calls(monkeypatch, tmp_path):
    """Use an empty cache, and return a list with an item for each mask that is computed."""
    calls, find_tissue = [], slide_data.find_tissue
    monkeypatch.setenv("WSITOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        slide_data, "find_tissue", lambda *args: calls.append(1) or find_tissue(*args)
    )
    return calls


@pytest.fixture(scope="module")
def study(shared_directory, encoder):
    """Return a directory with four small arrays, a table of their cores, features and a model."""

    def create_study(directory):
        rows = ["slide_id,label,patient_id"]
        for index in range(4):
            cores = write_microarray(directory / f"slides/tma{index}.tiff", index, **SMALL_ARRAY)
            rows += [
                f"tma{index}__{name},{'ab'[i % 2]},P{index}{i}" for i, name in enumerate(cores)
            ]
        (directory / "labels.csv").write_text("\n".join(rows))
        options = {"encoder": encoder, "split_regions": True, **TILING}
        wsitool.embed(directory / "slides", directory / "features", **options)
        paths = (directory / name for name in ("features", "labels.csv", "model"))
        wsitool.train(*paths, work_dir=directory / "work", **TRAINING)

    return create_once(shared_directory / "microarrays", create_study)


@pytest.mark.slow
def test_array_of_60_with_5_missing_gives_55_named_bags(caplog):
    centers = write_microarray(Path("tma.tiff"))
    tiles = read_tiles(wsitool.tile("tma.tiff", split_regions=True, **TILING))
    assert len(tiles) == 55
    for name, center in centers.items():
        assert np.mean(tiles[f"tma__{name}"], axis=0) + 8 == pytest.approx(center, abs=8)
    assert "6 rows and 10 columns" in caplog.text
    assert "tiles/tma.regions.png" in caplog.text


@pytest.mark.slow
def test_real_biopsy_regions_partition_its_tiles(real_data):
    path = real_data / "slides/biopsy-three-sections.svs"
    wsitool.mask(path)
    (expected,) = read_tiles(wsitool.tile("masks", "whole"), 0.5).values()
    tiles = read_tiles(wsitool.tile("masks", split_regions=True), 0.5)
    assert len(tiles) == 5  # one section of one core, and two sections of two cores
    assert sorted(tile for region in tiles.values() for tile in region) == sorted(expected)


def test_adjacent_annotations_partition_tiles(slide):
    write_annotations(
        "s.geojson",
        [
            ({"name": "left/1"}, (0, 0, 72, 140)),  # ends in the middle of a column of tiles
            ({"classification": {"name": "Tumor"}}, (72, 0, 280, 140)),
            ({"classification": {"name": "Tumor"}}, (280, 0, 420, 140)),
            ({"name": "inner"}, (190, 50, 230, 90)),
            ({"name": "glass"}, (130, 0, 150, 10)),
        ],
    )
    (expected,) = read_tiles(wsitool.tile(slide, "whole", regions="s.geojson", **TILING)).values()
    tiles = read_tiles(wsitool.tile(slide, regions="s.geojson", split_regions=True, **TILING))
    assert tiles.keys() == {"s__left-1", "s__Tumor-1", "s__Tumor-2", "s__inner"}
    assert sorted(tile for region in tiles.values() for tile in region) == sorted(expected)
    assert all(176 < x < 230 and 34 < y < 90 for x, y in tiles["s__inner"])


@pytest.mark.parametrize(("size", "is_reported"), [(16, False), (210, True)])
def test_neighbors_tissue_in_tiles_is_reported(slide, caplog, size, is_reported):
    options = {"mpp": [MPP], "size": size, "min_tissue": 0.1, "allow_failures": True}
    wsitool.tile(slide, split_regions=True, **options)
    assert ("at 8 mpp belongs to other regions" in caplog.text) == is_reported


def test_mask_image_values_name_regions(slide):
    Image.fromarray(np.repeat(np.uint8([[3, 0, 7]]), 140, 1).repeat(140, 0)).save("s_mask.png")
    run = wsitool.tile(slide, regions="s_mask.png", split_regions=True, **TILING)
    assert list(run.artifacts) == ["s__3", "s__7"]


def test_mask_is_computed_once_for_run_and_rerun(slide, mask_calls):
    first, second = (wsitool.tile(slide, split_regions=True, **TILING) for _ in range(2))
    assert second.skipped == first.artifacts.keys() == {"s__1", "s__2", "s__3"}
    assert len(mask_calls) == 1


def test_piped_mask_carries_setting(cli, slide):
    masks = cli("mask", slide, "--split-regions").stdout
    paths = sorted(cli("tile", "-", *TILE_FLAGS, stdin=masks).stdout.split())
    direct = wsitool.tile(slide, "direct", split_regions=True, **TILING)
    assert [pl.read_parquet(path).rows() for path in paths] == [
        pl.read_parquet(path).rows() for path in direct
    ]
    assert Path("masks/s.regions.png").exists()
    cli("mask", slide)
    assert list(wsitool.tile("masks", "whole", **TILING).artifacts) == ["s"]


def test_shards_divide_whole_slides(slide):
    runs = [wsitool.tile(slide, split_regions=True, shard=f"{i}/2", **TILING) for i in (1, 2)]
    assert sorted(len(run.artifacts) for run in runs) == [0, 3]


def test_whole_slide_tiles_are_rejected(cli, slide):
    wsitool.tile(slide, **TILING)
    assert (
        "without --split-regions"
        in cli("select", "tiles", "--method", "blue-ratio", "--split-regions", status=1).stderr
    )


def test_rerun_deletes_obsolete_regions_and_failure(cli, slide):
    cli("tile", slide, "--split-regions", "--min-area", 9, *TILE_FLAGS, status=1)
    wsitool.tile(slide, split_regions=True, images=True, mpp=[MPP], size=32)
    write_tissue(slide, draw_disks((140, 420), [(70, 70), (210, 70)], 45))
    wsitool.tile(slide, split_regions=True, **TILING)
    names = {path.name for path in Path("tiles").rglob("[sx]*") if path.is_file()}
    assert names == {"s__1.tiles.parquet", "s__2.tiles.parquet", "s.regions.png"}


@pytest.mark.slow
def test_rerun_from_artifacts_deletes_heatmap_of_renamed_region(slide, study, encoder, caplog):
    for name in ("old", "new"):
        write_annotations("s.geojson", [({"name": name}, (0, 0, 140, 140))])
        options = {"regions": "s.geojson", "encoder_weights": encoder}
        run = wsitool.predict(slide, model=study / "model", **options)
        shutil.copy(run.artifacts[f"s__{name}"], Path())
        wsitool.heatmap("predictions", as_=["geojson"])
    assert [path.name for path in Path("heatmaps").glob("s*")] == ["s__new.heatmap.geojson"]
    assert "split it differently" not in caplog.text
    wsitool.heatmap(sorted(Path().glob("*.parquet")), as_=["geojson"])
    assert "the regions of s come from runs that split it differently" in caplog.text


def test_preprocess_error_names_models_regions(slide, study):
    with pytest.raises(UsageError, match="the model was trained on regions"):
        wsitool.load_model(study / "model").preprocess(slide)


def test_region_id_equal_to_slide_id_is_rejected(cli, slide):
    wsitool.mask(slide, split_regions=True)
    other_slide = shutil.copy(slide, "s__1.tiff")
    assert "both give the id 's__1'" in cli("tile", "masks", other_slide, status=2).stderr


@pytest.mark.slow
def test_training_keeps_each_array_in_one_split(study):
    splits = pl.read_parquet(study / "model/run/splits.parquet")
    pairs = splits.select(pl.col("slide_id").str.head(4), "split").unique()
    assert sorted(pairs["split"]) == ["test", "train", "train", "val"]
    assert splits["patient_id"].n_unique() == 32


def test_tile_classifiers_fallback_validation_keeps_slide_together():
    rows = [
        SlideRecord(f"{slide}__{core}", f"{core}{slide}", "train", {}, linked_patient=slide)
        for slide in "st"
        for core in "123"
    ]
    source = SimpleNamespace(_find_file=Path)
    splits = [row.split for row in AnnotationSource.select_rows(source, rows)]
    assert splits == ["val"] * 3 + ["train"] * 3


@pytest.mark.slow
def test_model_splits_new_slide_for_predict_heatmap_and_view(study, encoder):
    centers = write_microarray(Path("new.tiff"), seed=9, **SMALL_ARRAY)
    run = wsitool.predict("new.tiff", model=study / "model", encoder_weights=encoder)
    assert run.table["slide_id"].to_list() == [f"new__{name}" for name in centers]
    Path("new.tiff").rename("new.tif")
    inputs = [run.artifacts["new__B3"], "new.tif"]
    (path,) = wsitool.heatmap(inputs, as_=["geojson"])
    assert read_header(path).slide.region.name == "B3"
    with wsitool.view(inputs, no_browser=True) as viewer, urlopen(viewer.url) as response:
        assert "new__B3" in response.read().decode()


@pytest.fixture(scope="module")
def evaluation(study, tmp_path_factory):
    """Return the directory and result of scoring all cores with a model that saw no core A1."""
    directory, labels = tmp_path_factory.mktemp("evaluation"), study / "labels.csv"
    where = "slide_id!=" + ",".join(f"tma{index}__A1" for index in range(4))
    options = {"where": where, "work_dir": directory / "work", **TRAINING}
    wsitool.train(study / "features", labels, directory / "model", **options)
    wsitool.predict(study / "features", directory / "predictions", model=directory / "model")
    return directory, wsitool.evaluate(directory / "predictions", labels, directory / "report")


@pytest.mark.slow
def test_unseen_core_of_training_array_is_not_scored(evaluation):
    slide_ids = evaluation[1].errors["slide_id"]
    assert (len(slide_ids), slide_ids.str.head(4).n_unique()) == (8, 1)


@pytest.mark.slow
def test_intervals_resample_whole_arrays(evaluation):
    accuracy = evaluation[1].metrics.filter(metric="accuracy").row(0, named=True)
    independent = binomtest(round(8 * accuracy["value"]), 8).proportion_ci(method="wilson")
    assert accuracy["high"] - accuracy["low"] > 1.2 * (independent.high - independent.low)


@pytest.mark.slow
def test_report_omits_ids_of_where(evaluation):
    page = (evaluation[0] / "report/index.html").read_text()
    assert "slide_id!=(4 ids)" in page
    assert sum(f"tma{index}__A1" in page for index in range(4)) <= 1  # the scored core


@pytest.mark.slow
def test_slide_labels_pool_regions_per_patient(study, encoder):
    labels = pl.DataFrame({"slide_id": [f"tma{i}" for i in range(4)], "label": list("abab")})
    labels = labels.with_columns(split=pl.Series(["train", "train", "val", "test"]))
    wsitool.train([study / "features", study / "slides"], labels, per="patient", **TRAINING)
    run = wsitool.predict(study / "slides/tma3.tiff", clinical=labels, encoder_weights=encoder)
    assert [ids.count("tma3__") for ids in run.table["slide_id"]] == [8]
    scored = wsitool.evaluate("predictions", labels).patients
    assert scored["patient_id"].to_list() == ["tma3"]


def test_lost_first_row_is_rejected_despite_allow_missing(cli):
    write_microarray(Path("tma.tiff"), shape=(3, 3), missing=("A1", "A2", "A3"))
    rows = [f"tma__{row}{column},{'ab'[column % 2]}" for row in "ABC" for column in (1, 2, 3)]
    Path("labels.csv").write_text("\n".join(["slide_id,label", *rows]))
    options = "--labels", "labels.csv", "--split-regions", "--allow-missing"
    assert "regions of tma end at B3" in cli("train", "tma.tiff", *options, status=1).stderr
    assert Path("work/regions/tma.regions.png").exists()
