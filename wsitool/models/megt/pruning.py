"""Token pruning (Eq. 3 and 4), and the mapping of token weights back to tiles."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from wsitool.models.base import gather_rows, normalize_weights


class TokenPruning(NamedTuple):
    """Divides a bag's n tiles into tiles that are kept, and tiles that are fused into one token."""

    scores: Tensor  # [n]: the class token's attention to each tile
    kept_indices: Tensor  # the tiles that remain tokens, in ascending order
    fused_indices: Tensor  # the tiles that are merged into the last token; may be empty

    def reduce_tokens(self, tokens: Tensor) -> Tensor:
        """Reduce `tokens` [..., 1 + n, width] to the class token, kept tokens and one fused token.

        The fused token is the sum of the tokens at `fused_indices`, weighted by their `scores`.
        """
        if not self.fused_indices.numel():
            return tokens
        # Nyström scores can be negative. The ranking uses them unchanged, but here they count as 0.
        weights = functional.pad(self.scores.clamp_min(0).scatter(-1, self.kept_indices, 0), (1, 0))
        rows = functional.pad(self.kept_indices + 1, (1, 0))
        return torch.cat([gather_rows(tokens, rows), weights.unsqueeze(-2) @ tokens], dim=-2)

    def expand_weights(self, token_weights: Tensor) -> Tensor:
        """Convert `token_weights` of the kept and fused tokens to tile weights [n] that sum to 1.

        The fused token's weight is divided among its tiles in proportion to their `scores`.
        """
        weights = normalize_weights(token_weights)
        tile_weights = weights.new_zeros(self.scores.shape[0])
        tile_weights[self.kept_indices] = weights[: self.kept_indices.shape[0]]
        if self.fused_indices.numel():
            fused_fractions = normalize_weights(self.scores[self.fused_indices])
            tile_weights[self.fused_indices] = weights[-1] * fused_fractions
        return tile_weights

    def compute_maps(self, last_layer_weights: Tensor) -> dict[str, Tensor]:
        """Return the per-tile maps `kept` (a bool mask) and `attention`.

        `attention` is the geometric mean of the first layer's `scores` and `last_layer_weights`.
        Each layer attends to a few irrelevant tiles, but the mean is high only where both agree.
        """
        maps = torch.stack(
            [normalize_weights(self.scores), self.expand_weights(last_layer_weights)]
        )
        is_kept = torch.zeros_like(self.scores, dtype=torch.bool)
        is_kept.index_fill_(0, self.kept_indices, True)
        return {"attention": normalize_weights(maps.log().mean(0).exp()), "kept": is_kept}


def select_top_tokens(scores: Tensor, k: int) -> TokenPruning:
    """Keep the `k` tiles with the highest `scores` [..., n], and fuse the others."""
    ranking = scores.argsort(descending=True, stable=True)
    return TokenPruning(scores, ranking[..., :k].sort().values, fused_indices=ranking[..., k:])
