"""The multi-scale feature fusion module, MFFM (Eq. 11 and 12)."""

import torch
from torch import Tensor, nn

from wsitool.models.megt.nystrom import EncoderLayer, compute_attention_weights
from wsitool.models.megt.settings import MegtSettings
from wsitool.models.stored_names import keep_stored_names


def _replace_class_token(token: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([token, tokens[..., 1:, :]], dim=-2)


class CrossAttention(nn.Module):
    """Attention from one scale's class token to itself and to the other scale's patch tokens."""

    def __init__(self, width: int, gain: float) -> None:
        super().__init__()
        self.gain = gain
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)

    def forward(self, tokens: Tensor, other_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Update the class token (row 0) of `tokens` by attention to the patches of `other_tokens`.

        Return the updated `tokens`, and the attention weight of each of those patches.
        """
        context = self.norm(_replace_class_token(tokens[..., :1, :], other_tokens))
        # There is only one query, so project the query and the weighted sum instead of every token:
        # q(XWₖ)ᵀ = (qWₖᵀ)Xᵀ and a(XWᵥ) = (aX)Wᵥ.
        query = self.query(context[..., :1, :]) @ self.key.weight
        weights = compute_attention_weights(query, context)
        class_token = tokens[..., :1, :] + self.gain * self.value(weights @ context)
        return _replace_class_token(class_token, tokens), weights[..., 0, 1:]


# (high-resolution tokens, low-resolution tokens, cross-attention weights over the high-resolution
# patches, and over the low-resolution patches). The lists are empty without cross-attention.
ExchangeOutput = tuple[Tensor, Tensor, list[Tensor], list[Tensor]]


class CrossExchange(nn.Module):
    def __init__(self, settings: MegtSettings) -> None:
        super().__init__()
        self.high_queries_low = CrossAttention(settings.width, settings.residual_gain)
        self.low_queries_high = CrossAttention(settings.width, settings.residual_gain)

    def forward(self, high: Tensor, low: Tensor) -> ExchangeOutput:
        new_high, weights_on_low = self.high_queries_low(high, low)
        new_low, weights_on_high = self.low_queries_high(low, high)
        return new_high, new_low, [weights_on_high], [weights_on_low]


class PlainExchange(nn.Module):
    """The three fusion strategies of Fig. 4 that the paper compares with cross-attention."""

    def __init__(self, settings: MegtSettings) -> None:
        super().__init__()
        self.averages_class_tokens = settings.fusion == "class-token"
        is_joint = settings.fusion == "all-attention"
        self.joint_encoder = EncoderLayer(settings, mlp=False) if is_joint else None
        keep_stored_names(self, joint_encoder="joint")

    def forward(self, high: Tensor, low: Tensor) -> ExchangeOutput:
        if self.joint_encoder:
            tokens, _ = self.joint_encoder(torch.cat([high, low], dim=-2))
            high, low = tokens.tensor_split([high.shape[-2]], dim=-2)
        elif self.averages_class_tokens:
            mean = (high[..., :1, :] + low[..., :1, :]) / 2
            high, low = _replace_class_token(mean, high), _replace_class_token(mean, low)
        return high, low, [], []


class FusionModule(nn.Module):
    """Applies encoder layers to each scale, and then exchanges information between the scales.

    `high` holds the tokens of the finer scale, and `low` holds those of the coarser scale.
    """

    def __init__(self, settings: MegtSettings) -> None:
        super().__init__()
        self.high_layers, self.low_layers = (
            nn.ModuleList(EncoderLayer(settings, mlp=True) for _ in range(count))
            for count in (settings.high_layers, settings.low_layers)
        )
        is_cross_attention = settings.fusion == "cross-attention"
        self.exchange = CrossExchange(settings) if is_cross_attention else PlainExchange(settings)

    def forward(self, high: Tensor, low: Tensor) -> ExchangeOutput:
        for layer in self.high_layers:
            high, _ = layer(high)
        for layer in self.low_layers:
            low, _ = layer(low)
        output: ExchangeOutput = self.exchange(high, low)
        return output
