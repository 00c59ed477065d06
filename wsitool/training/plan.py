"""Planning one model: resolve its recipe and settings, and validate them before any long work."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import MODEL_INFO_FILE, ModelInfo, read_model_info
from wsitool.artifacts.tables import SCREEN_DIRECTORY_KEY
from wsitool.cohort.splits import Cohort, MemberId
from wsitool.errors import UsageError, check_option
from wsitool.inference.composition import bind_screen
from wsitool.inference.model import Model
from wsitool.models.papers import PAPER_SELECTION, Paper, get_paper
from wsitool.models.registry import ArchitectureSpec, check_scale_count, get_architecture
from wsitool.pipeline.external import check_coordinates_available
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.recipe_resolution import merge_recipes, resolve_selection
from wsitool.pipeline.source import SourceArtifact
from wsitool.recipes import (
    ALL_TILES,
    PRESETS,
    Recipe,
    SelectionRecipe,
    format_value,
    normalize_scales,
)
from wsitool.targets.classes import ClassTarget
from wsitool.training import compatibility
from wsitool.training.derived_settings import list_derived_names
from wsitool.training.feature_trainer import FeatureTrainer
from wsitool.training.input_cache import TrainingArtifacts, find_representative_input
from wsitool.training.outputs import check_model_outputs
from wsitool.training.overrides import apply_overrides
from wsitool.training.pixel_trainer import (
    CascadeTrainer,
    PixelTrainer,
    binarize_labels,
    derive_screen_info,
)
from wsitool.training.screened_trainer import ScreenedTrainer
from wsitool.training.screening_options import ScreeningOptions
from wsitool.training.search_grid import SearchGrid, convert_grid, list_candidates
from wsitool.training.study import Study
from wsitool.training.trainer import SlideInputs, Trainer

TRAINERS: dict[str, type[Trainer]] = {"features": FeatureTrainer, "pixels": PixelTrainer}


class MemberPlan(NamedTuple):
    info: ModelInfo
    cohort: Cohort


@dataclass(frozen=True)
class TrainingRun:
    """The plan for one model directory, with `--ensemble` members (networks) for each fold."""

    model_directory: Path
    trainer: Trainer
    members: Mapping[MemberId, MemberPlan]
    inputs: SlideInputs
    existing_info: ModelInfo | None  # the model that was in `model_directory` when the run began
    # One entry per --search candidate. `members` holds the first candidate until one is selected.
    candidates: Sequence[Mapping[MemberId, ModelInfo]] = ()
    name: str | None = None  # shown in reports
    # `gather_run_inputs` sets the remaining fields.
    artifacts: TrainingArtifacts = field(default_factory=dict)
    is_up_to_date: bool = False

    @property
    def feature_inputs(self) -> dict[str, SlideFiles]:
        """The inputs with their computed features; empty for an architecture that reads pixels."""
        return dict(self.inputs) if self.trainer.artifact_kind is Kind.FEATURES else {}

    @property
    def first_member(self) -> MemberPlan:
        return next(iter(self.members.values()))


def get_default_settings(spec: ArchitectureSpec) -> tuple[Any, Any]:
    """Return the architecture's default network settings and training settings."""
    training = TRAINERS[spec.input_type].settings_class(**spec.training_defaults)
    return spec.settings_class(**spec.network_defaults), training


def plan_run(
    study: Study, arch: str, settings: Mapping[str, object], grid: SearchGrid, directory: Path
) -> TrainingRun:
    """Plan the model in `directory`. `settings` and `grid` are the values of --set and --search."""
    spec, stages, inputs = get_architecture(arch), study.stages, study.inputs
    if stages.stage != "both" and not spec.screen_architecture:
        raise UsageError(f"--stage is for --arch two-stage, not {arch}")
    request = replace(study.request, selection=None)
    if spec.input_type == "pixels":
        inputs = {key: files.drop_artifacts_from(Kind.FEATURES) for key, files in inputs.items()}
        if request.encoder:  # --encoder applies to the command's other architectures
            request = replace(request, encoder=None, encoder_weights=None)
    pipeline = Pipeline(request, study.execution, study.progress, spec.preset)
    screening = ScreeningOptions.from_study(study, spec)
    feature_recipes = screening.feature_recipes if screening else ()
    pipeline = pipeline.with_earlier_recipes([*feature_recipes, *study.earlier_recipes])
    pipeline.external_scale_count = study.external_scale_count
    if screening:
        pipeline.screen_weights = screening.weights_path
        input_recipe = screening.find_input_recipe(list(inputs.values()), pipeline)
        selection, screen = screening.selection, None
    else:
        source = find_representative_input(list(inputs.values()), pipeline)
        input_recipe = source.inherited_recipe if source else Recipe()
        selection, screen = _resolve_tile_selection(spec, study, source)
    check_option(
        not request.concatenate or spec.input_type == "pixels" or input_recipe.is_concatenated,
        "--concatenate needs the same slides' features from two or more encoders; give each "
        "encoder's directory as an input",
    )
    recipe, scales = _resolve_recipe_and_scales(arch, pipeline, input_recipe, screen, study.scales)
    init = Model.open(study.init) if study.init else None
    base_info = ModelInfo(
        architecture=arch,
        settings={},
        targets=study.targets.to_json(),
        scales=scales,
        recipe=recipe if recipe.imported else replace(recipe, selection=selection),
        training={},
        seed=study.seed,
        per=study.per,
        covariates={"names": list(study.covariates)} if study.covariates else None,
        init=init.info.id if init else None,
    )
    if screening:
        base_info = screening.add_screen(base_info)
    paper = get_paper(arch) if study.uses_paper_settings else None
    drafts = _apply_settings(
        base_info, {**paper.settings, **settings} if paper else settings, grid, init
    )
    if paper:
        drafts = [_record_paper(draft, paper) for draft in drafts]
    for draft in drafts:
        check_coordinates_available(draft, input_recipe)
        _check_settings(draft, study)
        if init:
            compatibility.check_init_compatibility(init.info, draft)

    trainer_class = TRAINERS[spec.input_type]
    if selection.needs_model and not screen:
        trainer_class = ScreenedTrainer if screening else CascadeTrainer
    trainer = trainer_class(pipeline, study.work_dir, stages, screen, init)
    if not study.execution.scheduler:  # Dask workers may have devices that this machine lacks
        _ = trainer.hardware  # validates --device and --precision
    is_screen = stages.stage == "screen"

    def plan_network(draft: ModelInfo, member: MemberId) -> ModelInfo:
        slides = [inputs[row.slide] for row in study.cohorts[member] if row.split == "train"]
        info = trainer.complete_model_info(replace(draft, seed=study.seed + member.number), slides)
        return derive_screen_info(info) if is_screen else info

    candidates = [{key: plan_network(draft, key) for key in study.cohorts} for draft in drafts]
    infos, existing = candidates[0], None
    if (directory / MODEL_INFO_FILE).exists() and not study.force:
        existing = read_model_info(directory)
        infos = _match_stored_search(directory, existing, candidates)
        compatibility.check_existing_model(directory, existing, list(infos.values()))
    members = {
        key: MemberPlan(infos[key], binarize_labels(cohort) if is_screen else cohort)
        for key, cohort in study.cohorts.items()
    }
    check_model_outputs(directory, list(members.values()), existing, trainer.parent_models)
    search_candidates = candidates if drafts[0].search and not existing else ()
    return TrainingRun(directory, trainer, members, inputs, existing, search_candidates)


def _apply_settings(
    info: ModelInfo, settings: Mapping[str, object], grid: SearchGrid, init: Model | None
) -> list[ModelInfo]:
    """Return a copy of `info` for each --search candidate, with the `settings` that apply to it."""
    defaults = get_default_settings(get_architecture(info.architecture))
    if init and init.info.architecture == info.architecture:
        defaults = replace(defaults[0], **init.info.settings), defaults[1]
    valid_names = {setting.name for group in defaults for setting in fields(group)}
    overrides = {name: value for name, value in settings.items() if name in valid_names}
    grid, drafts = convert_grid(grid, *defaults), []
    for candidate in list_candidates(grid):
        network_settings, training_settings = map(
            asdict, apply_overrides(overrides | candidate, *defaults)
        )
        search = {"values": grid, "selected": candidate} if grid else None
        draft = replace(info, settings=network_settings, training=training_settings, search=search)
        fixed_names = [*overrides, *candidate, *(network_settings if init else ())]
        drafts.append(replace(draft, derived=list_derived_names(draft, fixed_names)))
    return drafts


def _record_paper(info: ModelInfo, paper: Paper) -> ModelInfo:
    """Return `info` with the citation of `paper` and the names of settings that deviate from it."""
    (paper_info,) = _apply_settings(info, paper.settings, {}, None)
    expected, actual = (model.settings | model.training for model in (paper_info, info))
    changed_names = [name for name in expected if actual[name] != expected[name]]
    return replace(info, paper={"citation": paper.citation, "changed": changed_names}, derived=[])


def _match_stored_search(
    directory: Path, existing: ModelInfo, candidates: Sequence[Mapping[MemberId, ModelInfo]]
) -> dict[MemberId, ModelInfo]:
    """Return, for each member, the --search candidate that was selected in the `existing` model."""
    infos = dict(candidates[0])
    for member, network in zip(candidates[0], existing.members or [existing], strict=False):
        search, stored_search = infos[member].search or {}, network.search or {}
        if search.get("values") != stored_search.get("values"):
            raise compatibility.make_model_exists_error(directory, "with another --search")
        for info in (candidate[member] for candidate in candidates):
            if info.search and info.search["selected"] == stored_search["selected"]:
                infos[member] = replace(info, search=stored_search)
    return infos


def _check_settings(info: ModelInfo, study: Study) -> None:
    min_batch_size = max(target.min_batch_size for target in study.targets)
    if (batch_size := info.training.get("batch", min_batch_size)) < min_batch_size:
        raise UsageError(
            "survival training compares the patients within a batch, so it needs "
            f"--set batch={min_batch_size} or more, got {batch_size}"
        )
    has_classes = any(isinstance(target, ClassTarget) for target in study.targets)
    if info.settings.get("instance_loss") and not has_classes:
        raise UsageError(
            f"the instance loss of --arch {info.architecture} needs a class target; add "
            "--label-column, or train without it, with --set instance_loss=0"
        )
    if info.per == "patient" and info.recipe.has_selection:
        raise UsageError(
            "--per patient uses all tiles, so it cannot be combined with tile selection"
        )


def _resolve_tile_selection(
    spec: ArchitectureSpec, study: Study, source: SourceArtifact | None
) -> tuple[SelectionRecipe, Model | None]:
    """Return the tile selection recipe, and the screen (the model that scores the tiles).

    The screen is None if the selection needs no model, or if this run will train the screen.
    """
    stage, screen_path = study.stages.stage, study.stages.screen_model
    if stage == "screen":
        if study.request.selection:
            raise UsageError("--stage screen uses every tile; remove the selection options")
        return ALL_TILES, None
    input_recipe = source.inherited_recipe if source else Recipe()
    default = SelectionRecipe() if spec.screen_architecture or screen_path else ALL_TILES
    input_selection = input_recipe.selection if input_recipe.has_selection else None
    selection = resolve_selection(study.request, input_selection or default)
    follows_paper = study.uses_paper_settings and spec.screen_architecture
    if follows_paper and selection.needs_model and not input_selection:
        selection = resolve_selection(study.request, PAPER_SELECTION)
    if input_recipe.imported and selection != ALL_TILES:
        raise UsageError("tiles cannot be selected from another tool's features")
    if not selection.needs_model:
        if screen_path:
            raise UsageError(f"--method {selection.method} uses no model; remove --screen-model")
        return replace(selection, model=None), None
    if not screen_path and source and selection.model:
        recorded_path = source.path.parent / source.header.provenance.get(SCREEN_DIRECTORY_KEY, "")
        screen_path = recorded_path if (recorded_path / MODEL_INFO_FILE).is_file() else None
    if screen_path:
        return bind_screen(selection, Model.open(screen_path))
    check_option(
        bool(spec.screen_architecture) and stage == "both" and not selection.model,
        "the tiles are selected by a model's attention; name that model with --screen-model",
    )
    return selection, None


def _resolve_recipe_and_scales(
    arch: str,
    pipeline: Pipeline,
    input_recipe: Recipe,
    screen: Model | None,
    requested_scales: Sequence[float],
) -> tuple[Recipe, list[float]]:
    """Return the recipe that every slide must match, and the scales (mpp) that the model reads."""
    spec = get_architecture(arch)
    if imported := input_recipe.imported:
        if requested_scales:
            raise UsageError(
                "--scale does not apply to another tool's features; give only the directories of "
                "the scales that you want"
            )
        if spec.input_type == "pixels":
            raise UsageError(f"--arch {arch} reads pixels, so it needs the slides")
        imported = copy.replace(imported, scales=imported.scales[: spec.scale_count])
        return Recipe(imported=imported), []
    screen_recipe = (
        Recipe(screen.info.recipe.mask, screen.info.recipe.tiling) if screen else Recipe()
    )
    preset = pipeline.default_recipe.tiling or PRESETS[spec.preset]
    default = Recipe(tiling=replace(preset, scales=tuple(requested_scales) or preset.scales))
    inherited_recipe = merge_recipes({}, screen_recipe, input_recipe, default)
    recipe = pipeline.get_output_recipe(TRAINERS[spec.input_type].artifact_kind, inherited_recipe)
    if conflicts := "; ".join(recipe.find_differences(screen_recipe)):
        raise UsageError(f"the options contradict the screening model's settings ({conflicts})")
    assert recipe.tiling is not None
    tile_scales = recipe.tiling.scales
    default_scales = (tile_scales[0], tile_scales[-1])[: spec.scale_count]
    scales = normalize_scales(requested_scales or default_scales)
    if not set(scales) <= set(tile_scales):
        raise UsageError(
            f"--scale must be among the tiles' scales: {format_value(tile_scales)} mpp"
        )
    check_scale_count(arch, len(scales), f"it would be given tiles at {format_value(scales)} mpp")
    tiling = recipe.tiling if screen else recipe.tiling.restrict_scales(scales)
    return replace(recipe, tiling=tiling), list(scales)
