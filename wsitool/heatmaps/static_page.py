"""A slide's page as one HTML file, with as many embedded tiles as fit in an e-mail attachment."""

import base64
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from wsitool.heatmaps.attention_map import AttentionMap
from wsitool.heatmaps.deep_zoom import DeepZoomGrid, DeepZoomTile
from wsitool.heatmaps.renderer import HeatmapRenderer
from wsitool.heatmaps.slide_page import SlidePage
from wsitool.heatmaps.viewport import filter_selected_tiles
from wsitool.utils.parallel import map_with_prefetch

MAX_EMBEDDED_BYTES = 14_500_000  # after base64 encoding, so that the page stays under 15 MB
MAX_VALUES_BYTES = 1_000_000  # a larger table of tile values is omitted
TILE_SIZE, JPEG_QUALITY = 256, 70  # small tiles include little background around a narrow core
MAX_SLIDE_OVERVIEW_PIXELS, MAX_TISSUE_OVERVIEW_PIXELS = 1_500_000, 6_000_000
DETAIL_MPP = 0.55  # 20× resolves nuclei, and covers four times the area of 40× in the same bytes


def write_static_page(
    renderer: HeatmapRenderer, path: Path, metadata: dict[str, str], workers: int
) -> None:
    header, attention_map = renderer.header, renderer.attention_map
    grid = DeepZoomGrid(header.slide.bounds, TILE_SIZE, JPEG_QUALITY)
    outlined_tiles = filter_selected_tiles(attention_map.tiles)
    page = SlidePage(header, renderer.slide, grid, [renderer], outlined_tiles, renderer.lesions)

    def encode_resource(name: str) -> tuple[str, str]:
        resource = page.render_resource(name)
        assert resource is not None
        content = base64.b64encode(resource.content).decode()
        return name, f"data:{resource.media_type};base64,{content}"

    names = ["outlines", "map/0", "map/0/layer", "map/0/mask", "map/0/colorbar", "map/0/values"]
    names += (f"map/0/top/{rank}" for rank in range(len(renderer.top_tile_images)))
    data_uris = dict(map(encode_resource, names))
    if len(data_uris["map/0/values"]) > MAX_VALUES_BYTES:
        del data_uris["map/0/values"]
    free_bytes = MAX_EMBEDDED_BYTES - sum(map(len, data_uris.values()))
    tiles = _prioritize_tiles(attention_map, grid, header.slide.mpp) if renderer.slide else ()
    tile_names = dict.fromkeys(tile.name for tile in tiles)
    with closing(map_with_prefetch(encode_resource, tile_names, workers)) as encoded_tiles:
        for name, data_uri in encoded_tiles:
            if (free_bytes := free_bytes - len(name) - len(data_uri)) < 0:
                break
            data_uris[name] = data_uri
    path.write_bytes(page.render_html(metadata, data_uris))


def _prioritize_tiles(
    attention_map: AttentionMap, grid: DeepZoomGrid, mpp: float
) -> Iterator[DeepZoomTile]:
    """Yield Deep Zoom tiles in order of priority for embedding in the page.

    First comes an overview of the slide, then a finer overview of the tissue, and then
    high-resolution tiles in descending order of the map's magnitude.
    """
    coordinates, size = attention_map.coordinates, attention_map.tile_size
    detail_level = min(grid.max_level, max(0, math.floor(math.log2(DETAIL_MPP / mpp))))
    for level in range(grid.max_level, detail_level - 1, -1):
        tiles = grid.list_tiles(level)
        if len(tiles) * TILE_SIZE**2 > MAX_SLIDE_OVERVIEW_PIXELS:
            tiles = grid.find_tiles(coordinates, size, level)
        if len(tiles) * TILE_SIZE**2 > MAX_TISSUE_OVERVIEW_PIXELS:
            break
        yield from tiles
    magnitudes = np.abs(attention_map.values - (0.5 if attention_map.is_signed else 0))
    order = np.append(attention_map.top_indices, np.argsort(-magnitudes, kind="stable"))
    yield from grid.find_tiles(coordinates[order], size, detail_level)
    if detail_level:  # add hot tiles at level 0; they fit the size limit only for a small slide
        yield from grid.find_tiles(coordinates[order[attention_map.is_hot[order]]], size, 0)
