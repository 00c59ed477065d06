"""Screen sizes and helpers for driving the slide pages in a browser."""

import io

import numpy as np
from PIL import Image

DESKTOP_SCREEN = {"viewport": {"width": 1100, "height": 640}}
PHONE_SCREEN = {"viewport": {"width": 390, "height": 700}, "is_mobile": True, "has_touch": True}


def wait_until_drawn(page):
    page.wait_for_function(
        "() => typeof view == 'object' && view.outlines && (view.map || !metadata.maps.length)"
        " && view.canvas.ariaBusy == 'false'"
    )


def capture_canvas(page):
    wait_until_drawn(page)
    screenshot = page.screenshot(clip=page.locator("#viewer").bounding_box())
    return np.asarray(Image.open(io.BytesIO(screenshot)).convert("RGB"), np.int16)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_listed_ids(page):
    page.wait_for_selector("tbody a")
    return page.locator("tbody a").all_inner_texts()
