"""Linear, ridge, LASSO and elastic-net regression with ε-DP for whole rows.

Columns and target are mapped to [-1, 1], and a constant is added, making d columns. The objective
is the mean squared error + λ₂‖θ‖² + λ₁‖θ‖₁, in which the intercept is penalised too.
"""

import math
from random import SystemRandom
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.privacy import Laplace, checks
from fedmeta.privacy.values import Floats, column
from fedmeta.release.models import solvers
from fedmeta.release.models.features import blocks
from fedmeta.release.models.inputs import Box, Rows, checked_epsilon
from fedmeta.release.models.model import LINEAR, ReleasedModel
from fedmeta.release.models.plan import Draw, Plan

METHODS = ("functional", "functional-zhang", "objective", "objective-squared")
HUBER_SLOPE = 0.3
_RADIUS = 1.0
_STEPS = 2**20  # a block's sum of products of such integers is exact in a float
_LEAST_RIDGE = 1e-10  # for each row: collinear columns stay solvable at any ε
_SYSTEM = SystemRandom()


def plan_regression(
    X: ArrayLike,
    y: ArrayLike,
    *,
    kind: str,
    epsilon: float,
    bounds_X: Any,
    bounds_y: Any,
    method: str = "functional",
    penalty: float = 0.001,
    l1_ratio: float = 0.5,
) -> Plan:
    epsilon, target = checked_epsilon(epsilon), Box.of("bounds_y", bounds_y)
    checks.one_of("The model", kind, LINEAR)
    checks.one_of("method", method, METHODS)
    if checks.not_negative("penalty", penalty) > 1e9:
        raise checks.refusal("penalty", "at most 1e9", penalty)
    l1_ratio = checks.share("l1_ratio", l1_ratio, zero=True, one=True)
    l1_ratio = {"ridge": 0.0, "lasso": 1.0}.get(kind, l1_ratio)
    penalty = 0.0 if kind == "linear" else float(penalty)
    rows = Rows(X, bounds_X, target.scaled(column("y", y, nan=True)))

    design = np.column_stack([rows.X, np.ones(len(rows))]) * rows.complete[:, None]
    # The solvers minimise half of the summed objective.
    ridge, l1 = len(rows) * penalty * (1 - l1_ratio), len(rows) * penalty * l1_ratio / 2
    mechanism = _functional if method.startswith("functional") else _objective
    noisy, facts = mechanism(design, rows.y, epsilon, ridge, l1, method)

    def exact() -> Floats:
        share = rows.complete.mean()
        padding = max(share * ridge, _LEAST_RIDGE * len(rows)) * np.eye(design.shape[1])
        return solvers.quadratic(design.T @ design + padding, rows.y @ design, share * l1)

    penalties = {"l2_penalty": penalty * (1 - l1_ratio), "l1_penalty": penalty * l1_ratio}
    blank = ReleasedModel(
        kind=kind,
        epsilon=epsilon,
        rows=len(rows),
        hardened=mechanism is _functional,
        settings={"method": method, **penalties, **facts},
        bounds_X=rows.box.listed(),
        bounds_y=target.listed(),
    )
    return Plan(blank, noisy, exact)


def noisy_moments(X: Floats, y: Floats, epsilon: float, sensitivity: int) -> tuple[Floats, Floats]:
    """Return XᵀX and Xᵀy, with Laplace noise on the coefficients of the squared error.

    Each cell is rounded by itself and the sums are exact, so rounding cannot widen the sensitivity.
    """
    d = X.shape[1]
    sums = np.zeros((d + 1, d + 1), dtype=object)
    for part in blocks(len(X)):
        cells = np.rint(np.column_stack([X[part], y[part]]) * _STEPS)
        sums += (cells.T @ cells).astype(np.int64).astype(object)
    first, second = (index[:-1] for index in np.triu_indices(d + 1))  # Σy² moves no minimum
    times = np.where(first == second, 1, 2)
    noise = Laplace(epsilon=epsilon, sensitivity=sensitivity * _STEPS**2)
    released = noise.release(sums[first, second] * times.astype(object)) / times / _STEPS**2
    moments = np.zeros((d + 1, d + 1))
    moments[first, second] = moments[second, first] = released
    return moments[:d, :d], moments[:d, d]


def _functional(
    X: Floats, y: Floats, epsilon: float, ridge: float, l1: float, method: str
) -> tuple[Draw, dict[str, float]]:
    """Zhang's functional mechanism. Σ|vᵢvⱼ - wᵢwⱼ| ≤ ‖v + w‖₁‖v - w‖₁, so half his Δ is enough."""
    n, d = X.shape
    sensitivity = (d + 1) ** 2 * (2 if method == "functional-zhang" else 1)
    floor = max(sensitivity / epsilon * math.sqrt(2 * d), _LEAST_RIDGE * n)

    def draw() -> Floats:
        A, b = noisy_moments(X, y, epsilon, sensitivity)
        # The constant's entry is a noisy count of the complete rows. Only those bear a penalty.
        share = float(np.clip(A[-1, -1] / n, 0, 1))
        # The noisy A is seldom positive definite. Drawing again until it is would leak.
        values, vectors = np.linalg.eigh(A)
        repaired = (vectors * (np.maximum(values, floor) + share * ridge)) @ vectors.T
        return solvers.quadratic(repaired, b, share * l1)

    return draw, {"sensitivity": sensitivity, "damping": floor}


def _objective(
    X: Floats, y: Floats, epsilon: float, ridge: float, l1: float, method: str
) -> tuple[Draw, dict[str, float]]:
    """Objective perturbation, after Chaudhuri and Kifer, calibrated for replacing a row."""
    n, d = X.shape
    squared = method == "objective-squared"
    pull = math.sqrt(d) * (1 + _RADIUS * math.sqrt(d) if squared else HUBER_SLOPE)  # ζ

    def left(ridge: float) -> float:
        """The ε that remains for the noise, once one row's curvature is paid for."""
        return epsilon - math.log1p(d / ridge)

    ridge = max(ridge, d / math.expm1(min(epsilon / 2, 700)), _LEAST_RIDGE * n)
    ridge = max(ridge, 6 * pull * math.sqrt(d + 1) / left(ridge))  # only for accuracy

    def draw() -> Floats:
        direction = np.array([_SYSTEM.normalvariate() for _ in range(d)])
        length = _SYSTEM.gammavariate(d, 2 * pull / left(ridge))
        tilt = direction * (length / np.linalg.norm(direction))
        if squared:
            return solvers.quadratic_in_ball(X.T @ X + ridge * np.eye(d), y @ X - tilt, l1, _RADIUS)
        slopes, tolerance = (-HUBER_SLOPE, HUBER_SLOPE), 1e-6 * pull + 1e-13 * (length + l1)
        return solvers.huber(X, y, slopes, ridge=ridge, l1=l1, tilt=tilt, tolerance=tolerance)

    return draw, {"sensitivity": 2 * pull, "damping": ridge}
