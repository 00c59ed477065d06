"""The GPU code paths, tested on any machine with torch's `meta` device as a fake GPU."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.networks import (
    FEATURE_ARCHITECTURES,
    TWO_CLASSES,
    build_small_network,
    make_examples,
    make_pixel_examples,
)
from tests.reference_prostate import build_stage
from wsitool.training.feature_trainer import FeatureTrainingSettings
from wsitool.training.loop import fit_network
from wsitool.training.stage_schedule import PixelTrainingSettings, StageTrainingData
from wsitool.utils.hardware import Hardware
from wsitool.utils.progress import SILENT_PROGRESS

aten = torch.ops.aten
META = Hardware(torch.device("meta"), "fp32")
WAITS_PER_EPOCH = 5  # device-to-host transfers: two losses; validation outputs, labels and accuracy


class FakeGpuMode(TorchDispatchMode):
    """Rejects mixed devices, as CUDA does, and counts device-to-host transfers in `waits`."""

    waits = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            self.waits += 1
            return 0.5
        if function is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            self.waits += args[0].is_meta
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if function is aten.copy_.default:
            return args[0].zero_()
        devices = {tensor.device.type for tensor in tensors if tensor.dim()}
        assert len(devices) <= 1, f"{function} mixes {devices}"
        return function(*args, **kwargs or {})


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("wsitool.training.feature_trainer.MIN_STEPS_PER_EPOCH", 1)
    monkeypatch.setattr(Hardware, "from_options", lambda *_: META)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: None)
    monkeypatch.setitem(
        torch.optim.Adam._init_group.__globals__, "_device_dtype_check_for_fused", id
    )
    return FakeGpuMode()


def test_fake_gpu_rejects_cpu_tensor(gpu):
    with gpu, pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, 2, device="meta") @ torch.ones(2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [arch for arch in FEATURE_ARCHITECTURES if arch != "h2-mil"])
def test_feature_training_steps_do_not_synchronize(gpu, arch):
    """H²-MIL is excluded: it clusters on the host, by values that meta tensors do not have."""
    network, examples = build_small_network(arch), make_examples(arch, range(2))
    examples, schedule = FeatureTrainingSettings(epochs=1, batch=1).prepare_training(
        network, examples
    )
    with gpu:
        fit_network(network, examples, examples[:1], TWO_CLASSES, schedule, META)
    assert all(tensor.is_meta for tensor in network.state_dict().values())
    assert gpu.waits == WAITS_PER_EPOCH


@pytest.mark.slow
def test_pixel_training_steps_do_not_synchronize(gpu):
    stage, examples = build_stage("test_resnet", 32), make_pixel_examples(range(3))
    data = StageTrainingData(stage, examples, examples[:1], 0, META, SILENT_PROGRESS)
    schedule = data.build_schedule(
        PixelTrainingSettings(grade_frozen_epochs=1, epochs=1), is_grader=True
    )
    with gpu:
        fit_network(stage, data.train, data.val, TWO_CLASSES, schedule, META)
    assert gpu.waits == 2 * WAITS_PER_EPOCH
