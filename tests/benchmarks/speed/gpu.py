"""CUDA benchmarks. The baseline uses DataLoader workers, OpenSlide per tile and fp16 autocast.

The baseline MEGT needs `pip install nystrom-attention`. Without CUDA, the benchmarks run on a few
tiles, as a smoke test.
"""

import time
from contextlib import closing
from functools import cached_property

import numpy as np
import openslide
import torch

import wsitool
from tests.benchmarks.speed.bench import MPP, TILE_SIZE, TILING_OPTIONS, format_comparison
from tests.benchmarks.speed.reading import read_tile_with_openslide
from tests.benchmarks.speed.slides import MARGIN
from tests.benchmarks.speed.training import TILE_COUNTS, time_training_step
from wsitool.encoders.network import load_network
from wsitool.encoders.registry import IMAGENET
from wsitool.pipeline.lazy_encoder import LazyEncoder
from wsitool.pipeline.tile_reader import TileReader, TileReadSpec
from wsitool.slides.slide import Slide
from wsitool.tissue.grid import TileGrid
from wsitool.training.loop import use_seed
from wsitool.utils.parallel import count_usable_cores

HAS_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CUDA else "cpu"
ENCODERS = ("resnet50", "ctranspath", "vit_large_patch16_224") if HAS_CUDA else ("test_resnet",)
# The columns and rows of tiles, and the number of slides.
LARGE_GRID, LARGE_COUNT = ((200, 100), 2) if HAS_CUDA else ((2, 2), 1)
BIOPSY_GRID, BIOPSY_COUNT = ((40, 4), 100) if HAS_CUDA else ((2, 1), 2)
BASELINE_ROWS = 40 if HAS_CUDA else 1
STEP_COUNT = 20 if HAS_CUDA else 1


class TileDataset(torch.utils.data.Dataset):
    def __init__(self, path, column_count, row_count):
        self.path, self.column_count, self.count = path, column_count, column_count * row_count

    @cached_property
    def slide(self):  # opened in each worker
        return openslide.OpenSlide(self.path)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        xy = [
            MARGIN + 2 * TILE_SIZE * position for position in divmod(index, self.column_count)[::-1]
        ]
        pixels = torch.tensor(read_tile_with_openslide(self.slide, xy, 2 * TILE_SIZE, 224)) / 255
        z_scores = (pixels - torch.tensor(IMAGENET.mean)) / torch.tensor(IMAGENET.std)
        return z_scores.permute(2, 0, 1)


@torch.inference_mode()
def _measure_baseline_rate(tiles, network):
    """Return tiles per second, excluding worker startup and a warm-up batch."""
    network = network.to(DEVICE)
    loader = torch.utils.data.DataLoader(
        tiles, 64, num_workers=count_usable_cores(), pin_memory=HAS_CUDA
    )
    with torch.autocast(DEVICE, enabled=HAS_CUDA):
        network(torch.zeros(min(64, len(tiles)), 3, 224, 224, device=DEVICE)).cpu()
        batches, start_time = iter(loader), time.perf_counter()
        torch.cat([network(batch.to(DEVICE, non_blocking=True)) for batch in batches]).cpu()
    return len(tiles) / (time.perf_counter() - start_time)


def _measure_rate(encode, count):
    start_time = time.perf_counter()
    encode(count)
    return count / (time.perf_counter() - start_time)


def measure_steady_rates(path, lazy_encoder, count):
    """Return two encoding rates in tiles/s: for tiles read from the slide, and tiles in memory.

    The time to load the encoder is excluded.
    """
    tile, footprint = np.zeros((224, 224, 3), np.uint8), 2 * TILE_SIZE
    tile[:] = np.random.default_rng(0).integers(256, size=tile.shape)
    corners = MARGIN + footprint * np.stack(
        np.divmod(np.arange(count), LARGE_GRID[0])[::-1], axis=1
    )

    def encode_from_slide(count):
        grid = TileGrid(MPP, footprint, corners[:count], np.ones(count, np.float32))
        with closing(Slide(path)) as slide:
            spec = TileReadSpec(footprint, 224, 0, "bicubic", None)
            lazy_encoder.encode_tiles(TileReader(slide, grid, spec, 0), id)

    def encode_from_memory(count):
        if HAS_CUDA:
            return lazy_encoder.backend.encode_stream(iter([tile] * count), count, id)
        return lazy_encoder.backend.encode_tiles(lambda _: tile, count, id)

    encode_from_slide(min(count, 1024))
    return _measure_rate(encode_from_slide, count), _measure_rate(
        encode_from_memory, min(count, 4096)
    )


def benchmark_steady(bench):
    slide = bench.create_slide(*LARGE_GRID)
    for name in ENCODERS:
        _, encoder, _, weights = bench.create_random_encoder(name)
        lazy_encoder = LazyEncoder(encoder, weights, None, wsitool.Execution())
        rate, encoder_rate = measure_steady_rates(
            slide, lazy_encoder, LARGE_GRID[0] * LARGE_GRID[1]
        )
        tiles = TileDataset(slide, LARGE_GRID[0], BASELINE_ROWS)
        baseline_rate = _measure_baseline_rate(tiles, load_network(lazy_encoder.checkpoint))
        yield format_comparison(
            f"{name}, once loaded", rate, "DataLoader", baseline_rate, "tiles/s"
        )
        yield format_comparison("", rate, "the bare encoder", encoder_rate, "tiles/s")


def benchmark_process(bench):
    encoder = bench.create_random_encoder(ENCODERS[0])
    for grid, slide_count in ((2, 1), 1), (LARGE_GRID, LARGE_COUNT), (BIOPSY_GRID, BIOPSY_COUNT):
        slides, tile_count = (
            [bench.create_slide(*grid, seed=seed) for seed in range(slide_count)],
            np.prod(grid),
        )
        _, seconds = bench.run_wsitool(
            "embed", *slides, *TILING_OPTIONS, *encoder, "-o", f"{slide_count}x{tile_count}"
        )
        title = f"`embed`, whole process, {slide_count} × {tile_count:,} tiles"
        yield title, f"{seconds:.1f} s, {slide_count * tile_count / seconds:,.0f} tiles/s", "", ""


def _time_baseline_step(tile_counts):
    from tests.benchmarks.speed.plain_megt import PlainMegt

    with torch.device(DEVICE):
        network, bags, seconds = PlainMegt(), [torch.randn(count, 768) for count in tile_counts], []
        optimizer, label = torch.optim.Adam(network.parameters(), 1e-4), torch.tensor(1)
    for _ in range(3):
        start_time = time.perf_counter()
        for _ in range(STEP_COUNT):
            (loss := torch.nn.functional.cross_entropy(network(*bags), label)).backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds) / STEP_COUNT


def benchmark_step(_):
    tile_counts = TILE_COUNTS if HAS_CUDA else (600, 600)
    with use_seed(0, torch.device(DEVICE)):
        step_ms = 1000 * time_training_step("megt", STEP_COUNT, tile_counts)
    title, baseline_step_ms = (
        "MEGT step, {:,} + {:,} tiles".format(*tile_counts),
        1000 * _time_baseline_step(tile_counts),
    )
    yield format_comparison(
        title, step_ms, "plain fp32 on nystrom-attention", baseline_step_ms, "ms", False
    )
