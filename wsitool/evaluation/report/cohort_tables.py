"""The report's cohort tables: exclusions by reason, and patient characteristics by split."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wsitool.artifacts.training_set import LEFT_OUT_FILE, SPLITS_FILE, TRAINING_SPLITS
from wsitool.cohort.column_types import infer_column_values
from wsitool.cohort.labels import REASON_FILTERED, REASON_NO_LABEL, SlideRecord
from wsitool.evaluation import scored_sets
from wsitool.evaluation.report.formatting import MISSING, ReportTable, format_cell, format_count
from wsitool.evaluation.report.sentences import format_sentence, format_sentences
from wsitool.evaluation.scored_sets import REASON_NO_PREDICTION, REASON_TRAINED, ScoredSet

MAX_FOLD_COLUMNS, MAX_LEVEL_ROWS, MAX_CLASS_ROWS = 5, 10, 80
EXCLUSION_TEXTS = {
    REASON_NO_LABEL: "Excluded: the outcome is missing",
    scored_sets.REASON_NOT_IN_TABLE: "Excluded: predicted, but not in the label table",
    REASON_NO_PREDICTION: "Excluded: no prediction",
    "not among the inputs": "Excluded: no slide or features were given",
    "failed": "Excluded: the slide could not be processed",
    scored_sets.REASON_NOT_SAMPLED: "Not used: left out by --train-fraction",
    REASON_TRAINED: "Not scored: the patient was in the training or validation set",
}
SPLIT_HEADINGS = {"train": "Training", "val": "Validation", "test": "Test", "oof": "Out of fold"}


def tabulate_inclusion(scored_set: ScoredSet) -> ReportTable:
    """Count the slides for each exclusion reason. A slide has one reason, so the rows add up."""
    source, reasons = scored_set.source, scored_set.exclusion_reasons
    run_exclusions = source.read_run_table(LEFT_OUT_FILE) if source.is_held_out else None
    run_reasons = {} if run_exclusions is None else dict(run_exclusions.iter_rows())
    counts = Counter(
        run_reasons.get(slide_id, reason) if reason == REASON_NO_PREDICTION else reason
        for slide_id, reason in reasons.items()
    )
    records = [record for record in scored_set.labeled_records if record.slide not in reasons]
    remaining_count = len(records) + counts.total()
    rows = [["All slides", f"{remaining_count:,}", ""]]
    # List the --where exclusions first, and the exclusion of training patients last.
    order = sorted(
        counts,
        key=lambda reason: (not reason.startswith(REASON_FILTERED), reason == REASON_TRAINED),
    )
    for reason in order:
        remaining_count -= counts[reason]
        filter_text = reason.replace(REASON_FILTERED, "Excluded: does not meet")
        text = EXCLUSION_TEXTS.get(reason, filter_text)
        rows.append([text, f"−{counts[reason]:,}", f"{remaining_count:,}"])
    patients = format_count(len({record.patient for record in records}), "patients")
    rows.append([f"Scored, from {patients}", f"{len(records):,}", ""])
    return ReportTable(format_sentence("inclusion"), ["", "Slides", "Remaining"], rows)


def tabulate_characteristics(scored_set: ScoredSet, columns: Sequence[str]) -> ReportTable:
    """Summarize the targets and `columns` over the patients of each split or fold."""
    groups = _group_records(scored_set)
    if len(groups) > 1:
        groups["All"] = [record for records in groups.values() for record in records]
    patient_ids = [[record.patient for record in records] for records in groups.values()]
    patient_counts = [len(set(ids)) for ids in patient_ids]
    rows = [
        ["Patients", *(f"{count:,}" for count in patient_counts)],
        ["Slides", *(f"{len(ids):,}" for ids in patient_ids)],
    ]
    boundaries = np.cumsum(list(map(len, patient_ids)))[:-1]
    all_records = [record for records in groups.values() for record in records]
    has_repeats = False
    for name, values in _collect_variables(scored_set, all_records, columns).items():
        by_group = zip(patient_ids, np.split(np.array(values, object), boundaries), strict=True)
        # Each distinct pair of a patient and a value counts once.
        patient_values = [
            [value for _, value in dict.fromkeys(zip(ids, slide_values, strict=True))]
            for ids, slide_values in by_group
        ]
        has_repeats |= sum(map(len, patient_values)) > sum(patient_counts)
        max_rows = MAX_CLASS_ROWS if name in scored_set.source.targets.columns else MAX_LEVEL_ROWS
        rows += [[name], *_summarize_variable(patient_values, max_rows)]
    caption = format_sentences({"characteristics": True, "counted-per-value": has_repeats})
    return ReportTable(caption, ["", *groups], rows)


def _group_records(scored_set: ScoredSet) -> dict[str, list[SlideRecord]]:
    """Group the training slides by split and the scored slides by fold, keyed by column heading."""
    source, reasons, training_headings = scored_set.source, scored_set.exclusion_reasons, {}
    if (splits := source.read_run_table(SPLITS_FILE)) is not None:
        # Use split headings only if no slide has both splits, as happens across folds or members.
        pairs = splits.filter(splits["split"].is_in(TRAINING_SPLITS))["slide_id", "split"].unique()
        if pairs["slide_id"].is_unique().all():
            training_headings = {slide: SPLIT_HEADINGS[split] for slide, split in pairs.iter_rows()}
    rows = source.table.to_dicts()
    has_fold_columns = len({row.get("fold") for row in rows} - {None}) <= MAX_FOLD_COLUMNS
    groups: dict[str, list[SlideRecord]] = {}
    for record in scored_set.labeled_records:
        if reasons.get(record.slide) == REASON_TRAINED:
            heading = training_headings.get(record.slide, "Training or validation")
        elif record.slide in reasons:
            continue
        else:
            row = rows[source.row_index_by_slide[record.slide]]
            heading = SPLIT_HEADINGS.get(row.get("split", ""), "Scored")
            if row.get("fold") and has_fold_columns:
                heading = f"Fold {row['fold']}"
        groups.setdefault(heading, []).append(record)
    order = sorted(groups, key=lambda heading: (heading in ("Test", "Scored"), heading))
    return {heading: groups[heading] for heading in order}


def _collect_variables(
    scored_set: ScoredSet, records: Sequence[SlideRecord], columns: Sequence[str]
) -> dict[str, list[Any]]:
    """Return the values of `records` for each target column and each of `columns`."""
    y_true, variables = np.array([record.y_true for record in records]), dict[str, list[Any]]()
    for target, _, label_slice in scored_set.source.targets.iter_slices():
        values = target.build_label_columns(y_true[:, label_slice]).values()
        variables |= dict(zip(target.columns, values, strict=False))
    for column in columns:
        texts = [record.values.get(column) for record in records]
        variables.setdefault(column, infer_column_values(texts))
    return variables


def _summarize_variable(groups: Sequence[Sequence[Any]], max_rows: int) -> Iterator[list[str]]:
    """Yield table rows: the quartiles of a numeric variable, or else the count of each category."""
    # `x == x` is False for NaN.
    valid_groups = [[x for x in group if x is not None and x == x] for group in groups]
    totals = Counter(value for group in valid_groups for value in group)

    def format_row(label: str, counts: Sequence[int]) -> list[str]:
        return [label, *map(_format_frequency, counts, map(len, groups), strict=True)]

    if totals and all(isinstance(value, float) for value in totals):
        medians, ranges = zip(*map(_format_quartiles, valid_groups), strict=True)
        yield ["median", *medians]
        yield ["quartiles", *ranges]
    else:
        levels, counters = _select_levels(totals, max_rows), list(map(Counter, valid_groups))
        for level in levels:
            yield format_row(format_cell(level), [counter[level] for counter in counters])
        if other_levels := totals.keys() - levels:
            counts = [sum(counter[level] for level in other_levels) for counter in counters]
            yield format_row(f"{len(other_levels)} others", counts)
    counts = [len(group) - len(values) for group, values in zip(groups, valid_groups, strict=True)]
    if any(counts):
        yield format_row("missing", counts)


def _format_frequency(count: int, total: int) -> str:
    percent = "<1%" if 0 < count / total < 0.01 else f"{count / total:.0%}"
    return f"{count:,} ({percent})"


def _select_levels(counts: Mapping[Any, int], max_count: int) -> list[Any]:
    """Return the `max_count` most frequent keys of `counts`, or all if only one would be left."""
    if len(counts) <= max_count + 1:
        return sorted(counts, key=str)
    return sorted(counts, key=lambda level: (-counts[level], str(level)))[:max_count]


def _format_quartiles(values: Sequence[float]) -> tuple[str, str]:
    """Format the median and the interquartile range."""
    if not values:
        return MISSING, MISSING
    median, low, high = map(format_cell, np.percentile(values, [50, 25, 75]))
    return median, f"{low}{' to ' if low.startswith('−') else '–'}{high}"
