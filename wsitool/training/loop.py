"""The training loop: run Adam in each phase of a schedule, and keep the best epoch's weights."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from wsitool.errors import SetupError
from wsitool.models.base import Examples, ModelOutput, Network, Objective
from wsitool.training import data_loading
from wsitool.training.state import EpochRecord, TrainingState
from wsitool.utils.hardware import Hardware
from wsitool.utils.progress import SILENT_PROGRESS, Progress, ProgressCallback

log = logging.getLogger(__name__)

WARMUP_EPOCHS = 2  # the cosine schedule's warmup, which is capped at a fifth of all epochs


class Phase(NamedTuple):
    name: str
    epoch_count: int
    # Prepares the model for this phase, and returns the optimizer's parameter groups.
    prepare_parameter_groups: Callable[[], list[dict[str, Any]]]


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of the loop. Patience counts epochs without a lower validation loss."""

    phases: Sequence[Phase]
    patience: float = math.inf  # epochs until early stopping ends a phase
    plateau_patience: int | None = None  # epochs until the learning rates are divided by 10
    selection_metric: Literal["loss", "accuracy"] = "loss"  # selects the best epoch
    batch_size: int = 1
    ema_epochs: float = 0  # epochs that the weights' moving average spans; 0 disables averaging
    uses_cosine_decay: bool = False  # linear warmup, then cosine decay over all epochs
    label_smoothing: float = 0
    min_delta: float = 0  # the smallest decrease of the validation loss that resets the patience
    min_best_epoch: int = 0  # earlier epochs cannot be the best, and do not count toward patience
    curriculum_examples: Examples = ()  # easier examples for the first epochs
    bag_cache: data_loading.BagCache | None = None  # for the validation examples

    @property
    def epoch_count(self) -> int:
        return sum(phase.epoch_count for phase in self.phases)

    @property
    def curriculum_epoch_count(self) -> int:
        return min(self.min_best_epoch, self.epoch_count // 2) if self.curriculum_examples else 0

    def is_phase_finished(self, phase: Phase, epochs: Sequence[EpochRecord]) -> bool:
        """Return whether `phase` is complete or stops early, given its `epochs` so far."""
        best_loss, stalled_count, converged_count = math.inf, 0, 0
        for epoch in epochs:
            stalled_count += 1
            if epoch.val_loss < best_loss - self.min_delta or epoch.epoch <= self.min_best_epoch:
                best_loss, stalled_count = epoch.val_loss, 0
            # Label smoothing rewards no loss below `label_smoothing`, so such a loss has converged.
            is_converged = epoch.val_accuracy == 1 and epoch.val_loss < self.label_smoothing
            converged_count = converged_count + 1 if is_converged else 0
        is_complete = len(epochs) >= phase.epoch_count
        return is_complete or max(stalled_count, converged_count) >= self.patience

    def select_best_epoch(self, history: Sequence[EpochRecord]) -> EpochRecord:
        """Return the best epoch by `selection_metric`; the loss breaks ties in accuracy."""
        by_accuracy = self.selection_metric == "accuracy"
        candidates = [epoch for epoch in history if epoch.epoch >= self.min_best_epoch] or history
        return min(
            candidates, key=lambda epoch: (-epoch.val_accuracy * by_accuracy, epoch.val_loss)
        )

    def compute_lr_factor(self, epochs_done: float) -> float:
        """Return the learning rate's multiplier: a linear warmup to 1, then a cosine decay to 0."""
        warmup_epochs = min(WARMUP_EPOCHS, self.epoch_count / 5)
        if epochs_done < warmup_epochs:
            return epochs_done / warmup_epochs
        decay_progress = (epochs_done - warmup_epochs) / (self.epoch_count - warmup_epochs)
        return (1 + math.cos(math.pi * decay_progress)) / 2


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch and use deterministic CUDA kernels, so that a seed reproduces its weights."""
    torch.manual_seed(seed)
    if device.type != "cuda":
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)


def fit_network(
    model: Network,
    train: Examples,
    val: Examples,
    objective: Objective,
    schedule: Schedule,
    hardware: Hardware,
    progress: Progress = SILENT_PROGRESS,
    checkpoint_path: Path | None = None,
) -> list[EpochRecord]:
    """Train `model` in place, load the weights of its best epoch, and return all epochs' records.

    An interrupted run resumes from `checkpoint_path`, and reaches the same weights.
    """
    model.to(hardware.device)
    ema_steps = schedule.ema_epochs * len(train) / schedule.batch_size
    state = TrainingState(model, checkpoint_path, ema_steps)
    history = state.history
    if schedule.bag_cache:
        val = schedule.bag_cache.wrap_examples(val)
    # Each epoch has its own seed, so that a resumed run does not depend on the earlier RNG state.
    seeds = torch.randint(2**62, (schedule.epoch_count,)).tolist()
    with progress.task("current network", len(seeds) * len(train), "examples") as advance:
        advance(len(history) * len(train))
        for phase in schedule.phases:
            phase_epochs = [epoch for epoch in history if epoch.phase == phase.name]
            if schedule.is_phase_finished(phase, phase_epochs):
                continue
            optimizer = torch.optim.Adam(phase.prepare_parameter_groups(), fused=True)
            scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
            on_val_loss = _build_plateau_callback(optimizer, schedule.plateau_patience)
            for epoch in phase_epochs:
                on_val_loss(epoch.val_loss)
            state.attach_optimizer(optimizer, scaler, is_resumed=bool(phase_epochs))
            while not schedule.is_phase_finished(phase, phase_epochs):
                start_time = time.perf_counter()
                torch.manual_seed(seeds[len(history)])
                loss = _train_epoch(model, train, objective, schedule, state, hardware, advance)
                with state.ema.apply_averages():
                    metrics = _compute_validation_metrics(model, val, objective, hardware.device)
                rate, seconds = optimizer.param_groups[0]["lr"], time.perf_counter() - start_time
                epoch = EpochRecord(len(history) + 1, loss, *metrics, phase.name, rate, seconds)
                _log_epoch(epoch, objective)
                phase_epochs.append(epoch)
                on_val_loss(epoch.val_loss)
                is_best = schedule.select_best_epoch([*history, epoch]) is epoch
                state.record_epoch(epoch, is_best)
    state.restore_best_weights()
    return history


def compute_total_loss(
    output: ModelOutput, labels: Tensor, objective: Objective, label_smoothing: float = 0
) -> Tensor:
    """Return the weighted sum of a batch's main and auxiliary losses, plus its penalty."""
    terms = [(output.loss_weight, output.logits), *output.auxiliary_logits]
    losses = [
        weight * objective.compute_loss(logits.float(), labels, label_smoothing, output.one_vs_rest)
        for weight, logits in terms
    ]
    if output.class_losses is not None:
        losses.append(objective.reduce_class_losses(output.class_losses, labels))
    return torch.stack(losses).sum() + output.penalty


def _build_plateau_callback(
    optimizer: torch.optim.Optimizer, patience: int | None
) -> Callable[[float], None]:
    """Return a function of the validation loss that reduces the learning rates on a plateau."""
    if patience is None:
        return lambda _: None
    return ReduceLROnPlateau(optimizer, factor=0.1, patience=patience - 1, threshold=0, eps=0).step


def _log_epoch(epoch: EpochRecord, objective: Objective) -> None:
    """Log `epoch`, or raise `SetupError` if one of its losses is not finite."""
    if not math.isfinite(epoch.train_loss + epoch.val_loss):
        raise SetupError(
            f"training diverged in epoch {epoch.epoch}; "
            "try --precision fp32 or a lower --set learning_rate"
        )
    log.debug(
        "epoch %d: training loss %.4f; validation loss %.4f, validation %s %.3f%s",
        *epoch[:3],
        getattr(objective, "accuracy_name", "accuracy"),
        epoch.val_accuracy,
        "" if epoch.phase == "training" else f"; {epoch.phase} phase",
    )


def _train_epoch(
    model: Network,
    examples: Examples,
    objective: Objective,
    schedule: Schedule,
    state: TrainingState,
    hardware: Hardware,
    advance: ProgressCallback,
) -> float:
    """Train for one epoch, and return the mean loss per example."""
    device, optimizer, scaler = hardware.device, state.optimizer, state.scaler
    if len(state.history) < schedule.curriculum_epoch_count:
        examples = schedule.curriculum_examples
    batches = data_loading.make_stratified_batches(examples, schedule.batch_size)
    previous_steps = len(state.history) * len(batches)

    def compute_lr_factor(step: int) -> float:
        return schedule.compute_lr_factor((previous_steps + step + 0.5) / len(batches))

    # Create a new scheduler in each epoch, so that checkpoints need no scheduler state.
    lr_scheduler = LambdaLR(optimizer, compute_lr_factor) if schedule.uses_cosine_decay else None
    loss_sum = torch.zeros((), device=device)  # on `device`, to avoid a host sync in each step
    model.train()
    loaded_batches = data_loading.load_batches(batches, device)
    for step, (batch, slides) in enumerate(zip(batches, loaded_batches, strict=True), 1):
        if lr_scheduler and step > 1:
            lr_scheduler.step()
        with hardware.autocast():
            output = model.forward_batch(slides)
        labels = data_loading.stack_labels(batch, device)
        loss = compute_total_loss(output, labels, objective, schedule.label_smoothing)
        torch.autograd.backward(scaler.scale(loss))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        state.ema.update_averages(previous_steps + step, is_epoch_end=step == len(batches))
        loss_sum += loss.detach() * len(batch)
        advance(len(batch))
    return loss_sum.item() / len(examples)


@torch.no_grad()
def _compute_validation_metrics(
    model: Network, examples: Examples, objective: Objective, device: torch.device
) -> tuple[float, float]:
    """Return the loss and the accuracy."""
    model.eval()
    batches = data_loading.load_validation_batches(examples, device)
    logits = torch.cat([model.forward_batch(slides).logits for slides in batches])
    labels = data_loading.stack_labels(examples, device)
    loss = objective.compute_loss(logits, labels).item()
    return loss, objective.compute_accuracy(logits, labels).item()
