"""Writers for small synthetic slide files."""

import shutil

import numpy as np
import tifffile
from PIL import Image

GLASS, EOSIN = (240, 240, 240), (220, 130, 180)

LEICA_XML = """<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection name="c" uuid="c" sizeX="{canvas[0]}" sizeY="{canvas[1]}"><barcode>YQ==</barcode>
<image name="i" uuid="i"><creationDate>2020-01-01T00:00:00Z</creationDate>
<device model="m" version="1"/>
<pixels sizeX="{width}" sizeY="{height}">
{levels}</pixels>
<view sizeX="{view[0]}" sizeY="{view[1]}" offsetX="{offset[0]}" offsetY="{offset[1]}" spacingZ="0"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><numericalAperture>0.4</numericalAperture>
<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
</image></collection></scn>"""


def make_tissue_image(width=1200, height=900, box=(150, 150, 900, 600), seed=0, glass=GLASS):
    """Return RGB pixels with a textured pink rectangle `box` (x, y, width, height) on glass."""
    pixels = np.full((height, width, 3), glass, np.uint8)
    x, y, box_width, box_height = box
    noise = np.random.default_rng(seed).integers(
        0, 70, (box_height // 12, box_width // 12), np.uint8
    )
    texture = np.asarray(
        Image.fromarray(noise).resize((box_width, box_height), Image.Resampling.BICUBIC)
    )
    pixels[y : y + box_height, x : x + box_width] = EOSIN - texture[..., None].astype(int)
    return pixels


def write_slide(path, pixels=None, mpp=0.5, downsamples=(1, 4), mpp_y=None, **tiff_options):
    """Write a tiled TIFF, lossless unless `tiff_options` differ. `mpp=None` omits the mpp."""
    image = Image.fromarray(make_tissue_image() if pixels is None else pixels)
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"tile": (128, 128), "compression": "zlib", "metadata": None} | tiff_options
    unit = options.setdefault("resolutionunit", "CENTIMETER" if mpp else "NONE")
    um_per_unit = 25_400 if unit == "INCH" else 10_000
    with tifffile.TiffWriter(path) as tiff:
        for downsample in downsamples:
            size = [round(length / downsample) for length in image.size]
            tiff.write(
                np.asarray(image.resize(size, Image.Resampling.BOX)),
                resolution=mpp
                and [um_per_unit / (value * downsample) for value in (mpp, mpp_y or mpp)],
                subfiletype=int(downsample > 1),
                **options,
            )
    return path


def copy_slides(cohort, directory, count):
    """Copy the first `count` slides of `cohort`, so that `wsitool sample` skips drawing them."""
    for name in ("slides", "lesions"):
        (directory / name).mkdir(parents=True)
        for path in sorted((cohort / name).iterdir())[:count]:
            shutil.copy(path, directory / name)


def write_bounded_slide(path, pixels, offset, canvas, downsamples=(1,)):
    """Write a Leica slide at 0.5 mpp, with `pixels` at `offset` on a transparent `canvas`."""
    height, width = pixels.shape[:2]
    sizes_nm = {
        name: [500 * value for value in pair]
        for name, pair in {"canvas": canvas, "view": (width, height), "offset": offset}.items()
    }
    sizes = [(round(width / factor), round(height / factor)) for factor in downsamples]
    template = '<dimension sizeX="{1}" sizeY="{2}" r="{0}" ifd="{0}"/>'
    levels = "".join(template.format(index, *size) for index, size in enumerate(sizes))
    description = LEICA_XML.format(width=width, height=height, levels=levels, **sizes_nm)
    return write_slide(path, pixels, downsamples=downsamples, description=description)


def write_ome(path, pixels, mpp=0.5, unit="µm", downsamples=(1, 4), **tiff_options):
    """Write an OME-TIFF in Bio-Formats' layout: reduced levels in SubIFDs, the mpp in the XML."""
    image, options = (
        Image.fromarray(pixels),
        {"tile": (128, 128), "photometric": "rgb"} | tiff_options,
    )
    mpp_metadata = {
        f"PhysicalSize{axis}{key}": value
        for axis in "XY"
        for key, value in (("", mpp), ("Unit", unit))
    }
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for downsample in downsamples:
            level = np.asarray(image.reduce(downsample))
            level = np.moveaxis(level, 2, 0) if "planarconfig" in tiff_options else level
            base_options = {
                "subifds": len(downsamples) - 1,
                "metadata": mpp_metadata if mpp else {},
            }
            tiff.write(level, **options, **base_options if downsample == 1 else {"subfiletype": 1})
    return path


def corrupt_tiles(path, indices, level=0, missing=False):
    """Overwrite the last quarter of each tile at `indices`, or mark it as unstored if `missing`."""
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        page = tiff.pages[level]
        if missing:
            for tag in (page.tags["TileByteCounts"], page.tags["TileOffsets"]):
                tag.overwrite([0 if i in indices else value for i, value in enumerate(tag.value)])
            return path
        for index in indices:
            length = page.databytecounts[index]
            tiff.filehandle.seek(page.dataoffsets[index] + length * 3 // 4)
            tiff.filehandle.write(b"\xff\xd9" * (length // 8))
    return path
