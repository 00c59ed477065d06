"""Joining of a table of predictions to its labels, without the slides that must not be scored."""

import logging
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import polars as pl

from wsitool.artifacts.training_set import SPLITS_FILE, UNUSED_SPLIT
from wsitool.cohort.labels import FlagByColumn, SlideRecord, match_slides
from wsitool.cohort.splits import OUT_OF_FOLD, check_missing_slides
from wsitool.errors import SetupError, format_truncated_list
from wsitool.evaluation.leakage import Leakage, find_leakage
from wsitool.evaluation.prediction_sets import PredictionSet
from wsitool.evaluation.scored_predictions import ScoredPredictions
from wsitool.evaluation.target_columns import LabelReader
from wsitool.options.groups import LabelTable, PatientIds

log = logging.getLogger(__name__)

# Values of `ScoredSet.exclusion_reasons`.
REASON_TRAINED = "trained on"
REASON_NO_PREDICTION = "no prediction"
REASON_NOT_IN_TABLE = "not in the label table"
REASON_NOT_SAMPLED = "not used by --train-fraction"


@dataclass(frozen=True)
class InclusionPolicy:
    """The options of `evaluate` that decide which labeled slides are scored or may be missing."""

    allow_missing: bool
    allow_trained: bool
    patient_ids: PatientIds | None


@dataclass(frozen=True)
class ScoredSet:
    """One split of a `PredictionSet`, joined to its labels."""

    source: PredictionSet
    split: str  # "test" for the test set of a cross-validation, otherwise empty
    by_target: Sequence[ScoredPredictions]  # a target without labels has an item with no rows
    # Maps "image" and "covariates" to that submodel's predictions, indexed like `by_target`.
    parts: Mapping[str, Sequence[ScoredPredictions]]
    labeled_records: Sequence[SlideRecord]  # both the scored and the excluded slides
    exclusion_reasons: Mapping[str, str]  # by slide id, for the slides that no split scores
    trained_slide_ids: frozenset[str]  # slides of training patients, scored by --allow-trained

    @property
    def name(self) -> str:
        return f"{self.source.name} (test)" if self.split else self.source.name

    @cached_property
    def scored_targets(self) -> dict[int, ScoredPredictions]:
        """Map the index of each non-empty item of `by_target` to that item's predictions.

        The predictions are aggregated by patient if the target is scored only by patient.
        """
        pairs = enumerate(self.by_target)
        return {index: scored.to_scoring_unit() for index, scored in pairs if scored}

    @cached_property
    def scored_slide_ids(self) -> set[str]:
        """The slides that any target scores, including all slides of a patient's bag."""
        row_slides = {slide_id for scored in self.by_target for slide_id in scored.slide_ids}
        return set(
            chain(*(bag for bag in self.source.bag_slide_ids if not row_slides.isdisjoint(bag)))
        )

    def get_parts(self, target_index: int) -> dict[str, ScoredPredictions]:
        """Return each submodel's predictions for one target, aggregated as in `scored_targets`."""
        return {name: part[target_index].to_scoring_unit() for name, part in self.parts.items()}


def join_labels(
    source: PredictionSet,
    labels: LabelTable,
    required_columns: FlagByColumn,
    described_columns: FlagByColumn,
    policy: InclusionPolicy,
) -> Iterator[ScoredSet]:
    """Yield one `ScoredSet`, or two for a cross-validation that also has a test set."""
    row_indices = source.row_index_by_slide
    available_ids = row_indices if policy.allow_missing else None
    reader = LabelReader(source.name, source.targets, source.metadata)
    records, reasons = reader.read_records(
        labels, required_columns, described_columns, available_ids, source.input_slides
    )
    records = match_slides(records, row_indices)
    trained_ids, new_reasons = _find_exclusions(source, records, reasons.keys(), policy)
    reasons |= new_reasons
    # Iterate in reverse, so that a row whose bag has several slides keeps its first record.
    record_by_row: dict[int, SlideRecord] = {}
    for record in reversed(records):
        if record.slide in row_indices and record.slide not in new_reasons:
            record_by_row[row_indices[record.slide]] = record
    is_cross_validated = OUT_OF_FOLD in source.row_splits
    rows_by_split: dict[str, dict[int, SlideRecord]] = {"": {}, "test": {}}
    for index, record in reversed(record_by_row.items()):
        is_test = is_cross_validated and source.row_splits[index] == "test"
        rows_by_split["test" if is_test else ""][index] = record
    part_tables = source.read_part_tables()
    for split, rows in rows_by_split.items():
        if rows:
            by_target = _join_rows(source, source.table, rows)
            parts = {name: _join_rows(source, table, rows) for name, table in part_tables.items()}
            yield ScoredSet(source, split, by_target, parts, records, reasons, trained_ids)


def _join_rows(
    source: PredictionSet, table: pl.DataFrame, record_by_row: Mapping[int, SlideRecord]
) -> list[ScoredPredictions]:
    unit = "patients" if len(source.row_index_by_slide) > len(source.table) else "slides"
    rows, records = table[list(record_by_row)], list(record_by_row.values())
    return ScoredPredictions.split_by_target(source.targets, rows, records, unit)


def _find_exclusions(
    source: PredictionSet,
    records: Sequence[SlideRecord],
    filtered_ids: Set[str],
    policy: InclusionPolicy,
) -> tuple[frozenset[str], dict[str, str]]:
    """Return the slides that only --allow-trained scores, and the reason for each exclusion.

    `filtered_ids` are the slides that were already excluded when the label table was read.
    """
    predicted_ids = source.row_index_by_slide.keys()
    labeled_ids = {record.slide for record in records}
    if unlabeled_ids := predicted_ids - labeled_ids - filtered_ids:
        id_list = format_truncated_list(unlabeled_ids)
        log.warning("%s: left out because they have no label: %s", source.name, id_list)
    leakage = _find_leakage(source, records, policy)
    allowed_ids = leakage.slide_ids.intersection(predicted_ids if policy.allow_trained else ())
    trained_ids = leakage.slide_ids - allowed_ids
    if excluded_ids := trained_ids.intersection(predicted_ids):
        id_list = format_truncated_list(excluded_ids)
        log.warning(
            f"{source.name}: left out because the model was trained on their patients "
            f"(--allow-trained scores them): {id_list}{leakage.format_hint(excluded_ids)}"
        )
    if not (expected_ids := labeled_ids - trained_ids):
        raise SetupError(f"{source.name}: the model was trained on every labelled patient")
    unused_ids = (expected_ids - predicted_ids) & _list_unused_slides(source)
    expected_ids -= unused_ids
    problem = f"have no prediction in {source.name}"
    check_missing_slides(expected_ids, predicted_ids, problem, policy.allow_missing)
    return allowed_ids, {
        **dict.fromkeys(unused_ids, REASON_NOT_SAMPLED),
        **dict.fromkeys(trained_ids, REASON_TRAINED),
        **dict.fromkeys(unlabeled_ids, REASON_NOT_IN_TABLE),
        **dict.fromkeys(expected_ids - predicted_ids, REASON_NO_PREDICTION),
    }


def _list_unused_slides(source: PredictionSet) -> set[str]:
    """List the slides that `train --train-fraction` neither trained on nor held out."""
    splits = source.read_run_table(SPLITS_FILE) if source.is_held_out else None
    return set() if splits is None else set(splits.filter(split=UNUSED_SPLIT)["slide_id"])


def _find_leakage(
    source: PredictionSet, records: Sequence[SlideRecord], policy: InclusionPolicy
) -> Leakage:
    """Find the `records` whose prediction comes from a network trained on their patient."""
    is_format_1 = source.metadata and source.metadata.format_version == 1
    if is_format_1 and source.model_directory is None and not policy.allow_trained:
        raise SetupError(
            f"{source.name}: its model has moved, so the slides that it was trained on are "
            "unknown; run `wsitool predict` again, or give --allow-trained"
        )
    if source.overlap is None:
        return Leakage()
    leakage = find_leakage(records, source.overlap, policy.patient_ids)
    labeled_ids, leaked_ids = {record.slide for record in records}, set(leakage.slide_ids)
    trained_ids = leakage.slide_ids.union(source.overlap.slides)
    for bag, split in zip(source.bag_slide_ids, source.row_splits, strict=True):
        if split == OUT_OF_FOLD:  # predicted by the network that held out the patient
            leaked_ids.difference_update(bag)
        elif not trained_ids.isdisjoint(bag):  # one training slide leaks into the whole bag
            leaked_ids.update(labeled_ids.intersection(bag))
    if not policy.allow_trained:
        leakage.check_unambiguous(labeled_ids - leaked_ids, source.name)
    return replace(leakage, slide_ids=frozenset(leaked_ids))
