"""Alignment of compared models' targets, so that each metric has one definition for all models."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from wsitool.errors import InputError
from wsitool.evaluation.prediction_sets import PredictionSet
from wsitool.targets.base import Target
from wsitool.targets.classes import ClassTarget
from wsitool.targets.survival import SurvivalTarget

log = logging.getLogger(__name__)


def are_comparable(
    source: PredictionSet, target: Target, other_source: PredictionSet, other_target: Target
) -> bool:
    """Return whether `target` of `source` and `other_target` of `other_source` are one outcome.

    The target names must match, unless each is the only target of its prediction set.
    """
    return target.is_comparable_to(other_target) and _do_names_match(
        source, target, other_source, other_target
    )


def _do_names_match(
    source: PredictionSet, target: Target, other_source: PredictionSet, other_target: Target
) -> bool:
    are_only_targets = len(source.targets.items) == len(other_source.targets.items) == 1
    return target.name == other_target.name or are_only_targets


def align_targets(sets: Sequence[PredictionSet]) -> list[PredictionSet]:
    """Give comparable targets one class order, one positive class and shared survival times."""
    sets = _align_class_orders(sets)

    def align_target(source: PredictionSet, target: Target) -> Target:
        counterparts = [
            other
            for other_source in sets
            for other in other_source.targets
            if are_comparable(source, target, other_source, other)
        ]
        if isinstance(target, SurvivalTarget):
            return _keep_shared_times(target, counterparts)
        if isinstance(target, ClassTarget) and isinstance(baseline := counterparts[0], ClassTarget):
            aligned = target.with_positive_class_of(baseline)
            if aligned.positive_class_index != target.positive_class_index:
                positive = aligned.classes[aligned.positive_class_index]
                message = "%s is scored with the first model's positive class, %s"
                log.warning(message, source.name, positive)
            return aligned
        return target

    return [
        replace(source, targets=source.targets.map(partial(align_target, source)))
        for source in sets
    ]


def _align_class_orders(sets: Sequence[PredictionSet]) -> list[PredictionSet]:
    """Give class targets with matching names the class order of the first set that has one.

    Weighted kappa depends on the class order, so compared models must use the same order.
    """
    candidates = [(source, target) for source in sets for target in source.targets]

    def align_order(source: PredictionSet, target: Target) -> Target:
        for other_source, other in reversed(candidates):
            is_same_name = _do_names_match(source, target, other_source, other)
            if is_same_name and isinstance(target, ClassTarget) and isinstance(other, ClassTarget):
                target = target.with_order_of(other)
        return target

    return [
        replace(source, targets=source.targets.map(partial(align_order, source))) for source in sets
    ]


def _keep_shared_times(target: SurvivalTarget, counterparts: Sequence[Target]) -> SurvivalTarget:
    all_times = [
        other.times
        for other in counterparts
        if isinstance(other, SurvivalTarget) and other.time_unit == target.time_unit
    ]
    shared_times = [time for time in target.times if all(time in times for times in all_times)]
    if not shared_times:
        raise InputError(
            f"the models predict {target.name} at different times, {all_times}, so their metrics "
            "cannot be compared; evaluate them separately, or train them with one --survival-at"
        )
    return replace(target, times=shared_times)
