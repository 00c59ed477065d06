"""From pathology whole-slide images to a slide-level prediction and a heatmap.

The functions are imported on first use, so that `import wsitool` and `wsitool --help` stay instant.
"""

import importlib
import os
from typing import TYPE_CHECKING

from wsitool.errors import InputError, SetupError, UsageError, WsitoolError
from wsitool.options.groups import Annotations, Execution, LabelTable, MapChoice, Request, Stages
from wsitool.recipes import PRESETS, MaskRecipe, SelectionRecipe, TilingRecipe
from wsitool.utils.progress import Progress
from wsitool.version import __version__ as __version__

if TYPE_CHECKING:
    from wsitool.api.bag_dataset import BagDataset
    from wsitool.api.load_model import load_model
    from wsitool.api.signatures import (
        embed,
        evaluate,
        explore,
        heatmap,
        info,
        mask,
        predict,
        qc,
        sample,
        select,
        tile,
        train,
        view,
    )
    from wsitool.api.tile_dataset import TileDataset
    from wsitool.pipeline.runner import Run, SlidesFailedError

# Make torch request huge pages on Linux: with small pages, page faults take a sixth of the time of
# a training step.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

__all__ = [
    "PRESETS",
    "Annotations",
    "BagDataset",
    "Execution",
    "InputError",
    "LabelTable",
    "MapChoice",
    "MaskRecipe",
    "Progress",
    "Request",
    "Run",
    "SelectionRecipe",
    "SetupError",
    "SlidesFailedError",
    "Stages",
    "TileDataset",
    "TilingRecipe",
    "UsageError",
    "WsitoolError",
    "embed",
    "evaluate",
    "explore",
    "heatmap",
    "info",
    "load_model",
    "mask",
    "predict",
    "qc",
    "sample",
    "select",
    "tile",
    "train",
    "view",
]

_CLASS_MODULES = {  # a function is in the module of `api` that has its name
    "BagDataset": "api.bag_dataset",
    "Run": "pipeline.runner",
    "SlidesFailedError": "pipeline.runner",
    "TileDataset": "api.tile_dataset",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # a type checker would otherwise accept any attribute

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'wsitool' has no attribute {name!r}")
        module = _CLASS_MODULES.get(name, f"api.{name}")
        return getattr(importlib.import_module(f"wsitool.{module}"), name)
