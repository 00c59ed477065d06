"""Peer benchmarks, run in the peers' environment. `peers.py FUNCTION ARGUMENTS` prints JSON."""

import json
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

TILE_SIZE, MPP = 256, 0.5


def get_peak_memory_bytes():
    """Return this process's peak RSS on Linux. `getrusage` would inherit the parent's peak."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def measure_fastslide_rate(path, corners, footprint):
    """Return fastslide's tiles per CPU-second, as the best of three runs.

    Each row of tiles is read in one call, and the tiles are resized with torch.
    """
    import fastslide
    import torch

    torch.set_num_threads(1)
    corners, footprint, seconds = json.loads(Path(corners).read_text()), int(footprint), []
    for _ in range(3):
        start_time = time.process_time()
        slide = fastslide.FastSlide.from_file_path(path)
        for y, row in groupby(corners, lambda xy: xy[1]):
            xs = [x for x, _ in row]
            band = slide.read_region((xs[0], y), 0, (xs[-1] + footprint - xs[0], footprint)).numpy()
            for x in xs:
                tile = torch.from_numpy(band[:, x - xs[0] :][:, :footprint].copy())
                if footprint != TILE_SIZE:
                    image = tile[None].permute(0, 3, 1, 2)
                    torch.nn.functional.interpolate(
                        image, TILE_SIZE, mode="bilinear", antialias=True
                    )
        seconds.append(time.process_time() - start_time)
    return len(corners) / min(seconds)


def run_lazyslide(path, encoder=None, random_weights=None):
    """Mask and tile the slide with LazySlide's defaults, and embed it if `encoder` is given."""
    import lazyslide
    from wsidata import open_wsi

    if random_weights:
        import timm

        create_model = timm.create_model
        timm.create_model = lambda name, *_, **options: create_model(
            name, **options | {"pretrained": False}
        )
    with tempfile.TemporaryDirectory() as store:
        slide = open_wsi(path, store=f"{store}/slide.zarr")
        lazyslide.pp.find_tissues(slide)
        lazyslide.pp.tile_tissues(slide, TILE_SIZE, mpp=MPP)
        if encoder:
            lazyslide.tl.feature_extraction(slide, encoder)
        slide.write()
    return lazyslide.__version__, len(slide["tiles"])


def time_lazyslide_embedding(encoder, clock_name, *paths):
    """Return LazySlide's version, and the tile count and embedding time of the last of `paths`.

    The earlier paths are a warm-up. The encoder has random weights, and is built only once.
    """
    import lazyslide
    import timm
    from wsidata import open_wsi

    create_model, models, clock = timm.create_model, {}, getattr(time, clock_name)

    def create_cached_model(name, *_, **options):
        if name not in models:
            models[name] = create_model(name, **options | {"pretrained": False})
        return models[name]

    timm.create_model = create_cached_model
    for path in paths:
        with tempfile.TemporaryDirectory() as store:
            slide = open_wsi(path, store=f"{store}/slide.zarr")
            lazyslide.pp.find_tissues(slide)
            lazyslide.pp.tile_tissues(slide, TILE_SIZE, mpp=MPP)
            start_time = clock()
            lazyslide.tl.feature_extraction(slide, encoder)
            seconds = clock() - start_time
    return lazyslide.__version__, len(slide["tiles"]), seconds


def time_plain_megt_step(*tiles):
    """Return the seconds per step, and the increase in peak RSS in gigabytes."""
    import psutil
    import torch
    from plain_megt import PlainMegt

    initial_bytes, seconds = psutil.Process().memory_info().rss, []
    network, bags = PlainMegt(), [torch.randn(int(count), 768) for count in tiles]
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, weight_decay=1e-5)
    for _ in range(4):
        start_time = time.perf_counter()
        torch.nn.functional.cross_entropy(network(*bags), torch.tensor(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds), (get_peak_memory_bytes() - initial_bytes) / 1e9


def time_torchmil_step(tiles):
    import torch
    from torchmil.models import TransMIL

    network, seconds = TransMIL((768,), 512, n_heads=8, n_landmarks=256, dropout=0.1), []
    optimizer, bag = torch.optim.Adam(network.parameters()), torch.randn(1, int(tiles), 768)
    for _ in range(4):
        start_time = time.perf_counter()
        sum(network.compute_loss(torch.ones(1), bag)[1].values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
