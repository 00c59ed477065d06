"""`wsitool doctor`, with tiny networks."""

from unittest.mock import Mock

import pytest
import torch

from wsitool import diagnostics
from wsitool.encoders.backend import TileEncoder


@pytest.fixture(autouse=True)
def _use_small_workloads(monkeypatch):
    monkeypatch.setattr(diagnostics, "ENCODER", "test_resnet")
    monkeypatch.setattr(diagnostics, "BACKBONE", "test_resnet")
    monkeypatch.setattr(diagnostics, "BAG_TILE_COUNT", 8)
    monkeypatch.setattr(diagnostics, "GRADER_TILE_COUNT", 1)
    monkeypatch.setattr(diagnostics, "MEASUREMENT_SECONDS", 0)
    monkeypatch.setattr(diagnostics, "has_gpu_driver", lambda: False)


@pytest.mark.slow
def test_doctor_passes_on_working_machine(cli):
    lines = cli("doctor").stdout.splitlines()
    assert any(line.split()[:1] == ["OpenSlide"] for line in lines)
    for workload in ("encoder", "MEGT", "grader"):
        assert any(line.startswith(workload) and "tiles/s" in line for line in lines)


@pytest.mark.slow
def test_bf16_matches_fp32():
    checks = list(diagnostics.run_device_checks("cpu", "bf16"))
    assert [check.problem for check in checks] == [None] * 3
    assert all("bf16" in check.device and check.cosine < 1 for check in checks)


@pytest.mark.slow
def test_doctor_reports_each_faulty_workload(cli, monkeypatch):
    encode_tiles = TileEncoder.encode_tiles

    def encode_reversed(*arguments):
        return encode_tiles(*arguments)[:, ::-1].copy()

    monkeypatch.setattr(TileEncoder, "encode_tiles", encode_reversed)
    monkeypatch.setattr(torch.Tensor, "backward", Mock(side_effect=RuntimeError("illegal access")))
    stdout = cli("doctor", status=1).stdout
    assert stdout.count("differs from the CPU's") >= 1
    assert stdout.count("illegal access") >= 2


@pytest.mark.parametrize(("gpu_count", "message"), [(1, "too old"), (0, "torch sees no card")])
def test_doctor_reports_cause_of_unusable_gpu(cli, monkeypatch, gpu_count, message):
    monkeypatch.setattr(diagnostics, "run_device_checks", lambda _: [])
    monkeypatch.setattr(diagnostics, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    raise_driver_error = Mock(side_effect=RuntimeError("The NVIDIA driver is too old"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", raise_driver_error)
    assert message in cli("doctor", status=1).stdout
