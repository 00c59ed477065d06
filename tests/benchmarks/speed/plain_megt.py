"""A straightforward MEGT on the `nystrom-attention` package, used only as a timing baseline."""

import torch
from nystrom_attention import NystromAttention
from torch import nn

WIDTH, HEADS, INNER_WIDTH, KEPT_TOKEN_COUNT = 512, 8, 384, 512


class Encoder(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = NystromAttention(WIDTH, 64, HEADS, 256, residual=False, dropout=0.1)
        self.mlp = mlp and nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, tokens):
        tokens = tokens + self.attention(self.norm(tokens)[None])[0]
        return tokens + self.mlp(tokens) if self.mlp else tokens


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.token = nn.Linear(768, WIDTH), nn.Parameter(torch.randn(1, WIDTH))
        self.first_encoder, self.second_encoder, self.norm = (
            Encoder(False),
            Encoder(False),
            nn.LayerNorm(WIDTH),
        )
        self.qkvv, self.graph = nn.Linear(WIDTH, 4 * INNER_WIDTH), nn.Linear(48, 48)
        self.out = nn.ModuleList(nn.Linear(INNER_WIDTH, WIDTH) for _ in range(2))
        self.merge = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, features):
        tokens = self.first_encoder(torch.cat([self.token, self.embed(features).relu()]))
        # The package gives scores only as an n × n matrix. This one-row approximation is cheaper.
        scores = (tokens[1:] @ tokens[0] / WIDTH).softmax(0)
        kept, pruned = scores.argsort(descending=True).split(
            [KEPT_TOKEN_COUNT, len(scores) - KEPT_TOKEN_COUNT]
        )
        patches = torch.cat([tokens[1:][kept], scores[None, pruned] @ tokens[1:][pruned]])
        q, k, v1, v2 = self.qkvv(self.norm(patches)).view(-1, 4, HEADS, 48).permute(1, 2, 0, 3)
        weights = (q @ k.mT / 48**0.5).softmax(-1)
        adjacency = (weights + torch.eye(len(patches), device=patches.device)) / 2
        parts = weights @ v1, self.graph(adjacency @ v2).relu()
        merged = [out(p.transpose(0, 1).flatten(1)) for out, p in zip(self.out, parts, strict=True)]
        return self.second_encoder(
            torch.cat([tokens[:1], patches + self.merge(torch.cat(merged, 1))])
        )


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, tokens, other_tokens):
        context = self.norm(torch.cat([tokens[:1], other_tokens[1:]]))
        weights = (self.q(context[:1]) @ self.k(context).T / WIDTH**0.5).softmax(-1)
        return torch.cat([tokens[:1] + weights @ self.v(context), tokens[1:]])


class PlainMegt(nn.Module):
    def __init__(self):
        super().__init__()
        self.high, self.low = Branch(), Branch()
        self.fusion = nn.ModuleList(
            nn.ModuleList([*(Encoder(True) for _ in range(3)), CrossAttention(), CrossAttention()])
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 2))

    def forward(self, high, low):
        high, low = self.high(high), self.low(low)
        for first_encoder, second_encoder, coarse, to_high, to_low in self.fusion:
            high, low = second_encoder(first_encoder(high)), coarse(low)
            high, low = to_high(high, low), to_low(low, high)
        return self.head(torch.cat([low[0], high[0]]))
