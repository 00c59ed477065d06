"""`wsitool.mask`: compute tissue masks and their previews from slides."""

from wsitool.api.wrapper import build_pipeline, wrap_command
from wsitool.artifacts.kinds import Kind
from wsitool.options import commands
from wsitool.pipeline.inputs import find_slides
from wsitool.pipeline.runner import Run, run_step
from wsitool.pipeline.steps.mask import MaskStep
from wsitool.utils.parallel import get_slide_concurrency


@wrap_command(commands.Mask)
def mask(options: commands.Mask) -> Run:
    slides = find_slides(options.inputs, Kind.MASK, options.out)
    step = MaskStep(build_pipeline(options), options.out, options.force)
    run = run_step(step, slides, get_slide_concurrency(options.execution.workers))
    return run.check_failures(options.execution.allow_failures)
