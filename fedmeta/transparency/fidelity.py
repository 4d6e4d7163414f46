"""How far an announced rule may lie from the true one."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fedmeta.transparency.inputs import Reals, check_choice, checked_rule, checked_share, ratio

Kind = Literal["delta", "alpha"]
Metric = Literal["total_variation", "log_ratio"]


def fidelity_bounds(
    rule: ArrayLike, *, fidelity: float, kind: Kind = "delta"
) -> tuple[Reals, Reals]:
    """Return the least and the greatest rate that may be announced for each true rate.

    Both kinds are symmetric, so the bounds of an announced rule hold the true one.

    Args:
        rule: A rate for each record, or a row of rates over the outcomes.
        fidelity: From 0 (any rule) to 1 (the true rule).
        kind: `delta` bounds each rate's change by 1 - fidelity. `alpha` bounds every
            outcome's ratio by fidelity and its inverse, so it pins rates of 0 and 1.
    """
    check_choice(kind, "kind", Kind)
    return bounds(checked_rule(rule), checked_share(fidelity, "fidelity"), kind)


def bounds(rule: Reals, fidelity: float | Reals, kind: Kind) -> tuple[Reals, Reals]:
    """`fidelity_bounds` for checked input, where each record may have its own fidelity."""
    level = np.reshape(fidelity, (-1,) if rule.ndim == 1 else (-1, 1))
    if kind == "delta":
        return np.maximum(rule - (1 - level), 0), np.minimum(rule + (1 - level), 1)
    low, high = level * rule, np.minimum(ratio(rule, level, 1), 1)
    if rule.ndim == 1:
        low = np.maximum(low, 1 - ratio(1 - rule, level, 1))
        high = np.minimum(high, 1 - level * (1 - rule))
    # Rounding must not shut the true rate out.
    return np.minimum(low, rule), np.maximum(high, rule)


def bias_bound(
    *, fidelity: float, kind: Kind = "delta", metric: Metric = "total_variation"
) -> float:
    """Return how far a binary rule's announced bias can lie from its true bias.

    Parity and conditional parity are total variations. The logarithm of the p% ratio is a log
    ratio, on which `delta` puts no bound. Individual bias may be either.
    """
    check_choice(kind, "kind", Kind)
    check_choice(metric, "metric", Metric)
    level = checked_share(fidelity, "fidelity")
    if metric == "total_variation":
        change = 1 - level if kind == "delta" else (1 - level) / (1 + level)
        return min(2 * change, 1.0)
    if level == 1:
        return 0.0
    return -2 * math.log(level) if kind == "alpha" and level > 0 else math.inf
