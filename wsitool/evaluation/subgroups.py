"""Subgroups for `--by`: the categories of a column, or bins of its numeric values."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from wsitool.cohort.labels import SlideRecord, get_required_values
from wsitool.cohort.table import is_same_header
from wsitool.errors import InputError, check_option
from wsitool.targets.base import Floats
from wsitool.targets.numbers import parse_numbers

MAX_GROUPS = 100
MAX_UNBINNED_VALUES = 10  # a numeric column with more distinct values is binned
BIN_COUNT = 3
MISSING_GROUP = "missing"


class Grouping(NamedTuple):
    """One `--by` option."""

    column: str
    cut_points: tuple[float, ...] = ()  # empty if each distinct value is a subgroup

    @classmethod
    def from_option(cls, text: str, header: Sequence[str]) -> Self:
        """Parse `COLUMN` or `COLUMN=CUT,CUT`."""
        if "=" not in text or any(is_same_header(heading, text) for heading in header):
            return cls(text)
        column, _, cut_text = text.rpartition("=")
        cut_points = []
        with suppress(ValueError):
            cut_points = sorted(set(map(float, cut_text.split(","))))
        check_option(
            bool(column) and bool(cut_points) and bool(np.isfinite(cut_points).all()),
            f"--by takes a column, or a column and cut points such as age=50,65; got {text!r}",
        )
        return cls(column, tuple(cut_points))

    def fit_bins(self, records: Sequence[SlideRecord]) -> Self:
        """Return a grouping with cut points at the column's tertiles, counting each patient once.

        Return `self` if it has cut points, or if the column is not numeric or has at most
        `MAX_UNBINNED_VALUES` distinct values.
        """
        if self.cut_points:
            return self
        patient_values = {(record.patient, record.values[self.column]) for record in records}
        try:
            values = parse_numbers([text for _, text in patient_values if text], self.column)
        except InputError:
            return self
        distinct_values = np.unique(values)
        if len(distinct_values) <= MAX_UNBINNED_VALUES:
            return self
        quantiles = np.quantile(values, np.arange(1, BIN_COUNT) / BIN_COUNT, method="higher")
        # Keep cut points above the minimum, or a mostly zero column gets an empty first bin.
        cut_points = np.unique(quantiles.clip(distinct_values[1]))
        return self._replace(cut_points=tuple(cut_points.tolist()))

    def split_records(
        self, records: Sequence[SlideRecord]
    ) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Yield the name and the mask over `records` of each non-empty subgroup."""
        texts = [record.values[self.column] for record in records]
        if self.cut_points:
            names, indices = self._assign_bins(parse_numbers(texts, self.column))
        else:
            filled_records = [
                record._replace(values={self.column: text or MISSING_GROUP})
                for record, text in zip(records, texts, strict=True)
            ]
            group_by_slide = get_required_values(filled_records, self.column)
            groups = [group_by_slide[record.slide] for record in records]
            unique_groups, indices = np.unique(groups, return_inverse=True)
            names = unique_groups.tolist()
        check_option(
            len(names) <= MAX_GROUPS,
            f"--by {self.column} has {len(names)} subgroups; it takes a column of numbers, or one "
            f"with at most {MAX_GROUPS} different values",
        )
        for index in np.unique(indices):
            yield names[index], indices == index

    def _assign_bins(self, values: Floats) -> tuple[list[str], NDArray[np.intp]]:
        cuts = [f"{cut:.12g}" for cut in self.cut_points]
        inner_bin_names = [f"{low} to <{high}" for low, high in pairwise(cuts)]
        names = [f"<{cuts[0]}", *inner_bin_names, f">={cuts[-1]}", MISSING_GROUP]
        indices = np.searchsorted(self.cut_points, values, "right")
        return names, np.where(np.isnan(values), len(names) - 1, indices)
