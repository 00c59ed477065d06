"""`wsitool.select`: choose the most informative tiles from slides, masks, tiles or features."""

from dataclasses import replace

from wsitool.api.wrapper import wrap_command
from wsitool.artifacts.kinds import Kind
from wsitool.errors import UsageError, check_option
from wsitool.inference.composition import bind_screen, build_selector
from wsitool.inference.select_step import SelectStep
from wsitool.inference.slide_predictor import get_first_unusable_kind, open_model_for_prediction
from wsitool.options import commands
from wsitool.pipeline.inputs import find_slides
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.recipe_resolution import resolve_selection
from wsitool.pipeline.runner import Run, run_step
from wsitool.recipes import ALL_TILES, SelectionRecipe


@wrap_command(commands.Select)
def select(options: commands.Select) -> Run:
    request, execution = options.build_request(), options.execution
    recipe = resolve_selection(request, SelectionRecipe())
    check_option(recipe != ALL_TILES, "to keep all tiles, use `wsitool tile`")
    pipeline = Pipeline(replace(request, selection=ALL_TILES), execution, options.progress)
    screen, unusable_kind = None, Kind.FEATURES
    if recipe.needs_model:
        recipe, screen = bind_screen(recipe, open_model_for_prediction(options.model))
        if screen.info.recipe.imported:
            raise UsageError("a model trained on another tool's features cannot select tiles")
        check_option(not screen.info.covariates, "a model with covariates cannot select tiles")
        unusable_kind = get_first_unusable_kind(screen)
        pipeline = pipeline.with_model_recipe(screen.info.recipe)
    elif options.model is not None:
        raise UsageError(f"--method {recipe.method} uses no model; remove --model")
    selector = build_selector(recipe, screen, pipeline)
    step = SelectStep(pipeline, options.out, options.force, selector, screen)
    run = run_step(step, find_slides(options.inputs, unusable_kind, options.out))
    return run.check_failures(execution.allow_failures)
