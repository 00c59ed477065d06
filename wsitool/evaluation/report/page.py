"""Writing of `evaluation/index.html` and its figure files."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import polars as pl

from wsitool.artifacts.index_page import write_index_page
from wsitool.artifacts.model import HISTORY_FILE
from wsitool.artifacts.prediction_table import get_part_path
from wsitool.evaluation.caveats import Caveat
from wsitool.evaluation.checks import SITE_METHOD
from wsitool.evaluation.estimates import describe_interval_method
from wsitool.evaluation.prediction_sets import PredictionSet
from wsitool.evaluation.report import (
    cohort_tables,
    figures,
    methods,
    plotting,
    results,
    study_design,
)
from wsitool.evaluation.report.calibration_methods import describe_calibration
from wsitool.evaluation.report.formatting import ReportTable, format_architecture_name, format_list
from wsitool.evaluation.report.heatmap_links import HeatmapFinder
from wsitool.evaluation.report.presenters import create_presenter
from wsitool.evaluation.report.sentences import format_sentence, format_sentences
from wsitool.evaluation.scored_sets import ScoredSet
from wsitool.evaluation.tables import CLASS_MAP_UNIT, CheckResults
from wsitool.options.groups import LabelTable
from wsitool.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportInputs:
    """The results and options of one `evaluate` run."""

    seed: int
    sets: Sequence[ScoredSet]
    metrics: pl.DataFrame  # without the checks' rows
    checks: CheckResults
    described_columns: Sequence[str]  # for the table of characteristics
    site_column: str | None  # --site-column, by default the site column of the training run
    caveats: Sequence[Caveat]
    labels: LabelTable
    heatmap_directories: Sequence[Path]


def write_report(output_directory: Path, inputs: ReportInputs) -> None:
    """Write the page and its figures, and delete the figures of an earlier report."""
    sources = {scored_set.source.name: scored_set.source for scored_set in inputs.sets}
    names = _assign_display_names(sources)
    models = {names[key]: source for key, source in sources.items()}
    sections = results.build_target_sections(inputs.sets, names, inputs.metrics, inputs.checks)
    histories = {
        name: history
        for name, source in models.items()
        if (history := source.read_run_table(HISTORY_FILE)) is not None
    }
    section_figures, training_figures = [], []
    with plotting.use_report_style():
        for number, section in enumerate(sections, 1):
            plots = section.draw_figures(inputs.seed)
            section_figures.append(
                [plotting.save_figure(plot, output_directory, number) for plot in plots]
            )
        if histories:
            plot = figures.draw_training_curves(histories)
            training_figures.append(plotting.save_figure(plot, output_directory))
    plotting.remove_stale_figures(output_directory, chain(*section_figures, training_figures))
    heatmaps = HeatmapFinder(inputs.heatmap_directories, output_directory)
    error_tables = [section.tabulate_errors(heatmaps) for section in sections]
    model_infos = {name: source.model for name, source in models.items() if source.model}
    write_index_page(
        output_directory,
        "report.html",
        notice=format_sentences({"research-only": True, "names-cases": any(error_tables)}),
        warnings=_format_caveats(inputs.caveats, names),
        sections=list(zip(sections, section_figures, error_tables, strict=True)),
        site_sentences=_describe_sites(inputs, names),
        footnote=_format_footnote(inputs),
        cohorts=_tabulate_cohorts(inputs, names),
        map_table=_tabulate_maps(inputs, names),
        training_figures=training_figures,
        methods={name: _describe_methods(inputs, source) for name, source in models.items()},
        statistics=" ".join(_describe_statistics(inputs)),
        settings=[methods.tabulate_settings(name, info) for name, info in model_infos.items()],
        seed=inputs.seed,
    )


def _assign_display_names(sources: Mapping[str, PredictionSet]) -> dict[str, str]:
    """Map each set's name to a display name. Set names are paths, which the page must not show."""
    names = {key: _get_display_name(source) for key, source in sources.items()}
    if len(set(names.values())) < len(names):
        names = {key: f"{name} {number}" for number, (key, name) in enumerate(names.items(), 1)}
        log.info("in the report, %s", format_list([f"{key} is {names[key]}" for key in names]))
    return names


def _get_display_name(source: PredictionSet) -> str:
    if source.metadata is None:
        return "model"
    if name := source.run_config.get("name"):
        return str(name)
    architecture = format_architecture_name(source.metadata.model.rpartition("-")[0])
    has_covariates = get_part_path(source.path.parent, "covariates").exists()
    return f"{architecture} with covariates" if has_covariates else architecture


def _merge_sentences(sentences: Iterable[tuple[str, str]], names: Mapping[str, str]) -> list[str]:
    """List each distinct text of `sentences`, which are pairs of a set's name and a text.

    With several models, each text is prefixed with the display names of the models it applies to.
    """
    models_by_text: dict[str, list[str]] = {}
    for key, text in sentences:
        models_by_text.setdefault(text, []).append(names[key])
    if len(names) == 1:
        return list(models_by_text)
    return [f"{format_list(models)}: {text}" for text, models in models_by_text.items()]


def _format_caveats(caveats: Sequence[Caveat], names: Mapping[str, str]) -> list[str]:
    return _merge_sentences(
        ((caveat.predictions or "", caveat.message) for caveat in caveats), names
    )


def _describe_sites(inputs: ReportInputs, names: Mapping[str, str]) -> list[str]:
    if not (column := inputs.site_column):
        return []
    sentences = (
        (scored_set.source.name, text)
        for scored_set in inputs.sets
        if (text := " ".join(study_design.describe_sites(scored_set, column)))
    )
    return _merge_sentences(sentences, names)


def _format_footnote(inputs: ReportInputs) -> str:
    rows = inputs.metrics.filter(pl.col("metric") != "logrank_p").drop_nulls("value")
    has_interval = (rows["low"] < rows["high"]).fill_null(False)
    conditions = {"brackets": True, "no-interval": not has_interval.all()}
    return format_sentences(conditions | {"site-not-checked": not inputs.site_column})


def _describe_methods(inputs: ReportInputs, source: PredictionSet) -> list[str]:
    """Return two paragraphs: the network, then the labels, targets, calibration and splits."""
    if (info := source.model) is None:
        return [format_sentence("no-model")]
    sets = [scored_set for scored_set in inputs.sets if scored_set.source is source]
    options = study_design.get_training_label_options(source)
    sentences = [
        *study_design.describe_label_options(options, "training"),
        *chain(*(create_presenter(scored).describe_method() for scored in sets[0].by_target)),
        *describe_calibration(source, info),
        *study_design.describe_splits(sets),
    ]
    return [methods.describe_model(source, info), " ".join(sentences)]


def _describe_statistics(inputs: ReportInputs) -> Iterator[str]:
    yield from study_design.describe_label_options(vars(inputs.labels), "evaluation")
    scored_targets = chain(*(scored_set.scored_targets.values() for scored_set in inputs.sets))
    yield describe_interval_method(
        is_cross_validated=any(scored.variance_factor > 1 for scored in scored_targets),
        has_comparisons=bool(inputs.checks or inputs.metrics["p_value"].count()),
    )
    if inputs.site_column:
        yield SITE_METHOD
    yield format_sentence("version", version=__version__, seed=inputs.seed)


def _tabulate_cohorts(
    inputs: ReportInputs, names: Mapping[str, str]
) -> dict[str, list[ReportTable]]:
    """Return each distinct pair of cohort tables, keyed by the names of the models sharing it."""
    tables = {
        names[key]: [
            cohort_tables.tabulate_inclusion(scored_set),
            cohort_tables.tabulate_characteristics(scored_set, inputs.described_columns),
        ]
        for key, scored_set in {split.source.name: split for split in inputs.sets}.items()
    }
    return {
        format_list([name for name in tables if tables[name] == pair]): pair
        for pair in tables.values()
    }


def _tabulate_maps(inputs: ReportInputs, names: Mapping[str, str]) -> ReportTable | None:
    titles = {
        split.name: f"{names[split.source.name]} {split.split}".strip() for split in inputs.sets
    }
    groups = inputs.metrics.filter(pl.col("unit").is_in(["maps", CLASS_MAP_UNIT])).group_by(
        "predictions", "against", "unit", maintain_order=True
    )
    columns = {
        (f"{titles[name]} minus {titles[against]}" if against else titles[name])
        + (", tissue classes" if unit == CLASS_MAP_UNIT else ""): rows
        for (name, against, unit), rows in groups
    }
    return results.tabulate_side_by_side(format_sentence("maps"), columns) if columns else None
