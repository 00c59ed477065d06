"""The Methods sentences on how a model's outputs became probabilities, intervals and decisions."""

from collections.abc import Iterator

from wsitool.artifacts.model import ModelInfo
from wsitool.cohort.splits import OUT_OF_FOLD
from wsitool.evaluation.prediction_sets import PredictionSet
from wsitool.evaluation.report.formatting import format_list
from wsitool.evaluation.report.sentences import format_sentence
from wsitool.targets.base import Target
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.targets.survival import SurvivalTarget
from wsitool.targets.value import COVERAGE, ValueTarget


def describe_calibration(source: PredictionSet, info: ModelInfo) -> Iterator[str]:
    """Yield the calibration sentences. `info.calibration_split` is None in model formats 1, 2."""
    targets = Targets.from_json(info.targets)  # as trained, ignoring `evaluate --positive`
    sentences = [text for target in targets for text in _describe_target(target, info)]
    if info.covariates:
        yield format_sentence("covariates", names=format_list(info.covariates["names"]))
        if info.calibration_split:
            yield format_sentence("image-weight-prior")
    yield from dict.fromkeys(sentences)
    if not (sentences or info.covariates):
        return
    if info.calibration_split != OUT_OF_FOLD:
        yield format_sentence("calibrated-on-validation")
        return
    yield format_sentence("calibrated-out-of-fold")
    if source.is_held_out:
        yield format_sentence("fold-calibration")


def _describe_target(target: Target, info: ModelInfo) -> Iterator[str]:
    match target:
        case ClassTarget():
            yield from _describe_classes(target)
        case ValueTarget():
            yield format_sentence("conformal", coverage=COVERAGE)
        case SurvivalTarget():
            yield format_sentence("risk-groups" if info.calibration_split else "training-median")


def _describe_classes(target: ClassTarget) -> Iterator[str]:
    if target.offsets:
        yield format_sentence("temperature-offsets")
    elif target.temperature != 1:
        yield format_sentence("temperature")
    if target.threshold is not None:
        key = "sensitivity-threshold" if target.sensitivity else "balanced-threshold"
        name, positive = target.name, target.classes[target.positive_class_index]
        yield format_sentence(key, name=name, sensitivity=target.sensitivity, positive=positive)
    elif target.is_ordinal:
        key = "class-median-thresholds" if target.thresholds else "class-median"
        yield format_sentence(key, name=target.name)
    elif target.thresholds:
        yield format_sentence("class-thresholds", name=target.name)
