import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.tissue.images import compress_as_jpeg
from wsitool.tissue.sharpness import compute_sharpness, is_blurred

TILE_TOPS = range(900, 2800, 256)


@pytest.mark.parametrize("strength", [0.4, 1, 2])
@pytest.mark.parametrize("sigma", [0, 2.5, 8])
def test_blur_detection_is_independent_of_stain_strength(skin, strength, sigma):
    lookup_table = (255 * (np.arange(256) / 255) ** strength).astype(np.uint8)
    for top in TILE_TOPS:
        tile = Image.fromarray(lookup_table[skin[top : top + 256, 1200:1456]])
        tile = compress_as_jpeg(tile.filter(ImageFilter.GaussianBlur(sigma)))
        assert is_blurred(np.asarray(tile)) == (sigma > 0)


@pytest.mark.parametrize(("sigma", "noise_std"), [(0, 4), (5, 4), (12, 0), (12, 4), (30, 2)])
def test_strong_blur_is_detected_despite_noise(skin, sigma, noise_std):
    strip = Image.fromarray(skin[:, 1100:1556])  # the tiles' column, with a margin for the filter
    strip = np.asarray(strip.filter(ImageFilter.GaussianBlur(sigma)))[:, 100:-100]
    rng = np.random.default_rng(0)
    for top in TILE_TOPS:
        tile = strip[top : top + 256] + rng.normal(0, noise_std, (256, 256, 1))
        tile = compress_as_jpeg(Image.fromarray(tile.clip(0, 255).astype(np.uint8)), 90)
        assert is_blurred(np.asarray(tile)) == (sigma > 0)


def test_sharpness_of_blank_tile_is_undefined():
    tile = np.full((256, 256, 3), (244, 243, 243), np.uint8)
    assert np.isnan(compute_sharpness(tile))
    assert not is_blurred(tile)


def test_real_glass_is_not_classified_as_blurred(skin):
    tiles = [skin[top : top + 256, 2000:2256] for top in range(110, 600, 128)]
    assert not any(map(is_blurred, tiles))
