"""Rasterization of tiles, and the content of the PNG figure."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.planted import LESION, write_lesion_prediction
from wsitool.artifacts.header import read_header
from wsitool.heatmaps.attention_map import AttentionMap
from wsitool.heatmaps.figure import draw_figure
from wsitool.heatmaps.renderer import HeatmapRenderer, rasterize_tiles
from wsitool.options.groups import MapChoice
from wsitool.slides.slide import Slide


@pytest.fixture(scope="module")
def figure(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("figure"))
        header = read_header(path := write_lesion_prediction(offset=(700, 300)))
        attention_map = AttentionMap.from_table(pl.read_parquet(path), header, MapChoice())
        with Slide(header.slide.path) as slide:
            return draw_figure(HeatmapRenderer(slide, header, attention_map, "viridis"))


@given(st.lists(st.tuples(st.integers(-9, 30), st.integers(-9, 20), st.floats(0, 1)), max_size=30))
def test_rasterized_pixel_is_mean_of_covering_tiles(tiles):
    x, y, values = np.reshape(tiles, (-1, 3)).T
    boxes = np.stack([x, y, x + 7, y + 7], axis=1).astype(int)
    rows, columns = np.mgrid[:15, :25][..., None]
    is_covered = (x <= columns) & (columns < x + 7) & (y <= rows) & (rows < y + 7)
    counts = is_covered.sum(2)
    expected = np.where(counts, 1 + 254 * (is_covered @ values) / counts.clip(1), 0)
    np.testing.assert_allclose(rasterize_tiles(boxes, values, (25, 15)), expected, 0, 0.51)


@pytest.mark.slow
def test_figure_scale_bar_matches_lesion_width(figure):
    slide_axes = figure.axes[0]
    lesion_width = (np.asarray(slide_axes.images[0].get_array())[..., 0] < 110).any(0).sum()
    (scale_bar,) = slide_axes.artists
    assert scale_bar.txt_label.get_text() == "200 µm"
    bar_width = scale_bar.size_bar.get_children()[0].get_width()
    assert bar_width == pytest.approx(lesion_width * 200 / (0.5 * LESION[2]), rel=0.02)


@pytest.mark.slow
def test_figure_title_shows_prediction(figure):
    assert "Prediction: cancer" in [text.get_text() for text in figure.texts]


@pytest.mark.slow
def test_figure_shows_eight_top_tiles_starting_with_lesion(figure):
    thumbnails = figure.axes[3:]  # after the two panels and the colorbar
    assert len(thumbnails) == 8
    lesion_color = 70, 40, 140
    assert (thumbnails[0].images[0].get_array() == lesion_color).all()
