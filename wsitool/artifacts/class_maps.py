"""Storing a slide's class map (a raster of tissue classes) in its attention table's metadata.

`predict` measures the class areas on this raster, and the other commands read the stored copy.
"""

import base64
import json
import zlib
from pathlib import Path

import numpy as np
import polars as pl

from wsitool.artifacts.files import wrap_read_errors
from wsitool.slides.identity import Box, SlideInfo
from wsitool.tissue.class_map import ClassMap

CLASS_MAP_KEY = "wsitool.class_map"


def encode_class_map(class_map: ClassMap | None) -> dict[str, str]:
    """Return the parquet metadata that stores `class_map`."""
    if class_map is None:
        return {}
    codes = base64.b64encode(zlib.compress(class_map.codes.tobytes())).decode()
    content = {"box": class_map.box, "shape": class_map.codes.shape, "codes": codes}
    return {CLASS_MAP_KEY: json.dumps(content)}


def read_class_map(path: Path) -> ClassMap | None:
    """Return the class map in the attention table at `path`, if it has one."""
    with wrap_read_errors(path), path.open("rb") as file:
        if (text := pl.read_parquet_metadata(file).get(CLASS_MAP_KEY)) is None:
            return None
        content = json.loads(text)
        codes = np.frombuffer(zlib.decompress(base64.b64decode(content["codes"])), np.uint8)
        return ClassMap(codes.reshape(content["shape"]), Box(*content["box"]))


def align_class_map(
    class_map: ClassMap | None, stored: SlideInfo, slide: SlideInfo
) -> ClassMap | None:
    """Convert `class_map.box` from the pixels of `stored` to the pixels of `slide`.

    `stored` is the slide in the attention table's header. Its mpp differs from that of `slide` if
    the table was computed from external features with coordinates in µm.
    """
    if class_map is None or not (stored.mpp and slide.mpp):
        return class_map
    factor = stored.mpp / slide.mpp
    return class_map._replace(box=Box(*(factor * value for value in class_map.box)))
