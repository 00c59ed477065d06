"""The static pages and the viewer in Chromium. Every test fails on an external request."""

import re
from contextlib import ExitStack, chdir
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl
import pypdfium2
import pytest
import shapely
from playwright.sync_api import expect
from scipy import ndimage

import wsitool
from tests.documents import HTML_INJECTION, check_layouts
from tests.planted import (
    BENIGN,
    CANCER,
    LESION,
    LESION_CENTER,
    TILE_SIZE,
    compute_centroid,
    find_yellow_pixels,
    make_prediction,
    write_lesion_prediction,
)
from tests.slide_pages import (
    DESKTOP_SCREEN,
    PHONE_SCREEN,
    capture_canvas,
    get_listed_ids,
    press_keys,
    wait_until_drawn,
)
from wsitool.artifacts.header import read_header
from wsitool.artifacts.prediction import Prediction, TargetPrediction
from wsitool.artifacts.prediction_table import read_table_metadata
from wsitool.artifacts.tables import write_table
from wsitool.artifacts.tensors import read_mask
from wsitool.heatmaps import static_page
from wsitool.heatmaps.slide_list import SlideListEntry, render_slide_list

pytestmark = pytest.mark.slow

# Names that break the page unless they are escaped.
UNSAFE_ID = f"c {HTML_INJECTION} #?%20&'\"é"
UNSAFE_CLASS = "</script><script>console.error(2)</script>"
UNSAFE_VALUES = {"p_benign": 0.4, f"p_{UNSAFE_CLASS}": 0.6}
UNSAFE_PREDICTION = Prediction(
    [TargetPrediction("label", UNSAFE_CLASS, UNSAFE_VALUES, "benign")], ["uncertain"]
)
SLIDE_ORIGIN = 700, 300
LESION_COLOR, LESION_MICRONS = (70, 40, 140), 100


@pytest.fixture(scope="module")
def list_urls(tmp_path_factory):
    """Yield the URLs of the `static` and `served` index pages, which list three held-out slides.

    The prediction for slide `a9` is wrong.
    """
    predictions = {"a10": CANCER, "a9": make_prediction(0.20004), UNSAFE_ID: UNSAFE_PREDICTION}
    with chdir(directory := tmp_path_factory.mktemp("pages")):
        for slide_id, prediction in predictions.items():
            write_lesion_prediction(slide_id, SLIDE_ORIGIN, prediction=prediction)
        path = Path("predictions/predictions.parquet")
        table = pl.read_parquet(path).with_columns(label=pl.lit("cancer"), split=pl.lit("test"))
        write_table(path, table, read_table_metadata(path))
        wsitool.heatmap("predictions", as_=["html"])
    with wsitool.view(directory / "predictions", no_browser=True) as viewer:
        yield {"static": (directory / "heatmaps/index.html").as_uri(), "served": viewer.url}


@pytest.fixture
def open_page(browser):
    """A function that opens a URL. Teardown fails on external requests and on console output."""
    violations = []

    def open_url(url, slide_id=None, screen=DESKTOP_SCREEN):
        page = stack.enter_context(browser.new_context(**screen)).new_page()
        allowed_prefixes = ("data:", url) if url.startswith("http") else "data:"

        def check_request(request):
            is_file_navigation = request.url.startswith("file:") and request.is_navigation_request()
            if not (is_file_navigation or request.url.startswith(allowed_prefixes)):
                violations.append(request.url)

        page.on("request", check_request)
        page.on("console", lambda message: violations.append(message.text))
        page.on("pageerror", lambda error: violations.append(str(error)))
        page.goto(url)
        if slide_id:
            page.get_by_role("link", name=slide_id, exact=True).click()
            wait_until_drawn(page)
        return page

    with ExitStack() as stack:
        yield open_url
    assert violations == []


@pytest.fixture(scope="module")
def attachment_url(tmp_path_factory):
    """A static page with a low size limit, renamed and moved out of its directory."""
    with chdir(tmp_path_factory.mktemp("attachment")), pytest.MonkeyPatch.context() as patch:
        patch.setattr(static_page, "MAX_EMBEDDED_BYTES", 70_000)
        patch.setattr(static_page, "MAX_TISSUE_OVERVIEW_PIXELS", 300_000)
        header = read_header(path := write_lesion_prediction(overlap=0.25))
        recipe = replace(header.recipe, tiling=replace(header.recipe.tiling, scales=(0.5, 2.0)))
        write_table(path, pl.read_parquet(path), replace(header, recipe=recipe))
        wsitool.heatmap("predictions", as_=["html"])
        return Path("heatmaps/a.heatmap.html").rename("attachment.html").absolute().as_uri()


def find_largest_component(mask):
    components, _ = ndimage.label(mask)
    return components == np.bincount(components[mask]).argmax()


def find_lesion(pixels):
    return find_largest_component(np.abs(pixels - np.int16(LESION_COLOR)).max(2) < 45)


def measure_lesion_microns(pixels, scale_bar_label):
    """Return the lesion's width in µm, measured with the scale bar in `pixels`."""
    bar = find_largest_component(ndimage.binary_opening(pixels.max(2) < 25, np.ones((2, 20))))
    microns_per_pixel = float(scale_bar_label.removesuffix(" µm")) / bar.any(0).sum()
    return microns_per_pixel * find_lesion(pixels).any(0).sum()


def get_scale_bar_label(page):
    return page.evaluate("computeScaleBar(view).label")


@pytest.mark.parametrize("mode", ["static", "served"])
def test_map_stays_aligned_with_slide_while_navigating(open_page, list_urls, mode):
    page = open_page(list_urls[mode], "a10")
    assert page.inner_text(".prediction") == "Prediction: cancer"
    assert page.inner_text(".probabilities").split() == ["cancer", "90.0%", "benign", "10.0%"]
    page.fill("#opacity", "1")
    press_keys(page, "o", "h", "m")
    assert page.inner_text("#region-status").startswith("Region 1 of 1")
    hot_center = compute_centroid(find_largest_component(find_yellow_pixels(capture_canvas(page))))
    press_keys(page, "m")
    pixels = capture_canvas(page)
    lesion_center = compute_centroid(lesion := find_lesion(pixels))
    assert hot_center == pytest.approx(lesion_center, abs=TILE_SIZE / 2)
    assert lesion.any(0).sum() == pytest.approx(LESION[2], abs=2)
    slide_point = page.evaluate("point => view.toSlidePoint(...point)", list(lesion_center))
    assert slide_point == pytest.approx(LESION_CENTER + SLIDE_ORIGIN, abs=1.5)
    microns = measure_lesion_microns(pixels, get_scale_bar_label(page))
    assert microns == pytest.approx(LESION_MICRONS, rel=0.015)
    assert page.is_hidden("#load-warning")

    x, y = lesion_center + np.array([0, page.locator("#viewer").bounding_box()["y"]])
    page.mouse.move(x, y)
    values = dict(re.findall(r"(\w+) ([\d.]+)", page.wait_for_selector("#values").inner_text()))
    corner = np.array([values["x"], values["y"]], float)
    assert corner + TILE_SIZE / 2 == pytest.approx(LESION_CENTER + SLIDE_ORIGIN, abs=TILE_SIZE / 2)
    assert float(values["attention"]) > 0
    page.mouse.wheel(0, 200)
    page.wait_for_function("() => view.zoom < 0.7")
    page.mouse.down()
    page.mouse.move(x - 150, y + 60, steps=2)
    page.mouse.up()
    displacement = compute_centroid(find_lesion(capture_canvas(page))) - lesion_center
    assert displacement == pytest.approx([-150, 60], abs=2)
    press_keys(page, "0")
    wait_until_drawn(page)
    press_keys(page, "1", "ArrowUp")
    page.click("#minimap")
    assert page.evaluate("[view.x, view.y]") == pytest.approx(
        np.add(SLIDE_ORIGIN, (850, 650)), abs=15
    )


@pytest.mark.parametrize(("mode", "is_landscape"), [("static", False), ("served", True)])
def test_page_prints_to_scale_on_one_sheet(open_page, list_urls, mode, is_landscape):
    page = open_page(list_urls[mode], "a10", {"viewport": {"width": 1920, "height": 1080}})
    page.evaluate(
        "addEventListener('beforeprint', () => self.printedLabel = computeScaleBar(view).label)"
    )
    press_keys(page, "m", "o")
    screen_box = page.evaluate("view.visibleBox")
    (sheet,) = pypdfium2.PdfDocument(page.pdf(format="A4", landscape=is_landscape))
    text = sheet.get_textpage().get_text_range()
    assert re.search(r"not for diagnosis.*lowest.*highest.*1\s+2.*7\s+8", text, re.DOTALL)
    pixels = np.asarray(sheet.render(1.5).to_pil().convert("RGB"), np.int16)
    assert find_yellow_pixels(pixels).sum() > 200  # the colorbar's high end
    canvas = pixels[:, : -len(pixels[0]) // 3] if is_landscape else pixels[: -len(pixels) // 4]
    microns = measure_lesion_microns(canvas, page.evaluate("printedLabel"))
    assert microns == pytest.approx(LESION_MICRONS, rel=0.03)
    assert page.evaluate("view.visibleBox") == pytest.approx(screen_box)


def test_list_fits_phone_width(open_page, list_urls):
    page = open_page(list_urls["static"], screen=PHONE_SCREEN)
    assert len(get_listed_ids(page)) == 3
    heights = page.locator("th button").evaluate_all("nodes => nodes.map(n => n.offsetHeight)")
    assert max(heights) < 30  # no heading wraps
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_pinch_zoom_keeps_point_between_fingers_fixed(open_page, list_urls):
    page = open_page(list_urls["served"], screen=PHONE_SCREEN)
    page.tap("text=a10")
    wait_until_drawn(page)
    press_keys(page, "m", "o")
    canvas_box = page.locator("#viewer").bounding_box()
    lesion_center = compute_centroid(find_lesion(capture_canvas(page)))
    x, y = lesion_center + np.array([0, canvas_box["y"]])
    session = page.context.new_cdp_session(page)
    for event, offset in [("touchStart", 20), ("touchMove", 40), ("touchMove", 70)]:
        points = [{"x": x - offset, "y": y}, {"x": x + offset, "y": y}]
        session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    pixels = capture_canvas(page)
    assert compute_centroid(lesion := find_lesion(pixels)) == pytest.approx(lesion_center, abs=3)
    assert lesion.any(0).sum() > 150
    microns = measure_lesion_microns(pixels, get_scale_bar_label(page))
    assert microns == pytest.approx(LESION_MICRONS, rel=0.02)
    page.tap(".tiles button >> nth=7")
    expect(page.locator("#opacity")).to_be_in_viewport()
    assert page.locator("#viewer").bounding_box() == canvas_box


@pytest.mark.parametrize("mode", ["static", "served"])
def test_list_order_and_filters_persist_across_slides(open_page, list_urls, mode):
    page = open_page(list_urls[mode])
    for heading, expected_ids in [
        ("Slide", ["a9", "a10", UNSAFE_ID]),
        ("Confidence", [UNSAFE_ID, "a9", "a10"]),
        ("Confidence", ["a10", "a9", UNSAFE_ID]),
    ]:
        page.click(f"th:has-text('{heading}')")
        assert get_listed_ids(page) == expected_ids
    page.fill("#min-confidence", "80")  # a9 has 79.996, which is shown as 80.0
    assert (get_listed_ids(page), page.inner_text("#count")) == (["a10", "a9"], "2 of 3 slides")
    page.click("text=a10")
    wait_until_drawn(page)
    page.go_back()
    assert get_listed_ids(page) == ["a10", "a9"]
    page.click("text=a10")
    wait_until_drawn(page)
    page.fill("#opacity", "0.2")
    press_keys(page, "o", "n")
    expect(page).to_have_title("a9")
    wait_until_drawn(page)
    assert page.inner_text(".truth.wrong") == "Truth: cancer"
    assert not page.is_checked("#show-map")
    assert (page.input_value("#opacity"), page.is_checked("#show-outlines")) == ("0.2", False)
    press_keys(page, "h")
    # The map is hidden, so the lesion has its original color.
    assert find_lesion(capture_canvas(page)).sum() > 10_000
    press_keys(page, "n")
    assert get_listed_ids(page) == ["a10", "a9"]
    assert page.is_visible("#end-of-list")

    page.fill("#min-confidence", "")
    page.select_option("#outcome", "wrong")
    assert get_listed_ids(page) == ["a9", UNSAFE_ID]
    page.select_option("#flag", "uncertain")
    page.select_option("#prediction", UNSAFE_CLASS)
    assert get_listed_ids(page) == [UNSAFE_ID]
    page.click("tbody a")
    wait_until_drawn(page)
    assert page.inner_text("h1") == page.title() == UNSAFE_ID
    assert page.inner_text(".prediction strong") == UNSAFE_CLASS
    assert page.inner_text(".warning").startswith("Uncertain")
    page.click("#list")
    assert get_listed_ids(page) == [UNSAFE_ID]
    if mode == "static":  # both modes use one template, and printing is slow
        check_layouts(page)


def test_standalone_page_shows_recipe_and_unobstructed_map(open_page, attachment_url):
    wait_until_drawn(page := open_page(attachment_url))
    page.click("text=Recipe")
    assert "scales\t0.5, 2" in page.inner_text("#recipe")
    assert page.inner_text(".colorbar-labels").splitlines() == [
        "this slide's lowest",
        "its highest",
    ]

    label_boxes = page.evaluate("layOutRankLabels(view, view.map).map(label => label.box)")
    assert len(label_boxes) == 8
    page.fill("#opacity", "1")
    page.uncheck("#show-outlines")
    shapes = [shapely.box(x, y, x + width, y + height) for x, y, width, height in label_boxes]
    hot_points = np.argwhere(find_yellow_pixels(capture_canvas(page)))[:, ::-1]
    shapes.append(shapely.multipoints(hot_points))
    assert not any(first.intersects(second) for first, second in combinations(shapes, 2))


def test_keyboard_controls_view(open_page, attachment_url):
    wait_until_drawn(page := open_page(attachment_url))
    page.focus("#opacity")
    press_keys(page, "Tab")
    expect(page.locator("#viewer")).to_have_css("outline-style", "solid")
    x, zoom = page.evaluate("[view.x, view.zoom]")
    press_keys(page, "+", "+", "-", "ArrowLeft")
    assert page.evaluate("[view.x, view.zoom]") == pytest.approx([x - 50 / zoom, 2 * zoom])
    # dispatchEvent returns false if the page cancels Alt+Left, the browser's Back shortcut.
    back_event = {"key": "ArrowLeft", "altKey": True, "bubbles": True, "cancelable": True}
    dispatch = "init => view.canvas.dispatchEvent(new KeyboardEvent('keydown', init))"
    assert page.evaluate(dispatch, back_event)


def test_static_page_warns_where_full_resolution_is_missing(open_page, attachment_url):
    wait_until_drawn(page := open_page(attachment_url))
    page.click(".tiles button >> nth=0")
    wait_until_drawn(page)
    assert page.is_hidden("#load-warning")
    page.evaluate("view.setCenter(20, 1280, 2)")
    expect(page.locator("#load-warning")).to_contain_text("holds only")


def test_viewer_shows_all_maps_and_tissue_contour(open_page):
    table = pl.read_parquet(path := write_lesion_prediction(prediction=BENIGN))
    effect = (800.0 - pl.col("x")).alias(f"{HTML_INJECTION}.effect")
    table = table.with_columns(effect, attention_cancer="attention")
    coarse_table = table.head(2).with_columns(
        mpp=2.0,
        size=pl.col("size") * 4,
        x=pl.Series([200, 600]),
        attention_cancer=pl.Series([1, 2]),
    )
    write_table(path, pl.concat([table, coarse_table], how="vertical_relaxed"), read_header(path))
    mask = read_mask(wsitool.mask("slides").artifacts["a"])
    left, right = np.flatnonzero(mask.any(0))[[0, -1]] * 1700 / mask.shape[1]
    with wsitool.view(["predictions", "masks"], no_browser=True) as viewer:
        wait_until_drawn(page := open_page(viewer.url))
        press_keys(page, "-")
        is_contour = np.abs(capture_canvas(page) - (0, 200, 60)).max(2) < 40
        screen_edges = np.flatnonzero(is_contour.any(0))[[0, -1]].tolist()
        slide_edges = page.evaluate("xs => xs.map(x => view.toSlidePoint(x, 0)[0])", screen_edges)
        assert slide_edges == pytest.approx([left, right + 16], abs=8)
        page.select_option("#map", f"Effect on {HTML_INJECTION}")
        expect(page.locator("#low")).to_have_text("lowers the prediction")
        assert page.evaluate("view.map.regions[0].tiles[0][0]") == table["x"].min()
        page.select_option("#map", "Attention for cancer")
        page.select_option("#scale", "tiles of 192 µm")
        expect(page.locator("#legend")).to_contain_text("Attention for cancer, in tiles of 192 µm")
        assert page.evaluate("view.map.topTiles[0][0]") == 600
        page.close()  # a request that is pending when the server stops would log an error


def test_long_list_renders_numerically_sorted_rows_in_batches(open_page):
    header = read_header(write_lesion_prediction())

    def make_entry(index):
        age = TargetPrediction("age", f"{index - 100:g} (low to high)", {"value": index - 100.0})
        prediction = Prediction([CANCER.first_target, age], [])
        return SlideListEntry(f"s{index}", "", replace(header, prediction=prediction))

    entries = list(map(make_entry, range(1000)))
    Path("index.html").write_bytes(render_slide_list("Slides", entries, []))
    page = open_page(Path("index.html").absolute().as_uri())
    assert len(get_listed_ids(page)) == 200
    page.select_option("#target", "age")
    assert page.is_hidden("#prediction")
    page.click("th:has-text('Prediction')")
    assert get_listed_ids(page) == [f"s{index}" for index in range(200)]
    page.locator("tbody tr").last.scroll_into_view_if_needed()
    page.mouse.wheel(0, 500)
    expect(page.locator("tbody tr")).to_have_count(400)


def test_class_legend_replaces_colorbar(open_page, tissue_model):
    path = max((tissue_model / "run").glob("*.attention.parquet"))
    with wsitool.view(path, no_browser=True) as viewer:
        wait_until_drawn(page := open_page(viewer.url))
        page.select_option("#map", "Tissue classes")
        expect(page.locator("#classes li")).to_contain_text(["other: ", "Gleason4: "])
        expect(page.locator("#colorbar")).to_be_hidden()
        page.select_option("#map", "Probability of Gleason4")
        expect(page.locator("#high")).to_have_text("1")
        expect(page.locator("#colorbar")).to_be_visible()
        expect(page.locator("#classes li")).to_have_count(0)
        page.close()  # a request that is pending when the server stops would log an error
