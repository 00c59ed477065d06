"""`wsitool.embed`: compute tile features from slides, masks or tile tables, or export features."""

from collections.abc import Iterable, Sequence

from wsitool.api.wrapper import build_pipeline, wrap_command
from wsitool.artifacts.kinds import Kind
from wsitool.options import commands
from wsitool.pipeline import earlier_results
from wsitool.pipeline.cohort_consistency import warn_about_mixed_features
from wsitool.pipeline.inputs import SlideFiles, find_slides
from wsitool.pipeline.runner import Run, run_step
from wsitool.pipeline.steps.embed import EmbedStep
from wsitool.pipeline.steps.export import ExportStep


@wrap_command(commands.Embed)
def embed(options: commands.Embed) -> Run:
    directory = options.out
    slides = _find_inputs(options)
    recipes = earlier_results.read_output_recipes(directory)
    if isinstance(slides, Sequence):  # a stream can be read only once
        recipes += earlier_results.read_input_recipes(slides)
    pipeline = build_pipeline(options).with_earlier_recipes(recipes)
    step = (ExportStep if options.export else EmbedStep)(pipeline, directory, options.force)
    paths = set(earlier_results.sample_feature_paths(directory))
    run = run_step(step, slides)
    if new_ids := run.artifacts.keys() - run.skipped:
        paths.update(Kind.FEATURES.get_path(directory, slide_id) for slide_id in new_ids)
        warn_about_mixed_features(earlier_results.read_headers(sorted(paths)))
    return run.check_failures(options.execution.allow_failures)


def _find_inputs(options: commands.Embed) -> Iterable[SlideFiles]:
    """Return the slides. With `--export`, features are the input of a slide that has no other."""
    if not options.export:
        return find_slides(options.inputs, Kind.FEATURES, options.out)
    slides = find_slides(options.inputs, Kind.ATTENTION, options.out)
    inputs = (files.drop_artifacts_from(Kind.FEATURES) for files in slides)
    return list(inputs) if isinstance(slides, Sequence) else inputs
