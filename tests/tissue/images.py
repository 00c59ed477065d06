"""Real tissue images and image helpers for the tissue and quality tests."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

GLASS_COLOR = np.array((244, 243, 243), np.float32)
# Optical densities of stains, for red, green and blue.
STAIN_DENSITIES = {
    "blue": (1.3, 0.7, 0.2),
    "green": (1.0, 0.3, 0.6),
    "red": (0.1, 1.3, 1.1),
    "brown": (0.5, 0.8, 1.1),
    "yellow": (0.1, 0.3, 1.2),
}


@pytest.fixture(scope="session")
def skin(real_data):
    """A real H&E section of 0.69 mm² at 0.5 mpp, padded with the background color."""
    image = np.full((3200, 2600, 3), (244, 243, 243), np.uint8)
    image[100:3067, 200:2420] = tifffile.imread(real_data / "slides/CMU-1-Small-Region.svs")
    return image


@pytest.fixture(scope="session")
def skin_overview(skin):
    return np.asarray(Image.fromarray(skin).reduce(16))


def restain(image, stain=None, thickness=1.0):
    density = np.log(GLASS_COLOR / image.clip(4)).clip(0)
    if stain:
        density = density.max(axis=2, keepdims=True) * np.float32(STAIN_DENSITIES[stain])
    return (GLASS_COLOR * np.exp(-thickness * density)).round().astype(np.uint8)


def compress_as_jpeg(image, quality=70):
    image.save(stream := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(stream)
