"""Find slides, artifacts and models, and describe each as plain JSON values, for `info`."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import polars as pl

from wsitool.artifacts.external_features import read_external_features
from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import Kind, is_external, parse_file_name
from wsitool.artifacts.model import MODEL_INFO_FILE, read_model_info
from wsitool.artifacts.prediction_table import PREDICTIONS_FILE
from wsitool.artifacts.tables import read_table
from wsitool.artifacts.tensors import read_mask, read_tensor_shapes
from wsitool.cohort.resolutions import MppOverrides
from wsitool.errors import InputError, SetupError
from wsitool.options.groups import InputPaths
from wsitool.pipeline.inputs import iterate_paths
from wsitool.pipeline.search import search_directory
from wsitool.recipes import format_value
from wsitool.slides.dicom import resolve_series
from wsitool.slides.slide import Slide
from wsitool.utils.zarr_stores import is_zarr_store

Description = dict[str, Any]


def is_searched_directory(path: Path) -> bool:
    """Return whether `path` is a directory to search, as opposed to a slide or a model."""
    return path.is_dir() and not ((path / MODEL_INFO_FILE).is_file() or is_zarr_store(path))


def find_describable_paths(inputs: InputPaths) -> Iterator[Path]:
    """Yield the files and model directories in `inputs`, searching the other directories."""
    has_paths = False
    for input_path in iterate_paths(inputs):
        paths = [input_path.parent if input_path.name == MODEL_INFO_FILE else input_path]
        if is_searched_directory(input_path):
            slides = (
                resolve_series(path)[1] if path.suffix.lower() == ".dcm" else path
                for path in search_directory(input_path)[0]
            )
            models = (path.parent for path in input_path.rglob(MODEL_INFO_FILE))
            paths = sorted({*slides, *models, *input_path.rglob(PREDICTIONS_FILE)})
        has_paths |= bool(paths)
        yield from paths
    if not has_paths:
        raise SetupError("found no slide, artifact or model")


def describe_path(path: Path, slide_mpp: object) -> Description:
    """Describe one slide, artifact or model. `slide_mpp` is the value of `--slide-mpp`."""
    slide_id, kind = parse_file_name(path)
    if path.is_dir() and not is_zarr_store(path):
        metadata = {"kind": "model"} | read_model_info(path).to_json()
    elif path.name == PREDICTIONS_FILE:
        table = read_table(path)
        classes = table.get_column("prediction", default=pl.Series("prediction", []))
        counts = dict(classes.value_counts().sort("prediction").iter_rows())
        metadata = {"kind": "predictions", "slides": len(table), "predicted": counts}
    elif is_external(path):
        header, ((_, features),) = read_external_features(slide_id, [path], None, 1)
        metadata = {"kind": "another tool's features", "tiles": len(features)}
        metadata |= header.to_json()["recipe"]["imported"]
    elif kind is Kind.SLIDE:
        slide_id = resolve_series(path)[0] if path.suffix.lower() == ".dcm" else slide_id
        mpp = MppOverrides(slide_mpp).get_mpp(slide_id)
        metadata = {"kind": str(kind)} | _describe_slide(path, mpp) | {"id": slide_id}
    else:
        metadata = {"kind": str(kind)} | _describe_content(path, kind) | read_header(path).to_json()
    return {"path": os.fspath(path)} | metadata


def _describe_slide(path: Path, mpp: float | None) -> Description:
    with Slide(path, mpp) as slide:
        try:
            metadata = asdict(slide.info)
            del metadata["path"], metadata["checksum"]
        except InputError as error:
            metadata = {"problem": str(error), "width": slide.width, "height": slide.height}
        names = "vendor", "reader", "downsamples", "has_icc_profile"
        return metadata | {name: getattr(slide.pyramid, name) for name in names}


def _describe_content(path: Path, kind: Kind) -> Description:
    if kind is Kind.MASK:
        mask, slide = read_mask(path), read_header(path).slide
        area_mm2 = float(mask.mean()) * slide.width * slide.height * (slide.mpp / 1000) ** 2
        return {"shape": mask.shape, "tissue_mm2": round(area_mm2, 3)}
    if kind in (Kind.FEATURES, Kind.PIXELS):
        return {"shapes": read_tensor_shapes(path)}
    if kind in (Kind.HEATMAP, Kind.QC):
        return {}
    table = read_table(path)
    counts = table["mpp"].value_counts().sort("mpp").iter_rows()
    tile_counts = {f"{format_value(mpp)} mpp": count for mpp, count in counts}
    return {"columns": table.columns, "tiles": tile_counts}
