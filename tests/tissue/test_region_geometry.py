import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.microarrays import MPP, PITCH, RADIUS, compute_core_centers, draw_disks
from wsitool.tissue.fragments import label_fragments
from wsitool.tissue.microarray import IrregularGridError, fit_microarray, format_position
from wsitool.tissue.round_cores import find_round_cores


def find_microarray(mask, mpp):
    return fit_microarray(find_round_cores(mask, mpp))


def get_names_at(microarray, centers):
    return [microarray.names[microarray.labels[y, x] - 1] for x, y in centers]


def test_crumbs_join_nearest_fragment():
    mask = np.zeros((500, 900), bool)
    mask[20:400, 50:150] = mask[40:420, 300:400] = True  # two needle cores
    mask[410:440, 50:150] = True  # a piece of the first core, 0.08 mm away
    mask[450:490, 330:380] = True  # a crumb, 0.24 mm from the second core
    mask[5:15, 880:890] = True  # a distant speck
    mask[300:350, 700:750] = True  # a small but distant specimen
    labels = label_fragments(mask, MPP)
    assert np.array_equal(labels > 0, mask)
    rows, columns = [100, 420, 100, 470, 320, 10], [100, 100, 350, 350, 720, 885]
    assert labels[rows, columns].tolist() == [1, 1, 2, 2, 3, 3]


def test_fragments_are_numbered_in_reading_order():
    centers = [(60, 70), (200, 50), (340, 65), (60, 220), (200, 205)]
    labels = label_fragments(draw_disks((300, 400), centers), MPP)
    assert [labels[y, x] for x, y in centers] == [1, 2, 3, 4, 5]


def test_empty_mask_has_no_fragments():
    assert not label_fragments(np.zeros((5, 5), bool), MPP).any()


@settings(max_examples=12)
@given(st.integers(0, 1000), st.floats(-15, 15))
def test_rotated_array_with_missing_cores_gets_true_positions(seed, degrees):
    all_names = list(compute_core_centers(missing=())[0])
    missing = np.random.default_rng(seed).choice(all_names, 9, replace=False).tolist()
    centers, shape = compute_core_centers(missing=missing, degrees=degrees, seed=seed, jitter=10)
    microarray = find_microarray(mask := draw_disks(shape, centers.values()), MPP)
    assert microarray.names == get_names_at(microarray, centers.values()) == list(centers)
    assert np.array_equal(microarray.labels > 0, mask)


def test_broken_core_is_one_region():
    centers, shape = compute_core_centers()
    mask, (x, y) = draw_disks(shape, centers.values()), centers["D5"]
    mask[y - RADIUS : y + RADIUS + 1, x - 14 : x + 14] = False
    microarray = find_microarray(mask, MPP)
    assert microarray.names == list(centers)
    assert get_names_at(microarray, [(x - 25, y), (x + 25, y)]) == ["D5", "D5"]


def test_touching_cores_are_cut_apart():
    centers, shape = compute_core_centers()
    mask = draw_disks(shape, [*centers.values(), (centers["D5"] + centers["D6"]) / 2])
    microarray = find_microarray(mask, MPP)
    assert get_names_at(microarray, centers.values()) == list(centers)
    assert "Touching cores were cut apart: D5, D6" in microarray.notes


def test_displaced_core_that_touches_neighbor_keeps_position():
    centers, shape = compute_core_centers((4, 5), missing=(), degrees=0, jitter=0)
    centers["A3"] += (0, int(0.4 * PITCH))
    microarray = find_microarray(draw_disks(shape, centers.values()), MPP)
    assert microarray.names == get_names_at(microarray, centers.values()) == list(centers)


@pytest.mark.parametrize("radius", [52, 55, 58])
def test_dense_array_gets_true_positions(radius):
    centers, shape = compute_core_centers((4, 5), missing=["B2"], jitter=3)
    microarray = find_microarray(draw_disks(shape, centers.values(), radius), MPP)
    assert microarray.names == get_names_at(microarray, centers.values()) == list(centers)


def test_touching_first_row_does_not_shift_names():
    centers, shape = compute_core_centers((4, 5), missing=())
    mask = draw_disks(shape, centers.values()) | draw_disks(shape, [*centers.values()][:5], 60)
    assert get_names_at(find_microarray(mask, MPP), centers.values()) == list(centers)


@pytest.mark.parametrize(
    ("grid_shape", "missing"),
    [
        ((4, 6), [row + column for row in "ABCD" for column in "24"]),
        ((1, 8), ["A3"]),
        ((8, 1), ["C1"]),
    ],
)
def test_sparse_array_gets_true_positions(grid_shape, missing):
    centers, shape = compute_core_centers(grid_shape, missing)
    microarray = find_microarray(draw_disks(shape, centers.values()), MPP)
    assert get_names_at(microarray, centers.values()) == list(centers)


def test_close_cores_without_grid_stay_separate():
    centers, shape = compute_core_centers((4, 5), missing=(), degrees=30)
    mask, (x, y) = draw_disks(shape, centers.values(), 46), centers["B2"]
    mask[y - 46 : y + 47, x - 2 : x + 3] = False  # a crack
    cores = find_round_cores(mask, MPP)
    with pytest.raises(IrregularGridError, match="no grid within 20°"):
        fit_microarray(cores)
    labels = cores.label_cores()
    assert sorted(labels[y, x + 20] for x, y in centers.values()) == list(range(1, 21))
    assert labels[y, x - 20] == labels[y, x + 20]


def test_orientation_marker_does_not_shift_names():
    centers, shape = compute_core_centers(degrees=0)
    marker = centers["B1"] - (PITCH, 0)
    microarray = find_microarray(draw_disks(shape, [*centers.values(), marker]), MPP)
    assert get_names_at(microarray, [*centers.values(), marker]) == [*centers, "extra1"]
    assert "outside the grid is named extra1" in microarray.notes[-1]


def test_empty_inner_row_is_counted_and_reported():
    centers, shape = compute_core_centers(missing=[f"C{column}" for column in range(1, 11)])
    microarray = find_microarray(draw_disks(shape, centers.values()), MPP)
    assert microarray.names == list(centers)
    assert "An empty row or column" in microarray.notes[-1]


def test_sectors_off_common_grid_get_no_positions():
    centers, shape = compute_core_centers(missing=(), degrees=0)
    shifted = [(x + PITCH / 2 * (int(name[1:]) > 5), y) for name, (x, y) in centers.items()]
    with pytest.raises(IrregularGridError, match="only 30 of 60"):
        find_microarray(draw_disks(shape, shifted), MPP)


def test_needle_cores_are_not_microarray():
    mask = np.zeros((700, 500), bool)
    for row, column in np.ndindex(2, 4):
        mask[20 + 340 * row :, 30 + 110 * column :][:300, :60] = True
    assert find_round_cores(mask, MPP) is None


def test_rows_after_z_have_two_letters():
    assert [format_position(row, 0) for row in (0, 25, 26, 52)] == ["A1", "Z1", "AA1", "BA1"]
