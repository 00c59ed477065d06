"""One column of an attention table at one scale, normalized for display."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.artifacts.header import Header
from wsitool.artifacts.prediction import Prediction
from wsitool.artifacts.tables import CLASS_ATTENTION_PREFIX, EFFECT_COLUMN, RAW_ATTENTION_COLUMN
from wsitool.errors import InputError
from wsitool.heatmaps.map_columns import is_effect_column, list_network_columns, resolve_map_column
from wsitool.options.groups import MapChoice
from wsitool.recipes import format_value

HOT_THRESHOLD = 0.5  # a tile is highlighted ("hot") from this fraction of the slide's value range
TOP_TILE_COUNT = 8


@dataclass(frozen=True)
class AttentionMap:
    """The values of `column` in `tiles`, which contains an attention table's rows for one scale."""

    tiles: pl.DataFrame
    column: str
    prediction: Prediction | None

    @classmethod
    def from_table(cls, table: pl.DataFrame, header: Header, choice: MapChoice) -> Self:
        """Select the column and scale that `choice` specifies. The default scale is the finest."""
        table = table.drop_nulls("attention")
        if table["size"].has_nulls():
            raise InputError("its features have no tile coordinates, so no map can be drawn")
        column = resolve_map_column(list_network_columns(table.columns), header.prediction, choice)
        scales = sorted(table["mpp"].drop_nulls().unique())
        if choice.scale not in (None, *scales):
            available = f"only at {format_value(scales)} mpp" if scales else "as its mpp is unknown"
            raise InputError(f"the model has no map at --scale {choice.scale:g}, {available}")
        tiles = table.filter(mpp=choice.scale or scales[0]) if scales else table.filter(scale=0)
        return cls(tiles.drop_nulls(column), column, header.prediction)

    @classmethod
    def list_from_table(cls, table: pl.DataFrame, header: Header, choice: MapChoice) -> list[Self]:
        """Return the map that `choice` specifies, followed by all other maps at all scales."""
        selected_map = cls.from_table(table, header, choice)
        table = table.drop_nulls("attention").sort("size", maintain_order=True)
        columns = [
            name
            for name in list_network_columns(table.columns)
            if "attention" in name or is_effect_column(name)
        ]
        return [selected_map] + [
            cls(tiles.drop_nulls(column), column, header.prediction)
            for (tile_size,), tiles in table.partition_by("size", as_dict=True).items()
            for column in columns
            if tiles[column].count()
            and (tile_size, column) != (selected_map.tile_size, selected_map.column)
        ]

    @property
    def name(self) -> str:
        """The map's title in legends and menus."""
        if self.is_signed:
            target = self.column.removesuffix(EFFECT_COLUMN).removesuffix(".")
            return f"Effect on {target}" if target else "Effect"
        if self.class_name:
            return f"Attention for {self.class_name}"
        if self.column == RAW_ATTENTION_COLUMN:
            return "Raw attention, not smoothed"
        if self.column == "attention" and "final_attention" in self.tiles.columns:
            return "Screen attention"
        return self.column.replace("_", " ").capitalize()

    @property
    def is_signed(self) -> bool:
        """Whether this is an effect map: how much each tile raises or lowers the prediction.

        For such a map, `values` represents an effect of zero as 0.5.
        """
        return is_effect_column(self.column)

    @property
    def tile_size(self) -> int:
        """The tile width and height in level-0 pixels."""
        return int(self.tiles["size"][0])

    @property
    def class_name(self) -> str | None:
        name = self.column.removeprefix(CLASS_ATTENTION_PREFIX)
        return name if name != self.column else None

    @property
    def is_benign(self) -> bool:
        """Whether this is an unsigned map of a slide that is predicted benign."""
        prediction = self.prediction
        return prediction is not None and prediction.first_target.is_benign and not self.is_signed

    @cached_property
    def coordinates(self) -> NDArray[np.int64]:
        """[n, 2] x and y of each tile's top-left corner, in level-0 pixels."""
        return self.tiles["x", "y"].to_numpy()

    @cached_property
    def values(self) -> NDArray[np.float64]:
        """[n] values, normalized to [0, 1]."""
        values = self.tiles[self.column].to_numpy().astype(np.float64)
        if self.is_signed:
            return 0.5 + values / (2 * np.abs(values).max() or 1)
        return normalize_attention(values)

    @property
    def threshold(self) -> float:
        return 0.5 + HOT_THRESHOLD / 2 if self.is_signed else HOT_THRESHOLD

    @property
    def is_above_threshold(self) -> NDArray[np.bool_]:
        return self.values >= self.threshold

    @property
    def is_hot(self) -> NDArray[np.bool_]:
        """[n] mask of the tiles to highlight.

        It is all False if `is_benign`, because normalization gives even a benign slide high values.
        """
        return self.is_above_threshold & (not self.is_benign)

    @cached_property
    def top_indices(self) -> list[int]:
        """The top-scoring tiles' indices, after non-maximum suppression within half a tile."""
        scores, indices = self.values.copy(), list[int]()
        while len(indices) < TOP_TILE_COUNT and scores.max() >= 0:
            indices.append(int(scores.argmax()))
            distances = np.abs(self.coordinates - self.coordinates[indices[-1]]).max(1)
            scores[distances < self.tile_size / 2] = -1
        return indices


def normalize_attention(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale `values` to [0, 1]. Return zeros if they differ only by rounding error."""
    if np.ptp(values) <= 1e-6 * values.max():
        return np.zeros_like(values)
    return np.asarray((values - values.min()) / np.ptp(values))
