"""Training the candidates of `--search`, and selecting one for each fold on its validation rows."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from wsitool.artifacts.model import ModelInfo
from wsitool.cohort.splits import MemberId
from wsitool.training.fit_result import FitResult, FitResults, compute_validation_loss
from wsitool.training.fitting import fit_members, get_fit_result_path
from wsitool.training.plan import MemberPlan, TrainingRun
from wsitool.training.study import Study

log = logging.getLogger(__name__)


def fit_candidates(
    runs: Mapping[str, TrainingRun], study: Study, is_in_shard: Callable[[int], bool]
) -> dict[str, list[FitResults]]:
    """Fit every run's candidates in one queue; a run without a search has one candidate."""
    labels_by_run, candidates = dict[str, list[str]](), {}
    for name, run in runs.items():
        for candidate in _expand_candidates(run):
            label = name
            if run.candidates:
                label += f" with {_format_selection(candidate.first_member)}"
            labels_by_run.setdefault(name, []).append(label)
            candidates[label] = candidate
    results = fit_members(candidates, study, is_in_shard)
    return {name: [results[label] for label in labels] for name, labels in labels_by_run.items()}


def select_candidates(
    run: TrainingRun, candidate_results: Sequence[FitResults]
) -> tuple[TrainingRun, FitResults]:
    """Keep each fold's candidate with the lowest validation loss, averaged over its members."""
    if not run.candidates:
        return run, candidate_results[0]
    plans, selected_results = {}, {}
    for fold in dict.fromkeys(member.fold for member in run.members):
        cohorts = {key: plan.cohort for key, plan in run.members.items() if key.fold == fold}
        losses = [
            fmean(compute_validation_loss(networks[key], rows) for key, rows in cohorts.items())
            for networks in candidate_results
        ]
        best_index = losses.index(min(losses))
        for member, cohort in cohorts.items():
            plans[member] = MemberPlan(run.candidates[best_index][member], cohort)
            selected_results[member] = _record_losses(candidate_results[best_index][member], losses)
        selection = _format_selection(plans[MemberId(fold)]) + (fold and f" in fold {fold}")
        log.info("%s: --search selected %s", run.model_directory, selection)
    return replace(run, members=plans), selected_results


def delete_candidates(run: TrainingRun) -> None:
    """Delete the stored networks of every candidate, once the selected ones are published."""
    for candidate in _expand_candidates(run):
        for member in candidate.members:
            get_fit_result_path(candidate, member).unlink(missing_ok=True)


def _expand_candidates(run: TrainingRun) -> list[TrainingRun]:
    def apply_candidate(infos: Mapping[MemberId, ModelInfo]) -> TrainingRun:
        members = {key: plan._replace(info=infos[key]) for key, plan in run.members.items()}
        return replace(run, members=members)

    return list(map(apply_candidate, run.candidates)) or [run]


def _format_selection(plan: MemberPlan) -> str:
    assert plan.info.search is not None
    return ", ".join(f"{key}={value}" for key, value in plan.info.search["selected"].items())


def _record_losses(result: FitResult, losses: Sequence[float]) -> FitResult:
    info = result.model.info
    search = {**(info.search or {}), "losses": [round(loss, 6) for loss in losses]}
    return result._replace(model=replace(result.model, info=replace(info, search=search).with_id()))
