"""How likely Laplace noise made for ε₀ is to keep a stronger ε: as published, and exactly.

The chance is over the noise, over the data, or over both. The last two use a sampled sensitivity,
so they give random DP, which is weaker than DP.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # its submodules load on first use
from numpy.typing import ArrayLike

from fedmeta.privacy import checks
from fedmeta.privacy.errors import PrivacyError
from fedmeta.privacy.rational import decimal
from fedmeta.privacy.values import Floats, Seed, column, floats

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
    """Return the confidence in a stronger ε over the randomness of the noise (the first case).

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
    epsilon = checks.not_negative("epsilon", epsilon)
    epsilon0, outputs = checks.positive("epsilon0", epsilon0), checked_outputs(outputs)
    excess = max(epsilon0 - epsilon, 0) / 2
    return Risk(
        epsilon=epsilon,
        gamma=published_gamma(epsilon, epsilon0, outputs),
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


@dataclass(frozen=True, kw_only=True)
class SampledSensitivity:
    """A sensitivity that holds for most pairs of neighbours from a generator.

    Attributes:
        sensitivity: The sampled sensitivity. Laplace noise then has the scale sensitivity/ε.
        accuracy: How far the sample's distribution may be from the true one.
        tolerance: A lower bound on the probability that it is that near.
        gamma: The published confidence, which grows for nothing as `accuracy` is loosened.
        supported_gamma: The confidence that the Dvoretzky-Kiefer-Wolfowitz inequality supports.
        covering_sensitivity: A sensitivity that covers a fresh pair with the confidence asked for.
    """

    sensitivity: float
    accuracy: float
    tolerance: float
    gamma: float
    supported_gamma: float
    covering_sensitivity: float


@dataclass(frozen=True, kw_only=True)
class JointRisk:
    """A stronger level, over both the noise and the data.

    Attributes:
        gamma: The published lower bound on the confidence.
        exact_probability: The exact probability for a pair as far apart as the sampled
            sensitivity, times `supported_gamma`.
        eta: The true sensitivity over the sampled one.
        heuristic: Whether `eta` is the published guess, which depends on the query's units.
    """

    gamma: float
    exact_probability: float
    eta: float
    heuristic: bool


def samples_needed(*, accuracy: float, tolerance: float) -> int:
    """Return how many pairs put the sample within `accuracy`, with probability `tolerance`."""
    accuracy, tolerance = checks.share("accuracy", accuracy), checks.share("tolerance", tolerance)
    return math.ceil(decimal(math.log(2 / (1 - tolerance))) / (2 * decimal(accuracy) ** 2))


def simulate_distances(
    query: Callable[[Any], ArrayLike],
    generate: Callable[[np.random.Generator, int], ArrayLike],
    *,
    rows: int,
    pairs: int,
    seed: Seed,
) -> Floats:
    """Return the L1 distances between a query's answers on pairs of neighbouring data sets.

    `generate(rng, n)` returns n independent rows. It must be public: resampling the private data
    leaks through the sensitivity itself.
    """
    rows, rng = checks.whole("rows", rows, 1, 10**9), np.random.default_rng(seed)
    distances = np.empty(checks.whole("pairs", pairs, 1, 10**8))
    for pair in range(pairs):
        data = np.asarray(generate(rng, rows + 1))
        if data.shape[:1] != (rows + 1,):
            raise PrivacyError("generate(rng, n) must return n rows.")
        first, replaced = data[:rows].copy(), rng.integers(rows)
        second = first.copy()
        second[replaced] = data[rows]
        one, other = (floats("The query's answer", query(each)) for each in (first, second))
        distances[pair] = np.abs(one - other).sum()
    return distances


def from_data(distances: ArrayLike, *, confidence: float, accuracy: float) -> SampledSensitivity:
    """Estimate the sensitivity from sampled distances (the second case).

    Example:
        >>> distances = at_risk.simulate_distances(
        ...     np.mean, lambda rng, n: rng.random(n), rows=100, pairs=20_000, seed=0
        ... )
        >>> sampled = at_risk.from_data(distances, confidence=0.95, accuracy=0.01)

    Args:
        distances: From `simulate_distances`.
        confidence: The share of pairs to cover.
        accuracy: How far the sample's distribution may be from the true one.
    """
    ordered = np.sort(column("distances", distances))
    confidence = checks.share("confidence", confidence)
    accuracy, pairs = checks.share("accuracy", accuracy), len(ordered)
    rank, covering = (math.ceil(decimal(confidence) * n) for n in (pairs, pairs + 1))
    if ordered[0] < 0:
        raise PrivacyError("distances must not be negative.")
    if covering > pairs:
        needed = math.ceil(decimal(confidence) / (1 - decimal(confidence)))
        raise PrivacyError(f"A confidence of {confidence} needs at least {needed:,} distances.")
    if ordered[rank - 1] == 0:
        raise PrivacyError(
            "The sampled sensitivity is 0, which would add no noise. Raise the confidence, or use "
            "the true sensitivity."
        )
    tolerance = max(0.0, 1 - 2 * math.exp(-2 * accuracy**2 * pairs))
    return SampledSensitivity(
        sensitivity=float(ordered[rank - 1]),
        accuracy=accuracy,
        tolerance=tolerance,
        gamma=confidence * tolerance,
        supported_gamma=max(0.0, confidence - accuracy) * tolerance,
        covering_sensitivity=float(ordered[covering - 1]),
    )


def from_both(
    sampled: SampledSensitivity,
    *,
    epsilon: float,
    epsilon0: float,
    outputs: int = 1,
    sensitivity: float | None = None,
) -> JointRisk:
    """Return the confidence in a stronger ε over both the noise and the data (the third case).

    Args:
        sampled: From `from_data`.
        epsilon: The stronger level.
        epsilon0: The level that the noise was made for.
        outputs: How many numbers get noise.
        sensitivity: The true sensitivity. Without it, the published heuristic stands in.
    """
    epsilon = checks.not_negative("epsilon", epsilon)
    epsilon0, outputs = checks.positive("epsilon0", epsilon0), checked_outputs(outputs)
    if sensitivity is None:
        eta = 1 + 2 * sampled.accuracy / sampled.sensitivity
    elif (eta := checks.positive("sensitivity", sensitivity) / sampled.sensitivity) < 1:
        wanted = f"at least the sampled one, {sampled.sensitivity}"
        raise checks.refusal("sensitivity", wanted, sensitivity)
    return JointRisk(
        gamma=published_gamma(epsilon, eta * epsilon0, outputs) * sampled.gamma,
        exact_probability=exact_probability(epsilon, epsilon0) * sampled.supported_gamma,
        eta=eta,
        heuristic=sensitivity is None,
    )
