import json
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from wsitool.artifacts.class_annotations import ClassAnnotations
from wsitool.slides.identity import Box, SlideInfo

SLIDE = SlideInfo("s", Path("s.svs"), "", 1.0, 400, 400, Box(0, 0, 400, 400), False)


def measure_classes(path, *renames):
    raster, names = ClassAnnotations(".", "--tile-labels", renames).read_raster(Path(path), SLIDE)
    return {name: round((raster == index).mean() * 400**2) for index, name in enumerate(names)}


def test_nested_annotations_and_exclusions_are_cut_out_of_the_larger_class():
    boxes = {"Necrosis": (0, 0, 40, 40), "Tumor": (0, 0, 200, 200), "Ignore*": (180, 180, 200, 200)}
    features = [
        {"geometry": shapely.box(*box).__geo_interface__, "properties": {"classification": name}}
        for name, box in boxes.items()
    ]
    Path("s.geojson").write_text(json.dumps(features))
    assert measure_classes("s.geojson") == {"other": 120_400, "Necrosis": 1600, "Tumor": 38_000}


def test_mask_values_are_renamed_and_merged():
    Image.fromarray(np.arange(400, dtype=np.uint16).repeat(400).reshape(400, 400) // 80).save(
        "s.png"
    )
    areas = measure_classes("s.png", "1,2=other", "3=GP3")
    assert areas == {"other": 96_000, "GP3": 32_000, "4": 32_000}
