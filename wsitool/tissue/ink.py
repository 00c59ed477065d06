"""Pen mark detection. Ink has low roughness, and the color of a pen or the shape of a stroke.

Roughness (`Appearance.roughness`) is fine detail divided by optical density. Color alone is
insufficient: trichrome is blue, blood is red, and a thick section is black.
"""

from collections.abc import Callable
from functools import reduce
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from wsitool.slides.level import Pixels
from wsitool.tissue import morphology
from wsitool.tissue.appearance import (
    MAX_BACKGROUND_DENSITY,
    MAX_INK_ROUGHNESS,
    MIN_CLIPPED_DENSITY,
    MIN_FOREGROUND_DENSITY,
    MIN_TISSUE_ROUGHNESS,
    TEXTURED_ROUGHNESS,
    Appearance,
    compute_fine_detail,
)
from wsitool.tissue.background import compute_optical_density
from wsitool.tissue.morphology import (
    BinaryImage,
    ConnectedComponents,
    FloatImage,
    dilate_mask,
    erode_mask,
)
from wsitool.tissue.pens import PenMasks, unpack_pen_masks

# (row, column) in the overview → the RGB patch around it, PATCH_SIZE pixels wide at PATCH_MPP.
PatchReader = Callable[[int, int], Pixels]
ComponentFlags = NDArray[np.bool_]  # one value per connected component

PATCH_MPP, PATCH_SIZE = 2.0, 28
MAX_INSPECTED_COMPONENTS, PATCHES_PER_COMPONENT = 12, 3
MIN_STROKE_WIDTH_UM = 56.0  # nuclei, red cells and pigment of the same colors are smaller
MAX_STROKE_WIDTH_UM = 2000.0
MIN_STROKE_UM2 = 300_000.0  # a component of smaller area is too small to classify by its shape
MIN_ELONGATION = 6
FRINGE_UM = 250.0  # width of the paler ink beside a stroke
THICK_SECTION_DENSITY = 1.2  # above this optical density, tissue can be as smooth as ink
# In a very thick section: the fraction of the textured tissue above MIN_CLIPPED_DENSITY, and the
# fraction of the rest above THICK_SECTION_DENSITY.
MIN_CLIPPED_FRACTION, MIN_DENSE_FRACTION = 0.1, 0.2
MIN_STAIN_FRACTION = 0.4  # a color that covers over this fraction of textured tissue is the stain
MAX_NON_STAIN_FRACTION = 0.1  # a color that covers at most this fraction is not the stain
# Interpolation table: mpp → roughness of inked tissue. Stroke edges raise it at a coarse mpp.
INKED_TISSUE_ROUGHNESS = (8, 24), (0.07, 0.11)
MAX_ROUGHNESS_FACTOR = 1.4  # a stroke's maximum local roughness / maximum mean roughness
INSPECTION_ROUGHNESS_FACTOR = 1.35  # multiplies the roughness limit if `read_patch` is available
MIN_CELL_ROUGHNESS = 0.09  # a patch at PATCH_MPP must be rougher than this to count as cells


def find_ink(appearance: Appearance, read_patch: PatchReader | None) -> BinaryImage:
    """Return the mask of pen marks.

    If `read_patch` is given, it is used to check ambiguous marks at a higher resolution.
    """
    detector, density = _InkDetector(appearance, read_patch), appearance.density
    # `generic_pen` detects ink of colors that `pens.py` omits, by roughness and shape alone.
    is_smooth = detector.unclipped_roughness < MAX_INK_ROUGHNESS
    is_smooth &= density > 3 * MIN_FOREGROUND_DENSITY
    ink, empty_mask = np.zeros(density.shape, bool), np.zeros(density.shape, bool)
    generic_pen = PenMasks(empty_mask, is_smooth, empty_mask, empty_mask, MIN_STROKE_UM2)
    for pen in chain([generic_pen], unpack_pen_masks(appearance.pen_bits)):
        strokes = detector.find_strokes(pen, ink)
        if (strokes & pen.pure & pen.distinctive).any():
            strokes |= detector.find_dry_strokes(pen)
        ink |= strokes
    return ink & (density > MIN_FOREGROUND_DENSITY)


def _is_section_clipped(densities: FloatImage) -> bool:
    """Return whether tissue of these `densities` [n] is thick enough to clip a color channel.

    Ink on the tissue clips a channel too, but the tissue beside it is not dense.
    """
    is_clipped = densities > MIN_CLIPPED_DENSITY
    dense_count = np.count_nonzero(densities[~is_clipped] > THICK_SECTION_DENSITY)
    return bool(
        is_clipped.sum() > MIN_CLIPPED_FRACTION * len(densities)
        and dense_count > MIN_DENSE_FRACTION * (~is_clipped).sum()
    )


class _InkDetector:
    """Adapts the ink thresholds to the color, thickness and roughness of the slide's tissue."""

    def __init__(self, appearance: Appearance, read_patch: PatchReader | None) -> None:
        self.appearance, self.read_patch = appearance, read_patch
        self.mpp, self.roughness = appearance.mpp, appearance.roughness
        tissue = appearance.find_textured_foreground(margin=3)
        pixel_count = max(1, morphology.count_pixels(tissue))
        self.tissue_roughness = float(self.roughness.sum(where=tissue)) / pixel_count
        self.tissue = tissue & (self.roughness > 0.7 * self.tissue_roughness)  # nearly free of ink
        self.is_clipped = _is_section_clipped(appearance.density[::3][self.tissue[::3]])
        self.unclipped_roughness = (
            appearance.compute_unclipped_roughness() if self.is_clipped else self.roughness
        )

    def find_strokes(self, pen: PenMasks, ink: BinaryImage) -> BinaryImage:
        """Return the mask of the marks in the color of `pen`, including the paler ink beside them.

        `ink` is the mask of the marks that were already found for other pens.
        """
        roughness, radius = self.roughness, MIN_STROKE_WIDTH_UM / 2 / self.mpp
        pure, is_smooth = erode_mask(pen.pure, radius), roughness < MIN_TISSUE_ROUGHNESS
        if not (pure.any() or erode_mask(pen.mixed & is_smooth, radius).any()):
            return pure  # an empty mask, which is the common case
        if self._has_clipped_stain_color(pen):
            roughness = self.unclipped_roughness
        max_roughness = self._compute_max_roughness(pen)
        ink_free = morphology.open_mask(roughness > MAX_ROUGHNESS_FACTOR * max_roughness, 3)
        components = ConnectedComponents(erode_mask(pen.mixed, radius) & ~ink_free)
        is_candidate = self._classify_components(
            components, pen._replace(pure=pure), roughness, max_roughness, ink
        )
        cores = self._remove_cellular_components(components, is_candidate)
        # Ink that touches stain of its color forms one rough component, so add its smooth parts.
        cores |= morphology.open_mask(pure & (roughness < MAX_INK_ROUGHNESS / 2), 2 * radius)
        if not cores.any():
            return cores
        fringe = dilate_mask(cores, FRINGE_UM / self.mpp) & ~ink_free
        fringe |= dilate_mask(cores, radius + 4)
        return dilate_mask(cores, radius) | (pen.mixed | pen.pale) & fringe

    def find_dry_strokes(self, pen: PenMasks) -> BinaryImage:
        """Return the rough streaks of a dry pen, by their shape and a color unlike the stain."""
        stain_fraction = self._compute_tissue_fraction(pen.distinctive)
        if stain_fraction > MAX_NON_STAIN_FRACTION or self._has_clipped_stain_color(pen):
            return np.zeros_like(pen.distinctive)
        mask = morphology.close_mask(pen.distinctive, max(3, FRINGE_UM / 4 / self.mpp))
        components = ConnectedComponents(morphology.open_mask(mask, 1))
        is_candidate = components.areas * self.mpp**2 > MIN_STROKE_UM2 / 4
        is_candidate &= components.compute_means(pen.distinctive) > 0.7
        is_candidate &= self._is_narrow(components, components.mask)
        is_candidate &= components.elongations > MIN_ELONGATION
        streaks = self._remove_cellular_components(components, is_candidate)
        return streaks | (pen.pale | pen.distinctive) & dilate_mask(streaks, FRINGE_UM / self.mpp)

    def _has_clipped_stain_color(self, pen: PenMasks) -> bool:
        """Return whether the section is very thick, and its densest parts have the pen's color."""
        if not self.is_clipped:
            return False
        clipped_tissue = self.tissue & (self.appearance.density > MIN_CLIPPED_DENSITY)
        return bool(pen.mixed[clipped_tissue].mean() > MAX_NON_STAIN_FRACTION)

    def _compute_max_roughness(self, pen: PenMasks) -> float:
        """Return the mean roughness up to which a component can be ink on top of tissue."""
        is_stain_color = self._compute_tissue_fraction(pen.mixed) > MIN_STAIN_FRACTION
        is_stain_color |= self._has_clipped_stain_color(pen)
        is_thick = self.appearance.density > THICK_SECTION_DENSITY
        if is_stain_color or self._compute_tissue_fraction(is_thick) > 0.5:
            return MIN_TISSUE_ROUGHNESS
        max_roughness = max(
            np.interp(self.mpp, *INKED_TISSUE_ROUGHNESS), 0.45 * self.tissue_roughness
        )
        # Compression roughens a coarse level, so raise the limit if patches can verify the result.
        return float(max_roughness) * (INSPECTION_ROUGHNESS_FACTOR if self.read_patch else 1)

    def _classify_components(
        self,
        components: ConnectedComponents,
        pen: PenMasks,
        roughness_map: FloatImage,
        max_roughness: float,
        ink: BinaryImage,
    ) -> ComponentFlags:
        """Flag the components that have the roughness of ink, and also its color or shape."""
        compute_means, areas_um2 = components.compute_means, components.areas * self.mpp**2
        roughness = compute_means(roughness_map)
        straightness = compute_means(self.appearance.is_line)
        is_narrow = self._is_narrow(components, pen.mixed)
        is_smooth = roughness < np.where(is_narrow, max_roughness, MAX_INK_ROUGHNESS)
        is_elongated = is_narrow & (components.elongations > MIN_ELONGATION)
        has_stroke_shape = is_elongated & (areas_um2 > MIN_STROKE_UM2)
        is_stroke = has_stroke_shape & (straightness > 0.4) & (roughness < MIN_TISSUE_ROUGHNESS)
        glass = self.appearance.density < MAX_BACKGROUND_DENSITY
        glass = dilate_mask(glass, MIN_STROKE_WIDTH_UM / self.mpp + 2)
        is_on_glass = compute_means(pen.pale & (roughness_map < MAX_INK_ROUGHNESS) & glass) > 0.03
        is_unlike_tissue = roughness < max(MAX_INK_ROUGHNESS, self.tissue_roughness / 4)
        is_unlike_tissue |= is_elongated | (areas_um2 > pen.min_dot_um2)
        has_pen_color = compute_means(pen.pure) > 0
        is_ink: ComponentFlags = is_smooth & (
            is_stroke | is_on_glass | has_pen_color & is_unlike_tissue
        )
        if not (is_ink & has_pen_color).any():
            return is_ink

        # This pen was used on the slide, so weaker criteria suffice for its other marks.
        fringe = dilate_mask(ink | components.to_mask(is_ink), FRINGE_UM / self.mpp)
        is_pale_ink = (compute_means(pen.pale) > 0.8) & (roughness < MIN_TISSUE_ROUGHNESS)
        is_stroke = has_stroke_shape & (straightness > 0.1) & (roughness < TEXTURED_ROUGHNESS)
        has_evidence = has_pen_color | (compute_means(fringe) > 0) | is_pale_ink | is_stroke
        return np.asarray(is_ink | is_smooth & has_evidence)

    def _remove_cellular_components(
        self, components: ConnectedComponents, is_ink: ComponentFlags
    ) -> BinaryImage:
        """Return the mask of the flagged components, except those whose patches contain cells."""
        if self.read_patch and is_ink.any():
            is_ambiguous = is_ink & (components.compute_means(self.roughness) > MAX_INK_ROUGHNESS)
            indices = np.flatnonzero(is_ambiguous)
            indices = indices[np.argsort(-components.areas[indices], kind="stable")]
            inspected_indices, other_indices = np.split(indices, [MAX_INSPECTED_COMPONENTS])
            for index in inspected_indices.tolist():
                positions = components.sample_pixels(index, PATCHES_PER_COMPONENT)
                patches = (self.read_patch(*position) for position in positions)
                is_ink[index] = sum(map(self._has_cells, patches)) < PATCHES_PER_COMPONENT / 2
            # The remaining, smaller components get the majority result of the inspected ones.
            is_ink[other_indices] = is_ink[inspected_indices].sum() > len(inspected_indices) / 2
        return components.to_mask(is_ink)

    def _has_cells(self, patch: Pixels) -> bool:
        channels = compute_optical_density(patch, self.appearance.background_color)
        density = reduce(np.maximum, channels)
        detail = np.abs(compute_fine_detail(density)).mean()
        roughness = detail / (density.mean() + MAX_BACKGROUND_DENSITY)
        return bool(roughness > max(MIN_CELL_ROUGHNESS, self.tissue_roughness / 2))

    def _is_narrow(self, components: ConnectedComponents, mask: BinaryImage) -> ComponentFlags:
        return components.compute_means(erode_mask(mask, MAX_STROKE_WIDTH_UM / 2 / self.mpp)) <= 0

    def _compute_tissue_fraction(self, mask: BinaryImage) -> float:
        """Return the fraction of the textured tissue that `mask` covers."""
        return np.count_nonzero(mask & self.tissue) / max(1, morphology.count_pixels(self.tissue))
