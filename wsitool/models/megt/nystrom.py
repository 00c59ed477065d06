"""Nyström attention (Eq. 1) and the encoder layer around it (Eq. 2).

Every shape here may have an extra leading batch axis. `e` is the width of one head. Landmarks are
the means of contiguous segments of the queries or keys. The attention matrix is estimated as FZB:
F is the attention of the queries to the key landmarks, B is the attention of the query landmarks to
the keys, and Z is the pseudo-inverse of the attention of the query landmarks to the key landmarks.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsitool.models.megt.pruning import TokenPruning, select_top_tokens
from wsitool.models.megt.settings import EgtSettings


def split_heads(tokens: Tensor, head_count: int) -> Tensor:
    """Reshape [n, heads·e] to [heads, n, e]."""
    return torch.unflatten(tokens, -1, (head_count, -1)).transpose(-3, -2)


def merge_heads(tokens: Tensor) -> Tensor:
    """Reshape [heads, n, e] to [n, heads·e]."""
    return tokens.transpose(-3, -2).flatten(-2)


def compute_attention_weights(queries: Tensor, keys: Tensor) -> Tensor:
    """Return softmax(QKᵀ/√e). The whole matrix is stored, so `queries` or `keys` must be short."""
    return torch.softmax(queries * queries.shape[-1] ** -0.5 @ keys.mT, dim=-1)


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return softmax(QKᵀ/√e)V without storing the weights. The fused kernels need a batch axis."""
    if queries.dim() == 3:
        return compute_attention(queries[None], keys[None], values[None])[0]
    return functional.scaled_dot_product_attention(queries, keys, values)


def compute_segment_means(tokens: Tensor, count: int) -> Tensor:
    """Split the n axis of `tokens` [heads, n, e] into `count` segments, and return their means."""
    length, long_count = tokens.shape[-2] // count, tokens.shape[-2] % count
    sizes = [long_count * (length + 1), (count - long_count) * length]
    long_tokens, short_tokens = torch.split(tokens, sizes, dim=-2)
    long_segments = torch.unflatten(long_tokens, -2, (long_count, length + 1))
    short_segments = torch.unflatten(short_tokens, -2, (-1, length))
    return torch.cat([long_segments.mean(-2), short_segments.mean(-2)], dim=-2)


def apply_pseudo_inverse(matrix: Tensor, values: Tensor, iterations: int) -> Tensor:
    """Return Z @ values, where Z is Nyströmformer's estimate of the pseudo-inverse of `matrix`.

    With A = `matrix`, one iteration is Z ← Z (13 I − AZ (15 I − AZ (7 I − AZ))) / 4. In terms of
    the residual E = I − AZ, that is Z ← Z (I + E + E² + E³/4) and E ← (3 E³ + E⁴) / 4. The factors
    of all iterations commute, so each factor is applied directly to `values`. Z is never formed,
    which halves the number of large matrix products.
    """
    shape, matrix, values = values.shape, matrix.flatten(0, -3), values.flatten(0, -3)
    norm_1 = matrix.sum(-2, keepdim=True).amax(-1, keepdim=True)
    norm_inf = matrix.sum(-1, keepdim=True).amax(-2, keepdim=True)
    initial_inverse = matrix.mT / (norm_1 * norm_inf)
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    residual = identity - matrix @ initial_inverse
    for remaining_count in reversed(range(iterations)):
        inner_term = torch.baddbmm(values, residual, values, alpha=1 / 4)
        values = torch.baddbmm(values, residual, torch.baddbmm(values, residual, inner_term))
        if remaining_count:
            square = residual @ residual
            residual = square @ torch.lerp(residual, square, 1 / 4)
    return (initial_inverse @ values).view(shape)


def compute_nystrom_attention(
    queries: Tensor, keys: Tensor, values: Tensor, landmark_count: int, iterations: int
) -> Tensor:
    """Return Eq. 1 as F(Z(BV)) for inputs [heads, n, e], with memory linear in n."""
    query_landmarks = compute_segment_means(queries, landmark_count)
    key_landmarks = compute_segment_means(keys, landmark_count)
    landmark_values = compute_attention(query_landmarks, keys, values)
    with torch.autocast(queries.device.type, enabled=False):
        kernel = compute_attention_weights(_to_fp32(query_landmarks), _to_fp32(key_landmarks))
        landmark_values = apply_pseudo_inverse(kernel, _to_fp32(landmark_values), iterations)
    return compute_attention(queries, key_landmarks, landmark_values.to(values.dtype))


def compute_nystrom_row(
    query: Tensor, query_landmarks: Tensor, keys: Tensor, iterations: int
) -> Tensor:
    """Return the row [heads, 1, n] of the attention matrix FZB that belongs to `query`."""
    key_landmarks = _to_fp32(compute_segment_means(keys, query_landmarks.shape[-2]))
    with torch.autocast(query.device.type, enabled=False):
        kernel = compute_attention_weights(_to_fp32(query_landmarks), key_landmarks)
        f_row = compute_attention_weights(_to_fp32(query), key_landmarks)
        fz_row = apply_pseudo_inverse(kernel.mT, f_row.mT, iterations).mT
    # Compute one head at a time, so that the matrix B [landmarks, n] stays in the CPU cache.
    heads = zip(fz_row.unbind(-3), query_landmarks.unbind(-3), keys.unbind(-3), strict=True)
    rows = [row @ compute_attention_weights(*head_inputs) for row, *head_inputs in heads]
    return torch.stack(rows, dim=-3)


def _to_fp32(tensor: Tensor) -> Tensor:
    """Promote `tensor` to at least fp32: `apply_pseudo_inverse` diverges in half precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class SelfAttention(nn.Module):
    """Multi-head self-attention over tokens [1 + n, width], where row 0 is the class token."""

    def __init__(self, settings: EgtSettings, query_gain: float = 1.0) -> None:
        super().__init__()
        self.settings = settings
        self.to_qkv = nn.Linear(settings.width, 3 * settings.width, bias=False)
        if not self.to_qkv.weight.is_meta:  # arithmetic on meta tensors would only import SymPy
            query_weight, key_weight, _ = self.to_qkv.weight.detach().chunk(3)
            query_weight *= query_gain
            key_weight /= query_gain
        self.project = nn.Linear(settings.width, settings.width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, tokens: Tensor, return_scores: bool) -> tuple[Tensor, Tensor | None]:
        """Return the new tokens, and optionally the class token's attention [n] (Eq. 3)."""
        outputs, scores = self.attend_tokens(tokens, return_scores)
        return self.dropout(self.project(outputs)), scores

    def attend_tokens(self, tokens: Tensor, return_scores: bool) -> tuple[Tensor, Tensor | None]:
        """Compute `forward` without the output projection."""
        settings = self.settings
        # Project Q, K and V separately: one split product needs a concatenation in its gradient.
        queries, keys, values = (
            split_heads(functional.linear(tokens, weight), settings.heads)
            for weight in self.to_qkv.weight.chunk(3)
        )
        # For a short sequence, exact attention costs less than the Nyström pseudo-inverse alone.
        is_exact = tokens.shape[-2] <= settings.exact_ratio * settings.landmarks
        if is_exact:
            outputs = merge_heads(compute_attention(queries, keys, values))
        else:
            sizes = settings.landmarks, settings.inverse_iterations
            outputs = merge_heads(compute_nystrom_attention(queries, keys, values, *sizes))
        class_row = None
        if is_exact or settings.class_row == "exact":
            class_row = compute_attention_weights(queries[..., :1, :], keys)
            if not is_exact:
                class_output = merge_heads(class_row @ values)
                outputs = outputs.slice_scatter(class_output.to(outputs.dtype), dim=-2, end=1)
        elif return_scores:
            landmarks = compute_segment_means(queries, settings.landmarks)
            iterations = settings.inverse_iterations
            class_row = compute_nystrom_row(queries[..., :1, :], landmarks, keys, iterations)
        if class_row is None or not return_scores:
            return outputs, None
        return outputs, class_row.mean(-3)[..., 0, 1:]

    def forward_class_token(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class token's output and its exact attention [n], without the other rows."""
        query_weight, key_weight, value_weight = self.to_qkv.weight.chunk(3)
        head_shape = self.settings.heads, -1
        query = torch.unflatten(functional.linear(tokens[..., 0, :], query_weight), -1, head_shape)
        # q(XWₖ)ᵀ = (qWₖᵀ)Xᵀ and a(XWᵥ) = (aX)Wᵥ for each head, so the tokens X need no projection.
        key_weight = torch.unflatten(key_weight, 0, head_shape)
        projected_query = torch.einsum("...he,hed->...hd", query, key_weight)
        row = torch.softmax(projected_query * query.shape[-1] ** -0.5 @ tokens.mT, dim=-1)
        value_weight = torch.unflatten(value_weight, 0, head_shape)
        output = torch.einsum("...hd,hed->...he", row @ tokens, value_weight)
        return self.dropout(self.project(output.flatten(-2))), row.mean(-2)[..., 1:]


class EncoderLayer(nn.Module):
    """Eq. 2: residual attention, then an optional residual MLP, each after a LayerNorm."""

    def __init__(self, settings: EgtSettings, mlp: bool, query_gain: float = 1.0) -> None:
        super().__init__()
        self.gain = settings.residual_gain
        width, hidden_width = settings.width, settings.width * settings.mlp_ratio
        self.norm = nn.LayerNorm(width)
        self.attention = SelfAttention(settings, query_gain)
        self.mlp = None
        if mlp:
            self.mlp = nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, hidden_width),
                nn.GELU(),
                nn.Linear(hidden_width, width),
            )

    def forward(self, tokens: Tensor, return_scores: bool = False) -> tuple[Tensor, Tensor | None]:
        update, scores = self.attention(self.norm(tokens), return_scores)
        return self._add_residuals(tokens, update), scores

    def forward_class_token(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class token's output and its attention [n], which suffice in a last layer."""
        if self.attention.settings.class_row == "nystrom":
            tokens, scores = self(tokens, return_scores=True)
            return tokens[..., 0, :], scores
        update, scores = self.attention.forward_class_token(self.norm(tokens))
        return self._add_residuals(tokens[..., 0, :], update), scores

    def _add_residuals(self, tokens: Tensor, update: Tensor) -> Tensor:
        tokens = tokens.add(update, alpha=self.gain)
        return tokens if self.mlp is None else tokens.add(self.mlp(tokens), alpha=self.gain)

    def forward_and_prune(self, tokens: Tensor, k: int) -> tuple[Tensor, TokenPruning]:
        """Apply this layer, then keep the `k` tiles that the class token attends to most.

        The other tiles are fused into one token.
        """
        if self.mlp is not None:
            tokens, scores = self(tokens, return_scores=True)
            pruning = select_top_tokens(scores, k)
            return pruning.reduce_tokens(tokens), pruning
        # Without an MLP the remaining steps are affine, so prune first and project fewer tokens.
        outputs, scores = self.attention.attend_tokens(self.norm(tokens), return_scores=True)
        assert scores is not None
        pruning, project = select_top_tokens(scores, k), self.attention.project
        update = functional.linear(pruning.reduce_tokens(outputs), project.weight)
        update = update + pruning.reduce_tokens(torch.ones_like(tokens[..., :1])) * project.bias
        # The fused token gets no dropout: it sums many tiles, whose dropout would average out.
        kept_update, fused_update = update.tensor_split(
            [1 + pruning.kept_indices.shape[-1]], dim=-2
        )
        update = torch.cat([self.attention.dropout(kept_update), fused_update], dim=-2)
        return pruning.reduce_tokens(tokens).add(update, alpha=self.gain), pruning
