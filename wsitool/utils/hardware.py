"""Selection of the device and the precision. torch is imported only when it must be queried."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from wsitool.errors import SetupError

if TYPE_CHECKING:
    import torch

# The files that GPU drivers create on Linux: NVIDIA's (also in a container), WSL's and AMD's.
DRIVER_FILES = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def from_options(cls, device: str = "auto", precision: str = "auto") -> Self:
        """Resolve `--device` and `--precision`. Raises `SetupError` if the device is unusable."""
        torch_device = _choose_device(device)
        if torch_device.type == "cuda":
            _prepare_gpu(torch_device)
        return cls(
            torch_device, _choose_precision(torch_device) if precision == "auto" else precision
        )

    @property
    def dtype(self) -> torch.dtype:
        import torch

        dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
        return dtypes[self.precision]

    def autocast(self) -> AbstractContextManager[Any]:
        import torch

        dtype = None if self.precision == "fp32" else self.dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def __str__(self) -> str:
        return f"{self.device} in {self.precision}"


def is_cpu_device(device: str) -> bool:
    """Return whether `--device` resolves to the CPU. Raises like `Hardware.from_options`."""
    if device == "cpu" or (device == "auto" and not _may_have_gpu()):
        return True
    return Hardware.from_options(device).device.type == "cpu"


def list_visible_gpus() -> list[str]:
    """Return each GPU's id for `$CUDA_VISIBLE_DEVICES`. Raises `SetupError` if one is unusable."""
    if not _may_have_gpu():
        return []
    import torch

    count, visible_devices = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    for index in range(count):
        _check_compute_capability(torch.device("cuda", index))
    return visible_devices.split(",")[:count] if visible_devices else list(map(str, range(count)))


def has_gpu_driver() -> bool:
    return any(Path(name).exists() for name in DRIVER_FILES)


def _may_have_gpu() -> bool:
    """Return False on Linux without a GPU driver, which avoids the slow import of torch."""
    return sys.platform != "linux" or has_gpu_driver()


def _choose_device(name: str) -> torch.device:
    import torch

    device_counts = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    if name == "auto":
        return torch.device(next(kind for kind, count in device_counts.items() if count))
    device = torch.device(name)
    if (device.index or 0) >= device_counts[device.type]:
        raise SetupError(
            f"--device {name} is not available: torch sees {device_counts[device.type]} "
            f"{device.type} devices; omit --device to select one automatically"
        )
    return device


def _prepare_gpu(device: torch.device) -> None:
    import torch

    _check_compute_capability(device)
    with _wrap_gpu_errors(device):
        torch.ones(1, device=device).add(1).item()  # fails on a card that is busy or faulty
    # cuDNN's default would run "fp32" convolutions with TF32's 10-bit mantissa.
    torch.backends.cudnn.allow_tf32 = False


def _check_compute_capability(device: torch.device) -> None:
    """Raise if torch lists `device` but has no kernels for it. Allocates no GPU memory."""
    import torch

    with _wrap_gpu_errors(device):
        major, minor = torch.cuda.get_device_capability(device)  # fails if the driver is too old
        architectures = [name for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
        min_capability = min((int(name[3:].rstrip("af")) for name in architectures), default=0)
        if 10 * major + minor < min_capability:
            raise RuntimeError(
                f"the card has compute capability {major}.{minor}, and this torch is built for "
                f"{min_capability / 10} and later"
            )


@contextmanager
def _wrap_gpu_errors(device: torch.device) -> Iterator[None]:
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # torch's warnings duplicate the error
            yield
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise SetupError(
            f"torch {torch.__version__} cannot use the GPU {device}: {cause}; install a torch that "
            "is built for this card and driver (see https://pytorch.org/get-started/locally/), "
            "or pass --device cpu"
        ) from error


def _choose_precision(device: torch.device) -> str:
    """Return bf16 or fp16 if `device` supports it natively, else fp32: emulation is slower."""
    import torch

    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    flags = CPU_INFO.read_text().split() if device.type == "cpu" and CPU_INFO.exists() else []
    return "bf16" if "avx512_bf16" in flags or "amx_bf16" in flags else "fp32"
