"""`--screen-encoder`: train a run's screens, and encode the tiles that they select.

Each network has its own screen, which is trained on that network's training slides and saved with
it. A screen selects better tiles on its training slides than on new ones. The tiles of those slides
are therefore selected by cross-fitting: the training patients are divided into inner folds, and
each fold's tiles are selected by a temporary screen that was trained on the other inner folds.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.training_set import UNUSED_SPLIT
from wsitool.cohort.ranking import rank_patients
from wsitool.cohort.splits import Cohort, MemberId
from wsitool.errors import InputError
from wsitool.inference.composition import build_selector
from wsitool.inference.model import Model
from wsitool.inference.selector import TileSelector
from wsitool.pipeline.cohort_consistency import warn_about_mixed_features
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.source import SourceArtifact
from wsitool.recipes import SelectionRecipe
from wsitool.targets.registry import Targets
from wsitool.training.feature_trainer import FeatureTrainer
from wsitool.training.fit_result import FitResult, calibrate_models
from wsitool.training.fitting import check_cohorts, drop_slides, fit_members
from wsitool.training.plan import MemberPlan, TrainingRun
from wsitool.training.screened_trainer import MemberScreening, ScreenedTrainer
from wsitool.training.screening_cache import gather_selected_features
from wsitool.training.study import Study

type InnerFolds = Mapping[str, int]  # by the `sampling_unit` of each training row
# For each member, its screens by the inner fold that they hold out. None is the saved screen.
type Screens = dict[MemberId, dict[int | None, FitResult]]
type SelectedFeatures = Mapping[str, Mapping[MemberId, SourceArtifact]]  # by slide id


def screen_slides(name: str, run: TrainingRun, study: Study, allow_missing: bool) -> TrainingRun:
    """Return `run` with trained screens, and with the features of the tiles that they select.

    `run.artifacts` are the screen's features. In the result they are a member's selected features.
    With `allow_missing`, a slide whose selected tiles fail is dropped, and the screens are trained
    again without that slide, so that the recorded splits hold for both stages.
    """
    inputs = {
        slide: _add_features(study.inputs[slide], artifact)
        for slide, artifact in run.artifacts.items()
    }
    run = replace(run, inputs=inputs)
    if run.is_up_to_date:
        return run
    while True:
        folds = {member: _assign_inner_folds(*plan) for member, plan in run.members.items()}
        screens = _fit_screens(name, run, folds, study)
        features, failed_ids = _encode_selected_tiles(run, screens, folds)
        if not failed_ids:
            return _attach_screens(run, screens, features)
        reason = "have selected tiles that cannot be encoded"
        run = drop_slides(run, failed_ids, reason, allow_missing)
        check_cohorts(run)


def _encode_selected_tiles(
    run: TrainingRun, screens: Screens, folds: Mapping[MemberId, InnerFolds]
) -> tuple[SelectedFeatures, set[str]]:
    """Return the features of each member's selected tiles, and the ids of the failed slides."""
    info, work_dir = run.first_member.info, run.trainer.work_dir
    pipeline = run.trainer.pipeline.with_recipe(info.recipe)
    selectors = defaultdict[str, dict[MemberId, TileSelector]](dict)
    for member, (_, cohort) in run.members.items():
        selector_by_fold = {
            fold: build_selector(_get_selection(info, screen.model), screen.model, pipeline)
            for fold, screen in screens[member].items()
        }
        for row in cohort:
            if row.split != UNUSED_SPLIT:
                fold = folds[member].get(row.sampling_unit)
                selectors[row.slide][member] = selector_by_fold[fold]
    selector_lists = {slide: list(by_member.values()) for slide, by_member in selectors.items()}
    slides = [run.inputs[slide] for slide in selectors]
    artifacts = gather_selected_features(slides, selector_lists, pipeline, info, work_dir)
    features = {
        slide: dict(zip(selectors[slide], artifacts[slide], strict=True)) for slide in artifacts
    }
    return features, selectors.keys() - features.keys()


def _attach_screens(run: TrainingRun, screens: Screens, features: SelectedFeatures) -> TrainingRun:
    """Return `run` with each member's saved screen and selected `features`."""
    assert isinstance(run.trainer, ScreenedTrainer)
    inputs, first_artifacts = dict(run.inputs), {}
    features_by_member = defaultdict[MemberId, dict[str, SourceArtifact]](dict)
    for slide, by_member in features.items():
        inputs[slide] = _add_features(inputs[slide], *by_member.values())  # for held-out slides
        first_artifacts[slide] = next(iter(by_member.values()))
        for member, artifact in by_member.items():
            features_by_member[member][slide] = artifact
    warn_about_mixed_features(artifact.header for artifact in first_artifacts.values())
    screenings = {
        by_fold[None].model.info.id: MemberScreening(by_fold[None], features_by_member[member])
        for member, by_fold in screens.items()
    }

    def set_screen(member: MemberId, info: ModelInfo) -> ModelInfo:
        screen = screens[member][None].model
        recipe = replace(info.recipe, selection=_get_selection(info, screen))
        fold_count = len(screens[member].keys() - {None})  # fewer than planned with few patients
        return replace(info, recipe=recipe, screen=screen.info, screen_folds=fold_count)

    return replace(
        run,
        trainer=replace(run.trainer, screenings=screenings),
        members={
            key: plan._replace(info=set_screen(key, plan.info)) for key, plan in run.members.items()
        },
        candidates=[
            {key: set_screen(key, infos[key]) for key in infos} for infos in run.candidates
        ],
        inputs=inputs,
        artifacts={**run.artifacts, **first_artifacts},
    )


def _assign_inner_folds(info: ModelInfo, cohort: Cohort) -> InnerFolds:
    """Assign each training patient of `cohort` to one of `info.screen_folds` stratified folds."""
    train_rows = [row for row in cohort if row.split == "train"]
    patients = chain(*rank_patients(train_rows, f"screen/{info.seed}").values())
    return {patient: index % info.screen_folds for index, patient in enumerate(patients)}


def _fit_screens(
    name: str, run: TrainingRun, folds: Mapping[MemberId, InnerFolds], study: Study
) -> Screens:
    """Train and calibrate all the screens of `run`, or read them from the work directory."""
    plans = defaultdict[int | None, dict[MemberId, MemberPlan]](dict)
    for member, (info, cohort) in run.members.items():
        assert info.screen is not None
        plans[None][member] = MemberPlan(info.screen, cohort)
        for index in sorted(set(folds[member].values())):
            plans[index][member] = _hold_out_inner_fold(plans[None][member], folds[member], index)
    base = run.trainer
    trainer = FeatureTrainer(base.pipeline, base.work_dir, base.stages, screen=None, init=None)
    suffixes = {fold: "" if fold is None else f" without inner fold {fold}" for fold in plans}
    runs = {
        f"the screen of {name}{suffixes[fold]}": replace(run, trainer=trainer, members=members)
        for fold, members in plans.items()
    }
    results = fit_members(runs, study, is_in_shard=lambda _: True)
    screens: Screens = {member: {} for member in run.members}
    for fold, label in zip(plans, runs, strict=True):
        for member, result in results[label].items():
            (model,) = calibrate_models([(result, plans[fold][member].cohort)], "val")
            screens[member][fold] = result._replace(model=model)
    return screens


def _hold_out_inner_fold(plan: MemberPlan, folds: InnerFolds, fold: int) -> MemberPlan:
    cohort = [
        row._replace(split=UNUSED_SPLIT) if folds.get(row.sampling_unit) == fold else row
        for row in plan.cohort
    ]
    labels = np.array([row.y_true for row in cohort if row.split == "train"])
    try:
        Targets.from_json(plan.info.targets).fit_label_statistics(labels)
    except InputError as error:
        problem = "--screen-encoder holds out each training patient once, and then"
        raise InputError(f"{problem} {error}") from error
    return plan._replace(cohort=cohort)


def _get_selection(info: ModelInfo, screen: Model) -> SelectionRecipe:
    assert info.recipe.selection is not None
    return replace(info.recipe.selection, model=screen.info.id)


def _add_features(files: SlideFiles, *artifacts: SourceArtifact) -> SlideFiles:
    paths = [*files.paths.get(Kind.FEATURES, []), *(artifact.path for artifact in artifacts)]
    return replace(files, paths=files.paths | {Kind.FEATURES: paths})
