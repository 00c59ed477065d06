"""Calibrate a run's networks together, once all of them are trained."""

from collections import defaultdict

from wsitool.cohort.splits import MemberId
from wsitool.inference.calibration import CalibrationSplit
from wsitool.inference.model import Model
from wsitool.training.fit_result import FitResults, calibrate_models
from wsitool.training.plan import TrainingRun


def calibrate_run(run: TrainingRun, fit_results: FitResults) -> FitResults:
    """Calibrate each fold on its validation rows, and then the saved model on all the folds.

    A fold cannot be scored with the saved model's calibration, because the other folds' networks
    were trained on that fold. Each member therefore also stores the calibration of its own fold,
    in `fold_calibration`.
    """

    def calibrate(members: list[MemberId], split: CalibrationSplit) -> dict[MemberId, Model]:
        results = [(fit_results[member], run.members[member].cohort) for member in members]
        return dict(zip(members, calibrate_models(results, split), strict=True))

    if run.is_up_to_date:
        return {}
    members_by_fold = defaultdict[str, list[MemberId]](list)
    for member in run.members:
        members_by_fold[member.fold].append(member)
    models: dict[MemberId, Model] = {}
    for members in members_by_fold.values():
        models |= calibrate(members, "val")
    if any(members_by_fold):
        for member, model in calibrate(list(run.members), "oof").items():
            models[member] = model.with_fold_calibration(models[member])
    return {member: fit_results[member]._replace(model=model) for member, model in models.items()}
