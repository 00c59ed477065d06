"""Conversion of encoders and slide models from torch to OpenVINO, and the cache of the results."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsitool.errors import TRACEBACK_LOG_LEVEL
from wsitool.utils.cache import compute_hash
from wsitool.utils.files import delete_path, remove_orphaned_temp_files, replace_atomically

# Without this, importing OpenVINO sends usage statistics to its vendor.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import openvino as openvino

log = logging.getLogger(__name__)

OPENVINO_DTYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
CHECKSUM_FILE = "checksum"
TOLERANCE = 1e-3  # the maximum error of a converted network's output, relative to its norm


class OpenVinoUnsupportedError(Exception):
    """OpenVINO does not support the network or the precision, so the caller should try torch."""


def build_settings(precision: str, thread_count: int, stream_count: int = 1) -> dict[str, Any]:
    """Return the CPU plugin's settings. `thread_count` is the total over all streams."""
    return {
        "INFERENCE_PRECISION_HINT": OPENVINO_DTYPES[precision],
        "NUM_STREAMS": stream_count,
        "INFERENCE_NUM_THREADS": thread_count,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # concurrent runs would pin their threads to the same cores
    }


def create_request(compiled_model: Any) -> Any:
    """Return an inference request. Call this under `backend.LOADING_LOCK`."""
    request = compiled_model.create_infer_request()
    # The first access to `data` in a process runs a C++ static initializer that releases the GIL.
    # That initializer deadlocks if two threads enter it, so trigger it before any inference.
    request.get_input_tensor(0).data.fill(0)
    return request


@contextmanager
def wrap_conversion_errors() -> Iterator[None]:
    """Disable gradients and warnings, and convert any exception to `OpenVinoUnsupportedError`."""
    import torch

    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            yield
        except OpenVinoUnsupportedError:
            raise
        except Exception as error:
            log.log(TRACEBACK_LOG_LEVEL, "OpenVINO's conversion error", exc_info=True)
            raise OpenVinoUnsupportedError("OpenVINO cannot convert it") from error


def check_output(name: str, actual: NDArray[Any], expected: NDArray[Any]) -> None:
    """Raise `OpenVinoUnsupportedError` unless `actual` is within `TOLERANCE` of torch's output."""
    if actual.shape != expected.shape or not (
        np.linalg.norm(actual.astype(float) - expected) <= TOLERANCE * np.linalg.norm(expected)
    ):
        raise OpenVinoUnsupportedError(f"OpenVINO's conversion gives different {name}")


def read_entry[Content](entry: Path, read: Callable[[Path], Content]) -> Content | None:
    """Return `read(entry)`, or None if `entry` is missing or damaged. Delete a damaged entry."""
    if not os.path.isdir(entry):  # noqa: PTH112 (pathlib raises without permission on a parent)
        return None
    with suppress(OSError, RuntimeError):
        if (entry / CHECKSUM_FILE).read_bytes() == _compute_checksum(entry).encode():
            return read(entry)
    log.warning("%s is damaged, so its network must be converted again", entry)
    delete_path(entry)
    return None


def write_entry(entry: Path, write: Callable[[Path], object]) -> None:
    """Create the cache directory `entry` atomically with `write(directory)`, ignoring I/O errors.

    If a concurrent run has created the entry, the rename fails and that entry is kept.
    """
    with suppress(OSError, RuntimeError), replace_atomically(entry) as directory:
        remove_orphaned_temp_files(entry.parent)
        directory.mkdir()
        write(directory)
        (directory / CHECKSUM_FILE).write_text(_compute_checksum(directory))


def _compute_checksum(entry: Path) -> str:
    return compute_hash(sorted(set(entry.iterdir()) - {entry / CHECKSUM_FILE}), "xxh3_128")
