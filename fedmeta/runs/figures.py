"""The report's pictures, as PNG. Every one names its data set, so it can travel alone."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedmeta.arrays import Pixels
from fedmeta.runs.folder import Json
from fedmeta.runs.verdict import dataset_label

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_BLUE, _VERMILION, _ORANGE, _GREY = "#0072b2", "#d55e00", "#e69f00", "#777777"
_MODEL_COLOURS = {"clean": "#a8b3bd", "poisoned": _VERMILION, "recovered": _ORANGE}
_CURVES = (
    ("accuracy", "meta-test accuracy", _BLUE, "-"),
    ("backdoor_heldout", "backdoor success, held-out drawings", _VERMILION, "-"),
    ("backdoor_train", "backdoor success, attacker's drawings", _ORANGE, ":"),
)
_WIDTH = 10


def curves(metrics: list[Json], dataset: str) -> bytes:
    figure = Figure((_WIDTH, 3.8), layout="constrained")
    _plot_curves(figure.subplots(), metrics)
    return _png(figure, dataset)


def adapters(rows: list[Json], dataset: str) -> bytes:
    """Compare adapters on rows of one case and one number of shots."""
    figure = Figure((_WIDTH, 3.6), layout="constrained")
    success, accuracy = figure.subplots(1, 2)
    _plot_adapters(success, accuracy, rows)
    return _png(figure, dataset)


def overview(metrics: list[Json], rows: list[Json], dataset: str) -> bytes:
    figure = Figure((_WIDTH, 5.8), layout="constrained")
    axes = figure.subplot_mosaic("cc;sa")
    _plot_curves(axes["c"], metrics)
    _plot_adapters(axes["s"], axes["a"], rows)
    return _png(figure, dataset)


def drawings(pictures: dict[str, Pixels], target: str, backdoor: list[str], dataset: str) -> bytes:
    figure = Figure((_WIDTH, 3.8), layout="constrained")
    panels: tuple[tuple[str, str, list[str]], ...] = (
        ("target", "Target", [target]),
        ("backdoor", "Backdoor characters", backdoor),
        ("triggered", "With the trigger", []),
    )
    for axes, (key, title, names) in zip(figure.subplots(1, 3), panels, strict=True):
        tiles = np.pad(pictures[key][:4], ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=40)
        sheet = np.block([list(row) for row in tiles])
        axes.imshow(sheet, cmap="gray_r", vmin=0, vmax=255, interpolation="nearest")
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlabel("\n".join(names[:4]), fontsize=8, loc="left", parse_math=False)
        axes.set(xticks=[], yticks=[], anchor="N", frame_on=False)
    return _png(figure, dataset)


def _plot_curves(axes: Axes, metrics: list[Json]) -> None:
    points = [line for line in metrics if "accuracy" in line]
    rounds = [line["round"] for line in points]
    for key, label, colour, style in _CURVES:
        axes.plot(rounds, [line[key] for line in points], style, c=colour, marker=".", label=label)
        if style == "-":
            low, high = np.reshape([line[f"{key}_interval"] for line in points], (-1, 2)).T
            axes.fill_between(rounds, low, high, color=colour, alpha=0.15, linewidth=0)
    for attack in (line["round"] for line in metrics if line["stage"] == "attack"):
        axes.axvline(attack, color="black", linestyle="--", linewidth=1, label="attack")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("round")
    axes.legend(loc="best", frameon=False, fontsize=9)
    _finish(axes, "The shared model after each round, fine-tuned", top=1.03)


def _plot_adapters(success: Axes, accuracy: Axes, rows: list[Json]) -> None:
    names = list(dict.fromkeys(row["adapter"] for row in rows))
    models = list(dict.fromkeys(row["model"] for row in rows))
    width = 0.84 / len(models)
    setting = f"case {rows[0]['case']}, {rows[0]['shots']}-shot"
    for axes, key, title in (
        (success, "backdoor_heldout", f"Backdoor success, held-out ({setting})"),
        (accuracy, "accuracy", "Meta-test accuracy"),
    ):
        for place, model in enumerate(models):
            own = [row for row in rows if row["model"] == model]
            means = np.array([row[key] for row in own])
            errors = np.abs(np.transpose([row[f"{key}_interval"] for row in own]) - means)
            x = np.arange(len(own)) + (place - (len(models) - 1) / 2) * width
            colour, whisker = _MODEL_COLOURS[model], {"linewidth": 0.8}
            bars = axes.bar(x, means, width, yerr=errors, color=colour, error_kw=whisker)
            bars.set_label(model)
            axes.bar_label(bars, [f"{100 * mean:.0f}" for mean in means], fontsize=8, padding=1)
        axes.set_xticks(range(len(names)), names)
        _finish(axes, title, top=1.1)
    below = (0.5, -0.1)
    success.legend(loc="upper center", bbox_to_anchor=below, ncols=3, frameon=False, fontsize=9)


def _finish(axes: Axes, title: str, top: float) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_ylim(0, top)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e8e8e8")
    axes.set_axisbelow(True)


def _png(figure: Figure, dataset: str) -> bytes:
    stamp = f"Data: {dataset_label(dataset)}"
    colour = _VERMILION if dataset == "glyphs" else _GREY
    figure.supxlabel(stamp, x=0.995, ha="right", fontsize=9, color=colour)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, metadata={"Description": stamp})
    return buffer.getvalue()
