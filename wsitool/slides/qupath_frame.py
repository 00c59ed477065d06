"""QuPath's coordinate frame: the displayed rectangle, with the origin at its top left corner."""

from openslide import OpenSlide

from wsitool.slides.identity import Box, SlideInfo

# QuPath crops to OpenSlide's bounds. It bundles OpenSlide 4.0.0, which reports bounds only for
# these formats. Later versions, which wsitool uses, also report bounds for a sparse TIFF.
CROPPED_FORMATS = {".scn": "leica", ".mrxs": "mirax"}


def get_qupath_frame(slide: SlideInfo) -> Box:
    """Return the rectangle of `slide` that QuPath displays, in level-0 pixels.

    If the slide file is missing, its format is inferred from the suffix of `slide.path`.
    """
    vendor = OpenSlide.detect_format(slide.path) or CROPPED_FORMATS.get(slide.path.suffix.lower())
    if vendor in CROPPED_FORMATS.values():
        return slide.bounds
    return Box(0, 0, slide.width, slide.height)
