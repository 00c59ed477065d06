"""The sentences on a run's label options, its splits, and the sites that the splits share."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.prediction_table import get_slide_ids
from wsitool.artifacts.training_set import SPLITS_FILE, TRAINING_SPLITS
from wsitool.cohort.filters import parse_filters
from wsitool.cohort.splits import OUT_OF_FOLD
from wsitool.evaluation.prediction_sets import PredictionSet
from wsitool.evaluation.report.formatting import format_count, format_list
from wsitool.evaluation.report.sentences import format_sentence
from wsitool.evaluation.scored_sets import REASON_TRAINED, ScoredSet
from wsitool.evaluation.split_overlap import (
    find_patient_overlap,
    find_split_overlap,
    was_split_by_patient,
)
from wsitool.options.groups import to_list
from wsitool.targets.classes import ClassTarget

SPLIT_NAMES = {
    OUT_OF_FOLD: "The cross-validation",
    "test": "The test set",
    "val": "The validation set",
}
# The options of a `LabelTable` that change which rows or values are read.
LABEL_OPTIONS = "where", "merge", "missing_value", "sheet", "event_value", "censored_column"


def describe_label_options(options: Mapping[str, Any], step: str) -> Iterator[str]:
    """Describe `options`, the fields of a `LabelTable`. `step` is "training" or "evaluation"."""
    for option in LABEL_OPTIONS:
        if values := to_list(options.get(option)):
            values = _redact_filters(values, options) if option == "where" else values
            yield format_sentence(option.replace("_", "-"), step=step, values=format_list(values))
    if pattern := options.get("patient_pattern"):
        key = "one-slide-patients" if pattern == "none" else "patient-pattern"
        yield format_sentence(key, step=step, pattern=pattern)


def _redact_filters(conditions: Sequence[str], options: Mapping[str, Any]) -> list[str]:
    return [row_filter.redact_ids(options) for row_filter in parse_filters(conditions, "--where")]


def get_training_label_options(source: PredictionSet) -> Mapping[str, Any]:
    """Return the run's label options, or the subset that the model stores if `run/` is missing."""
    merges = [
        f"{old}={new}"
        for target in source.targets
        if isinstance(target, ClassTarget)
        for old, new in target.merge.items()
    ]
    where = source.metadata.where if source.metadata else []
    options = {
        "merge": list(dict.fromkeys(merges)),
        "where": where,
        "patient_column": source.targets.items[0].patient_column,
    }
    return source.run_config.get("labels") or options


def describe_splits(sets: Sequence[ScoredSet]) -> Iterator[str]:
    """Describe the splits of a prediction set. `sets` has its `ScoredSet` for each scored split."""
    source = sets[0].source
    config, info = source.run_config, source.model
    unit = "patients" if was_split_by_patient(source) else "slides"
    if source.is_held_out:
        yield from _describe_held_out(sets, unit)
    elif info and info.members:
        yield format_sentence("ensemble-prediction", count=len(info.members))
    if (fraction := config.get("train_fraction") or 1) < 1:
        yield format_sentence("train-fraction", percent=f"{100 * fraction:g}", unit=unit)
    if (splits := source.read_run_table(SPLITS_FILE)) is not None:
        training_rows = splits.filter(splits["split"].is_in(TRAINING_SPLITS))
        patient_rows = training_rows.unique(["fold", "member", "patient_id"])
        fraction = len(patient_rows.filter(split="val")) / len(patient_rows)
        yield format_sentence("validation", unit=unit, fraction=fraction)


def _describe_held_out(sets: Sequence[ScoredSet], unit: str) -> Iterator[str]:
    source = sets[0].source
    config, split_names = source.run_config, set(source.table["split"])
    if config.get("splits_from"):
        yield format_sentence("splits-from")
    if OUT_OF_FOLD in split_names:
        fold_count = source.table["fold"].drop_nulls().n_unique()
        yield format_sentence("cross-validation", unit=unit, count=fold_count)
        if column := config.get("group_column"):
            yield format_sentence("grouped-folds", column=column)
        elif not str(config.get("folds") or 0).isdecimal():
            yield format_sentence("given-folds", column=config["folds"])
    if index := config.get("repeat"):
        yield format_sentence("repeats", number=index + 1)
    if "test" in split_names:
        if conditions := config.get("test_where"):
            conditions = _redact_filters(conditions, get_training_label_options(source))
            yield format_sentence("test-where", conditions=format_list(conditions))
        yield from _describe_test_patients(sets[-1])
        if OUT_OF_FOLD in split_names:
            yield format_sentence("test-ensemble")
    if config.get("ensemble", 1) > 1:
        yield format_sentence("ensemble", count=config["ensemble"])


def _describe_test_patients(test_set: ScoredSet) -> Iterator[str]:
    """Describe whether the test set shares patients with the training and validation sets.

    Report that it shares none only if patient ids, from training or evaluation, confirm that.
    """
    overlap = find_patient_overlap(test_set) if get_split_name(test_set) == "test" else None
    slide_ids = chain(*get_slide_ids(test_set.source.table.filter(split="test")))
    reasons = list(map(test_set.exclusion_reasons.get, slide_ids))
    if excluded_count := reasons.count(REASON_TRAINED):
        yield format_sentence("test-excluded", slides=format_count(excluded_count, "slides"))
    elif overlap and overlap.shared_keys:
        patients = format_count(len(overlap.shared_keys), "patients")
        yield format_sentence("test-shared", patients=patients)
    elif was_split_by_patient(test_set.source) or (overlap and overlap.is_complete):
        yield format_sentence("test-patients")
    elif test_set.source.read_run_table(SPLITS_FILE) is not None:
        yield format_sentence("test-slides")


def describe_sites(scored_set: ScoredSet, column: str) -> Iterator[str]:
    """State whether the sites of one scored split were absent from its training data."""
    overlap = find_split_overlap(scored_set, lambda row: normalize_key(row.values[column] or ""))
    if overlap is None:
        return
    if overlap.shared_keys == overlap.scored_keys:
        key = "no-new-sites"
    elif not overlap.is_complete:
        key = "sites-unknown"
    else:
        key = "some-new-sites" if overlap.shared_keys else "new-sites"
    split, shared_count = SPLIT_NAMES[get_split_name(scored_set)], len(overlap.shared_keys)
    sites = format_count(len(overlap.scored_keys), "sites")
    yield format_sentence(key, split=split, column=column, sites=sites, shared=shared_count)
    if key in ("new-sites", "some-new-sites") and (info := scored_set.source.model) and info.init:
        yield format_sentence("sites-inherited")


def get_split_name(scored_set: ScoredSet) -> str:
    """Return which split of a run's held-out predictions `scored_set` scores."""
    split_names = set(scored_set.source.table["split"])
    return scored_set.split or next(name for name in SPLIT_NAMES if name in split_names)
