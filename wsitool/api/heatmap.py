"""`wsitool heatmap`: render attention tables, computing them first if necessary."""

import logging
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from wsitool.api.wrapper import build_pipeline, wrap_command
from wsitool.artifacts.failures import Failure
from wsitool.artifacts.header import Header
from wsitool.artifacts.index_page import INDEX_FILE
from wsitool.artifacts.kinds import HEATMAP_SUFFIXES, Kind
from wsitool.artifacts.ownership import check_outputs
from wsitool.errors import check_option
from wsitool.heatmaps import slide_list
from wsitool.heatmaps.colormaps import resolve_colormap_name
from wsitool.inference.heatmap_step import HeatmapStep
from wsitool.inference.model import resolve_model_path
from wsitool.options import commands
from wsitool.pipeline.inputs import find_slides
from wsitool.pipeline.runner import Run, run_step
from wsitool.pipeline.summary import update_summary
from wsitool.recipes import is_plausible_mpp

log = logging.getLogger(__name__)

FORMAT_ALIASES = {"tif": "tiff", "ome.tif": "tiff", "ome-tiff": "tiff", "json": "geojson"}
PAGE_SUFFIX = HEATMAP_SUFFIXES["html"]


@wrap_command(commands.Heatmap)
def heatmap(options: commands.Heatmap) -> Run:
    formats, mpp, directory = _parse_formats(options.formats), options.tiff_mpp, options.out
    if mpp is not None:
        check_option(is_plausible_mpp(mpp), f"--tiff-mpp takes µm per pixel, such as 2, not {mpp}")
        check_option("tiff" in formats, "--tiff-mpp needs --as tiff")
    slides, lesions = find_slides(options.inputs, Kind.HEATMAP, directory), None
    if options.annotations:
        from wsitool.artifacts.lesions import LesionReader

        lesions = LesionReader(options.annotations)
    pipeline, cmap = build_pipeline(options), resolve_colormap_name(options.cmap)
    model_path = Path(resolve_model_path(options.model)) if options.model else None
    step = HeatmapStep(
        pipeline, directory, options.force, model_path, formats, options.choice, cmap, mpp, lesions
    )
    if options.summary and "html" in formats:
        check_outputs([directory / INDEX_FILE])
    run = run_step(step, slides)
    if options.summary and ("html" in formats or (directory / INDEX_FILE).exists()):
        update_summary(directory, Kind.HEATMAP, PAGE_SUFFIX, partial(_write_index, directory))
        log.info("the pages are listed in %s", directory / INDEX_FILE)
    return run.check_failures(options.execution.allow_failures)


def _parse_formats(values: Sequence[str]) -> list[str]:
    """Return the formats that the `--as` values name, in the order of HEATMAP_SUFFIXES."""
    names = re.findall(r"[^\s,]+", ",".join(values).lower())
    formats = {FORMAT_ALIASES.get(name, name) for name in names}
    message = f"--as takes one or more of {', '.join(HEATMAP_SUFFIXES)}, not {','.join(names)!r}"
    check_option(bool(formats) and formats <= HEATMAP_SUFFIXES.keys(), message)
    return [name for name in HEATMAP_SUFFIXES if name in formats]


def _write_index(directory: Path, headers: list[Header], failures: list[Failure]) -> None:
    entries = []
    for header in headers:
        link = slide_list.quote_filename(header.slide.id + PAGE_SUFFIX)
        entries.append(slide_list.SlideListEntry(header.slide.id, link, header))
    content = slide_list.render_slide_list("Heatmaps", entries, failures)
    slide_list.write_slide_list(directory, content)
