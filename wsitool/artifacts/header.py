"""An artifact's header: one JSON text in the metadata of the artifact's file format."""

import json
import os
import re
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar
from xml.etree import ElementTree

import polars as pl
from safetensors import safe_open

from wsitool.artifacts.files import wrap_read_errors
from wsitool.artifacts.kinds import Kind, is_external, parse_file_name
from wsitool.artifacts.migrations import migrate_header_1
from wsitool.artifacts.prediction import Prediction
from wsitool.artifacts.records import Json, Migrations, from_versioned_json, to_versioned_json
from wsitool.artifacts.versions import LAST_UNVERSIONED_FORMAT, list_steps
from wsitool.recipes import Recipe
from wsitool.slides.identity import ContentHash, SlideInfo
from wsitool.utils.cache import compute_keyed_digest
from wsitool.version import __version__

METADATA_KEY = "wsitool"
# In text files the header is one line near the top, so the rest of the file need not be parsed.
HEADER_LINE_PATTERNS = {
    ".geojson": re.compile(rb'"wsitool": (.*),'),
    ".html": re.compile(rb'<script type="application/json" id="wsitool">(.*)</script>'),
}


@dataclass(frozen=True)
class Header:
    migrations: ClassVar[Migrations] = {1: migrate_header_1}

    slide: SlideInfo
    recipe: Recipe
    # Other values that determine the result, such as the model id or the heatmap's scale.
    settings: dict[str, Any] = field(default_factory=dict)
    # How the result was computed, such as the device and precision. Never makes an artifact stale.
    provenance: dict[str, Any] = field(default_factory=dict)
    prediction: Prediction | None = None
    # Counts of undecodable tiles. The key `stored_tiles` counts the slide file's internal tiles,
    # and the key `tiles` counts the tiles of wsitool's grids.
    damage: dict[str, int] = field(default_factory=dict)
    # The warnings from the mask checks.
    mask_doubts: list[str] = field(default_factory=list)
    # The algorithm version of each step that determines the artifact.
    algorithms: dict[str, int] = field(default_factory=dict)

    @property
    def has_slide(self) -> bool:
        """False for external features without their slide; `slide.path` is the feature file."""
        return not is_external(self.slide.path)

    @property
    def input_hash(self) -> ContentHash:
        """The hash that identifies this slide in a model's training set."""
        features = self.settings.get("features")
        return ContentHash(features) if features else self.slide.content_hash

    def to_json(self) -> Json:
        content = to_versioned_json(self)
        if self.prediction:  # repeat the first target's fields, for users' scripts
            for key in ("label", "probabilities", "benign"):
                content["prediction"][key] = getattr(self.prediction.first_target, key)
        return content

    def to_metadata(self, artifact_path: Path) -> dict[str, str]:
        """Serialize as the metadata of the file that will be written at `artifact_path`."""
        content, directory, regions = self.to_json(), artifact_path.parent, self.slide.regions
        slide = content["slide"]
        if parse_file_name(artifact_path)[1] is Kind.HEATMAP:
            slide["path"] = slide["relative_path"] = str(anonymize_path(self.slide.path))
            slide["regions"] = regions and Path(regions).name
        else:  # relative paths stay valid after the cohort has moved
            slide["relative_path"] = os.path.relpath(self.slide.path, directory)
            slide["regions"] = regions and os.path.relpath(regions, directory)
        content["provenance"] = self.provenance | {"wsitool": __version__}
        return {METADATA_KEY: json.dumps(content)}


def anonymize_path(path: Path) -> Path:
    """Replace the directory of `path` with a keyed hash.

    Heatmaps are shared with other people, and a directory name can identify a person.
    """
    return Path(compute_keyed_digest(os.path.realpath(path.parent)), path.name)


def read_header(path: Path) -> Header:
    """Read an artifact's header, without its data."""
    (slide_id, kind), directory = parse_file_name(path), path.parent.absolute()
    with wrap_read_errors(path):
        content = json.loads(_read_metadata(path)[METADATA_KEY])
        header = from_versioned_json(content, Header, path)
        slide_path = Path(os.path.normpath(directory / content["slide"]["relative_path"]))
    if not os.path.exists(slide_path):  # noqa: PTH110 (never raises)
        slide_path = header.slide.path
    regions = header.slide.regions and os.path.normpath(directory / header.slide.regions)
    slide = replace(header.slide, id=slide_id, path=slide_path, regions=regions)
    version = min(content["format_version"], LAST_UNVERSIONED_FORMAT)
    algorithms = header.algorithms or dict.fromkeys(list_steps(kind, header.recipe), version)
    return replace(header, slide=slide, algorithms=algorithms)


def _read_metadata(path: Path) -> dict[Any, Any]:
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as tensors:
            return tensors.metadata() or {}
    if path.suffix == ".parquet":
        with path.open("rb") as file:
            return pl.read_parquet_metadata(file)
    if pattern := HEADER_LINE_PATTERNS.get(path.suffix):
        with path.open("rb") as file:
            return {METADATA_KEY: next(filter(None, map(pattern.match, islice(file, 9))))[1]}
    if path.suffix == ".tif":
        import tifffile

        xml = ElementTree.fromstring(tifffile.tiffcomment(path) or "")
        return {METADATA_KEY: xml.findtext("{*}Image/{*}Description")}
    from PIL import Image

    with Image.open(path) as image:
        return image.info
