"""The renderers of a tile classifier's maps, which are clipped to the tissue."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsitool.artifacts.header import Header
from wsitool.heatmaps.attention_map import AttentionMap
from wsitool.heatmaps.class_legend import LegendEntry, build_legend, describe_cores
from wsitool.heatmaps.ground_truth import LesionAnnotation
from wsitool.heatmaps.renderer import HeatmapRenderer
from wsitool.heatmaps.tissue_map import TissueMap
from wsitool.heatmaps.viewport import Viewport
from wsitool.slides.slide import Slide
from wsitool.tissue.class_map import FIRST_CLASS_CODE, GLASS_CODE, resample_raster
from wsitool.utils.parallel import locked_cached_property


@dataclass(frozen=True)
class ProbabilityRenderer(HeatmapRenderer):
    attention_map: TissueMap

    @property
    def colorbar_labels(self) -> tuple[str, str]:
        return "0", "1"

    @property
    def map_notes(self) -> list[str]:
        return ["The map is a tile classifier's estimate, on the same scale for every slide."]

    def fit_viewport(self, max_size: int) -> Viewport:
        codes, box = self.attention_map.class_map
        size = np.array(codes.shape[::-1]) * min(1, max_size / max(codes.shape))
        width, height = np.ceil(size).astype(int).tolist()
        return Viewport(box, (width, height))

    def render_layer(self, viewport: Viewport) -> Image.Image:
        layer = super().render_layer(viewport)
        layer.paste(0, mask=Image.fromarray(self._resample_codes(viewport) == GLASS_CODE))
        return layer

    def _resample_codes(self, viewport: Viewport) -> NDArray[np.uint8]:
        return resample_raster(*self.attention_map.class_map, viewport.box, viewport.size[::-1])


@dataclass(frozen=True)
class ClassRenderer(ProbabilityRenderer):
    @locked_cached_property
    def legend_entries(self) -> list[LegendEntry]:
        return build_legend(self.attention_map.areas)

    @property
    def map_notes(self) -> list[str]:
        areas, notes = self.attention_map.areas, super().map_notes
        if (fraction := areas.classified_fraction or 1) < 1:
            notes.append(
                f"{1 - fraction:.0%} of the tissue is far from any tile, and has no class."
            )
        return describe_cores(areas) + notes

    def render_layer(self, viewport: Viewport) -> Image.Image:
        codes = self._resample_codes(viewport)
        layer = Image.fromarray(codes * (codes >= FIRST_CLASS_CODE))
        colors = (bytes((*entry.color, 255)) for entry in self.legend_entries)
        layer.putpalette(bytes(4 * FIRST_CLASS_CODE) + b"".join(colors), "RGBA")
        return layer

    def render_threshold_mask(self, viewport: Viewport) -> NDArray[np.bool_]:
        areas = self.attention_map.areas
        names = enumerate(areas.fractions, FIRST_CLASS_CODE)
        lesion_codes = [code for code, name in names if name != areas.background]
        return np.isin(self._resample_codes(viewport), lesion_codes)


def create_renderer(
    slide: Slide | None,
    header: Header,
    attention_map: AttentionMap,
    cmap: str,
    lesions: LesionAnnotation,
) -> HeatmapRenderer:
    if not isinstance(attention_map, TissueMap):
        return HeatmapRenderer(slide, header, attention_map, cmap, lesions)
    renderer_class = ProbabilityRenderer if attention_map.class_name else ClassRenderer
    return renderer_class(slide, header, attention_map, cmap, lesions)
