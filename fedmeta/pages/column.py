"""Laying a page's figure out again for one column of a paper, with no titles."""

import math
from textwrap import fill
from typing import Any

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

COLUMN = 3.0  # inches: it fits the usual two-column styles without being scaled down
_MOST_HEIGHT, _LEAST_PANEL = 8.0, 1.15
_POINTS, _SMALL_POINTS = 7, 6
_LINES = 0.65  # of their width on the page
_LEGEND_WIDTH = 54  # characters


def name_axis(axis: Axis, name: str) -> None:
    """Say what an axis shows. Only the paper's figure prints it, in the place of the title."""
    axis.set_label_text(fill(name, 24), visible=False)


def fit_to_column(figure: Figure, across: int = 1) -> None:
    """Stack the panels, `across` in a row, with one legend beneath them."""
    panels = [axes for axes in figure.axes if axes.get_visible()]
    rows = max(math.ceil(len(panels) / across), 1)
    tallest = max((axes.get_position().height for axes in panels), default=0)
    panel = max(0.55 * tallest * figure.get_figheight(), _LEAST_PANEL) / across**0.5
    grid = figure.add_gridspec(rows, across)
    for place, axes in enumerate(panels):
        axes.set_subplotspec(grid[place])
        axes.set_title("", loc="left")
        axes.tick_params(labelsize=_SMALL_POINTS, length=2, pad=1.5, labelleft=True)
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set(visible=True, fontsize=_POINTS if across == 1 else _SMALL_POINTS)
            for label in axis.get_ticklabels():
                label.set_fontsize(_SMALL_POINTS)
        if across > 1 and "\n" not in axes.get_xlabel():
            axes.xaxis.label.set_text(fill(axes.get_xlabel(), 20, break_on_hyphens=False))
        for text in axes.texts:
            text.set_fontsize(_SMALL_POINTS - 1)
        for line in axes.findobj(Line2D):
            line.set(linewidth=_LINES * line.get_linewidth(), ms=_LINES * line.get_markersize())
    for hidden in [axes for axes in figure.axes if axes not in panels]:
        hidden.remove()
    for text in figure.texts:
        text.set(visible=False, in_layout=False)
    height = rows * (panel + 0.3) + 0.11 * _join_legends(figure)
    figure.set_size_inches(COLUMN, min(height, _MOST_HEIGHT))
    figure.set_layout_engine("constrained", w_pad=0.02, h_pad=0.02)


def _join_legends(figure: Figure) -> int:
    """Return the number of the new legend's lines."""
    entries: dict[str, Any] = {}
    for legend in [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]:
        labels = [text.get_text() for text in legend.get_texts()]
        entries |= dict(zip(labels, legend.legend_handles, strict=True))
        legend.remove()
    if not entries:
        return 0
    across = max(_LEGEND_WIDTH // (max(map(len, entries)) + 6), 1)
    look: dict[str, Any] = {"frameon": False, "fontsize": _SMALL_POINTS, "columnspacing": 1}
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=across, **look)
    return math.ceil(len(entries) / across)
