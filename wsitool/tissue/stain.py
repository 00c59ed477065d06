"""Stain normalization: a slide's color statistics, and the transform to those of a reference.

Reinhard et al. (2001) match the mean and std of each lαβ channel. Macenko et al. (2009) estimate
two stain vectors and match their concentrations. Both transforms are affine in log space.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.errors import InputError
from wsitool.recipes import StainMethod, StainRecipe
from wsitool.slides.level import Pixels

FloatArray = NDArray[np.float64]

MIN_CHROMA = 12  # max minus min channel of a stained pixel, in gray levels; background has less
MIN_PIXEL_COUNT = 100
MAX_PIXEL_COUNT = 500_000

RGB_TO_LMS = np.array(
    [[0.3811, 0.5783, 0.0402], [0.1967, 0.7244, 0.0782], [0.0241, 0.1288, 0.8444]]
)
LOG_LMS_TO_LAB = np.array([[1, 1, 1], [1, 1, -2], [1, -1, 0]]) / np.sqrt([[3], [6], [2]])
MIN_STD = 1e-3  # prevents division by zero for a constant channel
MIN_STAIN_DENSITY = 0.15  # optical density; the stain direction of a paler pixel is noise
MIN_STAIN_ANGLE = np.radians(3)  # two stain vectors at a smaller angle cannot be separated

# The statistics of CMU-1-Small-Region.svs, an H&E section that OpenSlide publishes under CC0.
REFERENCE_STATISTICS: dict[StainMethod, tuple[float, ...]] = {
    "none": (),
    "reinhard": (8.2985, -0.1229, 0.0517, 0.7076, 0.1053, 0.0315),
    "macenko": (0.7152, 0.5923, 0.371, 0.1921, 0.8353, 0.5151, 2.1621, 1.8161),
}


class StainTransform(NamedTuple):
    """An affine color transform in log space, applied to each pixel as a row vector `rgb`.

    rgb → exp(ln((rgb + 1) · basis) · matrix + offset) · basis⁻¹ − 1
    """

    basis: FloatArray
    matrix: FloatArray
    offset: FloatArray

    def __call__(self, pixels: Pixels) -> Pixels:
        basis, matrix, offset, inverse_basis = (
            array.astype(np.float32) for array in (*self, np.linalg.inv(self.basis))
        )
        # Transpose to [3, pixels], so that every operation runs over long contiguous rows.
        values = basis.T @ (pixels.reshape(-1, 3).T + np.float32(1))
        values = matrix.T @ np.log(values, out=values)
        values += offset[:, None]
        values = np.exp(values, out=values).T @ inverse_basis
        values -= 0.5  # undo the offset of 1, and add 0.5 so that truncation rounds
        return values.clip(0, 255, out=values).astype(np.uint8).reshape(pixels.shape)


def compute_stain_statistics(method: StainMethod, pixels: Pixels) -> tuple[float, ...]:
    """Compute the statistics of the stained pixels in RGB [..., 3].

    For "reinhard", return the three means and then the three standard deviations of the lαβ
    channels. For "macenko", return the two stain vectors (six values) and then the 99th percentile
    of each stain's concentration.
    """
    rows = pixels.reshape(-1, 3)
    rows = rows[:: len(rows) // MAX_PIXEL_COUNT + 1]
    stained_pixels = _check_pixel_count(rows[np.ptp(rows, axis=1) >= MIN_CHROMA]) + 1.0
    if method == "reinhard":
        lab = np.log(stained_pixels @ RGB_TO_LMS.T) @ LOG_LMS_TO_LAB.T
        return round_statistics([*lab.mean(0), *lab.std(0).clip(MIN_STD)])
    density = np.log(256 / stained_pixels)
    is_dense = density.min(axis=1) > MIN_STAIN_DENSITY
    vectors = _estimate_stain_vectors(_check_pixel_count(density[is_dense]))
    concentrations = np.percentile(density @ np.linalg.pinv(vectors), 99, axis=0)
    return round_statistics([*vectors.flat, *concentrations])


def round_statistics(values: Sequence[float]) -> tuple[float, ...]:
    """Round off platform-dependent digits, so that a recipe is identical on every machine."""
    return tuple(round(float(value), 4) for value in values)


def build_stain_transform(slide_statistics: Sequence[float], recipe: StainRecipe) -> StainTransform:
    """Build the transform from `slide_statistics` to `recipe.reference`."""
    source, target = np.array(slide_statistics), np.array(recipe.reference)
    if recipe.method == "reinhard":
        scale = target[3:] / source[3:]
        matrix = (LOG_LMS_TO_LAB.T * scale) @ LOG_LMS_TO_LAB  # orthogonal: Mᵀ is its inverse
        offset = (target[:3] - scale * source[:3]) @ LOG_LMS_TO_LAB
        return StainTransform(RGB_TO_LMS.T, matrix, offset)
    unmixing_matrix = np.linalg.pinv(source[:6].reshape(2, 3))
    matrix = (unmixing_matrix * target[6:] / source[6:]) @ target[:6].reshape(2, 3)
    return StainTransform(np.eye(3), matrix, np.log(256) * (1 - matrix.sum(0)))


def _check_pixel_count(rows: NDArray[np.uint8 | np.float64]) -> FloatArray:
    if len(rows) < MIN_PIXEL_COUNT:
        raise InputError("too little tissue is stained to measure its colors; use --stain none")
    return rows.astype(np.float64)


def _estimate_stain_vectors(density: FloatArray) -> FloatArray:
    """Return the two unit stain vectors [2, 3] of the optical `density` [n, 3], hematoxylin first.

    They lie at the 1st and 99th percentiles of the pixels' angles in the principal plane.
    """
    plane = np.linalg.eigh(density.T @ density)[1][:, [2, 1]].T
    plane[0] *= np.sign(plane[0].sum())
    first_component, second_component = plane @ density.T
    angles = np.percentile(np.arctan2(second_component, first_component), [1, 99])
    if np.ptp(angles) < MIN_STAIN_ANGLE:
        raise InputError("Macenko's method finds only one stain; use --stain reinhard")
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1) @ plane
    return np.asarray(vectors[np.argsort(-vectors[:, 0])])  # hematoxylin absorbs more red
