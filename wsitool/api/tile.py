"""`wsitool.tile`: compute tile tables, and optionally tile images, from slides or masks."""

from wsitool.api.wrapper import build_pipeline, wrap_command
from wsitool.artifacts.kinds import Kind
from wsitool.options import commands
from wsitool.pipeline.inputs import find_slides
from wsitool.pipeline.runner import Run, run_step
from wsitool.pipeline.steps.tile import TileStep
from wsitool.utils.parallel import get_slide_concurrency


@wrap_command(commands.Tile)
def tile(options: commands.Tile) -> Run:
    slides = find_slides(options.inputs, Kind.TILES, options.out)
    step = TileStep(build_pipeline(options), options.out, options.force, options.images)
    thread_count = 1 if options.images else get_slide_concurrency(options.execution.workers)
    return run_step(step, slides, thread_count).check_failures(options.execution.allow_failures)
