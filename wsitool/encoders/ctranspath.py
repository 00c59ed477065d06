"""The CTransPath encoder's stem, which replaces the patch embedding of timm's Swin-T."""

from itertools import pairwise
from typing import Any

from timm.layers.helpers import to_2tuple
from torch import Tensor, nn


class ConvStem(nn.Module):
    """Two strided 3×3 convolutions and a 1×1 one, named and ordered as in the checkpoints."""

    def __init__(self, img_size: int | tuple[int, int], embed_dim: int, **_: Any) -> None:
        super().__init__()
        self.grid_size = tuple(size // 4 for size in to_2tuple(img_size))
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise((3, embed_dim // 8, embed_dim // 4)):
            convolution = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.norm(self.proj(images).permute(0, 2, 3, 1))
        return tokens
