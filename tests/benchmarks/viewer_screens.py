"""Benchmark how long the viewer takes to fill a new screen of 1920 × 1080 on real slides.

    python -m tests.benchmarks.viewer_screens SLIDE...

Each screen is centered on tissue. A `jump` goes to a random point at 2.5× to 20×, with the caches
of the browser and the server emptied. A `move` is the next step of a random walk that pans by a
screen or zooms by a factor of 2, and counts only if it loads tiles. Chromium must be on the PATH.
"""

import sys
from pathlib import Path

import numpy as np

from tests.benchmarks.viewer import (
    VIEWPORT_TIMING_SCRIPT,
    get_cpu_seconds,
    open_blank_page,
    start_viewer,
)
from wsitool.slides.slide import Slide

SCREEN_COUNT, MIN_ZOOM = 40, 1 / 8
WALK_LENGTH = 8  # steps, after which a walk starts again from a jump
OVERVIEW_DOWNSAMPLE, MIN_TISSUE_CHROMA = 64, 30
CLEAR_CACHES_SCRIPT = """async () => {
  const { loadedTiles, overviewTile } = view.tileCache;
  for (const name of loadedTiles.keys()) if (name != overviewTile.name) loadedTiles.delete(name);
  await fetch("close", { method: "POST" });
  await fetch("outlines");
}"""
TILE_COUNT_SCRIPT = "view.tileCache.loadedTiles.size"


def find_tissue_points(path):
    """Return [n, 2] x and y of points on tissue, in level-0 pixels."""
    with Slide(path) as slide:
        size = slide.width // OVERVIEW_DOWNSAMPLE, slide.height // OVERVIEW_DOWNSAMPLE
        overview = slide.read_overview(slide.info.bounds, size)
    is_tissue = np.ptp(overview, axis=2) > MIN_TISSUE_CHROMA
    return (np.argwhere(is_tissue)[:, ::-1] + 0.5) * OVERVIEW_DOWNSAMPLE


def choose_next_view(rng, points, center, zoom, screen_size):
    """Zoom in or out, or pan by one screen and then to the nearest of `points`."""
    if rng.random() < 0.5:
        return center, float(np.clip(zoom * rng.choice([0.5, 2]), MIN_ZOOM, 1))
    target = center + rng.choice([(1, 0), (-1, 0), (0, 1), (0, -1)]) * screen_size / zoom
    return points[np.abs(points - target).sum(1).argmin()], zoom


def measure_screens(page, server, points):
    """Return the seconds and the server's CPU-seconds of each screen, by kind of navigation."""

    def show_screen():
        cpu_seconds = get_cpu_seconds(server)
        seconds = page.evaluate(VIEWPORT_TIMING_SCRIPT, [*center.tolist(), zoom])
        return seconds, get_cpu_seconds(server) - cpu_seconds

    rng, jumps, moves = np.random.default_rng(0), [], []
    screen_size = np.array(page.evaluate("[view.width, view.height]"))
    for _ in range(SCREEN_COUNT):
        center, zoom = rng.choice(points), MIN_ZOOM ** rng.random()
        page.evaluate(CLEAR_CACHES_SCRIPT)
        jumps.append(show_screen())
        for _ in range(WALK_LENGTH if len(moves) < SCREEN_COUNT else 0):
            center, zoom = choose_next_view(rng, points, center, zoom, screen_size)
            tile_count, timing = page.evaluate(TILE_COUNT_SCRIPT), show_screen()
            if page.evaluate(TILE_COUNT_SCRIPT) > tile_count:
                moves.append(timing)
    return {"jump": jumps, "move": moves}


def main(*paths):
    with open_blank_page() as page:
        for path in map(Path, paths):
            points = find_tissue_points(path)
            with start_viewer(path) as (url, server):
                page.goto(url)
                page.wait_for_function("() => view.canvas.ariaBusy == 'false'")
                for kind, timings in measure_screens(page, server, points).items():
                    seconds, cpu_seconds = np.transpose(timings)
                    median, percentile = np.quantile(seconds, [0.5, 0.95], method="inverted_cdf")
                    print(
                        f"{path.name}, {len(seconds)} {kind}s: median {median:.2f} s, 95% within "
                        f"{percentile:.2f} s; server {cpu_seconds.mean():.2f} CPU-s a screen",
                        flush=True,
                    )


if __name__ == "__main__":
    main(*sys.argv[1:])
