"""Exact solvers. The privacy proofs are about the true minimiser, so a near miss is an error."""

import math

import numpy as np
import scipy  # its submodules load on first use

from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.values import Floats
from fedmeta.release.models.features import blocks

_MOST_STEPS = 300


def _unsolved() -> PrivacyError:
    return PrivacyError(
        "The fit did not converge, so nothing was released or spent. Regularise it more strongly."
    )


def _solve(H: Floats, b: Floats) -> Floats:
    try:
        root = np.linalg.cholesky(H)
    except np.linalg.LinAlgError:
        raise _unsolved() from None
    return np.asarray(scipy.linalg.cho_solve((root, True), b))


def quadratic(H: Floats, b: Floats, l1: float = 0.0, start: Floats | None = None) -> Floats:
    """Minimise θᵀHθ/2 - bᵀθ + l1·‖θ‖₁, for a positive definite H.

    Given θ's signs, this is a linear system in the entries that are not 0. Solving that directly
    leaves a subgradient as small as rounding allows, however ill-conditioned H is.
    """
    if not l1:
        return _solve(H, b)
    theta = np.zeros(len(b)) if start is None else start
    signs, seen = np.sign(theta).astype(np.int8), set()
    while True:
        goal = np.zeros(len(b))
        if (free := np.flatnonzero(signs)).size:
            goal[free] = _solve(H[np.ix_(free, free)], b[free] - float(l1) * signs[free])
        if (crossing := np.flatnonzero(signs * goal < 0)).size:
            shares = theta[crossing] / (theta - goal)[crossing]
            theta = theta + shares.min() * (goal - theta)
            signs[crossing[shares.argmin()]] = 0
            theta[signs * theta <= 0] = 0
            continue
        theta, pulls = goal, np.where(signs, 0, b - H @ goal)
        strongest = np.abs(pulls).argmax()
        # Each new entry lowers the objective, so signs recur only when rounding is all that's left.
        if abs(pulls[strongest]) <= l1 or signs.tobytes() in seen:
            return theta
        seen.add(signs.tobytes())
        signs[strongest] = np.sign(pulls[strongest])


def quadratic_in_ball(H: Floats, b: Floats, l1: float, radius: float) -> Floats:
    """As `quadratic`, subject to ‖θ‖ ≤ radius."""
    theta = quadratic(H, b, l1)

    def excess(multiplier: float) -> float:
        shrunk = quadratic(H + multiplier * np.eye(len(b)), b, l1, theta)
        return float(np.linalg.norm(shrunk)) - radius

    if excess(0) > 0:
        # A finer multiplier would be lost when it is added to H.
        finest, most = math.ulp(H.max()), 2 * np.linalg.norm(b) / radius
        multiplier = scipy.optimize.brentq(excess, 0, most, xtol=finest, maxiter=_MOST_STEPS**2)
        theta = quadratic(H + multiplier * np.eye(len(b)), b, l1, theta)
    # The sensitivity holds only inside the ball, and the root may lie a rounding error outside.
    return theta * (radius / max(radius, float(np.linalg.norm(theta))))


def huber(
    X: Floats,
    y: Floats,
    slopes: tuple[Floats | float, Floats | float],
    *,
    ridge: float,
    l1: float = 0.0,
    tilt: Floats | float = 0.0,
    tolerance: float,
) -> Floats:
    """Minimise Σ loss(yᵢ - xᵢ·θ) + ridge·‖θ‖²/2 + l1·‖θ‖₁ + tilt·θ, by Newton's method.

    The loss is r²/2 until its slope reaches one of `slopes`, and straight beyond. The result has
    a subgradient no longer than `tolerance`, so it is within tolerance/ridge of the minimiser.
    """

    def slope(
        length: float, theta: Floats, step: Floats, residuals: Floats, moved: Floats
    ) -> float:
        """Return the slope at θ + length·step. At a kink, take the side within the step."""
        there = theta + length * step
        signs = np.sign(np.where(there, there, -step if length else step))
        pulls = np.clip(residuals - length * moved, *slopes)
        return float((ridge * there + tilt + l1 * signs) @ step - pulls @ moved)

    theta = np.zeros(X.shape[1])
    for _ in range(_MOST_STEPS):
        residuals = y - X @ theta
        pulls = np.clip(residuals, *slopes)
        gradient = ridge * theta + tilt - pulls @ X
        least = np.where(theta, gradient + l1 * np.sign(theta), gradient - gradient.clip(-l1, l1))
        if np.linalg.norm(least) <= tolerance:
            return theta
        H = ridge * np.eye(len(theta))
        for part in blocks(len(X)):
            curved = X[part][pulls[part] == residuals[part]]
            H += curved.T @ curved
        step = quadratic(H, H @ theta - gradient, l1, theta) - theta if l1 else _solve(H, -gradient)
        # Slopes, unlike the objective's values, stay accurate close to the minimum.
        line = (theta, step, residuals, X @ step)
        if slope(1, *line) > 0 > slope(0, *line):
            step *= scipy.optimize.brentq(slope, 0, 1, line, xtol=1e-300, rtol=1e-6, disp=False)
        theta = theta + step
    raise _unsolved()
