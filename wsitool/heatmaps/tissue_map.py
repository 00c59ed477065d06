"""The maps of a tile classifier: the predicted classes, and each class's probability.

Unlike attention, the values are not normalized per slide.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.artifacts.header import Header
from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.tables import TILE_PROBABILITY_PREFIX
from wsitool.artifacts.tissue_areas import TissueAreas
from wsitool.errors import InputError
from wsitool.heatmaps.attention_map import AttentionMap
from wsitool.options.groups import CLASS_MAP, MapChoice
from wsitool.tissue.class_map import ClassMap


@dataclass(frozen=True)
class TissueMap(AttentionMap):
    """A map of all classes if `column` is `CLASS_MAP`, or of one class if it is `tile_p_CLASS`."""

    areas: TissueAreas
    class_map: ClassMap

    @property
    def class_name(self) -> str | None:
        return (
            None if self.column == CLASS_MAP else self.column.removeprefix(TILE_PROBABILITY_PREFIX)
        )

    @property
    def name(self) -> str:
        return f"Probability of {self.class_name}" if self.class_name else "Tissue classes"

    @property
    def is_signed(self) -> bool:
        return False

    @property
    def is_benign(self) -> bool:
        """Always False: probabilities are not normalized, so a benign slide's values stay low."""
        return False

    @cached_property
    def probabilities(self) -> NDArray[np.float64]:
        """[n, classes] class probabilities of the tiles."""
        columns = [TILE_PROBABILITY_PREFIX + name for name in self.areas.fractions]
        return self.tiles[columns].to_numpy().astype(np.float64)

    @cached_property
    def values(self) -> NDArray[np.float64]:
        """[n] probability of `class_name` for each tile.

        For the map of all classes, it is the probability of any class other than the background
        class, or the highest class probability if there is no background class.
        """
        classes, background = list(self.areas.fractions), self.areas.background
        if self.class_name:
            return self.probabilities[:, classes.index(self.class_name)]
        if background:
            return 1 - self.probabilities[:, classes.index(background)]
        return np.asarray(self.probabilities.max(1))


def select_map(
    table: pl.DataFrame, header: Header, choice: MapChoice, class_map: ClassMap | None
) -> AttentionMap:
    """Return the map of an attention table that `choice` specifies."""
    if choice.map != CLASS_MAP:
        return AttentionMap.from_table(table, header, choice)
    if not (maps := _list_tissue_maps(table, header, class_map)):
        raise InputError("the model has no --map class; train it with --tile-labels")
    if choice.scale not in (None, maps[0].tiles["mpp"][0]):
        raise InputError(
            f"--map class has only the model's finest scale; remove --scale {choice.scale:g}"
        )
    if choice.of_class is None:
        return maps[0]
    classes = list(maps[0].areas.fractions)
    for name, tissue_map in zip(classes, maps[1:], strict=True):
        if normalize_key(name) == normalize_key(choice.of_class):
            return tissue_map
    raise InputError(
        f"the tile classifier has no --class {choice.of_class}, only {', '.join(classes)}"
    )


def list_maps(
    table: pl.DataFrame, header: Header, choice: MapChoice, class_map: ClassMap | None
) -> list[AttentionMap]:
    """Return the map that `choice` specifies, followed by all the other maps."""
    tissue_maps = _list_tissue_maps(table, header, class_map)
    if choice.map != CLASS_MAP:
        return [*AttentionMap.list_from_table(table, header, choice), *tissue_maps]
    selected_map = select_map(table, header, choice, class_map)
    other_maps = (item for item in tissue_maps if item.column != selected_map.column)
    return [selected_map, *other_maps, *AttentionMap.list_from_table(table, header, MapChoice())]


def _list_tissue_maps(
    table: pl.DataFrame, header: Header, class_map: ClassMap | None
) -> list[TissueMap]:
    """Return the map of all classes, followed by each class's probability map."""
    if not (header.prediction and (areas := header.prediction.tissue) and class_map):
        return []
    columns = [TILE_PROBABILITY_PREFIX + name for name in areas.fractions]
    tiles = table.drop_nulls(columns)
    return [
        TissueMap(tiles, name, header.prediction, areas, class_map)
        for name in (CLASS_MAP, *columns)
    ]
