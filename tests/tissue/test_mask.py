from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tifffile
from PIL import Image

import wsitool
from tests.slide_files import make_tissue_image, write_slide
from wsitool.errors import InputError
from wsitool.recipes import MaskRecipe
from wsitool.tissue.mask import find_tissue

TISSUE_SLICES = np.s_[100:220, 100:280]


def make_overview(glass=(240, 240, 240)):
    """Return a 400 × 300 overview at 8 mpp, with scanner noise."""
    pixels = make_tissue_image(400, 300, (100, 100, 180, 120), glass=(240, 240, 240))
    noise = np.random.default_rng(0).integers(-1, 2, pixels.shape)
    return (pixels * np.divide(glass, 240) + noise).clip(0, 255).astype("u1")


def compute_mask(image, mpp=8, **recipe):
    return find_tissue(image, mpp, MaskRecipe(**recipe)).mask


def assert_mask_matches_tissue(mask):
    assert mask[TISSUE_SLICES].mean() > 0.99
    assert mask.sum() < 1.06 * mask[TISSUE_SLICES].size


@pytest.mark.parametrize(
    "glass", [(255, 255, 255), (240, 240, 240), (190, 190, 190), (238, 228, 195), (150, 160, 125)]
)
@pytest.mark.parametrize("fill", [None, 0, 255])
def test_tissue_is_found_against_any_glass_and_fill(glass, fill):
    image = make_overview(glass)
    if fill is not None:
        image[:, :90] = image[240:] = fill
    assert_mask_matches_tissue(compute_mask(image))


@pytest.mark.parametrize(
    "ink", [(30, 70, 170), (40, 150, 120), (25, 22, 30), (215, 35, 45), (130, 50, 190)]
)
def test_ink_is_excluded_unless_keep_ink_is_set(ink):
    image = make_overview()
    image[20:60, 30:370] = ink
    assert_mask_matches_tissue(compute_mask(image))
    # Black has no stain color, so it is excluded in both cases.
    assert compute_mask(image, keep_ink=True)[20:60, 30:370].all() == (max(ink) > 30)


@pytest.mark.parametrize("stain", [(70, 35, 120), (200, 55, 95), (120, 80, 50), (228, 218, 232)])
def test_lymphocytes_blood_dab_and_faint_stain_are_tissue(stain):
    image = make_overview()
    image[120:200, 120:260] = stain
    assert_mask_matches_tissue(compute_mask(image))


@pytest.mark.parametrize("mpp", [4, 8, 16])
def test_area_thresholds_are_independent_of_mpp(mpp):
    image = make_overview()
    image[20:28, 20:28] = image[20:40, 60:80] = (220, 130, 180)  # 0.004 and 0.026 mm²
    image[120:134, 120:134] = image[160:190, 200:230] = 240  # 0.013 and 0.058 mm²
    resized_image = Image.fromarray(image).resize((3200 // mpp, 2400 // mpp), Image.Resampling.BOX)
    mask = compute_mask(np.asarray(resized_image), mpp)
    centers = [(24, 24), (30, 70), (127, 127), (175, 215)]
    assert [mask[y * 8 // mpp, x * 8 // mpp] for y, x in centers] == [False, True, True, False]


def test_bare_glass_gives_empty_mask():
    assert not compute_mask(make_overview()[:90]).any()


def test_image_without_glass_gives_full_mask():
    assert compute_mask(make_overview()[TISSUE_SLICES]).all()


@pytest.mark.parametrize("method", ["glass", "hue", "none"])
def test_dark_field_image_is_rejected(method):
    with pytest.raises(InputError, match="brightfield"):
        compute_mask(make_overview() * np.array([0, 0, 1], np.uint8), method=method)


def test_real_biopsy_mask_matches_panda_labels(real_data):
    (path,) = wsitool.mask(real_data / "slides/panda-biopsy-gleason-4+3.tiff").artifacts.values()
    labels = tifffile.imread(real_data / "annotations/panda-biopsy-gleason-4+3-labels.tiff")[..., 0]
    mask = Image.fromarray(safetensors.numpy.load_file(path)["mask"])
    mask = np.asarray(mask.resize(labels.shape[::-1]))
    assert mask[labels >= 2].mean() >= 0.95
    assert (labels[mask] > 0).mean() >= 0.95


def test_hue_method_segments_only_pink_tissue():
    image = make_overview()
    image[150:152, 120:260] = 240
    image[20:23, 20:23] = image[110, 110]
    image[40:80, 30:370] = (40, 150, 120)
    assert_mask_matches_tissue(compute_mask(image, method="hue"))


def test_hue_method_rejects_mask_options():
    with pytest.raises(wsitool.UsageError, match="no mask option"):
        MaskRecipe("hue", min_stain=0.1)


@pytest.mark.parametrize("name", ["panda-biopsy-gleason-4+3.tiff", "CMU-1-Small-Region.svs"])
def test_hue_method_agrees_with_default_on_real_slides(real_data, cli, name):
    hue_mask, glass_mask = (
        safetensors.numpy.load_file(
            cli("mask", real_data / "slides" / name, "--mask-method", method).stdout.strip()
        )["mask"]
        for method in ("hue", "glass")
    )
    assert (hue_mask & glass_mask).sum() / (hue_mask | glass_mask).sum() > 0.8


def make_tissue_on_black():
    image = np.zeros_like(make_overview())
    image[TISSUE_SLICES] = make_overview()[TISSUE_SLICES]
    return image


def test_tissue_on_black_fill_is_accepted():
    assert compute_mask(make_tissue_on_black())[TISSUE_SLICES][4:-4, 4:-4].all()


def test_fluorescence_with_bright_spots_is_rejected():
    image = (make_tissue_on_black() * [0.9, 0.2, 1] + 6).astype(np.uint8)
    image[120:150, 120:150] = 250
    with pytest.raises(InputError, match="fluorescence"):
        compute_mask(image)


def test_pale_immunostain_is_distinguished_from_coverslip_edge():
    image = make_overview()
    image[100:220, 100:190], image[100:220, 190:280] = (95, 60, 35), (222, 222, 236)
    image[:, 330:336] = (120, 122, 125)
    assert_mask_matches_tissue(compute_mask(image))


def test_fat_is_detected_by_its_membranes():
    image = make_overview()
    fat = image[120:200, 120:260]
    fat[:] = 240
    fat[::11], fat[:, ::11] = (225, 185, 210), (225, 185, 210)
    assert_mask_matches_tissue(compute_mask(image))


def test_method_none_keeps_whole_image(cli):
    write_slide(Path("a.tif"))
    path = cli("mask", "a.tif", "--mask-method", "none").stdout.strip()
    assert safetensors.numpy.load_file(path)["mask"].all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (3, 3)])
def test_tiny_image_is_segmented(shape):
    image = make_overview()[TISSUE_SLICES][: shape[0], : shape[1]]
    assert compute_mask(image, min_area=0).all()


def test_noisy_glass_is_not_classified_as_fat():
    noise = np.random.default_rng(0).normal(0, 3, (300, 400, 1))
    assert_mask_matches_tissue(
        compute_mask((make_overview() + noise).clip(0, 255).astype(np.uint8))
    )
