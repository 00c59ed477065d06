"""The offline checks of `wsitool doctor`: list library versions and test each compute device."""

import json
import platform
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import openslide
import psutil
import safetensors.torch
import torch
from torch import Tensor, nn

from wsitool.encoders.backend import make_random_tile
from wsitool.encoders.checkpoint import resolve_checkpoint
from wsitool.encoders.loading import load_encoder
from wsitool.encoders.network import PixelEncoder, build_timm_model, load_network
from wsitool.encoders.registry import IMAGENET
from wsitool.errors import SetupError, format_error
from wsitool.models.base import Bag, ModelShape
from wsitool.models.registry import ARCHITECTURES
from wsitool.options.groups import Precision
from wsitool.utils.hardware import Hardware, has_gpu_driver
from wsitool.utils.parallel import count_usable_cores
from wsitool.version import __version__

LIBRARIES = ("torch", "openvino", "timm", "transformers", "distributed", "numpy", "polars")
READERS = (
    *("openslide-python", "tifffile", "imagecodecs", "simplejpeg", "pydicom", "pillow"),
    *("zarr", "fastslide"),  # extras
)

ENCODER, BACKBONE = "vit_tiny_patch16_224", "vgg11_bn"
BAG_TILE_COUNT, GRADER_TILE_COUNT = 1000, 4
OUTPUT_COUNT = 64  # the cosine similarity of only two logits would be uninformative
MIN_COSINE_SIMILARITY = 0.99
MEASUREMENT_SECONDS = 1.0  # the duration of each throughput measurement


class DeviceCheck(NamedTuple):
    """One row of the printed table. The field names are its headings."""

    work: str
    device: str
    cosine: float | None = None  # the minimum cosine similarity to the CPU's fp32 result
    rate: str | None = None
    problem: str | None = None


class Workload(NamedTuple):
    """A computation that is ready to run on `device`, with its expected result."""

    device: str
    run: Callable[[], Tensor]  # synchronizes the device, and returns `[rows, outputs]` on the CPU
    expected: Tensor  # the CPU's fp32 result for the first `len(expected)` rows of `run()`
    tile_count: int  # tiles processed per call of `run`


def get_library_versions() -> dict[str, str]:
    python_version = f"{platform.python_version()}, {platform.platform()}"
    versions = {"wsitool": __version__, "Python": python_version} | _get_versions(LIBRARIES)
    return versions | {"torch's CUDA": torch.version.cuda or "none"}


def get_reader_versions() -> dict[str, str]:
    return {"OpenSlide": openslide.__library_version__} | _get_versions(READERS)


def _get_versions(packages: Sequence[str]) -> dict[str, str]:
    versions = dict.fromkeys(packages, "not installed")
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def describe_devices() -> dict[str, str | SetupError]:
    """Map each `--device` name to its description, or to the error that makes it unusable."""
    cpu_description = (
        f"{count_usable_cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    )
    devices: dict[str, str | SetupError] = {"cpu": cpu_description}
    for name in (f"cuda:{index}" for index in range(torch.cuda.device_count())):
        try:
            gpu = torch.cuda.get_device_properties(Hardware.from_options(name).device)
            devices[name] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
        except SetupError as error:
            devices[name] = error
    if torch.mps.device_count():
        devices["mps"] = "Apple's GPU"
    if len(devices) == 1 and has_gpu_driver():
        devices["cuda"] = SetupError(
            "a GPU driver is loaded, but torch sees no card; check that this torch is built for "
            "it, that the job was given a GPU, and $CUDA_VISIBLE_DEVICES"
        )
    return devices


def run_device_checks(device: str, precision: Precision = "auto") -> Iterator[DeviceCheck]:
    """Run networks with random weights on `device`, and compare their outputs with CPU fp32."""
    builders = {
        "encoder": _build_encoder_workload,
        "MEGT training": _build_megt_workload,
        "grader training": _build_grader_workload,
    }
    for name, build_workload in builders.items():
        try:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                workload = build_workload(device, precision)
            yield _measure_workload(name, workload)
        except Exception as error:
            yield DeviceCheck(name, device, problem=format_error(error))


def _measure_workload(name: str, workload: Workload) -> DeviceCheck:
    actual = workload.run()[: len(workload.expected)]
    cosine = torch.cosine_similarity(actual, workload.expected).min().item()
    start_time, tile_count = time.perf_counter(), 0
    while tile_count == 0 or time.perf_counter() - start_time < MEASUREMENT_SECONDS:
        workload.run()
        tile_count += workload.tile_count
    rate = f"{tile_count / (time.perf_counter() - start_time):,.0f} tiles/s"
    is_accurate = cosine >= MIN_COSINE_SIMILARITY
    problem = None if is_accurate else "the result differs from the CPU's; try --precision fp32"
    return DeviceCheck(name, workload.device, cosine, rate, problem)


def _build_encoder_workload(device: str, precision: Precision) -> Workload:
    preprocessing = {"input_size": [3, IMAGENET.crop, IMAGENET.crop], **IMAGENET._asdict()}
    config = {"architecture": ENCODER, "pretrained_cfg": preprocessing}
    with tempfile.TemporaryDirectory() as temp_directory:
        (directory := Path(temp_directory, ENCODER)).mkdir()
        (directory / "config.json").write_text(json.dumps(config))
        weights = safetensors.torch.save(build_timm_model(config, {}).state_dict())
        (directory / "model.safetensors").write_bytes(weights)
        checkpoint = resolve_checkpoint(str(directory))
        cpu_encoder = PixelEncoder(load_network(checkpoint), checkpoint.recipe)
        encoder = load_encoder(checkpoint, device, precision)
    tiles = [make_random_tile(IMAGENET.resize, seed) for seed in range(4)]
    tile_count = 4 * count_usable_cores() if device == "cpu" else 512

    def run() -> Tensor:
        features = encoder.encode_tiles(lambda i: tiles[i % len(tiles)], tile_count, lambda _: None)
        return torch.tensor(features)

    expected = cpu_encoder(torch.stack(list(map(torch.tensor, tiles)))).detach()
    description = str(encoder).replace(encoder.provenance["device"], device)
    return Workload(description, run, expected, tile_count)


def _build_megt_workload(device: str, precision: Precision) -> Workload:
    counts = BAG_TILE_COUNT, BAG_TILE_COUNT // 4
    bags = [Bag(torch.randn(count, 768), torch.zeros(count, 2)) for count in counts]
    network = _build_network("megt", ModelShape(768, OUTPUT_COUNT, len(bags)))
    return _build_training_workload(network, bags, Hardware.from_options(device, precision))


def _build_grader_workload(device: str, precision: Precision) -> Workload:
    pixels = torch.randint(256, (GRADER_TILE_COUNT, 128, 128, 3), dtype=torch.uint8)
    backbone = {"architecture": BACKBONE, "mean": IMAGENET.mean, "std": IMAGENET.std}
    network = _build_network("two-stage", ModelShape(128, OUTPUT_COUNT, 1, backbone))
    network.freeze_backbone(True, pixels[0, 0, 0])  # type: ignore[operator]
    bags = [Bag(pixels, torch.zeros(GRADER_TILE_COUNT, 2))]
    return _build_training_workload(network, bags, Hardware.from_options(device, precision))


def _build_network(name: str, shape: ModelShape) -> nn.Module:
    spec = ARCHITECTURES[name]
    # Evaluation mode disables dropout, whose masks would differ between devices.
    return spec.build_network(shape, spec.settings_class(**spec.network_defaults)).eval()


def _build_training_workload(network: nn.Module, bags: list[Bag], hardware: Hardware) -> Workload:
    """Return a workload of one forward and one backward pass."""
    with torch.no_grad():
        expected = network(bags).logits[None]
    network.to(hardware.device)
    bags = [bag.to(hardware.device) for bag in bags]

    def run() -> Tensor:
        network.zero_grad()
        with hardware.autocast():
            logits: Tensor = network(bags).logits.float()
        logits.log_softmax(0)[0].backward()  # type: ignore[no-untyped-call]
        gradients = [weight.grad for weight in network.parameters() if weight.grad is not None]
        if not nn.utils.get_total_norm(gradients).isfinite():
            raise SetupError("the gradients are not finite; try --precision fp32")
        return logits.detach().cpu()[None]

    return Workload(str(hardware), run, expected, sum(len(bag.features) for bag in bags))
