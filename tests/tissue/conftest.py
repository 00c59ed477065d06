import numpy as np
import pytest
import tifffile
from PIL import Image


@pytest.fixture(scope="session")
def skin(real_data):
    """A real H&E section at 0.5 mpp on a sheet of glass: 0.69 mm² of tissue."""
    image = np.full((3200, 2600, 3), (244, 243, 243), np.uint8)
    image[100:3067, 200:2420] = tifffile.imread(real_data / "slides/CMU-1-Small-Region.svs")
    return image


@pytest.fixture(scope="session")
def skin_overview(skin):
    return np.asarray(Image.fromarray(skin).reduce(16))
