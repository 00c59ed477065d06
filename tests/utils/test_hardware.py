"""Selection of the device and the precision, with torch's GPU queries mocked."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from tests.slide_files import write_slide
from wsitool.errors import SetupError
from wsitool.utils import hardware
from wsitool.utils.hardware import Hardware

OLD_DRIVER_MESSAGE = (
    "The NVIDIA driver on your system is too old (found version 12020). Please update"
)
BUSY_MESSAGE = "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nFor debugging"


@pytest.fixture
def mock_gpu(monkeypatch):
    """Make torch report one working A100, and kernels for compute capability 7.5 and later."""
    original_ones = torch.ones
    monkeypatch.setattr(hardware, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(
        torch, "ones", lambda *size, device=None, **rest: original_ones(*size, **rest)
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120"])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.slow
@pytest.mark.parametrize("gpu_count", [1, 2])
@pytest.mark.parametrize(
    ("capability_mock", "cause"),
    [
        (Mock(side_effect=RuntimeError(OLD_DRIVER_MESSAGE)), "driver on your system is too old"),
        (Mock(return_value=(7, 0)), "compute capability 7.0, and this torch is built for 7.5"),
    ],
)
def test_unusable_gpu_stops_run_with_one_message(
    cli, encoder, mock_gpu, monkeypatch, capability_mock, cause, gpu_count
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability_mock)
    command = "embed", write_slide(Path("a.tif")), write_slide(Path("b.tif")), "--encoder", encoder
    stderr = " ".join(cli(*command, status=1).stderr.split())
    assert stderr.count(cause) == 1
    assert "install a torch" in stderr
    assert "--device cpu" in stderr
    assert not list(Path("features").glob("*"))
    assert len(cli(*command, "--device", "cpu").stdout.splitlines()) == 2


def test_busy_gpu_is_rejected(mock_gpu, monkeypatch):
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError(BUSY_MESSAGE)))
    with pytest.raises(SetupError, match="busy or unavailable; install"):
        Hardware.from_options()


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((12, 1), "bf16")])
def test_gpu_precision_follows_compute_capability(mock_gpu, monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert Hardware.from_options() == Hardware(torch.device("cuda"), precision)
    assert hardware.list_visible_gpus() == ["0"]


def test_fp32_on_cuda_disables_tf32(mock_gpu):
    Hardware.from_options("cuda", "fp32")
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("flags", "precision"),
    [("avx2 avx512f", "fp32"), ("avx512_bf16", "bf16"), ("amx_bf16", "bf16")],
)
def test_cpu_uses_bf16_only_with_native_instructions(monkeypatch, flags, precision):
    Path("cpuinfo").write_text(f"flags\t: fpu {flags}\n")
    monkeypatch.setattr(hardware, "CPU_INFO", Path("cpuinfo"))
    assert Hardware.from_options("cpu").precision == precision


def test_missing_device_is_rejected():
    with pytest.raises(SetupError, match="cuda:99 is not available"):
        Hardware.from_options("cuda:99")
