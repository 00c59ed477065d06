"""The loss and the decision rule of ordinal classes. Both use a single softmax over the classes.

Cutoff k divides the classes 0 to k from the higher ones, so n classes have n - 1 cutoffs.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from wsitool.targets.base import Floats
from wsitool.targets.class_metrics import MIN_PROBABILITY

if TYPE_CHECKING:
    from torch import Tensor


def compute_cumulative_loss(logits: Tensor, soft_labels: Tensor) -> Tensor:
    """Return the loss [batch]: the sum of the binary cross-entropies at all cutoffs.

    `logits` and `soft_labels` are [batch, classes]. Predicting a distant class is wrong at more
    cutoffs than predicting an adjacent class, so its loss is higher. The true class probabilities
    minimize the expected loss. With two classes, the loss equals the ordinary cross-entropy.
    """
    import torch

    # Use masks, because the CUDA kernels for cumulative sums are not deterministic.
    indices = torch.arange(logits.shape[1], device=logits.device)
    is_lower = indices <= indices[:-1, None]
    side_masks = torch.cat([is_lower, ~is_lower])  # [2 * cutoffs, classes]
    log_probabilities = (
        logits.log_softmax(1)[:, None].masked_fill(~side_masks, -torch.inf).logsumexp(2)
    )
    return -((soft_labels[:, None] * side_masks).sum(2) * log_probabilities).sum(1)


def compute_prediction_losses(probabilities: Floats, y_true: NDArray[np.int64]) -> Floats:
    """Return `compute_cumulative_loss` [rows] of `probabilities` [rows, classes]."""
    lower = probabilities.cumsum(1)[:, :-1]
    higher = probabilities[:, ::-1].cumsum(1)[:, -2::-1]
    true_side_probabilities = np.where(y_true[:, None] <= np.arange(lower.shape[1]), lower, higher)
    return np.asarray(0 - np.log(true_side_probabilities.clip(MIN_PROBABILITY, 1)).sum(1))


def find_median_class(probabilities: Floats) -> NDArray[np.int64]:
    """Return the lowest class index [...] at which the cumulative probability reaches 0.5.

    `probabilities` is [..., classes]. The median minimizes the expected distance to the true class.
    """
    return np.asarray((probabilities.cumsum(-1)[..., :-1] < 0.5).sum(-1))
