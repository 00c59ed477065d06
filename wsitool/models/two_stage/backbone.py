"""A timm CNN without its head, split at the first layer that is fine-tuned."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from wsitool.encoders.network import build_timm_model
from wsitool.encoders.optimization import trace_module_calls
from wsitool.errors import check_option
from wsitool.models.two_stage.winograd import convolve_if_faster, supports_winograd

# The paper fine-tunes the "last two convolutional blocks", which are `features[15:]` in VGG11-BN.
FINE_TUNED_STAGE_COUNT = 2


class Backbone(nn.Module):
    """Maps uint8 tiles [n, size, size, 3] to feature maps [n, channels, h, w], in two parts.

    `forward_early` is never fine-tuned, so its output can be cached as `forward_late`'s input.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: dict[str, Any], tile_size: int) -> None:
        """Build the CNN from `config`, for tiles that are `tile_size` pixels wide.

        `config` has timm's `architecture` and `model_args`, and the RGB `mean` and `std` (0 to 1).
        """
        super().__init__()
        name = config["architecture"]
        for moment in ("mean", "std"):
            self.register_buffer(moment, 255 * torch.tensor(config[moment]))
        # Shrink VGG's fully connected layers: they take seconds to build, and are removed below.
        arguments = {"mlp_ratio": 1 / 4096} if name.startswith("vgg") else {}
        with torch.device("cpu"), torch.no_grad():
            self.network = build_timm_model(config, arguments).eval()
            self.network.forward = self.network.forward_features
            example_input = torch.linspace(-1, 1, 3 * tile_size**2).view(1, 3, tile_size, tile_size)
            maps = None
            with suppress(AssertionError, RuntimeError):
                maps, calls = trace_module_calls(self.network, example_input, lambda _: True)
            check_option(
                maps is not None
                and maps.dim() == 4
                and getattr(self.network, "output_fmt", "NCHW") == "NCHW"
                and hasattr(self.network, "feature_info"),
                f"--backbone takes a CNN that reads {tile_size} px tiles, and {name} is not one",
            )
            assert maps is not None
            called_modules = [module for module, _, _ in calls]
            blocks = _split_into_blocks(self.network, called_modules, example_input, maps)
        self.channel_count = maps.shape[1]
        parameters = _list_fine_tuned_parameters(self.network, called_modules)
        self.fine_tuned_parameters = parameters
        is_fine_tuned = [not {*block.parameters()}.isdisjoint(parameters) for block in blocks]
        split_index = is_fine_tuned.index(True)
        self._early_blocks, self._late_blocks = blocks[:split_index], blocks[split_index:]
        for child_name, module in list(self.network.named_children()):
            if not set(module.modules()).intersection(called_modules):
                self.network.set_submodule(child_name, nn.Identity())
        for module in filter(supports_winograd, self.network.modules()):
            module.forward = partial(convolve_if_faster, module)  # type: ignore[method-assign]
        with torch.device("cpu"), torch.no_grad():
            early_maps = nn.Sequential(*self._early_blocks)(example_input)
            self.pooled_channel_count = self.forward_late_pooled(early_maps).shape[1]

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode: blank tiles and small cohorts would distort BatchNorm's statistics."""
        return super().train(False)

    def forward_early(self, pixels: Tensor) -> Tensor:
        maps = ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)  # already channels-last
        for block in self._early_blocks:
            maps = block(maps)
        return maps

    def forward_late(self, maps: Tensor) -> Tensor:
        for block in self._late_blocks:
            maps = block(maps)
        return maps

    def forward_late_pooled(self, maps: Tensor) -> Tensor:
        """Run the late blocks on `maps`, and return channel means [n, pooled_channel_count].

        `maps` is the output of `forward_early`. For each spatial resolution from that of `maps` to
        the final one, the last feature map is averaged over space, and the means are concatenated.
        """
        maps_by_size = {maps.shape[2:]: maps}
        for block in self._late_blocks:
            maps = block(maps)
            maps_by_size[maps.shape[2:]] = maps
        return torch.cat([level.float().mean((2, 3)) for level in maps_by_size.values()], dim=1)


def _split_into_blocks(
    network: nn.Module,
    called_modules: list[nn.Module],
    example_input: Tensor,
    expected_maps: Tensor,
) -> list[nn.Module]:
    """Return modules that compute `network` sequentially, or `[network]` if it has branches."""

    def flatten_sequential(module: nn.Module) -> Iterator[nn.Module]:
        if type(module).forward is not nn.Sequential.forward:
            yield module
            return
        for child in module._modules.values():
            yield from flatten_sequential(child) if child is not None else ()

    children = set(network.children())
    top_modules = [module for module in called_modules if module in children]
    blocks = [block for module in top_modules for block in flatten_sequential(module)]
    with suppress(RuntimeError, TypeError, ValueError, IndexError, AttributeError):
        if torch.equal(nn.Sequential(*blocks)(example_input), expected_maps):
            return blocks
    return [network]


def _list_fine_tuned_parameters(
    network: Any, called_modules: list[nn.Module]
) -> list[nn.Parameter]:
    """Return the parameters of the last `FINE_TUNED_STAGE_COUNT` stages that have parameters.

    A stage ends at each module that timm lists in `network.feature_info`.
    """
    names = {stage["module"] for stage in network.feature_info}
    stage_ends = {module for name, module in network.named_modules() if name in names}
    stages: list[list[nn.Parameter]] = [[]]
    for module in called_modules:
        stages[-1] += module.parameters(recurse=False)
        if module in stage_ends:
            stages.append([])
    final_parameters = stages.pop()  # a final norm or convolution belongs to the last stage
    last_stages = [stage for stage in stages if stage][-FINE_TUNED_STAGE_COUNT:]
    return list(dict.fromkeys(chain(*last_stages, final_parameters)))
