"""Fixtures that shorten plotting, for tests that do not examine the plotted pixels."""

from contextlib import contextmanager
from unittest import mock

import pytest

from wsitool.evaluation.report import figures, page, plotting, results
from wsitool.heatmaps import figure


@contextmanager
def shrink_figures():
    """Reduce the pixel count of heatmap PNGs and of the report's PNGs."""
    with (
        mock.patch.multiple(figure, PANEL_SIZE=400, THUMBNAIL_SIZE=48, MIN_WIDTH=700),
        mock.patch.object(plotting, "DPI", 30),
    ):
        yield


@pytest.fixture
def small_figures():
    with shrink_figures():
        yield


@pytest.fixture
def skip_figures(monkeypatch):
    """Write the report without figures, which take most of the time of a small evaluation."""
    placeholder = plotting.SavedFigure("training", "", 1, "")
    monkeypatch.setattr(results.TargetSection, "draw_figures", lambda *_: [])
    monkeypatch.setattr(figures, "draw_training_curves", lambda _: None)
    monkeypatch.setattr(plotting, "save_figure", lambda *_: placeholder)


@pytest.fixture
def skip_report(monkeypatch):
    """Make `evaluate` write only its tables."""
    monkeypatch.setattr(page, "write_report", lambda *_, **__: None)
