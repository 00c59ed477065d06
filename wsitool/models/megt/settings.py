"""Settings of EGT and MEGT. docs/methods.md gives the source or the reason of each default."""

from dataclasses import dataclass
from typing import Literal

from wsitool.models.settings import ArchitectureSettings, check_setting


@dataclass(frozen=True)
class EgtSettings(ArchitectureSettings):
    width: int = 512
    heads: int = 8
    landmarks: int = 256
    exact_ratio: int = 4  # attention is exact up to this many tokens per landmark
    inverse_iterations: int = 6
    class_row: Literal["exact", "nystrom"] = "exact"
    dropout: float = 0.1
    encoder_mlp: bool = False
    mlp_ratio: int = 4
    prune: bool = True
    k: int = 512
    graph_layer: bool = True
    graph_width: int = 384
    adjacency: Literal["learned", "knn"] = "learned"
    neighbours: int = 8
    # The weights could absorb both gains below, so the gains change only Adam's effective step,
    # not the paper's equations. With both at 1, a model memorizes its training bags before its
    # attention finds the relevant tiles.
    residual_gain: float = 0.1  # scales every residual update
    query_gain: float = 4.0  # multiplies an EGT's initial query weights and divides its key weights

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self, "residual_gain", 0 < self.residual_gain <= 1, "above 0 and at most 1")
        check_setting(self, "query_gain", 1 <= self.query_gain <= 100, "between 1 and 100")


@dataclass(frozen=True)
class MegtSettings(EgtSettings):
    fusion: Literal["cross-attention", "concatenation", "all-attention", "class-token"] = (
        "cross-attention"
    )
    fusion_modules: int = 2
    low_layers: int = 1
    high_layers: int = 2
    # The weight of an auxiliary loss on each branch's class token. Without it, once one scale
    # fits the labels, the other scale stops learning and its attention map stays uninformative.
    branch_loss: float = 1.0
    # The weight of a loss that aligns cross-attention with the attended branch's self-attention.
    # The labels alone do not determine whether cross-attention is high or low on a lesion.
    alignment_loss: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("branch_loss", "alignment_loss"):
            check_setting(self, name, 0 <= getattr(self, name) <= 100, "between 0 and 100")
