"""Exclusion of unscanned areas and glass, and the diagnosis of an empty mask."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from tests.slide_files import make_tissue_image, write_slide
from wsitool.recipes import MaskRecipe
from wsitool.tissue.mask import find_tissue


def compute_mask(cli, *arguments):
    return safetensors.numpy.load_file(cli("mask", *arguments).stdout.strip())["mask"]


@pytest.mark.parametrize("fill", [8, (10, 8, 13), 30, 128])
def test_dark_fill_beside_tissue_keeps_its_area(cli, fill):
    pixels = make_tissue_image(200, 150, (50, 40, 96, 72))  # at 8 mpp
    pixels = (240 - (240 - pixels.astype(int)) // 4).astype(np.uint8)  # a pale stain
    pixels[:, :50] = pixels[112:] = fill
    mask = compute_mask(cli, write_slide(Path("a.tif"), pixels, mpp=8, compression="jpeg"))
    assert mask.sum() == pytest.approx(96 * 72, rel=0.05)


@pytest.mark.parametrize("fill", [8, 16, 50, 128])
@pytest.mark.parametrize("noise_std", [0, 2])
def test_dark_fill_beside_real_tissue_keeps_its_area(cli, skin_overview, fill, noise_std):
    scanned_area = np.s_[56:192, 56:106]
    areas = []
    for background in (243, fill):
        noise = np.random.default_rng(0).normal(0, noise_std, skin_overview.shape)
        image = (background + noise).clip(0, 255).astype(np.uint8)
        image[scanned_area] = skin_overview[scanned_area]
        areas.append(compute_mask(cli, write_slide(Path(f"{background}.tif"), image, mpp=8)).sum())
    assert areas[1] == pytest.approx(areas[0], rel=0.05)


@pytest.mark.parametrize("fill", [80, 100, 128, 150, 190])
def test_gray_fill_without_visible_glass_keeps_all_tissue(skin_overview, fill):
    scanned_area = np.s_[125:190, 70:100]
    image = np.random.default_rng(0).normal(fill, 2, skin_overview.shape).astype(np.uint8)
    image[scanned_area] = skin_overview[scanned_area]
    mask = find_tissue(image, 8, MaskRecipe()).mask
    assert mask[scanned_area].mean() > 0.97
    assert mask.sum() < 1.1 * mask[scanned_area].size


def test_unevenly_lit_real_glass_is_not_classified_as_fat(cli, real_data):
    mask = compute_mask(cli, real_data / "slides/brown-stain.ndpi")
    assert not mask[:155, :100].any()
    assert mask[200:500, 110:250].mean() > 0.99


def test_error_for_tiny_image_suggests_min_area(cli):
    Image.fromarray(make_tissue_image(640, 480, (0, 0, 640, 480))).save("a.jpg")  # 0.003 mm²
    message = cli("mask", "a.jpg", "--slide-mpp", 0.1, status=1).stderr
    assert "give --min-area 0" in message
    assert "--min-stain" not in message
    assert compute_mask(cli, "a.jpg", "--slide-mpp", 0.1, "--min-area", 0).all()


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_error_identifies_grayscale_image(cli, mode):
    Image.fromarray(make_tissue_image()).convert("L").convert(mode).save("a.jpg")
    message = cli("mask", "a.jpg", "--slide-mpp", 0.5, status=1).stderr
    assert "grayscale" in message
    assert "--min-stain" not in message
    assert compute_mask(cli, "a.jpg", "--slide-mpp", 0.5, "--mask-method", "none").all()


def test_error_for_ink_only_slide_suggests_keep_ink(cli):
    pixels = np.full((150, 400, 3), 240, np.uint8)
    pixels[50:90, 30:370] = 30, 70, 170
    assert "--keep-ink" in cli("mask", write_slide(Path("a.tif"), pixels, mpp=8), status=1).stderr
