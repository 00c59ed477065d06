"""Browser fixtures and checks for wsitool's HTML pages, which must load no other resource."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

HTML_INJECTION = "<img src=x onerror=console.error(1)>"
# Viewport widths in pixels. A4_WIDTH excludes the page margins.
DESKTOP_WIDTH, PHONE_WIDTH, A4_WIDTH = 1300, 390, 680
# Chromium renders its address bar as a web page, which costs a CPU-second for each context.
UNUSED_FEATURES = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,PreloadTopChromeWebUI,"
    "InitialWebUI,WebUIReloadButton,RenderDocument"
)
# A second --disable-features replaces Playwright's, so repeat those that affect timing or network.
PLAYWRIGHT_DISABLED_FEATURES = (
    "AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,PaintHolding,HttpsUpgrades,"
    "MediaRouter,OptimizationHints,NetworkTimeServiceQuerying,AimEnabled,PreconnectToSearch"
)
CHROMIUM_ARGUMENTS = [
    "--disable-quic",
    f"--disable-features={UNUSED_FEATURES},{PLAYWRIGHT_DISABLED_FEATURES}",
]


def launch_browser():
    """Yield Chromium for a fixture. Playwright's event loop occupies the thread until teardown."""
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGUMENTS)


browser = pytest.fixture(launch_browser, scope="module", name="browser")


@pytest.fixture
def page(browser):
    with browser.new_context(
        offline=True, viewport={"width": DESKTOP_WIDTH, "height": 800}
    ) as context:
        page, problems = context.new_page(), []

        def record_external_request(request):
            if not (request.is_navigation_request() or request.url.startswith("data:")):
                problems.append(request.url)

        page.on("request", record_external_request)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        yield page
        assert problems == []


def read_table_rows(container, caption):
    """Return the rows of the table with `caption`, keyed by their first column."""
    rows = container.locator("figure", has_text=caption).locator("tbody tr").all_inner_texts()
    assert rows
    return {heading: values for heading, *values in (row.split("\t") for row in rows)}


def check_layouts(page):
    """Check for horizontal overflow at desktop, phone and A4 widths.

    The page must never overflow. Its tables may scroll horizontally only at the phone width.
    """
    count_overflowing_script = (
        "nodes => nodes.filter(n => n.scrollWidth > n.clientWidth + 1).length"
    )
    for width, media, selector in (
        (DESKTOP_WIDTH, "screen", "html, .scroll-container"),
        (PHONE_WIDTH, "screen", "html"),
        (A4_WIDTH, "print", "html, .scroll-container"),
    ):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.locator(selector).evaluate_all(count_overflowing_script) == 0, width
        assert page.locator("img").evaluate_all("images => images.every(i => i.naturalWidth > 0)")
    assert 1 <= page.pdf(format="A4").count(b"/Type /Page\n") <= 16
