"""The kinds of file that pass between steps, and their file name suffixes."""

from enum import IntEnum
from pathlib import Path

from wsitool.artifacts.names import decode_file_name
from wsitool.slides.identity import parse_slide_id

EXTERNAL_SUFFIXES = (".h5", ".pt", ".npy")


class Kind(IntEnum):
    """The type of a file's content, in the order in which the pipeline produces the files."""

    SLIDE = 0
    MASK = 1
    TILES = 2
    FEATURES = 3
    ATTENTION = 4
    HEATMAP = 5
    # The remaining kinds come last, because no step takes them as input.
    PIXELS = 6  # decoded tiles that `train` caches
    QC = 7

    def __str__(self) -> str:
        return self.name.lower()

    def get_path(self, directory: Path, slide_id: str) -> Path:
        return directory / f"{slide_id}{ARTIFACT_SUFFIXES[self]}"


HEATMAP_SUFFIXES = {
    "png": ".heatmap.png",
    "geojson": ".heatmap.geojson",
    "tiff": ".heatmap.ome.tif",
    "html": ".heatmap.html",
}
ARTIFACT_SUFFIXES = {
    Kind.MASK: ".mask.safetensors",
    Kind.TILES: ".tiles.parquet",
    Kind.FEATURES: ".features.safetensors",
    Kind.ATTENTION: ".attention.parquet",
    Kind.HEATMAP: HEATMAP_SUFFIXES["png"],
    Kind.PIXELS: ".pixels.safetensors",
    Kind.QC: ".qc.safetensors",
}
_KIND_BY_SUFFIX = {suffix: kind for kind, suffix in ARTIFACT_SUFFIXES.items()}
_KIND_BY_SUFFIX |= dict.fromkeys(HEATMAP_SUFFIXES.values(), Kind.HEATMAP)
_KIND_BY_SUFFIX |= dict.fromkeys(EXTERNAL_SUFFIXES, Kind.FEATURES)


def is_external(path: Path) -> bool:
    """Return whether `path` has the suffix of an external tool's features."""
    return path.name.lower().endswith(EXTERNAL_SUFFIXES)


def parse_file_name(path: Path) -> tuple[str, Kind]:
    """Parse the slide id and kind from `path`'s name. An unknown suffix gives `Kind.SLIDE`."""
    name = decode_file_name(path.name)
    for suffix, kind in _KIND_BY_SUFFIX.items():
        if name[-len(suffix) :].lower() == suffix:
            return name[: -len(suffix)], kind
    return parse_slide_id(name), Kind.SLIDE
