from dataclasses import asdict

from hypothesis import given
from hypothesis import strategies as st

from wsitool.pipeline.recipe_resolution import get_default_recipe, merge_recipes
from wsitool.recipes import PRESETS, MaskRecipe, Recipe, SelectionRecipe, StainRecipe, TilingRecipe
from wsitool.tissue.stain import REFERENCE_STATISTICS

SETTING_STRATEGIES = {
    "mask": {"mpp": st.floats(2, 64), "min_area": st.floats(0, 1), "keep_ink": st.booleans()},
    "tiling": {
        "scales": st.sampled_from([(0.5,), (1.0, 4.0)]),
        "size": st.integers(16, 512),
        "overlap": st.floats(0, 0.9),
        "min_tissue": st.floats(0, 1),
        "skip_blurred": st.booleans(),
    },
}
recipes = st.builds(
    Recipe,
    mask=st.none() | st.builds(MaskRecipe, **SETTING_STRATEGIES["mask"]),
    tiling=st.none() | st.builds(TilingRecipe, **SETTING_STRATEGIES["tiling"]),
)
overrides = st.fixed_dictionaries(
    {
        step: st.fixed_dictionaries({}, optional=settings)
        for step, settings in SETTING_STRATEGIES.items()
    }
)


@given(overrides, recipes, recipes, st.sampled_from(list(PRESETS)))
def test_override_changes_only_the_named_settings(options, model, artifact, preset):
    merged = merge_recipes(options, model, artifact, get_default_recipe(preset))
    for step, changes in options.items():
        base = (
            getattr(model, step)
            or getattr(artifact, step)
            or getattr(get_default_recipe(preset), step)
        )
        assert asdict(getattr(merged, step)) == asdict(base) | changes
    assert merge_recipes(options, merged) == merged == merge_recipes({}, merged, model)


def test_selection_override_starts_from_selection_defaults():
    recipe = merge_recipes({"selection": {"budget": "9"}}, get_default_recipe("megt"))
    assert recipe.selection == SelectionRecipe(budget="9")


def test_stain_reference_is_kept_only_for_the_same_method():
    recipe = Recipe(stain=StainRecipe("reinhard", (1, 2, 3, 4, 5, 6)))
    assert merge_recipes({"stain": {"method": "reinhard"}}, recipe) == recipe
    merged = merge_recipes({"stain": {"method": "macenko"}}, recipe)
    assert merged.stain.reference == REFERENCE_STATISTICS["macenko"]
