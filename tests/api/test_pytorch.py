"""`TileDataset`, `BagDataset` and `load_model`, against the commands whose work they expose."""

import multiprocessing
import pickle
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader

import wsitool
from tests.bags import make_features, write_cohort, write_labels
from tests.slide_files import corrupt_tiles, make_tissue_image, write_slide
from tests.slides.scanner_files import write_czi
from tests.slides.write_ome_zarr_archive import ARCHIVE_PATH, make_archive_pixels
from wsitool.errors import InputError, UsageError
from wsitool.slides import slide_pool

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")

TILING = {"mpp": [0.5, 1], "size": 100}
QUICK_TRAINING = {"arch": "abmil", "set": {"epochs": 1, "width": 8}}


def stack_pixels(dataset, **options):
    return torch.cat([pixels for pixels, _ in DataLoader(dataset, batch_size=4, **options)])


@pytest.mark.parametrize("scale", [None, 1])
def test_tiles_equal_the_images_of_tile(scale):
    path = write_slide(Path("a.tif"), make_tissue_image(500, 400, (50, 50, 400, 300)))
    table_path = wsitool.tile(path, images=True, **TILING).artifacts["a"]
    expected_rows = pl.read_parquet(table_path).filter(mpp=scale or 0.5)["x", "y"].rows()
    from_table = wsitool.TileDataset(table_path, scale=scale)
    for dataset in (from_table, wsitool.TileDataset(path, scale=scale, **TILING)):
        assert [tuple(xy.tolist()) for _, xy in dataset] == expected_rows
        for pixels, (x, y) in dataset:
            expected = Image.open(f"tiles/a.tiles/{dataset.mpp:g}mpp/x{x}_y{y}.png")
            np.testing.assert_array_equal(pixels.permute(1, 2, 0), expected)


def check_forked_workers():
    options = {"multiprocessing_context": "fork", "timeout": 60}
    for name in ("a.tif", "v04.ome.zarr"):
        dataset = wsitool.TileDataset(name, **TILING)
        _ = dataset[0]  # the parent has the file open
        assert torch.equal(stack_pixels(dataset, num_workers=2, **options), stack_pixels(dataset))
    with pytest.raises(wsitool.SetupError, match="forkserver"):
        stack_pixels(wsitool.TileDataset("a.czi", **TILING), num_workers=1, **options)


@pytest.mark.slow
def test_forked_workers_read_the_same_tiles_and_refuse_fastslide():
    write_slide(Path("a.tif"))
    shutil.unpack_archive(ARCHIVE_PATH)
    write_czi("a.czi", make_archive_pixels())
    # Use a new process: DataLoader installs a SIGCHLD handler, and pytest's workers have threads.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(check_forked_workers).result()


@pytest.mark.benchmark  # the server process imports torch
def test_forkserver_workers_read_the_same_tiles():
    dataset = wsitool.TileDataset(write_czi("a.czi", make_archive_pixels()), **TILING)
    actual = stack_pixels(dataset, num_workers=1, multiprocessing_context="forkserver")
    assert torch.equal(actual, stack_pixels(dataset))


def test_tile_dataset_survives_pickling_and_a_new_working_directory(monkeypatch):
    options = {"request": wsitool.Request(stain="reinhard"), "transform": torch.Tensor.float}
    dataset = wsitool.TileDataset(path := write_slide(Path("a.tif")), **TILING, **options)
    expected, unnormalized = dataset[3][0], wsitool.TileDataset(path, **TILING)[3][0]
    slide_pool._open_slide.cache_clear()
    monkeypatch.chdir("..")
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[3][0], expected)
    assert expected.dtype == torch.float32
    assert (expected - unnormalized).abs().mean() > 1


def test_only_recent_slides_keep_decoded_blocks():
    datasets = [wsitool.TileDataset(write_slide(Path(f"{i}.tif")), **TILING) for i in range(3)]
    stack_pixels(ConcatDataset(datasets))
    slides = [slide_pool.get_pooled_slide(dataset._slide_info) for dataset in datasets[::-1]]
    assert slides[2].pyramid.levels[0]._decode_block.cache_info().currsize == 0
    assert slides[0].pyramid.levels[0]._decode_block.cache_info().currsize > 0


def test_damaged_tile_raises_an_error():
    path = corrupt_tiles(write_slide(Path("a.tif")), [33])
    with pytest.raises(InputError, match=r"a: tile \d+ at \(300, 300\) cannot be read"):
        stack_pixels(wsitool.TileDataset(path, **TILING))


def test_tile_dataset_rejects_other_scales_and_several_slides():
    with pytest.raises(UsageError, match=r"0\.5 \+ 1 mpp, got 2"):
        wsitool.TileDataset(write_slide(Path("a.tif")), scale=2, **TILING)
    with pytest.raises(UsageError, match="one slide, got 2"):
        wsitool.TileDataset(["a.tif", write_slide(Path("b.tif"))])


def test_bags_have_the_tables_splits_and_labels():
    splits = ["train", "train", "train", "train", "val", "val", "test", "test"]
    dataset = wsitool.BagDataset(write_cohort(), write_labels(split=splits), "test")
    assert sorted(dataset.ids) == sorted(f"s{index}" for index in (6, 7, 14, 15, 22, 23))
    assert (dataset.classes, dataset.feature_count) == (["normal", "tumour"], 8)
    items = DataLoader(pickle.loads(pickle.dumps(dataset)), batch_size=None)
    for slide_id, ((bag,), label) in zip(dataset.ids, items, strict=True):
        index = int(slide_id[1:])
        assert (label.dtype, label) == (torch.int64, index % 2)
        np.testing.assert_array_equal(bag.features, make_features([0, index], index % 2))
    assert sorted(path.name for path in Path().iterdir()) == ["features", "labels.csv"]


def test_patients_bag_has_all_slides_and_every_target():
    columns = {"time": lambda index: 1 + index // 2, "event": [1, 1, 0, 0], "label": None}
    labels = write_labels(
        patient_id=lambda index: f"p{index // 2}", age=[50, 50, "", "", 70, 70], **columns
    )
    targets = {"time_column": "time", "event_column": "event", "value_column": "age"}
    dataset = wsitool.BagDataset(write_cohort(), labels, per="patient", **targets)
    (bag,), label = dataset[dataset.ids.index("p1")]
    assert (len(dataset), dataset.label_columns) == (12, ["age", "time", "event"])
    np.testing.assert_array_equal(label, [np.nan, 2, 0])
    expected = np.vstack([make_features([0, index], index % 2) for index in (2, 3)])
    np.testing.assert_array_equal(bag.features, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "oof"}, r"\(test, train, val\), got 'oof'"),
        ({"split": "train", "folds": 2}, "fold must be one of ., ., got None"),
        ({"fold": 1}, "fold needs folds"),
        ({"repeats": 2}, "no repeats"),
        ({"arch": "two-stage"}, "reads no features"),
    ],
)
def test_bag_dataset_rejects_ambiguous_options(options, message):
    with pytest.raises(UsageError, match=message):
        wsitool.BagDataset(write_cohort(), write_labels(), **options)


def assert_prediction_equal(output, row):
    assert output.prediction.keys() == row.keys() - {"slide_id", "patient_id", "flags", "model"}
    assert output.prediction == pytest.approx(
        {key: row[key] for key in output.prediction}, abs=1e-5
    )


@pytest.mark.slow
def test_cross_validated_study_matches_train_and_predict():
    columns = {"time": lambda index: 1 + index // 2, "event": [1, 1, 1, 1, 0, 0]}
    columns |= {"age": lambda index: 999 if index < 2 else 40 + index // 2 * 7 % 30}
    patients = {"patient_id": lambda index: f"p{index // 2}", "label": list("aabb")}
    inputs = write_cohort(count=48, suffix=".h5"), write_labels(count=48, **columns, **patients)
    options = {"label_column": "label", "time_column": "time", "event_column": "event"}
    options |= {"folds": 2, "per": "patient", "covariate": "age", "missing_value": "age=999"}
    model = wsitool.load_model(wsitool.train(*inputs, **options, **QUICK_TRAINING))

    splits = pl.read_parquet("model/run/splits.parquet").filter(split="val")
    for (fold,), rows in splits.group_by("fold"):
        dataset = wsitool.BagDataset(*inputs, "val", fold=fold, **options)
        assert set(dataset.ids) == set(rows["patient_id"])

    for paths, age in (["features/s0.h5", "features/s1.h5"], 999), (["features/s2.h5"], 47):
        row = wsitool.predict(paths, str(age), clinical="labels.csv").table.row(0, named=True)
        assert_prediction_equal(model(bags := model.preprocess(paths), {"age": age}), row)
    predictions = [model(bags, {"age": age}).prediction for age in (None, np.nan, 999, 47.0)]
    assert predictions[0] == predictions[1] == predictions[2] != predictions[3]
    with pytest.raises(UsageError, match=r"must have the keys \['age'\]"):
        model(bags)


def test_whole_slide_is_rejected_with_split_regions():
    with pytest.raises(UsageError, match="one region's tile table"):
        wsitool.TileDataset(write_slide(Path("a.tif")), split_regions=True)


def test_model_matches_predict_from_slide_and_from_bag_dataset(cohort, model, encoder):
    module, path = wsitool.load_model(model), cohort / "slides/sample-001.tiff"
    row = wsitool.predict(cohort / "features/sample-001.features.safetensors", model=model).table
    bags = module.preprocess(path, encoder_weights=encoder)
    assert_prediction_equal(module(bags), row.row(0, named=True))

    dataset = wsitool.BagDataset(cohort / "features", cohort / "labels.csv", arch="megt")
    bags, _ = dataset[dataset.ids.index("sample-001")]
    stored = safetensors.torch.load_file(cohort / "features/sample-001.features.safetensors")
    assert torch.equal(bags[1].features, stored["features@2"])
    bags[0].features.requires_grad_()
    assert_prediction_equal(output := module(bags), row.row(0, named=True))
    assert [len(values) for values in output.attention[0]] == [len(bag.features) for bag in bags]
    output.logits[0, 0].backward()
    assert bags[0].features.grad.abs().sum() > 0
    with pytest.raises(UsageError, match="a bag for each scale"):
        module(bags[:1])


def test_examples_in_the_manual_run(cohort, model, encoder, capsys):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text().partition("## PyTorch")[2]
    training_example, *examples = re.findall(r"```python\n(.*?)```", page, re.S)
    assert len(training_example.splitlines()) <= 25
    for name, path in {"demo": cohort, "features": cohort / "features"}.items():
        Path(name).symlink_to(path)
    shutil.copytree(model, "model")
    torch.manual_seed(0)
    exec(training_example, namespace := {})
    network, dataset = namespace["network"], namespace["train"]
    logits = torch.stack([network(bag.features) for (bag,), _ in dataset])
    assert torch.nn.functional.cross_entropy(logits, dataset.labels) < np.log(3)
    for example in examples:
        exec(
            re.sub(r'(preprocess\(".*?")', rf"\1, encoder_weights='{encoder}'", example), namespace
        )
    assert "torch.Size([" in (stdout := capsys.readouterr().out)
    assert "'p_benign': " in stdout
