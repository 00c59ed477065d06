"""The color and caption of each tissue class. A class has one color on all slides."""

import re
from typing import NamedTuple

from wsitool.artifacts.tissue_areas import TissueAreas, find_gleason_classes

Color = tuple[int, int, int]

BACKGROUND_COLOR = (120, 185, 230)
# The colors darken as the Gleason pattern increases, so color-blind readers can distinguish them.
GLEASON_COLORS = {"3": (250, 230, 40), "4": (240, 110, 0), "5": (120, 0, 90)}
OTHER_COLORS = (
    *((215, 25, 40), (0, 150, 90), (255, 200, 0), (60, 40, 170), (255, 130, 200)),
    *((120, 70, 20), (0, 210, 200), (170, 220, 60), (20, 20, 20), (170, 90, 240)),
    *((255, 170, 120), (0, 90, 100), (130, 130, 0), (240, 0, 220), (170, 250, 190)),
    *((110, 0, 0), (0, 100, 255), (210, 190, 250), (0, 70, 0), (255, 245, 190)),
)


class LegendEntry(NamedTuple):
    name: str
    color: Color
    caption: str


def build_legend(areas: TissueAreas) -> list[LegendEntry]:
    """Return an entry for each class, in the classifier's order."""
    gleason_classes, entries = find_gleason_classes(areas.fractions), []
    pattern_colors, other_colors = dict(GLEASON_COLORS), iter(OTHER_COLORS)
    for name, fraction in areas.fractions.items():
        color = BACKGROUND_COLOR if name == areas.background else None
        if name in gleason_classes:
            color = pattern_colors.pop(re.findall("[345]", name)[0], None)
        details = [f"{fraction:.1%} of the tissue"]
        if (area := areas.areas_mm2[name]) is not None:
            details.insert(0, f"{area:.2f} mm²")
        if (percentage := areas.tumor_percentages.get(name)) is not None:
            details.append(f"{percentage:.0f}% of the tumor")
        entries.append(
            LegendEntry(name, color or next(other_colors), f"{name}: {', '.join(details)}")
        )
    return entries


def describe_cores(areas: TissueAreas) -> list[str]:
    """Return a sentence for each core, from left to right."""
    return [
        f"Core {number}: {core.tumor_length_mm:.1f} mm of tumor in {core.length_mm:.1f} mm."
        for number, core in enumerate(areas.cores or (), 1)
    ]
