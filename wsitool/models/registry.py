"""The architecture registry. It imports classes lazily, so that listing them needs no torch."""

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, get_type_hints

from wsitool.errors import UsageError

if TYPE_CHECKING:
    from wsitool.models.base import ModelShape, Network


@dataclass(frozen=True)
class ArchitectureSpec:
    class_path: str  # "module:Class", with a leading dot if under this package
    scale_count: int = 1
    needs_coordinates: bool = False  # whether the network reads the tiles' positions
    preset: str = "megt"
    val_fraction: float = 0.1
    input_type: Literal["features", "pixels"] = "features"  # selects the trainer and the predictor
    downsample_factor: int = 1  # applied to the tiles of a model that reads pixels
    screen_architecture: str | None = None  # trained first, to select this architecture's tiles
    training_defaults: Mapping[str, float] = field(default_factory=dict, hash=False)
    # Overrides of the `settings_class` defaults. They apply to new models, never to stored ones.
    network_defaults: Mapping[str, object] = field(default_factory=dict, hash=False)

    @property
    def _model_class(self) -> Any:
        return pkgutil.resolve_name(re.sub(r"^\.", f"{__package__}.", self.class_path))

    @property
    def settings_class(self) -> type[Any]:
        settings: type[Any] = get_type_hints(self._model_class.__init__)["settings"]
        return settings

    def build_network(self, shape: ModelShape, settings: Any) -> Network:
        model: Network = self._model_class(shape, settings)
        return model


_STAGE = ArchitectureSpec(
    ".two_stage.stage:Stage",
    preset="prostate",
    val_fraction=0.2,
    input_type="pixels",
    network_defaults={
        "embedding": "pooled",
        "width": 128,
        "attention_width": 64,
        "mean_weight": 0.5,
    },
)
# On a small cohort, MEGT is less accurate with the other architectures' training defaults.
_MEGT_DEFAULTS = {
    "learning_rate": 3e-4,
    "tile_share": 1.0,
    "feature_dropout": 0.0,
    "ordinal_loss": False,
}
ARCHITECTURES = {
    "megt": ArchitectureSpec(".megt.megt:Megt", scale_count=2, training_defaults=_MEGT_DEFAULTS),
    "egt": ArchitectureSpec(".megt.egt:Egt"),
    "two-stage": replace(_STAGE, screen_architecture="one-stage"),
    "one-stage": replace(_STAGE, downsample_factor=2),
    "mean": ArchitectureSpec(".baselines.mean:MeanPooling"),
    "max": ArchitectureSpec(".baselines.max:MaxPooling"),
    "abmil": ArchitectureSpec(".baselines.abmil:Abmil"),
    "clam-sb": ArchitectureSpec(".baselines.clam:ClamSingleBranch"),
    "clam-mb": ArchitectureSpec(".baselines.clam:ClamMultiBranch"),
    "dsmil": ArchitectureSpec(".baselines.dsmil:Dsmil"),
    "transmil": ArchitectureSpec(".baselines.transmil:Transmil"),
    "remix": ArchitectureSpec(".baselines.remix:Remix"),
    "gcn-mil": ArchitectureSpec(".baselines.gcn_mil:GcnMil"),
    "gtp": ArchitectureSpec(".baselines.gtp:Gtp", needs_coordinates=True),
    "ms-max": ArchitectureSpec(".baselines.max:MaxPooling", scale_count=2),
    "ms-abmil": ArchitectureSpec(".baselines.ms_abmil:MsAbmil", scale_count=2),
    "dsmil-lc": ArchitectureSpec(".baselines.dsmil:Dsmil", scale_count=2, needs_coordinates=True),
    "h2-mil": ArchitectureSpec(".baselines.h2_mil:H2Mil", scale_count=2, needs_coordinates=True),
}
DEFAULT_ARCHITECTURE = "megt"


def get_architecture(name: str) -> ArchitectureSpec:
    if name not in ARCHITECTURES:
        raise UsageError(f"unknown architecture {name!r}; choose from {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


def check_scale_count(name: str, scale_count: int, input_description: str) -> None:
    """Raise `UsageError` unless the architecture `name` reads `scale_count` scales.

    The message includes `input_description`, and suggests an architecture that fits the input.
    """
    if ARCHITECTURES[name].scale_count == scale_count:
        return
    option = f"--arch {name}" + (", the default," if name == DEFAULT_ARCHITECTURE else "")
    if ARCHITECTURES[name].scale_count == 1:
        raise UsageError(
            f"{option} reads one scale, and {input_description}; for two, use --arch megt"
        )
    raise UsageError(
        f"{option} reads two scales, and {input_description}; for one scale, use --arch abmil "
        "(attention MIL) or --arch egt (MEGT's one-scale transformer)"
    )
