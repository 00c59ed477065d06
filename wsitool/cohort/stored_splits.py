"""`--splits-from`: an earlier model's splits, applied to the rows of a label table."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl

from wsitool.artifacts.model import METRICS_FILE, RUN_DIRECTORY, read_split_config
from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.records import Json
from wsitool.artifacts.tables import read_table
from wsitool.artifacts.training_set import SPLITS_FILE, UNUSED_SPLIT
from wsitool.cohort.labels import SlideRecord
from wsitool.errors import InputError, UsageError, format_truncated_list

log = logging.getLogger(__name__)

Records = Sequence[SlideRecord]


@dataclass(frozen=True)
class StoredSplits:
    model_directory: Path

    def read_split_config(self) -> Json:
        return read_split_config(self._get_run_file(METRICS_FILE))

    def assign_splits(self, rows: Records) -> dict[tuple[str, int], list[SlideRecord]]:
        """Return, for each stored (fold, member number), `rows` with that network's splits.

        A new slide or region takes the split of its `sampling_unit`. A new unit is trained on.
        """
        table, source_ids = self._table, self._match_slides(rows)
        if not source_ids:
            raise InputError(
                f"--splits-from {self.model_directory} has none of these slides or patients: it "
                f"has {format_truncated_list(table['slide_id'].unique(), 3)}"
            )
        if new_slides := [row.slide for row in rows if row.slide not in source_ids]:
            self._check_new_patients(new_slides)
        cohorts = {}
        for (fold, number), member_rows in table.group_by("fold", "member", maintain_order=True):
            splits = dict(member_rows["slide_id", "split"].iter_rows())
            cohorts[fold, number] = [
                row._replace(split=splits.get(source_ids.get(row.slide), "train")) for row in rows
            ]
        pairs = zip(rows, next(iter(cohorts.values())), strict=True)
        if conflicts := [new.slide for old, new in pairs if old.split == "test" != new.split]:
            raise InputError(
                f"the table puts {format_truncated_list(conflicts)} in the test set, and "
                f"--splits-from {self.model_directory} does not; use one or the other"
            )
        return cohorts

    def log_differences(self, rows: Records) -> None:
        """Warn about the slides that are only in `rows` or only in the stored splits."""
        source_ids = self._match_slides(rows)
        if names := format_truncated_list(row.slide for row in rows if row.slide not in source_ids):
            log.warning("--splits-from lacks these slides, which are trained on: %s", names)
        if names := format_truncated_list(set(self._table["slide_id"]) - set(source_ids.values())):
            log.warning("these slides of --splits-from are not in this cohort: %s", names)

    def _check_new_patients(self, slides: Sequence[str]) -> None:
        """Raise `InputError` if training on the new `slides` could leak a held-out group."""
        config = self.read_split_config()
        has_fold_column = not str(config.get("folds") or 0).isdecimal()
        if config.get("group_column") or config.get("test_where") or has_fold_column:
            raise InputError(
                f"--splits-from {self.model_directory} lacks the patients of "
                f"{format_truncated_list(slides)}, and its splits follow a column, so training on "
                "them could leak a held-out site; leave them out, or give that run's --folds, "
                "--group-column or --test-where instead"
            )

    @cached_property
    def _table(self) -> pl.DataFrame:
        table = read_table(self._get_run_file(SPLITS_FILE))
        fold = pl.col("fold") if "fold" in table.columns else pl.lit(None)
        return table.select(
            "slide_id",
            "patient_id",
            pl.col("split").replace(UNUSED_SPLIT, "train"),
            fold=fold.cast(pl.String).fill_null(""),
            member=pl.col("member") if "member" in table.columns else 0,
        )

    def _get_run_file(self, name: str) -> Path:
        if not (path := self.model_directory / RUN_DIRECTORY / name).is_file():
            raise UsageError(
                f"--splits-from takes a model's directory with its {RUN_DIRECTORY}/, "
                f"and {path} does not exist"
            )
        return path

    def _match_slides(self, rows: Records) -> dict[str, str]:
        """Map each slide of `rows` to the stored slide whose split it takes, if there is one."""
        stored_slides = set(self._table["slide_id"])
        shared_pairs = [(row.patient, row.slide) for row in rows if row.slide in stored_slides]
        pairs = [*self._table["patient_id", "slide_id"].iter_rows(), *shared_pairs]
        slide_by_patient = {normalize_key(patient): slide for patient, slide in pairs}
        source_ids = {row.slide: slide_by_patient.get(normalize_key(row.patient)) for row in rows}
        source_ids |= {slide: slide for _, slide in shared_pairs}
        source_by_unit = {
            row.sampling_unit: source for row in rows if (source := source_ids[row.slide])
        }
        return {
            row.slide: source
            for row in rows
            if (source := source_ids[row.slide] or source_by_unit.get(row.sampling_unit))
        }
