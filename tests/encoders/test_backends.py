"""The OpenVINO and torch backends, and the cache of converted encoders."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.slide_files import write_slide
from tests.test_devices import META, gpu  # noqa: F401
from wsitool.encoders import openvino_backend
from wsitool.encoders.backend import make_random_tile
from wsitool.encoders.checkpoint import resolve_checkpoint
from wsitool.encoders.loading import load_encoder
from wsitool.encoders.network import load_network
from wsitool.encoders.torch_backend import TorchEncoder
from wsitool.errors import SetupError
from wsitool.utils.hardware import Hardware, has_gpu_driver

# ruff: noqa: F811

PROJECT_DIRECTORY = Path(__file__).parents[2]


def make_tile(index):
    return make_random_tile(64, index)


def load_from_directory(directory, **options):
    return load_encoder(resolve_checkpoint(str(directory)), **options)


def load_with_torch(directory, hardware, **options):
    checkpoint = resolve_checkpoint(str(directory))
    return TorchEncoder(load_network(checkpoint), checkpoint.recipe, hardware, **options)


@pytest.fixture
def reference_features(encoder):
    """The features of tiles 0 to 8, from the unoptimized network."""
    pixels = np.stack([make_tile(index) for index in range(9)])
    images = torch.tensor((pixels / 255 - [0.7, 0.5, 0.7]) / [0.2, 0.25, 0.2]).permute(0, 3, 1, 2)
    return load_network(resolve_checkpoint(str(encoder)))(images.float()).detach()


@pytest.fixture
def empty_cache(monkeypatch):
    monkeypatch.setenv("WSITOOL_CACHE", str(Path("cache").absolute()))
    return Path("cache/openvino")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "fp32"),
        ("cpu", "bf16"),  # OpenVINO if the CPU supports bf16; otherwise torch emulates bf16
        *(pytest.param("cuda", p, marks=pytest.mark.gpu) for p in ("bf16", "fp16", "fp32")),
    ],
)
def test_features_match_fp32_reference(encoder, reference_features, device, precision):
    tile_encoder = load_from_directory(encoder, device=device, precision=precision, batch_size=4)
    actual = torch.tensor(tile_encoder.encode_tiles(make_tile, 9, id))
    assert torch.cosine_similarity(actual, reference_features).min() > 0.999
    assert torch.allclose(actual, reference_features, atol=1e-4 * reference_features.max()) == (
        precision == "fp32"
    )
    assert tile_encoder.provenance.items() >= {"device": device, "precision": precision}.items()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["openvino", "torch"])
def test_features_independent_of_workers_batch_size_and_other_tiles(encoder, backend):
    def compute_features(order, **options):
        if backend == "torch":
            tile_encoder = load_with_torch(encoder, Hardware.from_options("cpu"), **options)
        else:
            tile_encoder = load_from_directory(encoder, device="cpu", **options)
        assert tile_encoder.provenance["backend"] == backend
        return tile_encoder.encode_tiles(lambda index: make_tile(order[index]), len(order), id)

    indices = [7, 2, 5]
    expected = compute_features(range(9), workers=1)[indices]
    np.testing.assert_array_equal(compute_features(indices, workers=5, batch_size=2), expected)


@pytest.mark.slow
def test_cached_encoder_embeds_without_importing_torch(encoder):
    if has_gpu_driver() or sys.platform != "linux":
        pytest.skip("torch must be imported to detect this machine's GPU")
    load_from_directory(encoder)
    slides = [str(write_slide(Path(name))) for name in ("a.tif", "b.tif")]
    program = f"""
import os, sys, wsitool
wsitool.embed({slides}, request=wsitool.Request(encoder={str(encoder)!r}))
assert "openvino" in sys.modules and not {{"torch", "timm", "transformers"}} & sys.modules.keys()
"""
    environment = os.environ | {"PYTHONPATH": str(PROJECT_DIRECTORY)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.slow
def test_different_preprocessing_gets_separate_cache_entry(encoder):
    directory = shutil.copytree(encoder, "other")
    config = json.loads((encoder / "config.json").read_text())
    config["pretrained_cfg"]["mean"] = [0.1, 0.1, 0.1]
    Path(directory, "config.json").write_text(json.dumps(config))
    original, modified = (
        load_from_directory(path, device="cpu").encode_tiles(make_tile, 1, id)
        for path in (encoder, directory)
    )
    assert not np.allclose(original, modified, rtol=0.01)


@pytest.fixture(scope="module")
def converted_model(encoder):
    return openvino_backend.load_or_convert_model(resolve_checkpoint(str(encoder)))


@pytest.fixture
def conversion_mock(converted_model, monkeypatch):
    """Mock `convert_network`, which takes seconds, to return `converted_model`."""
    monkeypatch.setattr(
        openvino_backend, "convert_network", mock := Mock(return_value=converted_model)
    )
    return mock


@pytest.mark.slow
@pytest.mark.parametrize("is_zero_padded", [False, True])
def test_damaged_cache_entry_is_converted_again(
    encoder, empty_cache, conversion_mock, is_zero_padded
):
    expected = load_from_directory(encoder, device="cpu").encode_tiles(make_tile, 2, id)
    (weights_path,) = empty_cache.glob("*/encoder.bin")
    content = weights_path.read_bytes()
    weights_path.unlink()
    weights_path.write_bytes(content[:1000].ljust(len(content) if is_zero_padded else 0, b"\0"))
    actual = load_from_directory(encoder, device="cpu").encode_tiles(make_tile, 2, id)
    np.testing.assert_array_equal(actual, expected)
    assert conversion_mock.call_count == 2
    assert len(weights_path.read_bytes()) == len(content)


@pytest.mark.slow
def test_unwritable_cache_only_warns(cli, encoder, empty_cache, conversion_mock):
    Path("cache").write_text("not a directory")
    result = cli("embed", write_slide(Path("a.tif")), "--encoder", encoder, "--device", "cpu")
    assert "WSITOOL_CACHE" in result.stderr
    assert "with openvino" in result.stderr


@pytest.mark.slow
def test_concurrent_conversions_leave_one_entry(encoder, empty_cache, conversion_mock, caplog):
    checkpoint = resolve_checkpoint(str(encoder))

    def convert_while_another_run_finishes(*_):
        conversion_mock.side_effect = None
        return openvino_backend.load_or_convert_model(checkpoint)

    conversion_mock.side_effect = convert_while_another_run_finishes
    openvino_backend.load_or_convert_model(checkpoint)
    assert conversion_mock.call_count == 2
    assert len(list(empty_cache.iterdir())) == 1
    assert "cannot write" not in caplog.text


@pytest.mark.slow
def test_conversion_removes_orphaned_entries(encoder, empty_cache, conversion_mock):
    orphaned_directory = empty_cache / f".{'0' * 32}.{'0' * 8}-1.partial"
    orphaned_directory.mkdir(parents=True)
    os.utime(orphaned_directory, (0, 0))
    openvino_backend.load_or_convert_model(resolve_checkpoint(str(encoder)))
    assert not orphaned_directory.exists()


@pytest.mark.slow
@pytest.mark.parametrize("failure_message", ["cannot convert it", "gives different features"])
def test_failed_conversion_falls_back_to_torch(
    cli, encoder, empty_cache, monkeypatch, failure_message
):
    convert = openvino_backend.openvino.convert_model

    class WrongNetwork(torch.nn.Module):
        def forward(self, pixels):
            return pixels.float().flatten(1)[:, :96]

    def convert_with_failure(program):
        if failure_message == "cannot convert it":
            raise RuntimeError("no conversion rule")
        return convert(torch.export.export(WrongNetwork(), program.example_inputs[0]))

    monkeypatch.setattr(openvino_backend.openvino, "convert_model", convert_with_failure)
    stderr = cli(
        "embed", write_slide(Path("a.tif")), "--encoder", encoder, "--device", "cpu"
    ).stderr
    assert failure_message in " ".join(stderr.split())
    assert "with torch" in stderr
    assert not empty_cache.exists()


def test_gpu_encoding_does_not_synchronize_between_batches(gpu, encoder):
    tile_encoder = load_with_torch(encoder, META, batch_size=4)
    with gpu:
        assert tile_encoder.encode_tiles(make_tile, 10, id).shape == (10, 96)
    assert gpu.waits == 0


def test_gpu_receives_tiles_in_order_in_equal_batches(gpu, encoder):
    read_tile, tile_encoder = (
        Mock(side_effect=make_tile),
        load_with_torch(encoder, META, batch_size=6, workers=3),
    )
    tile_encoder._forward_from_host = Mock(side_effect=tile_encoder._forward_from_host)
    with gpu:
        tile_encoder.encode_tiles(read_tile, 13, id)
    batches = [call.args[0] for call in tile_encoder._forward_from_host.call_args_list]
    assert [len(batch) for batch in batches] == [6, 6, 6]
    np.testing.assert_array_equal(
        torch.cat(batches)[:13], [make_tile(index) for index in range(13)]
    )
    assert read_tile.call_count == 13


@pytest.mark.parametrize("max_batch_size", [5, 0])
def test_out_of_memory_halves_batch_size(gpu, encoder, max_batch_size):
    tile_encoder, batch_sizes = load_with_torch(encoder, META, batch_size=16), []

    def check_batch_size(_, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError
        batch_sizes.append(len(inputs[0]))

    tile_encoder._network.register_forward_pre_hook(check_batch_size)
    with (
        gpu,
        nullcontext()
        if max_batch_size
        else pytest.raises(SetupError, match="too little free memory"),
    ):
        tile_encoder.encode_tiles(make_tile, 22, id)
    assert batch_sizes == ([4] * 6 if max_batch_size else [])
