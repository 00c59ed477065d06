"""MS-ABMIL (Hashimoto et al. 2020). The features are frozen, so its domain adversary is omitted."""

from dataclasses import dataclass

from torch import nn

from wsitool.models.base import ModelShape
from wsitool.models.baselines.abmil import Abmil, AbmilSettings


@dataclass(frozen=True)
class MsAbmilSettings(AbmilSettings):
    width: int = 512
    hidden_width: int = 2048


class MsAbmil(Abmil):
    """ABMIL with a two-layer embedding. One attention softmax covers the tiles of both scales."""

    def __init__(self, shape: ModelShape, settings: MsAbmilSettings) -> None:
        super().__init__(shape, settings)
        self.embed = nn.Sequential(
            nn.Linear(shape.input_size, settings.hidden_width),
            nn.ReLU(),
            nn.Linear(settings.hidden_width, settings.width),
            nn.ReLU(),
        )
