"""Reading of label tables through the same code as `train`."""

from typing import NamedTuple

from wsitool.cohort.splits import SplitConfig
from wsitool.targets.registry import Targets
from wsitool.training.study import read_labeled_rows


class LabeledSlide(NamedTuple):
    slide: str
    label: str
    patient: str
    split: str | None


def _read_labeled_rows(table):
    split_config = SplitConfig(0.1, None, None, None, 1, 0)
    return read_labeled_rows(table, Targets.from_options(table), [], split_config)


def read_slide_records(table):
    return _read_labeled_rows(table)[0]


def read_target(table):
    (target,) = _read_labeled_rows(table)[-1]
    return target


def read_labels(table):
    rows = read_slide_records(table)
    return [LabeledSlide(row.slide, row.stratum, row.patient, row.split) for row in rows]
