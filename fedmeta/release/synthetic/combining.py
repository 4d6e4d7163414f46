"""One estimate and interval from an analysis that was run on every copy."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from fedmeta.core.errors import FedmetaError
from fedmeta.release.synthetic.notice import Marked


@dataclass(frozen=True, repr=False)
class Estimate(Marked):
    """A combined estimate.

    Attributes:
        adjusted: Whether the full rule gave no positive variance, so the copies' own stands in.
    """

    value: float
    interval: tuple[float, float]
    variance: float
    degrees_of_freedom: float
    adjusted: bool


def combine(
    estimates: ArrayLike,
    variances: ArrayLike,
    *,
    full: bool,
    size_ratio: float = 1.0,
    level: float = 0.95,
) -> Estimate:
    """Apply the combining rule of partial or of full synthesis.

    Args:
        estimates: The estimate from each copy.
        variances: Its squared standard error, as if that copy were real.
        full: Whether the copies are fully synthetic. The two rules differ.
        size_ratio: The rows in a copy, over those in the real table.
        level: The interval's confidence.
    """
    q, u = np.asarray(estimates, np.float64), np.asarray(variances, np.float64)
    if q.ndim != 1 or q.shape != u.shape or len(q) < 2:
        raise FedmetaError("Give one estimate and one variance from each of two or more copies.")
    if not np.isfinite([q, u]).all() or u.min() < 0:
        raise FedmetaError("Estimates and variances must be finite, and no variance negative.")
    if not (0 < level < 1 and 0 < size_ratio < math.inf):
        raise FedmetaError("level must be between 0 and 1, and size_ratio above 0.")
    m, value, within, between = len(q), float(q.mean()), float(u.mean()), float(q.var(ddof=1))
    # Both rules have (m - 1) (variance / spread)^2 degrees of freedom, and at least m - 1.
    spread = between * (1 + 1 / m) if full else between / m
    variance = spread - within if full else spread + within
    ratio = variance / spread if spread else math.inf
    freedom = (m - 1) * max(ratio * ratio, 1.0)
    if adjusted := full and variance <= 0:
        variance = within * size_ratio
    tail = (1 + level) / 2
    half = float(stdtrit(freedom, tail) if freedom < 1e9 else ndtri(tail)) * math.sqrt(variance)
    return Estimate(value, (value - half, value + half), variance, freedom, adjusted)


def interval_overlap(real: tuple[float, float], synthetic: tuple[float, float]) -> float:
    """Return the mean share of each interval that lies in the other: 1 if equal, 0 if apart.

    A very wide interval round the other scores about 0.5.
    """
    if not all(-math.inf < low <= high < math.inf for low, high in (real, synthetic)):
        raise FedmetaError("An interval is two finite numbers, the lower first.")
    shared = min(real[1], synthetic[1]) - max(real[0], synthetic[0])
    if shared < 0:
        return 0.0
    return sum(shared / (high - low) if high > low else 1 for low, high in (real, synthetic)) / 2
