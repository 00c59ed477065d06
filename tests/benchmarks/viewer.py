"""Benchmark `wsitool view` on a slide of 100,000 × 80,000 pixels, and on 10,000 predictions.

    python -m tests.benchmarks.viewer DIRECTORY [screens] [tiles] [index]

DIRECTORY keeps the generated inputs (about 2 GB) for the next run. Chromium must be on the PATH.
"""

import http.client
import io
import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import numpy as np
import openslide
import polars as pl
import psutil
from openslide.deepzoom import DeepZoomGenerator
from playwright.sync_api import sync_playwright

from tests.benchmarks.speed.slides import MARGIN, write_svs
from tests.planted import CANCER, make_prediction
from wsitool.artifacts.header import Header
from wsitool.artifacts.tables import write_table
from wsitool.recipes import Recipe
from wsitool.slides.slide import Slide
from wsitool.viewer.catalog import JPEG_QUALITY, TILE_SIZE

WIDTH, HEIGHT, SLIDE_COUNT, MAP_TILE_SIZE = 100_000, 80_000, 10_000, 256
VIEWPORT_SIZE = {"width": 1920, "height": 1080}
VIEWPORT_TIMING_SCRIPT = """async ([x, y, zoom]) => {
  const start = performance.now();
  view.setCenter(x, y, zoom);
  while (view.canvas.ariaBusy == "true") await new Promise(requestAnimationFrame);
  return (performance.now() - start) / 1000;
}"""
CLICK_TIMING_SCRIPT = """async (selector) => {
  const start = performance.now();
  document.querySelector(selector).click();
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return (performance.now() - start) / 1000;
}"""


def generate_inputs(directory):
    slide = write_svs(
        directory / "large.svs",
        (WIDTH - 2 * MARGIN, HEIGHT - 2 * MARGIN),
        objective=20,
        downsamples=(1, 4, 16, 64),
    )
    rng = np.random.default_rng(0)
    x, y = (
        axis.ravel()
        for axis in np.mgrid[
            0 : WIDTH - MAP_TILE_SIZE : MAP_TILE_SIZE, 0 : HEIGHT - MAP_TILE_SIZE : MAP_TILE_SIZE
        ]
    )
    attention = rng.random(len(x)) + 3 * (np.hypot(x - 30_000, y - 30_000) < 9000)
    rows = pl.DataFrame({"mpp": 0.5, "x": x, "y": y, "size": MAP_TILE_SIZE, "attention": attention})
    header = Header(Slide(slide).info, Recipe(), {"model": "none"}, prediction=CANCER)
    for index in range(SLIDE_COUNT):
        slide_header = replace(header, prediction=make_prediction(rng.random()))
        write_table(directory / f"cohort/s{index}.attention.parquet", rows.head(4), slide_header)
    for name in ("second", "large"):
        write_table(directory / f"{name}.attention.parquet", rows, header)


@contextmanager
def start_viewer(*inputs):
    command = [sys.executable, "-m", "wsitool", "view", *inputs, "--no-browser", "--quiet"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), psutil.Process(process.pid)
        finally:
            process.kill()


@contextmanager
def open_blank_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport=VIEWPORT_SIZE)


def get_cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def get_peak_gigabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e9


def benchmark_viewport_loading(directory):
    """Time the first complete viewport from process start, and then the loading of random views."""
    rng = np.random.default_rng(0)
    with open_blank_page() as page:
        start_time = time.perf_counter()
        with start_viewer(directory / "large.attention.parquet") as (url, server):
            page.goto(url)
            page.wait_for_function("() => view.canvas.ariaBusy == 'false'")
            yield "first full screen, s", time.perf_counter() - start_time
            page.wait_for_function("() => view.map && view.canvas.ariaBusy == 'false'")
            yield "with its map, s", time.perf_counter() - start_time
            yield "the server's CPU-seconds until then", get_cpu_seconds(server)
            views = rng.uniform((20_000, 20_000, -5), (80_000, 60_000, 0), (30, 3))
            durations = [
                page.evaluate(VIEWPORT_TIMING_SCRIPT, [x, y, 2**zoom])
                for x, y, zoom in views.tolist()
            ]
            yield "a new screen, median s", median(durations)
            yield "a new screen, longest s", max(durations)
            yield (
                f"of {len(durations)} screens, within 0.3 s",
                sum(seconds <= 0.3 for seconds in durations),
            )


def benchmark_tiles(directory):
    """Read viewports of 4 × 3 tiles at five levels on two threads, and compare with OpenSlide."""
    rng = np.random.default_rng(0)
    tiles = [
        (level, column + dx, row + dy)
        for level in [0, 1, 2, 3, 4] * 4
        for column, row in [
            rng.integers(np.array([WIDTH, HEIGHT]) // (TILE_SIZE << level) - 4).tolist()
        ]
        for dy, dx in np.ndindex(3, 4)
    ]
    generator = DeepZoomGenerator(
        openslide.OpenSlide(directory / "large.svs"), TILE_SIZE, overlap=0
    )

    def render_with_openslide(tile):
        image = generator.get_tile(generator.level_count - 1 - tile[0], tile[1:])
        image.save(io.BytesIO(), "jpeg", quality=JPEG_QUALITY)

    def fetch_from_viewer(tile, slide=0):
        connection = http.client.HTTPConnection(url_parts.netloc)
        connection.request("GET", "{}{}/tile/{}/{}/{}".format(url_parts.path, slide, *tile))
        assert connection.getresponse().read().startswith(b"\xff\xd8")

    tables = directory / "large.attention.parquet", directory / "second.attention.parquet"
    with start_viewer(*tables) as (url, server), ThreadPoolExecutor(2) as pool:
        url_parts = urlsplit(url)
        readers = [
            ("wsitool", fetch_from_viewer, server),
            ("Deep Zoom", render_with_openslide, psutil.Process()),
        ]
        for name, read_tile, process in readers:
            read_tile((0, 0, 0))
            start_time, initial_cpu_seconds = time.perf_counter(), get_cpu_seconds(process)
            list(pool.map(read_tile, tiles))
            yield f"{name}, tiles/s", len(tiles) / (time.perf_counter() - start_time)
            yield (
                f"{name}, tiles/CPU-second",
                len(tiles) / (get_cpu_seconds(process) - initial_cpu_seconds),
            )
        cache_filling_tiles = [
            (level, *position) for level in (1, 3, 5) for position in np.ndindex(6, 4)
        ]
        cache_filling_tiles += [(1, *position) for position in np.ndindex(10, 8)]
        for slide in (0, 1):
            list(
                pool.map(fetch_from_viewer, cache_filling_tiles, [slide] * len(cache_filling_tiles))
            )
        yield "peak memory with the tiles of two slides cached, GB", get_peak_gigabytes(server)


def benchmark_index(directory):
    with open_blank_page() as page:
        start_time = time.perf_counter()
        with start_viewer(directory / "cohort") as (url, server):
            page.goto(url, timeout=0)
            page.wait_for_selector("tbody a")
            yield "from the command to the list, s", time.perf_counter() - start_time
            yield "the server's CPU-seconds until then", get_cpu_seconds(server)
            assert len(json.loads(page.text_content("#cohort"))["slides"]) == SLIDE_COUNT
            start_time = time.perf_counter()
            page.reload()
            page.wait_for_selector("tbody a")
            yield "loading the list again, s", time.perf_counter() - start_time
            yield "sorting it, s", page.evaluate(CLICK_TIMING_SCRIPT, "th.number")


def main(directory, *names):
    directory = Path(directory).absolute()
    benchmarks = {
        "screens": benchmark_viewport_loading,
        "tiles": benchmark_tiles,
        "index": benchmark_index,
    }
    if not (directory / "large.attention.parquet").exists():
        generate_inputs(directory)
    for name in names or benchmarks:
        for title, value in benchmarks[name](directory):
            print(f"{name}: {title}: {value:.3g}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
