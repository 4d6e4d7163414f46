"""How likely Laplace noise made for ε₀ is to keep a stronger ε: as published, and exactly."""

import math
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use

from fedmeta.privacy import checks

MOST_OUTPUTS = 100_000
_LINEAR = 1e-17  # below this, the gap's distribution function is a straight line


@dataclass(frozen=True, kw_only=True)
class Risk:
    """A stronger level for a release that was made at ε₀. The budget is still charged ε₀.

    Attributes:
        epsilon: The stronger level.
        gamma: The published confidence in it, which is not the probability that it holds.
        exact_probability: The probability that the privacy loss lies between -ε and ε.
        one_sided_probability: The probability that the privacy loss is at most ε.
        delta: The release is (ε, δ)-DP with this δ.
    """

    epsilon: float
    gamma: float
    exact_probability: float
    one_sided_probability: float
    delta: float


def checked_outputs(outputs: int) -> int:
    return checks.whole("outputs", outputs, 1, MOST_OUTPUTS)


def gap_cdf(gap: float, outputs: int) -> float:
    """Return the probability that two independent Gamma(outputs, 1) draws are within `gap`."""
    if outputs == 1:
        return -math.expm1(-gap)
    shapes, gammaln = np.arange(1, outputs + 1), scipy.special.gammaln
    trials = 2 * outputs - 1 - shapes
    log_ways = gammaln(trials + 1) - gammaln(outputs) - gammaln(trials - outputs + 2)
    weights = np.exp(log_ways - trials * math.log(2))
    return min(1.0, float(weights @ scipy.special.gammainc(shapes, gap)))


def published_gamma(epsilon: float, epsilon0: float, outputs: int) -> float:
    if epsilon >= epsilon0:
        return 1.0
    if epsilon0 < _LINEAR:
        return epsilon / epsilon0
    return min(1.0, gap_cdf(epsilon, outputs) / gap_cdf(epsilon0, outputs))


def exact_probability(epsilon: float, epsilon0: float) -> float:
    if epsilon >= epsilon0:
        return 1.0
    return math.exp((epsilon - epsilon0) / 2) * -math.expm1(-epsilon) / 2


def from_noise(*, epsilon: float, epsilon0: float, outputs: int = 1) -> Risk:
    """Weigh a stronger ε over the randomness of the noise: the first case.

    Example:
        >>> risk = at_risk.from_noise(epsilon=0.5, epsilon0=1)
        >>> round(risk.gamma, 4), round(risk.exact_probability, 4), round(risk.delta, 4)
        (0.6225, 0.1532, 0.2212)

    Args:
        epsilon: The stronger level.
        epsilon0: The level that the noise was made for.
        outputs: How many numbers get noise. The exact figures are for a neighbour that moves one
            of them by the whole sensitivity.
    """
    epsilon, epsilon0 = (
        checks.not_negative("epsilon", epsilon),
        checks.positive("epsilon0", epsilon0),
    )
    excess = max(epsilon0 - epsilon, 0) / 2
    return Risk(
        epsilon=epsilon,
        gamma=published_gamma(epsilon, epsilon0, checked_outputs(outputs)),
        exact_probability=exact_probability(epsilon, epsilon0),
        one_sided_probability=math.exp(-excess) / 2 if epsilon < epsilon0 else 1.0,
        delta=abs(math.expm1(-excess)),
    )


def epsilon_for(*, gamma: float, epsilon0: float, outputs: int = 1) -> float:
    """Return the level in which the published confidence is `gamma`."""
    gamma = checks.share("gamma", gamma, zero=True, one=True)
    epsilon0, outputs = checks.positive("epsilon0", epsilon0), checked_outputs(outputs)
    if gamma in (0, 1) or epsilon0 < _LINEAR:
        return gamma * epsilon0
    if outputs == 1:
        return -math.log1p(gamma * math.expm1(-epsilon0))
    top = min(epsilon0, 100 * math.sqrt(outputs))  # the gap is never wider
    if published_gamma(top, epsilon0, outputs) <= gamma:
        return top
    part = scipy.optimize.brentq(
        lambda x: published_gamma(x * top, epsilon0, outputs) - gamma, 0, 1, xtol=1e-15
    )
    return float(part * top)
