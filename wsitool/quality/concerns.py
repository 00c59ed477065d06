"""The kinds of concern that `qc` reports, with their weights and their names on the page."""

from typing import NamedTuple

MIN_SERIOUS_WEIGHT = 1.0


class ConcernKind(NamedTuple):
    label: str
    weight: float  # added to the slide's score
    keywords: str = ""  # further words by which the page's search finds the concern

    @property
    def is_serious(self) -> bool:
        return self.weight >= MIN_SERIOUS_WEIGHT


# The keys are the values of the column `concern_kinds`.
CONCERN_KINDS = {
    "failure": ConcernKind("Failure", 100, "error"),
    "duplicate": ConcernKind("Duplicate", 2, "duplicates duplicated copy"),
    "damage": ConcernKind("Damage", 1, "corrupt"),
    "blur": ConcernKind("Blur", 1, "blurred blurry"),
    "ink": ConcernKind("Ink", 1, "pen marker"),
    "coverslip": ConcernKind("Coverslip", 1, "cover slip crack"),
    "second-stain": ConcernKind("Second stain", 1, "ihc"),
    "mask": ConcernKind("Mask", 1, "doubtful"),
    "fold": ConcernKind("Fold", 0.2, "folds"),
    "outlier": ConcernKind("Outlier", 0.2, "outliers unusual"),
}


class Concern(NamedTuple):
    kind: str  # a key of `CONCERN_KINDS`
    reason: str
    tissue_fraction: float = 0  # the affected fraction, which ranks the concerns of one kind

    @property
    def weight(self) -> float:
        return CONCERN_KINDS[self.kind].weight + self.tissue_fraction
