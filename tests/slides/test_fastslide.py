"""The fastslide reader, against OpenSlide on real slides and on imitations of CZI and VSI files."""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import openslide
import pytest

import wsitool
from tests.markers import mark_benchmarks
from tests.slide_files import make_tissue_image, write_slide
from tests.slides.scanner_files import write_czi, write_ets, write_vsi
from wsitool.errors import InputError
from wsitool.slides.fastslide_reader import open_fastslide_pyramid
from wsitool.slides.identity import Box, compute_checksum
from wsitool.slides.slide import Slide

PIXELS = make_tissue_image(1100, 300, (100, 50, 990, 200))  # wider than one block
# A level-0 point in the tissue of each slide of the test data that both libraries decode.
TISSUE_CENTERS = {
    "CMU-1-Small-Region.svs": (1100, 1600),
    "biopsy-three-sections.svs": (80680, 15910),
    "brown-stain.ndpi": (5250, 7300),
    "lung-cptac.svs": (6830, 3820),
    "faint-ihc-jpeg2000.svs": (5360, 6510),
    "fluorescence.ndpi": (2880, 3810),
    "lymph-node-overview.dcm": (490, 160),
    "panda-biopsy-gleason-4+3.tiff": (690, 990),
    "tcga-jpeg2000-no-mpp.svs": (4190, 1860),
}
REAL_CASES = list(TISSUE_CENTERS.items())


def read_pixels(path):
    with Slide(path) as slide:
        size = slide.width, slide.height
        return slide.read_region(Box(0, 0, *size), 0, size)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "center"), mark_benchmarks(REAL_CASES, REAL_CASES[::2]))
def test_real_slide_matches_openslide(real_data, name, center):
    path = real_data / "slides" / name
    with openslide.OpenSlide(path) as reference, closing(open_fastslide_pyramid(path)) as pyramid:
        mpp = reference.properties.get(openslide.PROPERTY_NAME_MPP_X)
        assert (pyramid.mpp and pyramid.mpp[0]) == (mpp and pytest.approx(float(mpp), rel=1e-4))
        assert pyramid.levels[0].size == reference.dimensions
        for level, downsample in zip(pyramid.levels, pyramid.downsamples, strict=True):
            corner = (np.divide(center, downsample) - 32).clip(0).astype(int)
            location = np.rint(corner * downsample).astype(int).tolist()
            index = reference.level_dimensions.index(level.size)
            expected = np.asarray(reference.read_region(location, index, (64, 64)), int)[..., :3]
            error = np.abs(level.read_region(*corner.tolist(), 64, 64) - expected).mean()
            # OpenSlide interpolates a reduced level, because its location is in level-0 pixels.
            assert error < (1.5 if downsample.is_integer() else 5)
            assert expected.std(axis=(0, 1)).min() > 10


@pytest.mark.parametrize(("is_jpeg_xr", "reader"), [(False, "openslide"), (True, "fastslide")])
def test_czi_uses_fastslide_only_for_jpeg_xr(is_jpeg_xr, reader):
    path = write_czi("a.czi", PIXELS, is_jpeg_xr)
    description = wsitool.info(path)
    assert (description["reader"], description["mpp"]) == (reader, pytest.approx(0.5))
    np.testing.assert_array_equal(read_pixels(path), PIXELS)


@pytest.mark.parametrize(
    ("options", "message"), [({"scene_count": 2}, "several scenes"), ({"z_count": 2}, "2 focal")]
)
def test_czi_with_several_images_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        Slide(write_czi("a.czi", PIXELS, **options))


def test_vsi_scene_is_read_instead_of_its_overview(cli):
    path = write_vsi(Path("slides/a.vsi"), PIXELS)
    write_slide(Path("slides/_a_/preview.tif"))
    assert np.abs(read_pixels(path) - PIXELS.astype(int)).mean() < 2
    assert cli("mask", "slides", "--slide-mpp", 0.5).stdout == "masks/a.mask.safetensors\n"


def test_vsi_checksum_covers_its_data_directory():
    path = write_vsi(Path("a.vsi"), PIXELS)
    checksum = compute_checksum(path)
    write_ets(Path("_a_/stack10001/frame_t.ets"), PIXELS[::-1])
    assert compute_checksum(path) != checksum


def test_vsi_with_two_scenes_is_rejected():
    write_ets(Path("_a_/stack10002/frame_t.ets"), PIXELS)
    with pytest.raises(InputError, match="several scenes"):
        Slide(write_vsi(Path("a.vsi"), PIXELS))


def test_vsi_with_truncated_scene_is_rejected():
    path, scene_path = write_vsi(Path("a.vsi"), PIXELS), Path("_a_/stack10001/frame_t.ets")
    scene_path.write_bytes(scene_path.read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        Slide(path)


def test_vsi_without_data_directory_is_rejected():
    path = write_vsi(Path("a.vsi"), PIXELS)
    with pytest.raises(InputError, match="_b_ is missing"):
        Slide(path.rename("b.vsi"))


@pytest.mark.slow
def test_invalid_isyntax_file_fails_alone(cli):
    write_slide(Path("slides/a.tif"))
    Path("slides/b.isyntax").write_text("<DataObject>" * 100)
    stderr = cli("mask", "slides", status=1).stderr
    assert "b: the slide is damaged, or is a variant that fastslide cannot read" in stderr
    assert "1 done" in stderr


def test_files_name_the_missing_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastslide", None)
    write_vsi(Path("slides/a.vsi"), PIXELS)
    write_czi("slides/b.czi", PIXELS)
    Path("slides/c.iSyntax").write_text("x")
    write_czi("slides/d.czi", PIXELS, is_jpeg_xr=False)
    run = wsitool.mask("slides", allow_failures=True)
    assert (run.failures.keys(), run.artifacts.keys()) == ({"a", "b", "c"}, {"d"})
    assert all("pip install 'wsitool[fastslide]'" in cause for cause in run.failures.values())
