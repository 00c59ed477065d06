"""Training, validation and test splits, stratified and grouped by patient.

Patients are ranked by a hash of the seed and their id, so that adding or removing a few patients
changes the split of only a few other patients.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from wsitool.artifacts.training_set import TRAINING_SPLITS, UNUSED_SPLIT
from wsitool.cohort.labels import SlideRecord, get_required_values
from wsitool.cohort.ranking import hash_to_fraction, rank_patients
from wsitool.cohort.stored_splits import StoredSplits
from wsitool.errors import InputError, SetupError, UsageError, check_option, format_truncated_list
from wsitool.options.groups import DEFAULT_TEST_FRACTION

log = logging.getLogger(__name__)

MAX_FOLDS = MAX_ENSEMBLE = 20
OUT_OF_FOLD = "oof"  # the split of the fold that a model is scored on
Cohort = list[SlideRecord]


class MemberId(NamedTuple):
    """Identifies one network of a model."""

    fold: str  # empty without cross-validation
    number: int = 0  # within the fold

    def __str__(self) -> str:
        parts = self.fold and f"fold {self.fold}", self.number and f"member {self.number}"
        return ", ".join(part for part in parts if part)


class SplitConfig(NamedTuple):
    """The options that determine a cohort's splits. The field names are keys of metrics.json."""

    val_fraction: float
    test_fraction: float | None
    folds: int | str | None  # a count, or a column
    group_column: str | None
    ensemble: int
    seed: int
    train_fraction: float = 1.0
    repeat: int = 0  # the index of the run among --repeats
    splits_from: str | None = None  # the directory of the model whose splits are reused

    def with_splits_from(self, model_directory: Path) -> Self:
        """Return a copy that reuses the splits and split options stored in `model_directory`."""
        stored = StoredSplits(model_directory).read_split_config()
        names = "val_fraction", "test_fraction", "folds", "group_column"
        options = {name: stored[name] for name in names if name in stored}
        return self._replace(splits_from=str(model_directory), **options)

    @property
    def columns(self) -> dict[str, str]:
        """The table columns that the splits need, each with the option that named it."""
        if self.splits_from:
            return {}
        is_fold_count = str(self.folds).isdecimal()
        if self.group_column and not is_fold_count:
            raise UsageError("--group-column needs a number of folds, such as --folds 5")
        if self.group_column:
            return {self.group_column: "--group-column"}
        return {} if is_fold_count or self.folds is None else {str(self.folds): "--folds"}

    def split_cohort(self, rows: Sequence[SlideRecord]) -> dict[MemberId, Cohort]:
        """Return, for each network of the model, `rows` with their `split` assigned."""
        if not 1 <= (size := self.ensemble) <= MAX_ENSEMBLE:
            raise UsageError(f"--ensemble must be between 1 and {MAX_ENSEMBLE}, got {size}")
        if self.splits_from:
            return self._reuse_splits(StoredSplits(Path(self.splits_from)).assign_splits(rows))
        return {
            MemberId(fold, number): self._select_validation(pool, MemberId(fold, number))
            for fold, pool in self._hold_out_folds(rows).items()
            for number in range(self.ensemble)
        }

    def _hold_out_folds(self, rows: Sequence[SlideRecord]) -> dict[str, Cohort]:
        """Return, by fold name, `rows` with the test and out-of-fold splits assigned.

        Without cross-validation, the only key is the empty string.
        """
        test_fraction, seed = self.test_fraction, self.seed + self.repeat
        if self.folds is None:
            fraction = DEFAULT_TEST_FRACTION if test_fraction is None else test_fraction
            return {"": _select_test(rows, fraction, seed)}
        check_option(
            not (self.group_column and test_fraction),
            "--test-fraction cannot be combined with --group-column; use --test-where instead",
        )
        rows = _select_test(rows, test_fraction or 0, self.seed)  # repeats redraw only the folds
        non_test_rows = [row for row in rows if row.split != "test"]
        folds = get_required_values(non_test_rows, *self.columns) if self.columns else None
        if folds is None or self.group_column:
            folds = _draw_folds(non_test_rows, int(self.folds), folds, seed)
        return _build_fold_cohorts(rows, folds)

    def _reuse_splits(self, stored: Mapping[tuple[str, int], Cohort]) -> dict[MemberId, Cohort]:
        """Keep the `stored` splits. An additional ensemble member draws its own validation set."""
        for pool in stored.values():
            _check_patients_undivided(pool, {row.slide: row.split for row in pool}, "split")
        cohorts = {}
        for fold in dict.fromkeys(fold for fold, _ in stored):
            pool = stored[fold, 0]
            if any(row.split not in TRAINING_SPLITS for row in pool):
                pool = [row._replace(split="train") if row.split == "val" else row for row in pool]
            for number in range(self.ensemble):
                member = MemberId(fold, number)
                cohorts[member] = self._select_validation(stored.get(member, pool), member)
        return cohorts

    def _select_validation(self, pool: Cohort, member: MemberId) -> Cohort:
        """Assign the validation split of `member` within `pool`.

        Each member draws a different validation set, so that the ensemble as a whole trains on
        every patient. If `pool` has no test or out-of-fold rows, the metrics are computed on the
        validation set, so all members use the same validation set.
        """
        is_scored_on_val = all(row.split in TRAINING_SPLITS for row in pool)
        seed = self.seed + self.repeat
        pool = _subsample_training(pool, self.train_fraction, seed)
        salt = f"{seed}/{member.fold}/{0 if is_scored_on_val else member.number}"
        return _select_validation(pool, self.val_fraction, salt)


def assign_splits(
    rows: Sequence[SlideRecord], val_fraction: float, test_fraction: float, seed: int
) -> Cohort:
    """Return `rows` with `split` assigned. Splits from the label table are preserved."""
    return _select_validation(_select_test(rows, test_fraction, seed), val_fraction, str(seed))


def _select_test(rows: Sequence[SlideRecord], fraction: float, seed: int) -> Cohort:
    check_option(0 <= fraction < 1, f"--test-fraction must be in [0, 1), got {fraction:g}")
    _check_patients_undivided(rows, {row.slide: row.split for row in rows}, "split")
    cohort = [row._replace(split=row.split or "train") for row in rows]
    if fraction and rows[0].split is None:
        return _hold_out(cohort, "test", fraction, str(seed))
    return cohort


def _select_validation(rows: Cohort, fraction: float, salt: str) -> Cohort:
    check_option(0 < fraction < 1, f"--val-fraction must be in (0, 1), got {fraction:g}")
    if any(row.split == "val" for row in rows):
        return rows
    rows = _hold_out(rows, "val", fraction, salt)
    if all(row.split != "val" for row in rows) and (hint := _describe_linked_patients(rows)):
        raise InputError(f"validation split is empty{hint}; add slides")
    return rows


def _describe_linked_patients(rows: Sequence[SlideRecord]) -> str:
    """Return a message suffix if shared slides join several patients into one sampling unit."""
    if all(row.sampling_unit == row.patient for row in rows):
        return ""
    return (
        ", because the regions of a slide stay in one split, as do the slides of a patient "
        f"(independent groups: {len({row.sampling_unit for row in rows})})"
    )


def _subsample_training(rows: Cohort, fraction: float, seed: int) -> Cohort:
    """Keep `fraction` of each stratum's training and validation patients, and at least two.

    The other patients get UNUSED_SPLIT. For one `seed`, the subsets are nested: the patients kept
    at a smaller `fraction` are also kept at a larger one.
    """
    check_option(0 < fraction <= 1, f"--train-fraction must be in (0, 1], got {fraction:g}")
    if fraction == 1:
        return rows
    unused_ids = set()
    for split in TRAINING_SPLITS:
        split_rows = [row for row in rows if row.split == split]
        for patients in rank_patients(split_rows, f"{UNUSED_SPLIT}/{seed}").values():
            unused_ids.update(patients[max(2, round(fraction * len(patients))) :])
    return [
        row._replace(split=UNUSED_SPLIT) if row.sampling_unit in unused_ids else row for row in rows
    ]


def check_missing_slides(
    labeled: set[str], present: Collection[str], reason: str, allow_missing: bool
) -> None:
    """Raise SetupError if a slide in `labeled` is not in `present`.

    With `allow_missing`, log a warning instead, unless all slides are missing.
    """
    missing_slides = labeled.difference(present)
    names = format_truncated_list(missing_slides)
    message = f"{len(missing_slides)} of {len(labeled)} labelled slides {reason}: {names}"
    if missing_slides == labeled:
        if present:
            message += f"; the ids that were found look like {format_truncated_list(present, 3)}"
        raise SetupError(message)
    if missing_slides and not allow_missing:
        raise SetupError(f"{message}; to go on without them, give --allow-missing")
    if missing_slides:
        log.warning("%s", message)


def _build_fold_cohorts(rows: Sequence[SlideRecord], folds: Mapping[str, str]) -> dict[str, Cohort]:
    """Return, for each fold, `rows` with that fold held out. Slides with no fold are test rows."""
    _check_patients_undivided(rows, folds, "fold")
    names = sorted(set(folds.values()), key=lambda name: (len(name), name))
    if not 2 <= len(names) <= MAX_FOLDS:
        raise UsageError(f"--folds needs 2 to {MAX_FOLDS} folds, not {len(names)}")
    cohorts = {}
    for fold in names:
        splits = {None: "test", fold: OUT_OF_FOLD}
        cohorts[fold] = [
            row._replace(split=splits.get(folds.get(row.slide), "train")) for row in rows
        ]
    return cohorts


def _draw_folds(
    rows: Sequence[SlideRecord], count: int, groups: Mapping[str, str] | None, seed: int
) -> dict[str, str]:
    """Assign stratified folds, keeping each patient and each group of `groups` in one fold."""
    check_option(2 <= count <= MAX_FOLDS, f"--folds must be between 2 and {MAX_FOLDS}, got {count}")
    patients_by_stratum = rank_patients(rows, f"fold/{seed}")
    if groups or max(map(len, patients_by_stratum.values())) < count:
        return _draw_grouped_folds(
            rows, count, groups or {row.slide: row.sampling_unit for row in rows}, seed
        )
    # Cut each stratum into `count` contiguous ranges. `offset` randomizes which ones are larger.
    fold_by_patient = {}
    for stratum, patients in patients_by_stratum.items():
        offset = hash_to_fraction(f"offset/{seed}", stratum)
        for rank, patient in enumerate(patients):
            fold_by_patient[patient] = str(int((rank + offset) * count / len(patients)))
    return {row.slide: fold_by_patient[row.sampling_unit] for row in rows}


def _draw_grouped_folds(
    rows: Sequence[SlideRecord], count: int, groups: Mapping[str, str], seed: int
) -> dict[str, str]:
    from sklearn.model_selection import StratifiedGroupKFold

    _check_patients_undivided(rows, groups, "group")
    strata, row_groups = [row.stratum for row in rows], [groups[row.slide] for row in rows]
    if len(set(row_groups)) < count or max(Counter(strata).values()) < count:
        hint = f"{_describe_linked_patients(rows)}; ask for fewer"
        raise InputError(f"there are too few patients or groups for {count} folds{hint}")
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed % 2**32)
    with warnings.catch_warnings(action="ignore"):  # rare classes are checked later
        folds = [indices for _, indices in splitter.split(strata, strata, row_groups)]
    return {rows[i].slide: str(fold) for fold, indices in enumerate(folds) for i in indices}


def _check_patients_undivided(
    rows: Sequence[SlideRecord], part_by_slide: Mapping[str, str | None], part_name: str
) -> None:
    """Raise InputError if a patient's slides are in several parts (splits, folds or groups)."""
    pairs = {(row.patient, part_by_slide.get(row.slide)) for row in rows}
    counts = Counter(patient for patient, _ in pairs)
    if patients := [patient for patient, count in counts.items() if count > 1]:
        raise InputError(
            f"the table puts these patients in more than one {part_name}: "
            f"{format_truncated_list(patients)}; keep each patient's slides together"
        )
    first_rows: dict[str, SlideRecord] = {}
    for row in rows:
        first_row = first_rows.setdefault(row.sampling_unit, row)
        if part_by_slide.get(row.slide) != part_by_slide.get(first_row.slide):
            raise InputError(
                f"{first_row.slide} and {row.slide} are not in the same {part_name}; keep all the "
                "regions of a slide together, and with them their patients' other slides"
            )


def _hold_out(rows: Cohort, split: str, fraction: float, salt: str) -> Cohort:
    """Move `fraction` of each stratum's training patients to `split`.

    At least one patient stays in training and, if the stratum has several, at least one moves.

    scikit-learn's splitters are not used because they may leave a rare class out of a split,
    which would make that split's metrics meaningless.
    """
    training_rows = [row for row in rows if row.split == "train"]
    held_out_ids: set[str] = set()
    for patients in rank_patients(training_rows, f"{split}/{salt}").values():
        held_out_ids.update(
            patients[: min(max(1, round(fraction * len(patients))), len(patients) - 1)]
        )
    return [row._replace(split=split) if row.sampling_unit in held_out_ids else row for row in rows]
