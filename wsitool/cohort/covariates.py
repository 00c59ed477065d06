"""`--covariate`: encoding of a table column as standardized numeric features.

The statistics for standardization and imputation are computed on the training set.
"""

import re
from collections import Counter
from contextlib import suppress
from typing import Self

import msgspec
import numpy as np

from wsitool.artifacts.names import normalize_key
from wsitool.errors import InputError
from wsitool.targets.base import ColumnValues, Floats
from wsitool.targets.numbers import parse_numbers, parse_top_coded_age

MIN_PATIENTS_PER_LEVEL = 3  # a rarer level cannot be estimated, and may identify a patient
MAX_LEVELS = 200
NUMBER_PATTERN = re.compile(r"[-+−]?[\d.,\s]+(e[-+]?\d+)?", re.IGNORECASE)
RANK_PATTERN = re.compile(r"(?:stage|grade|[pc]?[gtnm])?[ _-]?(iv|i{1,3}|[0-4])(?:[a-d][1-3]?)?")
ROMAN_NUMERALS = {"i": 1, "ii": 2, "iii": 3, "iv": 4}


class Covariate(msgspec.Struct, frozen=True):
    name: str
    levels: list[str] | None  # the categories; None for a numeric column
    means: list[float]  # per feature
    stds: list[float] = msgspec.field(name="spreads")

    @classmethod
    def fit(cls, name: str, values: ColumnValues) -> Self:
        """Fit the levels and the standardization to `values`, one per training patient."""
        texts = [value for value in values if value]
        levels = None
        # In a mostly numeric column, a non-numeric value is an error instead of a category.
        number_count = sum(
            bool(NUMBER_PATTERN.fullmatch(text) or parse_top_coded_age(text, name))
            for text in texts
        )
        if number_count <= 0.8 * len(texts):
            counts = Counter(map(normalize_key, texts))
            levels = sorted(key for key, count in counts.items() if count >= MIN_PATIENTS_PER_LEVEL)
            if not 0 < len(levels) <= MAX_LEVELS:
                raise InputError(
                    f"--covariate {name} must hold numbers, or 1 to {MAX_LEVELS} categories that "
                    f"several training patients share; it has {len(levels)} such categories"
                )
        features = np.ma.masked_invalid(cls(name, levels, [], [])._build_features(values))
        means, stds = features.mean(0).filled(0), features.std(0).filled(0)
        stds[1:] = 1  # unscaled indicator features give rare levels stronger regularization
        return cls(name, levels, means.round(6).tolist(), stds.round(6).tolist())

    def encode(self, values: ColumnValues) -> Floats:
        """Return standardized features [values, features]. Missing values become 0, the mean."""
        stds = np.where(self.stds, self.stds, np.inf)
        return np.nan_to_num((self._build_features(values) - self.means) / stds)

    def can_encode(self, value: str | None) -> bool:
        with suppress(InputError):
            return bool(np.isfinite(self._build_features([value])).any())
        return False

    def _build_features(self, values: ColumnValues) -> Floats:
        """Return the unstandardized features [values, features], with NaN for unknown values.

        A numeric column has one feature. A categorical column has an ordinal rank (NaN unless most
        `levels` are stages or grades), followed by one 0/1 indicator per level.
        """
        if self.levels is None:
            return parse_numbers(values, self.name)[:, None]
        keys = np.array([normalize_key(value or "") for value in values], object)[:, None]
        is_level = (keys == np.array(self.levels, object)).astype(float)
        is_level[~is_level.any(1)] = np.nan
        is_ordinal = np.isfinite(list(map(_parse_rank, self.levels))).sum() > len(self.levels) / 2
        ranks = [_parse_rank(key) if is_ordinal else np.nan for key in keys[:, 0]]
        return np.column_stack([ranks, is_level])


def _parse_rank(key: str) -> float:
    match = RANK_PATTERN.fullmatch(key)
    return float(ROMAN_NUMERALS.get(match[1], match[1])) if match else np.nan
