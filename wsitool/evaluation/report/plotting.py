"""The size, style and colors that all figures share, and the saving of figures."""

import base64
import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wsitool.artifacts.files import write_bytes
from wsitool.artifacts.ownership import check_outputs, delete_output
from wsitool.targets.base import Floats

COLUMN_WIDTH, PAGE_WIDTH = 3.5, 7.2  # inches: one and two journal columns
LEGEND_COLUMN_WIDTH, LEGEND_ROW_HEIGHT = 1.7, 0.16  # inches
DPI = 300
# The file stems of the figures for each kind of target. The key None applies to every kind.
FIGURE_NAMES = {
    "classes": ("roc", "reliability", "confusion"),
    "value": ("agreement",),
    "survival": ("survival", "calibration"),
    None: ("comparison", "training"),
}
FIGURE_FILE_PATTERN = re.compile(rf"({'|'.join(chain(*FIGURE_NAMES.values()))})(-\d+)?\.(png|svg)")
# The Okabe-Ito palette, which color-blind readers can distinguish.
COLORS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
LINE_STYLES = "-", "--", ":", "-."
REFERENCE_LINE_STYLE: dict[str, Any] = {"linestyle": ":", "color": "grey", "linewidth": 0.8}
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.2,
    "text.parse_math": False,  # labels contain user text, in which $ is literal
    "svg.fonttype": "none",  # keeps the text editable
    "svg.hashsalt": "wsitool",
}


class CaptionedFigure(NamedTuple):
    name: str  # the file stem
    figure: Figure
    caption: str


class SavedFigure(NamedTuple):
    """A figure as the page embeds it."""

    name: str  # the file stem
    uri: str  # the SVG as a data URI
    width_inches: float
    caption: str


@contextmanager
def use_report_style() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG still has the text
        yield


def compute_grid(panel_count: int, max_width: float = COLUMN_WIDTH) -> tuple[int, int, float]:
    """Return the row count, column count and panel width (inches) of a grid that fits a page."""
    columns = 2 if panel_count == 4 else min(panel_count, 3)
    return math.ceil(panel_count / columns), columns, min(max_width, PAGE_WIDTH / columns)


def create_panels(
    panel_count: int, aspect_ratio: float = 1.0, max_width: float = COLUMN_WIDTH
) -> tuple[Figure, list[Axes]]:
    """Create a grid of panels, each at most `max_width` inches wide.

    `aspect_ratio` is a panel's height divided by its width.
    """
    rows, columns, width = compute_grid(panel_count, max_width)
    figure = Figure((columns * width, rows * width * aspect_ratio), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panel_count)]


def get_line_style(index: int) -> dict[str, Any]:
    """Return the `Axes.plot` keywords of line `index`. The style changes when colors repeat."""
    cycle, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "linestyle": LINE_STYLES[cycle % len(LINE_STYLES)]}


def shorten_label(text: str, max_length: int = 32) -> str:
    """Remove unprintable characters, and elide the middle of a `text` longer than `max_length`.

    Both ends are kept because similar names usually differ there.
    """
    text = "".join(filter(str.isprintable, text))
    return text if len(text) <= max_length else f"{text[: max_length - 9]}…{text[-8:]}"


def set_title(axes: Axes, text: str) -> None:
    axes.set_title(textwrap.fill(shorten_label(text, 64), 32))


def add_legend(axes: Axes, lines: Iterable[Artist], labels: Iterable[str], location: Any) -> None:
    axes.legend(list(lines), list(labels), loc=location, handlelength=1)


def add_shared_legend(figure: Figure, lines: Mapping[str, Artist]) -> None:
    """Add one legend below all panels, and enlarge `figure` so that the panels keep their size."""
    columns = int(figure.get_figwidth() / LEGEND_COLUMN_WIDTH)
    legend_height = LEGEND_ROW_HEIGHT * math.ceil(len(lines) / columns)
    figure.set_figheight(figure.get_figheight() + legend_height)
    labels = [shorten_label(name, 24) for name in lines]
    figure.legend(lines.values(), labels, loc="outside lower center", ncols=columns)


def compute_band(values: Floats) -> Floats:
    """Compute the pointwise 95% limits [2, points] of `values` [1 + resamples, points].

    Row 0 is the curve of the cohort itself, and is ignored.
    """
    is_defined = np.isfinite(values[1:]).any(0)
    limits = np.full((2, values.shape[1]), np.nan)
    if is_defined.any():
        limits[:, is_defined] = np.nanpercentile(values[1:, is_defined], [2.5, 97.5], axis=0)
    return limits


def check_figure_outputs(output_directory: Path, target_kinds: Sequence[str]) -> None:
    """Run `check_outputs` on every figure path that the report may write.

    `target_kinds` has the kind of each scored target.
    """
    names = {name for kind in (*target_kinds, None) for name in FIGURE_NAMES.get(kind, ())}
    number_suffixes = ["", *(f"-{number}" for number in range(2, len(target_kinds) + 1))]
    check_outputs(
        output_directory / f"{name}{number}.{suffix}"
        for name, number, suffix in product(sorted(names), number_suffixes, ("svg", "png"))
    )


def save_figure(
    captioned_figure: CaptionedFigure, output_directory: Path, result_number: int = 1
) -> SavedFigure:
    """Write SVG and PNG files. A `result_number` above 1 is a name suffix, as in `roc-2.svg`."""
    name, figure, caption = captioned_figure
    name = name if result_number == 1 else f"{name}-{result_number}"
    svg, png = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", dpi=DPI, metadata={"Date": None})
    figure.set_layout_engine(None)  # reuse the SVG's layout; computing it is as slow as drawing
    figure.savefig(png, format="png", dpi=DPI, pil_kwargs={"compress_level": 1})
    write_bytes(output_directory / f"{name}.svg", svg.getvalue())
    write_bytes(output_directory / f"{name}.png", png.getvalue())
    uri = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return SavedFigure(name, uri, figure.get_figwidth(), caption)


def remove_stale_figures(output_directory: Path, current_figures: Iterable[SavedFigure]) -> None:
    """Delete an earlier evaluation's figures, which could be mistaken for current ones."""
    names = {figure.name for figure in current_figures}
    for path in output_directory.iterdir():
        if FIGURE_FILE_PATTERN.fullmatch(path.name) and path.stem not in names:
            delete_output(path)
