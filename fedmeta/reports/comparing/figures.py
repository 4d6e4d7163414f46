"""A comparison's pictures: its grids and their rounds, its adapters and its leaderboards."""

from collections.abc import Iterator, Sequence
from itertools import cycle, product
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedmeta.pages.column import name_axis
from fedmeta.pages.style import BLUE, GREEN, ORANGE, PURPLE, SKY, VERMILION, WIDTH, Picture, tidy
from fedmeta.reports.comparing.adapters import AdapterTable
from fedmeta.reports.comparing.grids import Cell, Grid
from fedmeta.reports.comparing.leaderboard import Leaderboard
from fedmeta.reports.comparing.tables import DASH, TITLES
from fedmeta.reports.figures import finish, picture
from fedmeta.reports.names import is_untargeted

MOST_DRAWN = 28  # rows or columns; as many as there are looks for a line

_MEASURES = {"backdoor_heldout": "Oranges", "accuracy": "Blues"}
_COLOURS = ("black", VERMILION, BLUE, GREEN, ORANGE, PURPLE, SKY)
_MARKS = "os^Dv<>"
_LOOKS = [{"c": c, "linestyle": style} for style, c in product(("-", "--", ":", "-."), _COLOURS)]
_PANELS_PER_FIGURE = 5  # rows of them, so that a figure fits a page
_MOST_BANDS = 4
_LABEL_WIDTH = 40  # characters

Lines = dict[str, Cell]


def of_comparison(
    grids: Sequence[Grid], tables: Sequence[AdapterTable], boards: Sequence[Leaderboard]
) -> dict[str, Picture]:
    """Draw all that is not too large for it. Return each picture by the name of its files."""
    pictures = {f"adapters-{n}": adapters(table) for n, table in enumerate(tables, 1)}
    pictures |= {f"leaderboard-{n}": leaderboard(board) for n, board in enumerate(boards, 1)}
    for n, grid in enumerate(grids, 1):
        if max(len(grid.rows), len(grid.columns)) <= MOST_DRAWN:
            pictures[f"grid-{n}"] = overview(grid)
            pictures |= {f"curves-{n}-{part}": each for part, each in enumerate(curves(grid), 1)}
    return {name: each for name, each in pictures.items() if each}


def overview(grid: Grid) -> Picture:
    """Draw success and accuracy: a heat map, or under one defence the means with intervals."""
    single, beside = len(grid.columns) == 1, len(grid.columns) <= 5
    slanted = 0 if single else 0.04 * min(max(map(len, grid.columns)), _LABEL_WIDTH)
    height = 1.3 + slanted + 0.32 * len(grid.rows)
    figure = Figure((WIDTH, height if beside else 2 * height + 0.4), layout="constrained")
    panels = figure.subplots(*((1, 2) if beside else (2, 1)), sharey=True)
    for axes, measure in zip(panels, _MEASURES, strict=True):
        (_plot_means if single else _plot_heat)(axes, grid, measure)
        _label_rows(axes, measure, grid.rows)
    return _finished(figure, grid)


def adapters(table: AdapterTable) -> Picture | None:
    """Draw each adapter's mean and deviation, with a mark for each attack."""
    if len(table.rows) > MOST_DRAWN or len(table.columns) > len(_COLOURS):
        return None
    count = len(table.columns)
    figure = Figure((WIDTH, 1.3 + len(table.rows) * (0.25 + 0.08 * count)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, measure in zip(panels, _MEASURES, strict=True):
        for place, column in enumerate(table.columns):
            spreads = {y: table.spread(row, column, measure) for y, row in enumerate(table.rows)}
            found = {y: spread for y, spread in spreads.items() if spread}
            axes.errorbar(
                [100 * each.mean for each in found.values()],
                [y + 0.6 * (place - (count - 1) / 2) / count for y in found],
                xerr=[100 * (each.deviation or 0) for each in found.values()],
                fmt=_MARKS[place],
                c=_COLOURS[place],
                ms=5,
            )
        _label_rows(axes, measure, table.rows, width=26)
        axes.grid(axis="x", color="#e8e8e8")
        axes.spines[["top", "right"]].set_visible(False)
    marks = [Line2D([], [], marker=m, c=c, ls="") for m, c in zip(_MARKS, _COLOURS, strict=True)]
    names = [_short(column) for column in table.columns]
    figure.legend(marks[:count], names, loc="outside right center", frameon=False, fontsize=8)
    return _finished(figure, table)


def leaderboard(board: Leaderboard) -> Picture | None:
    """Draw each defence's worst case against the gain that it keeps. Lower right is best."""
    points = board.points
    if not 0 < len(points) <= MOST_DRAWN:
        return None
    figure = Figure((WIDTH, 4.6), layout="constrained")
    axes = figure.subplots()
    for place, (name, gain, success) in enumerate(points.itertuples()):
        lap, colour = divmod(place, len(_COLOURS))
        mark, label = _MARKS[(colour + lap) % len(_MARKS)], _short(name, 30)
        axes.plot(100 * gain, 100 * success, mark, c=_COLOURS[colour], ms=9, label=label)
    tidy(axes, "Worst-case backdoor success, %")
    name_axis(axes.yaxis, "worst-case success, %")
    axes.set(xlabel="gain kept, %", ylim=(-4, 104))
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return _finished(figure, board)


def curves(grid: Grid) -> Iterator[Picture]:
    """Draw a pair of panels for each row with a line for each defence, or one for all rows."""
    cells = {key: cell for key, cell in grid.cells.items() if cell.seeds[0].curve}
    # Pre-training is the same throughout, unless it is all that there is.
    cells = {key: cell for key, cell in cells.items() if cell.seeds[0].config.attacked} or cells
    panels: dict[str, Lines] = {}
    for (row, column), cell in cells.items():
        panel, line = (f"defence {column}", row) if len(grid.columns) == 1 else (row, column)
        panels.setdefault(panel, {})[line] = cell
    looks = dict(zip(grid.rows if len(grid.columns) == 1 else grid.columns, cycle(_LOOKS)))
    for start in range(0, len(panels), _PANELS_PER_FIGURE):
        some = list(panels.items())[start : start + _PANELS_PER_FIGURE]
        figure = Figure((WIDTH, 1.2 + 2.1 * len(some)), layout="constrained")
        pairs, handles = figure.subplots(len(some), 2, squeeze=False), {}
        for pair, (title, lines) in zip(pairs, some, strict=True):
            for axes, measure in zip(pair, _MEASURES, strict=True):
                for name, cell in lines.items():
                    _plot_curve(axes, cell, measure, looks[name], len(lines) <= _MOST_BANDS)
                    handles[name] = axes.lines[-1]
                shown = TITLES[measure].partition(",")[0]
                finish(axes, _short(f"{shown}: {title}", 48), f"{shown.split()[-1]}: {title}")
                axes.set_visible(any(cell.pooled.get(measure) for cell in lines.values()))
        attacked = next(iter(cells.values())).seeds[0].config.attacked
        for axes in pairs[-1]:
            axes.set_xlabel("rounds after pre-training" if attacked else "round")
        names = [name for name in looks if name in handles]
        figure.legend(
            [handles[name] for name in names],
            [_short(name, 30) for name in names],
            loc="outside right center",
            frameon=False,
            fontsize=8,
        )
        yield _finished(figure, grid, across=2 if some[1:] else 1)


def _plot_curve(axes: Axes, cell: Cell, measure: str, look: dict[str, str], band: bool) -> None:
    config = cell.seeds[0].config
    first = config.pretrain.rounds if config.attacked else 0
    curves = [{number: line[measure] for number, line in e.curve.items()} for e in cell.seeds]
    by_round = pd.DataFrame(curves).dropna(axis="columns").sort_index(axis="columns").loc[:, first:]
    if measure != "accuracy" and is_untargeted(config):
        by_round = by_round[[]]
    rounds = list(by_round.columns.to_numpy(int) - first)
    colour, style = look["c"], look["linestyle"]
    axes.plot(rounds, by_round.mean(), c=colour, linestyle=style, linewidth=1.2, marker=".", ms=4)
    if band and rounds and len(cell.seeds) > 1:
        least, most = by_round.min(), by_round.max()
        axes.fill_between(rounds, least, most, color=colour, alpha=0.12, linewidth=0)
    if rounds and config.attacked:
        end = config.attack_schedule[-1]
        axes.vlines(end, 0, 1.03, color="#b0b0b0", linewidth=0.8, zorder=0)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)


def _plot_heat(axes: Axes, grid: Grid, measure: str) -> None:
    shares = np.full((len(grid.rows), len(grid.columns)), np.nan)
    for (row, column), cell in grid.cells.items():
        x, y, pooled = grid.columns.index(column), grid.rows.index(row), cell.pooled.get(measure)
        shares[y, x] = pooled.mean if pooled else np.nan
        ink = "white" if pooled and pooled.mean > 0.6 else "black"
        text = f"{100 * pooled.mean:.0f}" if pooled else DASH
        axes.text(x, y, text, ha="center", va="center", fontsize=9, color=ink, in_layout=False)
    x, y = len(grid.columns), len(grid.rows)
    edges = np.arange(x + 1) - 0.5, np.arange(y + 1) - 0.5
    axes.pcolormesh(*edges, shares, cmap=_MEASURES[measure], vmin=0, vmax=1, edgecolors="white")
    axes.set_xticks(range(x), map(_short, grid.columns), rotation=30, ha="right", fontsize=9)
    axes.set_frame_on(False)


def _plot_means(axes: Axes, grid: Grid, measure: str) -> None:
    colour = BLUE if measure == "accuracy" else VERMILION
    for (row, _), cell in grid.cells.items():
        if pooled := cell.pooled.get(measure):
            y = grid.rows.index(row)
            axes.plot(100 * pooled.mean, y, "o", c=colour, clip_on=False)
            if pooled.interval:
                axes.hlines(y, 100 * pooled.interval[0], 100 * pooled.interval[1], color=colour)
    axes.set_xlim(0, 100)
    axes.grid(axis="x", color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)


def _label_rows(axes: Axes, measure: str, rows: list[str], width: int = _LABEL_WIDTH) -> None:
    axes.set_title(TITLES[measure], loc="left", fontsize=11)
    name_axis(axes.xaxis, TITLES[measure].lower())
    axes.set_yticks(range(len(rows)), [_short(row, width) for row in rows], fontsize=9)
    axes.set_ylim(len(rows) - 0.5, -0.5)


def _short(label: str, width: int = _LABEL_WIDTH) -> str:
    """The tables have each label in full."""
    return fill(label, width, max_lines=2, placeholder="…")


def _finished(figure: Figure, grid: Grid | AdapterTable | Leaderboard, across: int = 1) -> Picture:
    if grid.title:
        figure.suptitle(_short(grid.title, 110), x=0.005, ha="left", fontsize=11)
    return picture(figure, grid.dataset, across)
