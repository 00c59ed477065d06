"""Clustering-constrained attention MIL (Lu et al. 2021), with one attention branch or several."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsitool.models import base
from wsitool.models.base import Bag, BagClassifier, ModelOutput, ModelShape
from wsitool.models.settings import ArchitectureSettings, check_setting

SVM_MARGIN = 1.0


@dataclass(frozen=True)
class ClamSettings(ArchitectureSettings):
    width: int = 512
    attention_width: int = 256
    dropout: float = 0.25
    instance_loss: float = 0.3  # weight w of the clustering loss; the slide loss has weight 1 - w
    instance_count: int = 8  # the paper's B: pseudo-label the B most and B least attended tiles
    subtyping: bool = False  # assume that a slide contains no tissue of the other classes

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self, "instance_loss", 0 <= self.instance_loss < 1, "at least 0 and below 1")


class ClamSingleBranch(BagClassifier):
    """hᵢ = ReLU(W xᵢ), a = softmax(wᵀ (tanh(V h) ⊙ sigmoid(U h))), logits = linear(Σ aᵢ hᵢ)."""

    has_branch_per_output = False

    def __init__(self, shape: ModelShape, settings: ClamSettings) -> None:
        super().__init__(shape)
        self.settings = settings
        width, hidden_width = settings.width, settings.attention_width
        self.embed, self.content, self.gate = (
            nn.Sequential(nn.Linear(*sizes), activation, nn.Dropout(settings.dropout))
            for sizes, activation in (
                ((shape.input_size, width), nn.ReLU()),
                ((width, hidden_width), nn.Tanh()),
                ((width, hidden_width), nn.Sigmoid()),
            )
        )
        branch_count = shape.output_count if self.has_branch_per_output else 1
        self.score = nn.Linear(hidden_width, branch_count, bias=False)
        self.head = nn.Linear(width, shape.output_count)
        self.instance_head = nn.Linear(width, 2 * shape.output_count)  # two clusters per class

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        (bag,) = bags
        tiles = self.embed(bag.features)
        scores = self.score(self.content(tiles) * self.gate(tiles)).float()  # [n, branches]
        attention = scores.softmax(-2)
        logits = self.head(attention.mT @ tiles)  # [branches, outputs]
        logits = logits.diagonal(0, -2, -1) if self.has_branch_per_output else logits[..., 0, :]
        return ModelOutput(
            logits,
            [] if base.is_batched(bags) else [self._compute_maps(attention.detach(), logits)],
            loss_weight=1 - self.settings.instance_loss,
            class_losses=self._compute_instance_losses(tiles, scores)
            if torch.is_grad_enabled()
            else None,
        )

    def _compute_maps(self, attention: Tensor, logits: Tensor) -> dict[str, Tensor]:
        if not self.has_branch_per_output:
            return {"attention": base.normalize_weights(attention[:, 0])}
        combined_weights = base.normalize_weights(attention @ logits.float().softmax(0))
        return {"attention": combined_weights, "class_attention": attention}

    def _compute_instance_losses(self, tiles: Tensor, scores: Tensor) -> Tensor:
        """Return the weighted clustering loss, as `ModelOutput.class_losses` [..., outputs, 2].

        For the slide's class, the most attended tiles are positive and the least attended ones
        negative. With `subtyping`, the most attended tiles are negative for every other class.
        """
        settings = self.settings
        cluster_logits = torch.unflatten(self.instance_head(tiles).float(), -1, (-1, 2))
        margins = cluster_logits[..., 1] - cluster_logits[..., 0]  # [n, outputs]
        count = max(1, min(settings.instance_count, tiles.shape[-2] // 2))
        top, bottom = (
            margins.gather(-2, scores.expand_as(margins).topk(count, -2, is_top).indices)
            for is_top in (True, False)
        )
        in_class_loss = (_compute_svm_loss(top) + _compute_svm_loss(-bottom)) / 2
        losses = torch.stack([_compute_svm_loss(-top) * settings.subtyping, in_class_loss], -1)
        branch_count = margins.shape[-1] if settings.subtyping else 1  # branches with a loss term
        return losses * settings.instance_loss / branch_count


class ClamMultiBranch(ClamSingleBranch):
    """CLAM with one attention branch per output. Each logit uses only its own branch's pooling."""

    has_branch_per_output = True


def _compute_svm_loss(margins: Tensor) -> Tensor:
    """Return the smooth top-1 SVM loss at temperature 1, averaged over the tile axis.

    `margins` [..., tiles, outputs] is the true cluster's logit minus the other cluster's.
    """
    return functional.softplus(SVM_MARGIN - margins).mean(-2)
