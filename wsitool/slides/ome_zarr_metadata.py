"""The metadata of an OME-Zarr image, in versions 0.4 and 0.5 of the specification."""

import math
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import msgspec

from wsitool.errors import InputError
from wsitool.slides.metadata import UM_PER_UNIT, MppPair, find_rgb_order
from wsitool.slides.pyramid import UnsupportedFormatError
from wsitool.utils.zarr_stores import read_ome_attributes

VERSIONS = ("0.4", "0.5")


class Axis(msgspec.Struct):
    name: str
    type: str | None = None
    unit: str | None = None


class Transformation(msgspec.Struct):
    scale: list[float] | None = None  # a factor for each axis; None for a translation


class Dataset(msgspec.Struct, rename="camel"):
    """One pyramid level."""

    path: str
    coordinate_transformations: list[Transformation] = []


class Multiscale(msgspec.Struct, rename="camel"):
    axes: list[Axis]
    datasets: list[Dataset]
    coordinate_transformations: list[Transformation] = []  # applied after each dataset's
    name: str | None = None

    @property
    def axis_names(self) -> list[str]:
        """The lowercase name of each axis. The channel axis is always named `c`."""
        return ["c" if axis.type == "channel" else axis.name.lower() for axis in self.axes]

    def compute_mpp(self, dataset: Dataset) -> MppPair | None:
        """Return the resolution of `dataset`, or None if its scale or its unit is not stated."""
        steps = dataset.coordinate_transformations + self.coordinate_transformations
        if scales := [step.scale for step in steps if step.scale]:
            with suppress(LookupError):
                mpp_x, mpp_y = (
                    math.prod(scale[index] for scale in scales)
                    * UM_PER_UNIT[self.axes[index].unit or ""]
                    for index in map(self.axis_names.index, "xy")
                )
                return mpp_x, mpp_y
        return None


class Channel(msgspec.Struct):
    label: str | None = None
    color: str | None = None  # RRGGBB


class Rendering(msgspec.Struct):
    channels: list[Channel] = []


class ImageMetadata(msgspec.Struct):
    multiscales: list[Multiscale]  # the specification makes the first one the default
    omero: Rendering | None = None

    @property
    def rgb_order(self) -> list[int]:
        """The indices of the red, green and blue channels."""
        channels, colors = self.omero.channels if self.omero else [], []
        with suppress(ValueError):
            colors = [int((channel.color or "").lstrip("#"), 16) for channel in channels]
        return find_rgb_order([channel.label or "" for channel in channels], colors)


def list_image_directories(store: Path) -> list[Path]:
    """Return the directory of each image in `store`: several if bioformats2raw wrote it."""
    attributes = _read_attributes(store)
    if "plate" in attributes or "well" in attributes:
        raise InputError("the store holds a screening plate; give the directory of one image in it")
    if "bioformats2raw.layout" not in attributes or "multiscales" in attributes:
        return [store]
    return [store / "0", *takewhile(Path.is_dir, (store / str(index) for index in count(1)))]


def read_image_metadata(directory: Path) -> ImageMetadata:
    """Parse the attributes of the image at `directory`. Raise InputError if it is not a scan."""
    attributes = _read_attributes(directory)
    if "image-label" in attributes:
        raise InputError(
            "the store is a label image (a segmentation); give the image that it marks"
        )
    if not attributes.get("multiscales"):
        raise UnsupportedFormatError("the Zarr store has no OME-Zarr image (`multiscales`)")
    # Version 0.4 states its number in each multiscale, and may omit it.
    version = attributes.get("version") or attributes["multiscales"][0].get("version", VERSIONS[0])
    if version not in VERSIONS:
        hint = f"write it again as version {' or '.join(VERSIONS)}"
        raise InputError(f"wsitool cannot read version {version} of OME-Zarr; {hint}")
    return msgspec.convert(attributes, ImageMetadata)


def _read_attributes(directory: Path) -> dict[str, Any]:
    if (attributes := read_ome_attributes(directory)) is None:
        raise InputError(
            f"{directory} has no readable zarr.json or .zattrs; copy the whole store again, with "
            "its hidden files"
        )
    return attributes
