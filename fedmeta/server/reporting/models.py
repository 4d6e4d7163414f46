"""The private models over clients: the density of accuracy, and accuracy against data size."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmeta.files import Json
from fedmeta.release.models.densities import plan_density
from fedmeta.release.models.regression import plan_regression
from fedmeta.server.reporting.clients import ClientRow

COUNT = 2
BANDWIDTH = 0.1
_ACCURACY, _SIZE = "local accuracy", "training images"


def draw_models(
    rows: Sequence[ClientRow], size_bound: float, *, epsilon: float, delta: float
) -> Json:
    """Each model spends `epsilon`, and only the density spends `delta`.

    A client that lacks a value adds nothing to a model, and still counts among its rows.
    """
    accuracy = np.array([row.accuracy for row in rows], dtype=np.float64)
    sizes = np.array([row.examples for row in rows], dtype=np.float64)
    density = plan_density(
        accuracy, epsilon=epsilon, delta=delta, bounds_X=(0, 1), bandwidth=BANDWIDTH
    ).named([_ACCURACY])
    regression = plan_regression(
        sizes, accuracy, kind="linear", epsilon=epsilon, bounds_X=(0, size_bound), bounds_y=(0, 1)
    ).named([_SIZE], _ACCURACY)
    margin = _line_margin(regression.blank.settings["sensitivity"] / epsilon, len(rows))
    return {
        "accuracy_density": density.draw().document(),
        "accuracy_by_size": replace(regression.draw(), margin=margin).document(),
    }


def _line_margin(scale: float, clients: int) -> float:
    """Return the noise's 95% margin at the line's ends, if sizes are spread evenly up to the bound.

    The true spread is private. With an even one, XᵀX is diag(n/3, n), and the noise on Xᵀy alone
    gives the ends a deviation of √5·scale/n. The noise on XᵀX makes that about √8 for a line near
    the top of the range. Accuracy's range is half as wide as the fit's.
    """
    return 2.12 * math.sqrt(8) * scale / clients / 2
