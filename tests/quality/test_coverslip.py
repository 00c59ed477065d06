"""Detection of a coverslip edge across the tissue."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import wsitool
from tests.slide_files import make_tissue_image, write_slide
from wsitool.quality.coverslip import find_coverslip_edge
from wsitool.recipes import MaskRecipe
from wsitool.tissue.background import estimate_background_color
from wsitool.tissue.mask import find_tissue


def measure_crossing_mm(image, mpp=8):
    mask = find_tissue(image, mpp, MaskRecipe()).mask
    return find_coverslip_edge(image, mask, estimate_background_color(image), mpp).crossing_mm


@pytest.mark.parametrize(
    ("endpoints", "width", "expected_mm"),
    [
        ((0, 200, 500, 200), 4, 2.4),
        ((250, 0, 250, 400), 4, 1.6),
        ((50, 0, 450, 400), 4, 1.6 * 2**0.5),
        ((0, 40, 500, 60), 4, 0),
        ((100, 200, 400, 200), 4, 0),
        ((0, 200, 500, 200), 60, 0),
    ],
    ids=["horizontal", "vertical", "diagonal", "beside tissue", "only in tissue", "pen stroke"],
)
def test_crossing_length_of_drawn_line(endpoints, width, expected_mm):
    """The tissue is a rectangle of 2.4 × 1.6 mm."""
    image = Image.fromarray(make_tissue_image(500, 400, (100, 100, 300, 200)))
    ImageDraw.Draw(image).line(endpoints, (70, 70, 70), width)
    assert measure_crossing_mm(np.asarray(image)) == pytest.approx(expected_mm, rel=0.25)


@pytest.mark.parametrize(
    ("name", "mpp", "is_crossed"),
    [
        ("coverslip-edge.png", 25, True),
        ("ihc-coverslip-edge.png", 8, False),  # the edge lies beside the tissue
        ("msk-00082.jpg", 30, False),  # a straight pen stroke crosses the tissue
        ("red-pen-detail.png", 8, False),
    ],
)
def test_real_overview_is_flagged_only_if_edge_crosses_tissue(real_data, name, mpp, is_crossed):
    image = np.asarray(Image.open(real_data / "overviews" / name).convert("RGB"))
    assert (measure_crossing_mm(image, mpp) > 0) == is_crossed


@pytest.mark.slow
def test_qc_names_real_coverslip_edge(real_data):
    (row,) = wsitool.qc(real_data / "slides/brown-stain.ndpi").table.to_dicts()
    assert row["coverslip_edge_mm"] == pytest.approx(2, abs=0.3)
    assert "a coverslip edge crosses" in row["concerns"][row["concern_kinds"].index("coverslip")]


def test_edge_beside_tissue_is_not_ink():
    image = make_tissue_image(500, 400, (100, 100, 300, 200))
    image[30:44] = 30
    (row,) = wsitool.qc(write_slide(Path("a.tif"), image, mpp=8)).table.to_dicts()
    assert find_tissue(image, 8, MaskRecipe()).ink.any()
    assert (row["ink_mm2"], row["coverslip_edge_mm"]) == (0, 0)
