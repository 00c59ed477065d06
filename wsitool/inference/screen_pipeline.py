"""The pipeline of a model's screen, whose encoder may differ from the model's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from wsitool.artifacts.model import ModelInfo
from wsitool.errors import SetupError
from wsitool.pipeline.lazy_encoder import LazyEncoder
from wsitool.pipeline.pipeline import Pipeline
from wsitool.utils.parallel import locked_cached_property

if TYPE_CHECKING:
    from wsitool.encoders.checkpoint import EncoderCheckpoint


def build_screen_pipeline(screen: ModelInfo, pipeline: Pipeline) -> Pipeline:
    """Return a copy of `pipeline` with the recipe of `screen`.

    If `pipeline` has another encoder than `screen`, the screen's weights are --screen-weights.
    """
    encoder, screen_pipeline = screen.recipe.encoder, pipeline.with_recipe(screen.recipe)
    has_other_encoder = pipeline.required_recipe.encoder not in (None, encoder)
    if encoder and not encoder.concatenated and (has_other_encoder or pipeline.screen_weights):
        weights = pipeline.screen_weights
        screen_pipeline.encoder = _ScreenEncoder(None, weights, encoder, pipeline.execution)
    return screen_pipeline


@contextmanager
def use_screen_flags() -> Iterator[None]:
    """Make an error from resolving an encoder name --screen-weights, not --encoder-weights."""
    try:
        yield
    except SetupError as error:
        raise type(error)(str(error).replace("--encoder-weights", "--screen-weights")) from error


class _ScreenEncoder(LazyEncoder):
    @locked_cached_property
    def checkpoint(self) -> EncoderCheckpoint:
        with use_screen_flags():
            return super().checkpoint
