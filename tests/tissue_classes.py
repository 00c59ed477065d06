"""The true areas of the sample cohort, for the tests of tissue classes."""

import json
from functools import cache

import numpy as np
import shapely

import wsitool
from wsitool.artifacts.header import read_header
from wsitool.artifacts.tensors import read_mask

# The random test encoder barely separates low-grade lesions from benign tissue.
SEPARABLE_SLIDES = "label=benign,high"
QUICK_OPTIONS = "--arch=mean", "--set=epochs=1", "--set=width=8", "--where", SEPARABLE_SLIDES


def read_lesion(path):
    features = json.loads(path.read_text())["features"]
    return shapely.union_all([shapely.geometry.shape(feature["geometry"]) for feature in features])


@cache
def read_tissue_mm2(cohort, slide_id):
    """Return the areas of the slide's tissue mask and of its intersection with the lesion."""
    path = wsitool.mask(cohort / "slides" / f"{slide_id}.tiff").artifacts[slide_id]
    mask, slide = read_mask(path), read_header(path).slide
    pixel_size = np.divide((slide.height, slide.width), mask.shape)
    y, x = ((np.argwhere(mask) + 0.5) * pixel_size).T
    is_lesion = shapely.contains_xy(read_lesion(cohort / "lesions" / f"{slide_id}.geojson"), x, y)
    pixel_mm2 = pixel_size.prod() * (slide.mpp / 1000) ** 2
    return len(x) * pixel_mm2, is_lesion.sum() * pixel_mm2
