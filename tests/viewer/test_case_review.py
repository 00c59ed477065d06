"""Reviewing a case in Chromium. The tests share one viewer, and one tab for each screen size."""

import csv
import shutil
from contextlib import chdir
from dataclasses import replace
from datetime import date
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
import polars as pl
import pytest
import shapely
from playwright.sync_api import expect

from tests.planted import CANCER, LESION, make_prediction, write_box_annotations
from tests.slide_files import corrupt_tiles, make_tissue_image, write_slide
from tests.slide_pages import (
    DESKTOP_SCREEN,
    PHONE_SCREEN,
    capture_canvas,
    get_listed_ids,
    press_keys,
    wait_until_drawn,
)
from tests.viewer_client import start_viewer
from wsitool.artifacts.failures import Failure, write_failure
from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.prediction import Prediction, TargetPrediction
from wsitool.artifacts.tables import write_table
from wsitool.recipes import Recipe
from wsitool.slides.slide import Slide

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)  # in milliseconds, for a loaded machine

WIDTH, HEIGHT, TILE_SIZE = 1700, 1300, 100
# Two hot regions: one wider than a screen of either size, and one tile in the slide's corner.
HOT_TILES = [(x, y) for x in range(200, 1000, 100) for y in (300, 400, 500)] + [(1600, 1200)]
SURVIVAL_VALUES = {"risk": 0.8, "survival_12": 0.83, "survival_36": 0.51}
PREDICTIONS = {
    "annotated": CANCER,
    "damaged": make_prediction(0.476),
    "failed": CANCER,  # stale, because a later prediction failed
    "malformed": make_prediction(0.8),
    "survival": Prediction([TargetPrediction("os_months", "high risk", SURVIVAL_VALUES)], []),
}
HATCH_COLOR, ANNOTATION_COLOR = (179, 38, 30), (0, 229, 255)
SEEN_COLOR, UNSEEN_COLOR = [26, 95, 208], [245, 124, 0]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with the slides of `PREDICTIONS`, their annotations, and an empty slide file."""
    coordinates = [(x, y) for x in range(0, WIDTH, 100) for y in range(0, HEIGHT, 100)]
    table = pl.DataFrame(coordinates, ["x", "y"], orient="row").with_columns(
        mpp=0.5,
        size=pl.lit(TILE_SIZE, pl.Int64),
        attention=pl.Series([(point in HOT_TILES) * (9 - point[0] / 999) for point in coordinates]),
        attention_cancer=pl.col("y") / 1,
    )
    with chdir(directory := tmp_path_factory.mktemp("case")):
        source = write_slide(Path("source.tif"), make_tissue_image(WIDTH, HEIGHT))
        for name in ("slides", "predictions", "outlines"):
            Path(name).mkdir()
        for slide_id, prediction in PREDICTIONS.items():
            path = Path(shutil.copy(source, f"slides/{slide_id}.tif"))
            with Slide(corrupt_tiles(path, [61]) if slide_id == "damaged" else path) as slide:
                header = Header(slide.info, Recipe(), {"model": "model-7"})
            output_path = Kind.ATTENTION.get_path(Path("predictions"), slide_id)
            write_table(output_path, table, replace(header, prediction=prediction))
        Path("slides/unreadable.svs").touch()
        write_failure(Path("predictions"), Kind.ATTENTION, Failure("failed", "", "no tissue"))
        write_box_annotations("outlines/annotated.geojson", Tumor=LESION)
        write_box_annotations("outlines/survival.geojson")
        Path("outlines/malformed.geojson").write_text("{")
    return directory


@pytest.fixture(scope="module")
def url(directory):
    options = {"annotations": directory / "outlines", "review": directory / "review.csv"}
    with start_viewer(directory / "predictions", directory / "slides", **options) as viewer:
        yield viewer.url


@pytest.fixture(scope="module", params=[DESKTOP_SCREEN, PHONE_SCREEN], ids=["desktop", "phone"])
def shared_page(request, browser, url):
    with browser.new_context(**request.param) as context:
        yield context.new_page()


@pytest.fixture
def page(shared_page):
    """The shared tab. Teardown fails if the page's script raised an exception."""
    errors = []
    shared_page.on("pageerror", record_error := lambda error: errors.append(error))
    yield shared_page
    shared_page.remove_listener("pageerror", record_error)
    assert errors == []


@pytest.fixture
def show_slide(page, url):
    """A function that opens a slide by its address. The current slide is not loaded again."""

    def open_address(slide_id, **state):
        index = list(PREDICTIONS).index(slide_id)
        page.goto(f"{url}{index}/#{urlencode({'slide': slide_id, **state})}")
        page.evaluate("new Promise(requestAnimationFrame)")  # `hashchange` is asynchronous
        wait_until_drawn(page)

    return open_address


def is_phone(page):
    return page.viewport_size == PHONE_SCREEN["viewport"]


def activate(page, selector):
    (page.tap if is_phone(page) else page.click)(selector)


def get_position(page):
    return page.evaluate("[view.x, view.y, view.zoom]")


def count_pixels(page, color):
    return (np.abs(capture_canvas(page) - color).max(2) < 40).sum()


def read_minimap_color(page, x, y):
    """Return the minimap's RGB color at the level-0 point (`x`, `y`)."""
    script = """([x, y]) => {
        const [left, top, width] = view.minimapBox, scale = view.minimap.width / width;
        const context = view.minimap.getContext("2d");
        const { data } = context.getImageData((x - left) * scale, (y - top) * scale, 1, 1);
        return [...data.slice(0, 3)];
    }"""
    return page.evaluate(script, [x, y])


def read_review(directory, slide_id):
    with (directory / "review.csv").open(encoding="utf-8-sig", newline="") as file:
        row = next(row for row in csv.DictReader(file) if row["slide_id"] == slide_id)
    return [row.get(column) for column in ("review_verdict", "label", "review_note")]


def test_stepping_shows_every_hot_tile_at_20x(page, show_slide):
    def record_screen():
        wait_until_drawn(page)
        x, y, zoom = position = get_position(page)
        assert (zoom, page.inner_text("#magnification")) == (1, "20×")
        selectors = "#viewer", "#minimap", "#region-status"
        boxes = (page.locator(selector).bounding_box().values() for selector in selectors)
        canvas, *obstacles = (shapely.box(x, y, x + w, y + h) for x, y, w, h in boxes)
        offset = np.subtract((x, y), canvas.centroid.coords[0])
        visible_area = canvas - shapely.union_all(obstacles)
        screens.append(shapely.transform(visible_area, lambda points: points + offset))
        positions.append(position)

    show_slide("annotated")
    if page.evaluate("view.map.hotRegions.seenCount"):  # from another test in the shared tab
        page.evaluate("sessionStorage.clear()")
        page.reload()
        wait_until_drawn(page)
    screens, positions = [], []
    activate(page, "#region")
    record_screen()
    assert not page.is_checked("#show-map")  # the colors would hide the nuclei
    assert count_pixels(page, UNSEEN_COLOR) > 300  # the region's outline
    assert read_minimap_color(page, 250, 350) == SEEN_COLOR
    assert read_minimap_color(page, 990, 550) == UNSEEN_COLOR
    while "All" not in page.inner_text("#region-status") and len(screens) < 9:
        activate(page, "#region")
        record_screen()
    assert page.inner_text("#region-status") == "Region 2 of 2 · All 25 hot tiles seen"
    hot_area = shapely.union_all([shapely.box(x, y, x + 100, y + 100) for x, y in HOT_TILES])
    assert shapely.union_all(screens).covers(hot_area)
    assert not shapely.union_all(screens[:-1]).covers(hot_area)
    activate(page, "#previous-region")
    assert get_position(page) == positions[-2]
    activate(page, "#fit")
    expect(page.locator("#show-map")).to_be_checked()
    if not is_phone(page):
        page.reload()
        expect(page.locator("#region-status")).to_have_text("All 25 hot tiles seen")


def test_readout_never_shows_a_tile_that_has_moved_away(page, show_slide):
    show_slide("annotated", x=450, y=450, zoom=1)
    activate(page, "#viewer")
    expect(page.locator("#values")).to_contain_text("x 400  ·  y 400")
    press_keys(page, "ArrowRight")
    if is_phone(page):
        expect(page.locator("#values")).to_be_hidden()
    else:
        expect(page.locator("#values")).to_contain_text("x 500  ·  y 400")


def test_controls_are_usable_by_pointer(page, show_slide):
    show_slide("annotated", x=450, y=450, zoom=0.25)
    assert page.inner_text("#magnification") == "5×"
    activate(page, "#full-resolution")
    activate(page, "#opacity")
    opacity = page.input_value("#opacity")
    page.focus("#opacity")  # a tap does not always move the focus
    press_keys(page, "ArrowDown")
    assert (get_position(page), page.input_value("#opacity")) == ([450, 550, 1], opacity)
    controls = page.locator(".toolbar :is(a, button, label)")
    heights = controls.evaluate_all("nodes => nodes.map(node => node.offsetHeight)")
    assert min(heights) >= 44 or not is_phone(page)
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_annotations_have_separate_color_and_switch(page, show_slide):
    show_slide("annotated", overlay="off", plain=1)
    assert count_pixels(page, ANNOTATION_COLOR) > 200
    activate(page, "#show-annotations")
    assert count_pixels(page, ANNOTATION_COLOR) == 0


def test_dense_annotations_are_thin_until_zoomed_in(page, show_slide):
    script = """zoom => {
        const rings = Array(30).fill([[0, 0], [50, 0], [50, 50], [0, 0]]);
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        const outlines = { contours: { lesion: rings } };
        drawAnnotations(context, { zoom, toScreenPoint: () => [0, 0] }, outlines);
        return context.lineWidth;
    }"""
    show_slide("annotated")
    assert [page.evaluate(script, zoom) for zoom in (0.2, 1)] == [1, 3]


def test_address_restores_slide_position_and_map(page, show_slide):
    show_slide("annotated")
    page.select_option("#map", "Attention for cancer")
    press_keys(page, "1", "ArrowLeft", "-", "m")
    page.wait_for_url("**zoom=0.5*")
    position, state = get_position(page), dict(parse_qsl(urlsplit(page.url).fragment))
    assert (state["slide"], state["map"]) == ("annotated", "Attention for cancer")

    press_keys(page, "n")
    expect(page).to_have_title("damaged")
    page.goto(f"{page.url.partition('#')[0]}#{urlencode(state)}")  # the path is another slide's
    expect(page).to_have_title("annotated")
    wait_until_drawn(page)
    assert get_position(page) == pytest.approx(position, abs=0.5)
    assert page.inner_text("#legend").startswith("Attention for cancer")
    assert not page.is_checked("#show-map")


def test_damaged_pixels_are_hatched_and_named(page, show_slide):
    show_slide("damaged", x=700, y=570, zoom=1, plain=1)
    assert count_pixels(page, HATCH_COLOR) == pytest.approx(128 * 128 / 4, rel=0.5)
    assert "Hatched areas are damaged" in page.inner_text("#load-warning")


def test_benign_slide_is_not_declared_free_of_lesions(page, show_slide):
    show_slide("damaged")
    assert "benign at 52.4%, which does not rule out a lesion" in page.inner_text("#legend")
    assert "has no annotation file" in page.inner_text("#annotation-note")


def test_tiles_and_edits_are_retried_after_connection_loss(page, show_slide, directory):
    show_slide("damaged", x=100, y=100, zoom=4)
    page.context.set_offline(True)
    show_corner = "view.setCenter(1650, 1250, 2)"
    page.evaluate(show_corner)
    page.fill("#review textarea", note := f"offline at {page.viewport_size['width']}")
    expect(page.locator("#connection-warning")).to_contain_text("Retrying")
    assert page.get_attribute("#viewer", "aria-busy") == "true"
    page.context.set_offline(False)
    expect(page.locator("#connection-warning")).to_be_hidden()
    wait_until_drawn(page)
    assert page.evaluate("view.tileCache.loadedTiles.has('tile/0/3/2')")
    expect(page.locator("#review-status")).to_have_text("Saved in review.csv.")
    assert read_review(directory, "damaged")[2] == note


def test_list_links_failures_and_sorts_them_last(page, url):
    page.goto(f"{url}index.html#sort=confidence&order=ascending")
    unscored_ids = ["failed", "survival", "unreadable"]
    assert get_listed_ids(page) == ["damaged", "malformed", "annotated", *unscored_ids]
    activate(page, "th:has-text('Confidence')")
    assert get_listed_ids(page) == ["annotated", "malformed", "damaged", *unscored_ids]
    assert page.inner_text("#count") == "6 of 6 slides; 1 failed"
    activate(page, ".warning a")
    wait_until_drawn(page)
    assert "Its prediction could not be made: no tissue" in page.inner_text("aside .warning")
    assert page.locator(".prediction").count() == 0


def test_unreadable_slide_takes_a_verdict(page, url, directory):
    page.goto(f"{url}index.html#slide=unreadable")
    expect(page.locator(".warning").first).to_contain_text("the file is empty")
    page.check(f"[value={(verdict := 'unsure' if is_phone(page) else 'disagree')}]")
    expect(page.locator("#review-status")).to_have_text("Saved in review.csv.")
    assert read_review(directory, "unreadable")[0] == verdict


def test_malformed_annotations_leave_slide_viewable(page, show_slide):
    show_slide("malformed", overlay="off")
    assert "malformed.geojson" in page.inner_text("aside .warning")
    assert page.evaluate("view.tileCache.loadedTiles.size") > 0


def test_hidden_map_stays_hidden_on_next_slide(page, show_slide):
    show_slide("malformed", x=9, y=9, zoom=2)
    activate(page, "#show-map")
    activate(page, "#next")
    expect(page).to_have_title("survival")
    wait_until_drawn(page)
    assert (page.is_checked("#show-map"), page.evaluate("view.isFitted")) == (False, True)


def test_printed_page_has_survival_probabilities_model_and_date(page, show_slide):
    show_slide("survival")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    text = " ".join(page.inner_text("aside").split())
    page.emulate_media(media="screen")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert "Survival at 12 months 83.0% Survival at 36 months 51.0%" in text
    assert f"Model model-7. Printed on {date.today():%-d %B %Y}." in text
    assert "its annotation file marks no lesion" in text


@pytest.mark.parametrize("shared_page", [DESKTOP_SCREEN], ids=["desktop"], indirect=True)
def test_two_tabs_review_by_keyboard_without_loss(page, show_slide, url, directory):
    def wait_until_saved(tab):
        expect(tab.locator("#review-status")).to_have_text("Saved in review.csv.")

    (directory / "review.csv").write_text("slide_id,label,review_verdict\nannotated,cancer,\n")
    show_slide("annotated")
    page.evaluate("synchronizeReview()")  # the tab may have shown this slide before the write
    (other_page := page.context.new_page()).goto(f"{url}0/")
    for tab in (page, other_page):
        expect(tab.locator("#review [type=text]")).to_have_value("cancer")
        tab.evaluate("onfocus = null")  # as in a window that has not been told of the other's edit
    press_keys(page, "c", *"cx", "Enter")
    expect(page.locator("#label-warning")).to_contain_text("“cx” is none of the model's classes")
    press_keys(page, "c", *"BENIGN", "Enter", "x")
    wait_until_saved(page)
    assert read_review(directory, "annotated")[:2] == ["", "cancer"]
    press_keys(page, "d", "t", "n", "o", "Escape")  # in the note, N and O are no shortcuts
    wait_until_saved(page)
    assert read_review(directory, "annotated") == ["disagree", "benign", "no"]
    assert page.inner_text("#label-notes") == "Before the review: cancer."

    press_keys(other_page, "t", "x", "Escape")
    wait_until_saved(other_page)
    assert read_review(directory, "annotated") == ["disagree", "benign", "no\nx"]
    press_keys(other_page, "c", *"cancer", "Enter")
    wait_until_saved(other_page)
    other_page.close()
    press_keys(page, "u")
    expect(page.locator("#review-warning")).to_contain_text("(unsure, cancer) was not saved")
    assert read_review(directory, "annotated") == ["agree", "cancer", "no\nx"]
    press_keys(page, "u", "l")  # leaving the page waits for the save
    page.select_option("#verdict", "unsure")
    assert get_listed_ids(page) == ["annotated"]


@pytest.mark.parametrize("shared_page", [DESKTOP_SCREEN], ids=["desktop"], indirect=True)
def test_changed_verdict_restores_original_label(page, show_slide):
    script = """([original, verdicts]) => {
        originalLabel = original;
        predictedClasses.push("third");
        const label = verdicts.reduce((value, verdict) => deriveLabel(verdict, value), original);
        predictedClasses.pop();
        return label;
    }"""
    show_slide("annotated")  # predicted as cancer
    for original_label, verdicts, expected_label in [
        ("benign", ["agree"], "cancer"),
        ("benign", ["agree", ""], "benign"),
        ("benign", ["agree", "disagree"], "benign"),
        ("cancer", ["disagree"], ""),
        ("cancer", ["disagree", "unsure"], "cancer"),
        ("", ["agree", ""], ""),
        ("3+4", ["agree", "disagree", ""], "3+4"),
    ]:
        assert page.evaluate(script, [original_label, verdicts]) == expected_label, verdicts
