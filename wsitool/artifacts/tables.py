"""Tile tables and attention tables, stored as parquet."""

import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsitool.artifacts.files import wrap_read_errors, write_bytes
from wsitool.artifacts.header import METADATA_KEY, Header
from wsitool.artifacts.migrations import migrate_attention_table
from wsitool.artifacts.records import to_versioned_json
from wsitool.tissue.grid import TileGrid

# In attention tables: the column of the unsmoothed attention, and the prefix of per-class columns.
RAW_ATTENTION_COLUMN, CLASS_ATTENTION_PREFIX = "raw_attention", "attention_"
TILE_PROBABILITY_PREFIX = "tile_p_"  # column prefix of a tile classifier's probabilities
EFFECT_COLUMN = "effect"  # the signed contribution of each tile to the prediction
MAP_COLUMNS = {"default": "attention", "attention": RAW_ATTENTION_COLUMN}  # keyed by --map value
# The `Header.provenance` key under which `select` stores the relative path of its model.
SCREEN_DIRECTORY_KEY = "screen_folder"

TileColumns = dict[str, NDArray[Any]]  # arrays [tile_count], with NaN for a missing value


class TileValues(NamedTuple):
    """One scale's tiles, with additional columns such as their attention."""

    grid: TileGrid
    columns: TileColumns


def build_tile_table(scales: Sequence[TileValues]) -> pl.DataFrame:
    """Return a row for each tile. Unknown values, such as external tiles' coordinates, are null."""
    tables = []
    for index, (grid, extra_columns) in enumerate(scales):
        tile_count = len(grid.coordinates)
        columns = {
            "mpp": np.full(tile_count, float(grid.mpp)),
            "x": grid.coordinates[:, 0],
            "y": grid.coordinates[:, 1],
            "size": np.full(tile_count, grid.size),
            "tissue": grid.tissue_fractions,
        }
        if np.isnan(grid.mpp):  # without an mpp, only the `scale` column distinguishes the scales
            columns["scale"] = np.full(tile_count, index)
        tables.append(columns | extra_columns)
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    # Use Series methods: starting polars' query engine takes longer than predicting a small bag.
    series = {name: pl.Series(name, values, nan_to_null=True) for name, values in columns.items()}
    if not scales[0].grid.has_coordinates:
        nulls = pl.Series([None] * len(columns["x"]), dtype=pl.Int64)
        series |= {name: nulls.alias(name) for name in ("x", "y", "size")}
    rows = pl.DataFrame(list(series.values()))
    return rows.cast({"cluster": pl.Int64}) if "cluster" in columns else rows


def write_table(
    path: Path, rows: pl.DataFrame, metadata: object = None, extra: dict[str, str] | None = None
) -> None:
    """Write `rows` as parquet. `metadata` is a `Header`, or the record of a multi-slide table.

    `extra` holds further keys of the file's metadata.
    """
    if isinstance(metadata, Header):
        stored_metadata = metadata.to_metadata(path)
    else:
        stored_metadata = {METADATA_KEY: json.dumps(to_versioned_json(metadata or {}))}
    # Serialize in memory, because polars would not report a full disk as an OSError.
    content = io.BytesIO()
    rows.write_parquet(content, statistics=False, metadata=stored_metadata | (extra or {}))
    write_bytes(path, content.getvalue())


def read_table(path: Path) -> pl.DataFrame:
    with wrap_read_errors(path):
        return pl.read_parquet(path.read_bytes())  # polars rejects paths that are not valid UTF-8


def read_attention(path: Path) -> pl.DataFrame:
    with wrap_read_errors(path):
        return migrate_attention_table(read_table(path))


def read_grids(path: Path, scales: Iterable[float]) -> list[TileGrid]:
    rows = read_table(path)
    with wrap_read_errors(path):
        tables = {mpp: rows.filter(pl.col("mpp") == mpp) for mpp in scales}
        return [
            TileGrid(mpp, table["size"][0], table["x", "y"].to_numpy(), table["tissue"].to_numpy())
            for mpp, table in tables.items()
        ]
