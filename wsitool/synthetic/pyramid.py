"""Writing an image as a pyramidal TIFF that OpenSlide opens."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

UM_PER_CM = 1e4


def write_pyramid(path: Path, image: Image.Image, mpp: float, description: str) -> None:
    with tifffile.TiffWriter(path) as tiff:
        for downsample in (1, 4, 16):
            tiff.write(
                np.asarray(image.reduce(downsample)),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 85},
                resolution=(UM_PER_CM / (mpp * downsample),) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(downsample > 1),
                description=description,
                metadata=None,
            )
