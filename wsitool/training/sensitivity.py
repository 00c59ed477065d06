"""Ensure that enough positive validation patients exist to set the `--sensitivity` threshold."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from wsitool.cohort.labels import SlideRecord
from wsitool.cohort.splits import Cohort, MemberId, SplitConfig
from wsitool.errors import InputError
from wsitool.targets.class_decision import count_required_positives
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets

log = logging.getLogger(__name__)

MAX_VAL_PERCENT, VAL_PERCENT_STEP = 50, 5


def adjust_val_fraction(
    config: SplitConfig, rows: Sequence[SlideRecord], targets: Targets, is_fixed: bool
) -> SplitConfig:
    """Return `config` with a `val_fraction` that gives each fold enough positive patients.

    The fraction is increased in steps, and `InputError` is raised if no value suffices. If
    `is_fixed`, the user has set `val_fraction`, and no other value is tried.
    """
    if not any(isinstance(target, ClassTarget) and target.sensitivity for target in targets):
        return config
    percents = () if is_fixed else range(0, MAX_VAL_PERCENT + 1, VAL_PERCENT_STEP)
    larger_fractions = [
        percent / 100 for percent in percents if percent / 100 > config.val_fraction
    ]
    for val_fraction in (config.val_fraction, *larger_fractions):
        candidate = config._replace(val_fraction=val_fraction)
        if not (error_message := describe_positive_shortage(candidate.split_cohort(rows), targets)):
            if val_fraction != config.val_fraction:
                log.info(
                    "--val-fraction is raised to %g, so that enough positive patients set the "
                    "threshold for --sensitivity",
                    val_fraction,
                )
            return candidate
    raise InputError(
        error_message if is_fixed else f"even with --val-fraction {val_fraction:g}, {error_message}"
    )


def describe_positive_shortage(cohorts: Mapping[MemberId, Cohort], targets: Targets) -> str | None:
    """Return the error message if a fold has too few positive validation patients, else None."""
    for target, _, columns in targets.iter_slices():
        if not (isinstance(target, ClassTarget) and target.sensitivity):
            continue
        patients_by_fold = defaultdict[str, set[str]](set)
        for member, cohort in cohorts.items():
            patients_by_fold[member.fold].update(
                row.patient
                for row in cohort
                if row.split == "val" and row.y_true[columns.start] == target.positive_class_index
            )
        fold, patients = min(patients_by_fold.items(), key=lambda item: len(item[1]))
        count, required_count = len(patients), count_required_positives(target.sensitivity)
        if count < required_count:
            sensitivities = (percent / 100 for percent in range(1, 100))
            max_sensitivity = max(
                (value for value in sensitivities if count_required_positives(value) <= count),
                default=0,
            )
            return (
                f"--sensitivity {target.sensitivity:g} needs {required_count} validation patients "
                f"with {target.name}={target.classes[target.positive_class_index]}"
                + (f" in each fold, and fold {fold} has" if fold else ", and there are")
                + f" {count}; add positive patients, or validate on more of them (--val-fraction, "
                "--ensemble, or the table's split column)"
                + (f", or ask for --sensitivity {max_sensitivity:g} or less" if count else "")
            )
    return None
