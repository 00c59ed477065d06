"""`ID.regions.png`, which shows a slide's regions, and the messages that refer to it."""

import logging
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from wsitool.artifacts.files import write_image
from wsitool.artifacts.records import compute_digest
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.staleness import is_complete_file
from wsitool.tissue.region_overview import draw_region_overview

log = logging.getLogger(__name__)

OVERVIEW_SUFFIX = ".regions.png"
DIGEST_KEY = "wsitool regions"  # a PNG text chunk


def get_overview_path(directory: Path, slide_id: str) -> Path:
    return directory / f"{slide_id}{OVERVIEW_SUFFIX}"


def report_regions(slide: SlideData, directory: Path) -> None:
    """Write the slide's overview to `directory` unless it is up to date, and log what to check."""
    layout, info, path = slide.layout, slide.info, get_overview_path(directory, slide.info.id)
    digest = compute_digest([info.content_hash, layout.names, layout.compressed_labels.hex()])
    if _read_digest(path) != digest and info.path.exists():
        labels = layout.decode_labels()[slide.mask_frame[1]]
        (metadata := PngInfo()).add_text(DIGEST_KEY, digest)
        image = draw_region_overview(slide.overview, labels, layout.names)
        write_image(path, image, "png", compress_level=1, pnginfo=metadata)
    if layout.notes:
        log.warning("%s: %s. Check the names in %s", info.id, ". ".join(layout.notes), path)
    else:
        log.info("%s: %s shows its regions, %d in all", info.id, path, len(layout.names))


def _read_digest(path: Path) -> str | None:
    try:
        with Image.open(path) as image:
            return image.info.get(DIGEST_KEY) if is_complete_file(path) else None
    except OSError:
        return None
