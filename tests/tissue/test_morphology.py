import numpy as np
import pytest
from scipy import ndimage
from skimage.morphology import remove_small_objects

from wsitool.tissue.morphology import (
    ConnectedComponents,
    close_mask,
    dilate_mask,
    erode_mask,
    open_mask,
    remove_small_components,
)


@pytest.mark.parametrize("max_area", [0, 1, 4.5, 30])
def test_remove_small_components_matches_scikit_image(max_area):
    mask = np.random.default_rng(0).random((60, 80)) < 0.5
    expected = remove_small_objects(mask, max_size=int(max_area))
    assert (remove_small_components(mask, max_area) == expected).all()


@pytest.mark.parametrize("radius", [1, 3, 9, 31, 125])
def test_dilation_approximates_disk(radius):
    mask = np.zeros((301, 333), bool)
    mask[150, 160] = mask[0, 7] = True
    distance = ndimage.distance_transform_edt(~mask)
    assert dilate_mask(mask, radius)[distance <= 0.7 * radius].all()
    assert not dilate_mask(mask, radius)[distance > 1.3 * radius].any()


def make_random_mask(seed):
    """Return a mask with blobs or noise in a random rectangle.

    Most of the mask widths are near a multiple of 64, the number of pixels in a packed word.
    """
    rng = np.random.default_rng(seed)
    mask = np.zeros((rng.integers(1, 60), rng.choice([1, 63, 64, 65, 128, 190])), bool)
    blobs = ndimage.uniform_filter(rng.random(mask.shape), rng.choice([1, 9])) > 0.49
    window = tuple(slice(*sorted(rng.integers(-9, length + 9, 2).clip(0))) for length in mask.shape)
    mask[window] = blobs[window]
    return mask


def dilate_with_scipy(mask, radius):
    for iteration in range(radius):
        structure = ndimage.generate_binary_structure(2, 1 + (iteration < round(0.41 * radius)))
        mask = ndimage.binary_dilation(mask, structure)
    return mask


@pytest.mark.parametrize("radius", [1, 2, 7])
def test_morphology_matches_scipy(radius):
    for mask in map(make_random_mask, range(40)):
        dilated, eroded = dilate_with_scipy(mask, radius), ~dilate_with_scipy(~mask, radius)
        assert np.array_equal(dilate_mask(mask, radius), dilated)
        assert np.array_equal(erode_mask(mask, radius), eroded)
        assert np.array_equal(open_mask(mask, radius), dilate_with_scipy(eroded, radius))
        assert np.array_equal(close_mask(mask, radius), ~dilate_with_scipy(~dilated, radius))


def test_components_match_scipy(monkeypatch):
    monkeypatch.setattr("wsitool.tissue.morphology.BAND_PIXELS", 700)
    for mask in map(make_random_mask, range(40)):
        (labels, count), components = ndimage.label(mask), ConnectedComponents(mask)
        indices, values = np.arange(1, count + 1), np.random.default_rng(0).random(mask.shape)
        areas = np.bincount(labels.ravel())[1:]
        diagonals = [np.sum(np.square(mask[box].shape)) for box in ndimage.find_objects(labels)]
        assert np.array_equal(components.areas, areas)
        assert np.allclose(components.elongations, diagonals / areas)
        assert np.allclose(components.compute_means(values), ndimage.mean(values, labels, indices))
        assert np.array_equal(components.to_mask(indices % 2 == 1), labels % 2 == 1)
