"""Gaussian-process regression and the kernel SVM, by functional perturbation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.privacy import Gaussian, PrivacyError, checks, samplers
from fedmeta.privacy.values import Floats, column
from fedmeta.release.models import solvers
from fedmeta.release.models.features import Features, blocks
from fedmeta.release.models.inputs import Box, Rows, checked_epsilon
from fedmeta.release.models.model import ReleasedModel
from fedmeta.release.models.plan import Plan
from fedmeta.release.models.regression import HUBER_SLOPE

GP_METHODS = ("huber", "mean", "mean-labels-only")
MOST_CELLS = 2**28  # rows times features, which take 2 GiB
SLACK = 1.001  # of a sensitivity: for the solver's tolerance, a series' tail and rounding
NORMAL_MARGIN = 1.96
_CORNER = 0.01  # the width over which the hinge is rounded, so that a solution can be certified


class PathNoise:
    """The ε and δ of a sample path, and `multiplier`, its size for each unit of sensitivity."""

    def __init__(self, epsilon: float, delta: float, calibration: str) -> None:
        self.epsilon, self.delta = checked_epsilon(epsilon), checks.share("delta", delta)
        if checks.one_of("calibration", calibration, ("analytic", "hall")) == "analytic":
            self.multiplier = Gaussian(epsilon=self.epsilon, delta=self.delta, sensitivity=1).sigma
        elif self.epsilon > 1:
            raise PrivacyError("Hall's calibration is proved for epsilon up to 1. Use 'analytic'.")
        else:
            self.multiplier = math.sqrt(2 * (math.log(2) - math.log(self.delta))) / self.epsilon


def gp_sensitivity(method: str, alpha: float, rows: int) -> float:
    """Return how far one row can move the function, in the kernel's norm, for |y| ≤ 1.

    The change is (ΦᵀΦ + alpha·I)⁻¹ applied to two rows' features times their residuals.
    """
    if method == "huber":
        return 2 * HUBER_SLOPE / alpha
    residual = 1 + math.sqrt(rows / alpha) / 2 if method == "mean" else 1
    return residual * min(1 / math.sqrt(alpha), 2 / alpha)


def plan_gaussian_process(
    X: ArrayLike,
    y: ArrayLike,
    *,
    epsilon: float,
    delta: float,
    bounds_X: Any,
    bounds_y: Any,
    method: str = "huber",
    alpha: float | None = None,
    bandwidth: Any = None,
    frequencies: int = 256,
    calibration: str = "analytic",
) -> Plan:
    noise, target = PathNoise(epsilon, delta, calibration), Box.of("bounds_y", bounds_y)
    labels_only = checks.one_of("method", method, GP_METHODS) == "mean-labels-only"
    scaled = target.scaled(column("y", y, nan=True))
    # Leaving a row out for its label would change the inputs, which that bound holds fixed.
    if labels_only and np.isnan(scaled).any():
        raise PrivacyError(
            "The method mean-labels-only needs a target in every row, and some are missing. "
            "Use the method huber, which leaves those rows out."
        )
    rows = Rows(X, bounds_X, scaled)

    def sensitivity(alpha: float) -> float:
        return gp_sensitivity(method, alpha, len(rows))

    alpha = _balanced(sensitivity, noise, len(rows)) if alpha is None else _strength("alpha", alpha)
    slope = HUBER_SLOPE if method == "huber" else math.inf
    return _plan(
        rows,
        _features(rows, bandwidth, frequencies),
        noise,
        _Problem(rows.y, (-slope, slope), alpha, sensitivity(alpha)),
        unit=float(target.width[0]) / 2,
        settings={"method": method, "alpha": alpha},
        kind="gaussian-process",
        protects="labels" if labels_only else "rows",
        bounds_y=target.listed(),
    )


def plan_svm(
    X: ArrayLike,
    signs: ArrayLike,
    *,
    classes: list[Any],
    epsilon: float,
    delta: float,
    bounds_X: Any,
    C: float | None = None,
    bandwidth: Any = None,
    frequencies: int = 256,
    calibration: str = "analytic",
) -> Plan:
    """Plan an SVM of the classes -1 and 1. It has no intercept, since one would void the bound."""
    noise, rows = PathNoise(epsilon, delta, calibration), Rows(X, bounds_X, signs)
    C = 1 / _balanced(lambda alpha: 2 / alpha, noise, len(rows)) if C is None else _strength("C", C)
    y = np.sign(rows.y)
    slopes = np.minimum(y, 0) * _CORNER, np.maximum(y, 0) * _CORNER
    problem = _Problem(y * (1 + _CORNER / 2), slopes, _CORNER / C, 2 * C)
    features = _features(rows, bandwidth, frequencies)
    return _plan(rows, features, noise, problem, settings={"C": C}, kind="svm", classes=classes)


@dataclass(frozen=True)
class _Problem:
    """The arguments of `solvers.huber`, and how far one row can move its solution."""

    targets: Floats
    slopes: tuple[Floats | float, Floats | float]
    ridge: float
    sensitivity: float


def _strength(name: str, value: object) -> float:
    if not 1e-9 <= (number := checks.positive(name, value)) <= 1e9:
        raise checks.refusal(name, "from 1e-9 to 1e9", value)
    return number


def _balanced(sensitivity: Callable[[float], float], noise: PathNoise, rows: int) -> float:
    """Return the alpha at which the noise equals a rough bias of 4·alpha/n. Both are public."""
    alpha = 1.0
    for _ in range(30):
        alpha = max(1.0, math.sqrt(alpha * sensitivity(alpha) * noise.multiplier * rows / 4))
    return float(f"{alpha:.3g}")


def _features(rows: Rows, bandwidth: Any, frequencies: int) -> Features:
    usual = rows.box.width * math.sqrt(rows.X.shape[1]) / 8
    features = Features(rows.box, usual if bandwidth is None else bandwidth, frequencies)
    if len(rows) * len(features.amplitudes) > MOST_CELLS:
        raise PrivacyError(
            f"Rows times frequencies may be {MOST_CELLS // 2:,} at most, which takes 2 GiB. For "
            f"{len(rows):,} rows, lower frequencies to {MOST_CELLS // 2 // len(rows):,}."
        )
    return features


def _plan(
    rows: Rows,
    features: Features,
    noise: PathNoise,
    problem: _Problem,
    *,
    unit: float = 1.0,
    settings: dict[str, Any],
    **fields: Any,
) -> Plan:
    sigma = problem.sensitivity * SLACK * noise.multiplier

    @cache
    def fitted() -> Floats:
        design = np.empty((len(rows), len(features.amplitudes)))
        for part in blocks(len(rows)):
            design[part] = features(rows.X[part]) * rows.complete[part, None]
        tolerance = 1e-4 * problem.sensitivity * problem.ridge  # a fifth of the slack, in all
        return solvers.huber(
            design, problem.targets, problem.slopes, ridge=problem.ridge, tolerance=tolerance
        )

    blank = ReleasedModel(
        epsilon=noise.epsilon,
        delta=noise.delta,
        rows=len(rows),
        settings=settings | features.facts() | {"sensitivity": problem.sensitivity},
        bounds_X=rows.box.listed(),
        margin=NORMAL_MARGIN * sigma * unit,
        frequencies=features.frequencies.tolist(),
        **fields,
    )
    return Plan(
        blank,
        lambda: samplers.gaussian(fitted(), sigma) * features.amplitudes,
        lambda: fitted() * features.amplitudes,
    )
