"""The inputs that all architectures of one `train` command share: slides, targets and splits."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, product
from pathlib import Path
from typing import Literal, Self

from wsitool.artifacts.names import SlideIdIndex
from wsitool.cohort.covariates import Covariate
from wsitool.cohort.input_slides import NO_INPUTS, InputSlides
from wsitool.cohort.labels import (
    REASON_NO_LABEL,
    SlideRecord,
    check_undeclared_codes,
    match_slides,
    open_table,
    read_labels,
)
from wsitool.cohort.splits import Cohort, MemberId, SplitConfig, check_missing_slides
from wsitool.cohort.table import is_same_header
from wsitool.errors import UsageError, format_truncated_list
from wsitool.options.groups import Execution, LabelTable, PathArgument, Request, Stages, to_list
from wsitool.pipeline.inputs import SlideFiles
from wsitool.recipes import Recipe
from wsitool.targets.registry import CENSORED_FLAG, Targets, has_any_label
from wsitool.training.sensitivity import adjust_val_fraction
from wsitool.training.variants import Variant
from wsitool.utils.progress import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study:
    """The labeled cohort and the options that apply to every model of one `train` command."""

    inputs: Mapping[str, SlideFiles]
    rows: Sequence[SlideRecord]
    split_config: SplitConfig
    exclusion_reasons: Mapping[str, str]  # by slide id, for the table's slides not in `rows`
    targets: Targets
    table: LabelTable
    covariates: Sequence[str]
    per: Literal["slide", "patient"]
    init: PathArgument | None
    scales: Sequence[float]
    external_scale_count: int  # the number of scales in each slide's external feature files
    seed: int
    work_dir: Path
    force: bool
    stages: Stages
    request: Request
    execution: Execution
    progress: Progress
    uses_paper_settings: bool = False
    earlier_recipes: Sequence[Recipe] = ()  # for `Pipeline.with_earlier_recipes`

    @cached_property
    def cohorts(self) -> Mapping[MemberId, Cohort]:
        """For each ensemble member, a copy of `rows` with that member's split assignments."""
        return self.split_config.split_cohort(self.rows)

    @property
    def first_cohort(self) -> Cohort:
        return next(iter(self.cohorts.values()))

    def for_variant(self, variant: Variant, is_val_fraction_fixed: bool) -> Self:
        """Return a copy with the splits and the seed of one training fraction and repeat."""
        config = self.split_config._replace(
            train_fraction=variant.train_fraction, repeat=variant.repeat
        )
        is_fixed = is_val_fraction_fixed or config.splits_from is not None
        config = adjust_val_fraction(config, self.rows, self.targets, is_fixed)
        seed = self.seed + variant.repeat * config.ensemble  # each member adds its number to `seed`
        return replace(self, split_config=config, seed=seed)


def read_labeled_rows(
    table: LabelTable,
    targets: Targets,
    covariates: Sequence[str],
    split_config: SplitConfig,
    available_slide_ids: Collection[str] | None = None,
    inputs: InputSlides = NO_INPUTS,
) -> tuple[list[SlideRecord], dict[str, str], Targets]:
    """Return the labeled rows, the exclusion reasons of other slides, and the configured targets.

    Slides that are not in `available_slide_ids` are not parsed, so their rows have no `y_true`.
    """
    extra_columns = dict.fromkeys(covariates, "--covariate") | split_config.columns
    if table.site_column:
        extra_columns[table.site_column] = "--site-column"
    pairs = product(covariates, targets.columns)
    if target_covariates := {
        covariate for covariate, column in pairs if is_same_header(covariate, column)
    }:
        raise UsageError(
            f"{format_truncated_list(target_covariates)} is both predicted and a --covariate"
        )
    label_columns = targets.columns | dict.fromkeys(to_list(table.censored_column), CENSORED_FLAG)
    source = open_table(table, [*label_columns, *extra_columns])
    labels = read_labels(
        table, source, label_columns, extra_columns, available=available_slide_ids, inputs=inputs
    )
    rows, exclusion_reasons = labels.rows, labels.exclusion_reasons
    targets.check_options([row.values for row in rows + labels.absent_rows], table)
    check_undeclared_codes(rows, [*label_columns, *covariates], table)
    row_values = [row.values for row in rows]
    targets = targets.configure_from_table(row_values, table).map(
        lambda target: replace(
            target,
            missing_values=labels.missing_values,
            patient_column=table.patient_column,
            patient_pattern=table.patient_pattern,
        )
    )
    y_true = targets.parse_labels(row_values, table)
    targets.check_patient_consistency([row.patient for row in rows], y_true)
    is_labeled = has_any_label(y_true)
    exclusion_reasons |= {row.slide: REASON_NO_LABEL for row in compress(rows, ~is_labeled)}
    rows, y_true = list(compress(rows, is_labeled)), y_true[is_labeled]
    for name in covariates:  # raise for an unparsable value now, instead of after training
        values = [row.values[name] for row in rows]
        Covariate.fit(name, values).encode(values)
    if unlabeled_count := sum(~is_labeled):
        log.warning("slides left out for an incomplete outcome: %d", unlabeled_count)
    parsed_rows = zip(rows, y_true.tolist(), targets.assign_strata(y_true), strict=True)
    rows = [
        row._replace(y_true=tuple(label), stratum=stratum) for row, label, stratum in parsed_rows
    ]
    return rows + labels.absent_rows, exclusion_reasons, targets


def match_rows_to_inputs(
    rows: Sequence[SlideRecord],
    exclusion_reasons: Mapping[str, str],
    inputs: Mapping[str, SlideFiles],
    allow_missing: bool,
) -> tuple[list[SlideRecord], dict[str, str]]:
    """Return the `rows` that have a slide in `inputs`, and the exclusion reasons by slide id.

    The returned rows use the slide ids of `inputs`. Rows without an input get an exclusion reason.
    """
    rows, id_index = match_slides(rows, inputs), SlideIdIndex(inputs)
    labeled_ids = {row.slide for row in rows}
    table_ids = labeled_ids.union(*map(id_index.find_matches, exclusion_reasons))
    if unlisted_ids := inputs.keys() - table_ids:
        id_list = format_truncated_list(unlisted_ids)
        log.warning(
            "%d slides are not in the table, and are left out: %s", len(unlisted_ids), id_list
        )
    check_missing_slides(labeled_ids, inputs, "are not among the inputs", allow_missing)
    absent_reasons = dict.fromkeys(sorted(labeled_ids - inputs.keys()), "not among the inputs")
    return [row for row in rows if row.slide in inputs], {**exclusion_reasons, **absent_reasons}
