"""Constructed DICOM whole-slide files, written with pydicom."""

import io

import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, encaps, uid

FRAME_SIZE = 256


def encode_jpeg2000(pixels, is_ycbcr=False, **options):
    """Return a codestream without a component transform, unless `options` has `mct=1`."""
    image = Image.fromarray(pixels)
    image = Image.merge("RGB", image.convert("YCbCr").split()) if is_ycbcr else image
    image.save(buffer := io.BytesIO(), "JPEG2000", **{"no_jp2": True, "mct": 0} | options)
    return buffer.getvalue()


def encode_jpeg(pixels, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=95, **options)
    return buffer.getvalue()


def split_frames(pixels):
    height, width, _ = pixels.shape
    padded = np.pad(pixels, ((0, -height % FRAME_SIZE), (0, -width % FRAME_SIZE), (0, 0)), "edge")
    return [
        padded[top : top + FRAME_SIZE, left : left + FRAME_SIZE]
        for top in range(0, height, FRAME_SIZE)
        for left in range(0, width, FRAME_SIZE)
    ]


def write_dicom_level(path, frames, size, photometric, mpp=0.5, **attributes):
    """Write encoded `frames` as a TILED_FULL level of `size` (width, height)."""
    dataset, measures, shared_group = Dataset(), Dataset(), Dataset()
    dataset.file_meta = FileMetaDataset()
    is_jpeg = frames[0].startswith(b"\xff\xd8")
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit if is_jpeg else uid.JPEG2000
    measures.PixelSpacing = [f"{mpp / 1000:g}"] * 2
    shared_group.PixelMeasuresSequence = [measures]
    dataset.update(
        {
            "ImageType": ["DERIVED", "PRIMARY", "VOLUME", "NONE"],
            "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
            "SOPInstanceUID": uid.generate_uid(entropy_srcs=[path.name]),
            "SeriesInstanceUID": uid.generate_uid(entropy_srcs=[path.parent.name]),
            "DimensionOrganizationType": "TILED_FULL",
            "SamplesPerPixel": 3,
            "PhotometricInterpretation": photometric,
            "PlanarConfiguration": 0,
            "NumberOfFrames": len(frames),
            "Rows": FRAME_SIZE,
            "Columns": FRAME_SIZE,
            "BitsAllocated": 8,
            "BitsStored": 8,
            "HighBit": 7,
            "PixelRepresentation": 0,
            "TotalPixelMatrixColumns": size[0],
            "TotalPixelMatrixRows": size[1],
            "SharedFunctionalGroupsSequence": [shared_group],
            "PixelData": encaps.encapsulate(frames),
        }
        | attributes
    )
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
