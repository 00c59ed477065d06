"""Compare `wsitool.TileDataset` with OpenSlide's `read_region`, each in a DataLoader.

    python -m tests.benchmarks.tile_dataset

The slide is a generated 40× JPEG scan, of real texture if WSITOOL_TEST_DATA is set. Rates are in
tiles per CPU second of all processes, over one epoch.
"""

import os
import tempfile
from functools import cached_property
from pathlib import Path

import openslide
import torch
from torch.utils.data import DataLoader, Dataset

import wsitool
from tests.benchmarks.speed.bench import MPP, TILE_SIZE
from tests.benchmarks.speed.reading import read_tile_with_openslide
from tests.benchmarks.speed.slides import write_svs

COLUMN_COUNT, ROW_COUNT, BATCH_SIZE = 40, 16, 64


class OpenSlideDataset(Dataset):
    """The same items as the TileDataset `tiles`, from one `read_region` and one resize each."""

    def __init__(self, path, tiles):
        self.path, self.coordinates, self.footprint = path, tiles.coordinates, tiles.footprint

    @cached_property
    def slide(self):
        return openslide.OpenSlide(self.path)

    def __len__(self):
        return len(self.coordinates)

    def __getitem__(self, index):
        coordinates = self.coordinates[index]
        pixels = read_tile_with_openslide(self.slide, coordinates.tolist(), self.footprint)
        return torch.tensor(pixels).permute(2, 0, 1), coordinates


def measure_rate(dataset, worker_count, shuffle):
    # Forked workers are this process's children, so their CPU time is counted.
    context = "fork" if worker_count else None
    options = {"num_workers": worker_count, "multiprocessing_context": context}
    start_time = sum(os.times()[:4])
    for _ in DataLoader(dataset, BATCH_SIZE, shuffle, **options):
        pass
    return len(dataset) / (sum(os.times()[:4]) - start_time)


def compare_datasets(directory):
    path = write_svs(directory / "a.svs", (2 * TILE_SIZE * COLUMN_COUNT, 2 * TILE_SIZE * ROW_COUNT))
    tiles = wsitool.TileDataset(path, mpp=MPP, size=TILE_SIZE)
    print("| Workers | Order | TileDataset | OpenSlide | Ratio |\n|---|---|---|---|---|")
    for worker_count, shuffle in (2, False), (2, True), (0, False):
        rate, openslide_rate = (
            measure_rate(dataset, worker_count, shuffle)
            for dataset in (tiles, OpenSlideDataset(path, tiles))
        )
        order = "shuffled" if shuffle else "raster"
        rates = f"{rate:.0f} | {openslide_rate:.0f} | {rate / openslide_rate:.2f}"
        print(f"| {worker_count} | {order} | {rates} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temp_directory:
        compare_datasets(Path(temp_directory))
