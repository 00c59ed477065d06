"""The viewer's HTTP responses, to both valid and unauthorized requests."""

import json
import re
import signal
import socket
import subprocess
import sys
import webbrowser
import zipfile
from pathlib import Path
from queue import Queue
from urllib.parse import urlsplit

import numpy as np
import openslide
import polars as pl
import psutil
import pytest
import shapely
import tifffile
from PIL import Image

import wsitool
from tests.microarrays import TILING, write_microarray
from tests.planted import LESION, TILE_SIZE, write_box_annotations, write_lesion_prediction
from tests.slide_files import (
    corrupt_tiles,
    make_tissue_image,
    write_bounded_slide,
    write_ome,
    write_slide,
)
from tests.viewer_client import (
    fetch_body,
    fetch_embedded_json,
    fetch_pixels,
    fetch_status,
    send_request,
    start_viewer,
)
from wsitool.artifacts.failures import Failure, write_failure
from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.tables import write_table
from wsitool.heatmaps.damage import HATCH_COLORS, read_hatched
from wsitool.heatmaps.viewport import Viewport
from wsitool.slides.slide import Slide


@pytest.fixture(scope="module")
def slide_path(tmp_path_factory):
    """The slide `a.tif`, in one directory with `other.tif`, which is never an input."""
    directory = tmp_path_factory.mktemp("server") / "slides"
    write_slide(directory / "other.tif")
    return write_slide(directory / "a.tif")


@pytest.fixture(scope="module")
def url(slide_path):
    with start_viewer(slide_path) as viewer:
        yield viewer.url


@pytest.mark.slow
def test_command_serves_on_loopback_until_sigint(slide_path):
    command = [sys.executable, "-m", "wsitool", "view", "-", "--no-browser"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            process.stdin.write(f"{slide_path}\n")
            process.stdin.close()
            url = process.stdout.readline().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}/", url)
            assert fetch_status(url, "0/tile/0/0/0") == 200
            connections = psutil.Process(process.pid).net_connections("inet")
            addresses = {connection.laddr for connection in connections}
            assert addresses == {("127.0.0.1", urlsplit(url).port)}
            process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stdout.read()) == (0, "")
        finally:
            process.kill()
    assert list(Path().iterdir()) == []
    assert {path.name for path in slide_path.parent.iterdir()} == {"a.tif", "other.tif"}


def test_browser_opens_redirect_page(slide_path, monkeypatch):
    opened_urls = Queue()
    monkeypatch.setattr(webbrowser, "open", opened_urls.put)
    with wsitool.view(slide_path) as viewer:
        assert viewer.url in Path.from_uri(opened_urls.get(timeout=30)).read_text()


def test_token_of_another_viewer_is_rejected(url, slide_path):
    with start_viewer(slide_path) as viewer:
        assert fetch_status(viewer.url, urlsplit(url).path) == 403


@pytest.mark.parametrize("path", ["", "index.html", "0/", "0/tile/0/0/0", "0/outlines"])
def test_request_without_token_is_forbidden(url, path):
    token = urlsplit(url).path.strip("/")
    assert fetch_status(url, path) in (200, 307)
    for prefix in ("/", f"/{token[:-1]}/", f"/{token}x/", "/%C3%A9/"):
        response, body = send_request(url, prefix + path)
        assert response.status == 403
        assert token not in f"{response.headers}{body}"


@pytest.mark.parametrize(
    "host", ["example.invalid", "127.0.0.1.example.invalid", "localhost.example.invalid:80"]
)
def test_foreign_host_header_is_rejected(url, host):
    assert fetch_status(url, "0/", host) == 400


def test_host_header_with_tunnel_port_is_accepted(url):
    assert fetch_status(url, "0/", "localhost:9000") == 200


def test_only_input_slides_are_served(url):
    for path in (
        *("1/", "-1/", "other/", "other.tif", "a.tif", "slides/a.tif", "0/../../slides/other.tif"),
        *("0/..%2Fother.tif", "0/tile/0/3/0", "0/tile/0/-1/0", "0/tile/99/0/0", "0/map/0"),
    ):
        assert fetch_status(url, path) == 404, path
    assert "other" not in str(fetch_embedded_json(url, "index.html", "cohort"))


@pytest.mark.parametrize("path", ["index.html", "0/"])
def test_page_allows_no_external_resources(url, path):
    body = fetch_body(url, path)
    (policy,) = re.findall(r'Content-Security-Policy" content="([^"]*)"', body.decode())
    sources = {source for directive in policy.split(";") for source in directive.split()[1:]}
    assert policy.startswith("default-src 'none'")
    assert sources <= {"'none'", "'self'", "'unsafe-inline'", "data:"}
    assert not re.search(rb"https?://", body)


@pytest.mark.parametrize("path", ["index.html", "0/"])
def test_response_has_privacy_headers(url, path):
    response, _ = send_request(url, path)
    assert response.headers["Referrer-Policy"] == "no-referrer"
    assert response.headers["Cache-Control"] == "no-store"


def test_associated_images_are_not_served(tmp_path):
    label_color = 0, 255, 255
    with tifffile.TiffWriter("a.svs") as tiff:
        description = "Aperio Image Library\n|MPP = 0.5|Patient = Jane Doe"
        tiff.write(make_tissue_image(), tile=(256, 256), description=description, metadata=None)
        for name, subfile_type in {"thumbnail": 0, "label": 1, "macro": 9}.items():
            image = np.full((400, 400, 3), label_color, np.uint8)
            description = f"Aperio\n{name} 400x400"
            tiff.write(image, description=description, subfiletype=subfile_type, metadata=None)
    assert {"label", "macro"} <= set(openslide.OpenSlide("a.svs").associated_images)
    with start_viewer("a.svs") as viewer:
        paths = ["0/tile/{}/{}/{}".format(*tile) for tile in np.ndindex(4, 4, 3)]
        served_paths = [path for path in paths if fetch_status(viewer.url, path) == 200]
        assert len(served_paths) == 6 + 2 + 1
        for path in served_paths:
            assert np.abs(fetch_pixels(viewer.url, path) - label_color).sum(2).min() > 60
        for name in ("label", "macro", "thumbnail"):
            assert fetch_status(viewer.url, f"0/{name}") == 404
        assert not re.search(b"Jane|" + re.escape(bytes(tmp_path)), fetch_body(viewer.url, "0/"))


def test_tiles_match_openslide_relative_to_bounds():
    pixels = make_tissue_image()
    path = write_bounded_slide(Path("a.scn"), pixels, (700, 300), (4000, 3000), (1, 4))
    write_ome(Path("b.ome.tif"), pixels)
    with start_viewer("a.scn", "b.ome.tif") as viewer, openslide.OpenSlide(path) as slide:
        for index in (0, 1):
            for level, column, row in [(0, 1, 1), (0, 2, 0), (1, 0, 0), (2, 0, 0)]:
                actual = fetch_pixels(viewer.url, f"{index}/tile/{level}/{column}/{row}")
                corner = 700 + (512 << level) * column, 300 + (512 << level) * row
                size = [length << level for length in actual.shape[1::-1]]
                expected = slide.read_region(corner, 0, size).convert("RGB").reduce(1 << level)
                assert np.abs(actual - np.asarray(expected)).mean() < 2.5


@pytest.mark.parametrize(
    ("codec", "arguments"),
    [
        ("jpeg", {"level": 95}),
        ("jpeg2000", {"resolutions": 3}),
        ("jpeg2000", {"resolutions": 1}),  # cannot be decoded at half size
    ],
)
def test_half_size_tile_matches_reduced_pixels(codec, arguments):
    pixels = make_tissue_image()[:601, :1101]
    write_slide(Path("a.tif"), pixels, 0.5, (1,), compression=codec, compressionargs=arguments)
    with start_viewer("a.tif") as viewer:
        actual = np.hstack([fetch_pixels(viewer.url, f"0/tile/1/{column}/0") for column in (0, 1)])
    assert np.abs(actual - np.asarray(Image.fromarray(pixels).reduce(2))).mean() < 4


def test_damaged_block_is_read_from_finer_level():
    pixels = make_tissue_image()
    corrupt_tiles(corrupt_tiles(write_slide(Path("a.tif"), pixels), [0, 1], level=1), [22])
    with start_viewer("a.tif") as viewer:
        overview = fetch_pixels(viewer.url, "0/tile/2/0/0")
    assert np.abs(overview - np.asarray(Image.fromarray(pixels).reduce(4)))[:60].mean() < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_hatching_covers_exactly_the_damaged_block(orientation):
    pixels = np.random.default_rng(0).integers(0, 100, (200, 300, 3), np.uint8)
    options = {"downsamples": (1,), "extratags": [(274, "H", 1, orientation)]}
    with Slide(corrupt_tiles(write_slide(Path("a.tif"), pixels, **options), [2])) as slide:
        viewport = Viewport(slide.info.bounds, (slide.width, slide.height))
        is_blank = (slide.read_overview(*viewport) == 255).all(2)
        hatched_pixels, is_damaged = read_hatched(slide, viewport)
    assert is_damaged
    assert is_blank.sum() == 44 * 128
    assert ((hatched_pixels[..., None, :] == HATCH_COLORS).all(3).any(2) == is_blank).all()


def test_slides_that_were_left_are_closed():
    def list_open_slides():
        paths = (Path(file.path) for file in psutil.Process().open_files())
        return {path.stem for path in paths if path.parent == Path("slides").absolute()}

    for name in "abcd":
        write_slide(Path(f"slides/{name}.tif"), np.zeros((64, 64, 3), np.uint8))
    with start_viewer("slides") as viewer:
        for index in range(4):
            assert fetch_status(viewer.url, f"{index}/tile/0/0/0") == 200
        assert list_open_slides() == {"c", "d"}
        send_request(viewer.url, "3/close", body=b"")
        assert list_open_slides() == {"c"}
    assert list_open_slides() == set()


def test_unreadable_slide_is_logged_without_traceback(cli):
    def request_page(viewer):
        patch.undo()  # `close` also calls `wait`
        assert fetch_status(viewer.url, "0/") == 422

    paths = Path("a.svs").absolute(), Path("b.svs").absolute()
    for path in paths:
        path.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wsitool.viewer.server.Viewer.wait", request_page)
        stderr = cli("view", *paths, "--no-browser").stderr
    assert "a: the file is empty" in stderr
    assert "Traceback" not in stderr


def test_outlines_include_selected_tiles_and_annotations():
    write_lesion_prediction()
    wsitool.select("slides", "selection", mpp=0.5, size=TILE_SIZE, method="blue-ratio", budget="3")
    write_box_annotations("outlines/a.geojson", Tumor=LESION)
    with start_viewer("selection", annotations="outlines") as viewer:
        outlines = json.loads(fetch_body(viewer.url, "0/outlines"))
        assert len(fetch_embedded_json(viewer.url, "0/", "metadata")["maps"]) >= 1
    (ring,) = outlines["contours"]["lesion"]
    assert [*np.min(ring, 0), *np.ptp(ring, 0)] == pytest.approx(LESION, abs=6)
    assert [size for *_, size in outlines["boxes"]] == [TILE_SIZE] * 3


def test_region_without_map_opens_on_its_tiles():
    centers = write_microarray(Path("t.tif"), shape=(2, 2), missing=())
    wsitool.tile("t.tif", split_regions=True, **TILING)
    with start_viewer("tiles") as viewer:
        x, y, width, height = fetch_embedded_json(viewer.url, "1/", "metadata")["initialBox"]
    box = shapely.box(x, y, x + width, y + height)
    assert [name for name, point in centers.items() if shapely.contains_xy(box, *point)] == ["A2"]


def test_prediction_without_tile_coordinates_is_shown_with_its_slide():
    path = write_lesion_prediction()
    table = pl.read_parquet(path).with_columns(pl.when(False).then(pl.col("x", "y", "size")))
    write_table(path, table, read_header(path))
    with start_viewer(path) as viewer:
        html = fetch_body(viewer.url, "0/").decode()
        assert fetch_status(viewer.url, "0/tile/0/0/0") == 200
    assert "Prediction: <strong>cancer" in html
    assert "There is no map" in html


def test_failed_zarr_slide_is_viewable():
    with zipfile.ZipFile(Path(__file__).parents[1] / "slides/ome_zarr_stores.zip") as archive:
        archive.extractall("stores")
    store_path = min(Path("stores").glob("*.zarr")).absolute()
    write_lesion_prediction("b")
    write_failure(Path("predictions"), Kind.ATTENTION, Failure("a", str(store_path), "no tissue"))
    with start_viewer("predictions") as viewer:
        assert fetch_status(viewer.url, "0/tile/0/0/0") == 200


def test_slide_without_mpp_has_scale_in_pixels():
    with start_viewer(write_slide(Path("a.tif"), mpp=None)) as viewer:
        assert fetch_embedded_json(viewer.url, "0/", "metadata")["mpp"] == 0
        assert b"--slide-mpp" in fetch_body(viewer.url, "0/")


def test_slide_mpp_option_sets_scale():
    with start_viewer(write_slide(Path("a.tif"), mpp=None), slide_mpp=0.25) as viewer:
        assert fetch_embedded_json(viewer.url, "0/", "metadata")["mpp"] == 0.25


@pytest.mark.slow
def test_invalid_slides_fail_individually():
    write_lesion_prediction("changed")
    write_slide(Path("slides/changed.tif"))
    write_lesion_prediction("deleted")
    Path("slides/deleted.tif").unlink()
    Path("predictions/truncated.attention.parquet").write_bytes(b"PAR1")
    Path("<b>.svs").touch()
    with start_viewer("<b>.svs", "predictions") as viewer:
        response, body = send_request(viewer.url, "0/")
        assert response.status == 422
        assert b"the file is empty" in body
        assert b"<b>" not in body
        response, body = send_request(viewer.url, "1/")
        assert response.status == 422
        assert b"contents have changed" in body
        assert b"The slide file was not found" in fetch_body(viewer.url, "2/")
        assert fetch_status(viewer.url, "2/map/0/layer") == 200
        assert b'Failed: <a href="./3/">truncated' in fetch_body(viewer.url, "index.html")


def test_list_shows_true_labels_of_held_out_slides(model, cohort):
    labels = dict(pl.read_csv(cohort / "labels.csv")["slide_id", "label"].rows())
    with start_viewer(model / "run") as viewer:
        rows = fetch_embedded_json(viewer.url, "index.html", "cohort")["slides"]
    assert rows
    assert all(row["predictions"]["label"]["trueLabel"] == labels[row["id"]] for row in rows)


def test_port_in_use_is_rejected(cli, slide_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = cli("view", slide_path, "--port", listener.getsockname()[1], status=1)
    assert "choose another --port" in result.stderr


def test_port_out_of_range_is_rejected(cli, slide_path):
    assert "--port takes" in cli("view", slide_path, "--port", 70000, status=2).stderr


def test_single_invalid_slide_fails_before_serving(cli):
    Path("empty.svs").touch()
    assert "the file is empty" in cli("view", "empty.svs", status=1).stderr
