"""The quality metrics of one slide, which are stored in the header of its `qc` artifact."""

from dataclasses import dataclass

from wsitool.artifacts.header import Header
from wsitool.artifacts.records import from_json

QUALITY_TABLE_NAME = "qc.parquet"
OVERLAY_SUFFIX = ".qc.jpg"


@dataclass(frozen=True)
class SlideQuality:
    """The fields are columns of `qc.parquet`. None means that the metric cannot be measured."""

    scanner: str
    tissue_mm2: float
    fragments: int
    ink: float  # fraction of the tissue, as are `blurred`, `folded` and `mask_doubt`
    ink_mm2: float  # the total area of ink, both on and outside the tissue
    blurred: float | None
    sharpness: float | None
    folded: float
    stain_colour: str | None
    stain_strength: float | None
    mask_doubt: float
    damaged_tiles: int
    coverslip_edge_mm: float = 0.0  # the length over which a coverslip edge crosses the tissue
    second_stain_mm2: float = 0.0  # the area of the separate sections that have another stain

    @classmethod
    def from_header(cls, header: Header) -> SlideQuality:
        return from_json(header.provenance["quality"], cls)
