"""TransMIL (Shao et al. 2021): two Nyström layers with a positional convolution between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsitool.models import base
from wsitool.models.base import Bag, BagClassifier, ModelOutput, ModelShape
from wsitool.models.megt import nystrom
from wsitool.models.megt.egt import build_linear_head
from wsitool.models.settings import ArchitectureSettings
from wsitool.models.stored_names import keep_stored_names

KERNEL_RADIUS = 16  # the radius, in tokens, of the convolution over the attention values


@dataclass(frozen=True)
class TransmilSettings(ArchitectureSettings):
    width: int = 512
    heads: int = 8
    landmarks: int = 256
    inverse_iterations: int = 6
    dropout: float = 0.1


class TransmilLayer(nn.Module):
    """Computes x + dropout(project(attention(LayerNorm(x)) + convolve(V))), for the values V.

    Attention is exact for at most `settings.landmarks` tokens, and Nyström attention otherwise.
    """

    def __init__(self, settings: TransmilSettings) -> None:
        super().__init__()
        width, self.settings = settings.width, settings
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        kernel_size = 2 * KERNEL_RADIUS + 1
        kernel = (2 * torch.rand(settings.heads, kernel_size) - 1) / kernel_size**0.5
        self.value_kernel = nn.Parameter(kernel)
        keep_stored_names(self, value_kernel="taps")
        self.project = nn.Sequential(nn.Linear(width, width), nn.Dropout(settings.dropout))

    def forward(self, tokens: Tensor) -> Tensor:
        landmark_count, iteration_count = self.settings.landmarks, self.settings.inverse_iterations
        inputs = self.norm(tokens)
        q, k, v = (self._split_heads(layer(inputs)) for layer in (self.query, self.key, self.value))
        if tokens.shape[-2] <= landmark_count:
            context = nystrom.compute_attention(q, k, v)
        else:
            context = nystrom.compute_nystrom_attention(q, k, v, landmark_count, iteration_count)
        update: Tensor = self.project(nystrom.merge_heads(context + self._convolve_values(v)))
        return tokens + update

    def forward_class_token(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class token's output and its attention weights over the other tokens.

        The output equals row 0 of `forward`, and takes a third of the computation.
        """
        settings, inputs = self.settings, self.norm(tokens)
        prefix = inputs[..., : KERNEL_RADIUS + 1, :]
        q = self._split_heads(self.query(prefix[..., :1, :]))
        k = self._split_heads(self.key(inputs))
        if tokens.shape[-2] <= settings.landmarks:
            row = nystrom.compute_attention_weights(q, k)
        else:
            means = nystrom.compute_segment_means(inputs, settings.landmarks)
            landmarks = self._split_heads(self.query(means))
            row = nystrom.compute_nystrom_row(q, landmarks, k, settings.inverse_iterations)
        # For each head, a(X Wᵥ) = (a X) Wᵥ, so project the weighted sum instead of every token.
        value_weights = torch.unflatten(self.value.weight, 0, (settings.heads, -1))
        context = torch.einsum("...hd,hed->...he", row.squeeze(-2) @ inputs, value_weights)
        context = context + self._convolve_values(self._split_heads(self.value(prefix)))[..., 0, :]
        return tokens[..., 0, :] + self.project(context.flatten(-2)), row.mean(-3)[..., 0, 1:]

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return nystrom.split_heads(tokens, self.settings.heads)

    def _convolve_values(self, values: Tensor) -> Tensor:
        """Convolve `values` [..., heads, n, head width] with `value_kernel` along the token axis n.

        The convolution is computed as band matrix products, which are much faster than conv2d.
        """
        count, size = values.shape[-2], 2 * KERNEL_RADIUS
        rows = [functional.pad(self.value_kernel, (i, size - 1 - i)) for i in range(size)]
        values = functional.pad(values, (0, 0, KERNEL_RADIUS, -count % size + KERNEL_RADIUS))
        blocks = torch.unflatten(values, -2, (-1, size))
        left, right = torch.stack(rows, 1)[:, None].to(values.dtype).chunk(2, dim=3)
        output = left @ blocks[..., :-1, :, :] + right @ blocks[..., 1:, :, :]
        return output.flatten(-3, -2)[..., :count, :]


class Transmil(BagClassifier):
    def __init__(self, shape: ModelShape, settings: TransmilSettings) -> None:
        super().__init__(shape)
        width = settings.width
        self.embed = nn.Sequential(nn.Linear(shape.input_size, width), nn.ReLU())
        self.class_token = nn.Parameter(torch.randn(1, width))
        self.first_layer, self.second_layer = TransmilLayer(settings), TransmilLayer(settings)
        self.ppeg = nn.ModuleList(
            nn.Conv2d(width, width, size, padding=size // 2, groups=width) for size in (7, 5, 3)
        )
        keep_stored_names(self, first_layer="first", second_layer="second", ppeg="positions")
        self.head = build_linear_head(width, shape.output_count)

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        ((features, _),) = bags
        count = features.shape[-2]
        grid_size = math.isqrt(count - 1) + 1  # the first tiles are repeated to fill a square
        tiles = self.embed(torch.cat([features, features[..., : grid_size**2 - count, :]], dim=-2))
        tokens = self.first_layer(base.prepend_token(self.class_token, tiles))
        class_token, patches = tokens.tensor_split([1], -2)
        tokens = torch.cat([class_token, self._encode_positions(patches, grid_size)], dim=-2)
        embedding, scores = self.second_layer.forward_class_token(tokens)
        if base.is_batched(bags):
            return ModelOutput(self.head(embedding), [])
        attention = base.normalize_weights(scores[:count])
        return ModelOutput(self.head(embedding), [{"attention": attention}])

    def _encode_positions(self, patches: Tensor, grid_size: int) -> Tensor:
        """Apply the pyramid position encoding (PPEG), with its three kernels summed into one."""
        weights = [layer.get_parameter("weight") for layer in self.ppeg]
        biases = [layer.get_parameter("bias") for layer in self.ppeg]
        kernels = [functional.pad(weight, [3 - weight.shape[-1] // 2] * 4) for weight in weights]
        kernel = torch.stack(kernels).sum(0)
        grids = patches.view(-1, grid_size, grid_size, len(kernel)).permute(0, 3, 1, 2)
        is_single_cpu_bag = patches.is_cpu and len(grids) == 1
        convolve: Any = _DepthwiseConvolution.apply if is_single_cpu_bag else _convolve_depthwise
        encoding: Tensor = convolve(grids, kernel).flatten(2).mT
        return patches + encoding.reshape(patches.shape) + torch.stack([*biases]).sum(0)


def _convolve_depthwise(maps: Tensor, kernel: Tensor) -> Tensor:
    return functional.conv2d(maps, kernel, padding=3, groups=len(kernel))


class _DepthwiseConvolution(torch.autograd.Function):
    """A depthwise convolution for a batch of one bag.

    `backward` computes the input and kernel gradients as convolutions, which halves the CPU time.
    """

    @staticmethod
    def forward(context: Any, maps: Tensor, kernel: Tensor) -> Tensor:
        context.save_for_backward(maps, kernel)
        return _convolve_depthwise(maps, kernel)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        maps, kernel = context.saved_tensors
        gradient = gradient.to(maps.dtype)
        kernel_gradient = _convolve_depthwise(maps, gradient.transpose(0, 1)).transpose(0, 1)
        return _convolve_depthwise(gradient, kernel.flip(2, 3).to(maps.dtype)), kernel_gradient
