import numpy as np
import openslide
import pytest
from PIL import Image

from tests.slide_files import make_tissue_image, write_bounded_slide, write_slide
from wsitool.errors import InputError
from wsitool.slides import slide as slide_module
from wsitool.slides.identity import Box, compute_fingerprint, parse_slide_id
from wsitool.slides.slide import Slide


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("TCGA-A1-01Z.6F3A.svs", "TCGA-A1-01Z.6F3A"),
        ("Biopsie é [2].NDPI", "Biopsie é [2]"),
        ("a.ome.tif", "a"),
        ("007.1", "007.1"),
    ],
)
def test_slide_id_strips_only_known_suffix(name, expected):
    assert parse_slide_id(name) == expected


def test_fingerprint_depends_only_on_content(tmp_path):
    content = np.random.default_rng(0).bytes(1_000_000)
    versions = [content, content, b"x" + content[1:], content[:-1] + b"x", content + b"x"]
    for index, version in enumerate(versions):
        (tmp_path / str(index)).write_bytes(version)
    first, *others = (compute_fingerprint(tmp_path / str(index)) for index in range(len(versions)))
    assert [other == first for other in others] == [True, False, False, False]


def test_real_tile_matches_openslide_with_pillow_resize(real_data):
    path = real_data / "slides/CMU-1-Small-Region.svs"
    region = openslide.OpenSlide(path).read_region((900, 1900), 0, (299, 299)).convert("RGB")
    for size, interpolation, tolerance in (
        (299, "bilinear", 0),
        (224, "bilinear", 1),
        (224, "bicubic", 2),
    ):
        expected = region.resize((size, size), Image.Resampling[interpolation.upper()])
        actual = Slide(path).read_region(Box(900, 1900, 299, 299), 0, (size, size), interpolation)
        assert np.percentile(np.abs(actual.astype(int) - expected), 99.9) <= tolerance


def test_select_level_returns_coarsest_sufficient_level(tmp_path):
    slide = Slide(write_slide(tmp_path / "s.tif", downsamples=(1, 4.02, 16)))
    assert [slide.select_level(downsample) for downsample in (0.9, 2, 4, 8, 64)] == [0, 0, 1, 1, 2]


def test_downsampling_is_antialiased(tmp_path):
    stripes = np.zeros((256, 256, 3), np.uint8)
    stripes[:, ::2] = 255
    slide = Slide(write_slide(tmp_path / "s.tif", stripes, downsamples=(1,)))
    assert np.abs(slide.read_region(Box(0, 0, 255, 255), 0, (51, 51))[:, 1:-1] - 127.5).max() < 8


@pytest.mark.parametrize("downsample", [3, 4, 4.37])
def test_reduced_level_is_aligned_with_level_0(tmp_path, downsample):
    slide = Slide(write_slide(tmp_path / "s.tif", downsamples=(1, downsample)))
    fine, coarse = (slide.read_region(Box(101, 103, 600, 600), level, (60, 60)) for level in (0, 1))
    assert np.abs(fine.astype(int) - coarse).mean() < 1.2


def test_area_outside_bounds_is_background(tmp_path):
    pixels = make_tissue_image()
    slide = Slide(write_bounded_slide(tmp_path / "s.scn", pixels, (700, 300), (2400, 1500)))
    assert (slide.info.width, slide.info.bounds) == (2400, (700, 300, 1200, 900))
    expected = np.full((400, 400, 3), 255, np.uint8)
    expected[100:, 100:] = pixels[:300, :300]
    np.testing.assert_array_equal(
        slide.read_region(Box(600, 200, 400, 400), 0, (400, 400)), expected
    )


def test_overview_is_independent_of_chunk_size(tmp_path, monkeypatch):
    slide = Slide(write_slide(tmp_path / "s.tif", downsamples=(1,)))
    expected = slide.read_overview(slide.info.bounds, (77, 58))
    monkeypatch.setattr(slide_module, "OVERVIEW_CHUNK_SIZE", (400, 300))
    assert (
        np.abs(slide.read_overview(slide.info.bounds, (77, 58)).astype(int) - expected).max() <= 1
    )


@pytest.mark.parametrize(
    ("resolution", "cause"),
    [
        ({"mpp": None}, "states no resolution"),
        ({"mpp": 25400 / 72}, "not a plausible resolution"),
        ({"mpp": 0.5, "mpp_y": 0.6}, "not square"),
    ],
)
def test_invalid_resolution_requires_slide_mpp(tmp_path, resolution, cause):
    path = write_slide(tmp_path / "s.tif", **resolution)
    with pytest.raises(InputError, match=f"{cause}.*--slide-mpp"):
        _ = Slide(path).info
    assert Slide(path, 0.25).info.mpp == 0.25


@pytest.mark.parametrize(("byte_count", "cause"), [(0, "is empty"), (200, "truncated")])
def test_error_names_cause_of_incomplete_file(tmp_path, byte_count, cause):
    path = write_slide(tmp_path / "s.tif")
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=cause):
        Slide(path)
