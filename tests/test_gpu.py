"""The commands on a real CUDA device, compared with the CPU's results in fp32."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import torch
from polars.testing import assert_frame_equal

from tests.benchmarks.speed.bench import TILING_OPTIONS, BenchmarkContext
from tests.networks import FEATURE_ARCHITECTURES
from wsitool.encoders.checkpoint import resolve_checkpoint
from wsitool.encoders.torch_backend import TorchEncoder
from wsitool.models.registry import ARCHITECTURES
from wsitool.pipeline.reader_processes import MIN_TILES
from wsitool.utils.hardware import Hardware

pytestmark = pytest.mark.gpu

GPU = "cuda"
STUDY_OPTIONS = (
    *("--label-column", "label", "--value-column", "score", "--covariate", "age"),
    *("--time-column", "time_months", "--event-column", "event"),
)


def read_features(directory):
    (path,) = Path(directory).glob("*.safetensors")
    tensors = safetensors.numpy.load_file(path)
    names = sorted(name for name in tensors if "features" in name)
    return torch.tensor(np.concatenate([tensors[name] for name in names]))


def read_weights_hash(directory):
    return json.loads(Path(directory, "model.json").read_text())["weights_sha256"]


def assert_both_devices_predict_the_same(cli, inputs, *options):
    for device, directory in (GPU, "gpu-predictions"), ("cpu", "cpu-predictions"):
        cli("predict", inputs, "--device", device, "--precision", "fp32", "-o", directory, *options)
    actual, expected = (
        pl.read_parquet(f"{device}-predictions/predictions.parquet") for device in ("gpu", "cpu")
    )
    float_columns = pl.col(pl.Float32, pl.Float64)
    assert expected.select(float_columns).width
    assert_frame_equal(
        actual.select(float_columns), expected.select(float_columns), abs_tol=2e-3, rel_tol=2e-3
    )


@pytest.fixture(scope="module")
def single_scale_features(tmp_path_factory, cli, cohort, encoder):
    directory = tmp_path_factory.mktemp("one-scale")
    cli("embed", cohort / "slides", "--encoder", encoder, "--mpp", 1, "-o", directory)
    return directory


def test_doctor_passes(cli):
    assert "cuda:0" in cli("doctor").stdout


@pytest.mark.parametrize("name", ["resnet50", "vit_small_patch16_224", "ctranspath"])
def test_features_match_cpu(cli, cohort, name):
    slide = cohort / "slides/sample-001.tiff"
    encoder = BenchmarkContext(Path(), None).create_random_encoder(name)
    cli("embed", slide, *encoder, "--device", "cpu", "--precision", "fp32", "-o", "cpu")
    expected = read_features("cpu")
    for precision in ("auto", "fp16", "fp32"):
        directory = f"in-{precision}"
        cli("embed", slide, *encoder, "--device", GPU, "--precision", precision, "-o", directory)
        actual = read_features(directory)
        error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()
        cosine = torch.cosine_similarity(actual, expected).min()
        print(f"{name} in {precision}: lowest cosine {cosine:.6f}, largest error {error:.1e}")
        assert cosine > 0.999
        assert error < 5e-5 or precision != "fp32"  # TF32 would give ten times this error


@pytest.mark.parametrize("arch", FEATURE_ARCHITECTURES)
def test_architecture_trains_deterministically_and_matches_cpu(
    cli, cohort, single_scale_features, arch
):
    features = (
        cohort / "features" if ARCHITECTURES[arch].scale_count == 2 else single_scale_features
    )
    command = "train", features, "--labels", cohort / "labels.csv", "--arch", arch, "--device", GPU
    for directory in ("model", "again"):
        cli(*command, "--set", "epochs=2", "-o", directory, "--work-dir", f"work-{directory}")
    assert read_weights_hash("model") == read_weights_hash("again")
    assert_both_devices_predict_the_same(cli, features)
    cli("heatmap", "gpu-predictions/sample-001.attention.parquet", "--device", GPU)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_multi_target_model_with_covariate_matches_cpu(cli, cohort, precision):
    labels = cohort / "labels.csv"
    options = "--device", GPU, "--precision", precision, "--set", "epochs=2", "--folds", 3
    cli("train", cohort / "features", "--labels", labels, *STUDY_OPTIONS, *options)
    assert_both_devices_predict_the_same(cli, cohort / "features", "--clinical", labels)


def test_two_stage_model_trains_deterministically_and_matches_cpu(cli, cohort):
    backbone = BenchmarkContext(Path(), None).create_random_encoder("resnet18")[1]
    cli("tile", *sorted((cohort / "slides").iterdir())[:9], "--preset", "prostate")
    pl.read_csv(cohort / "labels.csv").head(9).write_csv("labels.csv")
    epochs = "--set=screen_frozen_epochs=2", "--set=grade_frozen_epochs=2", "--set=epochs=2"
    options = "--arch", "two-stage", "--backbone", backbone, "--budget", 4, "--device", GPU, *epochs
    for directory in ("model", "again"):
        outputs = "-o", directory, "--work-dir", f"work-{directory}"
        cli("train", "tiles", "--labels", "labels.csv", *options, *outputs)
    assert read_weights_hash("model") == read_weights_hash("again")
    slide = cohort / "slides/sample-010.tiff"
    cli("select", slide, "--budget", 4, "--device", GPU)
    assert len(pl.read_parquet("selected/sample-010.tiles.parquet")) == 4
    assert_both_devices_predict_the_same(cli, slide)
    cli("heatmap", "gpu-predictions")


def test_reader_processes_and_threads_give_same_features(cli, encoder):
    slide = BenchmarkContext(Path(), None).create_slide(30, 20, objective=20)
    for workers in (2, 4):
        options = "--encoder", encoder, "--workers", workers, "--device", GPU
        cli("embed", slide, *TILING_OPTIONS, *options, "-o", f"by-{workers}")
    assert len(read_features("by-4")) >= MIN_TILES
    assert torch.equal(read_features("by-4"), read_features("by-2"))


class FirstPixelNetwork(torch.nn.Module):
    """Returns a tile's first pixel. Depending on `kind`, it synchronizes or runs out of memory."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.call_count = kind, 0

    def forward(self, images):
        self.call_count += 1
        if self.kind == "synchronizing":
            images.sum().item()
        if self.kind == "out-of-memory" and len(images) > 3:
            torch.empty(2**42, device=images.device)
        return images[:, :, 0, 0] + 0


@pytest.mark.parametrize("kind", ["plain", "synchronizing", "out-of-memory"])
def test_cuda_graph_or_eager_fallback_gives_correct_features(encoder, kind):
    recipe, network = resolve_checkpoint(str(encoder)).recipe, FirstPixelNetwork(kind)
    tile_encoder = TorchEncoder(network, recipe, Hardware.from_options(GPU, "fp32"), batch_size=7)
    actual = tile_encoder.encode_tiles(lambda index: np.full((64, 64, 3), index, np.uint8), 200, id)
    expected = (np.arange(200)[:, None] / 255 - recipe.mean) / recipe.std
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert (network.call_count > 20) == (kind == "synchronizing")
