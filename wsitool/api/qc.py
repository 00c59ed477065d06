"""The `qc` command: quality metrics per slide, and a table and page sorted worst first."""

import logging
from dataclasses import dataclass, field
from functools import partial

import polars as pl

from wsitool.api.wrapper import build_pipeline, wrap_command
from wsitool.artifacts.index_page import INDEX_FILE
from wsitool.artifacts.kinds import ARTIFACT_SUFFIXES, Kind
from wsitool.artifacts.tables import read_table
from wsitool.options import commands
from wsitool.pipeline.inputs import find_slides
from wsitool.pipeline.runner import Run, run_step
from wsitool.pipeline.summary import update_summary
from wsitool.quality.record import QUALITY_TABLE_NAME
from wsitool.quality.step import QcStep, write_quality_summary
from wsitool.utils.parallel import get_slide_concurrency

log = logging.getLogger(__name__)


@dataclass(repr=False)
class QualityReport(Run):
    table: pl.DataFrame = field(default_factory=pl.DataFrame)  # the content of `qc.parquet`

    def build_repr_content(self) -> tuple[str, pl.DataFrame]:
        if self.table.is_empty():
            return super().build_repr_content()
        return self.status_summary, self.table.select("slide_id", "score", "concerns", "failure")


@wrap_command(commands.Qc)
def qc(options: commands.Qc) -> QualityReport:
    directory, execution = options.out, options.execution
    slides = find_slides(options.inputs, Kind.MASK, directory)
    step = QcStep(build_pipeline(options), directory, options.force)
    report = QualityReport(**vars(run_step(step, slides, get_slide_concurrency(execution.workers))))
    if options.summary:
        write_summary = partial(write_quality_summary, directory)
        update_summary(directory, Kind.QC, ARTIFACT_SUFFIXES[Kind.QC], write_summary)
        report.table = table = read_table(directory / QUALITY_TABLE_NAME)
        flagged_count, page_path = (table["score"] > 0).sum(), directory / INDEX_FILE
        log.info("%d of %d slides need a look; open %s", flagged_count, len(table), page_path)
    return report.check_failures(execution.allow_failures)
