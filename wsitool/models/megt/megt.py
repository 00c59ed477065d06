"""MEGT (Fig. 1b): an EGT for each of two scales, fusion modules, and the head of Eq. 13."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from wsitool.models.base import Bag, BagClassifier, ModelOutput, ModelShape, is_batched
from wsitool.models.megt.egt import EgtBranch, build_linear_head
from wsitool.models.megt.fusion import FusionModule
from wsitool.models.megt.pruning import TokenPruning
from wsitool.models.megt.settings import MegtSettings

MIN_WEIGHT = 1e-30  # keeps the logarithm of an attention weight finite


class Megt(BagClassifier):
    def __init__(self, shape: ModelShape, settings: MegtSettings) -> None:
        super().__init__(shape)
        width = settings.width
        self.high_branch = EgtBranch(shape.input_size, settings)
        self.low_branch = EgtBranch(shape.input_size, settings)
        self.branch_loss, self.alignment_loss = settings.branch_loss, settings.alignment_loss
        self.branch_heads = nn.ModuleList(
            build_linear_head(width, shape.output_count) for _ in range(2)
        )
        self.fusion = nn.ModuleList(FusionModule(settings) for _ in range(settings.fusion_modules))
        self.high_norm = nn.LayerNorm(width)
        self.low_norm = nn.LayerNorm(width)
        self.head = nn.Sequential(
            nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, shape.output_count)
        )

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        high_bag, low_bag = bags
        high, high_scores, high_pruning = self.high_branch(high_bag.features)
        low, low_scores, low_pruning = self.low_branch(low_bag.features)
        auxiliary = [
            (self.branch_loss, head(tokens[..., 0, :]))
            for head, tokens in zip(self.branch_heads, (high, low), strict=True)
        ]
        divergences = []
        for module in self.fusion:
            high, low, high_cross_attention, low_cross_attention = module(high, low)
            scales = (
                (high_pruning, high_scores, high_cross_attention),
                (low_pruning, low_scores, low_cross_attention),
            )
            if self.training and self.alignment_loss:
                divergences += [
                    compute_divergence(pruning, scores, row)
                    for pruning, scores, rows in scales
                    for row in rows
                ]
        penalty = self.alignment_loss * torch.stack(divergences).mean() if divergences else 0.0
        tokens = [self.low_norm(low[..., 0, :]), self.high_norm(high[..., 0, :])]
        maps = [] if is_batched(bags) else [_compute_attention_maps(*scale) for scale in scales]
        return ModelOutput(self.head(torch.cat(tokens, dim=-1)), maps, auxiliary, penalty=penalty)


def compute_divergence(
    pruning: TokenPruning, self_attention: Tensor, cross_attention: Tensor
) -> Tensor:
    """Return the batch mean of KL(target ‖ `cross_attention`), which is the alignment loss.

    The target is the normalized geometric mean of the branch's attention in its first layer
    (`pruning.scores`) and in its last layer (`self_attention`), and receives no gradient. Both
    attention arguments are [..., tokens], over the tokens that `pruning` keeps and the fused token.
    """
    scores = pruning.scores.clamp_min(0)
    token_scores = scores.gather(-1, pruning.kept_indices)
    if pruning.fused_indices.numel():
        fused_score = scores.gather(-1, pruning.fused_indices).sum(-1, keepdim=True)
        token_scores = torch.cat([token_scores, fused_score], dim=-1)
    log_first_layer, log_last_layer, log_cross = (
        weights.float().clamp_min(MIN_WEIGHT).log()
        for weights in (token_scores, self_attention, cross_attention)
    )
    target = ((log_first_layer + log_last_layer) / 2).detach().log_softmax(-1)
    return (target.exp() * (target - log_cross.log_softmax(-1))).sum(-1).mean()


def _compute_attention_maps(
    pruning: TokenPruning, self_attention: Tensor, cross_attention: list[Tensor]
) -> dict[str, Tensor]:
    """Return one scale's per-tile maps. `raw_attention` is the cross-attention of Fig. 5.

    The `attention` map uses only the branch's self-attention, because `cross_attention` may miss a
    lesion if the model was trained without `alignment_loss`.
    """
    maps = pruning.compute_maps(self_attention)
    if cross_attention:
        maps["raw_attention"] = pruning.expand_weights(*cross_attention)
    return maps
