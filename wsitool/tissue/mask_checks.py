"""Heuristics that flag a wrong tissue mask. A small area is not flagged: TMA cores are small."""

from typing import NamedTuple

from wsitool.tissue.appearance import MAX_INK_ROUGHNESS, Appearance
from wsitool.tissue.morphology import BinaryImage, count_pixels, open_mask

MIN_WARNING_SCORE = 0.3


class MaskWarning(NamedTuple):
    score: float = 0.0  # the fraction of the tissue that may be misclassified
    reason: str = ""

    @property
    def is_significant(self) -> bool:
        return self.score >= MIN_WARNING_SCORE


def assess_mask(
    mask: BinaryImage, ink: BinaryImage, appearance: Appearance, region_of_interest: BinaryImage
) -> MaskWarning:
    """Return the higher-scoring of two warnings about `mask`.

    One scores the fraction of likely tissue in `region_of_interest` that `mask` omits. The other
    scores the fraction of `mask` that has no texture and may be glass.
    """
    candidates = appearance.find_textured_foreground(margin=2) | appearance.is_saturated & ~ink
    candidates = open_mask(candidates & ~appearance.is_line, 2)
    area, omitted_area = count_pixels(mask), count_pixels(candidates & region_of_interest & ~mask)
    omitted_fraction = omitted_area / max(1, area + omitted_area)
    glass_fraction = count_pixels(mask & (appearance.roughness < MAX_INK_ROUGHNESS)) / max(1, area)
    return max(
        _make_warning(omitted_fraction, "of what may be tissue is left out"),
        _make_warning(glass_fraction, "of the mask has no texture, and may be glass"),
    )


def _make_warning(fraction: float, description: str) -> MaskWarning:
    return MaskWarning(round(fraction, 3), f"{fraction:.0%} {description}")
