"""Transformations that speed up a network's inference without changing its output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


@torch.no_grad()
def optimize_for_inference(network: nn.Module, input_size: int, dtype: torch.dtype) -> None:
    """Optimize `network` in place, for normalized images [b, 3, input_size, input_size]."""
    example = torch.randn(1, 3, input_size, input_size, generator=torch.Generator().manual_seed(0))
    network.requires_grad_(False)
    fold_batch_norms(network, example)
    # Cast the weights once, instead of on every autocast call. Norms and embeddings stay in fp32.
    for module in network.modules():
        if type(module) in (nn.Conv2d, nn.Linear):
            module.to(dtype)
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)


def trace_module_calls(
    network: nn.Module, example: Tensor, is_traced: Callable[[nn.Module], bool]
) -> tuple[Tensor, list[tuple[Any, Any, Any]]]:
    """Run `network` on `example`, and return its output and the recorded calls.

    Each call of a module that satisfies `is_traced` is recorded as (module, first input, output).
    """
    calls = []

    def record_call(module: nn.Module, inputs: Any, output: Any) -> None:
        calls.append((module, next(iter(inputs), None), output))

    modules = filter(is_traced, network.modules())
    hooks = [module.register_forward_hook(record_call) for module in modules]
    output = network(example)
    for hook in hooks:
        hook.remove()
    return output, calls


def _is_foldable(module: nn.Module) -> bool:
    """Match BatchNorm2d and plain Conv2d. Conv2d subclasses may, e.g., standardize weights."""
    is_convolution = type(module) is nn.Conv2d and module.padding_mode == "zeros"
    return is_convolution or isinstance(module, nn.BatchNorm2d)


def fold_batch_norms(network: nn.Module, example: Tensor) -> None:
    """Fuse each BatchNorm into the preceding convolution, unless that changes the output."""
    names = {module: name for name, module in network.named_modules()}
    if not any(isinstance(module, nn.BatchNorm2d) for module in names):
        return
    expected, calls = trace_module_calls(network, example, _is_foldable)
    # The convolution that produced each tensor. Tensors hash by identity.
    producers = {output: module for module, _, output in calls if isinstance(module, nn.Conv2d)}
    norm_by_convolution = {
        producers[module_input]: module
        for module, module_input, _ in calls
        if isinstance(module, nn.BatchNorm2d) and module_input in producers
    }
    for convolution, norm in norm_by_convolution.items():
        network.set_submodule(names[convolution], fuse_conv_bn_eval(convolution, norm))
        # timm's BatchNormAct2d includes the activation, which must remain in the network.
        network.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
    # Undo the fusion if a convolution's output has a second consumer, which hooks cannot detect.
    if not (network(example) - expected).norm() <= 1e-4 * expected.norm():
        for module in (*norm_by_convolution, *norm_by_convolution.values()):
            network.set_submodule(names[module], module)
