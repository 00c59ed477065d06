"""Validate the options of `train`, and build its `Study` from the inputs and the label table."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from wsitool.artifacts.kinds import Kind
from wsitool.cohort.labels import check_covariates_match
from wsitool.cohort.splits import SplitConfig
from wsitool.errors import check_option
from wsitool.inference.model import resolve_model_path
from wsitool.models.registry import ArchitectureSpec, check_scale_count
from wsitool.options.commands import Train
from wsitool.pipeline import earlier_results
from wsitool.pipeline.inputs import SlideFiles, collect_slides_by_id, index_input_slides
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.region_splitting import split_cohort_slides
from wsitool.recipes import Recipe
from wsitool.targets.registry import Targets
from wsitool.training.overrides import apply_overrides
from wsitool.training.plan import get_default_settings
from wsitool.training.study import Study, match_rows_to_inputs, read_labeled_rows
from wsitool.training.variants import find_model_directories


def check_architecture_options(
    options: Train, specs: Collection[ArchitectureSpec], settings: Mapping[str, object]
) -> None:
    """Raise a `UsageError` for a setting or an option that none of the architectures accepts."""
    reads_pixels = [spec.input_type == "pixels" for spec in specs]
    apply_overrides(settings, *(group for spec in specs for group in get_default_settings(spec)))
    request = options.build_request()
    check_option(
        any(reads_pixels) or not (options.stages.backbone or options.stages.pretrain),
        "--backbone and --pretrain are for architectures that read pixels, such as two-stage",
    )
    check_option(
        not all(reads_pixels) or not request.encoder,
        "this architecture reads pixels: give --backbone, not --encoder",
    )
    check_option(
        not request.concatenate or not (all(reads_pixels) or request.encoder),
        "--concatenate joins directories of features, so it cannot be combined with --encoder or "
        "with an architecture that reads pixels",
    )


def build_study(options: Train, specs: Mapping[str, ArchitectureSpec], pipeline: Pipeline) -> Study:
    """Match the label table to the inputs, and validate both for the architectures in `specs`."""
    table, split_config = options.labels, _build_split_config(options, specs.values())
    scale_count = max(spec.scale_count for spec in specs.values())
    reads_features = any(spec.input_type == "features" for spec in specs.values())
    first_unusable_kind = Kind.ATTENTION if reads_features else Kind.FEATURES
    slides = collect_slides_by_id(options.inputs, first_unusable_kind)
    slides = split_cohort_slides(slides, pipeline, options.work_dir)
    available_ids = slides if options.allow_missing else None
    rows, exclusions, targets = read_labeled_rows(
        table,
        Targets.from_options(table),
        options.covariate,
        split_config,
        available_ids,
        index_input_slides(slides),
    )
    if options.per == "patient":
        check_covariates_match(rows, options.covariate)
    pipeline.external_scale_count = scale_count
    scale_counts = [
        len({path.parent for path in files.external_paths}) for files in slides.values()
    ]
    if max(scale_counts, default=0) == 1:
        for name in specs:
            check_scale_count(name, 1, "these features have only one (each scale is a directory)")
    for files in slides.values():
        pipeline.validate_inputs(files)
    pipeline.validate_slide_ids({files.whole_slide_id for files in slides.values()})
    rows, exclusions = match_rows_to_inputs(rows, exclusions, slides, options.allow_missing)
    return Study(
        inputs={row.slide: slides[row.slide] for row in rows},
        rows=rows,
        split_config=split_config,
        exclusion_reasons=exclusions,
        targets=targets.with_positive_class(options.positive, options.sensitivity),
        table=table,
        covariates=options.covariate,
        per=options.per,
        init=options.init,
        scales=options.scales,
        external_scale_count=scale_count,
        seed=options.seed,
        work_dir=options.work_dir,
        force=options.force,
        stages=options.stages,
        request=options.build_request(),
        execution=replace(options.execution, shard=None),
        progress=options.progress,
        uses_paper_settings=options.paper,
        earlier_recipes=_read_earlier_recipes(options, slides) if pipeline.encoder.name else (),
    )


def _read_earlier_recipes(options: Train, slides: Mapping[str, SlideFiles]) -> list[Recipe]:
    """Return the recipes of the inputs, the earlier models and the cached features, in order."""
    models = sorted(find_model_directories(options.out))
    if options.init:
        models.append(Path(resolve_model_path(options.init)))
    return [
        *earlier_results.read_input_recipes(slides.values()),
        *earlier_results.read_model_recipes(models),
        *earlier_results.read_cached_recipes(options.work_dir, slides),
    ]


def _build_split_config(options: Train, specs: Collection[ArchitectureSpec]) -> SplitConfig:
    if (val_fraction := options.val_fraction) is None:
        val_fraction = max(spec.val_fraction for spec in specs)
    held_out_options = val_fraction, options.test_fraction, options.folds, options.group_column
    config = SplitConfig(*held_out_options, options.ensemble, options.seed)
    if options.splits_from is None:
        return config
    names = "folds", "group_column", "test_fraction", "val_fraction"
    flags = [f"--{name.replace('_', '-')}" for name in names if getattr(options, name) is not None]
    check_option(not flags, f"--splits-from decides the splits; remove {', '.join(flags)}")
    return config.with_splits_from(options.splits_from)
