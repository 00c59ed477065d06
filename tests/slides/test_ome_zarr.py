"""OME-Zarr stores: those in the archive from ome-zarr-py, and variants that the tests write."""

import json
import shutil
import sys
from itertools import product
from pathlib import Path

import imagecodecs.numcodecs
import numpy as np
import pytest
import zarr

import wsitool
from tests.slide_files import write_slide
from tests.slides.write_ome_zarr_archive import ARCHIVE_PATH, make_archive_pixels
from wsitool.artifacts.kinds import Kind
from wsitool.cohort.labels import open_table, read_labels
from wsitool.errors import DamagedPixelsError, InputError
from wsitool.pipeline.inputs import find_slides
from wsitool.slides.identity import Box, compute_checksum, compute_fingerprint
from wsitool.slides.slide import Slide

PIXELS = make_archive_pixels()
PLANES, SIZE = PIXELS.transpose(2, 0, 1), PIXELS.shape[1::-1]
AXIS_TYPES = {"t": "time", "c": "channel"}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE_PATH, directory := tmp_path_factory.mktemp("stores"))
    return directory


@pytest.fixture
def store(stores):
    return shutil.copytree(stores / "v04.ome.zarr", Path("slides/a.ome.zarr"))


def write_store(path, values=PLANES, axes="cyx", mpp=0.5, name=None, factors=(1,), **options):
    """Write a store of version 0.4. `options` go to `zarr.create_array`."""
    group, datasets = zarr.open_group(path, mode="w", zarr_format=2), []
    for index, factor in enumerate(factors):
        steps = [factor if axis in "yx" else 1 for axis in axes]
        level = values[tuple(slice(None, None, step) for step in steps)]
        group.create_array(str(index), data=level, **options)
        scale = [(mpp or 1) * factor if axis in "yx" else 1 for axis in axes]
        transformation = {"type": "scale", "scale": scale}
        datasets.append({"path": str(index), "coordinateTransformations": [transformation]})
    units = {axis: {"unit": "micrometer"} for axis in "yx" if mpp}
    axes = [{"name": a, "type": AXIS_TYPES.get(a, "space"), **units.get(a, {})} for a in axes]
    group.attrs["multiscales"] = [{"axes": axes, "datasets": datasets, "name": name}]
    return Path(path)


def edit_json(path, edit):
    edit(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def read_pixels(path):
    with Slide(path) as slide:
        return slide.read_region(Box(0, 0, *SIZE), 0, SIZE)


def find_names(*inputs):
    return {files.id: files.primary_path.name for files in find_slides(inputs, Kind.FEATURES)}


@pytest.mark.parametrize(
    "name", ["v04.ome.zarr", "v05.ome.zarr", "sharded.ome.zarr", "12bit.zarr", "bgr.zarr"]
)
def test_store_from_ome_zarr_py_is_read_exactly(stores, name):
    np.testing.assert_array_equal(read_pixels(stores / name), PIXELS)
    with Slide(stores / name) as slide:
        assert (slide.info.id, slide.info.mpp) == (name.partition(".")[0], 0.5)
        assert slide.pyramid.downsamples == [1, 2, 4]
        reduced_pixels = slide.read_region(Box(0, 0, *SIZE), 2, (105, 75))
    assert np.abs(reduced_pixels - PIXELS.reshape(75, 4, 105, 4, 3).mean((1, 3))).mean() < 3


def test_store_and_tiff_give_equal_tile_images(store):
    write_slide(Path("slides/b.tif"), PIXELS)
    run = wsitool.tile("slides", mpp=0.5, size=100, images=True, mask_method="none")
    actual, expected = (
        {path.name: path.read_bytes() for path in run.artifacts[key].with_suffix("").rglob("*.png")}
        for key in "ab"
    )
    assert len(actual) == 12
    assert actual == expected


def test_interleaved_jpeg_chunks_are_read():
    codec = imagecodecs.numcodecs.Jpeg(level=95)
    path = write_store("a.zarr", PIXELS, "yxc", chunks=(128, 128, 3), compressors=codec)
    assert np.abs(read_pixels(path) - PIXELS.astype(int)).mean() < 2


def test_big_endian_pixels_are_read():
    path = write_store("a.zarr", (PLANES.astype(np.uint16) << 8).astype(">u2"))
    np.testing.assert_array_equal(read_pixels(path), PIXELS)


def test_scale_of_the_multiscale_applies_to_each_level(store):
    step = {"coordinateTransformations": [{"type": "scale", "scale": [1, 0.5, 0.5]}]}
    edit_json(store / ".zattrs", lambda document: document["multiscales"][0].update(step))
    assert wsitool.info(store)["mpp"] == 0.25


def test_scale_without_unit_is_not_a_resolution():
    assert "states no resolution" in wsitool.info(write_store("a.zarr", mpp=None))["problem"]


@pytest.mark.parametrize(
    ("values", "axes", "message"),
    [
        (PLANES[0], "yx", r"uint8 \(y=300, x=420\), not one focal plane"),
        (PLANES[:2], "cyx", "c=2"),
        (PLANES, "zyx", "z=3"),
        (np.stack([PLANES] * 2), "tcyx", "t=2"),
        (PLANES / np.float32(255), "cyx", "float32"),
        (255 - PLANES, "cyx", "fluorescence"),
    ],
)
def test_image_that_is_not_one_brightfield_plane_is_rejected(values, axes, message):
    with pytest.raises(InputError, match=message):
        Slide(write_store("a.zarr", values, axes))


def test_label_image_is_rejected(stores):
    with pytest.raises(InputError, match="label image"):
        Slide(stores / "v05.ome.zarr/labels/tissue")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"plate": {}}, "screening plate"),
        ({"multiscales": []}, "no OME-Zarr image"),
        ({"multiscales": [{"version": "0.3"}]}, r"cannot read version 0\.3"),
        ({"multiscales": [{"axes": "yx"}]}, "metadata is invalid"),
    ],
)
def test_unusable_attributes_are_reported(store, attributes, message):
    (store / ".zattrs").write_text(json.dumps(attributes))
    with pytest.raises(InputError, match=message):
        Slide(store)


@pytest.mark.parametrize("path", ["../b.zarr/0", "memory://b.zarr/0"])
def test_level_outside_the_store_is_not_read(store, path):
    write_store("slides/b.zarr")
    datasets = {"datasets": [{"path": path}]}
    edit_json(store / ".zattrs", lambda document: document["multiscales"][0].update(datasets))
    with pytest.raises(InputError):
        Slide(store)


def write_series(**second_image):
    """Write the layout of bioformats2raw, with the slide as its first image."""
    zarr.open_group("a.zarr", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    write_store("a.zarr/0", PLANES[None, :, None], "tczyx", name="a.svs")
    write_store("a.zarr/1", **second_image)
    return Path("a.zarr")


@pytest.mark.parametrize(
    "second_image",
    [{"name": "macro image"}, {"mpp": 4}, {"values": PLANES[:, :99, :99], "mpp": None}],
)
def test_series_is_read_without_its_auxiliary_images(second_image):
    options = {"values": PLANES[:, ::-1]} | second_image
    np.testing.assert_array_equal(read_pixels(write_series(**options)), PIXELS)


def test_scene_of_a_series_must_be_named():
    with pytest.raises(InputError, match=r"2 scenes; .* a\.zarr/0"):
        Slide(write_series(values=PLANES[:, :99, :99]))
    Path("left").symlink_to("a.zarr/0")
    assert wsitool.mask("left").artifacts.keys() == {"left"}


@pytest.fixture
def chunked_store():
    return write_store("a.zarr", factors=(1, 2), chunks=(1, 100, 100))


def delete_files(store, pattern):
    for path in store.glob(pattern):
        path.unlink()


@pytest.mark.parametrize("pattern", ["0/?.1.1", "0/2.1.1"])
def test_missing_chunk_of_tissue_is_damage(chunked_store, pattern):
    delete_files(chunked_store, pattern)
    with pytest.raises(DamagedPixelsError):
        read_pixels(chunked_store)


def test_undecodable_chunk_is_damage(chunked_store):
    (chunked_store / "0/1.1.1").write_bytes(b"x" * 40)
    with pytest.raises(DamagedPixelsError):
        read_pixels(chunked_store)


def test_omitted_chunk_is_background():
    planes = PLANES.copy()
    planes[:, :100, :100] = 0
    actual = read_pixels(write_store("a.zarr", planes, factors=(1, 2), chunks=(1, 100, 100)))
    np.testing.assert_array_equal(actual, np.where(planes == 0, 255, planes).transpose(1, 2, 0))


def test_missing_chunk_of_reduced_level_is_read_from_finer_level(chunked_store):
    delete_files(chunked_store, "1/?.0.0")
    with Slide(chunked_store) as slide:
        actual = slide.read_overview(Box(0, 0, *SIZE), (210, 150))
    assert np.abs(actual - PIXELS[::2, ::2].astype(int)).mean() < 3


@pytest.mark.parametrize("pattern", ["1/?.?.?", "1/.zarray", ".zattrs"])
def test_incomplete_store_is_reported_as_a_failed_slide(chunked_store, pattern):
    delete_files(chunked_store, pattern)
    assert "again" in wsitool.mask(".", allow_failures=True).failures["a"]


def test_search_does_not_enter_stores(store, stores, monkeypatch):
    shutil.copytree(stores / "v05.ome.zarr", "slides/deep/b")
    write_slide(store / "preview.tif")
    zarr.open_group("slides/analysis.zarr").attrs["spatialdata_attrs"] = {}
    assert find_names("slides") == {"a": "a.ome.zarr", "b": "b"}
    monkeypatch.chdir(store)
    assert find_names(".") == {"a": "a.ome.zarr"}


@pytest.mark.parametrize(("name", "expected"), [("a.svs", "a.svs"), ("a.vsi", "a.ome.zarr")])
def test_search_takes_one_of_a_slides_formats(store, name, expected):
    for path in (store.with_name(name), store.with_name("a.jpg")):
        path.touch()
    assert find_names("slides") == {"a": expected}


def test_search_warns_about_a_skipped_store_in_another_directory(store, caplog):
    Path("a.svs").touch()
    assert find_names(".") == {"a": "a.svs"}
    assert "slides/a.ome.zarr: skipped" in caplog.text


def test_heatmap_tiff_is_not_a_copy_of_its_slide(store):
    store.with_name("a.heatmap.ome.tif").touch()
    assert find_names("slides") == {"a": "a.ome.zarr"}


def test_class_directories_label_stores(stores):
    for label, name in product(("benign", "tumor"), ("1.ome.zarr", "2.zarr")):
        shutil.copytree(stores / "v05.ome.zarr", Path("slides", label, name))
    table = wsitool.LabelTable("slides")
    rows = read_labels(table, open_table(table), {"label": "--label-column"}, {}).rows
    assert [row.slide for row in rows] == sorted(find_names("slides"))
    assert (rows[-1].slide, rows[-1].values["label"]) == ("tumor__2", "tumor")


def test_store_goes_through_predict_and_heatmap(cohort, model, encoder):
    with Slide(tiff_path := cohort / "slides/sample-001.tiff") as slide:
        planes = slide.pyramid.levels[0].read_region(0, 0, slide.width, slide.height)
    path = write_store("a.zarr", planes, "yxc", slide.info.mpp, factors=(1, 4))
    run = wsitool.predict([path, tiff_path], model=model, encoder_weights=encoder)
    actual, expected = run.table["p_benign"]
    assert actual == pytest.approx(expected, abs=0.05)
    wsitool.heatmap(run.artifacts["a"], as_=["geojson", "html"])
    assert len(list(Path("heatmaps").glob("a.heatmap.*"))) == 2


def test_info_describes_stores_in_a_directory(store):
    (description,) = wsitool.info("slides")
    assert (description["id"], description["vendor"]) == ("a", "ome-zarr")


def test_changed_chunk_makes_outputs_stale(chunked_store):
    wsitool.mask(chunked_store)
    assert list(wsitool.mask(chunked_store).skipped) == ["a"]
    zarr.open_array(chunked_store / "0")[0, 150, 150] = 99
    assert not wsitool.mask(chunked_store).skipped


def test_checksum_covers_chunk_names(chunked_store):
    checksum = compute_checksum(chunked_store)
    (chunked_store / "1/2.1.2").rename(chunked_store / "1/2.1.3")
    assert compute_checksum(chunked_store) != checksum


def test_hashes_ignore_location_and_analysis_results(stores):
    copy = shutil.copytree(original := stores / "v05.ome.zarr", Path("b.zarr"))
    shutil.rmtree(copy / "labels")
    (copy / ".DS_Store").touch()
    for compute_hash in (compute_fingerprint, compute_checksum):
        assert compute_hash(copy) == compute_hash(original) != compute_hash(stores / "bgr.zarr")


@pytest.mark.parametrize("command", ["mask", "qc"])
def test_output_directory_inside_a_store_is_rejected(cli, store, command):
    paths = sorted(store.rglob("*"))
    Path("link").symlink_to(store)
    assert "is in the Zarr store" in cli(command, store, "-o", "link/masks", status=2).stderr
    assert sorted(store.rglob("*")) == paths


def test_store_names_the_missing_extra(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    write_slide(Path("slides/b.tif"))
    run = wsitool.mask("slides", allow_failures=True)
    assert "pip install 'wsitool[zarr]'" in run.failures["a"]
    assert run.artifacts.keys() == {"b"}
