"""A slide with a lesion at known coordinates, and an attention table computed from its pixels."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from scipy import ndimage

import wsitool
from tests.slide_files import make_tissue_image, write_bounded_slide, write_slide
from wsitool.artifacts.header import read_header
from wsitool.artifacts.prediction import Prediction
from wsitool.artifacts.prediction_table import PredictionTableMetadata, write_predictions
from wsitool.artifacts.tables import write_table
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets

TILE_SIZE = 96
LESION = 1110, 390, 200, 200  # x, y, width, height; level-0 pixels from the scanned area's corner
LESION_CENTER = np.array([1210, 490])
TARGET = ClassTarget("label", ["benign", "cancer"], "benign")


def make_prediction(cancer_probability, flags=()):
    scores = {"p_benign": 1 - cancer_probability, "p_cancer": cancer_probability}
    return Prediction([TARGET.build_prediction(scores)], list(flags))


CANCER, BENIGN = make_prediction(0.9), make_prediction(0.2)


def write_lesion_prediction(
    name="a", offset=(0, 0), downsamples=(1, 4), overlap=0.0, prediction=CANCER
):
    """Write `predictions/NAME.attention.parquet`, with each tile's blue ratio as its attention."""
    pixels, (x, y, width, height) = make_tissue_image(1700, 1300, (150, 150, 1380, 960)), LESION
    pixels[y : y + height, x : x + width] = 70, 40, 140
    if any(offset):
        slide = write_bounded_slide(
            Path(f"slides/{name}.scn"), pixels, offset, (4000, 3000), downsamples
        )
    else:
        slide = write_slide(Path(f"slides/{name}.tif"), pixels, downsamples=downsamples)
    request = wsitool.Request(
        tiling=wsitool.TilingRecipe((0.5,), TILE_SIZE, overlap, 0.9),
        selection=wsitool.SelectionRecipe("blue-ratio", "100%"),
    )
    tiles_path = wsitool.select(slide, request=request).artifacts[name]
    header, path = read_header(tiles_path), Path(f"predictions/{name}.attention.parquet")
    recipe = replace(header.recipe, selection=None)
    header = replace(header, recipe=recipe, prediction=prediction, settings={"model": "m"})
    write_table(path, pl.read_parquet(tiles_path).drop("cluster", "raw_attention"), header)
    headers = list(map(read_header, path.parent.glob("*.attention.parquet")))
    write_predictions(
        path.parent, headers, PredictionTableMetadata("m", "model", Targets((TARGET,)).to_json())
    )
    return path


def write_box_annotations(path, **boxes):
    """Write GeoJSON with a box (x, y, width, height) for each class."""
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[x, y], [x + w, y], [x + w, y + h], [x, y + h], [x, y]]],
            },
            "properties": {"classification": {"name": name}},
        }
        for name, (x, y, w, h) in boxes.items()
    ]
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def find_yellow_pixels(pixels):
    """Return a mask of the pixels that have viridis's highest colors, blended over any tissue."""
    _, green, blue = np.moveaxis(np.asarray(pixels, int)[..., :3], 2, 0)
    return green - blue > 70


def compute_centroid(mask):
    return np.array(ndimage.center_of_mass(mask))[::-1] + 0.5
