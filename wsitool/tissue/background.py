"""The background (glass) color, optical density relative to it, and checks of a slide's colors."""

import cv2
import numpy as np

from wsitool.errors import InputError
from wsitool.slides.level import Pixels
from wsitool.tissue import morphology
from wsitool.tissue.morphology import BinaryImage, FloatImage

SAMPLE_PIXEL_COUNT = 250_000
MAX_DARK_LEVEL, MIN_BRIGHT_LEVEL = 40, 60  # gray levels
MAX_BACKGROUND_GRADIENT = 4  # gray levels between the neighbors of a background pixel
MIN_BACKGROUND_FRACTION = 0.01  # of the image; a slide with less background counts as all tissue
MIN_CHANNEL_RATIO = 0.6  # min / max channel of the background
MIN_ILLUMINATION_RATIO = 0.88  # darkest / brightest background under uneven illumination
# A "fill" is the constant color that a scanner writes to an unscanned area.
WHITE_FILL_LEVEL, BLACK_FILL_LEVEL = 254, 4  # gray levels: minimum for white, maximum for black
MAX_DARK_FILL_LEVEL, FILL_TOLERANCE = 64, 8  # gray levels; the tolerance is the noise amplitude
MAX_FILL_BRIGHTNESS = 0.6  # brightness of a gray fill divided by that of the glass
# Tissue is never brighter than its glass, so a gray that is darker than this fraction of the
# brightest stained pixels is a fill too.
MAX_FILL_TO_STAIN_RATIO = 0.9
MIN_STAIN_CHROMA = 25  # max minus min channel of a stained pixel, in gray levels
# Interpolation table: a fill's gray level → the fraction of the image's border that it must cover.
# Black marker on glass is dark gray too, but crosses only a short part of the border.
MIN_FILL_FRACTIONS = (20, 30), (0.02, 0.25)
# The (low, high) RGB ranges of glass when YCbCr is decoded as RGB, and when RGB is decoded as
# YCbCr. No stain is uniform enough to put a large part of an image in these narrow ranges.
MISDECODED_BACKGROUNDS = ((190, 124, 124), (255, 132, 132)), ((255, 105, 255), (255, 135, 255))
MAX_MISDECODED_FRACTION = 0.1
MAX_GRAY_CHROMA = 2  # the largest channel difference that compression adds to a grayscale image
FLARE = 0.03  # fraction of stray light, which hides the detail of the darkest pixels


def check_brightfield(image: Pixels) -> None:
    """Raise InputError if `image` looks like a fluorescence scan.

    A fluorescent dye emits one color, whereas a brightfield scan is bright in all three channels.
    """
    min_channel, max_channel = compute_channel_range(_sample_rows(image))
    non_dark_fraction = np.mean(max_channel > MAX_DARK_LEVEL)
    min_fraction = max(
        MIN_BACKGROUND_FRACTION / 10, non_dark_fraction / 4 if non_dark_fraction < 0.9 else 0
    )
    if np.mean(min_channel > MIN_BRIGHT_LEVEL) < min_fraction:
        message = "the slide is dark, as in fluorescence; only brightfield scans can be used"
        raise InputError(message)


def check_color_space(image: Pixels) -> None:
    """Raise if the glass has the color that results from confusing YCbCr and RGB."""
    rows = _sample_rows(image)
    for low, high in MISDECODED_BACKGROUNDS:
        if (is_glass := cv2.inRange(rows, low, high) > 0).mean() > MAX_MISDECODED_FRACTION:
            color = tuple(np.median(rows[is_glass], axis=0).astype(int).tolist())
            raise InputError(
                f"the background has the RGB color {color}, so the file states the wrong color "
                "space (YCbCr or RGB); export the slide again from the original scan"
            )


def check_has_color(image: Pixels) -> None:
    """Raise InputError if `image` has contrast but no color. Bare glass has neither, and passes."""
    for pixels in (_sample_rows(image), image):  # check all pixels only if the sample is gray
        min_channel, max_channel = compute_channel_range(pixels)
        if (max_channel - min_channel).max() > MAX_GRAY_CHROMA:
            return
    if np.ptp(min_channel) > MAX_DARK_LEVEL:
        raise InputError(
            "the image is grayscale, and no tissue can be found without the color of a stain; use "
            "a color scan, or keep the whole image with --mask-method none"
        )


def estimate_background_color(image: Pixels) -> FloatImage:
    """Return the RGB color [3] of the glass in `image`, which may be tinted.

    The estimate is the most frequent color among the brightest pixels with a low local gradient.
    """
    rows = _sample_rows(image)
    (min_channel, max_channel), green = compute_channel_range(rows), rows[..., 1]
    gradient = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, np.ones((1, 5), np.uint8))
    is_white = min_channel >= WHITE_FILL_LEVEL
    is_flat = (gradient <= MAX_BACKGROUND_GRADIENT) & ~is_white
    flat_level = float(np.percentile(min_channel * is_flat, 100 * (1 - MIN_BACKGROUND_FRACTION)))
    fill_level = _estimate_fill_level(
        image, max(MAX_DARK_FILL_LEVEL, MAX_FILL_BRIGHTNESS * flat_level)
    )
    dark_level = max(MAX_DARK_LEVEL, fill_level + FILL_TOLERANCE)
    is_glass = is_flat & (min_channel >= MIN_CHANNEL_RATIO * max_channel)
    is_glass &= min_channel > dark_level
    # If pure white pixels outnumber `is_glass` pixels tenfold, the latter are pale tissue.
    if is_glass.mean() >= max(MIN_BACKGROUND_FRACTION, is_white.mean() / 10):
        bright_level = np.percentile(green[~is_white & (max_channel > dark_level)], 90)
        is_glass &= green >= MIN_ILLUMINATION_RATIO * bright_level
        if is_glass.mean() >= MIN_BACKGROUND_FRACTION:
            mode = np.bincount(green[is_glass]).argmax()
            return np.median(rows[is_glass & (green == mode)], axis=0).astype(np.float32)
    # No glass is visible, so use the brightest gaps in the tissue.
    if fill_level and not (is_fill := _match_gray_level(rows, fill_level)).all():
        rows, green = rows[~is_fill], green[~is_fill]
    color = np.asarray(np.median(rows[green >= np.percentile(green, 99.5)], axis=0), np.float32)
    if color[1] < 0.95 * min(color[0], color[2]) or color.min() < MIN_CHANNEL_RATIO * color.max():
        return np.full(3, max(MAX_DARK_LEVEL, color.max()), np.float32)  # the gaps are stained too
    return color


def compute_optical_density(image: Pixels, background_color: FloatImage) -> list[FloatImage]:
    """Return ln(`background_color` / pixel) as three [rows, columns] arrays: red, green, blue."""
    transmittance = np.arange(256, dtype=np.float32) / background_color[:, None]
    lookup_tables = -np.log((transmittance + FLARE) / (1 + FLARE))
    pairs = zip(cv2.split(image), lookup_tables, strict=True)
    return [np.asarray(cv2.LUT(channel, table), np.float32) for channel, table in pairs]


def find_fill(image: Pixels, background_color: FloatImage) -> BinaryImage:
    """Return the unscanned area: uniformly black or gray, and connected to the image's border."""
    is_fill = cv2.inRange(image, (0, 0, 0), (BLACK_FILL_LEVEL,) * 3) > 0
    if level := _estimate_fill_level(image, MAX_FILL_BRIGHTNESS * float(background_color.min())):
        is_fill |= _match_gray_level(image, level)
    if not is_fill.any():
        return is_fill
    border = morphology.make_border_mask(is_fill.shape)
    return morphology.select_seeded_components(morphology.open_mask(is_fill, 1), border)


def _match_gray_level(image: Pixels, level: int) -> BinaryImage:
    return cv2.inRange(image, (level - FILL_TOLERANCE,) * 3, (level + FILL_TOLERANCE,) * 3) > 0


def _estimate_fill_level(image: Pixels, max_level: float) -> int:
    """Return the gray level of a uniform fill on the border of `image`.

    Return 0 if there is no fill that is at most `max_level`, or darker than the stained tissue.
    """
    min_channel, max_channel = compute_channel_range(_sample_rows(image)[:, ::4])
    if len(stain_levels := max_channel[max_channel - min_channel > MIN_STAIN_CHROMA]):
        max_level = max(max_level, MAX_FILL_TO_STAIN_RATIO * np.percentile(stain_levels, 90))
    border = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
    min_channel, max_channel = compute_channel_range(border)
    levels = max_channel[(max_channel <= max_level) & (max_channel - min_channel <= FILL_TOLERANCE)]
    if not len(levels):
        return 0
    low, median, high = np.percentile(levels, (25, 50, 75))
    is_extensive = len(levels) / len(max_channel) >= np.interp(median, *MIN_FILL_FRACTIONS)
    return int(median) if is_extensive and high - low <= FILL_TOLERANCE else 0


def compute_channel_range(image: Pixels) -> tuple[Pixels, Pixels]:
    """Return the minimum and the maximum over the last axis of RGB [..., 3]."""
    red, green, blue = np.moveaxis(image, -1, 0)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)


def _sample_rows(image: Pixels) -> Pixels:
    return image[:: image[..., 0].size // SAMPLE_PIXEL_COUNT + 1]
