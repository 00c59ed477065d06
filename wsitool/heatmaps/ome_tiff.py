"""A heatmap as a pyramidal OME-TIFF of the region that QuPath shows, written tile by tile."""

import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from wsitool.artifacts.header import METADATA_KEY
from wsitool.heatmaps.renderer import HeatmapRenderer
from wsitool.heatmaps.viewport import Viewport
from wsitool.slides.identity import Box
from wsitool.slides.level import Pixels
from wsitool.slides.qupath_frame import get_qupath_frame
from wsitool.utils.parallel import map_with_prefetch
from wsitool.utils.progress import Progress, ProgressCallback

TILE_SIZE = 512  # pixels
LEVEL_RATIO = 4  # the downsample factor between consecutive levels
BUFFER_BYTES = 32 << 20  # the memory limit for tiles that are queued for compression


def write_ome_tiff(
    renderer: HeatmapRenderer,
    path: Path,
    metadata: dict[str, str],
    mpp: float | None,
    workers: int,
    progress: Progress,
) -> None:
    """Write the heatmap at `mpp`, or at the slide's resolution if `mpp` is None or finer."""
    slide = renderer.header.slide
    frame = get_qupath_frame(slide)
    downsamples = [max(1, (mpp or 0) / slide.mpp)]
    while max(frame[2:]) / downsamples[-1] > TILE_SIZE:
        downsamples.append(downsamples[-1] * LEVEL_RATIO)
    sizes = [[max(1, round(length / factor)) for length in frame[2:]] for factor in downsamples]
    ome_metadata: Any = {"Description": metadata[METADATA_KEY], "Plane": {}}
    for axis, start, extent, size in zip("XY", frame[:2], frame[2:], sizes[0], strict=True):
        ome_metadata |= {
            f"PhysicalSize{axis}": slide.mpp * extent / size,
            f"PhysicalSize{axis}Unit": "µm",
        }
        ome_metadata["Plane"] |= {
            f"Position{axis}": [slide.mpp * start],
            f"Position{axis}Unit": ["µm"],
        }
    level_options: Any = {"subifds": len(sizes) - 1, "metadata": ome_metadata}
    tile_count = sum(math.prod(math.ceil(length / TILE_SIZE) for length in size) for size in sizes)
    with (
        tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff,
        progress.task(slide.id, tile_count, "tiles") as advance,
    ):
        for width, height in sizes:
            pixels_per_cm = 1e4 / slide.mpp * width / frame.width
            tiff.write(
                _render_tiles(renderer, Viewport(frame, (width, height)), workers, advance),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(TILE_SIZE, TILE_SIZE),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": 85},
                resolution=(pixels_per_cm, pixels_per_cm),
                resolutionunit="CENTIMETER",
                maxworkers=workers,
                buffersize=BUFFER_BYTES,
                **level_options,
            )
            level_options = {"subfiletype": 1, "metadata": None}  # a reduced-resolution image


def _render_tiles(
    renderer: HeatmapRenderer, level: Viewport, workers: int, advance: ProgressCallback
) -> Iterator[Pixels]:
    """Yield the tiles of one pyramid level in row-major order."""
    frame, (level_width, level_height) = level
    x_scale, y_scale = frame.width / level_width, frame.height / level_height

    def render_tile(corner: tuple[int, int]) -> Pixels:
        top, left = corner
        width, height = min(TILE_SIZE, level_width - left), min(TILE_SIZE, level_height - top)
        x, y = frame.x + left * x_scale, frame.y + top * y_scale
        viewport = Viewport(Box(x, y, width * x_scale, height * y_scale), (width, height))
        image = renderer.blend_overlay(renderer.read_image(viewport), viewport)
        return np.asarray(renderer.draw_lesion_contours(image, viewport))

    corners = product(range(0, level_height, TILE_SIZE), range(0, level_width, TILE_SIZE))
    for tile in map_with_prefetch(render_tile, corners, workers):
        advance(1)
        yield tile
