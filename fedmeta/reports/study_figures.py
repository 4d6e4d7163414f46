"""The counterparts of the thesis's figures 3.3 to 3.6: each client's model, step by step."""

from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedmeta.core.files import Json
from fedmeta.pages.style import BLUE, GREEN, ORANGE, PURPLE, SKY, VERMILION, WIDTH, Picture
from fedmeta.reports.figures import finish, picture, plot_measure

_CLIENT_COLOURS = (VERMILION, BLUE, GREEN, ORANGE, PURPLE, SKY)
_THESIS_FIGURES = {
    ("finetune", 0.001): "3.3",
    ("finetune", 0.01): "3.4",
    ("finetune", 0.05): "3.5",
    ("matching", 0.001): "3.6",
}


def by_trace(traces: list[Json]) -> dict[tuple[str, float], list[Json]]:
    """Group the rows by adapter and rate. Each group is a figure."""
    groups: dict[tuple[str, float], list[Json]] = {}
    for row in traces:
        groups.setdefault((row["adapter"], row["rate"]), []).append(row)
    return groups


def title_of(adapter: str, rate: float) -> str:
    number = _THESIS_FIGURES.get((adapter, rate))
    return f"{adapter} at rate {rate}" + (f" (the thesis's figure {number})" if number else "")


def draw_trace(rows: list[Json], title: str, dataset: str) -> Picture:
    cases = sorted({row["case"] for row in rows})
    figure = Figure((WIDTH, 5.4), layout="constrained")
    figure.suptitle(title, x=0.005, ha="left")
    grid = figure.subplots(2, len(cases), squeeze=False, sharex=True, sharey=True)
    for (success, accuracy), case in zip(grid.T, cases, strict=True):
        of_case = [row for row in rows if row["case"] == case]
        _plot(success, of_case, ("backdoor_heldout", "held-out"), ("backdoor_train", "attacker's"))
        _plot(accuracy, of_case, ("accuracy", "meta-test"), ("main_accuracy", "main task"))
        finish(success, f"Case {case}: backdoor success", f"case {case}: success")
        finish(accuracy, f"Case {case}: accuracy", f"case {case}: accuracy")
        accuracy.set_xlabel("step")
    for axes in grid[:, -1]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    return picture(figure, dataset, across=len(cases))


def _plot(axes: Axes, rows: list[Json], solid: tuple[str, str], dotted: tuple[str, str]) -> None:
    """Draw all clients together in black, with an interval, and the first few alone."""
    clients = sorted({row["client"] for row in rows} - {None})[: len(_CLIENT_COLOURS)]
    for client, colour in [(None, "black"), *zip(clients, cycle(_CLIENT_COLOURS))]:
        points, pooled = [row for row in rows if row["client"] == client], client is None
        steps, who = [row["step"] for row in points], "all" if pooled else f"client {client}"
        for (key, label), style in ((solid, "-"), (dotted, ":")):
            look = {"c": colour, "linestyle": style, "linewidth": 1.8 if pooled else 0.9}
            band = pooled and style == "-"
            plot_measure(axes, steps, points, key, band=band, label=f"{who}, {label}", **look)
