"""Reader processes must return exactly the tiles that threads would."""

import logging
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.slide_files import corrupt_tiles, make_tissue_image, write_slide
from wsitool.errors import InputError
from wsitool.options.groups import Execution
from wsitool.pipeline.lazy_encoder import LazyEncoder
from wsitool.pipeline.reader_processes import ReaderProcessPool, get_read_order
from wsitool.pipeline.tile_reader import TileReader, TileReadSpec
from wsitool.slides.slide import Slide
from wsitool.tissue.grid import TileGrid
from wsitool.tissue.stain import StainTransform

pytestmark = pytest.mark.slow

COORDINATES = np.array([(x, y) for y in range(0, 1000, 100) for x in range(0, 1000, 100)])
GRID = TileGrid(0.5, 100, COORDINATES, np.ones(len(COORDINATES), np.float32))
READ_ORDER = get_read_order(GRID)
DARKENING_TRANSFORM = StainTransform(np.eye(3), np.eye(3), np.full(3, -0.2))


@pytest.fixture(scope="module")
def pool():
    return ReaderProcessPool(2)


def make_reader(top=0, corrupt_indices=(), normalizer=None):
    pixels = make_tissue_image(1024, 1024, (0, top, 1024, 800))
    path = corrupt_tiles(write_slide(Path("a.tif"), pixels, compression="jpeg"), corrupt_indices)
    return TileReader(Slide(path), GRID, TileReadSpec(100, 64, 0, "bicubic", normalizer))


def assert_pool_matches_reader(pool, reader):
    tiles, is_intact = np.stack(list(pool.read_tiles(reader, READ_ORDER))), reader.is_intact.copy()
    np.testing.assert_array_equal(tiles, list(map(reader, READ_ORDER)))
    np.testing.assert_array_equal(is_intact, reader.is_intact)


def test_processes_reopen_a_replaced_file(pool):
    for top in (0, 200):
        assert_pool_matches_reader(pool, make_reader(top, normalizer=DARKENING_TRANSFORM))


def test_parent_reads_no_intact_tile(pool, monkeypatch):
    assert_pool_matches_reader(pool, reader := make_reader())
    monkeypatch.setattr(TileReader, "__call__", None)
    assert len(list(pool.read_tiles(reader, READ_ORDER))) == len(READ_ORDER)


def test_damaged_tiles_are_recorded(pool):
    assert_pool_matches_reader(pool, reader := make_reader(corrupt_indices=[9]))
    expected = [[100, 100], [200, 100], [100, 200], [200, 200]]
    assert COORDINATES[~reader.is_intact].tolist() == expected


def test_damage_over_limit_fails_the_slide(pool):
    with pytest.raises(InputError, match="over 5%"):
        list(pool.read_tiles(make_reader(corrupt_indices=range(16)), READ_ORDER))


def start_pool(process_count):
    """Return a new pool and its processes."""
    earlier_children = set(psutil.Process().children())
    pool = ReaderProcessPool(process_count)
    return pool, list(set(psutil.Process().children()) - earlier_children)


def test_reader_process_crash_falls_back_to_threads(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("wsitool"), "handlers", [caplog.handler])
    pool, processes = start_pool(2)
    processes[0].kill()
    assert_pool_matches_reader(pool, make_reader())
    assert "reads tiles has ended" in caplog.text


def test_reader_processes_exit_with_pool():
    pool, (process,) = start_pool(1)
    del pool
    assert not process.is_running()


def test_features_are_returned_in_grid_order(pool, monkeypatch):
    monkeypatch.setattr("wsitool.pipeline.reader_processes.MIN_TILES", len(COORDINATES))
    encoder, reader = LazyEncoder(None, None, None, Execution()), make_reader()
    backend = SimpleNamespace(encode_stream=lambda tiles, *_: np.stack([*map(np.ravel, tiles)]))
    vars(encoder).update(backend=backend, _reader_pool=pool)
    expected = [reader(index).ravel() for index in range(len(COORDINATES))]
    np.testing.assert_array_equal(encoder.encode_tiles(reader, id), expected)


def test_processes_that_decode_differently_are_not_used(monkeypatch):
    pool, read_tile = ReaderProcessPool(1), TileReadSpec.read_tile
    monkeypatch.setattr(TileReadSpec, "read_tile", lambda *arguments: 255 - read_tile(*arguments))
    assert_pool_matches_reader(pool, make_reader())
