"""`load_tile_features`, with an encoder whose features are a tile's coordinates."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsitool.artifacts.tensors import Features
from wsitool.errors import InputError
from wsitool.pipeline.tile_features import load_tile_features
from wsitool.pipeline.tile_reader import check_damaged_fraction
from wsitool.recipes import Recipe, TilingRecipe
from wsitool.tissue.grid import TileGrid

GRID = TileGrid(0.5, 10, 10 * np.indices((6, 7)).reshape(2, -1).T[:, ::-1], np.ones(42, np.float32))


class CoordinatePipeline:
    required_recipe = Recipe()

    def __init__(self, damaged_tile=(-1, -1)):
        self.damaged_tile, self.encoded_tiles = damaged_tile, []
        self.slide = SimpleNamespace(cache={}, stored_features=(), tiling=TilingRecipe())

    def encode_tiles(self, _, grids):
        (grid,) = grids
        self.encoded_tiles += grid.coordinates.tolist()
        is_intact = (grid.coordinates != self.damaged_tile).any(1)
        check_damaged_fraction((~is_intact).mean(), "a damaged tile")
        return [Features(grid.select_tiles(is_intact), np.float32(grid.coordinates[is_intact]))]

    def get_provenance(self, _):
        return {}

    def load_tiles(self, indices):
        return load_tile_features(self, self.slide, [GRID.select_tiles(sorted(indices))])[0]


@given(st.lists(st.sets(st.integers(0, 41), min_size=1), min_size=1, max_size=4))
def test_overlapping_selections_encode_each_tile_once(selections):
    pipeline = CoordinatePipeline()
    for indices in selections:
        grid, values = pipeline.load_tiles(indices)
        assert (
            values.tolist()
            == grid.coordinates.tolist()
            == GRID.coordinates[sorted(indices)].tolist()
        )
    assert len(pipeline.encoded_tiles) == len(set().union(*selections))


def test_damage_limit_applies_to_whole_selection():
    pipeline = CoordinatePipeline(damaged_tile=(0, 0))
    pipeline.load_tiles(range(1, 30))
    assert pipeline.load_tiles(range(30)).values.tolist() == GRID.coordinates[1:30].tolist()
    with pytest.raises(InputError, match="cannot be decoded"):
        pipeline.load_tiles(range(10))
