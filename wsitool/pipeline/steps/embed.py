"""The embed step, which writes tile features."""

import glob
from dataclasses import replace
from pathlib import Path

from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.ownership import delete_output
from wsitool.artifacts.tensors import write_features
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.step import Step

EXPORT_DIRECTORY = "h5/{mpp}mpp"


class EmbedStep(Step):
    name, kind, is_expensive = "embed", Kind.FEATURES, True

    def should_use_gpu(self, files: SlideFiles) -> bool:
        return True

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        features = self.pipeline.encode_tiles(slide, slide.get_input_grids(slide.tiling.scales))
        for export in self._find_exports(header.slide.id):
            delete_output(export)
        provenance = self.pipeline.get_provenance(slide)
        write_features(path, replace(header, provenance=provenance), features)

    def _find_exports(self, slide_id: str) -> list[Path]:
        pattern = f"{EXPORT_DIRECTORY.format(mpp='*')}/{glob.escape(slide_id)}.h5"
        return list(self.output_directory.glob(pattern))
