"""Training checkpoints, from which an interrupted run resumes, and their directory."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from wsitool.artifacts.checkpoints import CHECKSUM_METADATA, read_checkpoint, write_checkpoint
from wsitool.training.averaging import WeightEma
from wsitool.utils.files import heartbeat_file, remove_orphaned_temp_files

log = logging.getLogger(__name__)

CHECKPOINT_DIRECTORY = "checkpoints"  # under the work directory
# Checkpoints are skipped as needed to keep saving below this fraction of the training time.
MAX_SAVE_TIME_FRACTION = 0.1


@contextmanager
def use_work_directory(work_directory: Path) -> Iterator[None]:
    """Keep a heartbeat file in the checkpoint directory, to mark that directory as in use.

    On exit, remove the checkpoint directory and `work_directory` if they are empty. The heartbeat
    file of a concurrent run therefore prevents their removal.
    """
    checkpoint_directory = work_directory / CHECKPOINT_DIRECTORY
    remove_orphaned_temp_files(checkpoint_directory)
    try:
        with heartbeat_file(checkpoint_directory):
            yield
    finally:
        with suppress(OSError):
            checkpoint_directory.rmdir()
            work_directory.rmdir()


class EpochRecord(NamedTuple):
    """A row of `history.parquet`; the field names are its column names."""

    epoch: int
    train_loss: float
    val_loss: float
    val_accuracy: float
    phase: str
    learning_rate: float
    seconds: float


class TrainingState:
    optimizer: torch.optim.Optimizer
    scaler: torch.GradScaler

    def __init__(self, model: nn.Module, path: Path | None, ema_steps: float) -> None:
        """Load the checkpoint at `path` into `model` if it exists, else start from epoch 0."""
        self.ema = WeightEma(model, ema_steps)
        self._model, self._path, self._next_save_time = model, path, 0.0
        self.history: list[EpochRecord] = []
        self._best_weights: dict[str, Tensor] = {}
        self._optimizer_state: dict[str, Tensor] = {}
        self._scaler_state: dict[str, Any] = {}
        if path:
            remove_orphaned_temp_files(path.parent)
        if path and read_checkpoint(path):
            self._load_checkpoint(path)

    def attach_optimizer(
        self, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler, is_resumed: bool
    ) -> None:
        """Use a phase's optimizer and scaler; with `is_resumed`, restore their saved state."""
        self.optimizer, self.scaler = optimizer, scaler
        saved_state, self._optimizer_state = self._optimizer_state, {}
        if is_resumed:
            moments: dict[int, dict[str, Tensor]] = {}
            for key, value in saved_state.items():
                parameter_index, name = key.split(".")
                moments.setdefault(int(parameter_index), {})[name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
            scaler.load_state_dict(self._scaler_state)

    def record_epoch(self, epoch: EpochRecord, is_best: bool) -> None:
        self.history.append(epoch)
        if is_best:
            with self.ema.apply_averages():
                weights = self._model.state_dict()
                self._best_weights = {name: tensor.clone() for name, tensor in weights.items()}
        start_time = time.monotonic()
        if self._path and start_time >= self._next_save_time:
            adam = {
                f"{parameter_index}.{name}": value
                for parameter_index, moments in self.optimizer.state_dict()["state"].items()
                for name, value in moments.items()
            }
            self._scaler_state = self.scaler.state_dict()
            weights = self._model.state_dict()
            self._save_checkpoint(self._path, last=weights, mean=self.ema.tensors, adam=adam)
            save_seconds = time.monotonic() - start_time
            self._next_save_time = start_time + save_seconds / MAX_SAVE_TIME_FRACTION

    def restore_best_weights(self) -> None:
        """Load the best epoch's weights into the model, and drop other checkpoint tensors."""
        self._model.load_state_dict(self._best_weights)
        if self._path and hasattr(self, "optimizer"):
            self._save_checkpoint(self._path)

    def _save_checkpoint(self, path: Path, **parts: dict[str, Tensor]) -> None:
        tensors = {
            f"{part}/{name}": value.contiguous()
            for part, values in (parts | {"best": self._best_weights}).items()
            for name, value in values.items()
        }
        metadata = {"history": json.dumps(self.history), "scaling": json.dumps(self._scaler_state)}
        write_checkpoint(path, safetensors.torch.save(tensors, metadata | CHECKSUM_METADATA))

    def _load_checkpoint(self, path: Path) -> None:
        parts: dict[str, dict[str, Tensor]] = {"best": {}, "last": {}, "mean": {}, "adam": {}}
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            for key in file.offset_keys():
                part, name = key.split("/")
                parts[part][name] = file.get_tensor(key).clone()
        self._best_weights, self._optimizer_state = parts["best"], parts["adam"]
        self._model.load_state_dict(parts["last"] or self._best_weights)
        for name, mean in parts["mean"].items():
            self.ema.tensors[name].copy_(mean)
        self._scaler_state = json.loads(metadata["scaling"])
        self.history += (EpochRecord(*row) for row in json.loads(metadata["history"]))
        log.info("%s: resuming after epoch %d", path, len(self.history))
