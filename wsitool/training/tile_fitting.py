"""Fit a linear tile classifier, and calibrate it on validation tiles.

No class is upweighted, because upweighting would inflate the predicted area of a rare class.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wsitool.inference.tile_classifier import LinearClassifier

PENALTIES = (1.0, 0.1, 0.01, 0.001)  # candidate L2 penalties on the weights of standardized inputs
MAX_ITERATIONS = 150
# The L2 penalty of the calibration. It is divided by the validation slide count, so that a small
# validation set changes the logits little.
CALIBRATION_PENALTY = 0.02


class TileSample(NamedTuple):
    """The tiles of one slide or image."""

    vectors: NDArray[np.float32]  # [n, d]
    labels: NDArray[Any]  # [n, classes]: the fraction of each tile in each class
    weights: NDArray[Any]  # [n]; they sum to 1, so that every slide counts equally


def _concatenate(arrays: Iterable[NDArray[Any]]) -> Tensor:
    return torch.from_numpy(np.concatenate(list(arrays), dtype=np.float32))


class TileLoss(nn.Module):
    """The cross-entropy with the tiles' labels."""

    def __init__(self, samples: Sequence[TileSample]) -> None:
        super().__init__()
        self.sample_count = len(samples)
        self.labels = _concatenate(sample.labels for sample in samples)
        self.weights = _concatenate(sample.weights for sample in samples) / len(samples)

    def forward(self, logits: Tensor) -> Tensor:
        return -self.weights @ (self.labels * logits.log_softmax(1)).sum(1)


class MixtureLoss(TileLoss):
    """The loss for slide labels: class 0 is a benign slide, and class 1 a slide with a lesion.

    A positive slide s is a mixture, with an unknown fraction f_s of lesion tiles, and f_s = 0 for
    a benign slide. With p(x) the probability that tile x is lesion, and f the mean of f_s,

        density_s(x) / pooled density(x) = p(x) f_s / f + (1 - p(x)) (1 - f_s) / (1 - f).

    The loss is the negative logarithm of this ratio, and is minimized over p and every f_s. A tile
    that resembles the tiles of benign slides is thus classified as benign even in a positive slide.
    """

    def __init__(self, samples: Sequence[TileSample]) -> None:
        super().__init__(samples)
        self.is_positive = torch.tensor([float(sample.labels[0, 1]) for sample in samples])
        self.slide_indices = torch.tensor([len(sample.labels) for sample in samples])
        self.slide_indices = torch.repeat_interleave(self.slide_indices)
        self.fraction_logits = nn.Parameter(torch.zeros(len(samples)))

    def forward(self, logits: Tensor) -> Tensor:
        fractions = self.is_positive * self.fraction_logits.sigmoid()
        mixtures = torch.stack([1 - fractions, fractions], 1)
        ratios = (mixtures / mixtures.mean(0))[self.slide_indices]
        return -self.weights @ ((ratios * logits.softmax(1)).sum(1) + 1e-6).log()


def fit_tile_classifier(
    train: Sequence[TileSample], val: Sequence[TileSample], loss_class: type[TileLoss]
) -> LinearClassifier:
    """Fit a classifier on `train` for each of `PENALTIES`, and calibrate each one on `val`.

    Return the classifier with the lowest validation loss.
    """
    vectors, val_vectors = (
        _concatenate(sample.vectors for sample in part) for part in (train, val)
    )
    mean, variance = vectors.mean(0), vectors.var(0, correction=0)
    std = (variance + 0.01 * variance.mean() + 1e-12).sqrt()  # floored, for sparse features
    vectors, val_vectors = vectors.sub_(mean).div_(std), val_vectors.sub_(mean).div_(std)
    loss, class_count = loss_class(train), train[0].labels.shape[1]
    weight = torch.zeros(len(mean), class_count, requires_grad=True)
    bias, candidates = torch.zeros(class_count, requires_grad=True), []
    for penalty in PENALTIES:  # each fit starts from the previous one

        def compute_loss(penalty: float = penalty) -> Any:
            return loss(vectors @ weight + bias) + penalty / 2 * weight.square().sum()

        _minimize(compute_loss, [weight, bias, *loss.parameters()])
        val_logits = (val_vectors @ weight + bias).detach()
        val_loss, scale, offsets = _calibrate(val_logits, loss_class(val))
        raw_weight = scale * weight.detach() / std[:, None]
        raw_bias = scale * bias.detach() + offsets - mean @ raw_weight
        candidates.append((val_loss, LinearClassifier(raw_weight.numpy(), raw_bias.numpy())))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _calibrate(logits: Tensor, loss: TileLoss) -> tuple[float, Tensor, Tensor]:
    """Minimize `loss` of scale × `logits` + offsets, and return (loss value, scale, offsets)."""
    log_scale = torch.zeros((), requires_grad=True)
    offsets = torch.zeros(logits.shape[1], requires_grad=True)
    is_present = loss.labels.sum(0) > 0  # the offset of a class without labels would diverge

    def compute_loss() -> Any:
        penalty = (log_scale.square() + offsets.square().sum()) / loss.sample_count
        return loss(log_scale.exp() * logits + is_present * offsets) + CALIBRATION_PENALTY * penalty

    _minimize(compute_loss, [log_scale, offsets, *loss.parameters()])
    return float(compute_loss().detach()), log_scale.detach().exp(), offsets.detach()


def _minimize(compute_loss: Callable[[], Any], parameters: list[Tensor]) -> None:
    optimizer: Any = torch.optim.LBFGS(
        parameters,
        max_iter=MAX_ITERATIONS,
        tolerance_change=1e-7,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def evaluate_loss() -> Any:
        optimizer.zero_grad()
        (loss := compute_loss()).backward()
        return loss.detach()

    optimizer.step(evaluate_loss)
