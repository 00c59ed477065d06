"""Fast generation of large Aperio slides. The texture repeats, so few tiles need encoding."""

import os
from functools import cache
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import tifffile
from PIL import Image

from wsitool.synthetic.tissue import draw_biopsy

STORED_TILE_SIZE, BACKGROUND_VALUE = 240, 243
MARGIN = 1024  # pixels of background around the tissue
CODECS = {  # name → (TIFF compression code, encoder)
    "jpeg": (7, lambda pixels: imagecodecs.jpeg8_encode(pixels, level=80)),
    "jpeg2000": (33005, lambda pixels: imagecodecs.jpeg2k_encode(pixels, 38, codecformat="j2k")),
}


@cache
def load_texture(scale):
    """Return real H&E from WSITOOL_TEST_DATA, or else synthetic tissue, mirrored for tiling."""
    if data := os.environ.get("WSITOOL_TEST_DATA"):
        slide = openslide.OpenSlide(Path(data, "slides/CMU-1-Small-Region.svs"))
        crop = slide.read_region((720, 1920), 0, (720, 720)).convert("RGB")
    else:
        crop = draw_biopsy("low", np.random.default_rng(0))[0].crop((900, 150, 1620, 870))
    size = round(720 * scale)
    pixels = np.asarray(crop.resize((size, size), Image.Resampling.LANCZOS))
    return np.pad(pixels, [(0, size), (0, size), (0, 0)], "symmetric")


@cache
def encode_tile(scale, codec, y_span, x_span):
    """Encode one tile. Each span is (offset in the texture, tissue start, tissue end) in pixels."""
    source, pixels = (
        load_texture(scale),
        np.full((STORED_TILE_SIZE, STORED_TILE_SIZE, 3), BACKGROUND_VALUE, np.uint8),
    )
    rows, columns = (
        (offset + np.arange(*span)) % len(source) for offset, *span in (y_span, x_span)
    )
    pixels[slice(*y_span[1:]), slice(*x_span[1:])] = source[np.ix_(rows, columns)]
    return bytes(CODECS[codec][1](pixels))


def write_svs(path, tissue_size, objective=40, codec="jpeg", seed=0, downsamples=(1, 4, 16)):
    """Write a slide with `tissue_size` (width, height) pixels of tissue. `seed` varies its hash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    description = f"Aperio Image Library v12\r\n|Scan = {seed}|MPP = {10 / objective}"
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in downsamples:
            scale = objective / 20 / downsample
            width, height = ((size + 2 * MARGIN) // downsample for size in tissue_size)
            spans = [
                _list_spans(size, MARGIN // downsample, len(load_texture(scale)))
                for size in (height, width)
            ]
            tiff.write(
                (encode_tile(scale, codec, *tile_spans) for tile_spans in product(*spans)),
                shape=(height, width, 3),
                dtype="uint8",
                tile=(STORED_TILE_SIZE, STORED_TILE_SIZE),
                compression=CODECS[codec][0],
                photometric="ycbcr" if codec == "jpeg" else "rgb",
                description=description,
                metadata=None,
            )
    return path


def _list_spans(length, margin, period):
    spans = []
    for start in range(0, length, STORED_TILE_SIZE):
        tissue_start, tissue_end = np.clip(
            [margin - start, length - margin - start], 0, STORED_TILE_SIZE
        ).tolist()
        spans.append(
            (start % period, tissue_start, tissue_end) if tissue_start < tissue_end else (0, 0, 0)
        )
    return spans
