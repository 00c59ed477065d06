import numpy as np
import pytest
import shapely.ops
from hypothesis import given
from hypothesis import strategies as st

from wsitool.slides.identity import Box, SlideInfo
from wsitool.tissue.class_map import FIRST_CLASS_CODE, UNCLASSIFIED_CODE, build_class_map
from wsitool.tissue.cores import measure_cores
from wsitool.tissue.grid import TileGrid

SLIDE = SlideInfo("s", None, "", 1.0, 4000, 2000, Box(0, 0, 4000, 2000), False)
CELL_MM = 0.02


def make_grid(size, stride, width=4000):
    y, x = np.mgrid[0 : 2000 - size + 1 : stride, 0 : width - size + 1 : stride].reshape(2, -1)
    return TileGrid(1.0, size, np.stack([x, y], 1), np.ones(len(x), np.float32))


def measure_class_area(class_map, code):
    return np.count_nonzero(class_map.codes == code) * class_map.cell_size**2


@given(st.integers(100, 300), st.sampled_from([0, 0.125, 0.5]))
def test_areas_do_not_depend_on_tile_size_or_overlap(size, overlap):
    grid, mask = make_grid(size, round(size * (1 - overlap))), np.zeros((250, 500), bool)
    mask[40:200, 30:470] = True  # 3520 × 1280 pixels, of which 1260 columns are lesion
    lesion_fractions = ((1500 - grid.coordinates[:, 0]) / size).clip(0, 1)
    class_map, _ = build_class_map(
        grid, np.stack([1 - lesion_fractions, lesion_fractions], 1), mask, SLIDE
    )
    areas = [measure_class_area(class_map, FIRST_CLASS_CODE + index) for index in range(2)]
    assert sum(areas) == pytest.approx(3520 * 1280, 0.02)
    assert areas[1] == pytest.approx(1260 * 1280, abs=0.6 * size * 1280)


def test_isolated_tile_keeps_most_of_its_area():
    grid = make_grid(200, 200)
    lesion_fractions = (grid.coordinates == 1000).all(1).astype(float)
    class_map, _ = build_class_map(
        grid, np.stack([1 - lesion_fractions, lesion_fractions], 1), None, SLIDE
    )
    assert 0.8 < measure_class_area(class_map, FIRST_CLASS_CODE + 1) / 200**2 <= 1


def test_tissue_beyond_one_tile_width_has_no_class():
    grid = make_grid(200, 200)
    grid = grid.select_tiles(np.isin(grid.coordinates[:, 0], [0, 3800]))
    mask = np.ones((250, 500), bool)
    class_map, _ = build_class_map(grid, np.ones((20, 1)), mask, SLIDE)
    assert measure_class_area(class_map, FIRST_CLASS_CODE) == 2 * 400 * 2000
    assert measure_class_area(class_map, UNCLASSIFIED_CODE) == 3200 * 2000


def test_tissue_fractions_replace_a_missing_mask():
    grid = make_grid(200, 100)
    grid = grid._replace(tissue_fractions=grid.tissue_fractions / 4)
    class_map, tissue = build_class_map(grid, np.ones((len(grid.coordinates), 1)), None, SLIDE)
    assert tissue.sum() * class_map.cell_size**2 == pytest.approx(4000 * 2000 / 4)


def draw_band(line, width=0.8):
    """Rasterize a band around `line`, in mm, on a slide of 12 × 12 mm."""
    y, x = (np.mgrid[:600, :600] + 0.5) * CELL_MM
    return shapely.contains_xy(line.buffer(width / 2, cap_style="flat"), x, y)


def make_arc(radius, start, end):
    angles = np.linspace(start, end, 100)
    return shapely.LineString(6 + radius * np.stack([np.cos(angles), np.sin(angles)], 1))


@pytest.mark.parametrize(
    "line",
    [
        shapely.LineString([(1, 1), (1, 3.8)]),
        shapely.LineString([(1, 1), (11, 5)]),
        make_arc(5, 0.2, 2.6),
        make_arc(3, 0, 4.5),
    ],
    ids=["short", "oblique", "curved", "horseshoe"],
)
def test_lengths_follow_the_centerline_and_skip_benign_gaps(line):
    foci = [
        shapely.ops.substring(line, *ends, normalized=True) for ends in ((0.1, 0.3), (0.6, 0.9))
    ]
    tissue = draw_band(line)
    tumor = tissue & (draw_band(foci[0]) | draw_band(foci[1], 0.3))
    (core,) = measure_cores(tissue, tumor, CELL_MM)
    assert core.length_mm == pytest.approx(line.length, 0.04)
    assert core.tumor_length_mm == pytest.approx(line.length / 2, 0.08)


def test_cores_are_measured_separately_and_across_small_gaps():
    left, right = (draw_band(shapely.LineString([(x, 1), (x, x + 5)])) for x in (2, 4))
    left[200:205] = False
    fragment = draw_band(shapely.LineString([(9, 9), (9, 9.2)]), 0.2)
    cores = measure_cores(left | right | fragment, right, CELL_MM)
    assert np.ravel([core[:2] for core in cores]) == pytest.approx([6, 0, 8, 8], abs=0.1)
