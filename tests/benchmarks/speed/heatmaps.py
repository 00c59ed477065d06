"""Time and peak memory of `heatmap` on a very large slide."""

import math
import sys
from dataclasses import replace

import numpy as np
import polars as pl

import wsitool
from tests.benchmarks.speed.bench import MPP, TILE_SIZE
from tests.planted import CANCER
from wsitool.artifacts.header import read_header
from wsitool.artifacts.tables import write_table
from wsitool.selection.smoothing import compute_default_map

GRID_SHAPE, LESION_FRACTION = (360, 280), 0.08
MAIN_WITH_PEAK_MEMORY = """
import atexit, sys
from tests.benchmarks.speed.peers import get_peak_memory_bytes
from wsitool.cli.app import main
atexit.register(lambda: print(get_peak_memory_bytes()))
main()
"""


def write_attention_tables(bench, slide, directory):
    """Write two attention tables for `slide`, and return their paths by name.

    One has a lesion with noise. The other is pure noise, which is the worst case for merging
    adjacent high-attention tiles.
    """
    (tiles_path,) = wsitool.tile(slide, directory / "tiles", size=TILE_SIZE, mpp=MPP, quiet=True)
    table, rng = pl.read_parquet(tiles_path), np.random.default_rng(0)
    header = replace(read_header(tiles_path), prediction=CANCER, settings={"model": "none"})
    grid_positions = table["x", "y"].to_numpy() / table["size"][0]
    distances = np.hypot(*(grid_positions - grid_positions.mean(0)).T)
    is_lesion = distances < np.quantile(distances, LESION_FRACTION)
    raw_attention = np.exp(rng.normal(size=len(table)) + 3 * is_lesion)
    maps = {
        "a lesion": compute_default_map(raw_attention, 0, grid_positions),
        "noise": rng.random(len(table), np.float32),
    }
    paths = {name: directory / f"{name}.attention.parquet" for name in maps}
    for name, attention in maps.items():
        columns = {"raw_attention": raw_attention, "kept": raw_attention > 99}
        write_table(paths[name], table.with_columns(attention=attention, **columns), header)
    return paths


def benchmark_heatmaps(bench):
    slide = bench.create_slide(*GRID_SHAPE, 20)
    for name, path in write_attention_tables(bench, slide, bench.directory).items():
        (*_, page, peak_bytes), seconds = bench.time_command(
            sys.executable, "-c", MAIN_WITH_PEAK_MEMORY, "heatmap", path
        )
        megabytes = (bench.directory / page).stat().st_size / 1e6
        summary = f"{seconds:.1f} s, {int(peak_bytes) / 1e9:.2f} GB, a page of {megabytes:.1f} MB"
        yield f"`heatmap`, {math.prod(GRID_SHAPE):,} tiles, {name}", summary, "", ""
    (_, peak_bytes), seconds = bench.time_command(
        sys.executable,
        "-c",
        MAIN_WITH_PEAK_MEMORY,
        "heatmap",
        path,
        "--as",
        "tiff",
        "--tiff-mpp",
        2,
    )
    yield "Its TIFF at 2 mpp", f"{seconds:.1f} s, {int(peak_bytes) / 1e9:.2f} GB", "", ""
