"""Capturing a forward pass as a CUDA graph, which launches all its kernels in one call.

Launching a batch's hundreds of kernels one by one can take Python longer than the GPU takes to
run them, especially while other threads read tiles and mask the next slides.
"""

import logging
import warnings
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Forward = Callable[[Tensor], Tensor]

MAX_QUEUED_BATCHES = 3  # batches that may wait for the GPU; each holds pinned memory
MAX_RELATIVE_ERROR = 1e-3  # tolerance of the graph's features relative to eager execution


def capture_cuda_graph(forward: Forward, example: Tensor) -> Forward:
    """Return `forward` as a CUDA graph, for pinned uint8 batches with the shape of `example`.

    If the capture fails, the returned function runs `forward` eagerly.
    """
    try:
        return _CapturedGraph(forward, example)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        log.debug("the encoder's kernels are launched one by one: %s", error)
        return lambda pixels: forward(pixels.to(example.device, non_blocking=True))


class _CapturedGraph:
    def __init__(self, forward: Forward, example: Tensor) -> None:
        self._input, self._pending_events = example, deque[torch.cuda.Event]()
        forward(example)  # warm-up, in which cuDNN and cuBLAS select their kernels
        _check_no_synchronization(forward, example)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(example.device):
            stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._output = forward(example)
        # Test on different pixels, to detect a value that was captured as a constant.
        inverted_pixels = 255 - example
        expected = forward(inverted_pixels)
        if not (self(inverted_pixels) - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm():
            raise RuntimeError("the replayed CUDA graph gives other features than the eager pass")

    def __call__(self, pixels: Tensor) -> Tensor:
        if len(self._pending_events) == MAX_QUEUED_BATCHES:
            self._pending_events.popleft().synchronize()
        with torch.cuda.device(self._input.device):
            self._input.copy_(pixels, non_blocking=True)
            self._graph.replay()
            event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            event.record()
            self._pending_events.append(event)
            return self._output.clone()


def _check_no_synchronization(forward: Forward, example: Tensor) -> None:
    """Raise RuntimeError if `forward` synchronizes with the GPU.

    Capturing such a function would fail and corrupt the CUDA state.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        forward(example)
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
