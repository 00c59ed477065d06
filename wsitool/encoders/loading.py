"""Loading an encoder checkpoint into the fastest backend for a device."""

import logging
from dataclasses import replace
from importlib.util import find_spec

from wsitool.encoders.backend import LOADING_LOCK, TileEncoder
from wsitool.encoders.checkpoint import EncoderCheckpoint
from wsitool.encoders.registry import EncoderSpec
from wsitool.utils.hardware import Hardware, is_cpu_device

log = logging.getLogger(__name__)


def load_encoder(
    checkpoint: EncoderCheckpoint,
    device: str = "auto",
    precision: str = "auto",
    workers: int | None = None,
    batch_size: int | None = None,
) -> TileEncoder:
    """Load `checkpoint` with OpenVINO if `device` is a CPU that supports it, else with torch."""
    is_cpu = is_cpu_device(device)
    with LOADING_LOCK:
        encoder = _load_openvino_encoder(checkpoint, precision, workers) if is_cpu else None
        if encoder is None:
            from wsitool.encoders.network import load_network
            from wsitool.encoders.torch_backend import TorchEncoder

            hardware = choose_hardware(checkpoint.spec, device, precision)
            network = load_network(checkpoint)
            encoder = TorchEncoder(network, checkpoint.recipe, hardware, workers, batch_size)
    log.info("encoder %s on %s; licence: %s", checkpoint.spec.name, encoder, checkpoint.license)
    return encoder


def choose_hardware(spec: EncoderSpec, device: str, precision: str) -> Hardware:
    """Resolve `device` and `precision`. On CUDA, "auto" means `spec.gpu_precision` if it is set."""
    hardware = Hardware.from_options(device, precision)
    # The device's default is already bf16 on every card that supports bf16.
    if precision == "auto" and hardware.device.type == "cuda" and spec.gpu_precision != "bf16":
        return replace(hardware, precision=spec.gpu_precision or hardware.precision)
    return hardware


def _load_openvino_encoder(
    checkpoint: EncoderCheckpoint, precision: str, workers: int | None
) -> TileEncoder | None:
    """Load the encoder with OpenVINO. Warn and return None if OpenVINO is missing or fails."""
    name = checkpoint.spec.name
    if find_spec("openvino") is None:
        log.warning("%s runs on torch, because OpenVINO is not installed", name)
        return None
    from wsitool.encoders import conversion, openvino_backend

    try:
        precision = openvino_backend.resolve_precision(precision)
        model = openvino_backend.load_or_convert_model(checkpoint)
    except conversion.OpenVinoUnsupportedError as error:
        log.warning("%s runs on torch, which is slower than OpenVINO: %s", name, error)
        return None
    return openvino_backend.OpenVinoEncoder(model, checkpoint.recipe, precision, workers)
