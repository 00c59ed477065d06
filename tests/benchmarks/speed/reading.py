"""Tile reading throughput, including the time to open the slide."""

import json
import time

import numpy as np
import openslide
from PIL import Image

import wsitool
from tests.benchmarks.speed.bench import MPP, TILE_SIZE, format_comparison
from wsitool.artifacts.tables import read_grids
from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide
from wsitool.utils.parallel import count_usable_cores, map_with_prefetch


def read_tile_with_openslide(slide, xy, footprint, size=TILE_SIZE):
    """Read a tile as most tools do: with OpenSlide, and then one resize by Pillow."""
    tile = slide.read_region(xy, 0, (footprint, footprint)).convert("RGB")
    return np.asarray(tile.resize((size, size), Image.Resampling.BILINEAR))


def _read_with_wsitool(path, corners, footprint, workers):
    with Slide(path) as slide:

        def read_batch(start):
            boxes = (Box(*xy, footprint, footprint) for xy in corners[start : start + 16])
            return [slide.read_region(box, 0, (TILE_SIZE, TILE_SIZE)) for box in boxes]

        for _ in map_with_prefetch(read_batch, range(0, len(corners), 16), workers):
            pass


def _read_with_openslide(path, corners, footprint):
    with openslide.OpenSlide(path) as slide:
        for xy in corners:
            read_tile_with_openslide(slide, xy, footprint)


def _measure_rate(clock, count, function, *arguments):
    """Return `count` divided by the shortest of three durations."""
    seconds = []
    for _ in range(3):
        start_time = clock()
        function(*arguments)
        seconds.append(clock() - start_time)
    return count / min(seconds)


def benchmark_reading(bench):
    request = wsitool.Request(tiling=wsitool.TilingRecipe((MPP,), TILE_SIZE))
    cases = [("20× JPEG", 60, 40, 20), ("40× JPEG", 50, 20, 40), ("40× JPEG 2000", 20, 8, 40)]
    for name, column_count, row_count, objective in cases:
        is_jpeg = name.endswith("JPEG")
        path = bench.create_slide(
            column_count, row_count, objective, "jpeg" if is_jpeg else "jpeg2000"
        )
        (table,) = wsitool.tile(path, bench.directory / "read", request=request).artifacts.values()
        (grid,) = read_grids(table, [MPP])
        arguments = path, grid.coordinates.tolist(), grid.size
        clock, unit = time.process_time, "tiles a CPU second"
        if not is_jpeg:
            clock, unit = time.perf_counter, "tiles/s"
        rate = _measure_rate(
            clock,
            len(grid.coordinates),
            _read_with_wsitool,
            *arguments,
            1 if is_jpeg else count_usable_cores(),
        )
        openslide_rate = _measure_rate(
            clock, len(grid.coordinates), _read_with_openslide, *arguments
        )
        yield format_comparison(
            f"Reading a {name} scan", rate, "OpenSlide per tile", openslide_rate, unit
        )
        if is_jpeg:
            (bench.directory / "corners.json").write_text(json.dumps(arguments[1]))
            peer_rate, _ = bench.run_peer("measure_fastslide_rate", path, "corners.json", grid.size)
            yield format_comparison("", rate, "fastslide in bands", peer_rate, unit)
