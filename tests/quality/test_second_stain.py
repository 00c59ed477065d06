"""Detection of a separate section with another stain."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wsitool
from tests.slide_files import write_slide
from tests.tissue.images import GLASS_COLOR, restain
from wsitool.quality.second_stain import find_second_stain
from wsitool.recipes import MaskRecipe
from wsitool.tissue.background import estimate_background_color
from wsitool.tissue.mask import find_tissue


def measure_second_stain_fraction(image, mpp=8):
    mask, ink, _ = find_tissue(image, mpp, MaskRecipe())
    return find_second_stain(image, mask, ink, estimate_background_color(image), mpp)[mask].mean()


def join_sections(first, second, gap_width=150):
    gap = np.full((len(first), gap_width, 3), GLASS_COLOR, np.uint8)
    return np.hstack([first, gap, second])


@pytest.mark.parametrize(
    ("stain", "thickness", "gap_width", "expected_fraction"),
    [("brown", 1, 150, 0.5), ("blue", 1, 150, 0.5), ("brown", 1, 0, 0), (None, 0.4, 150, 0)],
    ids=["DAB", "blue stain", "adjacent section", "paler section"],
)
def test_only_distant_section_of_other_color_is_detected(
    skin_overview, stain, thickness, gap_width, expected_fraction
):
    image = join_sections(skin_overview, restain(skin_overview, stain, thickness), gap_width)
    assert measure_second_stain_fraction(image) == pytest.approx(expected_fraction, abs=0.03)


@pytest.mark.parametrize(("name", "mpp"), [("ihc-coverslip-edge.png", 8), ("msk-00163.jpg", 30)])
def test_real_fragments_of_one_stain_are_not_detected(real_data, name, mpp):
    """The fragments differ in their amounts of DAB, fat and ink."""
    image = np.asarray(Image.open(real_data / "overviews" / name).convert("RGB"))
    assert measure_second_stain_fraction(image, mpp) == 0


def test_qc_names_control_section(skin_overview):
    control = restain(skin_overview, "brown")
    control[100:] = GLASS_COLOR
    write_slide(Path("a.tif"), join_sections(restain(skin_overview, "blue", 0.3), control), mpp=8)
    (row,) = wsitool.qc("a.tif").table.to_dicts()
    assert row["concern_kinds"] == ["second-stain"]
    assert 0.2 < row["second_stain_mm2"] / row["tissue_mm2"] < 0.4
