"""Masks of real slides, original and transformed. The boxes and ink colors are model-labelled."""

from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from PIL import Image
from scipy import ndimage

import wsitool
from tests.markers import mark_benchmarks
from tests.slide_files import write_slide
from tests.tissue.images import GLASS_COLOR, STAIN_DENSITIES, restain
from wsitool.recipes import MaskRecipe
from wsitool.tissue.mask import find_tissue

SKIN_AREA_MM2 = 0.69


def read_image(real_data, name, downsample=1):
    return np.asarray(Image.open(real_data / name).convert("RGB").reduce(downsample))


def compute_mask(image, mpp=8):
    return find_tissue(image, mpp, MaskRecipe()).mask


def compute_area_mm2(mask):
    return mask.sum() * 0.008**2


def add_black_fill(image, downsample=1):
    result = np.zeros_like(image)
    scanned_area = np.s_[
        100 // downsample : 3067 // downsample, 200 // downsample : 2420 // downsample
    ]
    result[scanned_area] = image[scanned_area]
    return result


def count_tiles(cli, slide, *options):
    path = cli("tile", slide, *options).stdout.strip()
    return len(pl.read_parquet(path))


def test_brown_and_blue_nuclei_are_kept_despite_gray_average(real_data, cli):
    path = real_data / "slides/ki67-ihc.ome.tif"
    assert count_tiles(cli, path, "--mpp", 0.5, "--size", 256) in (13, 14, 15)


def test_fragments_are_separated_from_coverslip_edge_and_streak(real_data):
    image = read_image(real_data, "overviews/ihc-coverslip-edge.png")
    tissue = find_tissue(image, 8, MaskRecipe())
    fragments = np.zeros_like(tissue.mask)
    fragments[235:, 545:890] = fragments[115:360, 935:1260] = True
    assert tissue.mask[~fragments].sum() < 0.05 * tissue.mask.sum()
    main_fragment = np.s_[280:, 545:890]
    assert tissue.mask[main_fragment][image[main_fragment].mean(axis=2) < 200].mean() > 0.99
    assert not tissue.warning.is_significant


@pytest.mark.parametrize("name", ["1", "2", "32", "34", "48"])
def test_dim_photographs_are_all_tissue(real_data, name):
    assert compute_mask(read_image(real_data, f"fields/luteal/{name}.JPG", 16)).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(add_black_fill, marks=pytest.mark.benchmark),
        pytest.param(
            lambda image: (image * np.float32((238, 228, 195) / GLASS_COLOR)).astype(np.uint8),
            marks=pytest.mark.benchmark,
        ),
        partial(restain, thickness=3),
    ],
    ids=["black fill", "tinted glass", "dark section"],
)
def test_tissue_extent_is_independent_of_fill_tint_and_thickness(skin, cli, transform):
    write_slide(Path("a.tif"), transform(skin), downsamples=(1, 4, 16), compression="jpeg")
    mask = safetensors.numpy.load_file(wsitool.mask("a.tif").artifacts["a"])["mask"]
    assert compute_area_mm2(mask) == pytest.approx(SKIN_AREA_MM2, rel=0.04)
    assert count_tiles(cli, "masks", "--mpp", 0.5) == pytest.approx(39, abs=1)


@pytest.mark.parametrize("stain", mark_benchmarks(["blue", "green"], ["blue"]))
@pytest.mark.parametrize(("name", "mpp"), [("coverslip-edge.png", 25), ("red-pen-detail.png", 8)])
def test_solid_special_stains_are_not_ink(real_data, stain, name, mpp):
    image = read_image(real_data, f"overviews/{name}")[100:, 240:]
    assert compute_mask(restain(image, stain), mpp)[image[..., 1] < 180].mean() > 0.98


@pytest.mark.parametrize("name", mark_benchmarks(["pen-black", "pen-green"], ["pen-green"]))
def test_annotated_pen_marks_are_excluded(real_data, name):
    ink = read_image(real_data, f"overviews/{name}-ink.png")[..., 0] > 127
    assert compute_mask(read_image(real_data, f"overviews/{name}.png"), 25)[ink].mean() <= 0.03


@pytest.mark.parametrize(
    ("name", "mpp", "ink_free_area"),
    [
        ("three-pens", 32, np.s_[150:195, 140:185]),
        ("three-pens", 16, np.s_[150:195, 140:185]),
        ("red-pen-detail", 8, np.s_[100:280, 230:]),
        ("red-pen-detail", 4, np.s_[100:280, 230:]),
    ],
)
def test_red_ink_is_excluded(real_data, name, mpp, ink_free_area):
    image = read_image(real_data, f"overviews/{name}.png")
    red, green, blue = np.moveaxis(image.astype(int), 2, 0)
    ink = ndimage.binary_opening((red - green > 100) & (red - blue > 75), iterations=2)
    mask = compute_mask(image, mpp)
    assert ink.mean() > 0.02
    assert mask[ink].mean() <= 0.03
    assert mask[ink_free_area].mean() > 0.98


def test_fat_is_distinguished_from_adjacent_glass_and_ink(real_data):
    image = read_image(real_data, "overviews/fatty-breast-pen.jpg", 2)
    left_mask, right_mask = (
        compute_mask(image[1300:1854, 100:850]),
        compute_mask(image[500:1000, 1700:2450]),
    )
    assert left_mask[300:, 40:340].mean() > 0.95
    assert left_mask[:80, 100:400].mean() < 0.05
    assert right_mask[:220, :150].mean() > 0.95
    red, green, _ = np.moveaxis(image[500:1000, 1700:2450].astype(int), 2, 0)
    assert right_mask[green - red > 40].mean() <= 0.03


@pytest.mark.parametrize("ink", [(0.9, 0.15, 0.2), (0.15, 0.3, 0.8), (0.1, 0.6, 0.45), (0.15,) * 3])
@pytest.mark.parametrize(("width", "is_opaque"), [(40, False), (13, False), (25, True)])
def test_stroke_across_tissue_removes_only_inked_area(skin_overview, ink, width, is_opaque):
    image, stroke = skin_overview.copy(), slice(100, 100 + width)
    blended_pixels = image[stroke] * np.array(ink)
    image[stroke] = 0.2 * image[stroke] + 0.8 * GLASS_COLOR * ink if is_opaque else blended_pixels
    mask, expected = compute_mask(image), compute_mask(skin_overview)
    assert mask[stroke].mean() <= 0.03
    expected[92 : 108 + width] = False
    assert mask[expected].mean() > 0.95


def test_hemorrhage_is_kept_on_slide_with_red_ink(real_data):
    assert (
        compute_mask(read_image(real_data, "overviews/three-pens.png"), 32)[465:482, 85:125].mean()
        > 0.7
    )


def test_dry_streaks_of_detected_pen_are_excluded(real_data):
    image = np.full((400, 300, 3), GLASS_COLOR, np.uint8)
    image[100:] = read_image(real_data, "overviews/coverslip-edge.png")[200:500, 250:550]
    image[10:25, 20:280] = (220, 30, 50)
    dry_density = np.random.default_rng(0).uniform(0.5, 1.5, (15, 120, 1))
    image[60:75, 20:140] = GLASS_COLOR * np.exp(-dry_density * (0.1, 1.2, 0.9))
    mask = compute_mask(image, 32)
    assert not mask[:90].any()
    assert mask[100:][image[100:, :, 1] < 200].mean() > 0.99


def test_high_resolution_patches_distinguish_dense_cells_from_ink(skin):
    """Dense blue cells and blue ink of the same mean color are identical in the overview."""
    rng = np.random.default_rng(0)
    # Each 16 µm square has the same number of nuclei.
    is_nucleus = rng.permuted(np.tile(np.arange(16) < 6, (36, 36, 1)), axis=2)
    is_nucleus = is_nucleus.reshape(36, 36, 4, 4).repeat(2, 2).repeat(2, 3)
    is_nucleus = is_nucleus.transpose(0, 2, 1, 3).reshape(288, 288, 1)
    dense_cells = np.where(is_nucleus, (25, 60, 150), (110, 160, 225))
    for name, patch in {"cells": dense_cells, "ink": dense_cells.mean((0, 1))}.items():
        image = np.array(Image.fromarray(skin).reduce(4))
        image[480:768, 16:304] = patch
        write_slide(Path(f"{name}.tif"), image, mpp=2)
        mask = safetensors.numpy.load_file(wsitool.mask(f"{name}.tif").artifacts[name])["mask"]
        assert mask[125:185, 10:50].mean() == (name == "cells")


@pytest.mark.parametrize("thickness", mark_benchmarks([0.5, 1, 2, 3], [0.5, 3]))
@pytest.mark.parametrize("stain", [None, *STAIN_DENSITIES])
def test_area_is_independent_of_stain_and_illumination(skin_overview, stain, thickness):
    rng = np.random.default_rng(round(2 * thickness))
    for has_fill in (False, True):
        tint, brightness = rng.uniform(0.8, 1, 3), rng.uniform(0.5, 1)
        image = (restain(skin_overview, stain, thickness) * tint * brightness).astype(np.uint8)
        tissue = find_tissue(add_black_fill(image, 16) if has_fill else image, 8, MaskRecipe())
        assert compute_area_mm2(tissue.mask) == pytest.approx(SKIN_AREA_MM2, rel=0.1)
        assert not tissue.warning.is_significant


@pytest.mark.parametrize("stain", ["blue", "red", "brown"])
@pytest.mark.parametrize("ink", [(0.9, 0.15, 0.2), (0.15, 0.3, 0.8), (0.15,) * 3])
def test_stroke_across_thick_section_is_excluded(skin_overview, stain, ink):
    image, stroke = restain(skin_overview, stain, thickness=3), slice(100, 125)
    image[stroke] = 0.2 * image[stroke] + 0.8 * GLASS_COLOR * ink
    mask, expected = compute_mask(image), compute_mask(skin_overview)
    assert mask[stroke].mean() <= 0.1
    expected[92:133] = False
    assert mask[expected].mean() > 0.95


def test_small_core_has_no_mask_warning(skin_overview):
    core = np.full((80, 80, 3), GLASS_COLOR, np.uint8)
    disk = np.hypot(*np.mgrid[-40:40, -40:40]) < 29
    core[disk] = skin_overview[120:200, 40:120][disk]
    tissue = find_tissue(core, 8, MaskRecipe())
    assert compute_area_mm2(tissue.mask) < 0.2
    assert tissue.warning.score < 0.05


def test_omitted_tissue_raises_mask_warning(skin_overview):
    half_brown_image = skin_overview.copy()
    half_brown_image[:130] = restain(half_brown_image[:130], "brown")
    warning = find_tissue(half_brown_image, 8, MaskRecipe("hue")).warning
    assert warning.is_significant
    assert "left out" in warning.reason


@pytest.mark.parametrize(
    ("name", "mpp"),
    mark_benchmarks(
        [
            ("faint.png", 32),
            ("coverslip-edge.png", 25),
            ("msk-00217.jpg", 30),
            ("msk-00244.jpg", 30),
        ],
        [("faint.png", 32), ("msk-00244.jpg", 30)],
    ),
)
def test_smooth_pink_or_violet_tissue_is_kept(real_data, name, mpp):
    """These slides contain pale tissue, lymph nodes, necrosis and blood."""
    image = read_image(real_data, f"overviews/{name}")
    red, green, blue = np.moveaxis(image.astype(int), 2, 0)
    is_stained = ndimage.binary_opening(red + blue - 2 * green > 25, iterations=2)
    is_stained &= ndimage.minimum_filter(red, 25) > 60  # excludes black ink and its fringe
    assert compute_mask(image, mpp)[is_stained].mean() > 0.99


@pytest.mark.slow
def test_real_scanner_noise_is_not_classified_as_fat(real_data):
    (path,) = wsitool.mask(real_data / "slides/faint-ihc-jpeg2000.svs").artifacts.values()
    assert 0.2 < compute_area_mm2(safetensors.numpy.load_file(path)["mask"]) < 0.3
