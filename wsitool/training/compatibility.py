"""Check a planned model against the output directory's model, the --init model and the screen."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.training_set import TRAINING_SPLITS, TrainingOverlap, read_training_set
from wsitool.cohort.splits import Cohort
from wsitool.errors import SetupError, UsageError, format_truncated_list
from wsitool.evaluation.leakage import find_leakage
from wsitool.inference.covariates import CovariateModel
from wsitool.inference.model import Model
from wsitool.options.groups import PatientIds
from wsitool.recipes import ALL_TILES, format_value
from wsitool.targets.registry import Targets
from wsitool.training.input_cache import TrainingArtifacts


def make_model_exists_error(model_directory: Path, difference: str) -> SetupError:
    hint = "choose another -o, or replace it with --force"
    return SetupError(f"{model_directory} holds a model trained {difference}; {hint}")


def check_existing_model(
    directory: Path, existing: ModelInfo, planned: Sequence[ModelInfo]
) -> None:
    """Raise `SetupError` unless the members of `existing` have the settings of `planned`."""
    members = existing.members or [existing]
    if len(members) != len(planned):
        raise make_model_exists_error(directory, f"as {len(members)} networks, not {len(planned)}")
    all_differences = chain.from_iterable(map(_list_differences, members, planned, strict=True))
    if differences := "; ".join(dict.fromkeys(all_differences)):
        raise make_model_exists_error(directory, f"with different settings ({differences})")


def check_init_compatibility(init: ModelInfo, planned: ModelInfo) -> None:
    """Raise `UsageError` unless `init` and `planned` have the same network and feature source.

    The network is the architecture with its settings. The feature source is the recipe without
    its mask, tiling, selection and stain steps.
    """
    actual, expected = (
        {"architecture": info.architecture, **info.settings} for info in (init, planned)
    )
    differences = [
        f"{name} is {actual.get(name)}, not {value}"
        for name, value in expected.items()
        if actual.get(name, value) != value  # an older model lacks the newer settings
    ]
    init_source, planned_source = (
        replace(info.recipe, mask=None, tiling=None, selection=None, stain=None)
        for info in (init, planned)
    )
    if message := "; ".join(differences[:1] or init_source.find_differences(planned_source)):
        raise UsageError(f"the model of --init does not fit this one: its {message}")


def check_data_leakage(
    model: Model,
    cohorts: Sequence[Cohort],
    artifacts: TrainingArtifacts,
    patient_ids: PatientIds | None = None,
) -> None:
    """Raise `SetupError` if `model` was trained on a patient held out in any of `cohorts`."""
    training_slides = read_training_set(model.directory)
    if training_slides is None:  # the report gets a caveat about the unknown training set
        return
    headers = (artifact.header for artifact in artifacts.values())
    overlap = TrainingOverlap.from_headers(training_slides, headers)
    rows = {row.slide: row for row in chain(*cohorts)}
    held_out_ids = {row.slide for row in chain(*cohorts) if row.split not in TRAINING_SPLITS}
    leakage = find_leakage(list(rows.values()), overlap, patient_ids)
    if leaked_ids := held_out_ids & leakage.slide_ids:
        raise SetupError(
            f"{model.directory} was trained on the patients of these held-out slides: "
            f"{format_truncated_list(leaked_ids)}; train it without them, or both with the same "
            f"labels and --seed{leakage.format_hint(leaked_ids)}"
        )
    leakage.check_unambiguous(held_out_ids, model.directory)


def _list_differences(existing: ModelInfo, planned: ModelInfo) -> list[str]:
    recipe, screen_differences = existing.recipe, []
    # A screen that is yet to be trained has no id, so compare its settings instead.
    if existing.screen and planned.screen and not planned.screen.id:
        screen_differences = _list_differences(existing.screen, planned.screen)
        recipe = replace(recipe, selection=replace(recipe.selection or ALL_TILES, model=None))
    if existing.derived is None:  # older releases derived no setting from the cohort
        planned = replace(planned, derived=None)
    old_settings = _flatten_settings(existing)
    differences = (
        f"{name} is {format_value(old_settings[name])}, not {format_value(value)}"
        for name, value in _flatten_settings(planned).items()
        if old_settings.get(name, value) != value
    )
    return [*recipe.find_differences(planned.recipe), *differences, *screen_differences]


def _flatten_settings(info: ModelInfo) -> dict[str, object]:
    targets = Targets.from_json(info.targets)
    return {
        "architecture": info.architecture,
        "scale": info.scales,
        "target": list(targets.columns),
        **{
            targets.get_column_name(target, name): value
            for target in targets
            for name, value in target.defining_settings.items()
        },
        "covariate": CovariateModel.get_names(info) or None,
        "per": info.per,
        "init": info.init,
        **info.settings,
        **info.training,
        **dict.fromkeys(info.derived or (), "derived from the cohort"),
        "backbone": info.backbone and info.backbone["weights_sha256"][:12],
        "pretraining": info.pretraining
        and "{images} images ({sha256:.12}) at {mpp:g} mpp".format(**info.pretraining),
        "seed": info.seed,
    }
