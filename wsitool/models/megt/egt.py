"""The Efficient Graph-Transformer (Fig. 2), as a branch of MEGT and as a standalone classifier."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from wsitool.models import base
from wsitool.models.base import Bag, BagClassifier, ModelOutput, ModelShape
from wsitool.models.megt.graph import GraphTransformerLayer
from wsitool.models.megt.nystrom import EncoderLayer
from wsitool.models.megt.pruning import TokenPruning
from wsitool.models.megt.settings import EgtSettings
from wsitool.models.stored_names import keep_stored_names


class EgtBranch(nn.Module):
    """Encoder → pruning → graph-transformer layer → encoder."""

    def __init__(self, feature_count: int, settings: EgtSettings) -> None:
        super().__init__()
        self.settings = settings
        self.embed = nn.Sequential(nn.Linear(feature_count, settings.width), nn.ReLU())
        # Use the CPU: `predict` builds networks on the meta device, where randn would import SymPy.
        self.class_token = nn.Parameter(torch.randn(1, settings.width, device="cpu"))
        self.first_encoder = EncoderLayer(settings, settings.encoder_mlp, settings.query_gain)
        self.graph = GraphTransformerLayer(settings) if settings.graph_layer else nn.Identity()
        self.last_encoder = EncoderLayer(settings, settings.encoder_mlp, settings.query_gain)
        keep_stored_names(self, first_encoder="first", last_encoder="second")

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, TokenPruning]:
        """Return the output tokens for `features` [n, d], their attention scores, and the pruning.

        The tokens are the class token, the tiles that pruning keeps, and one token that fuses the
        other tiles. The scores are the class token's attention to the others in the last layer.
        """
        tokens, pruning = self.compute_last_layer_input(features)
        tokens, scores = self.last_encoder(tokens, return_scores=True)
        return tokens, scores, pruning

    def compute_last_layer_input(self, features: Tensor) -> tuple[Tensor, TokenPruning]:
        k = self.settings.k if self.settings.prune else features.shape[-2]
        tokens = base.prepend_token(self.class_token, self.embed(features))
        tokens, pruning = self.first_encoder.forward_and_prune(tokens, k)
        class_token, patches = torch.split(tokens, [1, tokens.shape[-2] - 1], dim=-2)
        return torch.cat([class_token, self.graph(patches)], dim=-2), pruning


def build_linear_head(width: int, output_count: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, output_count))


class Egt(BagClassifier):
    """The single-scale classifier: one `EgtBranch`, with a linear head on its class token."""

    def __init__(self, shape: ModelShape, settings: EgtSettings) -> None:
        super().__init__(shape)
        self.branch = EgtBranch(shape.input_size, settings)
        self.head = build_linear_head(settings.width, shape.output_count)

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        (bag,) = bags
        tokens, pruning = self.branch.compute_last_layer_input(bag.features)
        class_token, scores = self.branch.last_encoder.forward_class_token(tokens)
        maps = [] if base.is_batched(bags) else [pruning.compute_maps(scores)]
        return ModelOutput(self.head(class_token), maps)
