"""Synthetic H&E prostate cores for testing software. They do not model any real disease."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

WIDTH, HEIGHT, MPP = 2816, 1024, 0.5
CORE_WIDTH = 880  # enough for two rows of the prostate preset's tiles
GLASS_COLOR, STROMA_COLOR, LUMEN_COLOR = (242, 241, 243), (226, 158, 194), (241, 232, 240)


class GlandPattern(NamedTuple):
    spacing: int  # pixels between glands
    radius: int
    lumen_fraction: float  # lumen radius divided by gland radius
    nucleus_count: int  # per gland
    cytoplasm_color: tuple[int, int, int]


PATTERNS = {
    "benign": GlandPattern(230, 85, 0.7, 34, (214, 160, 205)),  # large glands, far apart
    "low": GlandPattern(78, 36, 0.4, 14, (186, 128, 192)),  # small, crowded glands
    "high": GlandPattern(34, 26, 0.0, 7, (150, 92, 170)),  # sheets of cells without lumens
}

Vertices = list[tuple[int, int]]


def draw_biopsy(label: str, rng: np.random.Generator) -> tuple[Image.Image, Vertices | None]:
    """Draw a benign core with a lesion of grade `label`. Return the image and lesion polygon."""
    xs = np.arange(160, WIDTH - 159, 32)
    center_ys = HEIGHT / 2 + 24 * np.sin(xs / rng.uniform(350, 600) + rng.uniform(0, 2 * np.pi))

    def trace_core(segment: slice) -> Vertices:
        centerline = np.column_stack([xs[segment], center_ys[segment]])
        offset = 0, CORE_WIDTH / 2
        return [(int(x), int(y)) for x, y in [*(centerline - offset), *(centerline + offset)[::-1]]]

    slide = Image.new("RGB", (WIDTH, HEIGHT), GLASS_COLOR)
    _draw_pattern(slide, trace_core(slice(None)), PATTERNS["benign"], rng)
    lesion = None
    if label != "benign":
        length = int(rng.integers(len(xs) // 3, len(xs) // 2))
        start = int(rng.integers(len(xs) - length))
        lesion = trace_core(slice(start, start + length))
        _draw_pattern(slide, lesion, PATTERNS[label], rng)
    # Add per-slide stain variation and scanner noise.
    gains = rng.uniform(0.92, 1.08, 3)
    lookup_table = GLASS_COLOR - (GLASS_COLOR - np.arange(256)[:, None]) * gains
    slide = slide.filter(ImageFilter.BoxBlur(1)).point(lookup_table.T.astype(int).ravel().tolist())
    pixels = np.asarray(slide) + rng.integers(-2, 3, (HEIGHT, WIDTH, 1)).astype(np.int16)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), lesion


def _draw_pattern(
    slide: Image.Image, polygon: Vertices, pattern: GlandPattern, rng: np.random.Generator
) -> None:
    (left, top), (right, bottom) = np.min(polygon, axis=0), np.max(polygon, axis=0)
    layer = Image.new("RGB", slide.size, STROMA_COLOR)
    draw = ImageDraw.Draw(layer)

    def draw_ellipse(x: float, y: float, radius: float, color: tuple[int, ...]) -> None:
        radius_x, radius_y = radius * rng.uniform(0.85, 1.15), radius * rng.uniform(0.85, 1.15)
        draw.ellipse((x - radius_x, y - radius_y, x + radius_x, y + radius_y), color)

    for x, y in rng.uniform((left, top), (right, bottom), ((right - left) * 2, 2)).tolist():
        shade = int(rng.integers(-22, 22))
        fiber = (x, y, x + rng.uniform(20, 70), y + rng.uniform(-18, 18))
        draw.line(fiber, tuple(level + shade for level in STROMA_COLOR), width=4)
        if shade < -14:
            draw_ellipse(x, y, 4, (120, 70, 150))
    grid = np.mgrid[left : right : pattern.spacing, top : bottom : pattern.spacing].reshape(2, -1).T
    angles = np.linspace(0, 2 * np.pi, pattern.nucleus_count, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)]).tolist()
    for x, y in (grid + rng.uniform(0, 0.35 * pattern.spacing, grid.shape)).tolist():
        radius = pattern.radius * rng.uniform(0.8, 1.1)
        draw_ellipse(x, y, radius, pattern.cytoplasm_color)
        if pattern.lumen_fraction:
            draw_ellipse(x, y, radius * pattern.lumen_fraction, LUMEN_COLOR)
        for cosine, sine in directions:
            distance = radius * rng.uniform(0.8 if pattern.lumen_fraction else 0.1, 0.9)
            draw_ellipse(x + distance * cosine, y + distance * sine, 6, (84, 44, 128))
    mask = Image.new("1", slide.size)
    ImageDraw.Draw(mask).polygon(polygon, fill=1)
    slide.paste(layer, mask=mask)
