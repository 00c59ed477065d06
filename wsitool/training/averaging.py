"""An exponential moving average (EMA) of the weights. Training validates and saves this average.

With one slide per step the raw weights are so noisy that the best epoch would be partly random.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

UPDATE_INTERVAL = 8  # steps between updates, because each update reads all the weights
EARLY_SPAN_DIVISOR = 3  # early in training, the average spans only the last third of the steps


class WeightEma:
    """An average of the parameters over about `span_steps` optimizer steps; 0 disables averaging.

    Unlike torch's `AveragedModel`, this class does not copy `model`, because the model's frozen
    layers and cached tensors change between training phases.
    """

    def __init__(self, model: nn.Module, span_steps: float) -> None:
        self._span_steps, self._pending_steps = span_steps, 0
        state = model.state_dict(keep_vars=True) if span_steps else {}
        self._weights = {
            name: state[name] for name in state if isinstance(state[name], nn.Parameter)
        }
        self.tensors = {name: weight.detach().clone() for name, weight in self._weights.items()}

    def update_averages(self, step_count: int, is_epoch_end: bool) -> None:
        """Record one optimizer step. `step_count` is the total so far, including this step."""
        self._pending_steps += 1
        if self._span_steps and (is_epoch_end or self._pending_steps == UPDATE_INTERVAL):
            span_steps = min(self._span_steps, step_count / EARLY_SPAN_DIVISOR)
            decay = max(0, 1 - self._pending_steps / span_steps)
            update = get_ema_multi_avg_fn(decay)  # type: ignore[no-untyped-call]
            update(list(self.tensors.values()), list(self._weights.values()), None)
            self._pending_steps = 0

    @contextmanager
    def apply_averages(self) -> Iterator[None]:
        """Swap the model's weights with the averages in `self.tensors` until the block exits."""
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    def _swap_weights(self) -> None:
        for name, weight in self._weights.items():
            weight.data, self.tensors[name] = self.tensors[name], weight.data
