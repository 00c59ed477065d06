"""A per-process pool of open slides, for readers that have no moment at which to close them."""

import os
import weakref
from collections import deque
from functools import lru_cache

from wsitool.slides.identity import SlideInfo
from wsitool.slides.slide import Slide

MAX_OPEN_SLIDES = 64
MAX_CACHING_SLIDES = 2  # the other open slides drop their decoded blocks, to bound the memory use

_caching_slides: deque[Slide] = deque()


def get_pooled_slide(info: SlideInfo) -> Slide:
    """Return the open slide of `info`. It is closed once it has left the pool and is unreferenced.

    A forked process opens the slide again, because it would share its parent's file position.
    """
    slide = _open_slide(info, os.getpid())
    if slide not in tuple(_caching_slides):  # a copy, because another thread may append
        _caching_slides.append(slide)
        if len(_caching_slides) > MAX_CACHING_SLIDES:
            for level in _caching_slides.popleft().pyramid.levels:
                level.clear_cache()
    return slide


@lru_cache(MAX_OPEN_SLIDES)
def _open_slide(info: SlideInfo, _process_id: int) -> Slide:
    slide = Slide(info.path, info.mpp)
    weakref.finalize(slide, slide.pyramid.close)
    return slide
