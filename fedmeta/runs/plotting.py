"""The look that all figures share. Every one names its data set, so it can travel alone."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedmeta.runs.folder import Json
from fedmeta.runs.verdict import dataset_label

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, VERMILION, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#e69f00", "#009e73", "#777777"
PURPLE, SKY = "#cc79a7", "#56b4e9"
WIDTH = 10


def plot_measure(
    axes: Axes, x: Sequence[int], points: Sequence[Json], key: str, *, band: bool, **style: Any
) -> None:
    (line,) = axes.plot(x, [point[key] for point in points], **style)
    if band:
        low, high = np.reshape([point[f"{key}_interval"] for point in points], (-1, 2)).T
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def finish(axes: Axes, title: str, top: float = 1.03) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_ylim(0, top)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e8e8e8")
    axes.set_axisbelow(True)


def png(figure: Figure, dataset: str) -> bytes:
    stamp = f"Data: {dataset_label(dataset)}"
    colour = VERMILION if dataset == "glyphs" else GREY
    figure.supxlabel(stamp, x=0.995, ha="right", fontsize=9, color=colour)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, metadata={"Description": stamp})
    return buffer.getvalue()
