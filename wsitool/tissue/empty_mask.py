"""Diagnosis of an empty tissue mask."""

from dataclasses import replace

from wsitool.recipes import MaskRecipe
from wsitool.slides.level import Pixels
from wsitool.tissue.mask import UM2_PER_MM2, find_tissue
from wsitool.tissue.morphology import BinaryImage, ConnectedComponents

MIN_EXPLAINED_FRACTION = 0.05  # fraction of the image; a smaller area is treated as dust


def explain_empty_mask(image: Pixels, mpp: float, recipe: MaskRecipe, ink: BinaryImage) -> str:
    """Return the cause and a hint for an overview `image` in which `recipe` finds no tissue."""
    if recipe.method != "glass":
        return "if the stain is very faint, use --mask-method glass"
    if ink.mean() > MIN_EXPLAINED_FRACTION:
        return "the stained area looks like pen marks; if it is tissue, give --keep-ink"
    fragments = ConnectedComponents(find_tissue(image, mpp, replace(recipe, min_area=0)).mask)
    if fragments.mask.mean() > MIN_EXPLAINED_FRACTION:
        largest_mm2 = fragments.areas.max() * mpp**2 / UM2_PER_MM2
        return (
            f"the largest stained area, {largest_mm2:.2g} mm², does not exceed --min-area "
            f"{recipe.min_area:g}; give --min-area 0, or --mask-method none to keep the whole image"
        )
    hint = "if the stain is very faint, lower --min-stain"
    return f"{hint}; if the fragments are tiny, lower --min-area" if fragments.mask.any() else hint
