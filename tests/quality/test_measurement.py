"""The stain, fold and duplicate measurements of `qc`."""

from itertools import permutations

import numpy as np
import pytest
from PIL import Image

from tests.tissue.images import compress_as_jpeg
from wsitool.quality.folds import find_folds
from wsitool.quality.measurement import measure_stain
from wsitool.quality.signature import compute_signature, find_duplicates
from wsitool.recipes import MaskRecipe
from wsitool.tissue.mask import find_tissue

GLASS_COLOR = np.float32((244, 243, 243))


def test_blank_tile_has_no_stain():
    assert measure_stain(np.full((1, 256, 256, 3), GLASS_COLOR, np.uint8), GLASS_COLOR) is None


def test_stain_is_measured_relative_to_background():
    tile = np.full((90, 90, 3), (200, 200, 160), np.uint8)
    tile[:45] = (160, 100, 120)
    color, strength = measure_stain(tile[None], np.float32((200, 200, 160)))
    transmittance = np.array([0.8, 0.5, 0.75])
    assert list(bytes.fromhex(color[1:])) == pytest.approx(255 * transmittance, abs=5)
    assert strength == pytest.approx(-np.log(transmittance).mean(), rel=0.05)


def test_band_of_doubled_density_is_detected_as_fold(real_data):
    image = np.array(Image.open(real_data / "overviews/red-pen-detail.png").convert("RGB"))
    image, mask = image[100:280, 230:], np.ones((180, 241), bool)
    assert find_folds(image, mask, GLASS_COLOR, 8).mean() < 0.01
    image[80:96] = image[80:96] * (image[96:112] / GLASS_COLOR).clip(max=1)
    folds = find_folds(image, mask, GLASS_COLOR, 8)
    assert folds[80:96].mean() > 0.4  # `find_folds` detects only part of a fold's area
    assert folds[76:100].sum() > 0.9 * folds.sum()


def test_signatures_match_only_for_copies_of_same_section(skin):
    original = Image.fromarray(skin).reduce(2)
    is_tissue = np.asarray(original)[..., 1:2] < 225
    other_tissue = np.tile(np.asarray(original)[950:1400, 550:700], (4, 9, 1))[:1600, :1300]
    images = [
        original,
        compress_as_jpeg(original, 30),
        original.transpose(Image.Transpose.TRANSPOSE).crop((40, 90, 1600, 1250)),
        # The last two images have the original's contour, but different content.
        Image.fromarray(np.where(is_tissue, other_tissue, original)),
        Image.fromarray(np.where(is_tissue, other_tissue[::-1, ::-1], original)),
    ]
    overviews = [np.asarray(image.reduce(8)) for image in images]
    signatures = [
        compute_signature(image, find_tissue(image, 8, MaskRecipe()).mask) for image in overviews
    ]
    assert set(find_duplicates(np.stack(signatures))) == set(permutations(range(3), 2))
