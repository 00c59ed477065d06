"""Normalization of attention values, and selection of the top tiles."""

import numpy as np
import polars as pl
import pytest

from wsitool.heatmaps.attention_map import AttentionMap, normalize_attention


def test_attention_is_normalized_to_unit_range():
    assert normalize_attention(np.array([0.2, 0.3, 0.6])) == pytest.approx([0, 0.25, 1])


def test_constant_attention_is_normalized_to_zero():
    assert normalize_attention(np.full(3, 1 / 3)).tolist() == [0, 0, 0]


def test_top_indices_skip_tiles_that_overlap_higher_tiles():
    tiles = pl.DataFrame({"x": [0, 10, 60, 500], "y": 0, "size": 100, "attention": [4, 3, 1, 2]})
    assert AttentionMap(tiles, "attention", None).top_indices == [0, 3, 2]


def test_default_map_of_screened_model_is_named_after_screen():
    tiles = pl.DataFrame({"attention": [1.0], "final_attention": [1.0]})
    names = [AttentionMap(tiles, column, None).name for column in tiles.columns]
    assert names == ["Screen attention", "Final attention"]
    assert AttentionMap(tiles.drop("final_attention"), "attention", None).name == "Attention"
