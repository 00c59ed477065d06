"""Merge the options, a model's recipe, an input's recipe and the defaults into one recipe."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from wsitool.errors import InputError, UsageError
from wsitool.options.groups import RecipeOverrides, Request
from wsitool.recipes import ALL_TILES, PRESETS, MaskRecipe, Recipe, SelectionRecipe, StainRecipe
from wsitool.tissue import stain

Overrides = Mapping[str, RecipeOverrides]  # step name -> setting name -> value


def get_default_recipe(preset: str, tile_size: int | None = None) -> Recipe:
    """Return the defaults of `preset`, with the encoder's `tile_size` (pixels) if it has one."""
    tiling = replace(PRESETS[preset], size=tile_size or PRESETS[preset].size)
    return Recipe(MaskRecipe(), tiling, ALL_TILES, StainRecipe())


def merge_recipes(overrides: Overrides, *recipes: Recipe) -> Recipe:
    """Return a recipe that combines `recipes`, with `overrides` applied.

    The settings of each step (mask, tiling and so on) come from the first recipe that defines the
    step. Callers pass the model's recipe, the input's recipe and the default recipe, in that order.
    """
    steps: dict[str, Any] = {}
    for step in vars(Recipe()):
        step_recipe = next(filter(None, (getattr(recipe, step) for recipe in recipes)), None)
        changes = overrides.get(step)
        if changes and step == "selection" and step_recipe == ALL_TILES:
            step_recipe = SelectionRecipe()  # overriding any selection setting enables selection
        if changes and step == "stain" and step_recipe and changes["method"] != step_recipe.method:
            step_recipe = StainRecipe(
                changes["method"], stain.REFERENCE_STATISTICS[changes["method"]]
            )
        steps[step] = replace(step_recipe, **changes) if step_recipe and changes else step_recipe
    return Recipe(**steps)


def resolve_selection(request: Request, inherited: SelectionRecipe) -> SelectionRecipe:
    """Return `inherited` with the selection options of `request` applied."""
    overrides = collect_overrides(Request(selection=request.selection))
    return merge_recipes(overrides, Recipe(selection=inherited)).selection or inherited


def collect_overrides(request: Request) -> Overrides:
    """Return the recipe settings that `request` overrides, by step name.

    A mapping in `request` overrides only its keys. A recipe object, such as a `MaskRecipe`,
    overrides every setting of its step.
    """
    overrides: dict[str, RecipeOverrides] = {}
    for step, default in vars(get_default_recipe("megt")).items():
        value = getattr(request, step, None)
        if isinstance(value, Mapping):
            if invalid_names := value.keys() - {setting.name for setting in fields(default)}:
                raise UsageError(f"a {step} has no setting {min(invalid_names)}")
            overrides[step] = value
        elif value and step in ("mask", "tiling", "selection"):
            overrides[step] = vars(value)
    if request.stain:
        overrides["stain"] = {"method": request.stain} | _read_stain_reference(request)
    return {step: changes for step, changes in overrides.items() if changes}


def _read_stain_reference(request: Request) -> dict[str, Any]:
    if request.stain is None or request.stain_reference is None:
        return {}
    from wsitool.slides.image import open_image

    try:
        image = np.asarray(open_image(Path(request.stain_reference)))
        return {"reference": stain.compute_stain_statistics(request.stain, image)}
    except InputError as error:
        raise UsageError(f"--stain-reference cannot be used: {error}") from error
