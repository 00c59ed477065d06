"""The mask step, and the base class of steps that write a preview."""

from pathlib import Path

from PIL.Image import Image

from wsitool.artifacts.files import write_image
from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.ownership import delete_output
from wsitool.artifacts.tensors import write_mask
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.region_overview import get_overview_path, report_regions
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.staleness import is_complete_file
from wsitool.pipeline.step import Step
from wsitool.tissue.preview import draw_mask_preview


class StepWithPreview(Step):
    """A step whose artifact has a PNG preview beside it."""

    def list_outputs(self, files: SlideFiles) -> list[Path]:
        return [path := self.get_output_path(files), path.with_suffix(".png")]

    def find_missing_outputs(self, path: Path, existing: Header) -> str | None:
        has_preview = is_complete_file(path.with_suffix(".png"))
        return None if has_preview else "its preview is missing or damaged"

    def write_preview(self, path: Path, image: Image) -> None:
        """Write the preview of the artifact that is about to be written to `path`."""
        delete_output(path)  # an old artifact must never be left beside a new preview
        write_image(path.with_suffix(".png"), image, "png", compress_level=1)


class MaskStep(StepWithPreview):
    """Writes one mask per slide. With --split-regions, later steps split the slide by that mask."""

    name, kind = "mask", Kind.MASK

    def list_outputs(self, files: SlideFiles) -> list[Path]:
        overview_paths = [get_overview_path(self.output_directory, files.id)]
        return super().list_outputs(files) + (
            overview_paths if self.pipeline.splits_regions else []
        )

    def find_missing_outputs(self, path: Path, existing: Header) -> str | None:
        was_split = bool(existing.recipe.mask and existing.recipe.mask.split_regions)
        if was_split != self.pipeline.splits_regions:
            return f"it was made {'with' if was_split else 'without'} --split-regions"
        if was_split and not is_complete_file(get_overview_path(path.parent, existing.slide.id)):
            return "the overview of its regions is missing or damaged"
        return super().find_missing_outputs(path, existing)

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        mask, (_, window) = slide.compute_mask(), slide.mask_frame
        self.write_preview(path, draw_mask_preview(slide.overview, mask[window]))
        if self.pipeline.splits_regions:
            report_regions(slide, path.parent)
        else:
            delete_output(get_overview_path(path.parent, header.slide.id))
        write_mask(path, header, mask)
