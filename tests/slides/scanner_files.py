"""Writers of minimal CZI and VSI files. They imitate the formats, and no scanner wrote them."""

import struct
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

CZI_XML = """<ImageDocument><Metadata><Information><Image>
<SizeX>{1}</SizeX><SizeY>{0}</SizeY><SizeS>{scene_count}</SizeS></Image></Information>
<Scaling><Items><Distance Id="X"><Value>5e-7</Value></Distance>
<Distance Id="Y"><Value>5e-7</Value></Distance></Items></Scaling></Metadata></ImageDocument>"""
CZI_HEADER_BYTES, CZI_BGR24, CZI_JPEG_XR = 544, 3, 4
ETS_HEADER_BYTES, ETS_TILE_SIZE = 292, 100


def pack_czi_segment(name, content):
    content += bytes(-len(content) % 32)
    return struct.pack("<16sqq", name, len(content), len(content)) + content


def write_czi(path, pixels, is_jpeg_xr=True, scene_count=1, z_count=1):
    """Write a CZI at 0.5 mpp, with one subblock of `pixels` for each scene and focal plane."""
    height, width, _ = pixels.shape
    data = imagecodecs.jpegxr_encode(pixels, 1.0) if is_jpeg_xr else pixels[..., ::-1].tobytes()
    body, entries = b"", []
    for scene, z in product(range(scene_count), range(z_count)):
        spans = {b"X": (scene * width, width), b"Y": (0, height), b"C": (0, 1), b"S": (scene, 1)}
        spans |= {b"M": (0, 1)} | ({b"Z": (z, 1)} if z_count > 1 else {})
        offset, compression = CZI_HEADER_BYTES + len(body), CZI_JPEG_XR * is_jpeg_xr
        entry = struct.pack("<2siqii6xi", b"DV", CZI_BGR24, offset, 0, compression, len(spans))
        entry += b"".join(
            struct.pack("<4sii4xi", key, *span, span[1]) for key, span in spans.items()
        )
        header = (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0")
        body += pack_czi_segment(b"ZISRAWSUBBLOCK", header + data)
        entries.append(entry)
    directory_offset = CZI_HEADER_BYTES + len(body)
    directory = struct.pack("<i124x", len(entries)) + b"".join(entries)
    body += struct.pack("<16sqq", b"ZISRAWDIRECTORY", len(directory), len(directory)) + directory
    xml = CZI_XML.format(height, width * scene_count, scene_count=scene_count).encode()
    metadata_offset = CZI_HEADER_BYTES + len(body)
    body += pack_czi_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    attachment_offset = CZI_HEADER_BYTES + len(body)
    body += pack_czi_segment(b"ZISRAWATTDIR", bytes(256))
    header = struct.pack("<ii44xqq4xq", 1, 0, directory_offset, metadata_offset, attachment_offset)
    Path(path).write_bytes(pack_czi_segment(b"ZISRAWFILE", header.ljust(512, b"\0")) + body)
    return Path(path)


def write_ets(path, pixels):
    """Write one level of JPEG tiles. The sides of `pixels` are multiples of ETS_TILE_SIZE."""
    size, body, records = ETS_TILE_SIZE, b"", []
    for row, column in np.ndindex(pixels.shape[0] // size, pixels.shape[1] // size):
        tile = pixels[row * size : (row + 1) * size, column * size : (column + 1) * size]
        data = imagecodecs.jpeg8_encode(np.ascontiguousarray(tile), level=95)
        offset = ETS_HEADER_BYTES + len(body)
        records.append(struct.pack("<5IQI4x", 4, column, row, 0, 0, offset, len(data)))
        body += data
    table_offset = ETS_HEADER_BYTES + len(body)
    container = struct.pack("<4s3IQI4xQI20x", b"SIS", 64, 2, 4, 64, 228, table_offset, len(records))
    image = struct.pack("<4s9I68x3B", b"ETS", 0x30001, 2, 3, 4, 2, 95, size, size, 1, 255, 255, 255)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((container + image).ljust(ETS_HEADER_BYTES, b"\0") + body + b"".join(records))
    return path


def write_vsi(path, pixels):
    """Write a VSI slide without a resolution, which has an overview image and one scene."""
    data_directory = path.with_name(f"_{path.stem}_")
    write_ets(data_directory / "stack1/frame_t.ets", pixels[::-1, ::-1])
    write_ets(data_directory / "stack10001/frame_t.ets", pixels)
    tifffile.imwrite(path, pixels[::10, ::10])
    return path
