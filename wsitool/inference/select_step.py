"""The select step, which writes a table of the selected tiles and a preview."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.tables import SCREEN_DIRECTORY_KEY, build_tile_table, write_table
from wsitool.heatmaps.viewport import draw_selection_preview
from wsitool.inference.model import Model
from wsitool.inference.selector import TileSelector
from wsitool.inference.slide_predictor import aggregate_predictions
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.steps.mask import StepWithPreview


@dataclass
class SelectStep(StepWithPreview):
    name, kind = "select", Kind.TILES

    selector: TileSelector
    screen: Model | None

    def should_use_gpu(self, files: SlideFiles) -> bool:
        return self.screen is not None

    def make_header(self, slide: SlideData) -> Header:
        header = super().make_header(slide)
        return replace(header, recipe=replace(header.recipe, selection=self.selector.recipe))

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        image = slide.image  # opened first, so that a missing slide file fails before screening
        maps, screen_output = self.selector.select_tiles(slide)
        rows = build_tile_table(maps)
        finest_rows = rows.drop_nulls("attention").filter(pl.col("mpp") == pl.col("mpp").min())
        self.write_preview(path, draw_selection_preview(image, finest_rows))
        if self.screen and screen_output:
            screen_directory = os.path.relpath(self.screen.directory, self.output_directory)
            provenance = {SCREEN_DIRECTORY_KEY: screen_directory}
            prediction = aggregate_predictions(screen_output, self.screen.targets, {})
            header = replace(header, provenance=provenance, prediction=prediction)
        write_table(path, rows.filter("selected").drop("selected"), header)
