"""Tissue segmentation by stain color and cell texture, excluding ink and coverslip edges."""

from typing import NamedTuple

import cv2
import numpy as np

from wsitool.recipes import MaskRecipe
from wsitool.slides.level import Pixels
from wsitool.tissue import morphology
from wsitool.tissue.appearance import (
    FILL_MARGIN,
    MAX_INK_ROUGHNESS,
    MIN_FOREGROUND_DENSITY,
    MIN_TISSUE_ROUGHNESS,
    TEXTURED_ROUGHNESS,
    Appearance,
)
from wsitool.tissue.background import check_brightfield, check_color_space, check_has_color
from wsitool.tissue.ink import FRINGE_UM, PatchReader, find_ink
from wsitool.tissue.mask_checks import MaskWarning, assess_mask
from wsitool.tissue.morphology import BinaryImage, ConnectedComponents, dilate_mask, open_mask

UM2_PER_MM2 = 1e6
INK_MARGIN_UM = 16.0  # width of the zone around ink in which its color blends with the background
MAX_DUST_DIAMETER_UM = 90.0
MIN_GRAY_TISSUE_MM2 = 0.25  # minimum area of a textured component without stain color
PALE_MARGIN_UM = 48.0  # width of the faint stain around solid tissue
DEBRIS_MARGIN_UM = 400.0  # width of the debris beside a coverslip edge
MAX_FAT_CELL_DIAMETER_UM = 176.0
MIN_FAT_MM2 = 0.1
MIN_JUNCTION_DENSITY = 0.05  # fat's minimum fraction of membrane junctions × cell radius in pixels
RINGING_RADIUS = 10  # pixels around dark objects in which JPEG ringing resembles specks

MIN_HUE = 0.68  # hues from here to 1 are violet, pink and red
MIN_SATURATION = 0.05  # the hue of a nearly white pixel is noise


class TissueDetection(NamedTuple):
    mask: BinaryImage
    ink: BinaryImage  # pen marks, on the tissue or beside it
    warning: MaskWarning


def find_tissue(
    image: Pixels,
    mpp: float,
    recipe: MaskRecipe,
    read_patch: PatchReader | None = None,
    region_of_interest: BinaryImage | None = None,
) -> TissueDetection:
    """Segment an RGB overview [rows, columns, 3] whose resolution is `mpp`.

    `read_patch` reads higher-resolution patches, which are used to check ambiguous pen marks.
    `region_of_interest` [rows, columns] restricts the mask to the user's annotations.
    """
    check_brightfield(image)
    check_color_space(image)
    if region_of_interest is None:
        region_of_interest = np.ones(image.shape[:2], bool)
    ink = np.zeros(image.shape[:2], bool)
    if recipe.method == "none":
        return TissueDetection(region_of_interest, ink, MaskWarning())
    check_has_color(image)
    appearance = Appearance(image, mpp, recipe.min_stain)
    if recipe.method == "hue":
        mask = _segment_by_hue(image)
    else:
        ink = find_ink(appearance, read_patch)
        excluded_ink = np.zeros_like(ink) if recipe.keep_ink else ink
        mask = _segment_by_background(appearance, excluded_ink, recipe)
    mask &= region_of_interest
    return TissueDetection(mask, ink, assess_mask(mask, ink, appearance, region_of_interest))


def _segment_by_background(maps: Appearance, ink: BinaryImage, recipe: MaskRecipe) -> BinaryImage:
    """Combine solid, faint and fatty tissue, then fill holes and remove ink and small fragments."""
    mpp = maps.mpp
    padded_ink = dilate_mask(ink, INK_MARGIN_UM / mpp)
    streaks = maps.is_stained & ~maps.is_saturated & (maps.roughness < MAX_INK_ROUGHNESS)
    edges = (maps.is_line | streaks) & ~dilate_mask(ink, DEBRIS_MARGIN_UM / mpp)
    solid_tissue = _find_solid_tissue(maps, padded_ink, recipe.min_stain)
    tissue = _remove_edge_debris(maps, edges, solid_tissue) | _find_faint_tissue(
        maps, solid_tissue | padded_ink
    )
    tissue |= _find_fat(maps, edges | padded_ink, tissue)
    if maps.fill_margin is not None:  # extend tissue halfway into the margin of the unscanned area
        tissue |= maps.fill_margin & dilate_mask(tissue, FILL_MARGIN / 2)
    tissue = morphology.fill_holes(tissue, _to_pixel_area(recipe.max_hole, mpp))
    if ink.any():  # remove the ink, and the components that lie entirely within its fringe
        tissue &= ~padded_ink
        seeds = morphology.erode_mask(tissue & maps.is_saturated & (maps.pen_bits == 0), 2)
        seeds |= ~dilate_mask(ink, FRINGE_UM / mpp)
        tissue = morphology.select_seeded_components(tissue, seeds)
    return morphology.remove_small_components(tissue, _to_pixel_area(recipe.min_area, mpp))


def _find_solid_tissue(maps: Appearance, ink: BinaryImage, min_stain: float) -> BinaryImage:
    """Find strongly stained areas, and pale or gray areas that have the texture of cells."""
    is_textured = (maps.roughness > TEXTURED_ROUGHNESS) & ~maps.is_line & ~ink
    # Brown and blue nuclei average to gray, so textured areas count as tissue even without color.
    mask = morphology.close_mask(is_textured & (maps.density > min_stain), 1)
    components = ConnectedComponents(open_mask(mask, max(3, MAX_DUST_DIAMETER_UM / 2 / maps.mpp)))
    is_cellular = components.areas > _to_pixel_area(MIN_GRAY_TISSUE_MM2, maps.mpp)
    is_cellular &= components.compute_means(maps.density) > MIN_FOREGROUND_DENSITY
    is_cellular |= components.compute_means(maps.is_stained) > 0.05
    solid_tissue = components.to_mask(is_cellular)
    solid_tissue |= maps.is_saturated & ~ink | maps.is_stained & is_textured
    margin = dilate_mask(solid_tissue, max(2, PALE_MARGIN_UM / maps.mpp))
    return solid_tissue | margin & maps.is_stained & (maps.roughness > MIN_TISSUE_ROUGHNESS)


def _remove_edge_debris(maps: Appearance, edges: BinaryImage, tissue: BinaryImage) -> BinaryImage:
    """Remove from `tissue` the pale, smooth components near `edges` (straight lines and streaks).

    These components are dirt, mounting medium, or dust that a scanner streak has tinted.
    """
    components = ConnectedComponents(tissue)
    is_debris = components.compute_means(dilate_mask(edges, DEBRIS_MARGIN_UM / maps.mpp)) > 0.5
    is_debris &= components.compute_means(maps.is_saturated) < 0.5
    is_debris &= components.compute_means(maps.roughness) < 2 * TEXTURED_ROUGHNESS
    return components.to_mask(~is_debris)


def _find_faint_tissue(maps: Appearance, exclusion: BinaryImage) -> BinaryImage:
    """Find faintly stained areas without texture, such as mucin or out-of-focus tissue.

    Areas that are connected to the image border are treated as scanner streaks, and are omitted.
    """
    is_faint, radius = maps.is_stained & ~exclusion, max(2, MAX_DUST_DIAMETER_UM / maps.mpp)
    patches = open_mask(is_faint, radius)
    if not patches.any():
        return patches
    border = morphology.make_border_mask(is_faint.shape)
    streaks = morphology.select_seeded_components(is_faint, border)
    return is_faint & dilate_mask(patches & ~streaks, radius)


def _find_fat(maps: Appearance, exclusion: BinaryImage, tissue: BinaryImage) -> BinaryImage:
    """Find fat and lung, which are transparent except for a mesh of faintly stained membranes."""
    cell_radius = max(3, MAX_FAT_CELL_DIAMETER_UM / 2 / maps.mpp)
    specks, tissue_core = maps.is_speck & ~exclusion, open_mask(tissue, 4)
    ringing = dilate_mask(open_mask(maps.density > 3 * MIN_FOREGROUND_DENSITY, 1), RINGING_RADIUS)
    membranes = specks & ~ringing & ~tissue_core
    # Noise has specks too, but none as strong as the junctions of membranes.
    junctions = morphology.apply_box_filter(membranes & maps.is_strong_speck, 2 * cell_radius)
    mesh = morphology.close_mask(membranes, cell_radius)
    mesh &= junctions > MIN_JUNCTION_DENSITY / cell_radius
    del junctions
    components = ConnectedComponents(open_mask(mesh, cell_radius) & ~tissue_core)
    is_fat = components.areas > _to_pixel_area(MIN_FAT_MM2, maps.mpp)
    # On unevenly lit glass, noise and dust can form a mesh too, but with less texture.
    is_fat &= components.compute_means(maps.roughness) > TEXTURED_ROUGHNESS
    fat = components.to_mask(is_fat & (components.compute_means(maps.is_stained) > 0.005))
    if not fat.any():
        return fat
    # Extend the fat to the solid tissue, across the ringing zone in which specks were ignored.
    neighborhood = dilate_mask(fat, 2 * RINGING_RADIUS)
    extension = morphology.close_mask(fat | specks & neighborhood | tissue, cell_radius)
    return morphology.select_seeded_components(extension & neighborhood, fat)


def _segment_by_hue(image: Pixels) -> BinaryImage:
    """Threshold the hue, then close and open the result, as in the prostate paper."""
    from skimage import color

    tissue = np.empty(image.shape[:2], np.uint8)
    for rows, _, _ in morphology.iterate_bands(image.shape, margin=0):
        hsv = color.rgb2hsv(image[rows])
        tissue[rows] = (hsv[..., 0] >= MIN_HUE) & (hsv[..., 1] >= MIN_SATURATION)
    kernel = np.ones((5, 5), np.uint8)
    closing = cv2.morphologyEx(tissue, cv2.MORPH_CLOSE, kernel)
    return cv2.morphologyEx(closing, cv2.MORPH_OPEN, kernel) > 0


def _to_pixel_area(mm2: float, mpp: float) -> float:
    return mm2 * UM2_PER_MM2 / mpp**2
