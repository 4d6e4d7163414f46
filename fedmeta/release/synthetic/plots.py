"""The figures of a synthetic table's audit."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from fedmeta.errors import printable
from fedmeta.pages.style import BLUE, GREY, VERMILION, WIDTH, drawing, stamped_png, tidy
from fedmeta.release.synthetic.notice import STAMP
from fedmeta.release.synthetic.usefulness import Utility

_PANELS = 6


def png(figure: Figure) -> bytes:
    return stamped_png(figure, f"{STAMP}. This figure also shows the real data.", VERMILION)


def which_columns(scores: Mapping[str, Utility]) -> str:
    worst = f" These are the {_PANELS} with the lowest KL score." * (len(scores) > _PANELS)
    return f"Shares of rows, averaged over the copies. Numbers are cut at the real deciles.{worst}"


@drawing()
def distributions(scores: Mapping[str, Utility]) -> bytes:
    worst = sorted(scores, key=lambda name: scores[name].kl_score)[:_PANELS]
    names = [name for name in scores if name in worst]
    columns, rows = min(len(names), 2), (len(names) + 1) // 2
    figure = Figure((WIDTH, 3.2 * rows + 0.3), layout="constrained")
    for index, name in enumerate(names):
        axes, score = figure.add_subplot(rows, columns, index + 1), scores[name]
        places = np.arange(len(score.bins))
        axes.bar(places - 0.2, score.real_shares, 0.4, color=GREY, label="real")
        axes.bar(places + 0.2, score.synthetic_shares, 0.4, color=BLUE, label="synthetic")
        labels = [printable(each, 18) for each in score.bins]
        axes.set_xticks(places, labels, rotation=45, ha="right", rotation_mode="anchor", size=8)
        axes.yaxis.set_major_formatter("{x:.0%}")
        tidy(axes, printable(name, 40))
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper right", ncols=2, frameon=False)
    return png(figure)


def risks(measures: Sequence[tuple[str, float | None, float | None]]) -> bytes:
    figure = Figure((WIDTH, 3.2), layout="constrained")
    axes, (names, synthetic, unaltered) = figure.add_subplot(), zip(*measures, strict=True)
    places = np.arange(len(names))
    series = ((-0.2, unaltered, GREY, "unaltered"), (0.2, synthetic, BLUE, "synthetic"))
    for shift, shares, colour, label in series:
        heights = [share or 0 for share in shares]
        bars = axes.bar(places + shift, heights, 0.4, color=colour, label=label)
        axes.bar_label(bars, ["no picks" if s is None else f"{s:.1%}" for s in shares], size=9)
    axes.set_xticks(places, names)
    axes.set_ylim(0, 1.1)
    axes.yaxis.set_major_formatter("{x:.0%}")
    tidy(axes, "")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return png(figure)
