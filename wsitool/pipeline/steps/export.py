"""The step of `embed --export h5`, which writes new or existing features as HDF5 files."""

from pathlib import Path

import numpy as np

from wsitool.artifacts.external_features import read_scales, write_h5
from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.ownership import check_outputs, is_listed
from wsitool.artifacts.tensors import Features, read_features
from wsitool.errors import InputError
from wsitool.pipeline import staleness
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.step import PreparedSlide, SlideResult, StepOutput
from wsitool.pipeline.steps.embed import EXPORT_DIRECTORY, EmbedStep


class ExportStep(EmbedStep):
    """Embeds and exports a slide. If the slide's input is a feature file, only exports that."""

    def should_use_gpu(self, files: SlideFiles) -> bool:
        return Kind.FEATURES not in files.paths

    def list_outputs(self, files: SlideFiles) -> list[Path]:
        exports = self._find_exports(files.id)
        # Opening the slide is slow, so do it only if an export is not in wsitool's manifest.
        if not all(map(is_listed, exports)):
            scales = self.pipeline.open_slide(files).tiling.scales
            exports = [self._get_export_path(files.id, mpp) for mpp in scales]
        return exports if Kind.FEATURES in files.paths else [self.get_output_path(files), *exports]

    def finalize_outputs(self, path: Path, header: Header) -> list[Path]:
        for mpp in header.recipe.tiling.scales if header.recipe.tiling else ():
            export = self._get_export_path(header.slide.id, mpp)
            if not staleness.is_complete_file(export):
                write_h5(export, header, *read_features(path, header, [mpp]))
            elif not is_listed(export):  # raise if another program wrote the file at this path
                check_outputs([export])
        return [path]

    def get_cached_result(self, files: SlideFiles) -> StepOutput | None:
        return None if Kind.FEATURES in files.paths else super().get_cached_result(files)

    def prepare(self, files: SlideFiles) -> PreparedSlide | SlideResult:
        if Kind.FEATURES not in files.paths:
            return super().prepare(files)
        try:
            return self._export_input(files)
        except Exception as error:
            return self._make_failure(files, error)

    def _export_input(self, files: SlideFiles) -> StepOutput:
        """Export the feature file of `files`, without reading the slide or loading the encoder."""
        if files.external_paths:
            raise InputError(f"{files.external_paths[0]} is already in another tool's format")
        slide = self.pipeline.open_slide(files)
        header, output_path = slide.source.header, self.get_output_path(files)
        # `finalize_outputs` assumes that a directory's exports were made from its feature files.
        existing = staleness.try_read_header(output_path)
        if existing and (reason := staleness.get_stale_reason(existing, header)):
            raise staleness.OverwriteRefusedError(
                f"{output_path} differs from {slide.source.path} ({reason}); choose another -o"
            )
        scales = slide.source.load_features(slide.tiling.scales)
        exports = {self._get_export_path(files.id, scale.grid.mpp): scale for scale in scales}
        pending = [path for path in exports if self.force or not _is_exported(path, exports[path])]
        for path in pending:
            write_h5(path, header, exports[path])
        return StepOutput(list(exports), was_up_to_date=not pending)

    def _get_export_path(self, slide_id: str, mpp: float) -> Path:
        return self.output_directory / EXPORT_DIRECTORY.format(mpp=f"{mpp:g}") / f"{slide_id}.h5"


def _is_exported(path: Path, features: Features) -> bool:
    """Return whether `path` has `features`. Raise OverwriteRefusedError if it has others."""
    if not staleness.is_complete_file(path):
        return False
    if not np.array_equal(read_scales([path], 1)[0].values, features.values):
        hint = "choose another -o, or replace it with --force"
        raise staleness.OverwriteRefusedError(f"{path} has other features; {hint}")
    return True
