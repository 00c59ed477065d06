"""Conversion of ordinal classes to binary outcomes, one per cutoff between adjacent classes."""

from dataclasses import replace

import numpy as np
import polars as pl

from wsitool.artifacts.prediction import PROBABILITY_PREFIX
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.targets.classes import ClassTarget

BINARY_CLASSES = LOWER, HIGHER = ["lower", "higher"]


def split_at_cutoffs(scored: ScoredPredictions) -> dict[str, ScoredPredictions]:
    """Return the binary predictions of each cutoff, by the name of the lowest class above it.

    The result is empty unless there are three or more ordinal classes. No new threshold is applied:
    a row is predicted positive if its predicted class in `scored` is above the cutoff.
    """
    target = scored.target
    if not isinstance(target, ClassTarget) or not target.ranks or target.is_binary:
        return {}
    metrics = target.build_metrics(scored.table, scored.labels)
    # Setting any `threshold` makes `build_metrics` read the predicted classes from `prediction`.
    binary_target = ClassTarget(target.name, BINARY_CLASSES, positive=HIGHER, threshold=0.5)
    predictions = {}
    for index, name in enumerate(target.classes[1:], 1):
        columns = {
            "prediction": np.where(metrics.y_pred >= index, HIGHER, LOWER),
            PROBABILITY_PREFIX + LOWER: metrics.probabilities[:, :index].sum(1),
            PROBABILITY_PREFIX + HIGHER: metrics.probabilities[:, index:].sum(1),
        }
        labels, table = (scored.labels >= index).astype(float), pl.DataFrame(columns)
        predictions[name] = replace(scored, target=binary_target, table=table, labels=labels)
    return predictions
