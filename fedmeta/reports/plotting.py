"""What a run's figures share. Every one names its data set, so it can travel alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedmeta.data.sets.glyphs import Glyphs
from fedmeta.files import Json
from fedmeta.pages.style import GREY, VERMILION, Picture, stamped, tidy


def plot_measure(
    axes: Axes, x: Sequence[int], points: Sequence[Json], key: str, *, band: bool, **style: Any
) -> None:
    (line,) = axes.plot(x, [point[key] for point in points], **style)
    if band:
        low, high = np.reshape([point[f"{key}_interval"] for point in points], (-1, 2)).T
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def finish(axes: Axes, title: str, top: float = 1.03) -> None:
    tidy(axes, title)
    axes.set_ylim(0, top)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def picture(figure: Figure, dataset: str) -> Picture:
    return stamped(figure, f"Data: {dataset}", VERMILION if str(Glyphs.title) in dataset else GREY)
