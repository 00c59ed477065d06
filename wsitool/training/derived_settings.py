"""The settings of EGT that depend on the training cohort. docs/methods.md explains the rule."""

import logging
import math
from collections.abc import Collection
from dataclasses import replace
from statistics import median

from wsitool.artifacts.model import ModelInfo
from wsitool.models.base import Examples

log = logging.getLogger(__name__)

MIN_BAG_COUNT = 200
MAX_MEDIAN_BAG_SIZE = 64  # tiles
MAX_MEASURED_BAG_COUNT = 64  # the median is estimated from this many evenly spaced bags
# The settings for a cohort of many small bags. A sub-bag (one step's sample of a bag) of 16 tiles
# would vary so little between epochs that EGT would memorize it. Sub-bags of 4 tiles vary enough
# to train for the whole learning rate schedule.
SMALL_BAG_SETTINGS = {
    "egt": {
        "width": 256,
        "heads": 4,
        "graph_width": 192,
        "min_sub_bag": 4,
        "tile_share": 1 / 64,
        "opening_share": 1.0,
        "patience": 30,
    }
}


def list_derived_names(info: ModelInfo, fixed_names: Collection[str]) -> list[str]:
    """Return the names of the settings to derive from the cohort, excluding `fixed_names`."""
    if info.training.get("schedule") != "batched":
        return []
    names = SMALL_BAG_SETTINGS.get(info.architecture, {})
    return [name for name in names if name not in fixed_names]


def derive_settings(info: ModelInfo, train: Examples) -> ModelInfo:
    """Return `info` with the settings named in `info.derived` adapted to the examples `train`.

    The settings take their `SMALL_BAG_SETTINGS` values if `train` has many small bags.
    """
    if not info.derived or len(train) < MIN_BAG_COUNT:
        return info
    sample = train[:: math.ceil(len(train) / MAX_MEASURED_BAG_COUNT)]
    if median(len(example.load_bags()[0].features) for example in sample) > MAX_MEDIAN_BAG_SIZE:
        return info
    values = {name: SMALL_BAG_SETTINGS[info.architecture][name] for name in info.derived}
    log.debug("settings for many small bags: %s", values)
    settings, training = (
        {name: values.get(name, value) for name, value in group.items()}
        for group in (info.settings, info.training)
    )
    return replace(info, settings=settings, training=training)
