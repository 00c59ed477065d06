from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsitool.errors import InputError, UsageError
from wsitool.recipes import TilingRecipe
from wsitool.slides.identity import Box, SlideInfo
from wsitool.tissue.grid import build_tile_grids, compute_footprint, find_related_tiles


def make_slide_info(width, height, mpp=0.5, bounds=None):
    return SlideInfo(
        "s", Path(), "", mpp, width, height, Box(*bounds or (0, 0, width, height)), False
    )


@pytest.mark.parametrize(
    ("slide_mpp", "expected"),
    [(0.5, 256), (0.5026, 256), (0.2495, 512), (0.4862, 263), (0.265, 483), (0.55, 233)],
)
def test_footprint_snaps_only_within_two_percent(slide_mpp, expected):
    assert compute_footprint(256, 0.5, slide_mpp) == expected


def test_error_for_coarse_slide_names_both_resolutions():
    with pytest.raises(InputError, match=r"29 mpp, too coarse for tiles at 0\.5"):
        compute_footprint(256, 0.5, 29.0)


def test_non_integer_scale_ratio_is_rejected():
    with pytest.raises(UsageError, match="not a whole multiple"):
        TilingRecipe(scales=(0.5, 1.25))


@given(
    mpp=st.floats(0.2, 0.6),
    overlap=st.sampled_from([0, 0.125, 0.5]),
    factor=st.integers(2, 5),
    origin=st.tuples(st.integers(0, 60), st.integers(0, 60)),
    seed=st.integers(0, 99),
)
def test_grids_match_brute_force_geometry(mpp, overlap, factor, origin, seed):
    mask = np.random.default_rng(seed).random((30, 40)) < 0.4
    slide = make_slide_info(280, 210, mpp, (*origin, 280 - origin[0], 210 - origin[1]))
    recipe = TilingRecipe((0.5, 0.5 * factor), 16, overlap, min_tissue=0.35)
    fine, coarse = build_tile_grids(mask, slide, recipe)

    full_mask = mask.repeat(7, 0).repeat(7, 1)
    for grid in (fine, coarse):
        areas = [full_mask[y : y + grid.size, x : x + grid.size].sum() for x, y in grid.coordinates]
        np.testing.assert_allclose(grid.tissue_fractions, np.divide(areas, grid.size**2), atol=1e-4)
        assert grid.coordinates.tolist() == sorted(
            grid.coordinates.tolist(), key=lambda xy: xy[::-1]
        )
    assert fine.tissue_fractions.min() >= np.float32(0.35)
    assert coarse.size == factor * fine.size
    assert not ((fine.coordinates - origin) % round(fine.size * (1 - overlap))).any()

    offsets = fine.coordinates[:, None] - coarse.coordinates
    is_inside = ((offsets >= 0) & (offsets + fine.size <= coarse.size)).all(axis=2)
    assert is_inside.any(axis=0).all()
    assert (is_inside.sum(axis=1) >= 1 if overlap else is_inside.sum(axis=1) == 1).all()

    (single_grid,) = build_tile_grids(mask, slide, recipe.restrict_scales([0.5]))
    np.testing.assert_array_equal(single_grid.coordinates, fine.coordinates)


def test_tiles_cover_tissue_up_to_slide_edge():
    (grid,) = build_tile_grids(
        np.ones((10, 10), bool), make_slide_info(100, 70), TilingRecipe((0.5,), 32, 0, 0)
    )
    assert (grid.tissue_fractions * 32**2).sum() == pytest.approx(100 * 70, rel=1e-3)


def test_narrow_biopsy_has_coarse_tiles():
    mask = np.zeros((400, 400), bool)
    mask[:, 80:90] = True  # 80 µm wide; a coarse tile is 598 µm wide
    fine, coarse = build_tile_grids(mask, make_slide_info(6400, 6400), TilingRecipe())
    assert (len(fine.coordinates), len(coarse.coordinates)) == (21, 6)
    assert coarse.tissue_fractions.max() < 0.25


def test_mask_below_min_tissue_is_rejected():
    mask = np.zeros((100, 100), bool)
    mask[5, 5] = True
    with pytest.raises(InputError, match="lower --min-tissue"):
        build_tile_grids(mask, make_slide_info(1600, 1600), TilingRecipe())


def test_oversized_grid_is_rejected():
    mask, slide = np.ones((100, 100), bool), make_slide_info(200_000, 200_000)
    with pytest.raises(InputError, match="over the limit"):
        build_tile_grids(mask, slide, TilingRecipe((0.5,), size=16))


@given(overlap=st.sampled_from([0, 0.125, 0.5]), index=st.integers(0, 10_000))
def test_tile_is_related_to_exactly_one_containing_parent(overlap, index):
    slide = make_slide_info(3000, 2000, bounds=(137, 59, 2500, 1800))
    recipe = TilingRecipe((0.5, 1.5), 64, overlap)
    fine, coarse = build_tile_grids(np.ones((20, 30), bool), slide, recipe)
    child = fine.select_tiles([index % len(fine.coordinates)])
    parent = coarse.select_tiles(find_related_tiles(coarse, child, slide, recipe))
    (offset,) = child.coordinates - parent.coordinates
    assert offset.min() >= 0
    assert offset.max() <= coarse.size - fine.size
    children = fine.select_tiles(find_related_tiles(fine, parent, slide, recipe))
    siblings = children.coordinates.tolist()
    assert child.coordinates[0].tolist() in siblings
    assert len(siblings) <= 9
