"""`wsitool explore`: embed each slide as a vector, plot the cohort, and check for batch effects."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import polars as pl

from wsitool.api.outputs import COLUMNS_TABLE, SLIDES_TABLE
from wsitool.api.wrapper import build_pipeline, wrap_command
from wsitool.artifacts.index_page import INDEX_FILE
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.records import compute_digest, to_json
from wsitool.artifacts.tables import write_table
from wsitool.errors import SetupError
from wsitool.exploration.analysis import analyze_cohort, find_similar_slides, resolve_slide_id
from wsitool.exploration.bags import BagReader
from wsitool.exploration.metadata import SlideMetadata
from wsitool.exploration.page import write_exploration_page
from wsitool.exploration.vectors import build_pooling, compute_cohort_vectors
from wsitool.inference.model import Model
from wsitool.inference.slide_predictor import open_model_for_prediction
from wsitool.options import commands
from wsitool.pipeline.cohort_consistency import warn_about_mixed_features
from wsitool.pipeline.earlier_results import read_cached_recipes, read_input_recipes
from wsitool.pipeline.inputs import SlideFiles, find_slides, index_input_slides, iterate_paths
from wsitool.pipeline.region_splitting import split_cohort_slides
from wsitool.pipeline.runner import Run, update_artifacts
from wsitool.pipeline.steps.embed import EmbedStep
from wsitool.training.input_cache import gather_artifacts
from wsitool.utils.files import check_output_directory

log = logging.getLogger(__name__)


@dataclass(repr=False)
class Exploration(Run):
    """The result of `explore`.

    `table` is the content of `slides.parquet` or, with `--like`, the most similar slides. `columns`
    is the content of `columns.parquet`.
    """

    table: pl.DataFrame = field(default_factory=pl.DataFrame)
    columns: pl.DataFrame = field(default_factory=pl.DataFrame)
    files: list[Path] = field(default_factory=list)  # the files that were written

    def build_repr_content(self) -> tuple[str, pl.DataFrame]:
        return self.status_summary, self.table


@wrap_command(commands.Explore)
def explore(options: commands.Explore) -> Exploration:
    if options.like is None:
        check_output_directory(options.out)
    model = open_model_for_prediction(options.model) if options.model else None
    slides = list(find_slides(list(iterate_paths(options.inputs)), Kind.ATTENTION))
    pipeline = build_pipeline(options)
    model_pipeline = pipeline.with_model_recipe(model.info.recipe) if model else pipeline
    inputs = split_cohort_slides(
        {files.id: files for files in slides}, model_pipeline, options.work_dir
    )
    ids, slides = list(inputs), list(inputs.values())
    query_id = None if options.like is None else resolve_slide_id(str(options.like), ids)
    metadata = SlideMetadata(options.labels, options.by, index_input_slides(inputs))
    pipeline.validate_slide_ids({files.whole_slide_id for files in slides})
    selected_ids = metadata.selected_ids | {query_id}
    slides = [files for files in slides if files.id in selected_ids]
    if not model:
        recipes = read_input_recipes(slides) + read_cached_recipes(options.work_dir, set(ids))
        pipeline = pipeline.with_earlier_recipes(recipes)
    reader = BagReader(slides, pipeline, model, options.scale)
    pool_bag = build_pooling(model, options.execution.device)
    bags = reader.read_or_embed_bags(partial(_embed_slides, reader, model, options.work_dir))
    cohort = compute_cohort_vectors(bags, len(reader), pool_bag, options.seed)
    warn_about_mixed_features(reader.list_headers())
    columns, failures = metadata.get_columns(cohort.slide_ids), reader.failures
    result = Exploration(dict.fromkeys(cohort.slide_ids, options.out / SLIDES_TABLE), failures)
    if query_id is not None:
        if query_id in failures:
            raise SetupError(f"{query_id} cannot be compared: {failures[query_id]}")
        result.table = find_similar_slides(query_id, cohort, columns, options.neighbours)
        return result.check_failures(options.execution.allow_failures)

    analysis = analyze_cohort(reader, cohort, columns, options)
    result.table, result.columns = analysis.to_slide_table(), analysis.to_column_table()
    model_id = model.info.id if model else None
    header = {"recipe": reader.pipeline.required_recipe, "scales": reader.scales, "model": model_id}
    header |= {"map": analysis.projection_method, "seed": options.seed, "failures": failures}
    write_table(options.out / SLIDES_TABLE, result.table, header)
    write_table(options.out / COLUMNS_TABLE, result.columns)
    write_exploration_page(options.out, analysis, model_id, failures)
    result.files = [options.out / name for name in (SLIDES_TABLE, COLUMNS_TABLE, INDEX_FILE)]
    log.info("explored %d slides; open %s", len(cohort.slide_ids), options.out / INDEX_FILE)
    return result.check_failures(options.execution.allow_failures)


def _embed_slides(
    reader: BagReader, model: Model | None, work_dir: Path, slides: Sequence[SlideFiles]
) -> Mapping[str, Path]:
    """Compute the features of `slides` under `work_dir`, and return their paths by slide ID."""
    pipeline = reader.pipeline
    check_output_directory(work_dir, "--work-dir")
    if model:
        info, screen = model.info, model.screen
        sources = gather_artifacts(slides, pipeline, info, screen, Kind.FEATURES, work_dir)
        return {slide_id: source.path for slide_id, source in sources.items()}
    digest = compute_digest(to_json((pipeline.required_recipe, pipeline.cache_key)), 8)
    step = EmbedStep(pipeline, work_dir / f"features-{digest}", False)
    run = update_artifacts(step, slides)
    reader.failures.update(run.failures)
    return run.artifacts
