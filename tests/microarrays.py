"""Generated tissue microarrays with known grid positions."""

import cv2
import numpy as np

from tests.slide_files import EOSIN, GLASS, write_slide

MPP, PITCH, RADIUS = 8, 110, 38  # cores of 0.6 mm at a pitch of 0.88 mm
TILING = {"mpp": [MPP], "size": 16}
MISSING_CORES = "A1", "B7", "C3", "C4", "F10"


def compute_core_centers(shape=(6, 10), missing=MISSING_CORES, degrees=4, seed=0, jitter=5):
    """Return the (x, y) of each core by its name, and the image's (rows, columns)."""
    rng, angle, centers = np.random.default_rng(seed), np.radians(degrees), {}
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    for row, column in np.ndindex(shape):
        center = PITCH * np.array([column, row]) @ rotation + rng.uniform(-jitter, jitter, 2)
        centers["ABCDEFGHIJKL"[row] + str(column + 1)] = center
    origin = np.min(list(centers.values()), axis=0) - 1.6 * PITCH
    width, height = np.max(list(centers.values()), axis=0) - origin + PITCH
    kept = {
        name: np.rint(xy - origin).astype(int)
        for name, xy in centers.items()
        if name not in missing
    }
    return kept, (int(height), int(width))


def draw_disks(shape, centers, radius=RADIUS):
    mask = np.zeros(shape, np.uint8)
    for center in centers:
        cv2.circle(mask, tuple(map(int, center)), radius, 1, cv2.FILLED)
    return mask > 0


def write_tissue(path, mask, seed=0):
    """Write a slide at MPP that has textured tissue in `mask`."""
    noise = np.random.default_rng(seed).integers(0, 70, mask.shape)
    pixels = np.where(mask[..., None], EOSIN - noise[..., None], GLASS).astype(np.uint8)
    return write_slide(path, pixels, MPP, downsamples=(1,), compression=None)


def write_microarray(path, seed=0, **layout):
    """Write a microarray's slide. Return the (x, y) of each core by its name."""
    centers, shape = compute_core_centers(seed=seed, **layout)
    write_tissue(path, draw_disks(shape, centers.values()), seed)
    return centers
