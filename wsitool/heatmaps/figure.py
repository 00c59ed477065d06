"""A heatmap as a PNG figure: the prediction, the slide, its map and the top-scoring tiles."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.text import Text
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from PIL import Image

from wsitool.artifacts.header import Header
from wsitool.artifacts.prediction import TargetPrediction
from wsitool.heatmaps import prediction_heading
from wsitool.heatmaps.attention_map import TOP_TILE_COUNT
from wsitool.heatmaps.class_legend import LegendEntry
from wsitool.heatmaps.damage import DAMAGE_NOTE
from wsitool.heatmaps.ground_truth import TRUTH_SETTING
from wsitool.heatmaps.renderer import HeatmapRenderer
from wsitool.heatmaps.tissue_renderer import ClassRenderer
from wsitool.heatmaps.viewport import Viewport

OVERLAY_BOX_COLOR = (255, 255, 255)  # the default blue is hard to see on the map
DPI = 130
MAX_CLASS_COUNT = 5
# Sizes in pixels.
PANEL_SIZE, THUMBNAIL_SIZE, COLORBAR_SIZE = 1300, 300, (600, 24)
GAP, MIN_WIDTH, LEGEND_ROW_HEIGHT = 30, 1100, 28
MIN_LABELED_TILE_SIZE = 36  # a rank label would hide a smaller tile


def write_figure(renderer: HeatmapRenderer, path: Path, metadata: dict[str, str]) -> None:
    figure = draw_figure(renderer)
    figure.savefig(path, format="png", metadata=metadata, pil_kwargs={"compress_level": 3})


def draw_figure(renderer: HeatmapRenderer) -> Figure:
    tiles, bounds = renderer.attention_map.tiles, renderer.header.slide.bounds
    viewport = Viewport.from_tiles(tiles, bounds, PANEL_SIZE)
    width, height = viewport.size
    column_count = 1 if width > 1.5 * height else 2
    layout = _VerticalLayout(max(column_count * (width + GAP) + GAP, MIN_WIDTH))
    _add_title(layout, renderer.header)
    _draw_panels(layout.add_grid(2, column_count, viewport.size), renderer, viewport)

    if entries := renderer.legend_entries:
        _add_class_legend(layout, entries)
    else:
        (axes,) = layout.add_grid(1, 1, COLORBAR_SIZE)
        mappable = ScalarMappable(cmap=renderer.colormap)
        layout.figure.colorbar(mappable, axes, orientation="horizontal")
        axes.set_xticks([0, 1], renderer.colorbar_labels)
    layout.add_text(renderer.legend, 10, margin=GAP // 2)
    for note in _list_notes(renderer):
        layout.add_text(note, 10)

    if renderer.top_tile_images:
        _add_top_tiles(layout, renderer.top_tile_images)
    footer = "For research, not for diagnosis"
    if model := renderer.header.settings.get("model"):
        footer += f". Model {model}"
    layout.add_text(footer, 8, "gray")
    return layout.build_figure()


def _list_notes(renderer: HeatmapRenderer) -> list[str]:
    """Return the notes below the map. Call it after reading the pixels, which detects damage."""
    lesions, notes = renderer.lesions, renderer.notes
    if lesions.mask is not None:
        notes.append("Black outlines: the annotations.")
    elif lesions.note:
        notes.append(lesions.note)
    if renderer.slide and renderer.slide.damaged_blocks:
        notes.append(DAMAGE_NOTE)
    return notes


class _VerticalLayout:
    """Stacks text and axes from the top, in pixels. The figure's height follows its content."""

    def __init__(self, width: int) -> None:
        self.figure, self.width, self._height = Figure(dpi=DPI), width, GAP // 2
        self._axes_boxes: dict[Axes, tuple[int, int, int, int]] = {}  # left, top, width, height
        self._text_baselines: dict[Text, int] = {}

    def add_text(self, text: str, size: int, color: str = "black", margin: int = 0) -> None:
        """Add a centered line of `size` points, with `margin` extra pixels above it."""
        self._height += margin + round(2.7 * size)
        # The text includes names from the user, in which `$` must not start mathtext.
        line = self.figure.text(0.5, 0, text, size=size, c=color, ha="center", parse_math=False)
        self._text_baselines[line] = self._height

    def add_grid(self, count: int, column_count: int, size: tuple[int, int]) -> list[Axes]:
        """Add `count` axes of `size` (width, height), in centered rows of `column_count`."""
        x_stride, y_stride = size[0] + GAP, size[1] + GAP
        left, top = (self.width - column_count * x_stride + GAP) // 2, self._height + GAP // 2
        grid = [self.figure.add_axes((0, 0, 1, 1)) for _ in range(count)]
        for index, axes in enumerate(grid):
            row, column = divmod(index, column_count)
            self._axes_boxes[axes] = left + column * x_stride, top + row * y_stride, *size
        self._height += math.ceil(count / column_count) * y_stride
        return grid

    def build_figure(self) -> Figure:
        """Set the figure's size, and convert all pixel positions to fractions of that size."""
        figure_size = np.array([self.width, self._height + GAP // 2])
        self.figure.set_size_inches(*figure_size / DPI)
        for axes, box in self._axes_boxes.items():
            left, top, width, height = box / np.tile(figure_size, 2)
            axes.set_position((left, 1 - top - height, width, height))
        for line, baseline in self._text_baselines.items():
            line.set_y(1 - baseline / figure_size[1])
        return self.figure


def _add_title(layout: _VerticalLayout, header: Header) -> None:
    layout.add_text(header.slide.id, 11)
    if (prediction := header.prediction) is None:
        layout.add_text("No prediction", 15)
        return
    result, *other_results = prediction.target_predictions
    top_classes = result.list_probabilities(MAX_CLASS_COUNT)
    details = [f"{name} {probability:.1%}" for name, probability in top_classes]
    if prediction.cancer_probability is not None:
        details.append(f"screen: cancer {prediction.cancer_probability:.1%}")
    if (risk := result.values.get("risk")) is not None:
        details.append(f"risk {risk:.3f}")
    layout.add_text(f"{prediction_heading.get_heading(header)}: {result.label}", 15)
    layout.add_text("    ".join(details), 11, margin=4)
    for caption, probability in prediction_heading.list_survival_probabilities(result):
        layout.add_text(f"{caption}: {probability:.1%}", 10)
    if result.decision_rule:
        layout.add_text(f"Threshold: {result.decision_rule}", 10)
    for other_result in other_results:
        layout.add_text(_format_target_prediction(other_result), 10)
    if prediction_heading.is_patient_prediction(header):
        layout.add_text(prediction_heading.PATIENT_NOTE, 10)
    if true_labels := header.settings.get(TRUTH_SETTING):
        details = [f"True {target}: {label}" for target, label in true_labels.items()]
        layout.add_text("    ".join(details), 11)
    for warning in prediction.warnings:
        layout.add_text(warning, 10, "firebrick")


def _format_target_prediction(result: TargetPrediction) -> str:
    """Format the label of a target other than the first, with its score and decision threshold."""
    text = f"{result.target}: {result.label}"
    if (risk := result.values.get("risk")) is not None:
        text += f" (risk {risk:.3f})"
    elif result.probabilities:
        text += f" ({result.probabilities[result.label]:.1%})"
    return f"{text}; threshold: {result.decision_rule}" if result.decision_rule else text


def _draw_panels(panels: list[Axes], renderer: HeatmapRenderer, viewport: Viewport) -> None:
    """Draw the slide with a scale bar in `panels[0]`, and the heatmap in `panels[1]`.

    The heatmap's top-scoring tiles are labeled with their ranks.
    """
    attention_map, image = renderer.attention_map, renderer.read_image(viewport)
    overlay = renderer.blend_overlay(image, viewport)
    viewport.draw_selected_tiles(image, attention_map.tiles)
    viewport.draw_selected_tiles(overlay, attention_map.tiles, OVERLAY_BOX_COLOR)
    _show_image(panels[0], renderer.draw_lesion_contours(image, viewport))
    _show_image(panels[1], renderer.draw_lesion_contours(overlay, viewport))
    downsample = viewport.box.width / viewport.size[0]
    if mpp := renderer.header.slide.mpp * downsample:
        _draw_scale_bar(panels[0], mpp, viewport.size[0])
    if isinstance(renderer, ClassRenderer):
        _draw_core_labels(panels[0], renderer, viewport)
    is_small = attention_map.tile_size / downsample < MIN_LABELED_TILE_SIZE
    centers = attention_map.coordinates[attention_map.top_indices] + attention_map.tile_size / 2
    for rank, center in enumerate(viewport.to_image_coordinates(centers)):
        _draw_rank_label(panels[1], rank, tuple(center), offset=22 if is_small else 0)


def _draw_core_labels(axes: Axes, renderer: ClassRenderer, viewport: Viewport) -> None:
    cores, class_map = renderer.attention_map.areas.cores or [], renderer.attention_map.class_map
    for number, core in enumerate(cores if len(cores) > 1 else (), 1):
        offset = np.multiply((core.column, core.row), class_map.cell_size)
        point = viewport.to_image_coordinates(offset + class_map.box[:2])
        style = {"boxstyle": "square,pad=0.15", "fc": "white", "lw": 0.5}
        x, y = point.clip(0, viewport.size)
        alignment = "right" if x > 2 * GAP else "left"  # beside the core, if the label fits there
        axes.annotate(f"Core {number}", (x, y), size=8, ha=alignment, bbox=style)


def _add_class_legend(layout: _VerticalLayout, entries: list[LegendEntry]) -> None:
    (axes,) = layout.add_grid(1, 1, (MIN_WIDTH - 2 * GAP, LEGEND_ROW_HEIGHT * len(entries)))
    axes.set_axis_off()
    handles = [Patch(color=to_hex(np.divide(entry.color, 255).tolist())) for entry in entries]
    captions = [entry.caption for entry in entries]
    legend = axes.legend(handles, captions, loc="center", frameon=False, fontsize=10)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _add_top_tiles(layout: _VerticalLayout, images: list[Image.Image]) -> None:
    layout.add_text("The highest tiles", 11, margin=GAP)
    row_count = 1 if layout.width >= len(images) * THUMBNAIL_SIZE * 0.8 else 2
    column_count = math.ceil(len(images) / row_count)
    size = min(THUMBNAIL_SIZE, (layout.width - GAP) // column_count - GAP)
    for rank, axes in enumerate(layout.add_grid(len(images), column_count, (size, size))):
        _show_image(axes, images[rank].resize((size, size), Image.Resampling.LANCZOS))
        _draw_rank_label(axes, rank, (16, 18))


def _show_image(axes: Axes, image: Image.Image) -> None:
    axes.imshow(np.asarray(image), interpolation="none")
    axes.set(xticks=[], yticks=[])


def _draw_rank_label(axes: Axes, rank: int, point: tuple[float, float], offset: int = 0) -> None:
    """Label `point` with the number `rank` + 1.

    The label is `offset` typographic points away, in a different direction for each rank.
    """
    angle = math.tau * (3 * rank + 1) / TOP_TILE_COUNT
    axes.annotate(
        str(rank + 1),
        point,
        (offset * math.cos(angle), offset * math.sin(angle)),
        textcoords="offset points",
        size=9,
        ha="center",
        va="center",
        bbox={"boxstyle": "square,pad=0.15", "fc": "white", "lw": 0.5},
        arrowprops={"arrowstyle": "-", "lw": 0.7, "shrinkA": 0} if offset else None,
    )


def _draw_scale_bar(axes: Axes, mpp: float, panel_width: int) -> None:
    """Draw a bar of 1, 2 or 5 times a power of ten µm, at most a third of `panel_width` long."""
    max_microns = panel_width * mpp / 3
    power = 10 ** math.floor(math.log10(max_microns))
    microns = max(factor * power for factor in (1, 2, 5) if factor * power <= max_microns)
    label = f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"
    style = {"pad": 0.4, "borderpad": 0.5, "size_vertical": 5}
    axes.add_artist(AnchoredSizeBar(axes.transData, microns / mpp, label, "lower left", **style))
