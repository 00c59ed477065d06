"""The tile step, which writes a tile table and optionally each tile as a PNG image."""

import re
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from PIL import Image

from wsitool.artifacts.header import Header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.ownership import delete_output, move_outputs
from wsitool.artifacts.tables import TileValues, build_tile_table, write_table
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.step import Step
from wsitool.pipeline.tile_reader import TileReader
from wsitool.tissue.grid import TileGrid
from wsitool.utils.files import add_path_to_errors, remove_orphaned_temp_files, reserve_temp_path
from wsitool.utils.parallel import map_with_prefetch

IMAGE_NAME = "{mpp}mpp/x{x}_y{y}.png"  # relative to the directory `ID.tiles`, beside the table
IMAGE_PATTERN = re.compile(r"x\d+_y\d+\.png")


@dataclass
class TileStep(Step):
    name, kind = "tile", Kind.TILES

    with_images: bool

    def list_outputs(self, files: SlideFiles) -> list[Path]:
        """Return the table's path and, if `with_images`, every existing file named like a tile.

        The images are found by name pattern, because the tile grid is not yet known.
        """
        path = self.get_output_path(files)
        return [path, *(list_tile_images(path) if self.with_images else ())]

    def find_missing_outputs(self, path: Path, existing: Header) -> str | None:
        if self.with_images and existing.provenance.get("images") != len(list_tile_images(path)):
            return "its images are missing"
        return None

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        grids = slide.grids
        # The table is written last, so that an existing table implies that all its images exist.
        for stale_path in (*list_tile_images(path), path):
            delete_output(stale_path)
        if self.with_images:
            grids = self._write_images(slide, path.with_suffix(""))
            image_count = sum(len(grid.coordinates) for grid in grids)
            header = replace(header, provenance={"images": image_count})
        write_table(path, build_tile_table([TileValues(grid, {}) for grid in grids]), header)

    def _write_images(self, slide: SlideData, directory: Path) -> list[TileGrid]:
        """Write each intact tile under `directory`. Return the grids without damaged tiles."""

        def write_tile(reader: TileReader, index: int) -> None:
            (x, y), pixels = reader.grid.coordinates[index], reader(index)
            if reader.is_intact[index]:
                name = IMAGE_NAME.format(mpp=f"{reader.grid.mpp:g}", x=x, y=y)
                staged_paths[directory / name] = staged_path = staging_directory / name
                with add_path_to_errors(directory / name):
                    staged_path.parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(pixels).save(staged_path, compress_level=1)

        tile_count = sum(len(grid.coordinates) for grid in slide.grids)
        worker_count = self.pipeline.worker_count
        intact_grids, staged_paths = [], dict[Path, Path]()
        remove_orphaned_temp_files(directory)
        with (
            reserve_temp_path(directory) as staging_directory,
            self.pipeline.progress.task(slide.info.id, tile_count, "tiles") as advance,
        ):
            for grid in slide.grids:
                reader = slide.make_tile_reader(grid, slide.tiling.size, slide.tiling.size)
                indices = range(len(grid.coordinates))
                results = map_with_prefetch(partial(write_tile, reader), indices, worker_count)
                with closing(results):  # no thread may write after the staging directory is deleted
                    for _ in results:
                        advance(1)
                intact_grids.append(slide.drop_damaged_tiles(grid, reader, reader.is_intact).grid)
            move_outputs(staged_paths)
        return intact_grids


def list_tile_images(table_path: Path) -> list[Path]:
    """List the files of `--images` that belong to the tile table at `table_path`."""
    paths = table_path.with_suffix("").glob(IMAGE_NAME.format(mpp="*", x="*", y="*"))
    return [path for path in paths if IMAGE_PATTERN.fullmatch(path.name)]
