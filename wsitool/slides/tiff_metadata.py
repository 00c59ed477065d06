"""Resolution, channel order and scan position from TIFF tags, ImageDescription and OME-XML."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tifffile import RESUNIT, TiffFile

from wsitool.errors import InputError
from wsitool.recipes import is_plausible_mpp
from wsitool.slides.metadata import UM_PER_UNIT, MppPair, find_rgb_order
from wsitool.slides.tiff import open_tiff, suppress_tifffile_logs

UM_PER_TIFF_UNIT = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 10_000}
MPP_PATTERN = re.compile(r"\|\s*MPP\s*=\s*(\d+(?:[.,]\d+)?)")  # Aperio-style ImageDescription
NDPI_CENTER_TAGS = 65422, 65423


def read_tiff_mpp(tiff: TiffFile, page: Any) -> MppPair | None:
    """Return the first plausible mpp in the resolution tags of `page`, or else in its description.

    If no value is plausible, return the first value found. If there is no value, return None.
    """
    candidates = []
    resolution_x, resolution_y = page.resolution
    imagej_unit = str((tiff.imagej_metadata or {}).get("unit")).lower()
    for unit in (UM_PER_TIFF_UNIT.get(page.resolutionunit), UM_PER_UNIT.get(imagej_unit)):
        if unit and resolution_x and resolution_y and "XResolution" in page.tags:
            candidates.append((unit / resolution_x, unit / resolution_y))
    if match := MPP_PATTERN.search(page.description):
        mpp = float(match[1].replace(",", "."))
        candidates.append((mpp, mpp))
    return min(candidates, key=lambda mpp_pair: not is_plausible_mpp(mpp_pair[0]), default=None)


def parse_ome_images(tiff: TiffFile) -> list[ElementTree.Element]:
    """Return the `Pixels` element of each series, or [] if `tiff` is not an OME-TIFF."""
    xml = tiff.ome_metadata
    return ElementTree.fromstring(xml).findall(".//{*}Pixels") if xml else []


def parse_ome_mpp(pixels: ElementTree.Element) -> MppPair | None:
    try:
        mpp_x, mpp_y = (
            float(pixels.attrib[name]) * UM_PER_UNIT[pixels.get(f"{name}Unit", "µm")]
            for name in ("PhysicalSizeX", "PhysicalSizeY")
        )
    except KeyError, ValueError:
        return None
    return mpp_x, mpp_y


def parse_ome_rgb_order(pixels: ElementTree.Element) -> list[int]:
    """Return the indices of the red, green and blue channels of an OME `Pixels` element."""
    channels = pixels.findall("{*}Channel")
    names = [channel.get("Name", "") for channel in channels]
    colors = [int(channel.get("Color", -1)) >> 8 & 0xFFFFFF for channel in channels]
    return find_rgb_order(names, colors)


def read_ndpi_geometry(path: Path) -> tuple[list[int], MppPair]:
    """Return the offset (x, y) of the scan's center from the slide's center in nm, and the mpp."""
    if not path.is_file():
        raise InputError(f"NDP.view's annotations need their slide, which is no longer at {path}")
    with suppress_tifffile_logs():
        if tiff := open_tiff(path):
            with tiff:
                page = tiff.pages.first
                center = [page.tags.valueof(tag) for tag in NDPI_CENTER_TAGS]
                if None not in center and (mpp := read_tiff_mpp(tiff, page)):
                    return center, mpp
    raise InputError(
        "NDP.view's coordinates start at the center of the glass, which only the .ndpi file "
        "records; use that file as the slide, or export the annotations as GeoJSON"
    )
