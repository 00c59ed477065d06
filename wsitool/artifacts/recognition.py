"""Recognizing wsitool's output files by their content, when no manifest lists them.

Format versions 1 and 2 had no manifest, and a file may be copied without its manifest. A file with
no wsitool metadata, such as a preview image, is recognized by its encoder settings and by its
companion file: the artifact that wsitool writes together with it.
"""

import base64
import json
import re
import struct
from collections.abc import Callable
from pathlib import Path

import polars as pl

from wsitool.artifacts.truncation import is_truncated
from wsitool.slides.identity import SYNTHETIC_MARKER
from wsitool.utils.cache import compute_hash

_SCAN_SIZE = 1 << 16  # how many bytes at the start or end of a file are searched for metadata
_GENERATOR_TAG_PREFIX = b'<meta name="generator" content="wsitool'
_H5_ATTRIBUTES = {
    "features": {"encoder", "name"},
    "coords": {
        *("patch_size", "patch_size_level0", "level0_magnification", "target_magnification"),
        *("overlap", "level0_width", "level0_height"),
    },
}


def is_recognized(path: Path) -> bool:
    """Return whether the content of `path` shows that wsitool wrote it."""
    recognize = next(
        (rule for pattern, rule in _RULES.items() if re.search(pattern, str(path.absolute()))), None
    )
    try:
        return recognize is not None and recognize(path)
    except OSError, ValueError, LookupError, TypeError, AttributeError, struct.error:
        return False  # the file or its companion file is missing, or has another structure


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SCAN_SIZE)


def _read_tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SCAN_SIZE))
        return file.read()


def _is_tensor_artifact(path: Path) -> bool:
    return _read_head(path).startswith(b'{"__metadata__":{"wsitool":', 8)


def _read_table_metadata(path: Path) -> str | None:
    """Return the table's `wsitool` metadata, or None if polars did not write the file.

    pyarrow preserves the metadata when a user saves an edited table, so the metadata alone does not
    show that wsitool wrote the file.
    """
    if b"Polars" not in _read_tail(path):
        return None
    try:
        with path.open("rb") as file:
            return pl.read_parquet_metadata(file).get("wsitool")
    except pl.exceptions.PolarsError:
        return None


def _is_table(path: Path) -> bool:
    return _read_table_metadata(path) is not None


def _is_weights_file(path: Path) -> bool:
    if not _is_json_record(info_path := path.with_name("model.json")):
        return False
    hash_field = f'"weights_sha256": "{compute_hash([path], "sha256")}"'
    return is_truncated(path) or hash_field in info_path.read_text()


def _is_json_record(path: Path) -> bool:
    keys = json.loads(path.read_bytes()).keys()
    if path.name.endswith(".failed.json"):
        return bool(keys >= {"slide_id", "input", "cause"})
    if path.name == "model.json":
        return bool(keys >= {"format_version", "wsitool"})
    return bool(keys >= {"format_version", "model"} and keys & {"split", "design"})


def _is_config_record(path: Path) -> bool:
    import tomllib

    import tomli_w

    comments, _, body = path.read_text().partition("\n\n")
    return comments.startswith("# Written by wsitool") and (
        body == tomli_w.dumps(tomllib.loads(body))
    )


def _is_heatmap(path: Path) -> bool:
    # An image editor may preserve the text chunk, but would not compress at zlib level 3.
    if path.suffix == ".png":
        return all(
            signature in _read_head(path) for signature in (b"tEXtwsitool\0", b"IDAT\x78\x5e")
        )
    signatures = {
        ".geojson": b'{"type": "FeatureCollection",\n"wsitool": ',
        ".html": b'<script type="application/json" id="wsitool">',
        ".tif": b"&quot;wsitool&quot;: ",
    }
    return signatures[path.suffix] in (_read_tail if path.suffix == ".tif" else _read_head)(path)


def _is_html_page(path: Path) -> bool:
    return _GENERATOR_TAG_PREFIX in _read_head(path)


def _is_level_1_png(path: Path, text: bytes = b"") -> bool:
    """Return whether Pillow encoded `path` at zlib level 1, with `text` in its metadata.

    Other programs use another zlib level or IDAT chunk size, or add their own metadata.
    """
    head = _read_head(path)
    idat_start = head.index(b"IDAT")
    metadata, (chunk_size,) = (
        head[33 : idat_start - 4],
        struct.unpack(">I", head[idat_start - 4 : idat_start]),
    )
    is_single_chunk = path.stat().st_size <= idat_start + chunk_size + 20
    return (
        head.startswith(b"\x78\x01", idat_start + 4)
        and (is_single_chunk or chunk_size >= 1 << 16)
        and (text in metadata if text else not metadata)
    )


def _is_mask_preview(path: Path) -> bool:
    return _is_level_1_png(path) and _is_tensor_artifact(path.with_suffix(".safetensors"))


def _is_selection_preview(path: Path) -> bool:
    return _is_level_1_png(path) and _is_table(path.with_suffix(".parquet"))


def _is_tile_image(path: Path) -> bool:
    table = Path(f"{path.absolute().parents[1]}.parquet")
    return _is_level_1_png(path) and '"images": ' in (_read_table_metadata(table) or "")


def _is_quality_overlay(path: Path) -> bool:
    from PIL import Image, JpegImagePlugin

    if not _is_tensor_artifact(path.with_suffix(".safetensors")):
        return False
    # The list below is the first row of the luminance quantization table at JPEG quality 85.
    with Image.open(path) as image:
        return (
            isinstance(image, JpegImagePlugin.JpegImageFile)
            and JpegImagePlugin.get_sampling(image) == 0
            and list(image.quantization[0][:8]) == [5, 3, 3, 5, 7, 12, 15, 18]
        )


def _is_h5_export(path: Path) -> bool:
    import h5py
    import numpy as np
    import safetensors

    source = path.absolute().parents[2] / f"{path.stem}.features.safetensors"
    if not _is_tensor_artifact(source):
        return False
    scale = path.absolute().parent.name.removesuffix("mpp")
    try:
        with h5py.File(path) as file, safetensors.safe_open(source, "numpy") as tensors:
            return {name: set(file[name].attrs) for name in file} == _H5_ATTRIBUTES and all(
                np.array_equal(file[name], tensors.get_tensor(f"{name}@{scale}")) for name in file
            )
    except safetensors.SafetensorError:
        return False


def _is_report_figure(path: Path) -> bool:
    """Return whether the adjacent `index.html` names the figure `path` and, for an SVG, embeds it.

    Without a wsitool report page, only format 1's figure names beside `metrics.parquet` match.
    """
    page = path.with_name("index.html")
    if path.suffix == ".png" and not _is_level_1_png(path, b"Matplotlib"):
        return False
    if page.exists() and _is_html_page(page):
        report = page.read_bytes()
        return f"({path.stem}.svg, {path.stem}.png)".encode() in report and (
            path.suffix == ".png" or b'base64,%s"' % base64.b64encode(path.read_bytes()) in report
        )
    is_format_1_name = path.name in ("roc.png", "confusion.png", "reliability.png", "training.png")
    return is_format_1_name and _is_table(path.with_name("metrics.parquet"))


def _is_sample_slide(path: Path) -> bool:
    return SYNTHETIC_MARKER.encode() in _read_head(path)


def _is_sample_annotation(path: Path) -> bool:
    text = path.read_text()
    return text == json.dumps(json.loads(text), indent=2) + "\n" and _is_sample_slide(
        path.absolute().parents[1] / "slides" / f"{path.stem}.tiff"
    )


# The first pattern that matches a file's absolute path selects its rule. File names introduced
# after format 2 need no rule.
_RULES: dict[str, Callable[[Path], bool]] = {
    r"/(member\d+\.)?(model|screen)\.safetensors$": _is_weights_file,
    r"\.safetensors$": _is_tensor_artifact,
    r"\.parquet$": _is_table,
    r"\.json$": _is_json_record,
    r"\.config\.toml$": _is_config_record,
    r"\.heatmap\.(png|geojson|html|ome\.tif)$": _is_heatmap,
    r"/index\.html$": _is_html_page,
    r"\.mask\.png$": _is_mask_preview,
    r"\.tiles\.png$": _is_selection_preview,
    r"\.tiles/[\d.]+mpp/x\d+_y\d+\.png$": _is_tile_image,
    r"\.qc\.jpg$": _is_quality_overlay,
    r"/h5/[\d.]+mpp/[^/]+\.h5$": _is_h5_export,
    r"\.(png|svg)$": _is_report_figure,
    r"/slides/sample-\d+\.tiff$": _is_sample_slide,
    r"/lesions/sample-\d+\.geojson$": _is_sample_annotation,
}
