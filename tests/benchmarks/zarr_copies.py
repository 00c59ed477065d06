"""Compare a real slide with its OME-Zarr copies: the tiles, the features and the reading rate.

    pip install --target /tmp/writer ome-zarr
    PYTHONPATH=/tmp/writer python -m tests.benchmarks.zarr_copies SLIDE

ome-zarr-py writes the copies. Rates are in tiles per CPU second, and include opening the slide.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import safetensors.numpy

import wsitool
from tests.slides.write_ome_zarr_archive import write_with_ome_zarr
from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide

TILE_SIZE, MAX_ENCODED_TILES = 256, 64
LAYOUTS = {  # description → (version, storage options)
    "0.4, chunks of 1024 px": ("0.4", {"chunks": (1, 1024, 1024)}),
    "0.5, chunks of 256 px": ("0.5", {"chunks": (1, 256, 256)}),
    "0.5, chunks of 512 px in shards": (
        "0.5",
        {"chunks": (3, 512, 512), "shards": (3, 2048, 2048)},
    ),
}


def measure_rate(path, table):
    """Return the best of five rates of reading the tiles in `table` from the slide at `path`."""
    seconds = []
    for _ in range(5):
        start_time = time.process_time()
        with Slide(path) as slide:
            for x, y, size in table["x", "y", "size"].iter_rows():
                slide.read_region(Box(x, y, size, size), 0, (TILE_SIZE, TILE_SIZE))
        seconds.append(time.process_time() - start_time)
    return len(table) / min(seconds)


def compute_tiles_and_features(path, directory, encoder):
    """Return the slide's tile table, and the features of its tiles richest in nuclei, by (x, y)."""
    run = wsitool.tile(path, directory / "tiles", mpp=0.5, size=TILE_SIZE)
    selection = {"method": "blue-ratio", "budget": MAX_ENCODED_TILES}
    selected = wsitool.select(run, directory / "selected", **selection)
    embedded = wsitool.embed(selected, directory / "features", encoder=encoder, precision="fp32")
    (table_path,), (features_path,) = run.artifacts.values(), embedded.artifacts.values()
    tensors = safetensors.numpy.load_file(features_path)
    keys = map(tuple, tensors["coords@0.5"].tolist())
    return pl.read_parquet(table_path), dict(zip(keys, tensors["features@0.5"], strict=True))


def compare_copies(path, directory, encoder):
    with Slide(path) as slide:
        planes = slide.pyramid.levels[0].read_region(0, 0, slide.width, slide.height)
        planes, mpp = np.ascontiguousarray(planes.transpose(2, 0, 1)), slide.info.mpp
    table, features = compute_tiles_and_features(path, directory / "original", encoder)
    print("| Copy | Same tiles | Minimum cosine | Tiles per CPU second | Of the original's rate |")
    print("|---|---|---|---|---|")
    for index, (description, (version, options)) in enumerate(LAYOUTS.items()):
        store = directory / f"{index}.ome.zarr"
        write_with_ome_zarr(
            store, planes, version, mpp=mpp, scale_factors=(4, 16), storage_options=options
        )
        copy_table, copy_features = compute_tiles_and_features(
            store, directory / str(index), encoder
        )
        tile_sets = [set(rows["x", "y", "size"].rows()) for rows in (table, copy_table)]
        pairs = [(features[key], copy_features[key]) for key in features.keys() & copy_features]
        cosine = min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)
        original_rate, rate = measure_rate(path, table), measure_rate(store, table)
        shared_count, tile_count = len(set.intersection(*tile_sets)), len(set.union(*tile_sets))
        agreement = f"{shared_count} of {tile_count} | {cosine:.4f} ({len(pairs)} tiles)"
        print(f"| {description} | {agreement} | {rate:.0f} | {rate / original_rate:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--encoder", default="resnet18")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", category=UserWarning)  # from the writer
    with tempfile.TemporaryDirectory() as temp_directory:
        compare_copies(args.slide, Path(temp_directory), args.encoder)
