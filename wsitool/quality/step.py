"""The pipeline step of `qc`, and the cohort summary that is built from its artifacts."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from wsitool.artifacts.failures import Failure
from wsitool.artifacts.files import write_image
from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.ownership import delete_output
from wsitool.artifacts.tables import write_table
from wsitool.artifacts.tensors import read_signature, write_signature
from wsitool.heatmaps.slide_list import write_slide_list
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.staleness import is_complete_file
from wsitool.pipeline.step import Step
from wsitool.quality.measurement import measure_quality
from wsitool.quality.page import render_quality_page
from wsitool.quality.record import OVERLAY_SUFFIX, QUALITY_TABLE_NAME
from wsitool.quality.scoring import build_quality_table
from wsitool.quality.signature import SIGNATURE_SIZE


class QcStep(Step):
    name, kind = "qc", Kind.QC
    reads_tiles = False

    def make_header(self, slide: SlideData) -> Header:
        return self.pipeline.make_header(slide, Kind.MASK)  # only the mask recipe affects qc

    def list_outputs(self, files: SlideFiles) -> list[Path]:
        return [self.get_output_path(files), self._get_overlay_path(files.id)]

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        quality, signature, overlay = measure_quality(slide)
        delete_output(path)  # an interrupted run must not pair old metrics with a new overlay
        overlay_path = self._get_overlay_path(header.slide.id)
        write_image(overlay_path, overlay, "jpeg", quality=85, subsampling=0)
        write_signature(path, replace(header, provenance={"quality": asdict(quality)}), signature)

    def find_missing_outputs(self, path: Path, existing: Header) -> str | None:
        overlay_path = self._get_overlay_path(existing.slide.id)
        return None if is_complete_file(overlay_path) else "its overlay is missing or damaged"

    def _get_overlay_path(self, slide_id: str) -> Path:
        return self.output_directory / f"{slide_id}{OVERLAY_SUFFIX}"


def write_quality_summary(directory: Path, headers: list[Header], failures: list[Failure]) -> None:
    """Write `qc.parquet` and `index.html` for the slides in `directory`."""
    paths = (Kind.QC.get_path(directory, header.slide.id) for header in headers)
    signatures = np.array([read_signature(path) for path in paths], np.int8)
    signatures = signatures.reshape(-1, SIGNATURE_SIZE, SIGNATURE_SIZE)
    table = build_quality_table(headers, signatures, failures)
    write_table(directory / QUALITY_TABLE_NAME, table)
    write_slide_list(directory, render_quality_page(table))
