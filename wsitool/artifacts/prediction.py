"""A model's prediction for one slide, and the warning flags on it."""

from dataclasses import dataclass
from typing import Any

import msgspec

from wsitool.artifacts.tissue_areas import TissueAreas

UNCERTAIN_FLAG, UNFAMILIAR_FLAG = "uncertain", "unfamiliar"
DAMAGED_FLAG = "damaged"
DOUBTFUL_MASK_FLAG = "doubtful-mask"
NO_REGIONS_FLAG = "no-regions"
MISSING_COVARIATE_FLAG = "missing-covariate"
SYNTHETIC_FLAG = "synthetic-model"
SYNTHETIC_WARNING = "The model was trained on synthetic slides: it says nothing about real tissue."
FLAG_DESCRIPTIONS = {
    UNCERTAIN_FLAG: "Uncertain: confidence is low, or the model's parts disagree.",
    UNFAMILIAR_FLAG: "Unfamiliar: this slide is unlike those that the model was trained on.",
    DAMAGED_FLAG: "Damaged: part of the slide could not be read.",
    DOUBTFUL_MASK_FLAG: "Doubtful mask: tissue may have been missed, or glass taken for tissue.",
    NO_REGIONS_FLAG: "The model was trained inside annotations, and this slide has none.",
    MISSING_COVARIATE_FLAG: "A covariate is missing or unknown, so the training average was used.",
    SYNTHETIC_FLAG: SYNTHETIC_WARNING,
}
PROBABILITY_PREFIX = "p_"  # prefix of the column that holds a class's probability
THRESHOLD_PREFIX = "threshold_"  # prefix of the column that holds a class's or the risk's threshold
MAX_THRESHOLDS_SHOWN = 5  # only the most probable classes show their threshold


@dataclass(frozen=True)
class TargetPrediction:
    """The prediction of one target."""

    target: str
    label: str  # for display, such as "high risk"
    values: dict[str, Any]  # this target's columns in `predictions.parquet`
    benign: str | None = None  # the class that means no lesion, if there is one
    is_ordinal: bool = False  # if True, the classes are in ascending order; `label` is the median

    @property
    def probabilities(self) -> dict[str, float]:
        """The probability of each class; empty unless the target is a classification."""
        return self._select_values(PROBABILITY_PREFIX)

    @property
    def ranked_probabilities(self) -> list[tuple[str, float]]:
        return sorted(self.probabilities.items(), key=lambda item: -item[1])

    def list_probabilities(self, count: int) -> list[tuple[str, float]]:
        """Return (class, probability) for the `count` most probable classes.

        Ordinal classes are in class order, and other classes by descending probability.
        """
        top = self.ranked_probabilities[:count]
        return (
            [item for item in self.probabilities.items() if item in top] if self.is_ordinal else top
        )

    @property
    def decision_rule(self) -> str | None:
        """The thresholds that decide `label`, as text; None if there are none."""
        if not (thresholds := self._select_values(THRESHOLD_PREFIX)):
            return "the median class, not always the most probable" if self.is_ordinal else None
        if "risk" in self.values:
            return f"high risk above {thresholds['risk']:.3f}"
        if len(thresholds) == 1:
            return "{} above {:.1%}".format(*thresholds.popitem())
        names = [name for name, _ in self.list_probabilities(MAX_THRESHOLDS_SHOWN)]
        threshold_list = ", ".join(f"{name} {thresholds[name]:.1%}" for name in names)
        if self.is_ordinal:
            return f"{threshold_list} (the median of probability ÷ threshold)"
        return f"{threshold_list} (the largest probability ÷ threshold wins)"

    @property
    def is_benign(self) -> bool:
        return self.label == self.benign

    def _select_values(self, prefix: str) -> dict[str, float]:
        names = (name for name in self.values if name.startswith(prefix))
        return {name.removeprefix(prefix): self.values[name] for name in names}


class Prediction(msgspec.Struct, frozen=True):
    target_predictions: list[TargetPrediction] = msgspec.field(name="answers")
    flags: list[str]
    cancer_probability: float | None = None  # from the screen of a two-stage model
    # The predictions of the model's submodels, by their keys in `PART_DESCRIPTIONS`.
    parts: dict[str, list[TargetPrediction]] = {}
    tissue: TissueAreas | None = None  # a tile classifier's areas, never pooled by patient

    @property
    def first_target(self) -> TargetPrediction:
        return self.target_predictions[0]

    @property
    def warnings(self) -> list[str]:
        return [FLAG_DESCRIPTIONS.get(flag, flag) for flag in self.flags]


def format_column_name(target: str, column: str, is_multi_target: bool) -> str:
    """Prefix `column` with the name of its target, if the model has several targets."""
    return f"{target}.{column}" if is_multi_target else column
