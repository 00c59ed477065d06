"""The page of `qc` in a browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.documents import DESKTOP_WIDTH, HTML_INJECTION, PHONE_WIDTH, check_layouts
from tests.documents import browser as browser
from tests.slide_files import make_tissue_image, write_slide

SPECIAL_NAME = f"c {HTML_INJECTION} #?%20&'\"é"
WORST_FIRST = ["zero-bytes", "twin1", "twin2", "soft", "fine", SPECIAL_NAME]


def make_sharp_image(seed):
    pixels = make_tissue_image(seed=seed)
    noise = np.random.default_rng(seed).integers(0, 40, (600, 900, 1), np.uint8)
    pixels[150:750, 150:1050] -= noise
    return pixels


def write_slides():
    """Write a failure, two duplicates, a blurred slide, a resolution outlier and a clean slide."""
    write_slide(Path(f"d/{SPECIAL_NAME}.tif"), make_sharp_image(0), mpp=1)
    shutil.copy(write_slide(Path("d/twin1.tif"), make_sharp_image(1), mpp=1), "d/twin2.tif")
    write_slide(Path("d/soft.tif"), make_tissue_image(seed=2), mpp=1)
    write_slide(Path("d/fine.tif"), make_sharp_image(3), mpp=0.65)
    Path("d/zero-bytes.svs").touch()


def list_visible_names(page):
    return page.locator("article:visible h2").all_text_contents()


def check_search(page):
    for query, expected_names in {
        "blur": ["soft"],
        "Blurred": ["soft"],
        "duplicate": ["twin1", "twin2"],
        "ZERO": ["zero-bytes"],
        "": WORST_FIRST,
    }.items():
        page.fill("#search", query)
        assert list_visible_names(page) == expected_names


def check_severities(page):
    assert "serious concern: 4 of 6. With only minor concerns: 1." in page.inner_text("#summary")
    serious, minor = (page.locator(".concern", has_text=text) for text in ("focus", "finer scan"))
    expect(serious).to_have_css("background-color", "rgb(252, 235, 234)")
    expect(minor).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(minor).to_contain_text("(minor)")
    for value, slide_count in {"serious": 4, "concern": 5, "all": 6}.items():
        page.select_option("#show", value)
        assert list_visible_names(page) == WORST_FIRST[:slide_count]
        assert page.inner_text("#count") == f"{slide_count} of 6 slides"


def check_back_restores_form(page):
    page.select_option("#key", "slide_id")
    page.check("#reverse")
    page.select_option("#show", "serious")
    page.fill("#search", "twin")
    page.locator("article:visible a").first.click()
    page.wait_for_url("**/twin2.qc.jpg")
    page.go_back()
    expect(page.locator("article:visible h2")).to_have_text(["twin2", "twin1"])
    assert (page.input_value("#search"), page.input_value("#show")) == ("twin", "serious")
    page.evaluate("location.hash = 'key=unknown'")
    expect(page.locator("article:visible h2")).to_have_text(WORST_FIRST)


@pytest.mark.slow
def test_page_is_interactive(cli, browser):
    """One test makes all the browser checks, because opening the page takes seconds."""
    write_slides()
    cli("qc", "d", status=1)
    with browser.new_context(offline=True) as context:
        page, errors = context.new_page(), []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(Path("qc/index.html").absolute().as_uri())
        page.wait_for_function("() => [...document.images].every(img => img.naturalWidth == 640)")
        check_layouts(page)
        page.emulate_media(media="screen")
        page.select_option("#key", "tissue_mm2")
        assert list_visible_names(page)[-2:] == ["fine", "zero-bytes"]
        page.select_option("#key", "score")
        for width in (DESKTOP_WIDTH, PHONE_WIDTH):
            page.set_viewport_size({"width": width, "height": 800})
            check_search(page)
            check_severities(page)
        check_back_restores_form(page)
        assert errors == []
