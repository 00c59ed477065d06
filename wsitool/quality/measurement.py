"""Quality metrics of one slide, from its overview and from a sample of full-resolution tiles."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsitool.artifacts.tensors import Features
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.tile_reader import TileReader, TileReadSpec
from wsitool.quality.coverslip import find_coverslip_edge
from wsitool.quality.folds import find_folds
from wsitool.quality.overlay import draw_quality_overlay
from wsitool.quality.record import SlideQuality
from wsitool.quality.second_stain import find_second_stain
from wsitool.quality.signature import compute_signature
from wsitool.recipes import TilingRecipe
from wsitool.slides.level import Pixels
from wsitool.tissue.appearance import MIN_FOREGROUND_DENSITY
from wsitool.tissue.background import compute_optical_density, estimate_background_color
from wsitool.tissue.grid import build_tile_grids
from wsitool.tissue.morphology import ConnectedComponents, FloatImage, close_mask, count_pixels
from wsitool.tissue.sharpness import MIN_SHARPNESS, SHARPNESS_MPP, compute_sharpness

SAMPLE_TILE_COUNT, TILE_SIZE = 64, 256
MAX_FOCUS_MPP = 1.1  # sharpness is not measured at a coarser scale, where blur is not visible
MAX_INK_GAP_UM = 1500.0  # ink in a gap of the mask up to this width is assumed to cover tissue
MIN_FRAGMENT_MM2 = 0.05


class QualityMeasurement(NamedTuple):
    quality: SlideQuality
    signature: NDArray[np.int8]
    overlay: Image.Image


def measure_quality(slide: SlideData) -> QualityMeasurement:
    grid, tiles = _sample_tiles(slide)
    image, (mask, ink, mask_warning), info = slide.overview, slide.tissue, slide.info
    mpp = info.mpp * info.width / slide.mask_frame[0][1]
    pixel_mm2, background_color = (mpp / 1000) ** 2, estimate_background_color(image)
    edge = find_coverslip_edge(image, mask, background_color, mpp)
    second_stain = find_second_stain(image, mask, ink, background_color, mpp)
    ink = ink & ~edge.mask  # a dark coverslip edge can resemble a black pen stroke
    inked_tissue = ink & close_mask(mask, MAX_INK_GAP_UM / 2 / mpp)
    folds = find_folds(image, mask & ~edge.mask, background_color, mpp)
    stain_color, stain_strength = measure_stain(tiles, background_color) or (None, None)
    has_detail = grid.mpp <= MAX_FOCUS_MPP
    tile_sharpness = np.array([compute_sharpness(tile) if has_detail else np.nan for tile in tiles])
    sharpness = tile_sharpness[np.isfinite(tile_sharpness)]
    fragment_areas = ConnectedComponents(mask).areas * pixel_mm2
    quality = SlideQuality(
        scanner=slide.image.pyramid.vendor,
        tissue_mm2=round(count_pixels(mask) * pixel_mm2, 4),
        fragments=max(1, int((fragment_areas >= MIN_FRAGMENT_MM2).sum())),
        ink=round(count_pixels(inked_tissue) / count_pixels(mask | inked_tissue), 4),
        ink_mm2=round(count_pixels(ink) * pixel_mm2, 4),
        blurred=round(float(np.mean(sharpness < MIN_SHARPNESS)), 4) if len(sharpness) else None,
        sharpness=round(float(np.median(sharpness)), 4) if len(sharpness) else None,
        folded=round(count_pixels(folds) / count_pixels(mask), 4),
        stain_colour=stain_color,
        stain_strength=stain_strength,
        mask_doubt=mask_warning.score,
        damaged_tiles=sum(slide.damage.values()),
        coverslip_edge_mm=round(edge.crossing_mm, 4),
        second_stain_mm2=round(count_pixels(second_stain) * pixel_mm2, 4),
    )
    centers = grid.coordinates[tile_sharpness < MIN_SHARPNESS] + grid.size / 2
    relative_centers = (centers - info.bounds[:2]) / info.bounds[2:]
    masks = {"tissue": mask, "ink": ink, "fold": folds}
    masks |= {"coverslip edge": edge.mask, "second stain": second_stain}
    overlay = draw_quality_overlay(image, masks, relative_centers)
    return QualityMeasurement(quality, compute_signature(image, mask), overlay)


def measure_stain(tiles: Pixels, background_color: FloatImage) -> tuple[str, float] | None:
    """Return the tissue's mean color on white as "#rrggbb", and its mean optical density.

    `tiles` is RGB [n, height, width, 3]. Return None if it contains only background.
    """
    density = np.stack(compute_optical_density(np.concatenate(tiles)[::3, ::3], background_color))
    is_foreground = density.max(axis=0) > MIN_FOREGROUND_DENSITY
    if not is_foreground.any():
        return None
    mean_density = density[:, is_foreground].mean(axis=1).clip(0)
    color = bytes((255 * np.exp(-mean_density)).round().astype(np.uint8))
    return f"#{color.hex()}", round(float(mean_density.mean()), 4)


def _sample_tiles(slide: SlideData) -> Features:
    """Read a deterministic random sample of the tissue's tiles, excluding damaged ones."""
    tiling = TilingRecipe((max(SHARPNESS_MPP, slide.info.mpp),), TILE_SIZE, min_tissue=0)
    (grid,) = build_tile_grids(slide.compute_mask(), slide.info, tiling)
    indices = np.flatnonzero(grid.tissue_fractions >= grid.tissue_fractions.max() / 2)
    indices = np.random.default_rng(0).permutation(indices)[:SAMPLE_TILE_COUNT]
    grid = grid.select_tiles(np.sort(indices))
    level = slide.image.select_level(grid.size / TILE_SIZE)
    spec = TileReadSpec(grid.size, TILE_SIZE, level, "bilinear", normalizer=None)
    reader = TileReader(slide.image, grid, spec, max_damaged_fraction=1)
    tiles = np.stack([reader(index) for index in range(len(indices))])
    return slide.drop_damaged_tiles(grid, reader, tiles)
