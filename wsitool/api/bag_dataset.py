"""`wsitool.BagDataset`: the labeled bags that `train` would read, as a PyTorch dataset."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

import torch
from torch import Tensor
from torch.utils.data import Dataset

from wsitool.api.wrapper import build_pipeline
from wsitool.cohort.splits import Cohort, MemberId
from wsitool.errors import check_option
from wsitool.models.base import Bag
from wsitool.models.registry import get_architecture
from wsitool.options import commands
from wsitool.options.config import build_options
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.training.fit_result import group_rows_by_bag
from wsitool.training.fitting import gather_run_inputs
from wsitool.training.plan import TrainingRun, plan_run
from wsitool.training.study_builder import build_study
from wsitool.training.trainer import load_bags
from wsitool.training.variants import list_variants

if TYPE_CHECKING:
    from wsitool.api.signatures import _Inputs, _Path, _Table, _TrainKeywords
    from wsitool.options.groups import LabelTable

DEFAULT_ARCHITECTURE = "abmil"  # it reads one scale


class BagDataset(Dataset[tuple[list[Bag], Tensor]]):
    """The features and labels of one split, with the checks and the splits of `wsitool.train`.

    An item is `(bags, label)`. `bags` has an entry for each scale, finest first, with `features`
    (float32 [n, d]) and the tiles' `centers` ([n, 2], in level-0 pixels). If the only target is a
    class, `label` is an int64 index into `classes`. Otherwise it is float32 [len(label_columns)],
    with NaN for a missing value.
    """

    ids: list[str]  # each item's slide id, or its patient id with `per="patient"`
    patient_ids: list[str]
    labels: Tensor  # of every item
    label_columns: list[str]
    classes: list[str]  # of the first class target; empty if there is none

    def __init__(
        self,
        inputs: _Inputs,
        labels: _Path | _Table | LabelTable,
        split: Literal["train", "val", "test", "oof"] | None = None,
        *,
        fold: int | str | None = None,
        **keywords: Unpack[_TrainKeywords],
    ) -> None:
        """Match `inputs` to the table `labels`, and keep the bags of `split`, by default all.

        With cross-validation, `fold` names the fold whose bags are the split "oof" (out of fold).
        `keywords` are the options of `wsitool.train`; those that only affect fitting are unused.
        """
        defaults = {} if keywords.get("config") else {"arch": DEFAULT_ARCHITECTURE}
        values = {"inputs": inputs, "labels": labels, **defaults, **keywords}
        run = _gather_run(build_options(commands.Train, values))
        self._info, self._artifacts = run.first_member.info, run.artifacts
        cohort = _select_fold(run, fold) if split or fold is not None else run.first_member.cohort
        splits = sorted({str(row.split) for row in cohort})
        message = f"split must be one of this cohort's splits ({', '.join(splits)}), got {split!r}"
        check_option(split in (None, *splits), message)
        self._bag_rows = group_rows_by_bag(cohort, self._info, [split] if split else splits)
        first_rows = [rows[0] for rows in self._bag_rows]
        self.patient_ids = [row.patient for row in first_rows]
        slide_ids = [row.slide for row in first_rows]
        self.ids = self.patient_ids if self._info.per == "patient" else slide_ids
        targets = Targets.from_json(self._info.targets)
        class_lists = (target.classes for target in targets if isinstance(target, ClassTarget))
        self.label_columns, self.classes = list(targets.columns), list(next(class_lists, ()))
        self.labels = torch.tensor([row.y_true for row in first_rows])
        if self.classes and len(self.label_columns) == 1:
            self.labels = self.labels[:, 0].long()

    @property
    def feature_count(self) -> int:
        """The length d of a tile's feature vector."""
        return self[0][0][0].features.shape[1]

    def __len__(self) -> int:
        return len(self._bag_rows)

    def __getitem__(self, index: int) -> tuple[list[Bag], Tensor]:
        bags = load_bags(self._bag_rows[index], self._info, self._artifacts)
        return bags, self.labels[index].clone()


def _gather_run(options: commands.Train) -> TrainingRun:
    """Plan a run as `train` does, and compute any missing features under `options.work_dir`."""
    variant, *other_variants = list_variants(
        options.architectures, options.train_fraction, options.repeats
    )
    message = "BagDataset takes one value of each of arch and train_fraction, and no repeats"
    check_option(not other_variants, message)
    spec = get_architecture(variant.arch)
    check_option(spec.input_type == "features", f"arch={variant.arch!r} reads no features")
    check_option(not options.stages.screen_encoder, "BagDataset takes no screen_encoder")
    study = build_study(options, {variant.arch: spec}, build_pipeline(options))
    study = study.for_variant(variant, options.val_fraction is not None)
    with tempfile.TemporaryDirectory() as model_directory:  # no model is written
        run = plan_run(study, variant.arch, {}, {}, Path(model_directory))
    return gather_run_inputs(run, {}, options.allow_missing, options.patient_ids)


def _select_fold(run: TrainingRun, fold: int | str | None) -> Cohort:
    folds = list(dict.fromkeys(member.fold for member in run.members))
    message = f"fold must be one of {', '.join(folds)}" if any(folds) else "fold needs folds"
    check_option((name := "" if fold is None else str(fold)) in folds, f"{message}, got {fold!r}")
    return run.members[MemberId(name)].cohort
