"""3×3 convolutions by Winograd's F(4×4, 3×3) (Lavin and Gray 2016).

A 4×4 output block takes 36 multiplications per channel pair instead of 144. torch has no such
kernel for CPUs, and its direct fp32 kernel is already compute-bound.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_CHANNELS = 128  # with fewer channels, the transforms cost more time than they save
MIN_PIXELS = 384  # in a batch; with fewer pixels, `transform_kernels` costs more than is saved

# Bᵀ, G and Aᵀ of Y = Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, for a 3×3 kernel g and a 6×6 input block d.
INPUT_TRANSFORM = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
KERNEL_TRANSFORM = (
    torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
OUTPUT_TRANSFORM = torch.tensor(
    [[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)
# Kronecker products apply a matrix along both axes of a flattened block at once.
INPUT_TRANSFORM_2D, KERNEL_TRANSFORM_2D, OUTPUT_TRANSFORM_2D = (
    torch.kron(matrix, matrix) for matrix in (INPUT_TRANSFORM, KERNEL_TRANSFORM, OUTPUT_TRANSFORM)
)


def supports_winograd(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        type(module) is nn.Conv2d
        and module.kernel_size == (3, 3)
        and {module.stride, module.padding, module.dilation} == {(1, 1)}
        and module.padding_mode == "zeros"
        and module.groups == 1
        and min(module.in_channels, module.out_channels) >= MIN_CHANNELS
    )


def transform_kernels(weight: Tensor) -> Tensor:
    """Return G g Gᵀ [36, in, out] for `weight` [out, in, 3, 3]."""
    flat_kernels = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (KERNEL_TRANSFORM_2D @ flat_kernels).view(36, weight.shape[1], -1)


def convolve_winograd(kernels: Tensor, bias: Tensor | None, images: Tensor) -> Tensor:
    """Convolve `images` [b, c, h, w] with the output of `transform_kernels`, differentiably."""
    batch_size, channels, height, width = images.shape
    blocks = _ExtractBlocks.apply(images.permute(0, 2, 3, 1))
    rows, columns = blocks.shape[3:5]
    products = (INPUT_TRANSFORM_2D @ blocks.view(36, -1)).view(36, -1, channels) @ kernels
    outputs = (OUTPUT_TRANSFORM_2D @ products.view(36, -1)).view(
        4, 4, batch_size, rows, columns, -1
    )
    if bias is not None:
        outputs = outputs + bias
    output_maps = outputs.permute(2, 3, 0, 4, 1, 5).reshape(batch_size, 4 * rows, 4 * columns, -1)
    if output_maps.shape[1:3] != (height, width):
        output_maps = output_maps[:, :height, :width].contiguous()
    result: Tensor = output_maps.permute(0, 3, 1, 2)
    return result


def convolve_if_faster(module: nn.Conv2d, images: Tensor) -> Tensor:
    """Apply `module` to `images`, using Winograd's algorithm only where that is faster.

    It is faster for fp32 batches on the CPU that have at least `MIN_PIXELS` pixels.
    """
    is_cpu_fp32 = images.is_cpu and images.dtype == torch.float32
    if not is_cpu_fp32 or torch.is_autocast_enabled("cpu") or images[:, 0].numel() < MIN_PIXELS:
        return nn.Conv2d.forward(module, images)
    return convolve_winograd(transform_kernels(module.weight), module.bias, images)


class _ExtractBlocks(torch.autograd.Function):
    """Maps [b, h, w, c] to overlapping blocks [6, 6, b, rows, columns, c], with a fast backward."""

    @staticmethod
    def forward(context: Any, images: Tensor) -> Tensor:
        _, height, width, _ = context.shape = images.shape
        padded = functional.pad(images, (0, 0, 1, -width % 4 + 1, 1, -height % 4 + 1))
        return padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).contiguous()

    @staticmethod
    def backward(context: Any, blocks: Tensor) -> Tensor:
        batch_size, height, width, channels = context.shape
        rows, columns = blocks.shape[3:5]
        grid = blocks.new_zeros(batch_size, rows + 1, 4, columns + 1, 4, channels)
        # A 6×6 block covers one 4×4 grid cell, and parts of the cells below it and to its right.
        row_parts = torch.split(blocks.permute(2, 3, 0, 4, 1, 5), 4, dim=2)
        for row_offset, row_part in enumerate(row_parts):
            for column_offset, part in enumerate(torch.split(row_part, 4, dim=4)):
                destination = grid.narrow(1, row_offset, rows).narrow(3, column_offset, columns)
                destination[:, :, : part.shape[2], :, : part.shape[4]] += part
        padded = grid.view(batch_size, 4 * rows + 4, 4 * columns + 4, channels)
        return padded[:, 1 : height + 1, 1 : width + 1]
