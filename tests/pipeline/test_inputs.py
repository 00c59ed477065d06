from pathlib import Path

import pydicom
import pytest

import wsitool
from tests.slide_files import write_slide
from wsitool.artifacts.failures import FailureCode, read_failure
from wsitool.artifacts.kinds import Kind
from wsitool.errors import SetupError, UsageError
from wsitool.pipeline.inputs import find_slides


def create_empty_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_directory_search_finds_only_slides_and_earlier_artifacts():
    create_empty_files("d/a.svs", "d/deep/er/b.1.NDPI", "d/a.mask.safetensors", "d/a.tiles.parquet")
    create_empty_files(
        "d/a.mask.png", "d/a.heatmap.png", "d/a.features.safetensors", "d/notes.txt", "d/._a.svs"
    )
    Path("d/loop").symlink_to(Path("d").absolute())
    slides = find_slides(["d", "d/a.svs"], Kind.FEATURES)
    assert [(files.id, files.primary_path.name) for files in slides] == [
        ("a", "a.tiles.parquet"),
        ("b.1", "b.1.NDPI"),
    ]
    assert slides[0].paths[Kind.SLIDE] == [Path("d/a.svs")]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (["x", "y"], UsageError, "share the id 'a'"),
        (["absent.svs"], UsageError, "does not exist"),
        (["z/a.features.safetensors"], UsageError, "is a features file"),
        (["z"], SetupError, "found no slides or mask files in z"),
    ],
)
def test_invalid_inputs_are_rejected(inputs, error, message):
    create_empty_files("x/a.svs", "y/a.tif", "z/a.features.safetensors")
    with pytest.raises(error, match=message):
        find_slides(inputs, Kind.TILES)


def test_repeated_path_on_stdin_is_processed_once(cli):
    write_slide(Path("x/é [1] a.tif"))
    result = cli("mask", "-", stdin="x/é [1] a.tif\r\n\nx\n")
    assert result.stdout == "masks/é [1] a.mask.safetensors\n"


def test_id_collision_on_stdin_fails(cli):
    write_slide(Path("x/a.tif"))
    write_slide(Path("y/a.tif"), mpp=0.25)
    assert "shares its id" in cli("mask", "-", stdin="x\ny\n", status=1).stderr
    assert read_failure(Path("masks/a.mask.failed.json")).code is FailureCode.ID_COLLISION


def test_empty_stdin_fails(cli):
    assert "no slides in standard input" in cli("mask", "-", stdin="", status=1).stderr


def test_conflicting_artifacts_of_one_slide_are_rejected(cli):
    slide = write_slide(Path("a.tif"))
    cli("mask", slide, "-o", "masks/one")
    cli("mask", slide, "-o", "masks/two", "--min-area", 0.1)
    assert "give only one" in cli("tile", "masks", status=1).stderr
    cli("tile", "masks", "--min-area", 0.1)


def find_primary_files(*inputs):
    return {files.id: files.primary_path.name for files in find_slides(inputs, Kind.FEATURES)}


def test_directory_search_reports_ignored_and_unreadable_files(cli):
    write_slide(Path("d/a.tif"))
    create_empty_files(
        "d/a.vsi", "d/a.jpg", "d/label.png", "d/notes.txt", "d/more.txt", "d/a.mask.png"
    )
    Path("d/b.KFB").write_text("x")
    stderr = cli("mask", "d", status=1).stderr
    assert "ignoring 5 other files (2 .txt, 1 .jpg, 1 .vsi, 1 .png)" in stderr
    assert "b: wsitool cannot read .kfb slides" in stderr
    assert "1 done" in stderr


def test_plain_images_are_slides_if_there_are_no_scans():
    create_empty_files(
        "d/a.png", "d/b.JPEG", "d/masks/masks.sheet.png", "d/c.tiles/0.5mpp/x0_y0.png"
    )
    assert find_primary_files("d") == {"a": "a.png", "b": "b.JPEG"}


def test_mirax_slide_is_found_once():
    create_empty_files("d/a.mrxs", "d/a/Slidedat.ini", "d/a/Data0000.dat", "d/a/preview.tif")
    assert find_primary_files("d") == {"a": "a.mrxs"}


def test_dicom_series_is_found_once_from_any_of_its_files():
    for name, series, size in [
        *(("single/x.dcm", "1.1", 9), ("single/y.DCM", "1.1", 90)),
        *(("mixed/p.dcm", "1.2", 9), ("mixed/q.dcm", "1.2", 90), ("mixed/r.dcm", "1.3", 9)),
    ]:
        header = pydicom.Dataset()
        header.SeriesInstanceUID, header.ImageComments = series, "x" * size
        header.SOPClassUID, header.SOPInstanceUID = "1.2.840.10008.5.1.4.1.1.77.1.6", "1.9"
        Path(name).parent.mkdir(exist_ok=True)
        header.save_as(name, implicit_vr=True, enforce_file_format=True)
    assert find_primary_files(".") == {"single": "y.DCM", "q": "q.dcm", "r": "r.dcm"}
    assert find_primary_files("single/x.dcm", "mixed/p.dcm", "mixed/q.dcm") == {
        "single": "y.DCM",
        "q": "q.dcm",
    }


def test_real_dicom_series_is_named_after_its_directory(cli, real_data):
    dataset = pydicom.dcmread(real_data / "slides/lymph-node-overview.dcm")
    Path("case 7").mkdir()
    dataset.save_as("case 7/volume.dcm")
    dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = "1.2.3"
    dataset.ImageType = ["ORIGINAL", "PRIMARY", "LABEL", "NONE"]
    dataset.save_as("case 7/label.dcm")
    assert cli("mask", ".").stdout == "masks/case 7.mask.safetensors\n"
    assert wsitool.info("masks/case 7.mask.safetensors")["slide"]["width"] == 1152


def test_slide_mpp_table_sets_each_slides_resolution(cli):
    for name, mpp in (("007", None), ("b", 1000), ("c", 0.4)):
        write_slide(Path(f"d/{name}.tif"), mpp=mpp)
    Path("mpp.csv").write_text("Scanner log\nSlide;MPP\n007.tif;0,25\nB;0.5\nc;\n")
    paths = cli("mask", "d", "--slide-mpp", "mpp.csv").stdout.split()
    assert [wsitool.info(path)["slide"]["mpp"] for path in sorted(paths)] == [0.25, 0.5, 0.4]
    assert "slide mpp is 0.25, not 0.5" in cli("tile", "masks", "--slide-mpp", 0.5, status=1).stderr


def test_invalid_slide_mpp_is_rejected(cli):
    write_slide(Path("d/007.tif"))
    Path("mpp.csv").write_text("slide_id,mpp\n007,250\n")
    stderr = cli("mask", "d", "--slide-mpp", "mpp.csv", status=1).stderr
    assert "row 2: '250' is not a resolution" in stderr
    assert "a number or a table" in cli("mask", "d", "--slide-mpp", "40x", status=2).stderr
