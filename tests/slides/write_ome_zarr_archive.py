"""Write ome_zarr_stores.zip with ome-zarr-py, the writer that the format's authors maintain.

That package needs 30 others and an older pydantic, so it is not a development dependency:

    pip install --target /tmp/writer ome-zarr
    PYTHONPATH=/tmp/writer python -m tests.slides.write_ome_zarr_archive

The archive in the repository is from ome-zarr 0.21.0.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

ARCHIVE_PATH = Path(__file__).with_name("ome_zarr_stores.zip")


def make_archive_pixels():
    """Return RGB pixels [300, 420, 3]: a rectangle of pink and purple squares on glass."""
    y, x = np.indices((300, 420))
    pixels = np.full((300, 420, 3), 240, np.uint8)
    tissue = np.subtract((220, 130, 180), (x // 20 * 17 + y // 20 * 29)[..., None] % 70)
    pixels[40:260, 60:400] = tissue[40:260, 60:400]
    return pixels


def build_geometry_options(mpp, unit):
    return {"scale": dict.fromkeys("yx", mpp), "axes_units": dict.fromkeys("yx", unit)}


def write_with_ome_zarr(path, planes, version, axes="cyx", mpp=0.5, unit="micrometer", **options):
    """Write `planes`, which have `axes`, as a pyramid. `options` go to `write_image`."""
    from ome_zarr.format import format_from_version
    from ome_zarr.writer import write_image

    geometry = build_geometry_options(mpp, unit)
    options = {"scale_factors": (2, 4), "fmt": format_from_version(version)} | geometry | options
    write_image(planes, str(path), axes=list(axes), **options)
    return path


def write_stores(directory):
    from ome_zarr.classes import OMEZarrImage, OMEZarrMultiscale
    from ome_zarr.writer import write_labels

    planes = make_archive_pixels().transpose(2, 0, 1)
    chunks = {"storage_options": {"chunks": (1, 256, 256)}}
    write_with_ome_zarr(directory / "v04.ome.zarr", planes, "0.4", **chunks)
    path = write_with_ome_zarr(directory / "v05.ome.zarr", planes, "0.5")
    labels = (planes[1] < 200).astype(np.uint8)
    write_labels(labels, str(path), "tissue", axes="yx", scale_factors=(2,))
    shards = {"storage_options": {"chunks": (1, 32, 32), "shards": (3, 256, 256)}}
    write_with_ome_zarr(directory / "sharded.ome.zarr", planes, "0.5", **shards)
    planes_12bit = planes[None, :, None].astype(np.uint16) << 4
    write_with_ome_zarr(directory / "12bit.zarr", planes_12bit, "0.4", "tczyx", 500, "nanometer")
    colors = {"channel_colors": ["0000FF", "00FF00", "FF0000"]}
    image = OMEZarrImage(planes[::-1], "cyx", **build_geometry_options(0.5, "micrometer"))
    multiscale = OMEZarrMultiscale(image, (2, 4), **colors)
    multiscale.to_ome_zarr(str(directory / "bgr.zarr"), version="0.5")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        write_stores(Path(temp_directory))
        shutil.make_archive(str(ARCHIVE_PATH.with_suffix("")), "zip", temp_directory)
