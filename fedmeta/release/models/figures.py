"""A released model's figures. Only `audit_figure` sees rows."""

import math

import numpy as np
from matplotlib.axes import Axes

from fedmeta.pages.style import BLUE, GREY, VERMILION, panels, stamped_png, tidy
from fedmeta.privacy.values import Floats
from fedmeta.release.models.model import DENSITIES, LINEAR, ReleasedModel

MOST_PANELS, MOST_BARS = 6, 30
_MOST_POINTS = 3000


def _label(model: ReleasedModel, index: int) -> str:
    """Return a column's name, or its number if the font may lack its letters."""
    name = model.columns[index] if model.columns else ""
    drawable = name and name.isprintable() and max(name) < "\u0250"
    return name[:30].replace("$", r"\$") if drawable else f"column {index + 1}"


def _output(model: ReleasedModel) -> str:
    return "density" if model.kind in DENSITIES else "score" if model.classes else "prediction"


def _stamp(model: ReleasedModel) -> str:
    unit = "label only" if model.protects == "labels" else "row"
    return f"Differentially private: ε = {model.epsilon:g}, δ = {model.delta:g} for each {unit}"


def _along(model: ReleasedModel, index: int) -> tuple[Floats, Floats]:
    """Vary one column, with the others at the middle of their bounds."""
    box = model.box
    points = np.tile(box.lower + box.width / 2, (1000, 1))
    points[:, index] = np.linspace(box.lower[index], box.upper[index], len(points))
    return points[:, index], model.values(points)


def draw_curve(axes: Axes, model: ReleasedModel, index: int = 0) -> None:
    """Draw the model along one column, in a band of its noise's margin."""
    x, values = _along(model, index)
    axes.plot(x, values, color=BLUE, label="released")
    if model.margin:
        limits = np.ravel(model.bounds_y or [[0 if model.kind in DENSITIES else -np.inf, np.inf]])
        band = np.clip([values - model.margin, values + model.margin], *limits)
        axes.fill_between(x, *band, color=BLUE, alpha=0.15, linewidth=0)
    axes.set_xlabel(_label(model, index))


def model_figure(model: ReleasedModel) -> bytes:
    count = len(model.bounds_X[0])
    if model.kind in LINEAR:
        effects = (model.line()[0] * model.box.width)[:MOST_BARS]
        figure, (axes,) = panels(1.3 + 0.25 * len(effects))
        axes.barh(range(len(effects)), effects, color=BLUE)
        axes.set_yticks(range(len(effects)), [_label(model, each) for each in range(len(effects))])
        axes.invert_yaxis()
        tidy(axes, "Change of the prediction from a column's lower bound to its upper")
    elif model.kind == "density" and count == 2:
        figure, (axes,) = panels(4.5)
        x, y = np.meshgrid(*np.linspace(model.box.lower, model.box.upper, 80).T)
        heights = model.values(np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape)
        figure.colorbar(axes.pcolormesh(x, y, heights, cmap="Blues"), label="density")
        axes.set(xlabel=_label(model, 0), ylabel=_label(model, 1))
    else:
        figure, grid = panels(3, min(count, MOST_PANELS), across=3)
        for index, axes in enumerate(grid):
            if index:
                axes.sharey(grid[0])
            draw_curve(axes, model, index)
            tidy(axes, "")
            axes.set_ylabel("" if index % 3 else _output(model))
    return stamped_png(figure, _stamp(model))


def most_found(false_alarms: Floats, epsilon: float, delta: float) -> Floats:
    """Return the true positive rate that no test of a row can pass under (ε, δ)-DP."""
    odds = math.exp(min(epsilon, 700))
    bounds = odds * false_alarms + delta, 1 - (1 - false_alarms - delta) / odds
    return np.minimum(np.minimum(*bounds), 1)


def risk_figure(model: ReleasedModel) -> bytes:
    figure, (axes,) = panels(3.2)
    rates = np.linspace(0, 1, 1001)
    found = most_found(rates, model.epsilon, model.delta)
    axes.fill_between(rates, rates, found, color=VERMILION, alpha=0.15, linewidth=0)
    axes.plot(rates, found, color=VERMILION, label="the best possible attack, at most")
    axes.plot(rates, rates, color=GREY, linestyle=":", label="guessing")
    axes.set(xlabel="false positive rate", ylabel="true positive rate", xlim=(0, 1), ylim=(0, 1.02))
    axes.legend(frameon=False, loc="lower right")
    tidy(axes, "")
    return stamped_png(figure, _stamp(model))


def audit_figure(model: ReleasedModel, exact: ReleasedModel, X: Floats) -> bytes:
    """Draw the release against the same fit without privacy."""
    figure, (axes,) = panels(3.8)
    if X.shape[1] == 1:
        draw_curve(axes, model)
        axes.plot(*_along(exact, 0), color=VERMILION, linestyle="--", label="without privacy")
        axes.set_ylabel(_output(model))
    else:
        some = X[:: math.ceil(len(X) / _MOST_POINTS)]
        true = exact.values(some)
        axes.scatter(true, model.values(some), s=8, color=BLUE, alpha=0.4, lw=0, label="a row")
        axes.plot(*[[true.min(), true.max()]] * 2, color=VERMILION, linestyle="--", label="equal")
        axes.set(xlabel=f"{_output(model)} without privacy", ylabel=f"released {_output(model)}")
    axes.legend(frameon=False)
    tidy(axes, "")
    return stamped_png(figure, "Private audit: drawn from the raw rows", VERMILION)
